//! The targets that this machine can run: its own devices, and smaller versions of them.

use std::io::Write;
use std::sync::LazyLock;

use tensorkiln_ir::{Gpu, Program, Target};
use tensorkiln_runtime::vulkan::{Kind, devices};

#[derive(Clone)]
pub struct Machine {
    pub name: String,
    pub target: Target,
    /// Whether it takes only some cases, unless `KILN_FULL` is set.
    pub takes_turns: bool,
    /// Whether its GPU is too small for some work, which may then go to the CPU.
    pub spills: bool,
    /// Makes a program that the device at hand can run, where it lacks something of the target.
    pub emulate: fn(&mut Program),
}

impl Machine {
    fn new(name: &str, target: Target) -> Self {
        Machine {
            name: name.into(),
            target,
            takes_turns: false,
            spills: false,
            emulate: |_| {},
        }
    }

    /// The host with these versions of its GPU, which may leave work to the CPU.
    pub fn with_gpus(name: &str, gpus: Vec<Gpu>) -> Self {
        let cpu = tensorkiln_runtime::cpu::host();
        Machine {
            spills: true,
            ..Machine::new(name, Target { cpu, gpus })
        }
    }
}

/// The Vulkan device under test, and its number.
pub static GPU: LazyLock<Option<(usize, Gpu)>> = LazyLock::new(|| {
    let found = find_gpu();
    // Written directly, since the test runner hides what passing tests print.
    let _ = match &found {
        Ok((_, gpu)) => writeln!(std::io::stderr(), "Vulkan device: {}", gpu.name),
        Err(why) if std::env::var_os("CI").is_some() => panic!("CI needs a Vulkan device: {why}"),
        Err(why) => writeln!(std::io::stderr(), "SKIPPED: every Vulkan check: {why}"),
    };
    found.ok()
});

fn find_gpu() -> Result<(usize, Gpu), String> {
    if !cfg!(feature = "vulkan") {
        return Err("this build has no Vulkan".into());
    }
    let devices = devices().map_err(|error| error.to_string())?;
    let real = (devices.iter()).position(|device| device.kind != Kind::Software);
    let index = crate::harness::number("KILN_GPU").or(real).unwrap_or(0);
    let device = devices.get(index).ok_or("there is no such device")?;
    Ok((index, device.gpu.clone()))
}

/// Takes something from a GPU.
pub type Reduction = fn(&mut Gpu);

/// Each way in which another GPU may be smaller.
pub const REDUCTIONS: &[(&str, Reduction)] = &[
    ("no-fragments", |gpu| gpu.fragments = false),
    ("no-chains", |gpu| gpu.in_order = false),
    ("not-unified", |gpu| gpu.unified = false),
    ("no-coopmat", no_coopmat),
    ("no-dot", |gpu| gpu.integer_dot = false),
    ("no-subgroups", |gpu| {
        no_coopmat(gpu);
        gpu.subgroup = None;
    }),
    ("no-f16", |gpu| {
        no_coopmat(gpu);
        gpu.f16 = false;
    }),
    ("16k", |gpu| gpu.shared_memory = 16 << 10),
    ("few-groups", |gpu| gpu.max_groups = 11),
    // Rules that fill a large device split work that a small one leaves whole.
    ("many-units", |gpu| gpu.units = gpu.units.max(132)),
    // And only on a small one do small cases get the largest tiles.
    ("few-units", |gpu| gpu.units = gpu.units.min(2)),
    ("min", |gpu| {
        *gpu = Gpu {
            memory: gpu.memory,
            max_buffer: gpu.max_buffer.min(Gpu::default().max_buffer),
            ..Gpu::default()
        }
    }),
];

fn no_coopmat(gpu: &mut Gpu) {
    (gpu.coopmat, gpu.fragments) = (Vec::new(), false);
}

/// Every distinct target.
pub static MACHINES: LazyLock<Vec<Machine>> = LazyLock::new(|| {
    let host = Machine::with_gpus("host", Vec::new());
    let cpu = &host.target.cpu;
    let mut machines = Vec::new();
    for name in Target::NAMES {
        let target = Target::built_in(name).unwrap();
        if target.gpus.is_empty() && target.cpu.architecture == cpu.architecture {
            if target.cpu.features.is_subset(&cpu.features) {
                machines.push(Machine::new(name, target));
            } else {
                let _ = writeln!(
                    std::io::stderr(),
                    "SKIPPED: {name}, which this CPU cannot run"
                );
            }
        }
    }
    if machines.iter().all(|known| known.target != host.target) {
        machines.push(host);
    }
    if let Some((_, gpu)) = &*GPU {
        let own = Machine::with_gpus("vulkan", vec![gpu.clone()]).target;
        machines.push(Machine::new("vulkan", own.clone()));
        for (name, reduce) in REDUCTIONS {
            let mut machine = Machine::new(&format!("vulkan-{name}"), own.clone());
            reduce(&mut machine.target.gpus[0]);
            (machine.takes_turns, machine.spills) = (true, *name == "few-groups");
            if machines.iter().all(|known| known.target != machine.target) {
                machines.push(machine);
            }
        }
    }
    #[cfg(feature = "vulkan")]
    machines.extend(crate::subgroups::fragments().filter(|_| crate::harness::full()));
    machines
});
