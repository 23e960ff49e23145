//! This machine's devices: which to use, and whether they can run a target's code.

use std::cmp::Reverse;
use std::str::FromStr;

use tensorkiln_ir::{Cpu, Device, Gpu, Plan, Target};

use crate::vulkan::{self, DeviceInfo, HostDevice, Kind};

/// Which devices to run on. It parses from `auto`, `cpu`, `vulkan` and `vulkan:0,1`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Choice {
    /// The machine's GPUs if it has any, else the CPU. Never a software Vulkan driver.
    #[default]
    Auto,
    /// The CPU alone.
    Cpu,
    /// These entries of [`vulkan::devices`], or with none the best that there is.
    Vulkan(Vec<usize>),
}

impl FromStr for Choice {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let numbers = |list: &str| list.split(',').map(|n| n.parse().ok()).collect();
        match name {
            "auto" => Some(Choice::Auto),
            "cpu" => Some(Choice::Cpu),
            "vulkan" => Some(Choice::Vulkan(Vec::new())),
            _ => (name.strip_prefix("vulkan:").and_then(numbers)).map(Choice::Vulkan),
        }
        .ok_or_else(|| format!("`{name}` is not auto, cpu, vulkan or vulkan:N"))
    }
}

impl Choice {
    /// The positions of the chosen ones among Vulkan devices of these kinds, or why there are none.
    pub fn among(&self, kinds: &[Kind]) -> Result<Vec<usize>, String> {
        let all = |kind| (0..kinds.len()).filter(move |&index| kinds[index] == kind);
        match self {
            Choice::Cpu => Err("the CPU was chosen".into()),
            _ if kinds.is_empty() => Err("there is no Vulkan device".into()),
            Choice::Vulkan(named) if !named.is_empty() => {
                for (position, &index) in named.iter().enumerate() {
                    if index >= kinds.len() {
                        let last = kinds.len() - 1;
                        return Err(format!(
                            "there is no vulkan:{index}; the last is vulkan:{last}"
                        ));
                    } else if named[..position].contains(&index) {
                        return Err(format!("vulkan:{index} is named twice"));
                    }
                }
                Ok(named.clone())
            }
            // Discrete GPUs add up their memory. Any other would only slow them down.
            _ if kinds.contains(&Kind::Discrete) => Ok(all(Kind::Discrete).collect()),
            _ => (all(Kind::Integrated).chain(all(Kind::Other)))
                .chain(all(Kind::Software).filter(|_| *self != Choice::Auto))
                .next()
                .map(|index| vec![index])
                .ok_or(
                    "the only Vulkan driver is in software (the device `vulkan` takes it)".into(),
                ),
        }
    }
}

/// The devices that a [`Choice`] takes.
#[derive(Clone, Debug)]
pub struct Machine {
    /// The host's processor.
    pub cpu: Cpu,
    /// Each GPU with its entry in [`vulkan::devices`], or why there is none.
    pub gpus: Result<Vec<(usize, DeviceInfo)>, String>,
}

impl Machine {
    /// Looks at this machine. [`Choice::Cpu`] starts no Vulkan driver, and any other choice takes
    /// the `host`'s device if there is one.
    pub fn new(choice: &Choice, host: Option<&HostDevice>) -> Self {
        let gpus = || {
            let devices = match (choice, host) {
                (Choice::Cpu, _) => Vec::new(),
                (_, Some(host)) => return Ok(vec![(0, host.info.clone())]),
                _ => vulkan::devices().map_err(|error| error.to_string())?,
            };
            let kinds: Vec<Kind> = devices.iter().map(|device| device.kind).collect();
            let described = |index: usize| (index, devices[index].clone());
            Ok(choice.among(&kinds)?.into_iter().map(described).collect())
        };
        Machine {
            cpu: crate::cpu::host(),
            gpus: gpus(),
        }
    }

    /// The target that uses all that these devices offer.
    pub fn target(&self) -> Target {
        let gpus = self.gpus.iter().flatten().map(|(_, info)| info.gpu.clone());
        Target {
            cpu: self.cpu.clone(),
            gpus: gpus.collect(),
        }
    }

    /// The physical device for each GPU of `target`, or the capability that is missing.
    pub fn assign(&self, target: &Target, choice: &Choice) -> Result<Vec<usize>, String> {
        let (wanted, cpu) = (&target.cpu, &self.cpu);
        if wanted.architecture != cpu.architecture {
            let (wanted, found) = (&wanted.architecture, &cpu.architecture);
            return Err(format!("it needs an {wanted} CPU, and this one is {found}"));
        }
        let lacking = Vec::from_iter(wanted.features.difference(&cpu.features).cloned());
        if !lacking.is_empty() {
            return Err(format!("this CPU lacks {}", lacking.join(", ")));
        }
        if target.gpus.is_empty() {
            return match choice {
                Choice::Vulkan(_) => Err("its target has no GPU, and Vulkan was chosen".into()),
                _ => Ok(Vec::new()),
            };
        }
        let gpus = self.gpus.as_ref();
        let gpus = gpus.map_err(|reason| format!("it needs a GPU, and {reason}"))?;
        if gpus.len() < target.gpus.len() {
            let (wanted, found) = (target.gpus.len(), gpus.len());
            return Err(format!("it needs {wanted} GPUs, and has {found}"));
        }
        let check = |(wanted, (index, info)): (_, &(_, DeviceInfo))| match info.lacks(wanted) {
            None => Ok(*index),
            Some(capability) => Err(format!("{} lacks {capability}", info.gpu.name)),
        };
        target.gpus.iter().zip(gpus).map(check).collect()
    }

    /// [`assign`](Self::assign), with the plan's memory held against each GPU's.
    pub(crate) fn assign_plan(&self, plan: &Plan, choice: &Choice) -> Result<Vec<usize>, String> {
        let assigned = self.assign(&plan.target, choice)?;
        for (index, (_, DeviceInfo { gpu, .. })) in self.gpus.iter().flatten().enumerate() {
            let device = Device::Vulkan(index);
            let constants = plan.constants.iter().filter(|c| c.device == device);
            let states = plan.states.iter().filter(|state| state.device == device);
            let needed = (constants.map(|constant| constant.bytes))
                .chain(states.map(|state| state.ty.bytes()))
                .fold(plan.scratch_bytes(device), usize::saturating_add);
            if needed > gpu.memory {
                let (name, needed, free) = (&gpu.name, needed >> 20, gpu.memory >> 20);
                return Err(format!("it needs {needed} MiB, and {name} has {free} free"));
            }
        }
        Ok(assigned)
    }

    /// Sorts targets with the most demanding, and so the fastest, first.
    pub(crate) fn preference(target: &Target) -> impl Ord + use<> {
        let demands = |gpu: &Gpu| {
            let extensions = (gpu.fragments, !gpu.coopmat.is_empty(), gpu.integer_dot);
            (extensions, gpu.subgroup.is_some(), gpu.shared_memory)
        };
        let gpus: Vec<_> = target.gpus.iter().map(demands).collect();
        Reverse((gpus, target.cpu.features.len()))
    }
}
