//! Device memory, and copies to and from it outside a run.

use std::sync::Arc;

use ash::vk;
use gpu_allocator::vulkan::{Allocation, AllocationCreateDesc, AllocationScheme};
use gpu_allocator::{AllocationError, MemoryLocation};
use rayon::prelude::*;
use tensorkiln_ir::Plan;

use super::device::{Device, Owned, Timeline};
use crate::Error;

/// The most bytes that one copy moves through the host.
pub(super) const PIECE: usize = 32 << 20;

pub(super) struct Buffer {
    handle: Owned<vk::Buffer>,
    allocation: Allocation,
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
        Buffer::new(device, bytes, MemoryLocation::GpuOnly)
    }

    /// Memory that the host can map.
    pub(super) fn staging(device: &Arc<Device>, bytes: usize) -> Result<Self, Error> {
        Buffer::new(device, bytes, MemoryLocation::GpuToCpu)
    }

    fn new(device: &Arc<Device>, bytes: usize, location: MemoryLocation) -> Result<Self, Error> {
        use vk::BufferUsageFlags as Usage;
        let usage = Usage::STORAGE_BUFFER
            | Usage::SHADER_DEVICE_ADDRESS
            | Usage::TRANSFER_SRC
            | Usage::TRANSFER_DST;
        let size = bytes.max(1).next_multiple_of(Plan::ALIGNMENT) as u64;
        let info = vk::BufferCreateInfo::default().size(size).usage(usage);
        // SAFETY: the size is not zero, and buffer addresses are enabled.
        let (mut requirements, handle) = unsafe {
            let handle = device.own(
                device.raw.create_buffer(&info, None)?,
                ash::Device::destroy_buffer,
            );
            (
                device.raw.get_buffer_memory_requirements(handle.raw),
                handle,
            )
        };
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
        let mut buffer = Buffer {
            handle,
            allocation,
            address: 0,
            bytes,
        };
        let (raw, allocation) = (buffer.handle.raw, &buffer.allocation);
        // SAFETY: the allocation meets this buffer's requirements, and is its alone.
        buffer.address = unsafe {
            device
                .raw
                .bind_buffer_memory(raw, allocation.memory(), allocation.offset())?;
            device
                .raw
                .get_buffer_device_address(&vk::BufferDeviceAddressInfo::default().buffer(raw))
        };
        Ok(buffer)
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

/// Moves data of any size through a small staging buffer, and waits for it.
pub(super) struct Mover {
    staging: Buffer,
    pool: Owned<vk::CommandPool>,
    timeline: Timeline,
}

impl Mover {
    /// A mover for copies of up to `bytes`.
    pub(super) fn new(device: &Arc<Device>, bytes: usize) -> Result<Self, Error> {
        let staging = Buffer::staging(device, bytes.min(PIECE))?;
        Ok(Mover {
            staging,
            pool: device.command_pool()?,
            timeline: Timeline::new(device)?,
        })
    }

    pub(super) fn write(&mut self, to: Spot<'_>, bytes: &[u8]) -> Result<(), Error> {
        for (index, piece) in bytes.chunks(PIECE).enumerate() {
            // One thread cannot fault in a mapped file as fast as the bus takes it.
            let staged = self.staged()[..piece.len()].par_chunks_mut(PIECE / 16);
            staged
                .zip(piece.par_chunks(PIECE / 16))
                .for_each(|(to, from)| to.copy_from_slice(from));
            let to = Spot(to.0, to.1 + index * PIECE);
            self.run(|staging, commands| staging.copy_to(to, piece.len(), commands))?;
        }
        Ok(())
    }

    pub(super) fn read(&mut self, from: &Buffer) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::with_capacity(from.bytes);
        for offset in (0..from.bytes).step_by(PIECE) {
            let length = PIECE.min(from.bytes - offset);
            self.run(|staging, commands| Spot(from, offset).copy_to(staging, length, commands))?;
            bytes.extend_from_slice(&self.staged()[..length]);
        }
        Ok(bytes)
    }

    pub(super) fn zero<'b>(
        &mut self,
        buffers: impl Iterator<Item = &'b Buffer>,
    ) -> Result<(), Error> {
        self.run(|_, commands| {
            for Buffer { handle, .. } in buffers {
                // SAFETY: `commands` is being recorded.
                unsafe {
                    handle
                        .device
                        .raw
                        .cmd_fill_buffer(commands, handle.raw, 0, vk::WHOLE_SIZE, 0)
                }
            }
        })
    }

    fn staged(&mut self) -> &mut [u8] {
        self.staging
            .allocation
            .mapped_slice_mut()
            .expect("staging memory is mapped")
    }

    fn run(&mut self, record: impl FnOnce(Spot<'_>, vk::CommandBuffer)) -> Result<(), Error> {
        let (device, commands) = (&self.pool.device, self.pool.begin()?);
        record(Spot(&self.staging, 0), commands);
        device.barrier(commands, true);
        // SAFETY: `commands` is being recorded.
        unsafe { device.raw.end_command_buffer(commands) }?;
        self.timeline.run([commands])
    }
}
