//! A lowered graph: every kernel, configuration, offset and barrier, with no code yet.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{Config, DType, Device, Extent, Kernel, Number, Symbol, Target, Type};

/// An upper bound for each symbol. A bound of 1 means exactly 1, so that kernels need not look.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Bucket(pub Vec<usize>);

impl Bucket {
    /// Whether a run with these lengths belongs here.
    pub fn holds(&self, lengths: &[usize]) -> bool {
        let within = |(&bound, &length)| length == bound || (length < bound && bound > 1);
        self.0.len() == lengths.len() && self.0.iter().zip(lengths).all(within)
    }
}

/// Rows of a weight: column `c` of a [`Matrix`] reads row `start + Σ digit(c) * stride`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Rows {
    /// The weight's name.
    pub weight: String,
    /// How many rows the weight has.
    pub count: usize,
    /// The row of column 0.
    pub start: usize,
    /// The length and the stride of each digit of a column, least significant first.
    pub digits: Vec<(usize, usize)>,
    /// In a piece of a larger matrix: the columns that it has of each so many.
    pub kept: Option<(Range<usize>, usize)>,
}

impl Rows {
    /// The weight's row for `column`.
    pub fn row(&self, mut column: usize) -> usize {
        if let Some((kept, all)) = &self.kept {
            column = column / kept.len() * all + kept.start + column % kept.len();
        }
        self.digits
            .iter()
            .fold(self.start, |row, &(length, stride)| {
                let digit = column % length;
                column /= length;
                row + digit * stride
            })
    }
}

/// Weights packed for a matmul or a lookup: for each column, one row of weights per lane.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Matrix {
    /// The weights' type.
    pub dtype: DType,
    /// How many columns.
    pub columns: usize,
    /// The length of a row of weights.
    pub depth: usize,
    /// Where each lane's rows come from.
    pub lanes: Vec<Rows>,
}

/// How a constant's bytes are made.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Recipe {
    /// These values, as `f32` or `i32`.
    Literal(DType, Vec<Number>),
    /// The weight of this name and type, decoded to `f32` unless it is `i32`.
    Decoded(String, Type),
    /// A matrix, packed by the device's backend.
    Packed(Matrix),
    /// The same for experts that are made from an `f32` matrix. Each of its rows is cut into as many
    /// pieces as an expert has factors here, and the expert's row is their weighted sum.
    Blended(Matrix, Vec<Vec<Number>>),
}

/// Data that all buckets share and no run changes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Constant {
    /// Where it lives.
    pub device: Device,
    /// How it is made.
    pub recipe: Recipe,
    /// Where it starts in the program's weights, a multiple of [`Plan::ALIGNMENT`].
    pub offset: usize,
    /// Its size.
    pub bytes: usize,
}

/// An input, an output or a state.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Port {
    /// Its name in the graph.
    pub name: String,
    /// Its type.
    pub ty: Type,
    /// Where it lives. Inputs and outputs are in host memory.
    pub device: Device,
}

/// What a buffer is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Home {
    /// The entry of [`Plan::inputs`].
    Input(usize),
    /// The entry of [`Plan::outputs`].
    Output(usize),
    /// The entry of [`Plan::states`].
    State(usize),
    /// The entry of [`Plan::constants`].
    Constant(usize),
    /// The device's scratch memory, from this offset. See [`Gpu::span`](crate::Gpu::span).
    Scratch(usize),
    /// The device's counters, from this offset.
    Counters(usize),
    /// The entry of [`Plan::shared_bytes`]: host memory that GPUs reach, for values that cross.
    Shared(usize),
}

/// Memory on one device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Buffer {
    /// Which device.
    pub device: Device,
    /// Where on it.
    pub home: Home,
    /// The bytes in use.
    pub bytes: Extent,
}

/// A position in [`Schedule::buffers`].
pub type Place = usize;

/// One thing that the runtime does.
///
/// Neighbouring steps of one device are a *segment*. The host goes through the segments in order:
/// it runs those of the CPU, and submits those of a GPU without waiting for them. A device starts a
/// segment when it has finished its earlier ones, and a run ends when all devices have.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "each variant's comment covers its fields")]
pub enum Step {
    /// Runs an entry of [`Plan::kernels`] on a buffer for each of its arguments, with the
    /// workspace and the counters that its [`Config`] asks for.
    Run {
        kernel: usize,
        arguments: Vec<Place>,
        workspace: Option<Place>,
        counters: Option<Place>,
    },
    /// A GPU copies a buffer to or from the host.
    Transfer { from: Place, to: Place },
    /// The segment's later steps see what its earlier ones wrote. Otherwise they may overlap.
    Barrier,
    /// The host waits until a GPU has finished this earlier step, which then ends its segment.
    Wait { step: usize },
}

impl Step {
    /// The buffers that hold what it reads and what it gives.
    pub fn operands(&self) -> impl Iterator<Item = Place> {
        let (arguments, ends) = match self {
            Step::Run { arguments, .. } => (&arguments[..], None),
            &Step::Transfer { from, to } => (&[][..], Some([from, to])),
            Step::Barrier | Step::Wait { .. } => (&[][..], None),
        };
        arguments.iter().copied().chain(ends.into_iter().flatten())
    }
}

/// The steps for one bucket.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Schedule {
    /// The lengths that it serves.
    pub bucket: Bucket,
    /// The memory that its steps name.
    pub buffers: Vec<Buffer>,
    /// The steps, in order.
    pub steps: Vec<Step>,
}

/// A kernel fitted to a device.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Selected {
    /// What it computes.
    pub kernel: Kernel,
    /// Where it runs.
    pub device: Device,
    /// The bound of each symbol that it uses, and 0 for the others.
    pub bucket: Bucket,
    /// How it runs.
    pub config: Config,
}

/// A graph lowered for a target.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    /// The machine that it is for.
    pub target: Target,
    /// The graph's symbols.
    pub symbols: Vec<Symbol>,
    /// The graph's inputs, in order.
    pub inputs: Vec<Port>,
    /// The graph's outputs, in order.
    pub outputs: Vec<Port>,
    /// The graph's states, in order.
    pub states: Vec<Port>,
    /// The weights and literals, in the order of their offsets.
    pub constants: Vec<Constant>,
    /// The distinct kernels of all schedules.
    pub kernels: Vec<Selected>,
    /// A run takes the first schedule whose bucket holds its lengths.
    pub schedules: Vec<Schedule>,
    /// Why any work is not on the target's first choice of device.
    pub notes: Vec<String>,
}

impl Plan {
    /// Every buffer starts at a multiple of this many bytes.
    pub const ALIGNMENT: usize = 256;

    /// The size of all constants, laid end to end.
    pub fn weights_bytes(&self) -> usize {
        self.constants
            .last()
            .map_or(0, |last| last.offset + last.bytes)
    }

    /// The scratch memory that `device` needs for any schedule.
    pub fn scratch_bytes(&self, device: Device) -> usize {
        self.arena_bytes(device, Home::Scratch)
    }

    /// The size of the counters that `device` needs for any schedule.
    pub fn counter_bytes(&self, device: Device) -> usize {
        self.arena_bytes(device, Home::Counters)
    }

    /// The size of each shared buffer, for any schedule.
    pub fn shared_bytes(&self) -> Vec<usize> {
        let mut sizes = Vec::new();
        for schedule in &self.schedules {
            for buffer in &schedule.buffers {
                if let Home::Shared(index) = buffer.home {
                    sizes.resize(sizes.len().max(index + 1), 0);
                    sizes[index] = sizes[index].max(buffer.bytes.bound(&schedule.bucket));
                }
            }
        }
        sizes
    }

    /// The device that does a step of `schedule`, unless that is a barrier or a wait.
    pub fn device(&self, schedule: &Schedule, step: &Step) -> Option<Device> {
        let device = |place: Place| schedule.buffers[place].device;
        match *step {
            Step::Run { kernel, .. } => Some(self.kernels[kernel].device),
            Step::Transfer { from, to } => Some(device(from).max(device(to))),
            Step::Barrier | Step::Wait { .. } => None,
        }
    }

    fn arena_bytes(&self, device: Device, arena: fn(usize) -> Home) -> usize {
        let offset = move |home| match home {
            Home::Scratch(at) | Home::Counters(at) if home == arena(at) => Some(at),
            _ => None,
        };
        let ends = self.schedules.iter().flat_map(|schedule| {
            let buffers = schedule
                .buffers
                .iter()
                .filter(move |buffer| buffer.device == device);
            buffers.filter_map(move |b| Some(offset(b.home)? + b.bytes.bound(&schedule.bucket)))
        });
        ends.max().unwrap_or(0)
    }
}
