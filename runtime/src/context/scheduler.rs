//! Runs a schedule's segments on their devices.
//!
//! A GPU is given a segment only when all that it needs is there. So no queue ever waits for the
//! host: a failure here cannot hang one, and slow CPU kernels keep no other user from it.

use std::collections::HashSet;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::null_mut;
use std::time::Duration;

use tensorkiln_ir::{Buffer, Device, Plan, Schedule, Step};

use super::{Canceller, Context};
use crate::executable::Loaded;
use crate::vulkan::{Recording, Session};
use crate::{Error, cpu};

/// What the caller asks of one run.
pub(crate) struct Request<'r> {
    pub(crate) lengths: &'r [usize],
    /// Whether an output has to reach the host.
    pub(crate) wanted: &'r dyn Fn(usize) -> bool,
    pub(crate) canceller: Option<&'r Canceller>,
}

/// A schedule with the addresses of one context.
pub(super) struct Prepared {
    orders: Vec<Order>,
    /// For each GPU.
    recordings: Vec<Recording>,
}

/// One thing that the host does.
enum Order {
    /// Runs a segment, and notes each call's time if there is room for it.
    Run(Vec<cpu::Call>, Option<Vec<Duration>>),
    /// Submits a GPU's next segment.
    Submit(usize),
    /// Waits for so many of a GPU's segments.
    Wait(usize, usize),
}

impl Prepared {
    pub(super) fn new(context: &Context, schedule: usize, timed: bool) -> Result<Self, Error> {
        let program = &context.executable.0.program;
        let (plan, schedule) = (&program.plan, &program.plan.schedules[schedule]);
        let host = |buffer: &Buffer| context.address(buffer);
        // Each GPU's segments.
        let mut segments = vec![Vec::<Range<usize>>::new(); context.gpus.len()];
        let mut orders = Vec::new();
        for range in pieces(plan, schedule) {
            let steps = &schedule.steps[range.clone()];
            let subject = match steps[0] {
                Step::Wait { step } => step,
                _ => range.start,
            };
            let device = plan.device(schedule, &schedule.steps[subject]);
            orders.push(match device {
                Some(Device::Vulkan(gpu)) if subject < range.start => {
                    Order::Wait(gpu, segments[gpu].partition_point(|s| s.start <= subject))
                }
                Some(Device::Vulkan(gpu)) => {
                    segments[gpu].push(range);
                    Order::Submit(gpu)
                }
                _ => {
                    let calls = steps.iter().filter_map(|step| call(schedule, step, &host));
                    let calls = Vec::from_iter(calls);
                    let times = timed.then(|| vec![Duration::ZERO; calls.len()]);
                    Order::Run(calls, times)
                }
            });
        }
        let record = |(gpu, segments): (&Session, Vec<Range<usize>>)| {
            let segments = Vec::from_iter(segments.into_iter().map(|s| &schedule.steps[s]));
            gpu.record(program, schedule, &segments, &host, timed)
        };
        let recordings = context.gpus.iter().zip(segments).map(record);
        Ok(Prepared {
            orders,
            recordings: recordings.collect::<Result<_, _>>()?,
        })
    }

    /// Its calls if they are all that it has, and otherwise none.
    pub(super) fn only_calls(&self) -> &[cpu::Call] {
        match &self.orders[..] {
            [Order::Run(calls, _)] => calls,
            _ => &[],
        }
    }

    /// When this returns or unwinds, every device is idle.
    pub(super) fn run(
        &mut self,
        loaded: &Loaded,
        gpus: &mut [Session],
        request: &Request<'_>,
    ) -> Result<(), Error> {
        let Request {
            lengths, canceller, ..
        } = *request;
        let follow = |order: &mut Order| match *order {
            Order::Run(ref calls, ref mut times) => {
                run_calls(loaded, calls, lengths, canceller, times.as_deref_mut())
            }
            Order::Submit(gpu) => self.recordings[gpu].submit(&mut gpus[gpu], request),
            Order::Wait(gpu, count) => self.recordings[gpu].wait(&mut gpus[gpu], count, request),
        };
        let orders = self.orders.iter_mut();
        let outcome = catch_unwind(AssertUnwindSafe(|| { orders }.try_for_each(follow)));
        let mut finished = Ok(());
        for (recording, gpu) in self.recordings.iter_mut().zip(gpus) {
            finished = finished.and(recording.finish(gpu, request));
        }
        finished.and(outcome.unwrap_or_else(|panic| resume_unwind(panic)))
    }

    /// Each kernel of the schedule with its time in the last run, which was timed.
    pub(super) fn times(
        &self,
        plan: &Plan,
        schedule: usize,
    ) -> Result<Vec<(usize, Duration)>, Error> {
        let mut on_cpu = self.orders.iter().flat_map(|order| match order {
            Order::Run(_, Some(times)) => &times[..],
            _ => &[],
        });
        let on_gpus = self
            .recordings
            .iter()
            .map(|r| r.times().map(Vec::into_iter));
        let mut on_gpus = on_gpus.collect::<Result<Vec<_>, _>>()?;
        let time = |step: &Step| {
            let Step::Run { kernel, .. } = *step else {
                return None;
            };
            let time = match plan.kernels[kernel].device {
                Device::Cpu => on_cpu.next().copied(),
                Device::Vulkan(gpu) => on_gpus[gpu].next(),
            };
            Some((kernel, time?))
        };
        let steps = &plan.schedules[schedule].steps;
        Ok(steps.iter().filter_map(time).collect())
    }
}

/// The steps of each segment, and each wait.
fn pieces(plan: &Plan, schedule: &Schedule) -> Vec<Range<usize>> {
    let awaited = |step: &Step| match *step {
        Step::Wait { step } => Some(step),
        _ => None,
    };
    let awaited: HashSet<usize> = schedule.steps.iter().filter_map(awaited).collect();
    // The device of the last piece, if that can grow.
    let (mut pieces, mut open) = (Vec::<Range<usize>>::new(), None);
    let steps = schedule.steps.iter().enumerate();
    for (index, step) in steps.filter(|(_, step)| **step != Step::Barrier) {
        let device = plan.device(schedule, step);
        match pieces.last_mut() {
            Some(piece) if device.is_some() && device == open => piece.end = index + 1,
            _ => pieces.push(index..index + 1),
        }
        open = device.filter(|_| !awaited.contains(&index));
    }
    pieces
}

fn call(schedule: &Schedule, step: &Step, host: &dyn Fn(&Buffer) -> *mut u8) -> Option<cpu::Call> {
    let Step::Run {
        kernel,
        arguments,
        workspace,
        counters,
    } = step
    else {
        return None;
    };
    let address =
        |place: Option<&usize>| place.map_or(null_mut(), |&place| host(&schedule.buffers[place]));
    Some(cpu::Call {
        kernel: *kernel,
        arguments: std::array::from_fn(|slot| address(arguments.get(slot))),
        workspace: address(workspace.as_ref()),
        counters: address(counters.as_ref()),
    })
}

/// Runs calls whose buffers belong to a context that the caller borrows mutably. Only without a
/// canceller do they give `times`.
pub(super) fn run_calls(
    loaded: &Loaded,
    calls: &[cpu::Call],
    lengths: &[usize],
    canceller: Option<&Canceller>,
    mut times: Option<&mut [Duration]>,
) -> Result<(), Error> {
    for calls in calls.chunks(canceller.map_or(usize::MAX, |_| 1)) {
        canceller.map_or(Ok(()), Canceller::check)?;
        // SAFETY: the calls have the buffers that the plan has for a bucket which holds these
        // lengths, and the plan's waits have seen to it that no GPU is using them.
        unsafe { (loaded.kernels).run(&loaded.threads, calls, lengths, times.take()) };
    }
    Ok(())
}
