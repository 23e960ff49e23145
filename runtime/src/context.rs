//! The memory of one user of a program, and the scheduler that runs steps in it.

mod embedding;

use std::ptr::null_mut;
use std::time::Duration;

use bytemuck::Pod;
use tensorkiln_ir::{Buffer, Device, Home, Plan, Port, Schedule, Step};

use crate::memory::Memory;
use crate::{Error, Executable, cpu, vulkan};
pub use embedding::Canceller;

/// Inputs, outputs, states and scratch memory for an [`Executable`]. The first run in each bucket
/// prepares it; later runs allocate nothing.
pub struct Context {
    executable: Executable,
    host: Host,
    gpus: Vec<vulkan::Session>,
    /// For each schedule, once it has run.
    prepared: Vec<Option<Vec<Segment>>>,
    lengths: Vec<usize>,
    canceller: Option<Canceller>,
    /// The calls of the last run on the caller's memory.
    patched: Vec<cpu::Call>,
}

// SAFETY: the addresses in its segments point into memory that it owns or keeps alive.
unsafe impl Send for Context {}
// SAFETY: those addresses are used only through `&mut self`.
unsafe impl Sync for Context {}

struct Host {
    inputs: Vec<Memory>,
    outputs: Vec<Memory>,
    /// Empty for the states that live on a GPU.
    states: Vec<Memory>,
    scratch: Memory,
    counters: Memory,
}

/// Neighbouring steps on one device.
enum Segment {
    Cpu(Vec<cpu::Call>),
    Gpu(usize, vulkan::Recording),
}

impl Context {
    pub(crate) fn new(executable: Executable) -> Result<Self, Error> {
        let plan = executable.plan();
        let session = |resident| vulkan::Session::new(resident, plan);
        let gpus = executable.0.gpus.iter().cloned().map(session);
        let gpus: Vec<_> = gpus.collect::<Result<_, _>>()?;
        let memory = |ports: &[Port], home: fn(usize) -> Home| {
            let memory = |(index, port): (usize, &Port)| {
                let bytes = usize::from(port.device == Device::Cpu) * port.ty.bytes();
                match gpus.iter().find_map(|gpu| gpu.port(home(index))) {
                    // SAFETY: the session has made it for this port, and the context keeps both.
                    Some(address) => Ok(unsafe { Memory::borrowed(address, bytes) }),
                    None => Memory::new(bytes),
                }
            };
            ports
                .iter()
                .enumerate()
                .map(memory)
                .collect::<Result<_, _>>()
        };
        Ok(Context {
            host: Host {
                inputs: memory(&plan.inputs, Home::Input)?,
                outputs: memory(&plan.outputs, Home::Output)?,
                states: memory(&plan.states, Home::State)?,
                scratch: Memory::new(plan.scratch_bytes(Device::Cpu))?,
                counters: Memory::new(plan.counter_bytes(Device::Cpu))?,
            },
            gpus,
            prepared: plan.schedules.iter().map(|_| None).collect(),
            lengths: vec![0; plan.symbols.len()],
            canceller: None,
            patched: Vec::new(),
            executable,
        })
    }

    /// The program that it runs.
    pub fn executable(&self) -> &Executable {
        &self.executable
    }

    /// The plan of that program.
    pub fn plan(&self) -> &Plan {
        self.executable.plan()
    }

    /// An entry of [`Plan::inputs`], with room for its largest length. Runs leave it unchanged.
    pub fn input_mut<T: Pod>(&mut self, index: usize) -> &mut [T] {
        bytemuck::cast_slice_mut(self.host.inputs[index].bytes_mut())
    }

    /// An entry of [`Plan::outputs`], at the lengths of the last run.
    pub fn output<T: Pod>(&self, index: usize) -> &[T] {
        let ty = &self.plan().outputs[index].ty;
        let count = ty
            .shape
            .iter()
            .map(|dim| dim.length(&self.lengths))
            .product();
        bytemuck::cast_slice(&self.host.outputs[index].bytes()[..ty.dtype.bytes(count)])
    }

    /// Runs the program with a length for each symbol.
    pub fn run(&mut self, lengths: &[usize]) -> Result<(), Error> {
        self.run_cached(lengths, &|_| true)
    }

    /// Like [`run`](Self::run), but outputs that are not in `wanted` may stay on their GPU.
    pub fn run_for(&mut self, lengths: &[usize], wanted: &[usize]) -> Result<(), Error> {
        self.run_cached(lengths, &|output| wanted.contains(&output))
    }

    /// Gets ready for runs with these lengths, so that the first is as quick as the rest.
    pub fn prepare(&mut self, lengths: &[usize]) -> Result<(), Error> {
        self.prepared_schedule(lengths).map(drop)
    }

    /// Runs the program, and gives each step's entry of [`Plan::kernels`] with its time.
    pub fn profile(&mut self, lengths: &[usize]) -> Result<Vec<(usize, Duration)>, Error> {
        self.profile_schedule(self.schedule(lengths)?, lengths)
    }

    /// The same with this entry of [`Plan::schedules`], even if an earlier one holds the lengths.
    pub fn profile_schedule(
        &mut self,
        schedule: usize,
        lengths: &[usize],
    ) -> Result<Vec<(usize, Duration)>, Error> {
        let chosen = self.plan().schedules.get(schedule);
        if !chosen.is_some_and(|chosen| chosen.bucket.holds(lengths)) {
            let reason = format!("schedule {schedule} does not hold the lengths {lengths:?}");
            return Err(Error::Argument(reason));
        }
        let mut times = Vec::new();
        for segment in self.segments(schedule, true)? {
            match segment {
                Segment::Cpu(calls) => {
                    let mut spans = vec![Duration::ZERO; calls.len()];
                    self.run_timed(&calls, lengths, Some(&mut spans));
                    times.extend(calls.iter().map(|call| call.kernel).zip(spans));
                }
                Segment::Gpu(gpu, recording) => {
                    self.gpus[gpu].run(&recording, lengths, &|_| true, None)?;
                    times.extend(recording.times()?);
                }
            }
        }
        self.lengths.copy_from_slice(lengths);
        Ok(times)
    }

    /// An entry of [`Plan::states`], in the layout that this program keeps it in.
    pub fn read_state(&mut self, index: usize) -> Result<Vec<u8>, Error> {
        match self.plan().states[index].device {
            Device::Cpu => Ok(self.host.states[index].bytes().to_vec()),
            Device::Vulkan(gpu) => self.gpus[gpu].read_state(index),
        }
    }

    /// Restores what [`read_state`](Self::read_state) gave for the same program.
    pub fn write_state(&mut self, index: usize, bytes: &[u8]) -> Result<(), Error> {
        let Port { name, ty, device } = &self.executable.plan().states[index];
        if bytes.len() != ty.bytes() {
            let reason = format!(
                "the state `{name}` has {} bytes, not {}",
                ty.bytes(),
                bytes.len()
            );
            return Err(Error::Argument(reason));
        }
        match *device {
            Device::Cpu => self.host.states[index].bytes_mut().copy_from_slice(bytes),
            Device::Vulkan(gpu) => self.gpus[gpu].write_state(index, bytes)?,
        }
        Ok(())
    }

    fn schedule(&self, lengths: &[usize]) -> Result<usize, Error> {
        let schedules = &self.plan().schedules;
        let found = schedules
            .iter()
            .position(|schedule| schedule.bucket.holds(lengths));
        found.ok_or_else(|| {
            let symbols = self.plan().symbols.iter();
            let bounds: Vec<_> = symbols
                .map(|s| format!("{} up to {}", s.name, s.bound))
                .collect();
            let bounds = bounds.join(", ");
            Error::Argument(format!(
                "no bucket holds the lengths {lengths:?} (for [{bounds}])"
            ))
        })
    }

    fn prepared_schedule(&mut self, lengths: &[usize]) -> Result<usize, Error> {
        let index = self.schedule(lengths)?;
        if self.prepared[index].is_none() {
            self.prepared[index] = Some(self.segments(index, false)?);
        }
        Ok(index)
    }

    fn run_cached(
        &mut self,
        lengths: &[usize],
        wanted: &dyn Fn(usize) -> bool,
    ) -> Result<(), Error> {
        let index = self.prepared_schedule(lengths)?;
        self.lengths.copy_from_slice(lengths);
        for segment in self.prepared[index].iter().flatten() {
            match segment {
                Segment::Cpu(calls) => self.run_calls(calls, lengths)?,
                Segment::Gpu(gpu, recording) => {
                    let result =
                        self.gpus[*gpu].run(recording, lengths, wanted, self.canceller.as_ref());
                    if let Err(Error::Vulkan(_)) = result {
                        // The session may record differently now.
                        self.prepared.fill_with(|| None);
                        return result;
                    }
                    result?
                }
            }
        }
        Ok(())
    }

    fn run_calls(&self, calls: &[cpu::Call], lengths: &[usize]) -> Result<(), Error> {
        let together = self.canceller.as_ref().map_or(usize::MAX, |_| 1);
        for calls in calls.chunks(together) {
            self.canceller.iter().try_for_each(Canceller::check)?;
            self.run_timed(calls, lengths, None);
        }
        Ok(())
    }

    fn run_timed(&self, calls: &[cpu::Call], lengths: &[usize], times: Option<&mut [Duration]>) {
        let loaded = &*self.executable.0;
        // SAFETY: `segments` gave the calls the buffers that the plan has for a bucket which holds
        // these lengths, and the callers borrow those buffers mutably.
        unsafe { loaded.kernels.run(&loaded.threads, calls, lengths, times) }
    }

    fn segments(&self, schedule: usize, timed: bool) -> Result<Vec<Segment>, Error> {
        let program = &self.executable.0.program;
        let schedule = &program.plan.schedules[schedule];
        let mut current = Device::Cpu;
        let mut device = |step: &Step| {
            current = match *step {
                Step::Run { kernel, .. } => program.plan.kernels[kernel].device,
                Step::Transfer { from, to } => schedule.buffers[from]
                    .device
                    .max(schedule.buffers[to].device),
                Step::Barrier => current,
            };
            current
        };
        let devices: Vec<Device> = schedule.steps.iter().map(&mut device).collect();
        let mut rest = &schedule.steps[..];
        let segment = |run: &[Device]| {
            let steps = rest.split_off(..run.len()).unwrap_or_default();
            let Device::Vulkan(gpu) = run[0] else {
                let calls = steps.iter().filter_map(|step| self.call(schedule, step));
                return Ok(Segment::Cpu(calls.collect()));
            };
            let host = |buffer: &Buffer| self.address(buffer);
            let recording = self.gpus[gpu].record(program, schedule, steps, &host, timed)?;
            Ok(Segment::Gpu(gpu, recording))
        };
        devices.chunk_by(|a, b| a == b).map(segment).collect()
    }

    fn call(&self, schedule: &Schedule, step: &Step) -> Option<cpu::Call> {
        let Step::Run {
            kernel,
            arguments,
            workspace,
            counters,
        } = step
        else {
            return None;
        };
        let address = |place: Option<&usize>| {
            place.map_or(null_mut(), |&place| self.address(&schedule.buffers[place]))
        };
        Some(cpu::Call {
            kernel: *kernel,
            arguments: std::array::from_fn(|slot| address(arguments.get(slot))),
            workspace: address(workspace.as_ref()),
            counters: address(counters.as_ref()),
        })
    }

    fn address(&self, buffer: &Buffer) -> *mut u8 {
        match buffer.home {
            Home::Input(index) => self.host.inputs[index].address(),
            Home::Output(index) => self.host.outputs[index].address(),
            Home::State(index) => self.host.states[index].address(),
            Home::Scratch(offset) => self.host.scratch.address().wrapping_add(offset),
            Home::Counters(offset) => self.host.counters.address().wrapping_add(offset),
            Home::Constant(index) => {
                let offset = self.plan().constants[index].offset;
                self.executable.0.weights.bytes()[offset..]
                    .as_ptr()
                    .cast_mut()
            }
        }
    }
}

impl std::fmt::Debug for Context {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Context")
            .field("lengths", &self.lengths)
            .finish_non_exhaustive()
    }
}
