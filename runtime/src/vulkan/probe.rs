//! Describes physical devices as the compiler sees them.

use std::ffi::CStr;
use std::ops::RangeInclusive;

use ash::{amd, ext, khr, nv, vk};
use tensorkiln_ir::Gpu;

use super::bfloat16;
use super::instance::{Instance, offers};
use crate::Error;

/// What sort of device it is, from the most to the least preferred.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// A card with its own memory.
    Discrete,
    /// A GPU that shares the host's memory.
    Integrated,
    /// A virtual device, or one that does not say.
    Other,
    /// A driver that runs on the CPU.
    Software,
}

impl Kind {
    pub(super) fn shares_memory(self) -> bool {
        matches!(self, Kind::Integrated | Kind::Software)
    }
}

/// A Vulkan device that can run programs.
#[derive(Clone, Debug)]
pub struct DeviceInfo {
    /// What it can do.
    pub gpu: Gpu,
    /// What sort it is.
    pub kind: Kind,
    /// The name and the version of its driver.
    pub driver: String,
    pub(super) physical: vk::PhysicalDevice,
    pub(super) extensions: Vec<vk::ExtensionProperties>,
    pub(super) subgroups: Option<RangeInclusive<usize>>,
    pub(super) tick_nanoseconds: f32,
    /// If kernels can read the host's read-only pages in place, the size of those pages.
    pub(super) imported_page: Option<usize>,
}

impl DeviceInfo {
    /// A capability that programs for `wanted` use and this device lacks, if there is one.
    pub fn lacks(&self, wanted: &Gpu) -> Option<String> {
        let gpu = &self.gpu;
        let limits = [
            (
                "bytes of shared memory",
                wanted.shared_memory,
                gpu.shared_memory,
            ),
            (
                "threads in a workgroup",
                wanted.max_threads,
                gpu.max_threads,
            ),
            (
                "workgroups along an axis",
                wanted.max_groups,
                gpu.max_groups,
            ),
        ];
        let features = [
            ("integer dot products", wanted.integer_dot, gpu.integer_dot),
            (
                "dispatches that start in order",
                wanted.in_order,
                gpu.in_order,
            ),
            ("f16 arithmetic", wanted.f16, gpu.f16),
            ("bf16 matrices", wanted.bf16, gpu.bf16),
            (
                "NVIDIA's layout of cooperative matrices",
                wanted.fragments,
                gpu.fragments,
            ),
        ];
        let limits = limits.into_iter().filter(|&(_, wanted, has)| wanted > has);
        let features = features
            .into_iter()
            .filter(|&(_, wanted, has)| wanted && !has);
        let shapes = wanted
            .coopmat
            .iter()
            .filter(|shape| !gpu.coopmat.contains(shape));
        let pins = |size: &usize| {
            self.subgroups
                .as_ref()
                .is_some_and(|sizes| sizes.contains(size))
        };
        (limits.map(|(what, wanted, has)| format!("{wanted} {what} (it has {has})")))
            .chain(features.map(|(what, ..)| what.into()))
            .chain(shapes.map(|[m, n, k]| format!("{m}x{n}x{k} cooperative matrices")))
            .chain(
                wanted
                    .subgroup
                    .filter(|size| !pins(size))
                    .map(|size| format!("subgroups of {size}")),
            )
            .next()
    }
}

const APPLE: u32 = 0x106b;

/// The devices that can run programs: those with Vulkan 1.2, buffer addresses, timeline semaphores
/// and 16-bit storage. If there is none, the error says why.
pub fn devices() -> Result<Vec<DeviceInfo>, Error> {
    let instance = Instance::get()?;
    // SAFETY: the instance is alive.
    let physical = unsafe { instance.raw.enumerate_physical_devices() }?;
    let mut reason = Error::Unsupported("there is no Vulkan device".into());
    let probe = |physical| {
        probe(instance, physical)
            .map_err(|error| reason = error)
            .ok()
    };
    let found: Vec<DeviceInfo> = physical.into_iter().filter_map(probe).collect();
    if found.is_empty() {
        Err(reason)
    } else {
        Ok(found)
    }
}

fn text(name: Result<&CStr, std::ffi::FromBytesUntilNulError>) -> String {
    name.unwrap_or_default().to_string_lossy().into()
}

pub(super) fn probe(
    instance: &Instance,
    physical: vk::PhysicalDevice,
) -> Result<DeviceInfo, Error> {
    // SAFETY: the handle is of this instance.
    let (properties, extensions) = unsafe {
        let extensions = instance
            .raw
            .enumerate_device_extension_properties(physical)?;
        (
            instance.raw.get_physical_device_properties(physical),
            extensions,
        )
    };
    let name = text(properties.device_name_as_c_str());
    if properties.api_version < vk::API_VERSION_1_2 {
        return Err(Error::Unsupported(format!("{name} lacks Vulkan 1.2")));
    }
    macro_rules! query {
        ($get:ident, $chain:ty, $part:ty $(, $extension:expr)?) => {{
            let mut part = <$part>::default();
            if true $(&& offers(&extensions, $extension))? {
                // SAFETY: the device has the version or the extension that defines this structure.
                unsafe { instance.raw.$get(physical, &mut <$chain>::default().push_next(&mut part)) };
            }
            part
        }};
    }
    macro_rules! features {
        ($($part:tt)*) => { query!(get_physical_device_features2, vk::PhysicalDeviceFeatures2, $($part)*) };
    }
    macro_rules! properties {
        ($($part:tt)*) => { query!(get_physical_device_properties2, vk::PhysicalDeviceProperties2, $($part)*) };
    }

    let core = features!(vk::PhysicalDeviceVulkan12Features);
    let storage = features!(vk::PhysicalDeviceVulkan11Features).storage_buffer16_bit_access;
    if [core.buffer_device_address, core.timeline_semaphore, storage].contains(&vk::FALSE) {
        let reason =
            format!("{name} lacks buffer addresses, timeline semaphores or 16-bit storage");
        return Err(Error::Unsupported(reason));
    }
    let kind = match properties.device_type {
        vk::PhysicalDeviceType::DISCRETE_GPU => Kind::Discrete,
        vk::PhysicalDeviceType::INTEGRATED_GPU => Kind::Integrated,
        vk::PhysicalDeviceType::CPU => Kind::Software,
        _ => Kind::Other,
    };
    let general = properties!(vk::PhysicalDeviceVulkan11Properties);
    let driver = properties!(vk::PhysicalDeviceVulkan12Properties);

    // A size that is neither pinned nor the only one may vary or be misreported, so it is not used.
    use vk::SubgroupFeatureFlags as Operations;
    let control = ext::subgroup_size_control::NAME;
    let pinning = features!(vk::PhysicalDeviceSubgroupSizeControlFeatures, control);
    let sizes = properties!(vk::PhysicalDeviceSubgroupSizeControlProperties, control);
    let range = match properties.vendor_id {
        // MoltenVK gives a range, but Apple's GPUs have one size.
        APPLE => 32..=32,
        _ => sizes.min_subgroup_size as usize..=sizes.max_subgroup_size as usize,
    };
    let pins = (sizes.required_subgroup_size_stages).contains(vk::ShaderStageFlags::COMPUTE);
    let known = pinning.subgroup_size_control & pinning.compute_full_subgroups == vk::TRUE
        && (pins || range.start() == range.end())
        && (general.subgroup_supported_operations).contains(Operations::SHUFFLE);
    let subgroups = known.then_some(range);
    // Intel's registers belong to a subgroup, so each thread has the most in the smallest.
    let subgroup = subgroups
        .as_ref()
        .map(|sizes| 8.clamp(*sizes.start(), *sizes.end()));

    // An emulated dot product is slower than floats, but a software driver is there for tests.
    let dot = khr::shader_integer_dot_product::NAME;
    let accelerated = properties!(vk::PhysicalDeviceShaderIntegerDotProductProperties, dot)
        .integer_dot_product4x8_bit_packed_signed_accelerated;
    let integer_dot = features!(vk::PhysicalDeviceShaderIntegerDotProductFeatures, dot)
        .shader_integer_dot_product
        == vk::TRUE
        && (accelerated == vk::TRUE || kind == Kind::Software);

    let matrices = features!(
        vk::PhysicalDeviceCooperativeMatrixFeaturesKHR,
        khr::cooperative_matrix::NAME
    );
    let usable = matrices.cooperative_matrix & core.shader_float16 & core.vulkan_memory_model;
    let coopmat = if usable == vk::TRUE && known {
        shapes(instance, physical)?
    } else {
        Vec::new()
    };

    let fragments =
        driver.driver_id == vk::DriverId::NVIDIA_PROPRIETARY && coopmat.contains(&[16, 8, 16]);
    let bf16 = features!(bfloat16::Features, bfloat16::NAME);

    let nvidia = properties!(
        vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV,
        nv::shader_sm_builtins::NAME
    );
    let amd = properties!(
        vk::PhysicalDeviceShaderCoreProperties2AMD,
        amd::shader_core_properties2::NAME
    );
    let budget = query!(
        get_physical_device_memory_properties2,
        vk::PhysicalDeviceMemoryProperties2,
        vk::PhysicalDeviceMemoryBudgetPropertiesEXT,
        ext::memory_budget::NAME
    );
    let least = Gpu::default();
    let units = match (
        nvidia.shader_sm_count.max(amd.active_compute_unit_count),
        kind,
    ) {
        (0, Kind::Software) => 2,
        // Too few would leave a large device partly idle, and too many cost a small one little.
        (0, _) if kind == Kind::Discrete || properties.vendor_id == APPLE => 2 * least.units,
        (0, _) => least.units,
        (count, _) => count as usize,
    };
    let cores = !coopmat.is_empty() && kind != Kind::Software;
    let limits = properties.limits;
    let threads = limits
        .max_compute_work_group_invocations
        .min(limits.max_compute_work_group_size[0]) as usize;
    let pinned_threads =
        |size: usize| size.saturating_mul(sizes.max_compute_workgroup_subgroups as usize);
    let gpu = Gpu {
        // Only those on which it has been run.
        in_order: ["NVIDIA H100", "NVIDIA H200", "llvmpipe"]
            .iter()
            .any(|known| name.starts_with(known)),
        name,
        unified: kind.shares_memory(),
        memory: memory(instance, physical, &budget),
        max_buffer: general.max_memory_allocation_size.min(4 << 30) as usize - (2 << 20),
        shared_memory: limits.max_compute_shared_memory_size as usize,
        max_threads: threads.min(subgroup.map_or(threads, pinned_threads)),
        max_groups: limits
            .max_compute_work_group_count
            .into_iter()
            .min()
            .unwrap_or(0) as usize,
        subgroup,
        integer_dot,
        f16: core.shader_float16 == vk::TRUE,
        fragments,
        bf16: fragments && bf16.scalars & bf16.matrices == vk::TRUE,
        // Vulkan reports no speeds. These are low guesses, for cutting work into submissions.
        bandwidth: least.bandwidth * units / least.units,
        gigaflops: least.gigaflops * units / least.units * if cores { 8 } else { 1 },
        coopmat,
        units,
        ..least
    };
    // Other drivers pin imported pages for writing, which may fail only once a kernel runs.
    let imports = kind.shares_memory()
        && [vk::DriverId::MESA_LLVMPIPE, vk::DriverId::MOLTENVK].contains(&driver.driver_id);
    let page = properties!(
        vk::PhysicalDeviceExternalMemoryHostPropertiesEXT,
        ext::external_memory_host::NAME
    )
    .min_imported_host_pointer_alignment;
    let driver = format!(
        "{} {}",
        text(driver.driver_name_as_c_str()),
        text(driver.driver_info_as_c_str())
    );
    let tick_nanoseconds = limits.timestamp_period;
    Ok(DeviceInfo {
        gpu,
        kind,
        driver,
        physical,
        extensions,
        subgroups,
        tick_nanoseconds,
        imported_page: (imports && page > 0).then_some(page as usize),
    })
}

fn shapes(instance: &Instance, physical: vk::PhysicalDevice) -> Result<Vec<[usize; 3]>, Error> {
    use vk::ComponentTypeKHR as Component;
    let extension = khr::cooperative_matrix::Instance::new(&instance.entry, &instance.raw);
    // SAFETY: the device has the extension.
    let all = unsafe { extension.get_physical_device_cooperative_matrix_properties(physical) }?;
    let usable = all.iter().filter(|shape| {
        shape.scope == vk::ScopeKHR::SUBGROUP
            && [shape.a_type, shape.b_type] == [Component::FLOAT16; 2]
            && [shape.c_type, shape.result_type] == [Component::FLOAT32; 2]
    });
    Ok(usable
        .map(|shape| [shape.m_size, shape.n_size, shape.k_size].map(|n| n as usize))
        .collect())
}

/// What is free of the largest device heap. Other heaps are windows onto it, or the host's memory.
fn memory(
    instance: &Instance,
    physical: vk::PhysicalDevice,
    budget: &vk::PhysicalDeviceMemoryBudgetPropertiesEXT<'_>,
) -> usize {
    // SAFETY: the handle is of this instance.
    let properties = unsafe { instance.raw.get_physical_device_memory_properties(physical) };
    let heaps = properties.memory_heaps_as_slice().iter().enumerate();
    let local = heaps.filter(|(_, heap)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
    let free = |(index, heap): (usize, &vk::MemoryHeap)| match budget.heap_budget[index] {
        0 => heap.size,
        allowed => allowed.saturating_sub(budget.heap_usage[index]),
    };
    // The driver keeps a share. Rounding to four bits keeps small changes out of the cache's key.
    let usable = local.map(free).max().unwrap_or(0) as usize / 20 * 19;
    usable & !(usable.next_power_of_two() / 16).saturating_sub(1)
}
