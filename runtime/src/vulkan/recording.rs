//! A segment's command buffers, recorded once and submitted for each run.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use ash::vk;
use rayon::prelude::*;
use tensorkiln_ir::{Buffer, Device, Extent, Home, Place, Program, Schedule, Step};

use super::Session;
use super::buffer::Spot;
use super::chain::Chain;
use super::device::{Owned, Timeline};
use super::resident::{Constants, launches};
use super::session::aligned;
use crate::{Canceller, Error};

/// A submission ends after this much estimated work, far below a desktop watchdog's two seconds.
const SUBMISSION_NANOSECONDS: u64 = 200_000_000;
/// An output of more bytes has a submission of its own, which is skipped if nobody wants it.
const OPTIONAL_BYTES: usize = 16 << 10;

pub(crate) struct Recording {
    pool: Owned<vk::CommandPool>,
    /// Each with the output that is all it downloads, if that is so.
    submissions: Vec<(vk::CommandBuffer, Option<usize>)>,
    uploads: Vec<HostCopy>,
    downloads: Vec<HostCopy>,
    /// A timestamp before and after each of these kernels.
    timed: Option<(Owned<vk::QueryPool>, Vec<usize>)>,
}

/// The host's half of a transfer, to or from the staging buffer.
struct HostCopy {
    from: *const u8,
    to: *mut u8,
    bytes: Extent,
    output: Option<usize>,
}

impl Recording {
    pub(super) fn run(
        &self,
        timeline: &mut Timeline,
        lengths: &[usize],
        wanted: &dyn Fn(usize) -> bool,
        canceller: Option<&Canceller>,
    ) -> Result<(), Error> {
        let copy = |copies: &[HostCopy]| {
            for copy in copies.iter().filter(|copy| copy.output.is_none_or(wanted)) {
                // SAFETY: both ends have room for the bucket's bounds, and the device is idle.
                unsafe {
                    copy.to
                        .copy_from_nonoverlapping(copy.from, copy.bytes.length(lengths))
                };
            }
        };
        copy(&self.uploads);
        let needed = self
            .submissions
            .iter()
            .filter(|(_, output)| output.is_none_or(wanted));
        let mut needed = needed.map(|&(commands, _)| commands);
        match canceller {
            None => timeline.run(needed)?,
            // What has been submitted cannot be taken back.
            Some(canceller) => needed.try_for_each(|commands| {
                canceller.check().and_then(|()| timeline.run([commands]))
            })?,
        }
        copy(&self.downloads);
        Ok(())
    }

    /// The time of each kernel in the last run, if it was recorded with timestamps.
    pub(crate) fn times(&self) -> Result<Vec<(usize, Duration)>, Error> {
        let Some((queries, kernels)) = self
            .timed
            .as_ref()
            .filter(|(_, kernels)| !kernels.is_empty())
        else {
            return Ok(Vec::new());
        };
        let (device, mut ticks) = (&queries.device, vec![0u64; 2 * kernels.len()]);
        let flags = vk::QueryResultFlags::TYPE_64 | vk::QueryResultFlags::WAIT;
        // SAFETY: the run wrote this many queries.
        unsafe {
            device
                .raw
                .get_query_pool_results(queries.raw, 0, &mut ticks, flags)
        }?;
        let tick = f64::from(device.info.tick_nanoseconds) * 1e-9;
        let span =
            |pair: &[u64]| Duration::from_secs_f64(pair[1].saturating_sub(pair[0]) as f64 * tick);
        Ok(kernels
            .iter()
            .copied()
            .zip(ticks.chunks(2).map(span))
            .collect())
    }
}

impl Session {
    /// Records `steps`, which are all on this GPU. `host` gives the address of a host buffer.
    pub(crate) fn record(
        &self,
        program: &Program,
        schedule: &Schedule,
        steps: &[Step],
        host: &dyn Fn(&Buffer) -> *mut u8,
        timed: bool,
    ) -> Result<Recording, Error> {
        let (resident, device) = (&*self.resident, &self.resident.device);
        let kernels: BTreeSet<usize> = steps.iter().filter_map(kernel_of).collect();
        kernels
            .into_par_iter()
            .try_for_each(|kernel| resident.pipelines(program, kernel).map(drop))?;

        let pool = device.command_pool(&device.queue)?;
        let mut recorder = Recorder {
            commands: pool.begin()?,
            recording: Recording {
                pool,
                submissions: Vec::new(),
                uploads: Vec::new(),
                downloads: Vec::new(),
                timed: None,
            },
            session: self,
            program,
            schedule,
            aliases: self.aliases(schedule),
            staged: aligned(self.lengths.bytes),
            nanoseconds: 0,
            chain: Chain::default(),
        };
        if timed {
            recorder.start_timing(steps.len())?;
        }
        Spot(&self.staging, 0).copy_to(
            Spot(&self.lengths, 0),
            self.lengths.bytes,
            recorder.commands,
        );
        let mut copied = true;
        for (index, epoch) in steps.split(|step| *step == Step::Barrier).enumerate() {
            let copies = epoch.iter().any(|step| kernel_of(step).is_none());
            // The first uploads need not wait for the lengths.
            if index > 0 || epoch.iter().any(|step| kernel_of(step).is_some()) {
                recorder.order(copied || copies);
                copied = false;
            }
            copied |= copies;
            recorder.epoch(epoch, host)?;
        }
        recorder.submit(None)?;
        Ok(recorder.recording)
    }
}

fn kernel_of(step: &Step) -> Option<usize> {
    if let Step::Run { kernel, .. } = step {
        Some(*kernel)
    } else {
        None
    }
}

struct Recorder<'r> {
    recording: Recording,
    session: &'r Session,
    program: &'r Program,
    schedule: &'r Schedule,
    aliases: HashMap<Place, Spot<'r>>,
    commands: vk::CommandBuffer,
    /// The bytes of the staging buffer that are taken.
    staged: usize,
    /// The estimated work in `commands`.
    nanoseconds: u64,
    chain: Chain,
}

impl Recorder<'_> {
    fn device(&self) -> &super::device::Device {
        &self.recording.pool.device
    }

    /// Makes what follows wait for all before it.
    fn order(&mut self, copies: bool) {
        self.chain.order();
        if copies || self.recording.timed.is_some() || self.session.stalled {
            self.barrier(copies);
        }
    }

    fn barrier(&mut self, copies: bool) {
        self.device().barrier(self.commands, copies);
        self.chain.passed_barrier();
    }

    /// Records steps that do not depend on each other.
    fn epoch(&mut self, steps: &[Step], host: &dyn Fn(&Buffer) -> *mut u8) -> Result<(), Error> {
        if self.nanoseconds > SUBMISSION_NANOSECONDS {
            self.submit(None)?;
            self.commands = self.recording.pool.begin()?;
        }
        for step in steps {
            match *step {
                Step::Transfer { from, to }
                    if self.aliases.contains_key(&from) || self.aliases.contains_key(&to) => {}
                Step::Transfer { from, to } => {
                    self.transfer(
                        &self.schedule.buffers[from],
                        &self.schedule.buffers[to],
                        host,
                    )?;
                }
                _ => self.dispatch(step)?,
            }
        }
        Ok(())
    }

    fn dispatch(&mut self, step: &Step) -> Result<(), Error> {
        let Step::Run {
            kernel,
            ref arguments,
            workspace,
            counters,
        } = *step
        else {
            return Ok(());
        };
        let session = self.session;
        let mut constants = Constants {
            progress: Spot(&session.lengths, session.progress()).address(),
            alarm: Spot(&session.alarm, 0).address(),
            ..Constants::default()
        };
        let addresses = &mut constants.addresses;
        addresses[0] = Spot(&self.session.lengths, 0).address();
        let places = [workspace, counters]
            .into_iter()
            .chain(arguments.iter().copied().map(Some));
        for (address, place) in addresses[1..].iter_mut().zip(places) {
            *address = place.map_or(0, |place| {
                let own = || session.spot(&self.schedule.buffers[place]);
                self.aliases
                    .get(&place)
                    .copied()
                    .unwrap_or_else(own)
                    .address()
            });
        }
        let (resident, commands) = (&session.resident, self.commands);
        let (device, pipelines) = (&resident.device, resident.pipelines(self.program, kernel)?);
        self.timestamp(0);
        for (index, (launch, pipeline)) in launches(self.program, kernel)
            .iter()
            .zip(pipelines)
            .enumerate()
        {
            if index > 0 {
                self.order(false);
            }
            if self.chain.needs_barrier(launch.chained) {
                self.barrier(false);
            }
            let [x, y, z] = launch.groups;
            constants.turn = self.chain.dispatch(launch.chained, x * y * z);
            let bytes = &bytemuck::bytes_of(&constants)[..Constants::bytes(launch.chained)];
            // SAFETY: `commands` is being recorded, and the pipeline has this layout.
            unsafe {
                device.raw.cmd_bind_pipeline(
                    commands,
                    vk::PipelineBindPoint::COMPUTE,
                    pipeline.raw,
                );
                device.raw.cmd_push_constants(
                    commands,
                    resident.layout.raw,
                    vk::ShaderStageFlags::COMPUTE,
                    0,
                    bytes,
                );
                device.raw.cmd_dispatch(commands, x, y, z);
            }
        }
        self.timestamp(1);
        self.recording
            .timed
            .iter_mut()
            .for_each(|(_, kernels)| kernels.push(kernel));
        self.nanoseconds += self.program.plan.kernels[kernel].config.nanoseconds;
        Ok(())
    }

    fn transfer(
        &mut self,
        from: &Buffer,
        to: &Buffer,
        host: &dyn Fn(&Buffer) -> *mut u8,
    ) -> Result<(), Error> {
        let (bytes, size) = (from.bytes, from.bytes.bound(&self.schedule.bucket));
        let (session, commands) = (self.session, self.commands);
        if let Some(&buffer) = session.bound.get(&from.home) {
            super::buffer::copy(
                self.device(),
                [buffer, session.spot(to).raw()],
                size,
                commands,
            );
            return Ok(());
        } else if let Some(&buffer) = session.bound.get(&to.home) {
            super::buffer::copy(
                self.device(),
                [session.spot(from).raw(), buffer],
                size,
                commands,
            );
            return Ok(());
        }
        let staged = Spot(&self.session.staging, self.staged);
        self.staged += aligned(size);
        if from.device == Device::Cpu {
            self.recording.uploads.push(HostCopy {
                from: host(from),
                to: staged.mapped(),
                bytes,
                output: None,
            });
            staged.copy_to(self.session.spot(to), size, self.commands);
            return Ok(());
        }
        // An output that the CPU goes on to read is needed whether the caller wants it or not.
        let read = |step: &Step| match step {
            Step::Run { arguments, .. } => arguments
                .iter()
                .any(|&place| self.schedule.buffers[place] == *to),
            Step::Transfer { from, .. } => self.schedule.buffers[*from] == *to,
            Step::Barrier => false,
        };
        let output = match to.home {
            Home::Output(index)
                if size > OPTIONAL_BYTES && !self.schedule.steps.iter().any(read) =>
            {
                Some(index)
            }
            _ => None,
        };
        self.recording.downloads.push(HostCopy {
            from: staged.mapped(),
            to: host(to),
            bytes,
            output,
        });
        // Outputs stay where they are until the run ends, so their copies may come last.
        let commands = if output.is_some() {
            self.recording.pool.begin()?
        } else {
            self.commands
        };
        self.session.spot(from).copy_to(staged, size, commands);
        if output.is_some() {
            let main = std::mem::replace(&mut self.commands, commands);
            self.submit(output)?;
            self.commands = main;
        }
        Ok(())
    }

    /// Finishes the command buffer. Optional downloads go after all else.
    fn submit(&mut self, output: Option<usize>) -> Result<(), Error> {
        self.device().barrier(self.commands, true);
        // SAFETY: `commands` is being recorded.
        unsafe { self.device().raw.end_command_buffer(self.commands) }?;
        self.recording.submissions.push((self.commands, output));
        self.recording
            .submissions
            .sort_by_key(|(_, output)| output.is_some());
        self.nanoseconds = 0;
        Ok(())
    }

    fn start_timing(&mut self, steps: usize) -> Result<(), Error> {
        let (device, count) = (&self.session.resident.device, 2 * steps as u32);
        let info = vk::QueryPoolCreateInfo::default()
            .query_type(vk::QueryType::TIMESTAMP)
            .query_count(count);
        // SAFETY: a segment has a step, and `commands` is being recorded.
        let queries = unsafe {
            let queries = device.raw.create_query_pool(&info, None)?;
            device
                .raw
                .cmd_reset_query_pool(self.commands, queries, 0, count);
            queries
        };
        self.recording.timed = Some((
            device.own(queries, ash::Device::destroy_query_pool),
            Vec::new(),
        ));
        Ok(())
    }

    fn timestamp(&self, end: usize) {
        if let Some((queries, kernels)) = &self.recording.timed {
            let (stage, query) = (
                vk::PipelineStageFlags::BOTTOM_OF_PIPE,
                (2 * kernels.len() + end) as u32,
            );
            // SAFETY: the pool has two queries for each step, and `commands` is being recorded.
            unsafe {
                self.device()
                    .raw
                    .cmd_write_timestamp(self.commands, stage, queries.raw, query)
            }
        }
    }
}
