//! Turns a tensorkiln plan into SPIR-V and machine code, and packs its weights.
//!
//! | file | job |
//! |---|---|
//! | [`cpu`] | the CPU's backend, and machine code by Cranelift |
//! | `vulkan` | SPIR-V by shaderc, with the `vulkan` feature |
//! | `constants` | the bytes of weights and literals |
#![forbid(unsafe_code)]

mod constants;
pub mod cpu;
#[cfg(feature = "vulkan")]
mod vulkan;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};

use rayon::prelude::*;
use tensorkiln_ir::{Backend, Code, Device, Plan, Selected, Target};
use tensorkiln_shaders::VulkanBackend;

pub use constants::fill;
pub use tensorkiln_shaders::{candidates, signature};
#[cfg(feature = "vulkan")]
pub use vulkan::spirv;

/// Whether this build can generate code for Vulkan. Any build can lower for it.
pub const VULKAN: bool = cfg!(feature = "vulkan");

/// A kernel for which no code could be generated.
#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot generate code for {device}: {reason}")]
pub struct Error {
    /// The kernel's device.
    pub device: Device,
    /// What the code generator said.
    pub reason: String,
}

fn backend(target: &Target, device: Device) -> Box<dyn Backend> {
    match device {
        Device::Cpu => Box::new(cpu::CpuBackend::new(target.cpu.clone())),
        Device::Vulkan(gpu) => Box::new(VulkanBackend::new(target.gpus[gpu].clone())),
    }
}

/// A backend for each of a target's devices.
pub fn backends(target: &Target) -> BTreeMap<Device, Box<dyn Backend>> {
    let entry = |device| (device, backend(target, device));
    target.devices().map(entry).collect()
}

/// What a kernel's code is generated from: GLSL for each of its dispatches, or Cranelift's IR.
pub fn sources(selected: &Selected, target: &Target) -> Result<Vec<String>, Error> {
    let device = selected.device;
    match device {
        Device::Cpu => (cpu::clif(selected, &target.cpu).map(|clif| vec![clif]))
            .map_err(|reason| Error { device, reason }),
        Device::Vulkan(gpu) => tensorkiln_shaders::sources(selected, &target.gpus[gpu])
            .map(|sources| sources.into_iter().map(|source| source.glsl).collect())
            .map_err(|refusal| Error {
                device,
                reason: refusal.0,
            }),
    }
}

/// The code of each of a plan's kernels, made in parallel. `progress` hears how many are done.
pub fn generate(plan: &Plan, progress: &(dyn Fn(usize) + Sync)) -> Result<Vec<Code>, Error> {
    let done = AtomicUsize::new(0);
    let compile = |selected: &Selected| {
        let device = selected.device;
        let code = match device {
            Device::Cpu => cpu::compile(selected, &plan.target.cpu),
            #[cfg(feature = "vulkan")]
            Device::Vulkan(gpu) => vulkan::compile(selected, &plan.target.gpus[gpu]),
            #[cfg(not(feature = "vulkan"))]
            Device::Vulkan(_) => Err("this build lacks the `vulkan` feature".into()),
        };
        progress(done.fetch_add(1, Ordering::Relaxed) + 1);
        code.map_err(|reason| Error { device, reason })
    };
    plan.kernels.par_iter().map(compile).collect()
}
