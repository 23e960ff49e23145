//! Copies of any size between the host and a device, outside a run.

use std::ops::Range;
use std::sync::Arc;

use ash::vk;
use rayon::prelude::*;

use super::buffer::{Buffer, Spot};
use super::device::{Device, Owned, Queue, Timeline};
use crate::Error;

/// The most bytes that one copy moves through the host.
pub(super) const PIECE: usize = 16 << 20;

/// Moves data through a small staging buffer, and waits for it.
pub(super) struct Mover {
    /// Two pieces, so that the host fills one while the device reads the other.
    staging: Buffer,
    pool: Owned<vk::CommandPool>,
    timeline: Timeline,
    /// Whether kernels run on its queue.
    computes: bool,
}

/// Copies `from` to the start of `to`. One thread cannot fault in a file as fast as a bus takes it.
pub(super) fn fill(to: &mut [u8], from: &[u8]) {
    let parts = to[..from.len()].par_chunks_mut(PIECE / 16);
    parts
        .zip(from.par_chunks(PIECE / 16))
        .for_each(|(to, from)| to.copy_from_slice(from));
}

impl Mover {
    /// A mover for copies of up to `bytes`.
    pub(super) fn new(device: &Arc<Device>, bytes: usize) -> Result<Self, Error> {
        Mover::on(device, &device.queue, bytes)
    }

    /// The same for [`Buffer::for_weights`], on the copy engine if there is one.
    pub(super) fn for_weights(device: &Arc<Device>, bytes: usize) -> Result<Self, Error> {
        Mover::on(
            device,
            device.transfers.as_ref().unwrap_or(&device.queue),
            bytes,
        )
    }

    fn on(device: &Arc<Device>, queue: &Queue, bytes: usize) -> Result<Self, Error> {
        Ok(Mover {
            staging: Buffer::staging(device, bytes.min(2 * PIECE))?,
            pool: device.command_pool(queue)?,
            timeline: Timeline::new(device, queue)?,
            computes: queue.family == device.queue.family,
        })
    }

    /// `staged` hears of each part of `bytes` that is no longer needed.
    pub(super) fn write(
        &mut self,
        to: &Buffer,
        bytes: &[u8],
        staged: &dyn Fn(Range<usize>),
    ) -> Result<(), Error> {
        self.timeline.during(|timeline| {
            for (index, piece) in bytes.chunks(PIECE).enumerate() {
                let (start, side) = (index * PIECE, index % 2 * PIECE);
                timeline.wait(1)?;
                fill(&mut self.staging.mapped()[side..], piece);
                timeline.submit(record(&self.pool, self.computes, |commands| {
                    Spot(&self.staging, side).copy_to(Spot(to, start), piece.len(), commands);
                })?)?;
                staged(start..start + piece.len());
            }
            Ok(())
        })
    }

    pub(super) fn read(&mut self, from: &Buffer) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::with_capacity(from.bytes);
        for offset in (0..from.bytes).step_by(PIECE) {
            let length = PIECE.min(from.bytes - offset);
            self.timeline
                .run(record(&self.pool, self.computes, |commands| {
                    Spot(from, offset).copy_to(Spot(&self.staging, 0), length, commands);
                })?)?;
            bytes.extend_from_slice(&self.staging.mapped()[..length]);
        }
        Ok(bytes)
    }

    pub(super) fn zero<'b>(
        &mut self,
        buffers: impl Iterator<Item = &'b Buffer>,
    ) -> Result<(), Error> {
        let clear = |commands| buffers.for_each(|buffer| buffer.clear(commands));
        self.timeline.run(record(&self.pool, self.computes, clear)?)
    }
}

/// What a copy engine writes needs no barrier: the host waits for it before any kernel is submitted.
fn record(
    pool: &Owned<vk::CommandPool>,
    barrier: bool,
    work: impl FnOnce(vk::CommandBuffer),
) -> Result<vk::CommandBuffer, Error> {
    let commands = pool.begin()?;
    work(commands);
    if barrier {
        pool.device.barrier(commands, true);
    }
    // SAFETY: `commands` is being recorded.
    unsafe { pool.device.raw.end_command_buffer(commands) }?;
    Ok(commands)
}
