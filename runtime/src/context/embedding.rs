//! What a host application needs beyond a plain run: its own buffers, and a way to stop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ash::vk;
use tensorkiln_ir::{Body, Device, Home, Port, Step};

use super::Context;
use super::scheduler::{Prepared, run_calls};
use crate::Error;

/// Copying fewer bytes than this is quicker than finding out whether they need to be copied.
const WORTH_BORROWING: usize = 4096;

/// Stops the runs of one [`Context`], from any thread.
#[derive(Clone, Debug, Default)]
pub struct Canceller(Arc<AtomicBool>);

impl Canceller {
    /// Ends the run in progress, or else the next one, with [`Error::Cancelled`]. It ends after the
    /// current CPU kernel or GPU submission, so its outputs and states are partly written.
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        match self.0.swap(false, Ordering::Relaxed) {
            true => Err(Error::Cancelled),
            false => Ok(()),
        }
    }
}

impl Context {
    /// A handle that stops this context's runs.
    pub fn canceller(&mut self) -> Canceller {
        self.canceller.get_or_insert_default().clone()
    }

    /// Runs on the caller's memory: a slice for each input and each output, of its size at
    /// `lengths`. On the CPU, kernels use large slices in place if they are of their port's full
    /// size. Others are copied through the context's own buffers.
    pub fn run_with(
        &mut self,
        lengths: &[usize],
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
    ) -> Result<(), Error> {
        let index = self.prepared_schedule(lengths)?;
        let plan = self.executable.plan();
        check_sizes(
            &plan.inputs,
            lengths,
            inputs.iter().map(|slice| slice.len()),
        )?;
        check_sizes(
            &plan.outputs,
            lengths,
            outputs.iter().map(|slice| slice.len()),
        )?;
        let prepared = self.prepared[index].as_ref();
        let calls = prepared.map_or(&[][..], Prepared::only_calls);
        // Only generated code is known to need no alignment, and to stay inside its buffers.
        let borrows = |own: *mut u8, room: usize, slice: &[u8]| {
            let mut users = calls.iter().filter(|call| call.arguments.contains(&own));
            let generated = |call: &crate::cpu::Call| {
                matches!(
                    plan.kernels[call.kernel].kernel.body,
                    Body::Loops(_) | Body::MatMul(_)
                )
            };
            let fits = slice.len() == room && room >= WORTH_BORROWING;
            fits && users.clone().next().is_some() && users.all(generated)
        };
        let patched = &mut self.patched;
        patched.clear();
        patched.extend_from_slice(calls);
        let mut lend = |own: *mut u8, slice: *mut u8| {
            let arguments = patched.iter_mut().flat_map(|call| &mut call.arguments);
            arguments
                .filter(|address| **address == own)
                .for_each(|address| *address = slice);
        };
        for (memory, slice) in self.host.inputs.iter_mut().zip(inputs) {
            match borrows(memory.address(), memory.bytes().len(), slice) {
                // Runs never write their inputs.
                true => lend(memory.address(), slice.as_ptr().cast_mut()),
                false => memory.bytes_mut()[..slice.len()].copy_from_slice(slice),
            }
        }
        for (memory, slice) in self.host.outputs.iter().zip(&mut *outputs) {
            if borrows(memory.address(), memory.bytes().len(), slice) {
                lend(memory.address(), slice.as_mut_ptr());
            }
        }
        if calls.is_empty() {
            self.run(lengths)?;
        } else {
            self.lengths.copy_from_slice(lengths);
            let canceller = self.canceller.as_ref();
            run_calls(&self.executable.0, &self.patched, lengths, canceller, None)?;
        }
        for (memory, slice) in self.host.outputs.iter().zip(outputs) {
            let mut arguments = self.patched.iter().flat_map(|call| call.arguments);
            if slice.len() < WORTH_BORROWING || !arguments.any(|a| a == slice.as_mut_ptr()) {
                slice.copy_from_slice(&memory.bytes()[..slice.len()]);
            }
        }
        Ok(())
    }

    /// Makes runs read an input, or write an output, in a buffer of the
    /// [`HostDevice`](crate::vulkan::HostDevice), so that its data never leaves the GPU.
    ///
    /// # Safety
    /// `buffer` is of that device, outlives the context, has the port's largest size after `offset`,
    /// and has `TRANSFER_SRC` usage for an input and `TRANSFER_DST` for an output. When a run starts,
    /// other work on the buffer has finished and is visible to transfers.
    pub unsafe fn bind(
        &mut self,
        port: Home,
        buffer: vk::Buffer,
        offset: u64,
    ) -> Result<(), Error> {
        let plan = self.executable.plan();
        let name = match port {
            Home::Input(index) => plan.inputs.get(index),
            Home::Output(index) => plan.outputs.get(index),
            _ => None,
        };
        let name = &name
            .ok_or(Error::Argument(format!("{port:?} is no input or output")))?
            .name;
        let only_transferred = plan.schedules.iter().all(|schedule| {
            let is_port = |place: &usize| schedule.buffers[*place].home == port;
            schedule.steps.iter().all(|step| match step {
                Step::Run { arguments, .. } => !arguments.iter().any(is_port),
                Step::Transfer { from, to } => [from, to].into_iter().all(|end| {
                    let device = schedule.buffers[*end].device;
                    device <= Device::Vulkan(0) || !(is_port(from) || is_port(to))
                }),
                Step::Barrier | Step::Wait { .. } => true,
            })
        });
        let session = self.gpus.first_mut().filter(|_| only_transferred);
        let refusal = || Error::Unsupported(format!("`{name}` is not used on the first GPU alone"));
        session
            .ok_or_else(refusal)?
            .bound
            .insert(port, (buffer, offset));
        self.prepared.fill_with(|| None);
        Ok(())
    }
}

fn check_sizes(
    ports: &[Port],
    lengths: &[usize],
    sizes: impl ExactSizeIterator<Item = usize>,
) -> Result<(), Error> {
    if sizes.len() != ports.len() {
        let names = Vec::from_iter(ports.iter().map(|port| &port.name));
        return Err(Error::Argument(format!(
            "got {} slices for {names:?}",
            sizes.len()
        )));
    }
    for (Port { name, ty, .. }, found) in ports.iter().zip(sizes) {
        let needed = ty
            .dtype
            .bytes(ty.shape.iter().map(|dim| dim.length(lengths)).product());
        if found != needed {
            return Err(Error::Argument(format!(
                "`{name}` has {needed} bytes, not {found}"
            )));
        }
    }
    Ok(())
}
