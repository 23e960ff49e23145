//! Questions about a plan: how much memory, how many dispatches, and where a tensor is used.

use serde::Serialize;

use crate::ir::{Device, Home, Place, Plan, Recipe, Schedule, Selected, Step};

/// A plan in figures.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Summary {
    /// The target's devices, in the order in which they are filled.
    pub devices: Vec<DeviceSummary>,
    /// The steps of the smallest bucket: for a language model, one token.
    pub decode: Counts,
    /// The steps of the largest bucket.
    pub prefill: Counts,
    /// Why any work is not on the first device.
    pub notes: Vec<String>,
}

/// The memory that a plan takes on one device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct DeviceSummary {
    /// `cpu` or `vulkan:N`.
    pub name: String,
    /// What the target calls it.
    pub description: String,
    /// Packed weights and literals, which all contexts share.
    pub weights_bytes: usize,
    /// A context's states, such as the KV cache.
    pub state_bytes: usize,
    /// A context's intermediate values, at their peak.
    pub scratch_bytes: usize,
}

/// The steps of one run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Counts {
    /// Vulkan dispatches and CPU kernels. A kernel that takes two dispatches counts twice.
    pub dispatches: usize,
    /// Barriers, with those between the dispatches of one kernel.
    pub barriers: usize,
    /// Copies between devices.
    pub transfers: usize,
}

impl Summary {
    /// Adds up `plan`.
    pub fn new(plan: &Plan) -> Self {
        let shared: usize = plan.shared_bytes().iter().sum();
        let device = |device: Device| {
            let constants = plan.constants.iter().filter(|c| c.device == device);
            let states = plan.states.iter().filter(|state| state.device == device);
            DeviceSummary {
                name: device.to_string(),
                description: match device {
                    Device::Cpu => plan.target.cpu.architecture.clone(),
                    Device::Vulkan(gpu) => plan.target.gpus[gpu].name.clone(),
                },
                weights_bytes: constants.map(|constant| constant.bytes).sum(),
                state_bytes: states.map(|state| state.ty.bytes()).sum(),
                scratch_bytes: plan.scratch_bytes(device)
                    + usize::from(device == Device::Cpu) * shared,
            }
        };
        let counts = |schedule: Option<_>| schedule.map(|s| Counts::new(plan, s));
        Summary {
            devices: plan.target.devices().map(device).collect(),
            decode: counts(plan.schedules.first()).unwrap_or_default(),
            prefill: counts(plan.schedules.last()).unwrap_or_default(),
            notes: plan.notes.clone(),
        }
    }
}

impl DeviceSummary {
    /// All that one context needs on this device, with the weights.
    pub fn peak_bytes(&self) -> usize {
        self.weights_bytes + self.state_bytes + self.scratch_bytes
    }
}

impl Counts {
    /// Counts the steps of one of `plan`'s schedules.
    pub fn new(plan: &Plan, schedule: &Schedule) -> Self {
        let mut launches = vec![None; plan.kernels.len()];
        let mut counts = Counts::default();
        for step in &schedule.steps {
            match *step {
                Step::Run { kernel, .. } => {
                    let selected = &plan.kernels[kernel];
                    let count = *launches[kernel].get_or_insert_with(|| match selected.device {
                        Device::Cpu => 1,
                        Device::Vulkan(_) => tensorkiln_codegen::sources(selected, &plan.target)
                            .map_or(1, |shaders| shaders.len().max(1)),
                    });
                    counts.dispatches += count;
                    counts.barriers += count - 1;
                }
                Step::Transfer { .. } => counts.transfers += 1,
                Step::Barrier => counts.barriers += 1,
                Step::Wait { .. } => {}
            }
        }
        counts
    }
}

impl std::fmt::Display for Counts {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let counted = |count, noun, ending| match count {
            1 => format!("1 {noun}"),
            _ => format!("{count} {noun}{ending}"),
        };
        let counts = [
            counted(self.dispatches, "dispatch", "es"),
            counted(self.barriers, "barrier", "s"),
            counted(self.transfers, "transfer", "s"),
        ];
        f.write_str(&counts.join(", "))
    }
}

/// One run of a kernel, with the graph's names for what it touches.
#[derive(Clone, Debug)]
pub struct Dispatch<'p> {
    /// Its position in the schedule's steps.
    pub step: usize,
    /// The kernel, with its device and configuration.
    pub selected: &'p Selected,
    /// The weights, inputs and states that it reads.
    pub reads: Vec<&'p str>,
    /// The outputs and states that it writes.
    pub writes: Vec<&'p str>,
}

/// The dispatches of one of `plan`'s schedules, in order. To learn where an op went, look for one
/// that reads its weight or writes its output.
pub fn dispatches<'p>(plan: &'p Plan, schedule: &'p Schedule) -> Vec<Dispatch<'p>> {
    // A GPU works on copies of the inputs and outputs, which take their names.
    let mut names: Vec<_> = (0..schedule.buffers.len())
        .map(|place| names(plan, schedule, place))
        .collect();
    for step in &schedule.steps {
        match *step {
            Step::Transfer { from, to } if names[to].is_empty() => names[to] = names[from].clone(),
            Step::Transfer { from, to } => names[from] = names[to].clone(),
            _ => {}
        }
    }
    let dispatch = |(step, run): (usize, &Step)| {
        let Step::Run {
            kernel, arguments, ..
        } = run
        else {
            return None;
        };
        let selected = &plan.kernels[*kernel];
        let touched = |written| {
            let all = arguments.iter().zip(&selected.kernel.arguments);
            let places = all.filter(|(_, argument)| argument.written == written);
            distinct(places.flat_map(|(&place, _)| names[place].clone()))
        };
        Some(Dispatch {
            step,
            selected,
            reads: touched(false),
            writes: touched(true),
        })
    };
    schedule
        .steps
        .iter()
        .enumerate()
        .filter_map(dispatch)
        .collect()
}

/// The graph's names for what a buffer holds.
pub(super) fn names<'p>(plan: &'p Plan, schedule: &Schedule, place: Place) -> Vec<&'p str> {
    match schedule.buffers[place].home {
        Home::Input(index) => vec![&plan.inputs[index].name],
        Home::Output(index) => vec![&plan.outputs[index].name],
        Home::State(index) => vec![&plan.states[index].name],
        Home::Constant(index) => match &plan.constants[index].recipe {
            Recipe::Literal(..) => Vec::new(),
            Recipe::Decoded(name, _) => vec![name],
            Recipe::Packed(matrix) | Recipe::Blended(matrix, _) => {
                matrix.lanes.iter().map(|rows| &*rows.weight).collect()
            }
        },
        Home::Scratch(_) | Home::Counters(_) | Home::Shared(_) => Vec::new(),
    }
}

/// The first of each value, in order. The lists here are short.
pub(super) fn distinct<T: PartialEq>(all: impl IntoIterator<Item = T>) -> Vec<T> {
    all.into_iter().fold(Vec::new(), |mut kept, item| {
        if !kept.contains(&item) {
            kept.push(item);
        }
        kept
    })
}
