//! The memory of one user of a program, and the runs that they make in it.

mod embedding;
mod scheduler;

use std::time::Duration;

use bytemuck::Pod;
use tensorkiln_ir::{Buffer, Device, Home, Plan, Port};

use crate::memory::Memory;
use crate::{Error, Executable, cpu, vulkan};
pub use embedding::Canceller;
use scheduler::Prepared;
pub(crate) use scheduler::Request;

/// Inputs, outputs, states and scratch memory for an [`Executable`]. The first run in each bucket
/// prepares it; later runs allocate nothing.
pub struct Context {
    executable: Executable,
    host: Host,
    gpus: Vec<vulkan::Session>,
    /// For each schedule, once it has run.
    prepared: Vec<Option<Prepared>>,
    lengths: Vec<usize>,
    canceller: Option<Canceller>,
    /// The calls of the last run on the caller's memory.
    patched: Vec<cpu::Call>,
}

// SAFETY: the addresses in its segments point into memory that it owns or keeps alive.
unsafe impl Send for Context {}
// SAFETY: those addresses are used only through `&mut self`.
unsafe impl Sync for Context {}

/// A buffer that GPUs use is in memory of the first of them, which the host has mapped.
struct Host {
    inputs: Vec<Memory>,
    outputs: Vec<Memory>,
    /// Empty for the states that live on a GPU.
    states: Vec<Memory>,
    shared: Vec<Memory>,
    scratch: Memory,
    counters: Memory,
}

impl Context {
    pub(crate) fn new(executable: Executable) -> Result<Self, Error> {
        let plan = executable.plan();
        let session = |resident| vulkan::Session::new(resident, plan);
        let gpus = executable.0.gpus.iter().cloned().map(session);
        let gpus: Vec<_> = gpus.collect::<Result<_, _>>()?;
        let memory = |home: Home, bytes: usize| match gpus.iter().find_map(|gpu| gpu.mapped(home)) {
            // SAFETY: the session has made it for this buffer, and the context keeps both.
            Some(address) => Ok(unsafe { Memory::borrowed(address, bytes) }),
            None => Memory::new(bytes),
        };
        let ports = |ports: &[Port], home: fn(usize) -> Home| {
            let bytes = |port: &Port| usize::from(port.device == Device::Cpu) * port.ty.bytes();
            let sizes = ports.iter().map(bytes).enumerate();
            Result::from_iter(sizes.map(|(index, bytes)| memory(home(index), bytes)))
        };
        let shared = plan.shared_bytes().into_iter().enumerate();
        let shared = shared.map(|(index, bytes)| memory(Home::Shared(index), bytes));
        Ok(Context {
            host: Host {
                inputs: ports(&plan.inputs, Home::Input)?,
                outputs: ports(&plan.outputs, Home::Output)?,
                states: ports(&plan.states, Home::State)?,
                shared: shared.collect::<Result<_, _>>()?,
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
        self.lengths.copy_from_slice(lengths);
        let request = Request {
            lengths,
            wanted: &|_| true,
            canceller: None,
        };
        let mut prepared = Prepared::new(self, schedule, true)?;
        prepared.run(&self.executable.0, &mut self.gpus, &request)?;
        prepared.times(self.plan(), schedule)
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
            self.prepared[index] = Some(Prepared::new(self, index, false)?);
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
        let request = Request {
            lengths,
            wanted,
            canceller: self.canceller.as_ref(),
        };
        let prepared = self.prepared[index].as_mut().expect("it has been prepared");
        let result = prepared.run(&self.executable.0, &mut self.gpus, &request);
        if let Err(Error::Vulkan(_)) = result {
            // The session may record differently now.
            self.prepared.fill_with(|| None);
        }
        result
    }

    fn address(&self, buffer: &Buffer) -> *mut u8 {
        match buffer.home {
            Home::Input(index) => self.host.inputs[index].address(),
            Home::Output(index) => self.host.outputs[index].address(),
            Home::State(index) => self.host.states[index].address(),
            Home::Shared(index) => self.host.shared[index].address(),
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
