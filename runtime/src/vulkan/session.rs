//! One context's memory on one GPU.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use tensorkiln_ir::{self as ir, Home, Place, Plan, Schedule, Step};

use super::Resident;
use super::buffer::{Buffer, Spot};
use super::device::Timeline;
use super::mover::Mover;
use crate::Error;

pub(crate) struct Session {
    pub(super) resident: Arc<Resident>,
    /// The lengths, then the count of a chain's finished workgroups, which is 0 in `staging`.
    pub(super) lengths: Buffer,
    /// A word that a chain sets if it gives up waiting.
    pub(super) alarm: Buffer,
    /// Whether that has happened. What is recorded from then on has all its barriers.
    pub(super) stalled: bool,
    /// What a run first copies to `lengths`.
    pub(super) staging: Buffer,
    /// Buffers of `span` bytes, but for the last.
    scratch: Vec<Buffer>,
    span: usize,
    counters: Buffer,
    states: HashMap<usize, Buffer>,
    /// Memory that the host maps, for each of the host's buffers that this GPU uses.
    mapped: HashMap<Home, Buffer>,
    pub(super) timeline: Timeline,
    /// The inputs and outputs that are in the host's own buffers, at these offsets.
    pub(crate) bound: HashMap<Home, (ash::vk::Buffer, u64)>,
}

impl Session {
    pub(crate) fn new(resident: Arc<Resident>, plan: &Plan) -> Result<Self, Error> {
        let (device, name) = (&resident.device, resident.name);
        let (mut mapped, shared) = (HashMap::new(), plan.shared_bytes());
        for schedule in &plan.schedules {
            let own = |step: &&Step| plan.device(schedule, step) == Some(name);
            for place in schedule.steps.iter().filter(own).flat_map(Step::operands) {
                let home = schedule.buffers[place].home;
                let bytes = match home {
                    Home::Input(index) => plan.inputs[index].ty.bytes(),
                    Home::Output(index) => plan.outputs[index].ty.bytes(),
                    Home::Shared(index) => shared[index],
                    _ => continue,
                };
                if let Entry::Vacant(entry) = mapped.entry(home) {
                    // The CPU's vector loads may run past the end.
                    entry.insert(Buffer::staging(device, bytes + Plan::ALIGNMENT)?);
                }
            }
        }
        let lengths = (size_of::<u32>() * plan.symbols.len()).next_multiple_of(Plan::ALIGNMENT);
        let lengths = lengths + size_of::<u32>();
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
            staging: Buffer::staging(device, lengths)?,
            scratch: scratch.collect::<Result<_, _>>()?,
            span,
            counters: Buffer::local(device, plan.counter_bytes(name))?,
            states: states.collect::<Result<_, Error>>()?,
            mapped,
            timeline: Timeline::new(device, &device.queue)?,
            stalled: false,
            bound: HashMap::new(),
            resident: resident.clone(),
        };
        Mover::new(device, 0)?.zero(
            session
                .states
                .values()
                .chain(session.mapped.values())
                .chain(&session.scratch)
                .chain([&session.counters, &session.staging, &session.alarm]),
        )?;
        Ok(session)
    }

    /// Where the host sees this GPU's memory for one of the host's buffers.
    pub(crate) fn mapped(&self, home: Home) -> Option<*mut u8> {
        Some(Spot(self.mapped.get(&home)?, 0).mapped())
    }

    /// If its kernels use ports in place: the port that stands for each copy of one.
    pub(super) fn aliases(&self, schedule: &Schedule) -> HashMap<Place, Spot<'_>> {
        let transfers = schedule.steps.iter().filter_map(|step| match *step {
            Step::Transfer { from, to } if self.resident.holds_ports => {
                Some([(from, to), (to, from)])
            }
            _ => None,
        });
        let alias = |(own, host): (Place, Place)| {
            let host = &schedule.buffers[host];
            let aliased = schedule.buffers[own].device == self.resident.name
                && matches!(host.home, Home::Input(_) | Home::Output(_))
                && !self.bound.contains_key(&host.home);
            aliased.then(|| (own, self.spot(host)))
        };
        transfers.flatten().filter_map(alias).collect()
    }

    pub(super) fn spot(&self, buffer: &ir::Buffer) -> Spot<'_> {
        match buffer.home {
            Home::Constant(index) => self.resident.constant(index),
            Home::State(index) => Spot(&self.states[&index], 0),
            Home::Scratch(offset) => Spot(&self.scratch[offset / self.span], offset % self.span),
            Home::Counters(offset) => Spot(&self.counters, offset),
            Home::Input(_) | Home::Output(_) | Home::Shared(_) => {
                Spot(&self.mapped[&buffer.home], 0)
            }
        }
    }

    /// Takes a run's lengths, before its first submission.
    pub(super) fn start(&mut self, lengths: &[usize]) {
        let staged = self.staging.mapped().as_chunks_mut().0;
        for (word, &length) in staged.iter_mut().zip(lengths) {
            *word = (length as u32).to_ne_bytes();
        }
    }

    /// Waits for all of a run's submissions, and says whether they went well.
    pub(super) fn end(&mut self) -> Result<(), Error> {
        self.timeline.during(|_| Ok(()))?;
        if self.alarm.mapped()[..size_of::<u32>()] == [0; 4] {
            return Ok(());
        }
        self.stalled = true;
        Mover::new(&self.resident.device, 0)?.zero([&self.counters, &self.alarm].into_iter())?;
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
