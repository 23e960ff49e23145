//! A program loaded onto its devices.

use std::sync::Arc;

use rayon::prelude::*;
use tensorkiln_ir::{Device, Plan, Port, Program};

use crate::{Context, Error, Weights, cpu, vulkan};

/// How a program is loaded.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// How many CPU threads to use. By default, as many as the process may.
    pub threads: Option<usize>,
    /// For each GPU of the program's target, its position in [`vulkan::devices`].
    pub gpus: Vec<usize>,
    /// Threads to use in place of new ones: the host's own pool, or one that programs share.
    pub pool: Option<cpu::Threads>,
    /// The host's own Vulkan device, which takes the place of the first of `gpus`.
    pub device: Option<vulkan::HostDevice>,
}

/// A program with its weights in place. Clones share them, and so do all their contexts.
#[derive(Clone)]
pub struct Executable(pub(crate) Arc<Loaded>);

pub(crate) struct Loaded {
    pub(crate) program: Program,
    pub(crate) weights: Weights,
    pub(crate) threads: cpu::Threads,
    pub(crate) kernels: cpu::Kernels,
    pub(crate) gpus: Vec<Arc<vulkan::Resident>>,
}

impl Executable {
    /// Maps the machine code, opens the GPUs and uploads their weights.
    pub fn load(program: Program, weights: Weights, options: &Options) -> Result<Self, Error> {
        let plan = &program.plan;
        let (found, needed) = (weights.bytes().len(), plan.weights_bytes());
        if found < needed {
            let reason = format!("the program has {needed} bytes of weights, but got {found}");
            return Err(Error::Argument(reason));
        }
        let (found, needed) = (
            options.gpus.len().max(options.device.iter().len()),
            plan.target.gpus.len(),
        );
        if found < needed {
            let reason = format!("the program runs on {needed} Vulkan devices, but got {found}");
            return Err(Error::Argument(reason));
        }
        let load = |gpu| vulkan::Resident::load(plan, &weights, gpu, options).map(Arc::new);
        Ok(Executable(Arc::new(Loaded {
            kernels: cpu::Kernels::load(&program)?,
            threads: (options.pool.clone())
                .map_or_else(|| cpu::Threads::new(options.threads), Ok)?,
            gpus: (0..needed).map(load).collect::<Result<_, _>>()?,
            program,
            weights,
        })))
    }

    /// What runs, with the inputs, outputs and states.
    pub fn plan(&self) -> &Plan {
        &self.0.program.plan
    }

    /// Builds the pipelines of all buckets now, in parallel. Otherwise a bucket's first run does.
    pub fn prepare(&self) -> Result<(), Error> {
        let kernels = self.plan().kernels.par_iter().enumerate();
        kernels.try_for_each(|(kernel, selected)| match selected.device {
            Device::Vulkan(gpu) => self.0.gpus[gpu]
                .pipelines(&self.0.program, kernel)
                .map(drop),
            Device::Cpu => Ok(()),
        })
    }

    /// The position of the input with this name.
    pub fn input(&self, name: &str) -> Result<usize, Error> {
        position(&self.plan().inputs, "input", name)
    }

    /// The position of the output with this name.
    pub fn output(&self, name: &str) -> Result<usize, Error> {
        position(&self.plan().outputs, "output", name)
    }

    /// The position of the state with this name.
    pub fn state(&self, name: &str) -> Result<usize, Error> {
        position(&self.plan().states, "state", name)
    }

    /// Makes room for runs, with all states zero.
    pub fn context(&self) -> Result<Context, Error> {
        Context::new(self.clone())
    }
}

fn position(ports: &[Port], role: &str, name: &str) -> Result<usize, Error> {
    let names = ports.iter().map(|port| &port.name);
    names
        .clone()
        .position(|known| known == name)
        .ok_or_else(|| {
            let names = Vec::from_iter(names);
            Error::Argument(format!("the graph has no {role} `{name}`, only {names:?}"))
        })
}

impl std::fmt::Debug for Executable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Executable")
            .field("target", &self.plan().target)
            .finish_non_exhaustive()
    }
}
