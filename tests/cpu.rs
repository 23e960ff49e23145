//! Every CPU tier that this machine has, against the interpreter and against itself: in any batch
//! and on any number of threads, a row has the same bits.

use std::collections::HashMap;
use std::f32::consts::FRAC_PI_2;

use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use tensorkiln::ir::{
    Attention, Bucket, Builder, DType, Derived, Format, Function, Graph, Interpreter, Number,
    Recipe, Target, Type, Window,
};
use tensorkiln::{Artifact, Context, Options, runtime};

type Weights = HashMap<String, Vec<u8>>;
type Inputs = HashMap<String, Vec<f64>>;

fn tiers() -> impl Iterator<Item = (&'static str, Target)> {
    let host = runtime::cpu::host();
    let names = ["x86-64", "avx2", "avx-vnni", "avx512", "avx512-bf16", "amx"];
    names.into_iter().filter_map(move |name| {
        let mut target = Target::built_in(name).unwrap();
        target.cpu.architecture = host.architecture.clone();
        if !target.cpu.features.is_subset(&host.features) {
            eprintln!("SKIPPED: this processor cannot run the {name} tier");
            return None;
        }
        Some((name, target))
    })
}

/// Compiles a graph whose only symbol has these bounds.
fn compile(graph: &Graph, weights: &Weights, target: &Target, bounds: &[usize]) -> Artifact {
    let options = Options {
        buckets: bounds.iter().map(|&bound| Bucket(vec![bound])).collect(),
        ..Options::default()
    };
    tensorkiln::compile(graph, weights, target, &options).unwrap()
}

fn start(artifact: &Artifact, threads: usize) -> Context {
    let options = runtime::Options {
        threads: Some(threads),
        ..Default::default()
    };
    artifact.load(&options).unwrap().context().unwrap()
}

fn run(context: &mut Context, lengths: &[usize], inputs: &Inputs) -> Vec<Vec<f32>> {
    for (index, port) in context.plan().inputs.clone().iter().enumerate() {
        let words = inputs[&port.name].iter().map(|&x| match port.ty.dtype {
            DType::I32 => x as i32 as u32,
            _ => (x as f32).to_bits(),
        });
        let buffer = context.input_mut::<u32>(index).iter_mut();
        buffer.zip(words).for_each(|(to, word)| *to = word);
    }
    context.run(lengths).unwrap();
    let outputs = 0..context.plan().outputs.len();
    outputs.map(|i| context.output(i).to_vec()).collect()
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

/// The first output, which must have the same bits on one thread as on `threads`.
fn on_one_thread_and(threads: usize, artifact: &Artifact, inputs: &Inputs, case: &str) -> Vec<f32> {
    let [one, many] =
        [1, threads].map(|threads| run(&mut start(artifact, threads), &[], inputs).remove(0));
    assert!(bits(&one) == bits(&many), "{case}");
    one
}

fn assert_close(found: &[f32], exact: &[f64], tolerance: f64, case: &str) {
    assert_eq!(found.len(), exact.len(), "{case}");
    let size = exact.iter().fold(0.0, |size, x| x.abs().max(size));
    for (at, (&found, exact)) in found.iter().zip(exact).enumerate() {
        let error = (f64::from(found) - exact).abs();
        assert!(
            error <= tolerance * size,
            "{case}, element {at}: {found} for {exact}"
        );
    }
}

fn uniform(rng: &mut StdRng, count: usize) -> Vec<f64> {
    (0..count)
        .map(|_| rng.random_range(-1_f32..1.0).into())
        .collect()
}

/// Random bytes, drawn again until each block's largest weight is near 1.
fn random_weights(rng: &mut StdRng, dtype: DType, count: usize) -> Vec<u8> {
    let mut bytes = vec![0; dtype.bytes(count)];
    let mut values = vec![0.0_f32; dtype.block()];
    for block in bytes.chunks_mut(dtype.bytes(dtype.block())) {
        loop {
            rng.fill(block);
            dtype.decode(block, &mut values);
            if values.iter().all(|x| x.abs() < 4.0) && values.iter().any(|x| x.abs() > 0.02) {
                break;
            }
        }
    }
    bytes
}

/// Rows that 8 bits hold exactly, so that quantized kernels can be held to rounding errors. The
/// first two are all of one sign and the largest size, which is where short sums would overflow.
fn whole_inputs(rng: &mut StdRng, rows: usize, depth: usize, block: usize) -> Vec<f64> {
    let mut values = Vec::new();
    for index in 0..rows * depth / block {
        let scale = 0.5_f64.powi(rng.random_range(5..8));
        let mut whole: Vec<i32> = (0..block).map(|_| rng.random_range(-127..=127)).collect();
        match index * block / depth {
            0 => whole.fill(127),
            1 => whole.fill(-127),
            _ => whole[rng.random_range(0..block)] = -127,
        }
        values.extend(whole.into_iter().map(|x| f64::from(x) * scale));
    }
    values
}

#[test]
fn matmul_and_lookup_are_right_and_keep_their_bits() {
    const ROWS: usize = 75;
    let rng = &mut StdRng::seed_from_u64(1);
    let floats = [DType::F32, DType::F16, DType::BF16];
    for dtype in floats
        .into_iter()
        .chain(Format::all().map(DType::Quantized))
    {
        let (depth, columns) = match dtype.block() {
            1 => (331, 149),
            32 => (608, 149),
            64 => (576, 149),
            _ => (512, 149),
        };
        let builder = Builder::default();
        let rows = builder.symbol("rows", ROWS);
        let x = builder.input("x", Type::new(DType::F32, [rows, depth.into()]));
        let ids = builder.input("ids", Type::new(DType::I32, [rows]));
        let names = ["single", "gate", "up"];
        let [single, gate, up] =
            names.map(|n| builder.weight(n, Type::new(dtype, [columns, depth])));
        builder.output("single", x.matmul(single));
        builder.output("pair", x.matmul(gate) - x.matmul(up) * 0.5);
        builder.output("rows", single.gather(ids));
        let graph = builder.finish().unwrap();
        let weights = names.map(|name| (name.into(), random_weights(rng, dtype, columns * depth)));
        let weights = Weights::from(weights);
        let x = match dtype {
            DType::Quantized(format) => whole_inputs(rng, ROWS, depth, format.coding().block),
            _ => uniform(rng, ROWS * depth),
        };
        let ids = (0..ROWS)
            .map(|_| rng.random_range(-5..160).into())
            .collect();
        let inputs = Inputs::from([("x".into(), x), ("ids".into(), ids)]);
        let mut interpreter = Interpreter::new(&graph, &weights).unwrap();
        let exact = interpreter.run(&[ROWS], &inputs).unwrap();
        let rounded = (dtype == DType::BF16).then(|| {
            let mut inputs = inputs.clone();
            let x = inputs.get_mut("x").unwrap();
            x.iter_mut().for_each(|x| *x = dtype.round(*x));
            interpreter.run(&[ROWS], &inputs).unwrap()
        });

        for (tier, target) in tiers() {
            let exact = rounded
                .as_ref()
                .filter(|_| tier == "avx512-bf16")
                .unwrap_or(&exact);
            let artifact = compile(&graph, &weights, &target, &[1, 8, ROWS]);
            let all = run(&mut start(&artifact, 1), &[ROWS], &inputs);
            let case = format!("{dtype} on {tier}");
            let tolerance = if tier == "amx" && dtype == DType::BF16 {
                3e-5
            } else {
                3e-6
            };
            for (found, exact) in all.iter().zip(exact) {
                assert_close(found, &exact.data, tolerance, &case);
            }

            // The rows come in reverse, so that each has other neighbours, and inexact values.
            let mut inputs = inputs.clone();
            let x = uniform(rng, ROWS * depth);
            inputs.insert(
                "x".into(),
                x.chunks(depth).rev().flatten().copied().collect(),
            );
            let reversed = run(&mut start(&artifact, 1), &[ROWS], &inputs);
            inputs.insert("x".into(), x);
            let mut context = start(&artifact, 3);
            for rows in [0, 1, 2, 3, 5, 8, 9, 13, 16, 17, 22, 33, 50, ROWS] {
                for (found, all) in run(&mut context, &[rows], &inputs)
                    .iter()
                    .zip(&reversed[..2])
                {
                    let alike = all.chunks(columns).rev().take(rows).flat_map(bits);
                    assert!(bits(found).into_iter().eq(alike), "{case}, {rows} rows");
                }
            }
        }
    }
}

#[test]
fn matmul_takes_more_rows_and_depth_than_it_stages_at_once() {
    let rng = &mut StdRng::seed_from_u64(2);
    for (rows, depth, columns) in [(1100, 64, 70), (2, 300_000, 3)] {
        let builder = Builder::default();
        let x = builder.input("x", Type::new(DType::F32, [rows, depth]));
        let w = builder.weight("w", Type::new(DType::F16, [columns, depth]));
        builder.output("y", x.rms_norm(1e-5).matmul(w));
        let graph = builder.finish().unwrap();
        let weights =
            Weights::from([("w".into(), random_weights(rng, DType::F16, columns * depth))]);
        let inputs = Inputs::from([("x".into(), uniform(rng, rows * depth))]);
        let exact = Interpreter::new(&graph, &weights)
            .unwrap()
            .run(&[], &inputs)
            .unwrap();
        for (tier, target) in tiers() {
            let found = run(
                &mut start(&compile(&graph, &weights, &target, &[]), 2),
                &[],
                &inputs,
            );
            assert_close(
                &found[0],
                &exact[0].data,
                1e-4,
                &format!("{rows} rows on {tier}"),
            );
        }
    }
}

/// The prologue has a loop for each pixel's channels, which may end in part of a vector.
#[test]
fn matmul_of_gathered_pixels() {
    [2, 3, 5, 8, 11].into_iter().for_each(gathered_pixels);
}

fn gathered_pixels(channels: usize) {
    let (rng, rows, taps, pixels, columns) = (&mut StdRng::seed_from_u64(7), 9, 49, 30, 20);
    let builder = Builder::default();
    let image = builder.input("image", Type::new(DType::F32, [pixels, channels]));
    let ids = builder.input("ids", Type::new(DType::I32, [rows, taps]));
    let w = builder.weight("w", Type::new(DType::F32, [columns, channels * taps]));
    builder.output("y", image.gather(ids).join_heads().matmul(w));
    let graph = builder.finish().unwrap();
    let weights = random_weights(rng, DType::F32, columns * channels * taps);
    let weights = Weights::from([("w".into(), weights)]);
    let ids = (0..rows * taps).map(|_| rng.random_range(-2..33).into());
    let inputs = Inputs::from([
        ("ids".into(), ids.collect()),
        ("image".into(), uniform(rng, channels * pixels)),
    ]);
    let mut interpreter = Interpreter::new(&graph, &weights).unwrap();
    let exact = interpreter.run(&[], &inputs).unwrap();
    for (tier, target) in tiers() {
        let mut context = start(&compile(&graph, &weights, &target, &[]), 2);
        assert_eq!(context.plan().kernels.len(), 1, "the gather is fused");
        assert_close(
            &run(&mut context, &[], &inputs)[0],
            &exact[0].data,
            3e-6,
            tier,
        );
    }
}

/// The interpreter sums each window as it is, where the CPU may take Winograd's fewer products.
#[test]
fn convolutions_are_right_and_keep_their_bits() {
    let uneven = |size: [usize; 2], stride: [usize; 2], padding: [usize; 2]| Window {
        size: size.into(),
        stride: stride.into(),
        padding: padding.into(),
        dilation: Vec::new(),
    };
    // The input, the window, and the points that each tile is mixed into.
    let cases = [
        (vec![14, 11, 128], Window::new(&[3, 3], 1, 1), 36),
        (vec![7, 7, 43], Window::new(&[3, 3], 1, 1), 6),
        (vec![2, 8, 9, 65], uneven([3, 2], [1, 2], [0, 1]), 6),
        (vec![45, 129], Window::new(&[3], 1, 4), 6),
        (vec![9, 9, 43], Window::new(&[3, 3], 2, 1), 1),
    ];
    let rng = &mut StdRng::seed_from_u64(11);
    for (shape, window, points) in cases {
        let depth = window.size.iter().product::<usize>() * shape[shape.len() - 1];
        let builder = Builder::default();
        let x = builder.input("x", Type::new(DType::F32, shape.clone()));
        let w = builder.weight("w", Type::new(DType::F32, [64, depth]));
        builder.output("y", x.apply(Derived::Im2row(window)).matmul(w).relu());
        let graph = builder.finish().unwrap();
        let weights = Weights::from([("w".into(), random_weights(rng, DType::F32, 64 * depth))]);
        let inputs = Inputs::from([("x".into(), uniform(rng, shape.iter().product()))]);
        let mut interpreter = Interpreter::new(&graph, &weights).unwrap();
        let exact = interpreter.run(&[], &inputs).unwrap();
        for (tier, target) in tiers() {
            let (artifact, case) = (
                compile(&graph, &weights, &target, &[]),
                format!("{tier} {shape:?}"),
            );
            let found = on_one_thread_and(5, &artifact, &inputs, &case);
            assert_close(&found, &exact[0].data, 1e-5, &case);
            let context = start(&artifact, 1);
            let blends =
                context
                    .plan()
                    .constants
                    .iter()
                    .find_map(|constant| match &constant.recipe {
                        Recipe::Blended(_, blends) => Some(blends.len()),
                        _ => None,
                    });
            assert_eq!(blends.unwrap_or(1), points, "{case}");
        }
    }
}

/// On one thread, each task takes some rows through all the columns. On many, they share the rows.
#[test]
fn many_rows_of_a_small_matmul_keep_their_bits() {
    let (rng, rows, depth, columns) = (&mut StdRng::seed_from_u64(6), 401, 512, 40);
    for dtype in ["q4_k", "q8_0", "f32", "bf16"].map(|name| name.parse::<DType>().unwrap()) {
        let builder = Builder::default();
        let x = builder.input("x", Type::new(DType::F32, [rows, depth]));
        builder.output(
            "y",
            x.matmul(builder.weight("w", Type::new(dtype, [columns, depth]))),
        );
        let graph = builder.finish().unwrap();
        let weights = Weights::from([("w".into(), random_weights(rng, dtype, columns * depth))]);
        let x = whole_inputs(rng, rows, depth, dtype.block().max(32));
        let inputs = Inputs::from([("x".into(), x)]);
        let mut interpreter = Interpreter::new(&graph, &weights).unwrap();
        let exact = interpreter.run(&[], &inputs).unwrap();
        for (tier, target) in tiers() {
            let (artifact, case) = (
                compile(&graph, &weights, &target, &[]),
                format!("{dtype} on {tier}"),
            );
            let found = on_one_thread_and(3, &artifact, &inputs, &case);
            assert_close(&found, &exact[0].data, 3e-6, &case);
        }
    }
}

/// Most rows choose one expert, so that it gets more than are multiplied at once.
#[test]
fn experts_are_right_and_keep_their_bits() {
    const ROWS: usize = 700;
    let rng = &mut StdRng::seed_from_u64(5);
    for dtype in ["q4_k", "q8_0", "f16", "bf16"].map(|name| name.parse::<DType>().unwrap()) {
        let (experts, columns, depth) = (5, 64, 256);
        let builder = Builder::default();
        let rows = builder.symbol("rows", ROWS);
        let x = builder.input("x", Type::new(DType::F32, [rows, depth.into()]));
        let chosen = builder.input("chosen", Type::new(DType::I32, [rows]));
        let names = ["gate", "up"];
        let [gate, up] = names.map(|name| {
            x.expert_matmul(
                builder.weight(name, Type::new(dtype, [experts, columns, depth])),
                chosen,
            )
        });
        builder.output("y", gate - up * 0.5);
        let graph = builder.finish().unwrap();
        let weights = Weights::from(names.map(|name| {
            (
                name.into(),
                random_weights(rng, dtype, experts * columns * depth),
            )
        }));
        let choose = |row: usize| {
            if row.is_multiple_of(5) {
                rng.random_range(-1..7).into()
            } else {
                2.0
            }
        };
        let chosen = (0..ROWS).map(choose).collect();
        let inputs = Inputs::from([
            ("chosen".into(), chosen),
            (
                "x".into(),
                whole_inputs(rng, ROWS, depth, dtype.block().max(32)),
            ),
        ]);
        let exact = Interpreter::new(&graph, &weights)
            .unwrap()
            .run(&[ROWS], &inputs)
            .unwrap();
        for (tier, target) in tiers() {
            let (artifact, case) = (
                compile(&graph, &weights, &target, &[8, ROWS]),
                format!("{dtype} on {tier}"),
            );
            let all = run(&mut start(&artifact, 1), &[ROWS], &inputs).remove(0);
            assert_close(&all, &exact[0].data, 3e-6, &case);
            let mut context = start(&artifact, 3);
            for rows in [0, 1, 8, 100] {
                let found = run(&mut context, &[rows], &inputs).remove(0);
                assert!(
                    bits(&found) == bits(&all[..rows * columns]),
                    "{case}, {rows} rows"
                );
            }
        }
    }
}

/// Two sequences fill a cache whose pages are shuffled. The same tokens ask in several batches.
#[test]
fn attention_is_right_and_keeps_its_bits() {
    const TOKENS: usize = 40;
    let rng = &mut StdRng::seed_from_u64(3);
    for (heads, kv_heads, key_size, value_size, page, width, window, cap) in [
        (8, 2, 64, 64, 64, 18, None, None),
        (3, 1, 80, 80, 64, 10, Some(100), None),
        (2, 2, 7, 131, 5, 110, None, Some(3.0)),
        (7, 1, 32, 16, 200, 3, Some(3), None),
    ] {
        let (context, pages) = (page * width, 2 * width);
        let builder = Builder::default();
        let tokens = builder.symbol("tokens", TOKENS);
        let slots = builder.iota(pages * page);
        let [keys, values] = [("keys", key_size), ("values", value_size)].map(|(name, size)| {
            let rows = builder.input(name, Type::new(DType::F32, [pages * page, kv_heads, size]));
            let ty = Type::new(DType::F16, [pages, page, kv_heads, size]);
            builder
                .state(&format!("cached_{name}"), ty)
                .scatter(slots, rows)
        });
        let queries = builder.input(
            "queries",
            Type::new(DType::F32, [tokens, heads.into(), key_size.into()]),
        );
        let table = builder.input("table", Type::new(DType::I32, [2, width]));
        let [sequences, last] =
            ["sequences", "last"].map(|name| builder.input(name, Type::new(DType::I32, [tokens])));
        let settings = Attention {
            scale: Number(0.9),
            window,
            soft_cap: cap.map(Number),
            alibi: None,
        };
        builder.output(
            "result",
            queries.attention(settings, [keys, values, table, sequences, last]),
        );
        let graph = builder.finish().unwrap();

        let mut table: Vec<usize> = (0..pages).collect();
        table.shuffle(rng);
        // The first sequence crosses a segment's end. Each one's last token sees a NaN, alone.
        let (split, starts) = (30, [context.min(530) - 30, context - 17]);
        let sequence = |token: usize| usize::from(token >= split);
        let position = |token: usize| starts[sequence(token)] + token % split;
        let each = |value: &dyn Fn(usize) -> usize| (0..TOKENS).map(|t| value(t) as f64).collect();
        let mut inputs = Inputs::from([
            ("queries".into(), uniform(rng, TOKENS * heads * key_size)),
            (
                "table".into(),
                table.iter().map(|&page| page as f64).collect(),
            ),
            ("sequences".into(), each(&sequence)),
            ("last".into(), each(&position)),
        ]);
        for (name, size) in [
            ("keys", kv_heads * key_size),
            ("values", kv_heads * value_size),
        ] {
            let mut cache = uniform(rng, pages * page * size);
            for token in [split - 1, TOKENS - 1] {
                for at in position(token)..context {
                    let slot = table[sequence(token) * width + at / page] * page + at % page;
                    cache[slot * size..][..size].fill(f64::NAN);
                }
            }
            inputs.insert(name.into(), cache);
        }
        let mut interpreter = Interpreter::new(&graph, &Weights::new()).unwrap();
        let exact = interpreter.run(&[TOKENS], &inputs).unwrap().remove(0).data;

        let row = heads * value_size;
        for (tier, target) in tiers() {
            let case = format!("{heads} heads of {key_size} on {tier}");
            let artifact = compile(&graph, &Weights::new(), &target, &[1, 4, TOKENS]);
            let all = run(&mut start(&artifact, 1), &[TOKENS], &inputs).remove(0);
            for tokens in [0..split - 1, split..TOKENS - 1] {
                let rows = tokens.start * row..tokens.end * row;
                assert_close(&all[rows.clone()], &exact[rows], 1e-5, &case);
            }
            let mut context = start(&artifact, 3);
            for tokens in [0..0, 0..1, 28..29, 10..14, 31..34, 5..25, 30..39] {
                let mut inputs = inputs.clone();
                for (name, size) in [("queries", heads * key_size), ("sequences", 1), ("last", 1)] {
                    inputs.get_mut(name).unwrap().drain(..tokens.start * size);
                }
                let found = run(&mut context, &[tokens.len()], &inputs).remove(0);
                let alike = &all[tokens.start * row..tokens.end * row];
                assert!(bits(&found) == bits(alike), "{case}, tokens {tokens:?}");
            }
        }
    }
}

#[test]
fn generated_functions_are_accurate() {
    let rng = &mut StdRng::seed_from_u64(4);
    let special = [
        0.0,
        1.0,
        65_504.0,
        65_519.9,
        65_520.0,
        88.7,
        89.0,
        1e-40,
        f32::MAX,
        f32::INFINITY,
        f32::NAN,
    ];
    let mut x: Vec<f32> = special.into_iter().flat_map(|x| [x, -x]).collect();
    x.extend((0..20_000).map(|_| f32::from_bits(rng.random())));
    x.extend((0..20_000).map(|_| rng.random_range(-90.0..90.0)));
    x.extend((0..20_000).map(|_| rng.random_range(0..700_000) as f32 * FRAC_PI_2));
    // Every tie between two 16-bit floats.
    x.extend((102 << 11..143 << 11).map(|bits: u32| f32::from_bits(bits << 12)));
    x.extend((0..1 << 16).map(|bits: u32| f32::from_bits(bits << 16 | 0x8000)));
    x.push(0.5);

    let functions = [
        Function::Exp,
        Function::Log,
        Function::Sin,
        Function::Cos,
        Function::Floor,
    ];
    let builder = Builder::default();
    let input = builder.input("x", Type::new(DType::F32, [x.len()]));
    for function in functions {
        builder.output(&format!("{function:?}"), input.map(function, &[]));
    }
    for dtype in [DType::F16, DType::BF16, DType::I32] {
        builder.output(&dtype.to_string(), input.cast(dtype).cast(DType::F32));
    }
    let graph = builder.finish().unwrap();
    let inputs = Inputs::from([("x".into(), x.iter().map(|&x| x.into()).collect())]);
    let exact = Interpreter::new(&graph, &Weights::new())
        .unwrap()
        .run(&[], &inputs)
        .unwrap();

    for (tier, target) in tiers() {
        let found = run(
            &mut start(&compile(&graph, &Weights::new(), &target, &[]), 2),
            &[],
            &inputs,
        );
        for (index, (found, exact)) in found.iter().zip(&exact).enumerate() {
            for ((&x, &found), &exact) in x.iter().zip(found).zip(&exact.data) {
                let allowed = match functions.get(index) {
                    Some(Function::Sin | Function::Cos) if x.is_finite() && x.abs() > 8e8 => 2.5,
                    Some(Function::Sin | Function::Cos) if x.abs() > 2e6 => 2e-7,
                    Some(Function::Floor) | None => 0.0,
                    Some(_) => 4e-7 * exact.abs() + 2e-38,
                };
                let same = found == exact as f32 || found.is_nan() && exact.is_nan();
                let close = (f64::from(found) - exact).abs() <= allowed;
                let name = &graph.outputs[index].0;
                assert!(
                    same || close,
                    "{name} of {x:e} on {tier}: {found:e} for {exact:e}"
                );
            }
        }
    }
}
