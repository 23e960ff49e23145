//! Writes the command buffers of a schedule's segments on one GPU.

use std::collections::{BTreeSet, HashMap};
use std::mem::take;

use ash::vk;
use rayon::prelude::*;
use tensorkiln_ir::{Buffer, Device, Home, Place, Program, Schedule, Step};

use super::Session;
use super::buffer::{Spot, copy};
use super::chain::Chain;
use super::recording::{HostCopy, Recording, Segment};
use super::resident::{Constants, launches};
use crate::Error;

/// A submission ends after this much estimated work, far below a desktop watchdog's two seconds.
const SUBMISSION_NANOSECONDS: u64 = 200_000_000;
/// An output of more bytes has a submission of its own, which is skipped if nobody wants it.
const OPTIONAL_BYTES: usize = 16 << 10;

impl Session {
    /// Records this GPU's `segments` of a schedule. `host` gives the address of a host buffer.
    pub(crate) fn record(
        &self,
        program: &Program,
        schedule: &Schedule,
        segments: &[&[Step]],
        host: &dyn Fn(&Buffer) -> *mut u8,
        timed: bool,
    ) -> Result<Recording, Error> {
        let (resident, device) = (&*self.resident, &self.resident.device);
        let kernels = segments.iter().copied().flatten().filter_map(kernel_of);
        BTreeSet::from_iter(kernels)
            .into_par_iter()
            .try_for_each(|kernel| resident.pipelines(program, kernel).map(drop))?;

        let mut recorder = Recorder {
            recording: Recording {
                pool: device.command_pool(&device.queue)?,
                segments: Vec::new(),
                timed: None,
                submitted: Vec::with_capacity(segments.len()),
                finished: 0,
            },
            segment: Segment::default(),
            session: self,
            program,
            schedule,
            host,
            aliases: self.aliases(schedule),
            commands: vk::CommandBuffer::null(),
            copied: false,
            nanoseconds: 0,
            chain: Chain::default(),
        };
        for (index, steps) in segments.iter().enumerate() {
            recorder.commands = recorder.recording.pool.begin()?;
            if index == 0 {
                recorder.start(timed)?;
            }
            recorder.segment(steps)?;
        }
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
    /// The one that is being recorded.
    segment: Segment,
    session: &'r Session,
    program: &'r Program,
    schedule: &'r Schedule,
    host: &'r dyn Fn(&Buffer) -> *mut u8,
    aliases: HashMap<Place, Spot<'r>>,
    commands: vk::CommandBuffer,
    /// Whether `commands` has a copy since its last barrier for copies.
    copied: bool,
    /// The estimated work in `commands`.
    nanoseconds: u64,
    chain: Chain,
}

impl Recorder<'_> {
    fn device(&self) -> &super::device::Device {
        &self.recording.pool.device
    }

    /// Records what comes before a run's first step.
    fn start(&mut self, timed: bool) -> Result<(), Error> {
        let Session {
            staging, lengths, ..
        } = self.session;
        Spot(staging, 0).copy_to(Spot(lengths, 0), lengths.bytes, self.commands);
        self.copied = true;
        if timed {
            self.start_timing(self.schedule.steps.len())?;
        }
        Ok(())
    }

    fn segment(&mut self, steps: &[Step]) -> Result<(), Error> {
        for (index, level) in steps.split(|step| *step == Step::Barrier).enumerate() {
            let copies = level.iter().any(|step| self.ends(step).is_some());
            if self.nanoseconds > SUBMISSION_NANOSECONDS {
                self.submit()?;
                self.commands = self.recording.pool.begin()?;
            } else if index > 0 {
                self.order(self.copied || copies);
            } else if self.copied && level.iter().any(|step| kernel_of(step).is_some()) {
                // Kernels need the lengths. Uploads do not.
                self.order(true);
            }
            self.copied |= copies;
            for step in level {
                match self.ends(step) {
                    Some([from, to]) => self.transfer(from, to)?,
                    None => self.dispatch(step)?,
                }
            }
        }
        self.submit()?;
        let mut segment = take(&mut self.segment);
        // Optional downloads go after all else.
        segment.submissions.sort_by_key(|(_, only)| only.is_some());
        self.recording.segments.push(segment);
        Ok(())
    }

    /// What a step copies from and to, if it is a transfer between different memory.
    fn ends(&self, step: &Step) -> Option<[Buffer; 2]> {
        let Step::Transfer { from, to } = *step else {
            return None;
        };
        let aliased = self.aliases.contains_key(&from) || self.aliases.contains_key(&to);
        (!aliased).then(|| [from, to].map(|place| self.schedule.buffers[place]))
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
        self.copied &= !copies;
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
        if let Some((_, kernels)) = &mut self.recording.timed {
            *kernels += 1;
        }
        self.nanoseconds += self.program.plan.kernels[kernel].config.nanoseconds;
        Ok(())
    }

    fn transfer(&mut self, from: Buffer, to: Buffer) -> Result<(), Error> {
        let (session, size) = (self.session, from.bytes.bound(&self.schedule.bucket));
        let bound = |buffer: Buffer| session.bound.get(&buffer.home).copied();
        let ends = [from, to].map(|end| bound(end).unwrap_or_else(|| session.spot(&end).raw()));
        if bound(from).or(bound(to)).is_some() {
            copy(self.device(), ends, size, self.commands);
            return Ok(());
        }
        // An output that others go on to read is needed whether the caller wants it or not.
        let users = self.schedule.steps.iter().flat_map(Step::operands);
        let users = users.filter(|&place| self.schedule.buffers[place] == to);
        let output = match to.home {
            Home::Output(index) if size > OPTIONAL_BYTES && users.count() == 1 => Some(index),
            _ => None,
        };
        let upload = from.device == Device::Cpu;
        let on_host = if upload { &from } else { &to };
        let (host, own) = ((self.host)(on_host), session.spot(on_host).mapped());
        if host != own {
            let (copies, source, target) = match upload {
                true => (&mut self.segment.uploads, host, own),
                false => (&mut self.segment.downloads, own, host),
            };
            copies.push(HostCopy {
                from: source,
                to: target,
                bytes: from.bytes,
                output,
            });
        }
        if output.is_none() {
            copy(self.device(), ends, size, self.commands);
            return Ok(());
        }
        // Outputs stay where they are until the run ends, so their copies may come last.
        let commands = self.recording.pool.begin()?;
        copy(self.device(), ends, size, commands);
        self.device().barrier(commands, true);
        self.end(commands, output)
    }

    /// Ends a submission with a barrier, which orders it before the host and the next.
    fn submit(&mut self) -> Result<(), Error> {
        self.barrier(true);
        self.nanoseconds = 0;
        self.end(self.commands, None)
    }

    fn end(&mut self, commands: vk::CommandBuffer, output: Option<usize>) -> Result<(), Error> {
        // SAFETY: `commands` is being recorded.
        unsafe { self.device().raw.end_command_buffer(commands) }?;
        self.segment.submissions.push((commands, output));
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
        self.recording.timed = Some((device.own(queries, ash::Device::destroy_query_pool), 0));
        Ok(())
    }

    fn timestamp(&self, end: usize) {
        if let Some((queries, kernels)) = &self.recording.timed {
            let (stage, query) = (
                vk::PipelineStageFlags::BOTTOM_OF_PIPE,
                (2 * kernels + end) as u32,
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
