//! Checks a plan by walking its steps. It shares no code with the passes that made the plan.

use std::collections::{HashMap, HashSet};
use std::mem::discriminant;
use std::ops::Range;

use tensorkiln_ir::{
    Body, Buffer, Device, Expr, ExprId, Home, Kernel, Place, Plan, Reduction, Schedule, Slot, Step,
    Store,
};

/// Everything that is wrong with `plan`.
pub fn faults(plan: &Plan) -> Vec<String> {
    let mut faults = limits(plan);
    for schedule in &plan.schedules {
        let mut walk = Walk {
            plan,
            schedule,
            device: None,
            since_barrier: Vec::new(),
            in_flight: Vec::new(),
            written: HashSet::new(),
            overwritten: HashMap::new(),
        };
        for (index, step) in schedule.steps.iter().enumerate() {
            if let Err(fault) = walk.step(index, step) {
                faults.push(format!(
                    "plan {:?}, step {index}: {fault}",
                    schedule.bucket.0
                ));
            }
        }
    }
    faults
}

fn limits(plan: &Plan) -> Vec<String> {
    let mut faults = Vec::new();
    let mut constants = plan.constants.windows(2);
    if constants.any(|pair| pair[0].offset + pair[0].bytes > pair[1].offset) {
        faults.push("two constants overlap".into());
    }
    for (index, gpu) in plan.target.gpus.iter().enumerate() {
        let device = Device::Vulkan(index);
        let constants = plan.constants.iter().map(|c| (c.device, c.bytes));
        let states = plan.states.iter().map(|s| (s.device, s.ty.bytes()));
        let here = constants.chain(states).filter(|buffer| buffer.0 == device);
        let sizes: Vec<usize> = here.map(|b| b.1).collect();
        let total = sizes.iter().sum::<usize>() + plan.scratch_bytes(device);
        if total > gpu.memory || sizes.iter().any(|&s| s > gpu.max_buffer) {
            faults.push(format!("{device} cannot hold buffers of {sizes:?} bytes"));
        }
        for Schedule {
            buffers, bucket, ..
        } in &plan.schedules
        {
            for buffer in buffers.iter().filter(|buffer| buffer.device == device) {
                if let Home::Scratch(offset) = buffer.home
                    && offset % gpu.span() + buffer.bytes.bound(bucket) > gpu.max_buffer
                {
                    faults.push(format!("{buffer:?} lies across two buffers"));
                }
            }
        }
        for config in (plan.kernels.iter())
            .filter(|k| k.device == device)
            .map(|k| &k.config)
        {
            if config.shared_bytes > gpu.shared_memory || config.tile.threads > gpu.max_threads {
                faults.push(format!("{device} cannot run {config:?}"));
            }
        }
    }
    faults
}

#[derive(Clone, Copy)]
struct Access {
    place: Place,
    written: bool,
    /// The kernel's argument, unless this is its workspace, its counters or part of a transfer.
    slot: Option<Slot>,
}

struct Walk<'p> {
    plan: &'p Plan,
    schedule: &'p Schedule,
    /// The device of the current segment.
    device: Option<Device>,
    /// The accesses of its steps that may still be running.
    since_barrier: Vec<Access>,
    /// Those of GPUs to the host's memory that the host has not waited for, with their steps.
    in_flight: Vec<(Device, usize, Access)>,
    written: HashSet<Place>,
    /// Buffers whose memory another buffer has taken.
    overwritten: HashMap<Place, Place>,
}

impl Walk<'_> {
    fn range(&self, place: Place) -> Range<usize> {
        let buffer = self.schedule.buffers[place];
        let start = match buffer.home {
            Home::Scratch(offset) | Home::Counters(offset) => offset,
            _ => 0,
        };
        start..start + buffer.bytes.bound(&self.schedule.bucket)
    }

    fn overlap(&self, a: Place, b: Place) -> bool {
        let [first, second] = [a, b].map(|place| self.schedule.buffers[place]);
        let memory = match first.home {
            Home::Scratch(_) | Home::Counters(_) => {
                discriminant(&first.home) == discriminant(&second.home)
            }
            home => home == second.home,
        };
        let (a, b) = (self.range(a), self.range(b));
        memory && first.device == second.device && a.start < b.end && b.start < a.end
    }

    fn conflict(&self, a: Access, b: Access) -> bool {
        (a.written || b.written) && self.overlap(a.place, b.place)
    }

    fn accesses(&self, step: &Step) -> Result<Vec<Access>, String> {
        let access = |place, written, slot| Access {
            place,
            written,
            slot,
        };
        let buffers = &self.schedule.buffers;
        let mut accesses = Vec::new();
        match step {
            Step::Barrier | Step::Wait { .. } => {}
            &Step::Transfer { from, to } => {
                if self.range(from).len() > self.range(to).len() {
                    return Err(format!("buffer {from} does not fit in {to}"));
                }
                let mapped = |place: &&Place| {
                    use Home::{Input, Output, Shared};
                    matches!(buffers[**place].home, Input(_) | Output(_) | Shared(_))
                };
                if [from, to].iter().filter(mapped).count() != 1 {
                    return Err("is not between a GPU and host memory that it reaches".into());
                }
                accesses = vec![access(from, false, None), access(to, true, None)];
            }
            Step::Run {
                kernel,
                arguments,
                workspace,
                counters,
            } => {
                let selected = &self.plan.kernels[*kernel];
                let declared = &selected.kernel.arguments;
                if arguments.len() != declared.len() || declared.len() > Kernel::MAX_ARGUMENTS {
                    return Err("has the wrong number of arguments".into());
                }
                for (slot, (&place, argument)) in arguments.iter().zip(declared).enumerate() {
                    accesses.push(access(place, argument.written, Some(slot)));
                }
                let config = &selected.config;
                for (place, bytes) in [
                    (workspace, config.workspace_bytes),
                    (counters, 4 * config.counters),
                ] {
                    if place.map_or(0, |place| self.range(place).len()) < bytes {
                        return Err("lacks its workspace or its counters".into());
                    }
                    accesses.extend(place.map(|place| access(place, true, None)));
                }
                let in_place =
                    selected.device == Device::Vulkan(0) && self.plan.target.gpus[0].unified;
                let reaches = |buffer: Buffer| {
                    buffer.device == selected.device
                        || (in_place && matches!(buffer.home, Home::Shared(_)))
                };
                if !accesses.iter().all(|a| reaches(buffers[a.place])) {
                    return Err("names a buffer of another device".into());
                }
            }
        }
        Ok(accesses)
    }

    fn device(&self, step: &Step) -> Option<Device> {
        match step {
            Step::Run { kernel, .. } => Some(self.plan.kernels[*kernel].device),
            Step::Transfer { from, to } => [from, to]
                .map(|&place| self.schedule.buffers[place].device)
                .into_iter()
                .find(|&device| device != Device::Cpu),
            Step::Barrier | Step::Wait { .. } => None,
        }
    }

    fn step(&mut self, position: usize, step: &Step) -> Result<(), String> {
        let device = self.device(step);
        if std::mem::replace(&mut self.device, device) != device {
            self.since_barrier.clear();
        }
        if let Step::Wait { step } = *step {
            let awaited = self.schedule.steps[..position].get(step);
            let Some(gpu @ Device::Vulkan(_)) = awaited.and_then(|step| self.device(step)) else {
                return Err("waits for no earlier step of a GPU".into());
            };
            self.in_flight
                .retain(|&(device, at, _)| device != gpu || at > step);
        }
        let accesses = self.accesses(step)?;
        let verdict = (0..accesses.len()).try_for_each(|index| self.access(step, &accesses, index));
        for &Access { place, .. } in accesses.iter().filter(|access| access.written) {
            let others = self.written.iter().copied();
            let lost: Vec<Place> = others
                .filter(|&o| o != place && self.overlap(o, place))
                .collect();
            self.overwritten
                .extend(lost.into_iter().map(|other| (other, place)));
            self.written.insert(place);
        }
        if let Some(gpu @ Device::Vulkan(_)) = device {
            let on_host = |a: &&Access| self.schedule.buffers[a.place].device == Device::Cpu;
            let flying = accesses.iter().filter(on_host).map(|&a| (gpu, position, a));
            self.in_flight.extend(flying);
        }
        self.since_barrier.extend(accesses);
        verdict
    }

    fn access(&self, step: &Step, accesses: &[Access], index: usize) -> Result<(), String> {
        let access @ Access { place, written, .. } = accesses[index];
        let home = self.schedule.buffers[place].home;
        if matches!(home, Home::Scratch(offset) if offset % Plan::ALIGNMENT != 0) {
            return Err(format!("buffer {place} is not aligned"));
        }
        if written && matches!(home, Home::Input(_) | Home::Constant(_)) {
            return Err(format!("writes to {home:?}"));
        }
        if !written && matches!(home, Home::Scratch(_) | Home::Output(_) | Home::Shared(_)) {
            if !self.written.contains(&place) {
                return Err(format!("buffer {place} is read before it is written"));
            }
            if let Some(other) = self.overwritten.get(&place) {
                return Err(format!("buffer {place} is live, but {other} overlaps it"));
            }
        }
        if let Some(other) = (self.since_barrier.iter()).find(|&&o| self.conflict(o, access)) {
            return Err(format!(
                "no barrier between buffers {} and {place}",
                other.place
            ));
        }
        let mut others = self.in_flight.iter().filter(|o| Some(o.0) != self.device);
        if let Some((gpu, ..)) = others.find(|other| self.conflict(other.2, access)) {
            return Err(format!(
                "no wait for {gpu}, which may be using buffer {place}"
            ));
        }
        for &other in accesses[..index]
            .iter()
            .filter(|&&o| self.conflict(o, access))
        {
            let (read, write) = if written {
                (other, access)
            } else {
                (access, other)
            };
            let aligned = self.range(place).start == self.range(other.place).start;
            let safe = match (step, read.slot, write.slot) {
                (&Step::Run { kernel, .. }, Some(from), Some(to)) if !read.written => {
                    in_place(&self.plan.kernels[kernel].kernel, from, to)
                }
                _ => false,
            };
            if !(aligned && safe) {
                return Err(format!(
                    "buffers {} and {place} overlap in one step",
                    other.place
                ));
            }
        }
        Ok(())
    }
}

/// Whether every element of `from` is read only by the point that writes that element of `to`.
fn in_place(kernel: &Kernel, from: Slot, to: Slot) -> bool {
    let reads_only = |reductions: &[Reduction], others: &[ExprId], stores: &[Store]| {
        let roots = reductions
            .iter()
            .map(|r| r.value)
            .chain(others.iter().copied());
        let roots = roots.chain(stores.iter().flat_map(|s| [s.index, s.value]));
        let mut exprs = kernel.exprs.reachable(roots).into_iter();
        exprs.all(|id| match kernel.exprs[id] {
            Expr::Load { slot, index, .. } if slot == from => {
                stores.iter().any(|s| s.slot == to && s.index == index)
            }
            _ => true,
        })
    };
    let [read, written] = [from, to].map(|slot| kernel.arguments[slot].dtype.bytes(256));
    read == written
        && match &kernel.body {
            Body::Loops(nests) => (nests.iter()).all(|n| reads_only(&n.reductions, &[], &n.stores)),
            Body::MatMul(matmul) => {
                let prologue = &matmul.prologue;
                reads_only(&prologue.reductions, &[prologue.value, prologue.scale], &[])
                    && matmul.parts.iter().all(|p| reads_only(&[], &[], &p.stores))
            }
            _ => false,
        }
}
