//! One context's memory on one GPU.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use tensorkiln_ir::{self as ir, Home, Place, Plan, Schedule, Step};

use super::buffer::{Buffer, Spot};
use super::device::Timeline;
use super::mover::Mover;
use super::{Recording, Resident};
use crate::{Canceller, Error};

pub(crate) struct Session {
    pub(super) resident: Arc<Resident>,
    /// The lengths, then the count of a chain's finished workgroups, which is 0 in `staging`.
    pub(super) lengths: Buffer,
    /// A word that a chain sets if it gives up waiting.
    pub(super) alarm: Buffer,
    /// Whether that has happened. What is recorded from then on has all its barriers.
    pub(super) stalled: bool,
    /// The lengths, then the data of each transfer of the segment that is running.
    pub(super) staging: Buffer,
    /// Buffers of `span` bytes, but for the last.
    scratch: Vec<Buffer>,
    span: usize,
    counters: Buffer,
    states: HashMap<usize, Buffer>,
    /// The inputs and outputs that its kernels and the host both use in place.
    ports: HashMap<Home, Buffer>,
    timeline: Timeline,
    /// The inputs and outputs that are in the host's own buffers, at these offsets.
    pub(crate) bound: HashMap<Home, (ash::vk::Buffer, u64)>,
}

impl Session {
    pub(crate) fn new(resident: Arc<Resident>, plan: &Plan) -> Result<Self, Error> {
        let (device, name) = (&resident.device, resident.name);
        let elsewhere = |step: &Step| matches!(*step, Step::Run { kernel, .. } if plan.kernels[kernel].device != name);
        let segments = (plan.schedules.iter()).flat_map(|schedule| {
            schedule
                .steps
                .split(elsewhere)
                .map(move |steps| (schedule, steps))
        });
        let mut ports = HashMap::new();
        let mut staged = 0;
        for (schedule, steps) in segments {
            let mut bytes = 0;
            for (host, _) in transfers(schedule, steps, name) {
                let port = match host.home {
                    Home::Input(index) if resident.holds_ports => &plan.inputs[index],
                    Home::Output(index) if resident.holds_ports => &plan.outputs[index],
                    _ => {
                        bytes += aligned(host.bytes.bound(&schedule.bucket));
                        continue;
                    }
                };
                if let Entry::Vacant(entry) = ports.entry(host.home) {
                    // The CPU's vector loads may run past the end.
                    entry.insert(Buffer::staging(device, port.ty.bytes() + Plan::ALIGNMENT)?);
                }
            }
            staged = bytes.max(staged);
        }
        let lengths = aligned(size_of::<u32>() * plan.symbols.len()) + size_of::<u32>();
        let states = plan
            .states
            .iter()
            .enumerate()
            .filter(|(_, state)| state.device == name);
        let states =
            states.map(|(index, state)| Ok((index, Buffer::local(device, state.ty.bytes())?)));
        let (bytes, span) = (plan.scratch_bytes(name), resident.span);
        let scratch = (0..bytes.max(1))
            .step_by(span)
            .map(|start| Buffer::local(device, span.min(bytes - start)));
        let session = Session {
            lengths: Buffer::local(device, lengths)?,
            alarm: Buffer::staging(device, size_of::<u32>())?,
            staging: Buffer::staging(device, aligned(lengths) + staged)?,
            scratch: scratch.collect::<Result<_, _>>()?,
            span,
            counters: Buffer::local(device, plan.counter_bytes(name))?,
            states: states.collect::<Result<_, Error>>()?,
            ports,
            timeline: Timeline::new(device, &device.queue)?,
            stalled: false,
            bound: HashMap::new(),
            resident: resident.clone(),
        };
        Mover::new(device, 0)?.zero(
            session
                .states
                .values()
                .chain(session.ports.values())
                .chain(&session.scratch)
                .chain([&session.counters]),
        )?;
        Ok(session)
    }

    /// Where the host sees an input or an output that this session holds.
    pub(crate) fn port(&self, home: Home) -> Option<*mut u8> {
        Some(Spot(self.ports.get(&home)?, 0).mapped())
    }

    /// Its copies of the ports that it holds, by their places: each is the port itself.
    pub(super) fn aliases(&self, schedule: &Schedule) -> HashMap<Place, Spot<'_>> {
        let copies = transfers(schedule, &schedule.steps, self.resident.name);
        let alias = |(host, own): (&ir::Buffer, Place)| {
            let port = self.ports.get(&host.home)?;
            (!self.bound.contains_key(&host.home)).then_some((own, Spot(port, 0)))
        };
        copies.filter_map(alias).collect()
    }

    pub(super) fn spot(&self, buffer: &ir::Buffer) -> Spot<'_> {
        match buffer.home {
            Home::Constant(index) => self.resident.constant(index),
            Home::State(index) => Spot(&self.states[&index], 0),
            Home::Scratch(offset) => Spot(&self.scratch[offset / self.span], offset % self.span),
            Home::Counters(offset) => Spot(&self.counters, offset),
            Home::Input(_) | Home::Output(_) => unreachable!("ports are in host memory"),
        }
    }

    /// Runs a segment that this session recorded, and waits for it.
    pub(crate) fn run(
        &mut self,
        recording: &Recording,
        lengths: &[usize],
        wanted: &dyn Fn(usize) -> bool,
        canceller: Option<&Canceller>,
    ) -> Result<(), Error> {
        let staged = Spot(&self.staging, 0).mapped().cast::<u32>();
        for (symbol, &length) in lengths.iter().enumerate() {
            // SAFETY: the staging buffer starts with a word per symbol, and the device is idle.
            unsafe { staged.add(symbol).write(length as u32) };
        }
        let alarm = Spot(&self.alarm, 0).mapped().cast::<u32>();
        // SAFETY: both words are inside their buffers, and the device is idle.
        unsafe {
            Spot(&self.staging, self.progress())
                .mapped()
                .cast::<u32>()
                .write(0);
            alarm.write(0);
        }
        recording.run(&mut self.timeline, lengths, wanted, canceller)?;
        // SAFETY: as above.
        if unsafe { alarm.read() } == 0 {
            return Ok(());
        }
        self.stalled = true;
        Mover::new(&self.resident.device, 0)?.zero([&self.counters].into_iter())?;
        Err(Error::Vulkan(
            "a dispatch gave up waiting for an earlier one; later runs use barriers".into(),
        ))
    }

    /// Where in `lengths` a chain counts.
    pub(super) fn progress(&self) -> usize {
        self.lengths.bytes - size_of::<u32>()
    }

    pub(crate) fn read_state(&self, index: usize) -> Result<Vec<u8>, Error> {
        let state = &self.states[&index];
        Mover::new(&self.resident.device, state.bytes)?.read(state)
    }

    pub(crate) fn write_state(&self, index: usize, bytes: &[u8]) -> Result<(), Error> {
        Mover::new(&self.resident.device, bytes.len())?.write(&self.states[&index], bytes, &|_| {})
    }
}

/// Each transfer among `steps` to or from `gpu`: the host's end, and the place of the GPU's.
fn transfers<'s>(
    schedule: &'s Schedule,
    steps: &'s [Step],
    gpu: ir::Device,
) -> impl Iterator<Item = (&'s ir::Buffer, Place)> {
    let buffers = &schedule.buffers;
    steps.iter().filter_map(move |step| match *step {
        Step::Transfer { from, to } if buffers[to].device == gpu => Some((&buffers[from], to)),
        Step::Transfer { from, to } if buffers[from].device == gpu => Some((&buffers[to], from)),
        _ => None,
    })
}

pub(super) fn aligned(bytes: usize) -> usize {
    bytes.next_multiple_of(Plan::ALIGNMENT)
}
