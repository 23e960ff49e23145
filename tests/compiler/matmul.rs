//! Matmuls and lookups, over every type of weights.

use rand::RngExt;
use rand::seq::SliceRandom;
use tensorkiln_codegen::{candidates, signature};
use tensorkiln_ir::{Builder, DType, Pairing, Tensor, Type};

use crate::case::{Case, input, linear, norm, vector, weight_types};
use crate::harness::{check, check_on, full};
use crate::targets::{GPU, Machine};

/// A type that stands for each family of kernels.
fn families() -> Vec<DType> {
    match full() {
        true => weight_types().collect(),
        false => ["f16", "q8_0", "q4_k"]
            .map(|name| name.parse().unwrap())
            .into(),
    }
}

/// The types for one row of a table whose rows share out the families.
fn in_turn(row: usize) -> Vec<DType> {
    let families = families();
    if full() {
        families
    } else {
        vec![families[row % families.len()]]
    }
}

/// A case whose graph takes `x [rows, depth]`. The depth is rounded up to whole blocks.
fn case(
    dtype: DType,
    name: &str,
    [rows, depth]: [usize; 2],
    build: impl for<'g> FnOnce(&'g Builder, Tensor<'g>),
) -> Case {
    Case::new(format!("matmul/{dtype}/{name}"), |builder| {
        let (rows, depth) = (
            builder.symbol("rows", rows),
            depth.next_multiple_of(dtype.block()),
        );
        build(builder, input(builder, "x", DType::F32, rows, &[depth]));
    })
}

pub fn plain(dtype: DType, name: &str, [rows, columns, depth]: [usize; 3]) -> Case {
    case(dtype, name, [rows, depth], |builder, x| {
        builder.output("y", linear(x, "w", dtype, columns));
    })
}

/// Runs a case of at most 40 rows as one token, a few, and a short prompt.
fn in_each_regime(case: Case) -> Case {
    match full() {
        true => case.rows(&[1, 4, 40], &[1, 3, 37, 0, 40]),
        false => case.rows(&[1, 40], &[1, 37, 0]),
    }
}

#[test]
fn every_type() {
    check(weight_types().map(|dtype| in_each_regime(plain(dtype, "plain", [40, 67, 579]))));
}

#[test]
fn f32_weights_that_may_be_rounded() {
    let mut case = in_each_regime(plain(DType::F32, "rounded", [40, 67, 579]));
    case.graph.rounds = true;
    check([case]);
}

#[test]
fn every_weight_by_itself() {
    // A row with a single 1 is not changed by rounding, so even one wrong code shows.
    check(weight_types().map(|dtype| {
        plain(dtype, "identity", [256, 19, 256]).input("x", |_, x| {
            (x.iter_mut().enumerate()).for_each(|(i, x)| *x = f64::from(i / 256 == i % 256));
        })
    }));
}

#[test]
fn rows_from_1_to_512() {
    let buckets = [2, 4, 8, 16, 32, 64, 128, 256, 512];
    let lengths = [2, 0, 3, 7, 8, 9, 31, 33, 127, 129, 509, 512, 1];
    let buckets = if full() {
        &buckets[..]
    } else {
        &[2, 8, 16, 128, 512]
    };
    let case = |dtype| plain(dtype, "rows", [512, 37, 288]).rows(buckets, &lengths);
    check(families().into_iter().map(case));
}

#[test]
fn awkward_shapes() {
    let shapes = [("one", 1, 1), ("wide", 1031, 33), ("deep", 5, 14_336)];
    let large = [
        ("whole-tiles", 256, 1024),
        ("vocabulary", 70_001, 32),
        ("square", 1024, 2304),
    ];
    let shapes = [&shapes[..], if full() { &large } else { &[] }].concat();
    let mut cases = Vec::new();
    for dtype in families() {
        for &(name, columns, depth) in &shapes {
            // Only a few types take the largest shapes, which keep the interpreter busy.
            if columns * depth < 1 << 20 || ["f16", "q4_k"].contains(&&*dtype.to_string()) {
                cases.push(in_each_regime(plain(dtype, name, [40, columns, depth])));
            }
        }
    }
    check(cases);
}

/// With three multiprocessors, the first blocks have one workgroup and the last have several.
#[test]
fn workgroups_that_share_a_block() {
    let Some((_, gpu)) = &*GPU else { return };
    let mut cases = Vec::new();
    for (row, shares) in [2, 3].into_iter().enumerate() {
        let dtype = families()[row + 1];
        let case = || plain(dtype, "shared", [40, 500, 1200]).rows(&[40], &[37, 40]);
        let mut machine = Machine::with_gpus("vulkan-shares", vec![gpu.clone()]);
        machine.target.gpus[0].units = 3;
        let plan = tensorkiln::lower(&case().graph, &machine.target, &case().options).unwrap();
        let product = &plan.kernels[0];
        let mut machines = Vec::new();
        for (tier, tiles) in candidates(product, &machine.target.gpus[0]) {
            let shared = tiles.into_iter().filter(|tile| tile.shares == shares);
            machines.extend(
                shared
                    .min_by_key(|tile| tile.rows * tile.columns)
                    .map(|tile| {
                        let (mut machine, key) =
                            (machine.clone(), signature(&product.kernel, &product.bucket));
                        machine.target.gpus[0].tuned.insert(key, (tier, tile));
                        machine
                    }),
            );
        }
        assert_eq!(machines.is_empty(), gpu.coopmat.is_empty());
        cases.push((case(), machines));
    }
    check_on(cases);
}

/// Queries, keys and values from one norm. The keys are turned and stored, as the values are.
fn into_a_cache<'g>(
    builder: &'g Builder,
    x: Tensor<'g>,
    dtype: DType,
    pairing: Pairing,
    pairs: usize,
) {
    let (rows, size) = (x.dim(0), 16);
    let slots = input(builder, "slots", DType::I32, rows, &[]);
    let [cos, sin] = ["cos", "sin"].map(|name| input(builder, name, DType::F32, rows, &[pairs]));
    let x = norm(x, "norm");
    let queries = linear(x, "q", dtype, 3 * size);
    let queries = queries + vector(queries, "bias");
    builder.output("queries", queries.heads(size).rope(pairing, cos, sin));
    let keys = linear(x, "k", dtype, 2 * size)
        .heads(size)
        .rope(pairing, cos, sin);
    // Real files hold the values in a finer format.
    let finer = if dtype.block() == 256 {
        "q6_k".parse().unwrap()
    } else {
        dtype
    };
    let values = linear(x, "v", finer, 2 * size).heads(size);
    for (name, rows) in [("keys", keys), ("values", values)] {
        let cache = builder.state(name, Type::new(DType::F16, [3, 16, 2, size]));
        builder.output(name, cache.scatter(slots, rows).cast(DType::F32));
    }
}

#[test]
fn prologues_and_epilogues() {
    type Build = for<'g> fn(&'g Builder, Tensor<'g>, DType);
    let table: &[(&str, Build)] = &[
        ("gated", |builder, x, dtype| {
            let x = norm(x, "norm");
            let [gate, up] = ["gate", "up"].map(|name| linear(x, name, dtype, 45));
            builder.output("y", gate.silu() * up);
        }),
        ("residual", |builder, x, dtype| {
            // Both the matmul's input and its residual are dead afterwards, and may be overwritten.
            let x = x + linear(x, "first", dtype, x.width().bound);
            let x = x + linear(x, "second", dtype, x.width().bound);
            builder.output("y", x.rms_norm(1e-5));
        }),
        ("layer-norm", |builder, x, dtype| {
            let x = (x + 3.0).layer_norm(1e-5) * vector(x, "scale") + vector(x, "shift");
            let y = linear(x, "w", dtype, 45);
            builder.output("y", (y + vector(y, "bias")).gelu().cast(DType::F16));
        }),
        ("fused-gate", |builder, x, dtype| {
            let both = linear(x, "w", dtype, 46);
            builder.output(
                "y",
                both.slice(1, 0, 23).gelu_tanh() * both.slice(1, 23, 23),
            );
        }),
        ("second-readers", |builder, x, dtype| {
            let [near, far] = [1e-6, 3.0].map(|epsilon| x.rms_norm(epsilon));
            let (a, b) = (linear(near, "a", dtype, 21), linear(far, "b", dtype, 21));
            for (name, y) in [("near", near), ("a", a), ("sum", a.tanh() + b)] {
                builder.output(name, y);
            }
        }),
        ("cache-halves", |builder, x, dtype| {
            into_a_cache(builder, x, dtype, Pairing::Halves, 8)
        }),
        ("cache-adjacent", |builder, x, dtype| {
            into_a_cache(builder, x, dtype, Pairing::Adjacent, 8)
        }),
        ("cache-partial", |builder, x, dtype| {
            into_a_cache(builder, x, dtype, Pairing::Halves, 3)
        }),
    ];
    let mut cases = Vec::new();
    for (row, (name, build)) in table.iter().enumerate() {
        for dtype in in_turn(row) {
            let case = in_each_regime(case(dtype, name, [40, 160], |b, x| build(b, x, dtype)));
            cases.push(match name.starts_with("cache") {
                false => case,
                true => case.input("slots", |random, slots| {
                    let mut free: Vec<f64> = (0..48).map(f64::from).collect();
                    free.shuffle(random);
                    slots.copy_from_slice(&free[..slots.len()]);
                }),
            });
        }
    }
    check(cases);
}

#[test]
fn activations_outside_the_range_of_f16() {
    check(families().into_iter().map(|dtype| {
        let case = case(dtype, "range", [40, 512], |builder, x| {
            builder.output("y", linear(x, "w", dtype, 35));
            builder.output("normed", linear(norm(x, "norm"), "v", dtype, 35));
        });
        in_each_regime(case).input("x", |random, x| {
            // Huge rows, tiny ones, one with a single outlier, and one of zeros.
            for (row, scale) in x.chunks_mut(512).zip([3e7, 1e-7, 1.0, 0.0].iter().cycle()) {
                row.iter_mut().for_each(|x| *x *= scale);
                if *scale == 1.0 {
                    row[random.random_range(0..512)] = 1e5;
                }
            }
        })
    }));
}

#[test]
fn experts() {
    // The tokens, and how many of how many experts each takes.
    let shapes = [
        ("gated", 40, 2, 7),
        ("many-rows", 200, 1, 3),
        ("many-experts", 9, 8, 130),
    ];
    let mut cases = Vec::new();
    for (row, (name, tokens, used, count)) in shapes.into_iter().enumerate() {
        for dtype in in_turn(row) {
            let case = case(
                dtype,
                &format!("experts-{name}"),
                [tokens, 64],
                |builder, x| {
                    let (width, hidden) =
                        (x.width().bound, if row == 0 { x.width().bound } else { 64 });
                    let chosen = input(builder, "chosen", DType::I32, x.dim(0), &[used]);
                    let stack = |name, shape: [usize; 2]| {
                        builder.weight(name, Type::new(dtype, [count, shape[0], shape[1]]))
                    };
                    let x = norm(x, "norm").unsqueeze(1);
                    let mut y = x.expert_matmul(stack("up", [hidden, width]), chosen);
                    if row == 0 {
                        y = y * x
                            .expert_matmul(stack("gate", [hidden, width]), chosen)
                            .silu();
                        y = y.expert_matmul(stack("down", [64, hidden]), chosen);
                    }
                    builder.output("y", y);
                },
            );
            let case = case.rows(&[1, 4, tokens], &[1, 3, tokens - 3, 0, tokens]);
            // Some indices are out of range, and the last expert is taken most often.
            cases.push(case.input("chosen", |random, chosen| {
                chosen.fill_with(|| random.random_range(-1..count as i32 * 3 / 2).into());
            }));
        }
    }
    check(cases);
}

#[test]
fn lookups() {
    check(weight_types().map(|dtype| {
        let case = Case::new(format!("lookup/{dtype}"), |builder| {
            let (rows, depth) = (
                builder.symbol("rows", 40),
                291usize.next_multiple_of(dtype.block()),
            );
            // Inputs run from -20 to 20, so they leave the table at both ends.
            let table = builder.weight("table", Type::new(dtype, [19, depth]));
            let found = table.gather(input(builder, "indices", DType::I32, rows, &[]));
            builder.output("rows", found);
        });
        case.rows(&[40], &[1, 37, 0, 40])
    }));
}
