//! Graphs whose work alternates between devices: who waits for whom, and what is copied.

use tensorkiln_ir::{DType, Device, Gpu, Home, Plan, Step, Target, Type};

use crate::case::{Case, input, linear};
use crate::harness::check_on;
use crate::plan;
use crate::targets::{GPU, Machine};

const WIDTH: usize = 64;

/// Layers that each have a dense product, routed experts and a shared one.
fn mixture(layers: usize) -> Case {
    let case = Case::new("devices/mixture", |builder| {
        let rows = builder.symbol("rows", 7);
        let mut x = input(builder, "x", DType::F32, rows, &[WIDTH]);
        let chosen = input(builder, "chosen", DType::I32, rows, &[2]);
        for layer in 0..layers {
            let product = |x, part: &str| linear(x, &format!("{layer}.{part}"), DType::F32, WIDTH);
            x = x + product(x, "dense");
            let experts = Type::new(DType::F32, [4, WIDTH, WIDTH]);
            let experts = builder.weight(&format!("{layer}.experts"), experts);
            let routed = x.unsqueeze(1).expert_matmul(experts, chosen);
            let [first, second] = [0, 1].map(|index| routed.slice(1, index, 1).join_heads());
            let shared = product(product(x, "shared_up").tanh(), "shared_down");
            x = x + first + second + shared;
        }
        builder.output("y", x);
    });
    let valid = |chosen: &mut [f64]| chosen.iter_mut().for_each(|x| *x = x.abs() % 4.0);
    (case.rows(&[1, 7], &[5, 1, 7, 1])).input("chosen", |_, chosen| valid(chosen))
}

/// A version of `gpu` that leaves the experts to others, and takes any other work.
fn without_experts(gpu: &Gpu, unified: bool) -> Gpu {
    Gpu {
        without: vec!["experts".into()],
        barrier_nanoseconds: 0,
        unified,
        ..gpu.clone()
    }
}

fn lowered(layers: usize, unified: bool) -> Plan {
    let (case, mut target) = (mixture(layers), Target::built_in("h100").unwrap());
    target.gpus[0] = without_experts(&target.gpus[0], unified);
    tensorkiln::lower(&case.graph, &target, &case.options).unwrap()
}

#[test]
fn experts_on_another_device_give_the_same_answer() {
    let Some((_, gpu)) = &*GPU else { return };
    let mut machines = Vec::new();
    for (name, unified) in [("card", false), ("unified", true)] {
        let first = without_experts(gpu, unified);
        let both = vec![first.clone(), gpu.clone()];
        machines.push(Machine::with_gpus(&format!("{name}-and-cpu"), vec![first]));
        machines.push(Machine::with_gpus(&format!("{name}-and-vulkan"), both));
    }
    check_on([(mixture(4), machines)]);
}

#[test]
fn the_shared_expert_runs_while_the_cpu_has_the_others() {
    for unified in [false, true] {
        let plan = lowered(6, unified);
        let schedule = &plan.schedules[0];
        let dispatches = tensorkiln::dispatches(&plan, schedule);
        let mut layer = 0;
        for (index, step) in schedule.steps.iter().enumerate() {
            let &Step::Wait { step } = step else { continue };
            let reads = |steps: std::ops::Range<usize>| {
                let within = dispatches.iter().filter(|d| steps.contains(&d.step));
                Vec::from_iter(within.map(|d| (d.selected.device, d.reads[0].to_string())))
            };
            let shared = (Device::Vulkan(0), format!("{layer}.shared_up"));
            assert!(reads(step + 1..index).contains(&shared), "layer {layer}");
            assert_eq!(reads(index..index + 2)[0].0, Device::Cpu);
            layer += 1;
        }
        assert_eq!(layer, 6);
    }
}

#[test]
fn only_a_card_copies_what_crosses_and_layers_reuse_its_memory() {
    for (unified, copies) in [(false, 2 * 6), (true, 0)] {
        let plan = lowered(6, unified);
        let schedule = &plan.schedules[0];
        let shared = |place: usize| matches!(schedule.buffers[place].home, Home::Shared(_));
        let crossing =
            |step: &&Step| matches!(step, Step::Transfer { .. }) && step.operands().any(shared);
        assert_eq!(schedule.steps.iter().filter(crossing).count(), copies);
        assert_eq!(plan.shared_bytes(), lowered(12, unified).shared_bytes());
    }
}

#[test]
fn the_plan_checker_sees_a_lost_wait_and_a_shared_buffer_that_is_taken_too_soon() {
    for unified in [false, true] {
        let sound = lowered(3, unified);
        assert_eq!(plan::faults(&sound), [""; 0]);
        let steps = sound.schedules[0].steps.iter().enumerate();
        for (index, _) in steps.filter(|(_, step)| matches!(step, Step::Wait { .. })) {
            let mut racing = sound.clone();
            racing.schedules[0].steps[index] = Step::Barrier;
            assert!(plan::faults(&racing).concat().contains("no wait"));
        }
        let mut crowded = sound.clone();
        for buffer in &mut crowded.schedules[0].buffers {
            if let Home::Shared(index) = &mut buffer.home {
                *index = 0;
            }
        }
        assert!(plan::faults(&crowded).concat().contains("overlap"));
    }
}
