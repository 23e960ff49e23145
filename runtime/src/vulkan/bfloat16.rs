//! `VK_KHR_shader_bfloat16`, which is newer than ash.

use std::ffi::{CStr, c_void};

use ash::vk;

pub(super) const NAME: &CStr = c"VK_KHR_shader_bfloat16";

/// `VkPhysicalDeviceShaderBfloat16FeaturesKHR`.
#[repr(C)]
pub(super) struct Features {
    structure: vk::StructureType,
    next: *mut c_void,
    pub(super) scalars: vk::Bool32,
    dot_product: vk::Bool32,
    pub(super) matrices: vk::Bool32,
}

impl Features {
    pub(super) fn new(enabled: bool) -> Self {
        Features {
            structure: vk::StructureType::from_raw(1_000_141_000),
            next: std::ptr::null_mut(),
            scalars: enabled.into(),
            dot_product: vk::FALSE,
            matrices: enabled.into(),
        }
    }
}

impl Default for Features {
    fn default() -> Self {
        Features::new(false)
    }
}

// SAFETY: it has the layout of a structure that extends this one.
unsafe impl vk::ExtendsPhysicalDeviceFeatures2 for Features {}
// SAFETY: as above.
unsafe impl vk::ExtendsDeviceCreateInfo for Features {}
