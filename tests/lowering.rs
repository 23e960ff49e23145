//! What the compiler makes of a small model, for machines that need not be here.
//!
//! After a change that is meant, `INSTA_UPDATE=always` rewrites the files in `snapshots/`.

use std::process::Command;

use insta::assert_snapshot;
use tensorkiln::ir::language::Limits;
use tensorkiln::ir::{Body, Bucket, Builder, DType, Device, Graph, Target, Type};
use tensorkiln::models::Model;
use tensorkiln::models::gguf::{Metadata, header};
use tensorkiln::{Options, Stage, Summary, listing, lower, snapshot};

/// A Llama with the formats of a Q4_K_M file. Lowering reads no weights, so they are a hole.
fn llama(layers: u32) -> Graph {
    let (width, hidden, vocabulary) = (1024, 3072, 2048);
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", "llama".to_string());
    metadata.set("llama.attention.layer_norm_rms_epsilon", 1e-5f32);
    for (key, value) in [
        ("block_count", layers),
        ("context_length", 2048),
        ("embedding_length", width),
        ("feed_forward_length", hidden),
        ("attention.head_count", 16),
        ("attention.head_count_kv", 4),
    ] {
        metadata.set(&format!("llama.{key}"), value);
    }
    let mut tensors = Vec::new();
    let mut add = |name: &str, dtype: &str, shape: &[u32]| {
        let shape = shape.iter().map(|&length| length as usize);
        tensors.push((
            format!("{name}.weight"),
            Type::new(dtype.parse().unwrap(), shape),
        ));
    };
    add("token_embd", "q6_k", &[vocabulary, width]);
    add("output_norm", "f32", &[width]);
    for layer in 0..layers {
        for (name, dtype, shape) in [
            ("attn_norm", "f32", &[width][..]),
            ("attn_q", "q4_k", &[width, width]),
            ("attn_k", "q4_k", &[width / 4, width]),
            ("attn_v", "q6_k", &[width / 4, width]),
            ("attn_output", "q4_k", &[width, width]),
            ("ffn_norm", "f32", &[width]),
            ("ffn_gate", "q4_k", &[hidden, width]),
            ("ffn_up", "q4_k", &[hidden, width]),
            ("ffn_down", "q6_k", &[width, hidden]),
        ] {
            add(&format!("blk.{layer}.{name}"), dtype, shape);
        }
    }
    let listed = Vec::from_iter(tensors.iter().map(|(name, ty)| (name, ty.clone())));
    let header = header(&metadata, &listed).unwrap();
    let file = tempfile::NamedTempFile::with_suffix(".gguf").unwrap();
    std::fs::write(&file, &header).unwrap();
    let data: usize = tensors.iter().map(|(_, ty)| ty.bytes()).sum();
    file.as_file()
        .set_len((header.len().next_multiple_of(32) + data) as u64)
        .unwrap();
    let model = Model::open(file.path().to_str().unwrap()).unwrap();
    model.graph(&Limits::new(2048, 1)).unwrap()
}

fn buckets(tokens: &[usize]) -> Options {
    Options {
        buckets: Vec::from_iter(tokens.iter().map(|&tokens| Bucket(vec![tokens, 1, 1]))),
        ..Options::default()
    }
}

fn target(name: &str) -> Target {
    Target::built_in(name).unwrap()
}

#[test]
fn stages() {
    let graph = llama(2);
    assert_snapshot!("graph", graph.to_string());
    for name in ["avx2", "vulkan-min", "h100"] {
        let text =
            |stage, tokens| snapshot(&graph, &target(name), stage, &buckets(tokens)).unwrap();
        assert_snapshot!(format!("fused-{name}"), text(Stage::Fused, &[1]));
        assert_snapshot!(format!("plan-{name}"), text(Stage::Plan, &[1, 512]));
    }
}

#[test]
fn tiles_follow_the_shared_memory() {
    let graph = llama(2);
    let plans = [16, 32, 48].map(|kibibytes| {
        let mut target = target("h100");
        target.gpus[0].shared_memory = kibibytes << 10;
        let plan = lower(&graph, &target, &buckets(&[16, 512])).unwrap();
        assert_snapshot!(format!("plan-h100-{kibibytes}k"), listing(&plan));
        Vec::from_iter(plan.kernels.iter().map(|k| (k.config.tier, k.config.tile)))
    });
    assert!(plans[0] != plans[1] && plans[1] != plans[2]);
}

#[test]
fn decoding_takes_at_most_six_dispatches_a_layer_and_stays_on_one_device() {
    let graphs = [llama(2), llama(3)];
    for name in Target::NAMES {
        let summary =
            |graph| Summary::new(&lower(graph, &target(name), &buckets(&[1, 512])).unwrap());
        let [two, three] = graphs.each_ref().map(summary);
        let layer = three.decode.dispatches - two.decode.dispatches;
        assert!(layer <= 6, "{name}: {layer} dispatches");
        assert_eq!(three.notes, [""; 0], "{name}");
    }
}

#[test]
fn deep_layers_fuse_as_the_first_does() {
    let builder = Builder::default();
    let mut x = builder.input("x", Type::new(DType::F32, [1, 64]));
    for layer in 0..20 {
        let weight = |name: &str, shape: &[usize]| {
            let ty = Type::new(DType::F32, shape.to_vec());
            builder.weight(&format!("{name}{layer}"), ty)
        };
        let normed = x.layer_norm(1e-5) * weight("gain", &[64]) + weight("shift", &[64]);
        let hidden = normed.matmul(weight("up", &[64, 64])).silu();
        x = x + (hidden.matmul(weight("down", &[64, 64])) + weight("bias", &[64]));
    }
    let head = builder.weight("head", Type::new(DType::F32, [64, 64]));
    builder.output("y", x.layer_norm(1e-5).matmul(head));
    let graph = builder.finish().unwrap();
    let plan = lower(&graph, &target("h100"), &Options::default()).unwrap();
    assert_eq!(Summary::new(&plan).decode.dispatches, 2 * 20 + 1);
}

#[test]
fn experts_leave_a_full_gpu_first_and_patterns_overrule_that() {
    let builder = Builder::default();
    let chosen = builder.input("chosen", Type::new(DType::I32, [1, 1]));
    let mut x = builder.input("x", Type::new(DType::F32, [1, 1, 512]));
    for layer in 0..3 {
        let weight = |name, shape: &[usize]| {
            builder.weight(
                &format!("{name}{layer}"),
                Type::new(DType::F16, shape.to_vec()),
            )
        };
        x = x
            .matmul(weight("dense", &[512, 512]))
            .expert_matmul(weight("experts", &[4, 512, 512]), chosen);
    }
    builder.output("y", x);
    let (graph, mut target) = (builder.finish().unwrap(), target("h100"));
    let weights_on = |device: Device, target: &Target| {
        let plan = lower(&graph, target, &Options::default()).unwrap();
        let constants = plan
            .constants
            .into_iter()
            .filter(|constant| constant.device == device);
        Vec::from_iter(constants.map(|constant| match constant.recipe {
            tensorkiln::ir::Recipe::Packed(matrix) => matrix.lanes[0].weight.clone(),
            other => panic!("{other:?}"),
        }))
    };
    // With trips that cost nothing, only memory and patterns decide.
    (target.gpus[0].memory, target.gpus[0].barrier_nanoseconds) = (4 << 20, 0);
    let on_cpu = |target: &Target| weights_on(Device::Cpu, target);
    assert_eq!(on_cpu(&target), ["experts1", "experts2"]);
    // A second GPU takes whole layers, and the experts that neither has room for still leave.
    let mut two = target.clone();
    two.gpus.push(two.gpus[0].clone());
    assert_eq!(
        weights_on(Device::Vulkan(0), &two),
        ["dense0", "experts0", "dense1"]
    );
    assert_eq!(on_cpu(&two), ["experts2"]);
    target.gpus[0].without.push("dense2|experts0".into());
    assert_eq!(on_cpu(&target), ["experts0", "dense2", "experts2"]);
}

/// Recursion would overflow the stack here, and a quadratic pass would take many minutes.
#[test]
fn a_graph_of_100_000_nodes_lowers() {
    let [short, long] = [10, 10_000].map(|layers| {
        let builder = Builder::default();
        let x = builder.input("x", Type::new(DType::F32, [2, 32]));
        let mut x = (0..5 * layers).fold(x, |x, _| x.sin());
        for layer in 0..layers {
            let w = builder.weight(&format!("w{layer}"), Type::new(DType::F16, [32, 32]));
            x = x + x.abs().matmul(w).cos();
        }
        builder.output("y", x);
        lower(
            &builder.finish().unwrap(),
            &target("avx2"),
            &Options::default(),
        )
        .unwrap()
    });
    assert_eq!(long.constants.len(), 10_000);
    // Equal layers share their kernels and their memory.
    assert!(long.kernels.len() < 2 * short.kernels.len());
    assert_eq!(
        long.scratch_bytes(Device::Cpu),
        short.scratch_bytes(Device::Cpu)
    );
}

#[test]
fn a_batched_matmul_may_have_more_products_than_a_tensor_has_elements() {
    let builder = Builder::default();
    let [q, k] = ["q", "k"].map(|name| builder.input(name, Type::new(DType::F32, [12, 2048, 65])));
    builder.output("scores", q.matmul(k));
    let plan = lower(
        &builder.finish().unwrap(),
        &target("h100"),
        &Options::default(),
    )
    .unwrap();
    let terms = plan
        .kernels
        .iter()
        .flat_map(|selected| match &selected.kernel.body {
            Body::Loops(nests) => &nests[0].reductions,
            other => panic!("{other:?}"),
        });
    assert_eq!(terms.map(|sum| sum.length).sum::<usize>(), 65);
}

#[test]
fn the_runtime_and_the_engine_link_no_compiler() {
    let tree = |package| {
        let arguments = [
            "tree",
            "--locked",
            "--edges=normal",
            "--all-features",
            "--package",
            package,
        ];
        let output = Command::new(env!("CARGO"))
            .args(arguments)
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    let [whole, light @ ..] = ["tensorkiln", "tensorkiln-runtime", "tensorkiln-engine"].map(tree);
    for compiler in [
        "shaderc",
        "cranelift",
        "tensorkiln-passes",
        "tensorkiln-shaders",
    ] {
        assert!(whole.contains(compiler));
        assert!(
            light.iter().all(|tree| !tree.contains(compiler)),
            "{compiler}"
        );
    }
}
