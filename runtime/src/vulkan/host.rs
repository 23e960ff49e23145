//! A Vulkan device that the host application made and keeps.

use std::sync::{Arc, Mutex};

use ash::vk;

use super::DeviceInfo;
use super::device::Queue;
use super::instance::Instance;
use crate::Error;

/// The optional features that a host has enabled on its device. Programs use no others.
#[derive(Clone, Copy, Debug, Default)]
pub struct Features {
    /// `VK_EXT_subgroup_size_control`, with `subgroupSizeControl` and `computeFullSubgroups`.
    pub subgroups: bool,
    /// `VK_KHR_shader_integer_dot_product`, with `shaderIntegerDotProduct`.
    pub integer_dot: bool,
    /// `shaderFloat16`.
    pub f16: bool,
    /// `VK_KHR_cooperative_matrix`, with `cooperativeMatrix`, `vulkanMemoryModel` and
    /// `vulkanMemoryModelDeviceScope`. It needs `subgroups` and `f16`.
    pub coopmat: bool,
}

/// A host's device and queue, for [`Options::device`](crate::Options::device).
#[derive(Clone)]
pub struct HostDevice {
    pub(crate) info: DeviceInfo,
    pub(super) instance: ash::Instance,
    pub(super) raw: ash::Device,
    pub(super) queue: Queue,
}

impl HostDevice {
    /// Describes a device whose `queue`, of a `family` that computes, is locked for each submission.
    ///
    /// # Safety
    /// The handles belong together, and outlive all that is loaded on them. The instance has Vulkan
    /// 1.2. The device has enabled `bufferDeviceAddress`, `timelineSemaphore`,
    /// `storageBuffer16BitAccess` and `features`. The host locks `queue` whenever it uses it.
    pub unsafe fn new(
        entry: &ash::Entry,
        instance: &ash::Instance,
        physical: vk::PhysicalDevice,
        device: &ash::Device,
        family: u32,
        queue: Arc<Mutex<vk::Queue>>,
        features: Features,
    ) -> Result<Self, Error> {
        let (entry, raw) = (entry.clone(), instance.clone());
        let mut info = super::probe::probe(&Instance { entry, raw }, physical)?;
        info.imported_page = None;
        let gpu = &mut info.gpu;
        gpu.integer_dot &= features.integer_dot;
        gpu.f16 &= features.f16;
        gpu.bf16 = false;
        if !features.subgroups {
            (gpu.subgroup, info.subgroups) = (None, None);
        }
        if !(features.coopmat && features.subgroups && features.f16) {
            (gpu.coopmat, gpu.fragments) = (Vec::new(), false);
        }
        Ok(HostDevice {
            instance: instance.clone(),
            raw: device.clone(),
            info,
            queue: Queue { family, raw: queue },
        })
    }

    /// What programs may use of it. Its `gpu` is the one to compile for.
    pub fn info(&self) -> &DeviceInfo {
        &self.info
    }
}

impl std::fmt::Debug for HostDevice {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("HostDevice")
            .field(&self.info.gpu.name)
            .finish()
    }
}
