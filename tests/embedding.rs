//! The library as a host application uses it: `.kiln` files, the choice of device, and running.
#![allow(unsafe_code, reason = "it counts allocations")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytemuck::{cast_slice, cast_slice_mut};
use tensorkiln::ir::{Builder, DType, Device, Graph, Target, Type};
use tensorkiln::runtime::artifact::Error as FileError;
use tensorkiln::runtime::vulkan::Kind;
use tensorkiln::runtime::{self, cpu::Threads};
use tensorkiln::{
    Artifact, Choice, Compiler, Context, Executable, Loader, Options, Source, Stage, engine, target,
};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: it hands every call to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const WIDTH: usize = 96;

type Weights = HashMap<String, Vec<u8>>;

fn wave(count: usize, phase: usize) -> Vec<f32> {
    Vec::from_iter((0..count).map(|i| ((i * i % 1009 + phase) as f32).sin() * 0.2))
}

/// Residual layers on up to `rows` rows. `odd` is a layer with another activation.
fn network(rows: usize, layers: usize, odd: Option<usize>) -> (Graph, Weights) {
    let (builder, mut weights) = (Builder::default(), Weights::new());
    let rows = builder.symbol("rows", rows);
    let mut x = builder.input("x", Type::new(DType::F32, [rows, WIDTH.into()]));
    for layer in 0..layers {
        let name = format!("layer.{layer}.w");
        let h = x
            .rms_norm(1e-5)
            .matmul(builder.weight(&name, Type::new(DType::F32, [WIDTH; 2])));
        x = x + if odd == Some(layer) {
            h.tanh()
        } else {
            h.silu()
        };
        weights.insert(name, cast_slice(&wave(WIDTH * WIDTH, layer)).to_vec());
    }
    builder.output("y", x);
    (builder.finish().unwrap(), weights)
}

fn jit((graph, weights): &(Graph, Weights), target: &Target) -> Artifact {
    tensorkiln::compile(graph, weights, target, &Options::default()).unwrap()
}

fn on_cpu(model: &(Graph, Weights), options: &runtime::Options) -> Executable {
    jit(model, &target("cpu").unwrap()).load(options).unwrap()
}

fn saved((graph, weights): &(Graph, Weights), targets: Vec<Target>) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.kiln");
    Compiler::new(targets).save(graph, weights, &path).unwrap();
    std::fs::read(path).unwrap()
}

fn result(context: &mut Context, rows: usize) -> Vec<u32> {
    context.input_mut(0)[..rows * WIDTH].copy_from_slice(&wave(rows * WIDTH, 7));
    context.run(&[rows]).unwrap();
    assert!(context.output::<f32>(0).iter().all(|y| y.is_normal()));
    context.output(0).to_vec()
}

fn has_vulkan() -> bool {
    let found = runtime::vulkan::devices().inspect_err(|why| {
        assert!(std::env::var_os("CI").is_none(), "CI needs Vulkan: {why}");
        let skipped = format!("SKIPPED: Vulkan in a host application: {why}\n");
        std::io::Write::write_all(&mut std::io::stderr(), skipped.as_bytes()).unwrap();
    });
    found.is_ok()
}

#[test]
fn a_file_gives_the_bits_of_the_jit_on_each_device() {
    let model = network(5, 2, None);
    let targets = ["x86-64", "vulkan-min", "cpu"].map(|name| target(name).unwrap());
    let bytes = saved(&model, targets.to_vec());
    assert!(
        bytes == saved(&model, targets.to_vec()),
        "equal input, other bytes"
    );
    let file = Artifact::from_bytes(&bytes).unwrap();
    assert_eq!(file.graph().unwrap(), model.0);

    let vulkan = has_vulkan().then_some((Choice::Vulkan(vec![0]), &targets[1]));
    for (choice, best) in [(Choice::Cpu, &targets[2])].into_iter().chain(vulkan) {
        let load = |artifact: &Artifact| artifact.load_on(&choice, &Default::default()).unwrap();
        let (ahead, now) = (load(&file), load(&jit(&model, best)));
        assert_eq!(&ahead.plan().target, best);
        let [ahead, now] = [ahead, now].map(|loaded| result(&mut loaded.context().unwrap(), 3));
        assert_eq!(ahead, now);
    }
}

#[test]
fn every_cut_and_every_changed_byte_is_refused() {
    let mut bytes = saved(&network(1, 1, None), vec![target("x86-64").unwrap()]);
    for at in (0..700)
        .chain((700..bytes.len()).step_by(97))
        .chain(bytes.len() - 8..bytes.len())
    {
        let cut = Artifact::from_bytes(&bytes[..at]).unwrap_err();
        assert!(
            at == 0 || matches!(cut, FileError::Truncated { .. }),
            "{at}: {cut}"
        );
        bytes[at] ^= 0x10;
        assert!(Artifact::from_bytes(&bytes).is_err(), "byte {at}");
        bytes[at] ^= 0x10;
    }
    Artifact::from_bytes(&bytes).unwrap();
    bytes[8] = 2;
    assert!(matches!(
        Artifact::from_bytes(&bytes),
        Err(FileError::Newer(2))
    ));
}

#[test]
fn code_for_another_machine_is_refused_with_what_is_missing() {
    let mut future = target("x86-64").unwrap();
    future.cpu.features.insert("avx1024".into());
    let bytes = saved(
        &network(1, 1, None),
        vec![future, target("vulkan-min").unwrap()],
    );
    let file = Artifact::from_bytes(&bytes).unwrap();
    let reason = file
        .load_on(&Choice::Cpu, &Default::default())
        .unwrap_err()
        .to_string();
    assert!(
        reason.contains("lacks avx1024") && reason.contains("needs a GPU"),
        "{reason}"
    );
}

#[test]
fn auto_takes_the_discrete_gpu_and_never_the_software_one() {
    use Kind::*;
    let among = |choice: &str, kinds: &[Kind]| choice.parse::<Choice>()?.among(kinds);
    assert_eq!(
        among("auto", &[Software, Integrated, Discrete]),
        Ok(vec![2])
    );
    assert_eq!(
        among("auto", &[Discrete, Integrated, Discrete]),
        Ok(vec![0, 2])
    );
    assert_eq!(among("vulkan", &[Software, Integrated]), Ok(vec![1]));
    assert_eq!(among("vulkan", &[Software]), Ok(vec![0]));
    assert_eq!(among("vulkan:1,0", &[Software, Discrete]), Ok(vec![1, 0]));
    for refused in ["auto", "cpu", "vulkan:1", "vulkan:0,0", "vulkan:", "gpu"] {
        assert!(among(refused, &[Software]).is_err(), "{refused}");
    }
}

#[test]
fn runs_on_the_callers_memory_give_the_same_bits_and_allocate_nothing() {
    let mut context = on_cpu(&network(64, 2, None), &Default::default())
        .context()
        .unwrap();
    for rows in [64, 5, 0] {
        let expected = result(&mut context, rows);
        context.input_mut::<f32>(0).fill(f32::NAN);
        // Off by one element, so that the slices have no more alignment than their type.
        let input = [&[0.0], &wave(rows * WIDTH, 7)[..]].concat();
        let mut output = vec![7u32; rows * WIDTH + 2];
        let mut run = |context: &mut Context| {
            let output = cast_slice_mut(&mut output[1..=rows * WIDTH]);
            context
                .run_with(&[rows], &[cast_slice(&input[1..])], &mut [output])
                .unwrap();
        };
        run(&mut context);
        assert_eq!(
            context.input_mut::<f32>(0)[0].is_nan(),
            rows != 5,
            "copied, or not"
        );
        let before = ALLOCATIONS.get();
        run(&mut context);
        context.run(&[rows]).unwrap();
        assert_eq!(ALLOCATIONS.get(), before);
        assert_eq!(output, [&[7], &expected[..], &[7]].concat());
    }
    let short = context.run_with(&[2], &[&[0; 4]], &mut [&mut [0; 8 * WIDTH]]);
    assert_eq!(short.unwrap_err().to_string(), "`x` has 768 bytes, not 4");
}

#[test]
fn contexts_share_a_hosts_pool_from_many_threads() {
    let model = network(256, 3, None);
    let expected = result(
        &mut on_cpu(&model, &Default::default()).context().unwrap(),
        256,
    );
    let jobs = Arc::new(AtomicUsize::new(0));
    let counted = jobs.clone();
    let eager = Threads::borrowed(3, move |job| {
        counted.fetch_add(1, Ordering::Relaxed);
        rayon::spawn(job);
    });
    // A pool that never gets round to its jobs holds nothing up.
    for pool in [eager, Threads::borrowed(3, drop)] {
        let options = runtime::Options {
            pool: Some(pool.unwrap()),
            ..Default::default()
        };
        let executable = on_cpu(&model, &options);
        std::thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| {
                    assert_eq!(result(&mut executable.context().unwrap(), 256), expected)
                });
            }
        });
    }
    assert!(jobs.load(Ordering::Relaxed) > 0);
}

#[test]
fn a_cancelled_run_stops_and_the_next_one_is_right() {
    let model = network(256, 3, None);
    let mut executables = vec![on_cpu(&model, &Default::default())];
    if has_vulkan() {
        let artifact = jit(&model, &target("vulkan-min").unwrap());
        executables.push(
            artifact
                .load_on(&Choice::Vulkan(vec![0]), &Default::default())
                .unwrap(),
        );
    }
    for executable in executables {
        let mut context = executable.context().unwrap();
        let (expected, canceller) = (result(&mut context, 256), context.canceller());
        std::thread::spawn(move || canceller.cancel());
        let stopped = std::iter::repeat_with(|| context.run(&[256])).find(Result::is_err);
        assert_eq!(stopped, Some(Err(runtime::Error::Cancelled)));
        assert_eq!(result(&mut context, 256), expected);
    }
}

#[test]
fn a_split_run_allocates_nothing_and_survives_a_panic_while_the_gpu_works() {
    if !has_vulkan() {
        return;
    }
    let builder = Builder::default();
    let x = builder.input(
        "x",
        Type::new(DType::F32, [builder.symbol("rows", 256), WIDTH.into()]),
    );
    let names = ["here", "there"];
    let [here, there] =
        names.map(|name| x.matmul(builder.weight(name, Type::new(DType::F32, [WIDTH; 2]))));
    builder.output("y", (here.softmax() + there.softmax()).softmax());
    let weights = names.map(|name| {
        (
            name.into(),
            cast_slice(&wave(WIDTH * WIDTH, name.len())).to_vec(),
        )
    });
    let mut target = target("vulkan-min").unwrap();
    target.gpus[0].without = vec!["^here".into()];
    let artifact = jit(&(builder.finish().unwrap(), weights.into()), &target);
    let context = |pool| {
        let options = runtime::Options {
            pool: Some(pool),
            ..Default::default()
        };
        let executable = artifact.load_on(&Choice::Vulkan(vec![0]), &options);
        executable.unwrap().context().unwrap()
    };
    let mut plain = context(Threads::new(Some(2)).unwrap());
    let expected = result(&mut plain, 256);
    // The validation layers allocate through their own library, which is not counted.
    let before = ALLOCATIONS.get();
    plain.run(&[256]).unwrap();
    assert_eq!(ALLOCATIONS.get(), before);

    let jobs = AtomicUsize::new(0);
    let spawn = move |_| {
        assert!(
            jobs.fetch_add(1, Ordering::Relaxed) > 0,
            "the pool is closed"
        )
    };
    let mut failing = context(Threads::borrowed(2, spawn).unwrap());
    assert!(catch_unwind(AssertUnwindSafe(|| failing.run(&[256]))).is_err());
    assert_eq!(result(&mut failing, 256), expected);
}

#[test]
fn layers_fold_and_a_small_change_gives_a_small_diff() {
    let h100 = target("h100").unwrap();
    let text = |odd, stage| {
        tensorkiln::snapshot(&network(1, 32, odd).0, &h100, stage, &Options::default()).unwrap()
    };
    let (plain, changed) = (text(None, Stage::Plan), text(Some(9), Stage::Plan));
    assert!(
        plain.lines().count() < 20 && plain.contains("layer.*.w"),
        "{plain}"
    );
    assert!(
        changed.lines().count() < plain.lines().count() + 8,
        "{changed}"
    );
    let line = changed.lines().find(|line| line.contains("tanh"));
    assert!(
        line.is_some_and(|line| line.ends_with("layer.9.w")),
        "{changed}"
    );
    assert!(text(None, Stage::Fused).contains("exp("));

    let plan = tensorkiln::lower(&network(1, 32, None).0, &h100, &Options::default()).unwrap();
    let dispatches = tensorkiln::dispatches(&plan, &plan.schedules[0]);
    assert_eq!(
        (dispatches.len(), &dispatches[31].writes[..]),
        (32, &["y"][..])
    );
    assert_eq!(dispatches[9].reads, ["layer.9.w"]);
    assert_eq!(dispatches[9].selected.device, Device::Vulkan(0));
}

/// The file is never made again: every release must open it. It holds a one-layer Llama with random
/// weights, for which transformers gave these tokens and logits.
#[test]
fn a_version_1_file_runs_through_its_stable_part() {
    let source = Source::open(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/data/version-1.kiln"
    ))
    .unwrap();
    let tokenizer = engine::Tokenizer::new(source.text().unwrap().unwrap()).unwrap();
    let prompt = engine::Chat::user("A kiln fires clay.")
        .request(&tokenizer)
        .unwrap()
        .prompt;
    assert_eq!(
        prompt,
        [0, 86, 84, 70, 83, 27, 222, 34, 271, 270, 269, 15, 200]
    );

    // With a target, even the build that wrote the file leaves its programs aside.
    let loader = Loader {
        target: Some(target("cpu").unwrap()),
        ..Loader::default()
    };
    let executable = loader.load(&source, &source.limits().unwrap(), &Options::default());
    let mut last = Vec::new();
    let mut context = executable.unwrap().context().unwrap();
    engine::logits(&mut context, &prompt, 1, |row| last = row.to_vec()).unwrap();
    let expected = [1.40577, -2.03539, 0.37773, 1.6525, -0.08021, -1.32857];
    let close = last
        .iter()
        .zip(expected)
        .all(|(found, exact)| (found - exact).abs() < 0.01);
    assert!(close && last.len() == 272, "{:?}", &last[..6]);
}
