//! A program loaded onto its devices.

use std::sync::Arc;

use rayon::prelude::*;
use tensorkiln_ir::{Device, Plan, Program};

use crate::{Context, Error, Weights, cpu, vulkan};

/// How a program is loaded.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// How many CPU threads to use. By default, as many as the process may.
    pub threads: Option<usize>,
    /// For each GPU of the program's target, its position in [`vulkan::devices`].
    pub gpus: Vec<usize>,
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
        let (found, needed) = (options.gpus.len(), plan.target.gpus.len());
        if found < needed {
            let reason = format!("the program runs on {needed} Vulkan devices, but got {found}");
            return Err(Error::Argument(reason));
        }
        let load =
            |gpu| vulkan::Resident::load(plan, &weights, gpu, options.gpus[gpu]).map(Arc::new);
        Ok(Executable(Arc::new(Loaded {
            kernels: cpu::Kernels::load(&program)?,
            threads: cpu::Threads::new(options.threads)?,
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
            Device::Vulkan(gpu) => self.0.gpus[gpu].pipelines(&self.0.program, kernel).map(drop),
            Device::Cpu => Ok(()),
        })
    }

    /// Makes room for runs, with all states zero.
    pub fn context(&self) -> Result<Context, Error> {
        Context::new(self.clone())
    }
}

impl std::fmt::Debug for Executable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Executable")
            .field("target", &self.plan().target)
            .finish_non_exhaustive()
    }
}
