//! A logical device, its queues, and the ownership of its handles.

use std::ffi::CStr;
use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use ash::{ext, khr, vk};
use gpu_allocator::vulkan::{Allocator, AllocatorCreateDesc};
use tensorkiln_ir::Gpu;

use super::instance::{Instance, offers, validated};
use super::{DeviceInfo, HostDevice, bfloat16};
use crate::Error;

/// A wait that the driver wakes costs about 100 µs more than polling, so short ones are polled.
const POLLING: Duration = Duration::from_millis(20);

pub(super) struct Device {
    pub(super) raw: ash::Device,
    pub(super) info: DeviceInfo,
    pub(super) queue: Queue,
    /// The queue of a copy engine, if the device has one.
    pub(super) transfers: Option<Queue>,
    /// Whether it is ours to destroy, and not the host's.
    owned: bool,
    allocator: ManuallyDrop<Mutex<Allocator>>,
}

#[derive(Clone)]
pub(super) struct Queue {
    pub(super) family: u32,
    pub(super) raw: Arc<Mutex<vk::Queue>>,
}

/// A handle that is destroyed when this is dropped.
pub(crate) struct Owned<T: Copy> {
    pub(super) raw: T,
    pub(super) device: Arc<Device>,
    destroy: Destroy<T>,
}

type Destroy<T> = unsafe fn(&ash::Device, T, Option<&vk::AllocationCallbacks<'_>>);

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the handle is of this device, and every submission is waited for before the run
        // or the copy that made it returns.
        unsafe { (self.destroy)(&self.device.raw, self.raw, None) }
    }
}

fn require(info: &DeviceInfo, wanted: &Gpu) -> Result<(), Error> {
    let refuse = |lacking| format!("the program needs {lacking}, which {} lacks", info.gpu.name);
    (info.lacks(wanted).map(refuse)).map_or(Ok(()), |reason| Err(Error::Unsupported(reason)))
}

impl Device {
    /// Opens a device with only the features that `wanted` names, so that validation catches a
    /// shader that uses more.
    pub(super) fn open(info: DeviceInfo, wanted: &Gpu) -> Result<Arc<Device>, Error> {
        let name = &info.gpu.name;
        require(&info, wanted)?;
        let instance = &Instance::get()?.raw;
        // SAFETY: the handle is of this instance.
        let families =
            unsafe { instance.get_physical_device_queue_family_properties(info.physical) };
        let family = families
            .iter()
            .position(|f| f.queue_flags.contains(vk::QueueFlags::COMPUTE));
        let family = family.ok_or(Error::Unsupported(format!("{name} cannot compute")))? as u32;
        let engine = families.iter().position(|family| {
            let flags = family.queue_flags;
            flags.contains(vk::QueueFlags::TRANSFER)
                && !flags.intersects(vk::QueueFlags::COMPUTE | vk::QueueFlags::GRAPHICS)
        });
        let engine = engine.map(|family| family as u32);
        let queues = Vec::from_iter([family].into_iter().chain(engine).map(|family| {
            vk::DeviceQueueCreateInfo::default()
                .queue_family_index(family)
                .queue_priorities(&[1.0])
        }));

        let matrices = !wanted.coopmat.is_empty();
        let mut storage =
            vk::PhysicalDeviceVulkan11Features::default().storage_buffer16_bit_access(true);
        let mut core = vk::PhysicalDeviceVulkan12Features::default()
            .buffer_device_address(true)
            .timeline_semaphore(true)
            .shader_float16(wanted.f16 || matrices)
            .vulkan_memory_model(matrices)
            .vulkan_memory_model_device_scope(matrices);
        let mut pinning = vk::PhysicalDeviceSubgroupSizeControlFeatures::default()
            .subgroup_size_control(true)
            .compute_full_subgroups(true);
        let mut dot = vk::PhysicalDeviceShaderIntegerDotProductFeatures::default()
            .shader_integer_dot_product(true);
        let mut coopmat =
            vk::PhysicalDeviceCooperativeMatrixFeaturesKHR::default().cooperative_matrix(true);
        let mut bf16 = bfloat16::Features::new(true);
        let optional: [(bool, &CStr, &mut dyn vk::ExtendsDeviceCreateInfo); 4] = [
            (
                wanted.subgroup.is_some(),
                ext::subgroup_size_control::NAME,
                &mut pinning,
            ),
            (
                wanted.integer_dot,
                khr::shader_integer_dot_product::NAME,
                &mut dot,
            ),
            (matrices, khr::cooperative_matrix::NAME, &mut coopmat),
            (wanted.bf16, bfloat16::NAME, &mut bf16),
        ];
        let basic = vk::PhysicalDeviceFeatures::default().shader_int16(wanted.bf16);
        let mut create = vk::DeviceCreateInfo::default()
            .enabled_features(&basic)
            .push_next(&mut storage)
            .push_next(&mut core);
        let mut extensions = Vec::new();
        for (_, name, features) in optional.into_iter().filter(|(wanted, ..)| *wanted) {
            extensions.push(name.as_ptr());
            create = create.push_next(features);
        }
        if offers(&info.extensions, khr::portability_subset::NAME) {
            extensions.push(khr::portability_subset::NAME.as_ptr());
        }
        extensions.extend(
            info.imported_page
                .map(|_| ext::external_memory_host::NAME.as_ptr()),
        );
        let create = create
            .queue_create_infos(&queues)
            .enabled_extension_names(&extensions);
        // SAFETY: the device has all that is enabled.
        let raw = unsafe { instance.create_device(info.physical, &create, None) }?;
        let queue = |family| Queue {
            family,
            // SAFETY: one queue of this family has been created.
            raw: Arc::new(Mutex::new(unsafe { raw.get_device_queue(family, 0) })),
        };
        let (queue, transfers) = (queue(family), engine.map(queue));
        let open = HostDevice {
            info,
            instance: instance.clone(),
            raw,
            queue,
        };
        Device::new(open, transfers, wanted, true)
    }

    /// Takes on a device that is open already.
    pub(super) fn new(
        open: HostDevice,
        transfers: Option<Queue>,
        wanted: &Gpu,
        owned: bool,
    ) -> Result<Arc<Device>, Error> {
        let HostDevice {
            info,
            instance,
            raw,
            queue,
        } = open;
        require(&info, wanted)?;
        let allocator = Allocator::new(&AllocatorCreateDesc {
            instance,
            device: raw.clone(),
            physical_device: info.physical,
            debug_settings: Default::default(),
            buffer_device_address: true,
            allocation_sizes: gpu_allocator::AllocationSizes::new(32 << 20, 4 << 20),
        });
        let allocator = ManuallyDrop::new(Mutex::new(
            allocator.map_err(|e| Error::Vulkan(e.to_string()))?,
        ));
        Ok(Arc::new(Device {
            raw,
            info,
            queue,
            transfers,
            owned,
            allocator,
        }))
    }

    pub(super) fn allocator(&self) -> MutexGuard<'_, Allocator> {
        self.allocator
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn own<T: Copy>(self: &Arc<Self>, raw: T, destroy: Destroy<T>) -> Owned<T> {
        Owned {
            raw,
            device: self.clone(),
            destroy,
        }
    }

    pub(super) fn command_pool(
        self: &Arc<Self>,
        queue: &Queue,
    ) -> Result<Owned<vk::CommandPool>, Error> {
        let info = vk::CommandPoolCreateInfo::default().queue_family_index(queue.family);
        // SAFETY: the family is the queue's.
        let pool = unsafe { self.raw.create_command_pool(&info, None) }?;
        Ok(self.own(pool, ash::Device::destroy_command_pool))
    }

    /// Makes earlier commands' writes visible to later commands, and with `copies` also to
    /// transfers and the host.
    pub(super) fn barrier(&self, commands: vk::CommandBuffer, copies: bool) {
        use vk::{AccessFlags as Access, PipelineStageFlags as Stage};
        let (mut from, mut writes) = (Stage::COMPUTE_SHADER, Access::SHADER_WRITE);
        let (mut to, mut uses) = (from, writes | Access::SHADER_READ);
        if copies {
            (from, writes) = (from | Stage::TRANSFER, writes | Access::TRANSFER_WRITE);
            (to, uses) = (
                from | Stage::HOST,
                uses | writes | Access::TRANSFER_READ | Access::HOST_READ,
            );
        }
        let memory = [vk::MemoryBarrier::default()
            .src_access_mask(writes)
            .dst_access_mask(uses)];
        // SAFETY: `commands` is being recorded.
        unsafe {
            self.raw
                .cmd_pipeline_barrier(commands, from, to, Default::default(), &memory, &[], &[])
        }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: each handle holds the device alive, so none is left but the allocator's.
        unsafe {
            ManuallyDrop::drop(&mut self.allocator);
            if self.owned {
                self.raw.destroy_device(None);
            }
        }
    }
}

impl Owned<vk::CommandPool> {
    /// A command buffer that is being recorded. It lives as long as the pool.
    pub(super) fn begin(&self) -> Result<vk::CommandBuffer, Error> {
        let info = vk::CommandBufferAllocateInfo::default()
            .command_pool(self.raw)
            .command_buffer_count(1);
        // SAFETY: a pool is used by one thread, and the new buffer by nobody else.
        unsafe {
            let commands = self.device.raw.allocate_command_buffers(&info)?[0];
            self.device
                .raw
                .begin_command_buffer(commands, &Default::default())?;
            Ok(commands)
        }
    }
}

/// Counts one user's submissions to a queue.
pub(super) struct Timeline {
    queue: Queue,
    semaphore: Owned<vk::Semaphore>,
    submitted: u64,
    /// How many of them are known to be finished.
    finished: u64,
}

impl Timeline {
    pub(super) fn new(device: &Arc<Device>, queue: &Queue) -> Result<Self, Error> {
        let mut kind =
            vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
        let info = vk::SemaphoreCreateInfo::default().push_next(&mut kind);
        // SAFETY: timeline semaphores are enabled.
        let semaphore = unsafe { device.raw.create_semaphore(&info, None) }?;
        Ok(Timeline {
            queue: queue.clone(),
            semaphore: device.own(semaphore, ash::Device::destroy_semaphore),
            submitted: 0,
            finished: 0,
        })
    }

    /// Submits a finished command buffer, and waits for it.
    pub(super) fn run(&mut self, commands: vk::CommandBuffer) -> Result<(), Error> {
        self.during(|timeline| timeline.submit(commands).map(drop))
    }

    /// Waits for all that `work` submits, even if it fails.
    pub(super) fn during(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let submitted = work(self);
        self.wait(0).and(submitted).and_then(|()| validated())
    }

    /// Submits a finished command buffer, and gives the count that it ends with. The caller waits
    /// for it before the buffer, or anything that it uses, is used again or freed.
    pub(super) fn submit(&mut self, commands: vk::CommandBuffer) -> Result<u64, Error> {
        let (commands, semaphores, values) =
            ([commands], [self.semaphore.raw], [self.submitted + 1]);
        let mut timeline =
            vk::TimelineSemaphoreSubmitInfo::default().signal_semaphore_values(&values);
        let info = vk::SubmitInfo::default()
            .command_buffers(&commands)
            .signal_semaphores(&semaphores)
            .push_next(&mut timeline);
        let device = &self.semaphore.device;
        let queue = self
            .queue
            .raw
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the queue is locked, and the caller waits in time.
        unsafe { device.raw.queue_submit(*queue, &[info], vk::Fence::null()) }?;
        self.submitted += 1;
        Ok(self.submitted)
    }

    /// Waits for all but the `latest` submissions.
    pub(super) fn wait(&mut self, latest: u64) -> Result<(), Error> {
        self.reach(self.submitted.saturating_sub(latest))
    }

    /// Waits for this many submissions.
    pub(super) fn reach(&mut self, count: u64) -> Result<(), Error> {
        let (device, start) = (&self.semaphore.device, Instant::now());
        let (semaphores, values) = ([self.semaphore.raw], [count]);
        let info = vk::SemaphoreWaitInfo::default()
            .semaphores(&semaphores)
            .values(&values);
        while self.finished < count {
            // Polling would take a core from a driver that computes on the CPU.
            let polls = device.info.kind != super::Kind::Software && start.elapsed() < POLLING;
            // SAFETY: the semaphore is a timeline of this device.
            match unsafe {
                device
                    .raw
                    .wait_semaphores(&info, if polls { 0 } else { u64::MAX })
            } {
                Err(vk::Result::TIMEOUT) => std::hint::spin_loop(),
                done => self.finished = done.map(|()| count)?,
            }
        }
        Ok(())
    }
}
