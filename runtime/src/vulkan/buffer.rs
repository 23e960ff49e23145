//! Device memory.

use std::num::NonZero;
use std::ops::Range;
use std::sync::Arc;

use ash::{ext, vk};
use gpu_allocator::vulkan::{Allocation, AllocationCreateDesc, AllocationScheme};
use gpu_allocator::{AllocationError, MemoryLocation};
use tensorkiln_ir::Plan;

use super::device::{Device, Owned};
use super::instance::Instance;
use crate::{Error, Weights};

pub(super) struct Buffer {
    handle: Owned<vk::Buffer>,
    allocation: Allocation,
    /// In the place of an allocation: the host's pages, and what keeps them mapped.
    _imported: Option<(Owned<vk::DeviceMemory>, Weights)>,
    address: u64,
    pub(super) bytes: usize,
}

/// A position in a buffer.
#[derive(Clone, Copy)]
pub(super) struct Spot<'b>(pub(super) &'b Buffer, pub(super) usize);

impl Spot<'_> {
    pub(super) fn address(self) -> u64 {
        self.0.address + self.1 as u64
    }

    /// Where the host sees it, if the buffer is for staging.
    pub(super) fn mapped(self) -> *mut u8 {
        let start = self
            .0
            .allocation
            .mapped_ptr()
            .expect("staging memory is mapped");
        start.as_ptr().cast::<u8>().wrapping_add(self.1)
    }

    pub(super) fn raw(self) -> (vk::Buffer, u64) {
        (self.0.handle.raw, self.1 as u64)
    }

    pub(super) fn copy_to(self, to: Spot<'_>, bytes: usize, commands: vk::CommandBuffer) {
        copy(
            &self.0.handle.device,
            [self.raw(), to.raw()],
            bytes,
            commands,
        );
    }
}

/// Records a copy from one buffer and offset to another.
pub(super) fn copy(
    device: &Device,
    ends: [(vk::Buffer, u64); 2],
    bytes: usize,
    commands: vk::CommandBuffer,
) {
    let ([(from, src_offset), (to, dst_offset)], size) = (ends, bytes as u64);
    let region = vk::BufferCopy {
        src_offset,
        dst_offset,
        size,
    };
    if bytes > 0 {
        // SAFETY: `commands` is being recorded, and the callers stay inside both buffers.
        unsafe { device.raw.cmd_copy_buffer(commands, from, to, &[region]) }
    }
}

impl Buffer {
    /// Memory for kernels.
    pub(super) fn local(device: &Arc<Device>, bytes: usize) -> Result<Self, Error> {
        Buffer::new(device, bytes, MemoryLocation::GpuOnly, description(bytes))
    }

    /// Memory for kernels that the copy engine fills.
    pub(super) fn for_weights(device: &Arc<Device>, bytes: usize) -> Result<Self, Error> {
        let Some(transfers) = &device.transfers else {
            return Buffer::local(device, bytes);
        };
        let families = [device.queue.family, transfers.family];
        let info = description(bytes)
            .sharing_mode(vk::SharingMode::CONCURRENT)
            .queue_family_indices(&families);
        Buffer::new(device, bytes, MemoryLocation::GpuOnly, info)
    }

    /// Memory for kernels that the host fills, on a device that shares the host's.
    pub(super) fn unified(device: &Arc<Device>, bytes: usize) -> Result<Self, Error> {
        Buffer::new(device, bytes, MemoryLocation::CpuToGpu, description(bytes))
    }

    /// Memory that the host can map.
    pub(super) fn staging(device: &Arc<Device>, bytes: usize) -> Result<Self, Error> {
        Buffer::new(device, bytes, MemoryLocation::GpuToCpu, description(bytes))
    }

    /// The very pages that hold a span of the weights, and where in them it starts, if the device
    /// takes them.
    pub(super) fn imported(
        device: &Arc<Device>,
        weights: &Weights,
        span: Range<usize>,
    ) -> Option<(Self, usize)> {
        let (page, span) = (device.info.imported_page?, &weights.bytes()[span]);
        let start = span.as_ptr().addr() % page;
        let (pages, bytes) = (
            span.as_ptr().wrapping_sub(start).cast_mut().cast(),
            (start + span.len()).next_multiple_of(page),
        );
        let kind = vk::ExternalMemoryHandleTypeFlags::HOST_ALLOCATION_EXT;
        let mut external = vk::ExternalMemoryBufferCreateInfo::default().handle_types(kind);
        let (handle, requirements) =
            create(device, description(bytes).push_next(&mut external)).ok()?;
        let extension =
            ext::external_memory_host::Device::new(&Instance::get().ok()?.raw, &device.raw);
        let mut offered = vk::MemoryHostPointerPropertiesEXT::default();
        let ask = extension.fp().get_memory_host_pointer_properties_ext;
        // SAFETY: the extension is enabled, and the address is that of a page which is mapped.
        unsafe { ask(device.raw.handle(), kind, pages, &mut offered) }
            .result()
            .ok()?;
        let types = NonZero::new(offered.memory_type_bits & requirements.memory_type_bits)?;
        let mut import = vk::ImportMemoryHostPointerInfoEXT::default()
            .handle_type(kind)
            .host_pointer(pages);
        let mut flags =
            vk::MemoryAllocateFlagsInfo::default().flags(vk::MemoryAllocateFlags::DEVICE_ADDRESS);
        let info = vk::MemoryAllocateInfo::default()
            .allocation_size(bytes as u64)
            .memory_type_index(types.trailing_zeros())
            .push_next(&mut import)
            .push_next(&mut flags);
        // SAFETY: a mapping is whole pages, the buffer keeps it, and kernels never write weights.
        let raw = unsafe { device.raw.allocate_memory(&info, None) }.ok()?;
        let buffer = Buffer {
            handle,
            allocation: Allocation::default(),
            _imported: Some((device.own(raw, ash::Device::free_memory), weights.clone())),
            address: 0,
            bytes,
        };
        // SAFETY: the memory is as large as the buffer, and of a type that suits it.
        Some((unsafe { buffer.bound(raw, 0) }.ok()?, start))
    }

    fn new(
        device: &Arc<Device>,
        bytes: usize,
        location: MemoryLocation,
        info: vk::BufferCreateInfo<'_>,
    ) -> Result<Self, Error> {
        let (handle, mut requirements) = create(device, info)?;
        requirements.alignment = requirements.alignment.max(Plan::ALIGNMENT as u64);
        let allocation = device.allocator().allocate(&AllocationCreateDesc {
            name: "tensorkiln",
            requirements,
            location,
            linear: true,
            allocation_scheme: AllocationScheme::GpuAllocatorManaged,
        });
        let allocation = allocation.map_err(|error| match error {
            AllocationError::OutOfMemory => {
                Error::Memory(format!("{bytes} bytes on {}", device.info.gpu.name))
            }
            other => Error::Vulkan(other.to_string()),
        })?;
        // SAFETY: the allocation meets this buffer's requirements, and is its alone.
        unsafe {
            let (memory, offset) = (allocation.memory(), allocation.offset());
            let buffer = Buffer {
                handle,
                allocation,
                _imported: None,
                address: 0,
                bytes,
            };
            buffer.bound(memory, offset)
        }
    }

    /// # Safety
    /// The memory meets its requirements.
    unsafe fn bound(mut self, memory: vk::DeviceMemory, offset: u64) -> Result<Self, Error> {
        let (device, raw) = (&self.handle.device.raw, self.handle.raw);
        // SAFETY: the caller's promise, and buffer addresses are enabled.
        self.address = unsafe {
            device.bind_buffer_memory(raw, memory, offset)?;
            device.get_buffer_device_address(&vk::BufferDeviceAddressInfo::default().buffer(raw))
        };
        Ok(self)
    }

    /// Its bytes, if it is for staging or unified.
    pub(super) fn mapped(&mut self) -> &mut [u8] {
        (self.allocation.mapped_slice_mut()).expect("such memory is mapped")
    }

    /// Records that it becomes zero.
    pub(super) fn clear(&self, commands: vk::CommandBuffer) {
        let (device, raw) = (&self.handle.device.raw, self.handle.raw);
        // SAFETY: `commands` is being recorded.
        unsafe { device.cmd_fill_buffer(commands, raw, 0, vk::WHOLE_SIZE, 0) }
    }
}

fn description<'a>(bytes: usize) -> vk::BufferCreateInfo<'a> {
    use vk::BufferUsageFlags as Usage;
    let usage = Usage::STORAGE_BUFFER
        | Usage::SHADER_DEVICE_ADDRESS
        | Usage::TRANSFER_SRC
        | Usage::TRANSFER_DST;
    let size = bytes.max(1).next_multiple_of(Plan::ALIGNMENT) as u64;
    vk::BufferCreateInfo::default().size(size).usage(usage)
}

fn create(
    device: &Arc<Device>,
    info: vk::BufferCreateInfo<'_>,
) -> Result<(Owned<vk::Buffer>, vk::MemoryRequirements), Error> {
    // SAFETY: the size is not zero, and buffer addresses are enabled.
    unsafe {
        let raw = device.raw.create_buffer(&info, None)?;
        let handle = device.own(raw, ash::Device::destroy_buffer);
        Ok((handle, device.raw.get_buffer_memory_requirements(raw)))
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // It fails only for an allocation of another allocator.
        let _ = self
            .handle
            .device
            .allocator()
            .free(std::mem::take(&mut self.allocation));
    }
}
