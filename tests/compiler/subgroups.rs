//! Subgroups of sizes that lavapipe lacks. Shuffles go through shared memory instead, and the rest
//! of each shader is what such a device would get.

use tensorkiln_ir::{Code, Gpu, Program};

use crate::harness::{check_on, full};
use crate::recurrence::{self, RULES};
use crate::targets::{GPU, Machine};
use crate::transformer::transformer;

/// It needs all threads of a workgroup to shuffle together.
const EMULATION: &str = "
shared float shuffled[THREADS];
float subgroup_shuffle(float value, uint distance) {
    barrier();
    shuffled[gl_LocalInvocationID.x] = value;
    barrier();
    return shuffled[gl_LocalInvocationID.x ^ distance % SUBGROUP];
}
";
const LAYOUT: &str = "layout(local_size_x = THREADS) in;";

fn emulate(program: &mut Program) {
    let Program { plan, code } = program;
    for (kernel, code) in plan.kernels.iter().zip(code) {
        let Code::Vulkan(launches) = code else {
            continue;
        };
        let sources = tensorkiln_codegen::sources(kernel, &plan.target).unwrap();
        for (launch, glsl) in launches.iter_mut().zip(sources) {
            let glsl = glsl
                .replace(LAYOUT, &[LAYOUT, EMULATION].concat())
                .replace("subgroupShuffleXor", "subgroup_shuffle")
                .replace("gl_SubgroupID", "(gl_LocalInvocationID.x / SUBGROUP)")
                .replace("gl_SubgroupInvocationID", "gl_LocalInvocationID.x");
            launch.spirv = tensorkiln_codegen::spirv(&glsl).unwrap();
        }
    }
    plan.target.gpus[0].subgroup = None;
}

#[test]
fn subgroups_of_16_to_128() {
    // A barrier that some threads miss would hang a real GPU.
    let Some((_, gpu)) = GPU.as_ref().filter(|gpu| gpu.1.name.contains("llvmpipe")) else {
        return;
    };
    let sizes: &[usize] = if full() { &[16, 32, 64, 128] } else { &[64] };
    let cases = sizes.iter().flat_map(|&size| {
        let wide = Gpu {
            subgroup: Some(size),
            shared_memory: 24 << 10,
            coopmat: Vec::new(),
            in_order: false,
            ..gpu.clone()
        };
        let mut machine = Machine::with_gpus(&format!("vulkan-subgroups-{size}"), vec![wide]);
        (machine.spills, machine.emulate) = (false, emulate);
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
