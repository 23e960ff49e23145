//! What is cut at a GPU's largest buffer, and what is left to the CPU.

use tensorkiln_ir::{Body, DType, Device, Gpu, Plan, Selected, Target, Type};

use crate::case::{Case, input, linear, weight_types};
use crate::harness::check_on;
use crate::targets::{GPU, Machine};
use crate::{attention, plan, transformer};

fn lowered(case: &Case, target: &Target) -> Plan {
    tensorkiln::lower(&case.graph, target, &case.options).unwrap()
}

#[test]
fn tensors_beyond_the_largest_buffer_are_split_and_stay_on_the_gpu() {
    let Some((_, gpu)) = &*GPU else { return };
    let experts = Case::new("split/experts", |builder| {
        let x = input(builder, "x", DType::F32, builder.symbol("rows", 9), &[256]);
        let chosen = input(builder, "chosen", DType::I32, x.dim(0), &[2]);
        let [gate, up] = ["gate", "up"].map(|name| {
            let ty = Type::new("q4_k".parse().unwrap(), [5, 192, 256]);
            x.unsqueeze(1)
                .expert_matmul(builder.weight(name, ty), chosen)
        });
        builder.output("y", gate.silu() * up);
    })
    .rows(&[1, 9], &[1, 9])
    .input("chosen", |_, chosen| {
        chosen.iter_mut().for_each(|x| *x = x.abs() % 5.0)
    });
    let cases = [
        (experts, 100),
        (transformer::transformer("small-buffers", "f16", 1), 100),
        (attention::with_a_large_cache("f16"), 80),
        (attention::with_a_large_cache("q8_0"), 80),
    ];
    check_on(cases.map(|(case, kibibytes)| {
        let small = Gpu {
            max_buffer: kibibytes << 10,
            // A device with many multiprocessors wants a workspace for each.
            units: 2,
            ..gpu.clone()
        };
        let mut machine = Machine::with_gpus("vulkan-small-buffers", vec![small]);
        machine.spills = false;
        let [split, whole] = [&machine, &Machine::with_gpus("vulkan", vec![gpu.clone()])]
            .map(|machine| lowered(&case, &machine.target))
            .map(|plan| plan.constants.len() + plan.states.len());
        assert!(split > whole, "{} is not split", case.name);
        (case, vec![machine])
    }));
}

#[test]
fn experts_stay_on_a_gpu_with_16_kib_of_shared_memory() {
    for (dtype, name) in
        weight_types().flat_map(|dtype| ["h100", "rdna3", "vulkan-min"].map(|name| (dtype, name)))
    {
        let case = Case::new("experts", |builder| {
            let x = input(
                builder,
                "x",
                DType::F32,
                builder.symbol("rows", 512),
                &[1, 7168],
            );
            let chosen = input(builder, "chosen", DType::I32, x.dim(0), &[8]);
            let experts = builder.weight("experts", Type::new(dtype, [32, 768, 7168]));
            builder.output("y", x.expert_matmul(experts, chosen));
        });
        let mut target = Target::built_in(name).unwrap();
        target.gpus[0].shared_memory = 16 << 10;
        let plan = lowered(&case.rows(&[1, 4, 32, 512], &[]), &target);
        assert_eq!(plan::faults(&plan), [""; 0], "{dtype} on {name}");
        let on_gpu = |kernel: &Selected| {
            kernel.device != Device::Cpu && matches!(kernel.kernel.body, Body::MatMul(_))
        };
        assert!(plan.kernels.iter().all(on_gpu), "{dtype} on {name}");
    }
}

#[test]
fn a_gpu_gets_only_the_work_that_pays_for_the_trip() {
    let mut target = Target::built_in("h100").unwrap();
    target.gpus[0].without = vec!["outer".into()];
    for (rows, trips) in [(1, false), (4096, true)] {
        let case = Case::new("trip", |builder| {
            let x = input(builder, "x", DType::F32, rows, &[256]);
            let x = linear(x, "first outer", DType::F16, 256);
            let x = linear(x, "inner", DType::F16, 256);
            builder.output("y", linear(x, "second outer", DType::F16, 256));
        });
        let plan = lowered(&case, &target);
        let on_gpu = plan
            .kernels
            .iter()
            .any(|kernel| kernel.device != Device::Cpu);
        let noted = plan.notes.concat().contains("than a trip to a GPU");
        assert_eq!((on_gpu, noted), (trips, !trips), "{rows} rows");
    }
}

#[test]
fn experts_leave_a_full_gpu_before_the_matrices_of_heads() {
    let case = Case::new("spill", |builder| {
        let rows = builder.symbol("rows", 4);
        let x = input(builder, "x", DType::F32, rows, &[1, 256]);
        let stack = |name| builder.weight(name, Type::new(DType::F16, [8, 256, 256]));
        let chosen = input(builder, "chosen", DType::I32, rows, &[1]);
        let x = x.expert_matmul(stack("experts"), chosen);
        let heads = builder.iota(8).broadcast([rows, 8.into()]);
        builder.output("y", x.expert_matmul(stack("heads"), heads));
    });
    let mut target = Target::built_in("h100").unwrap();
    target.gpus[0].memory = 3 << 19;
    let plan = lowered(&case, &target);
    let dispatches = tensorkiln::dispatches(&plan, &plan.schedules[0]);
    let device = |name| {
        let reader = dispatches.iter().find(|d| d.reads.contains(&name));
        reader.unwrap().selected.device
    };
    assert_eq!(
        ["experts", "heads"].map(device),
        [Device::Cpu, Device::Vulkan(0)]
    );
}
