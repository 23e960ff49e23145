//! A tiny language model, through prefill and decoding, and the checks that need a whole model.

use rand::RngExt;
use tensorkiln_ir::language::PAGE;
use tensorkiln_ir::{Attention, Bucket, DType, Device, Gpu, Home, Number, Pairing, Step, Type};

use crate::case::{Case, input, linear, norm};
use crate::harness::{Checker, bits, check, check_on, full};
use crate::plan;
use crate::targets::{GPU, MACHINES, Machine};

const WIDTH: usize = 256;
const HEAD: usize = 32;
const VOCABULARY: usize = 101;

/// Two sequences: one's prompt, a step of both, then a token of one and a token of each.
pub fn transformer(name: &str, dtype: &str, layers: usize) -> Case {
    let dtype: DType = dtype.parse().unwrap();
    let runs: [&[usize]; 4] = [&[0; 21], &[0, 1, 1, 1, 1, 1], &[0], &[0, 1]];
    let mut case = Case::new(format!("transformer/{dtype}/{name}"), |builder| {
        let tokens = builder.symbol("tokens", 24);
        let [ids, positions, owners] = ["ids", "positions", "owners"]
            .map(|name| input(builder, name, DType::I32, tokens, &[]));
        let table = builder.constant([1.0, 0.0], Type::new(DType::I32, [2, 1]));
        let slots = table.gather(owners).reshape([tokens]) * PAGE as f64 + positions;
        let frequencies = (0..HEAD / 2).map(|pair| 0.6f64.powi(pair as i32));
        let frequencies = builder.constant(frequencies, Type::new(DType::F32, [HEAD / 2]));
        let angles = positions.cast(DType::F32).unsqueeze(1) * frequencies;
        let settings = Attention {
            scale: Number(1.0 / (HEAD as f64).sqrt()),
            window: None,
            soft_cap: None,
            alibi: None,
        };
        let embedding = builder.weight("embedding", Type::new(dtype, [VOCABULARY, WIDTH]));
        let mut x = embedding.gather(ids) * 16.0;
        for layer in 0..layers {
            let name = |part: &str| format!("{layer}.{part}");
            let h = norm(x, &name("attention_norm"));
            let [q, k, v] = [("q", 8), ("k", 2), ("v", 2)]
                .map(|(part, heads)| linear(h, &name(part), dtype, heads * HEAD).heads(HEAD));
            let [q, k] = [q, k].map(|x| x.rope(Pairing::Halves, angles.cos(), angles.sin()));
            let [keys, values] = [("keys", k), ("values", v)].map(|(part, rows)| {
                let ty = Type::new(DType::F16, [2, PAGE, 2, HEAD]);
                builder.state(&name(part), ty).scatter(slots, rows)
            });
            let attended = q.attention(settings, [keys, values, table, owners, positions]);
            x = x + linear(attended.join_heads(), &name("output"), dtype, WIDTH);
            let h = norm(x, &name("ffn_norm"));
            let [gate, up] = ["gate", "up"].map(|part| linear(h, &name(part), dtype, WIDTH));
            x = x + linear(gate.silu() * up, &name("down"), dtype, WIDTH);
        }
        let logits = norm(x, "norm").matmul(embedding);
        builder.output("logits", logits);
        // With 8-bit activations, too many tokens are within tolerance of the best.
        if dtype.block() == 1 {
            builder.output("best", logits.argmax());
        }
    })
    .runs(runs.map(|owners| vec![owners.len()]))
    .input("ids", |random, ids| {
        ids.fill_with(|| random.random_range(0..VOCABULARY) as f64)
    });
    case.options.buckets = [1, 2, 24].map(|tokens| Bucket(vec![tokens])).into();
    let mut lengths = [0.0; 2];
    for (step, owners) in case.steps.iter_mut().zip(runs) {
        let position = |&owner: &usize| {
            lengths[owner] += 1.0;
            lengths[owner] - 1.0
        };
        step.inputs
            .insert("positions".into(), owners.iter().map(position).collect());
        step.inputs
            .insert("owners".into(), owners.iter().map(|&o| o as f64).collect());
    }
    case
}

#[test]
fn prefill_and_decoding() {
    let mut cases = vec![transformer("fused", "q4_k", 2)];
    if full() {
        let mut unfused = transformer("unfused", "f32", 1);
        unfused.options.fuse = false;
        cases.extend([
            transformer("fused", "f16", 2),
            transformer("fused", "q8_0", 2),
            unfused,
        ]);
    }
    check(cases);
}

#[test]
fn split_over_devices() {
    let Some((_, gpu)) = &*GPU else { return };
    let case = transformer("split", "f16", 4);
    let weights: usize = case.weights().values().map(Vec::len).sum();
    let small = Gpu {
        memory: weights * 2 / 3,
        ..gpu.clone()
    };
    let machines = vec![
        Machine::with_gpus("vulkan-and-cpu", vec![small.clone()]),
        Machine::with_gpus("vulkan-twice", vec![small, gpu.clone()]),
    ];
    for (machine, second) in machines.iter().zip([Device::Cpu, Device::Vulkan(1)]) {
        let compiled = Checker::new(&case).compile(machine).unwrap();
        let plan = &compiled.program.plan;
        for device in [Device::Vulkan(0), second] {
            let used = plan.kernels.iter().any(|kernel| kernel.device == device);
            assert!(used, "{}: nothing runs on {device}", machine.name);
        }
        assert!(
            !plan.notes.is_empty(),
            "the plan does not say why it is split"
        );
    }
    check_on([(case, machines)]);
}

#[test]
fn a_chain_that_stalls_fails_once_and_then_has_barriers() {
    let Some((_, gpu)) = GPU.as_ref().filter(|(_, gpu)| gpu.in_order) else {
        return eprintln!("SKIPPED: no device chains its dispatches");
    };
    let case = transformer("stalled", "q8_0", 1);
    let mut checker = Checker::new(&case);
    let mut compiled = checker
        .compile(&Machine::with_gpus("vulkan", vec![gpu.clone()]))
        .unwrap();
    // Those that claim to count their workgroups, and do not, leave the others waiting.
    for code in &mut compiled.program.code {
        if let tensorkiln::ir::Code::Vulkan(launches) = code {
            launches.iter_mut().for_each(|launch| launch.chained = true);
        }
    }
    let mut context = Checker::context(&compiled, 1).unwrap();
    let error = checker.run_in(&mut context, &compiled).unwrap_err();
    assert!(error.to_string().contains("gave up waiting"), "{error}");
    let results = checker.run_in(&mut context, &compiled).unwrap();
    checker.judge(&compiled.program.plan, &results).unwrap();
}

#[test]
fn any_number_of_threads_gives_the_same_bits() {
    let case = transformer("threads", "q4_k", 2);
    let checker = Checker::new(&case);
    for machine in MACHINES
        .iter()
        .filter(|machine| machine.target.gpus.is_empty())
    {
        let compiled = checker.compile(machine).unwrap();
        let [one, others @ ..] =
            [1, 2, 3, 9].map(|threads| checker.run(&compiled, threads).unwrap());
        for other in &others {
            assert!(bits(&one).eq(bits(other)), "on {}", machine.name);
        }
    }
}

#[test]
fn the_harness_sees_one_wrong_element() {
    for (dtype, error) in [("f32", 0.01), ("q4_k", 0.3)] {
        let case = transformer("wrong", dtype, 1);
        let mut checker = Checker::new(&case);
        let compiled = checker.compile(&MACHINES[0]).unwrap();
        let (plan, mut results) = (&compiled.program.plan, checker.run(&compiled, 1).unwrap());
        checker.judge(plan, &results).unwrap();
        results[2][0][17] += error;
        let fault = checker.judge(plan, &results).unwrap_err();
        assert!(
            fault.contains("1 of [1, 101] wrong: first [0, 17]"),
            "{fault}"
        );
    }
}

#[test]
fn the_plan_checker_sees_a_lost_barrier_and_shared_memory() {
    let case = transformer("broken", "f32", 1);
    let compiled = Checker::new(&case).compile(&MACHINES[0]).unwrap();
    let sound = &compiled.program.plan;
    assert_eq!(plan::faults(sound), [""; 0]);

    let mut racing = sound.clone();
    let steps = &mut racing.schedules[0].steps;
    steps.remove(
        steps
            .iter()
            .position(|step| *step == Step::Barrier)
            .unwrap(),
    );
    assert!(plan::faults(&racing).concat().contains("no barrier"));

    let mut crowded = sound.clone();
    for buffer in &mut crowded.schedules[0].buffers {
        if let Home::Scratch(offset) = &mut buffer.home {
            *offset = 0;
        }
    }
    assert!(plan::faults(&crowded).concat().contains("is live"));
}
