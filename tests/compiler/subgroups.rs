//! Subgroups of sizes that lavapipe lacks, and NVIDIA's `fragments`. What their threads trade goes
//! through shared memory instead, and the rest of each shader is what such a device would get.

use tensorkiln_ir::{Code, Gpu, Program};

use crate::harness::{check_on, full};
use crate::recurrence::{self, RULES};
use crate::targets::{GPU, Machine};
use crate::transformer::transformer;
use crate::{attention, matmul};

const LAYOUT: &str = "layout(local_size_x = THREADS) in;";

fn emulated(glsl: &str) -> String {
    let is_matrix = |line: &str| line.contains(" coopmat<") || line.contains("cooperative_matrix");
    let line = |line: &str| match line {
        LAYOUT => {
            let words = if glsl.contains("coopmat<") { 6 } else { 1 };
            let emulation = include_str!("emulation.glsl");
            format!("{LAYOUT}\n#define POSTED {words}\n{emulation}")
        }
        _ if is_matrix(line) => String::new(),
        _ if line.contains(", pool, ") => line.replace("coopMatStore", "store_quads") + "\n",
        _ => format!("{line}\n")
            .replace(" barrier()", " workgroup_barrier()")
            .replace(
                "controlBarrier(gl_ScopeSubgroup, gl_ScopeSubgroup, 0, 0)",
                "subgroup_shuffle(0.0, 0)",
            )
            .replace("subgroupShuffleXor", "subgroup_shuffle")
            .replace("gl_SubgroupID", "(ME / SUBGROUP)")
            .replace("gl_SubgroupInvocationID", "ME"),
    };
    glsl.lines().map(line).collect()
}

fn emulate(program: &mut Program) {
    let Program { plan, code } = program;
    for (kernel, code) in plan.kernels.iter().zip(code) {
        let Code::Vulkan(launches) = code else {
            continue;
        };
        let sources = tensorkiln_codegen::sources(kernel, &plan.target).unwrap();
        for (launch, glsl) in launches.iter_mut().zip(sources) {
            launch.spirv = tensorkiln_codegen::spirv(&emulated(&glsl)).unwrap();
        }
    }
    let gpu = &mut plan.target.gpus[0];
    (gpu.subgroup, gpu.coopmat, gpu.fragments) = (None, Vec::new(), false);
    gpu.shared_memory = gpu.shared_memory.min(32 << 10);
}

/// Lavapipe with subgroups of `size`. On a real GPU, a barrier that some threads miss would hang.
fn machine(name: &str, size: usize, edit: impl FnOnce(&mut Gpu)) -> Option<Machine> {
    let (_, gpu) = GPU.as_ref().filter(|gpu| gpu.1.name.contains("llvmpipe"))?;
    let mut gpu = Gpu {
        subgroup: Some(size),
        shared_memory: 24 << 10,
        coopmat: Vec::new(),
        in_order: false,
        ..gpu.clone()
    };
    edit(&mut gpu);
    let mut machine = Machine::with_gpus(name, vec![gpu]);
    (machine.spills, machine.emulate) = (false, emulate);
    Some(machine)
}

/// Lavapipe with NVIDIA's matrices. It has so few units that small cases get the tiles of large ones.
pub fn fragments() -> Option<Machine> {
    machine("emulated-fragments", 32, |gpu| {
        (gpu.coopmat, gpu.fragments, gpu.units) = (vec![[16, 8, 16]], true, 2);
        // It has more shared memory than it says, which only the validation layers mind.
        if std::env::var_os("KILN_VALIDATE").is_none() {
            gpu.shared_memory = 48 << 10;
        }
    })
}

/// Subgroups of 32 get tiles of their own, with matrices and without.
#[test]
fn fragments_and_large_tiles() {
    let weights = "q4_k".parse().unwrap();
    let product = matmul::plain(weights, "tall", [40, 67, 256]).rows(&[40], &[37]);
    let [wide, prompt] = attention::arrangements();
    let plain = machine("vulkan-subgroups-32", 32, |_| {});
    let both = Vec::from_iter(fragments().into_iter().chain(plain));
    check_on([
        (wide, Vec::from_iter(fragments())),
        (prompt, both.clone()),
        (product, both),
    ]);
}

#[test]
fn subgroups_of_16_to_128() {
    let sizes: &[usize] = if full() { &[16, 32, 64, 128] } else { &[64] };
    let machine = |&size: &usize| machine(&format!("vulkan-subgroups-{size}"), size, |_| {});
    let cases = sizes.iter().filter_map(machine).flat_map(|machine| {
        let rules = RULES.iter().filter(|_| full());
        let mut cases = Vec::from_iter(rules.map(|&rule| recurrence::case(rule, [4, 2, 128, 24])));
        let mut model = transformer("fused", "q4_k", 1);
        // The other runs would take lavapipe half a minute.
        model.steps.retain(|step| full() || step.lengths == [1]);
        cases.push(model);
        cases
            .into_iter()
            .map(move |case| (case, vec![machine.clone()]))
    });
    check_on(cases);
}
