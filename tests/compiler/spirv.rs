//! Holds each SPIR-V module to what `fit` claimed and to the device's limits.

use std::collections::HashMap;

use tensorkiln_ir::{Code, Device, Program};

// Numbers from the SPIR-V specification.
const HEADER_WORDS: usize = 5;
const CAPABILITY: u32 = 17;
const TYPE_BOOL: u32 = 20;
const TYPE_INT: u32 = 21;
const TYPE_FLOAT: u32 = 22;
const TYPE_VECTOR: u32 = 23;
const TYPE_ARRAY: u32 = 28;
const TYPE_STRUCT: u32 = 30;
const TYPE_POINTER: u32 = 32;
const CONSTANT: u32 = 43;
const VARIABLE: u32 = 59;
const WORKGROUP: u32 = 4;
const FLOAT_16: u32 = 9;
const GROUP_NON_UNIFORM: u32 = 61;
const BFLOAT_16: u32 = 5116;
const DOT_PRODUCT: u32 = 6019;
const COOPERATIVE_MATRIX: u32 = 6022;

/// What a module needs of a device.
#[derive(Default)]
struct Needs {
    shared_bytes: usize,
    capabilities: Vec<u32>,
}

fn needs(module: &[u32]) -> Needs {
    // The value of each constant, the size of each type, and the size of what each pointer points at.
    let mut numbers: HashMap<u32, usize> = HashMap::new();
    let (mut needs, mut rest) = (Needs::default(), &module[HEADER_WORDS..]);
    while let Some(&first) = rest.first() {
        let instruction;
        (instruction, rest) = rest.split_at((first >> 16) as usize);
        let of = |id: &u32| numbers.get(id).copied().unwrap_or(0);
        let (id, number) = match (first & 0xffff, &instruction[1..]) {
            (TYPE_BOOL, [id]) => (id, 4),
            (TYPE_INT | TYPE_FLOAT, [id, bits, ..]) => (id, *bits as usize / 8),
            (TYPE_VECTOR, [id, element, count]) => (id, of(element) * *count as usize),
            (TYPE_ARRAY, [id, element, length]) => (id, of(element) * of(length)),
            (TYPE_STRUCT, [id, members @ ..]) => (id, members.iter().map(of).sum()),
            (TYPE_POINTER, [id, WORKGROUP, pointee]) => (id, of(pointee)),
            (CONSTANT, [_, id, value]) => (id, *value as usize),
            (VARIABLE, [pointer, _, WORKGROUP, ..]) => {
                needs.shared_bytes += of(pointer);
                continue;
            }
            (CAPABILITY, &[capability]) => {
                needs.capabilities.push(capability);
                continue;
            }
            _ => continue,
        };
        numbers.insert(*id, number);
    }
    needs
}

/// Everything that is wrong with the shaders of `program`.
pub fn faults(program: &Program) -> Vec<String> {
    let mut faults = Vec::new();
    for (selected, code) in program.plan.kernels.iter().zip(&program.code) {
        let (Device::Vulkan(index), Code::Vulkan(launches)) = (selected.device, code) else {
            continue;
        };
        let (gpu, config) = (&program.plan.target.gpus[index], &selected.config);
        let mut fault = |text| faults.push(format!("{:?} {:?}: {text}", config.tier, config.tile));
        let mut shared_bytes = 0;
        for launch in launches {
            let needs = needs(&launch.spirv);
            shared_bytes = shared_bytes.max(needs.shared_bytes);
            if launch
                .groups
                .iter()
                .any(|&count| count as usize > gpu.max_groups)
            {
                fault(format!("{:?} workgroups are too many", launch.groups));
            }
            for (capability, name, offered) in [
                (FLOAT_16, "f16", gpu.f16),
                (BFLOAT_16, "bf16", gpu.bf16),
                (GROUP_NON_UNIFORM, "subgroups", gpu.subgroup.is_some()),
                (DOT_PRODUCT, "integer dot products", gpu.integer_dot),
                (COOPERATIVE_MATRIX, "coopmat", !gpu.coopmat.is_empty()),
            ] {
                if needs.capabilities.contains(&capability) && !offered {
                    fault(format!("uses {name}, which the target lacks"));
                }
            }
        }
        if shared_bytes != config.shared_bytes {
            let claimed = config.shared_bytes;
            fault(format!(
                "has {shared_bytes} bytes of shared memory, but `fit` claimed {claimed}"
            ));
        }
    }
    faults
}
