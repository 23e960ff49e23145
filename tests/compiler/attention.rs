//! Attention over a paged cache.

use rand::seq::SliceRandom;
use tensorkiln_ir::language::PAGE;
use tensorkiln_ir::{Attention, Bucket, CacheType, CacheTypes, DType, Number, Op, Tensor, Type};

use crate::case::{Case, input, seeded};
use crate::harness::{check, full};

/// For each sequence of a run: how many positions it had before, and how many tokens it adds.
type Run = Vec<(usize, usize)>;
type Edit = fn(&mut Shape);

#[derive(Clone)]
struct Shape {
    heads: usize,
    kv_heads: usize,
    key_size: usize,
    value_size: usize,
    window: Option<usize>,
    soft_cap: Option<f64>,
    alibi: Option<f64>,
    sinks: bool,
    /// Multiplies the scores. At 1, they have variance 1.
    sharpness: f64,
    causal: bool,
    /// Without types, the caches are `f32`.
    cache: Option<CacheTypes>,
    /// Multiplies the keys and the values, and divides the scores.
    magnitude: f64,
    runs: Vec<Run>,
}

impl Shape {
    fn new(heads: usize, kv_heads: usize, size: usize) -> Self {
        let mut runs = vec![vec![(0, 1)], vec![(130, 1)], vec![(60, 19)], vec![(5, 0)]];
        runs.extend(full().then(|| vec![(63, 1), (64, 2), (0, 1)]));
        Shape {
            heads,
            kv_heads,
            key_size: size,
            value_size: size,
            window: None,
            soft_cap: None,
            alibi: None,
            sinks: false,
            sharpness: 1.0,
            causal: true,
            cache: Some(CacheTypes::default()),
            magnitude: 1.0,
            runs,
        }
    }

    fn with(mut self, edit: impl FnOnce(&mut Shape)) -> Self {
        edit(&mut self);
        self
    }

    /// Each run writes the whole cache, with NaN wherever no token looks, and then attends.
    fn case(&self, name: &str) -> Case {
        let count = |run: &Run| vec![run.iter().map(|sequence| sequence.1).sum(), run.len()];
        let lengths: Vec<Vec<usize>> = self.runs.iter().map(count).collect();
        let [tokens, sequences] = [0, 1].map(|i| lengths.iter().map(|l| l[i]).max().unwrap());
        let context = self
            .runs
            .iter()
            .flatten()
            .map(|(past, new)| past + new)
            .max();
        let width = context.unwrap().div_ceil(PAGE);
        let pages = width * sequences + 1;
        let mut case = Case::new(format!("attention/{name}"), |builder| {
            let tokens = builder.symbol("tokens", tokens);
            let sequences = builder.symbol("sequences", sequences);
            let caches = [("keys", self.key_size, 0), ("values", self.value_size, 1)];
            let [(keys, key_scales), (values, value_scales)] = caches.map(|(name, size, role)| {
                let rows = input(
                    builder,
                    name,
                    DType::F32,
                    pages * PAGE,
                    &[self.kv_heads, size],
                );
                let write = |what: &str, dtype, rows: Tensor<'_>| {
                    let ty = Type::new(dtype, [pages, PAGE, self.kv_heads, rows.width().bound]);
                    let cache = builder.state(&format!("{what} {name}"), ty);
                    builder.apply(
                        Op::Scatter,
                        &[cache, builder.iota(pages * PAGE), rows],
                        None,
                    )
                };
                match self.cache.map(|types| types.0[role]) {
                    Some(ty) if ty.is_quantized() => {
                        let [words, scales] = ty.quantize(rows);
                        (
                            write("cached", DType::I32, words),
                            Some(write("scales of", DType::F16, scales)),
                        )
                    }
                    ty => (
                        write("cached", ty.map_or(DType::F32, CacheType::dtype), rows),
                        None,
                    ),
                }
            });
            let queries = input(
                builder,
                "queries",
                DType::F32,
                tokens,
                &[self.heads, self.key_size],
            );
            let table = input(builder, "table", DType::I32, sequences, &[width]);
            let [owners, last] =
                ["owners", "last"].map(|n| input(builder, n, DType::I32, tokens, &[]));
            let settings = Attention {
                scale: Number(self.sharpness / self.magnitude / (self.key_size as f64).sqrt()),
                window: self.window,
                soft_cap: self.soft_cap.map(Number),
                alibi: self.alibi.map(Number),
            };
            let mut operands = vec![queries, keys, values, table, owners, last];
            let sinks = || input(builder, "sinks", DType::F32, self.heads, &[]) + 3.0;
            operands.extend(self.sinks.then(sinks));
            operands.extend(key_scales.into_iter().chain(value_scales));
            builder.output("y", builder.apply(Op::Attention(settings), &operands, None));
        })
        .runs(lengths.clone());
        // One token, a few, and the rest.
        let few = lengths.iter().filter(|l| (2..=8).contains(&l[0])).max();
        let buckets = [vec![1, 1]].into_iter().chain(few.cloned());
        case.options.buckets = buckets
            .chain([vec![tokens, sequences]])
            .map(Bucket)
            .collect();
        case.options.buckets.dedup();

        let mut random = seeded(name);
        for (step, run) in case.steps.iter_mut().zip(&self.runs) {
            let mut table: Vec<usize> = (0..pages).collect();
            table.shuffle(&mut random);
            table.truncate(run.len() * width);
            let (mut owners, mut lasts, mut seen) = (vec![], vec![], vec![false; pages * PAGE]);
            for (owner, &(past, new)) in run.iter().enumerate() {
                for position in past..past + new {
                    let last = if self.causal {
                        position
                    } else {
                        past + new - 1
                    };
                    for at in (0..=last).rev().take(self.window.unwrap_or(usize::MAX)) {
                        seen[table[owner * width + at / PAGE] * PAGE + at % PAGE] = true;
                    }
                    owners.push(owner);
                    lasts.push(last);
                }
            }
            for (name, values) in [("table", table), ("owners", owners), ("last", lasts)] {
                step.inputs
                    .insert(name.into(), values.iter().map(|&v| v as f64).collect());
            }
            for (role, name) in ["keys", "values"].into_iter().enumerate() {
                let rows = step.inputs.get_mut(name).unwrap();
                rows.iter_mut().for_each(|x| *x *= self.magnitude);
                self.cache.inspect(|types| round(types.0[role], rows));
                let size = rows.len() / seen.len();
                for (i, x) in rows.iter_mut().enumerate() {
                    if !seen[i / size] {
                        *x = f64::NAN;
                    }
                }
            }
        }
        case
    }
}

/// Moves values to where a cache holds them exactly, far from a border between two codes.
fn round(ty: CacheType, values: &mut [f64]) {
    if !ty.is_quantized() {
        return values.iter_mut().for_each(|x| *x = ty.dtype().round(*x));
    }
    let offset = ty.offset() as f64;
    for block in values.chunks_mut(CacheType::BLOCK) {
        let farthest = (0..block.len()).max_by(|&a, &b| block[a].abs().total_cmp(&block[b].abs()));
        let farthest = farthest.unwrap();
        let scale = DType::F16.round(block[farthest] / -offset);
        for x in &mut *block {
            *x = (*x / scale).round().clamp(1.0 - offset, offset - 1.0) * scale;
        }
        block[farthest] = -offset * scale;
    }
}

#[test]
fn types_of_cache() {
    let table: &[(&str, &str, Edit)] = &[
        ("bf16", "large", |shape| shape.magnitude = 1_048_576.0),
        ("q4_0", "sinks", |shape| {
            (shape.sinks, shape.key_size) = (true, 96)
        }),
        ("q8_0,q4_0", "window", |shape| {
            (shape.window, shape.value_size) = (Some(21), 96)
        }),
    ];
    let rare: &[(&str, &str, Edit)] = &[
        ("q8_0", "prompt", |shape| shape.runs.push(vec![(3, 133)])),
        ("bf16", "prompt", |shape| shape.runs.push(vec![(3, 133)])),
        ("q4_0", "prompt", |shape| shape.runs.push(vec![(3, 133)])),
        ("q4_0,f16", "prompt", |shape| {
            shape.runs.push(vec![(3, 133)])
        }),
        ("bf16,q8_0", "plain", |_| {}),
        ("q8_0", "alibi", |shape| shape.alibi = Some(8.0)),
        ("q8_0", "long", |shape| {
            shape.runs = vec![vec![(2100, 1)], vec![(70, 1), (9, 5)]]
        }),
    ];
    let rows = table.iter().chain(rare.iter().filter(|_| full()));
    check(rows.map(|(types, name, edit)| {
        let mut shape = Shape::new(4, 2, 64);
        shape.cache = Some(types.parse().unwrap());
        if !full() {
            shape.runs = vec![vec![(70, 1)], vec![(60, 7)]];
        }
        shape
            .with(edit)
            .case(&format!("cache-{types}-{name}").replace(',', "+"))
    }));
}

/// Each of its caches takes 32 KiB for a head, or 16 KiB as 8-bit codes.
pub fn with_a_large_cache(types: &str) -> Case {
    Case::new(format!("attention/large-{types}"), |builder| {
        let (ty, tokens) = (
            types.parse::<CacheTypes>().unwrap().0[0],
            builder.symbol("tokens", 9),
        );
        let positions = builder.iota(tokens);
        let [keys, values] = ["keys", "values"].map(|name| {
            let rows = input(builder, name, DType::F32, tokens, &[6, 64]);
            let parts = match ty.is_quantized() {
                true => ty
                    .quantize(rows)
                    .into_iter()
                    .zip([DType::I32, DType::F16])
                    .collect(),
                false => vec![(rows, ty.dtype())],
            };
            Vec::from_iter(parts.into_iter().map(|(rows, dtype)| {
                let ty = Type::new(dtype, [4, PAGE, 6, rows.width().bound]);
                let state = builder.state(&format!("{dtype} {name}"), ty);
                state.scatter(positions + 2.0 * PAGE as f64, rows)
            }))
        });
        let queries = input(builder, "queries", DType::F32, tokens, &[12, 64]);
        let table = builder.constant([2.0, 0.0], Type::new(DType::I32, [1, 2]));
        let sinks = input(builder, "sinks", DType::F32, 12, &[]);
        let mut operands = vec![
            queries,
            keys[0],
            values[0],
            table,
            positions * 0.0,
            positions,
            sinks,
        ];
        operands.extend(keys.get(1).into_iter().chain(values.get(1)));
        let settings = Attention {
            scale: Number(0.125),
            window: None,
            soft_cap: None,
            alibi: None,
        };
        builder.output("y", builder.apply(Op::Attention(settings), &operands, None));
    })
    .input("keys", |_, x| round(CacheType::Q8_0, x))
    .input("values", |_, x| round(CacheType::Q8_0, x))
}

#[test]
fn head_sizes() {
    let sizes: &[usize] = if full() {
        &[32, 40, 64, 80, 96, 112, 128, 192, 256]
    } else {
        &[32, 80, 256]
    };
    let equal = sizes.iter().map(|&size| (size, size));
    let unequal = [(72, 40), (320, 256), (576, 512)]
        .into_iter()
        .take(if full() { 3 } else { 1 });
    let plain = equal.chain(unequal).map(|(keys, values)| {
        let shape = Shape::new(2, 1, keys).with(|shape| shape.value_size = values);
        shape.case(&format!("size-{keys}-{values}"))
    });
    check(plain.chain(WIDE.iter().filter(|_| full()).map(wide)));
}

/// Heads that `fragments` spreads over several subgroups.
#[rustfmt::skip]
const WIDE: &[(&str, [usize; 2], Edit)] = &[
    ("uneven", [288, 64], |shape| shape.runs.truncate(2)),
    ("prompt", [256, 256], |shape| shape.runs = vec![vec![(50, 41)]]),
    ("latent", [576, 512], |shape| {
        (shape.heads, shape.runs) = (16, vec![vec![(300, 1)], vec![(60, 9)]])
    }),
    ("window", [256, 256], |shape| {
        (shape.window, shape.soft_cap) = (Some(200), Some(2.0));
        shape.runs = vec![vec![(700, 1)], vec![(9, 1), (230, 40), (0, 3)]]
    }),
    ("quantized", [320, 256], |shape| {
        (shape.cache, shape.sinks) = ("q8_0,q4_0".parse().ok(), true);
        shape.runs = vec![vec![(600, 1)], vec![(3, 35)]]
    }),
];

fn wide(&(name, [keys, values], edit): &(&str, [usize; 2], Edit)) -> Case {
    let shape = Shape::new(2, 1, keys).with(|shape| shape.value_size = values);
    shape.with(edit).case(&format!("wide-{name}"))
}

/// One case for each way in which `fragments` arranges its subgroups.
#[cfg(feature = "vulkan")]
pub fn arrangements() -> [Case; 2] {
    let prompt = Shape::new(4, 1, 32).with(|shape| shape.runs = vec![vec![(70, 33)]]);
    [wide(&WIDE[0]), prompt.case("staged")]
}

#[test]
fn groups_of_heads() {
    let groups = [(3, 3), (9, 3), (8, 2), (7, 1), (16, 2), (32, 1)].into_iter();
    check(
        groups
            .take(if full() { 6 } else { 2 })
            .map(|(heads, kv_heads)| {
                Shape::new(heads, kv_heads, 64).case(&format!("heads-{heads}-{kv_heads}"))
            }),
    );
}

#[test]
fn masks_and_contexts() {
    let table: &[(&str, Edit)] = &[
        ("window", |shape| shape.window = Some(21)),
        ("soft-cap", |shape| {
            (shape.soft_cap, shape.sharpness) = (Some(2.0), 3.0)
        }),
        ("sharp", |shape| shape.sharpness = 30.0),
        ("not-causal", |shape| shape.causal = false),
        ("prompt", |shape| {
            shape.runs = vec![vec![(0, 131)], vec![(1, 64)]]
        }),
        ("sequences", |shape| {
            let decoding = (0..17).map(|sequence| (sequence * 7, 1)).collect();
            let mixed = vec![(70, 1), (0, 18), (5, 1), (62, 5), (3, 0), (0, 1)];
            shape.runs = vec![decoding, mixed, vec![(9, 1), (100, 1), (64, 2)]];
        }),
        ("long", |shape| {
            shape.runs = vec![vec![(4098, 1)], vec![(2, 1)], vec![(2040, 11)]]
        }),
        ("long-window", |shape| {
            (shape.window, shape.runs) = (Some(700), vec![vec![(2500, 1)], vec![(1020, 9)]]);
        }),
        ("alibi", |shape| {
            (shape.alibi, shape.heads, shape.kv_heads) = (Some(8.0), 6, 2)
        }),
        ("f32-cache", |shape| shape.cache = None),
    ];
    let rare: &[(&str, Edit)] = &[
        ("window-of-one", |shape| shape.window = Some(1)),
        ("very-long", |shape| {
            shape.runs = vec![vec![(33_000, 1)], vec![(17_000, 3)]]
        }),
        // Among the blocks that need no mask, some have scores far above all before them.
        ("sharp-prompt", |shape| {
            (shape.sharpness, shape.runs) = (5.0, vec![vec![(700, 131)]])
        }),
        ("long-prompt", |shape| shape.runs = vec![vec![(0, 300)]]),
    ];
    let rows = table.iter().chain(rare.iter().filter(|_| full()));
    check(rows.map(|(name, edit)| Shape::new(4, 1, 32).with(edit).case(name)));
}

#[test]
fn sinks() {
    let cases = [("sinks", 131), ("sinks-long", 2100)].map(|(name, past)| {
        let mut shape = Shape::new(4, 2, 32).with(|shape| shape.sinks = true);
        shape.runs.extend([vec![(past, 1)], vec![(0, 131)]]);
        shape.case(name)
    });
    check(cases);
}
