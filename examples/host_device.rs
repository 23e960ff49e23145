//! Runs a graph inside an application that has its own Vulkan device, buffer and thread pool.
//!
//!     cargo run --release --example host_device
#![allow(unsafe_code, reason = "it calls Vulkan")]

use std::collections::HashMap;
use std::error::Error;
use std::sync::{Arc, Mutex};

use tensorkiln::ir::{Builder, DType, Home, Target, Type};
use tensorkiln::runtime::vulkan::ash::{self, vk};
use tensorkiln::runtime::vulkan::{Features, HostDevice};
use tensorkiln::runtime::{Options, cpu};

/// Squares the first four floats of `buffer` into the next four.
fn square(device: HostDevice, buffer: vk::Buffer) -> Result<(), Box<dyn Error>> {
    let builder = Builder::default();
    let x = builder.input("x", Type::new(DType::F32, [4]));
    builder.output("y", x * x);
    let target = Target {
        cpu: cpu::host(),
        gpus: vec![device.info().gpu.clone()],
    };
    let artifact = tensorkiln::compile(
        &builder.finish()?,
        &HashMap::new(),
        &target,
        &Default::default(),
    )?;
    let options = Options {
        device: Some(device),
        pool: Some(cpu::Threads::borrowed(2, rayon::spawn)?),
        ..Options::default()
    };
    let mut context = artifact.load(&options)?.context()?;
    // SAFETY: the buffer is of this device, has room and both usages, and nothing else uses it.
    unsafe {
        context.bind(Home::Input(0), buffer, 0)?;
        context.bind(Home::Output(0), buffer, 16)?;
    }
    Ok(context.run(&[])?)
}

fn main() -> Result<(), Box<dyn Error>> {
    // SAFETY: this is the plain set-up of a device and a mapped buffer, torn down in reverse.
    unsafe {
        let entry = ash::Entry::load()?;
        let application = vk::ApplicationInfo::default().api_version(vk::API_VERSION_1_2);
        let info = vk::InstanceCreateInfo::default().application_info(&application);
        let instance = entry.create_instance(&info, None)?;
        let physical = *instance
            .enumerate_physical_devices()?
            .first()
            .ok_or("no device")?;
        let families = instance.get_physical_device_queue_family_properties(physical);
        let computes = |family: &vk::QueueFamilyProperties| {
            family.queue_flags.contains(vk::QueueFlags::COMPUTE)
        };
        let family = families.iter().position(computes).ok_or("no queue")? as u32;
        let queues = [vk::DeviceQueueCreateInfo::default()
            .queue_family_index(family)
            .queue_priorities(&[1.0])];
        let mut storage =
            vk::PhysicalDeviceVulkan11Features::default().storage_buffer16_bit_access(true);
        let mut core = vk::PhysicalDeviceVulkan12Features::default()
            .buffer_device_address(true)
            .timeline_semaphore(true);
        let info = vk::DeviceCreateInfo::default()
            .queue_create_infos(&queues)
            .push_next(&mut storage)
            .push_next(&mut core);
        let device = instance.create_device(physical, &info, None)?;
        let queue = Arc::new(Mutex::new(device.get_device_queue(family, 0)));

        let usage = vk::BufferUsageFlags::TRANSFER_SRC | vk::BufferUsageFlags::TRANSFER_DST;
        let buffer =
            device.create_buffer(&vk::BufferCreateInfo::default().size(32).usage(usage), None)?;
        let needs = device.get_buffer_memory_requirements(buffer);
        let kinds = instance
            .get_physical_device_memory_properties(physical)
            .memory_types;
        let mappable = |&kind: &u32| {
            let coherent = kinds[kind as usize]
                .property_flags
                .contains(vk::MemoryPropertyFlags::HOST_COHERENT);
            coherent && needs.memory_type_bits >> kind & 1 == 1
        };
        let kind = (0..32).find(mappable).ok_or("no memory")?;
        let info = vk::MemoryAllocateInfo::default()
            .allocation_size(needs.size)
            .memory_type_index(kind);
        let memory = device.allocate_memory(&info, None)?;
        device.bind_buffer_memory(buffer, memory, 0)?;
        let mapped = device
            .map_memory(memory, 0, 32, Default::default())?
            .cast::<[f32; 4]>();

        mapped.write([1.0, 2.0, 3.0, 4.0]);
        let features = Features::default();
        square(
            HostDevice::new(
                &entry, &instance, physical, &device, family, queue, features,
            )?,
            buffer,
        )?;
        println!("{:?}", mapped.add(1).read());

        device.destroy_buffer(buffer, None);
        device.free_memory(memory, None);
        device.destroy_device(None);
        instance.destroy_instance(None);
    }
    Ok(())
}
