//! Puts tasks and transfers into levels, between which the barriers stand. This serves all buckets.

use indexmap::{IndexMap, IndexSet};
use tensorkiln_ir::{
    Buffer, Constant, Device, Extent, Graph, Home, Op, Place, Plan, Recipe, Value,
};

use crate::Backends;
use crate::place::{Placement, constant_bytes};
use crate::shape::{bytes, storage};
use crate::task::{Hazards, Operand, Task};

pub(crate) enum Action {
    /// A task, by its position, on these buffers.
    Run(usize, Device, Vec<Place>),
    Transfer([Place; 2]),
}

/// A schedule that lacks only its kernels' configurations and its scratch offsets.
pub(crate) struct Timeline {
    pub(crate) constants: Vec<Constant>,
    pub(crate) buffers: Vec<Buffer>,
    pub(crate) levels: Vec<Vec<Action>>,
}

pub(crate) fn schedule(
    graph: &Graph,
    tasks: &[Task],
    placement: &Placement,
    backends: &Backends,
) -> Timeline {
    let mut scheduler = Scheduler {
        graph,
        constants: constants(tasks, placement, backends),
        inputs: graph
            .iter()
            .filter(|(_, node)| matches!(node.op, Op::Input { .. }))
            .map(|(value, _)| value)
            .collect(),
        states: graph
            .iter()
            .filter(|(_, node)| matches!(node.op, Op::State { .. }))
            .map(|(value, _)| value)
            .collect(),
        outputs: graph
            .outputs
            .iter()
            .map(|&(_, value)| storage(graph, value))
            .collect(),
        homes: IndexMap::new(),
        buffers: IndexMap::new(),
        hazards: Hazards::new(),
        levels: Vec::new(),
    };
    for (index, (task, &device)) in tasks.iter().zip(&placement.tasks).enumerate() {
        let written = task.values().filter(|&(_, written)| written);
        scheduler
            .homes
            .extend(written.map(|(value, _)| (value, device)));
        let places: Vec<Place> = task
            .operands
            .iter()
            .map(|operand| scheduler.fetch(operand, device))
            .collect();
        let written = task
            .kernel
            .arguments
            .iter()
            .map(|argument| argument.written);
        scheduler.add(
            places.clone().into_iter().zip(written),
            Action::Run(index, device, places),
        );
    }
    for output in scheduler.outputs.clone() {
        scheduler.fetch(&Operand::Value(output), Device::Cpu);
    }

    // A level starts on the device on which the last one ended, so that segments are long.
    let buffers: Vec<Buffer> = scheduler.buffers.into_values().collect();
    let device_of = |action: &Action| match *action {
        Action::Run(_, device, _) => device,
        Action::Transfer([from, to]) => buffers[from].device.max(buffers[to].device),
    };
    let mut current = Device::Cpu;
    for level in &mut scheduler.levels {
        level.sort_by_key(|action| (device_of(action) != current, device_of(action)));
        current = level.last().map_or(current, device_of);
    }
    Timeline {
        constants: scheduler.constants.into_values().collect(),
        buffers,
        levels: scheduler.levels,
    }
}

/// Each device's constants side by side, in the order of their first use.
fn constants<'t>(
    tasks: &'t [Task],
    placement: &Placement,
    backends: &Backends,
) -> IndexMap<(Device, &'t Recipe), Constant> {
    let mut used = IndexSet::new();
    for (task, &device) in tasks.iter().zip(&placement.tasks) {
        used.extend(task.operands.iter().filter_map(|operand| match operand {
            Operand::Constant(recipe) => Some((device, recipe)),
            Operand::Value(_) => None,
        }));
    }
    used.sort_by_key(|&(device, _)| device);
    let mut end: usize = 0;
    let constant = |(device, recipe): (Device, &'t Recipe)| {
        let (offset, bytes) = (
            end.next_multiple_of(Plan::ALIGNMENT),
            constant_bytes(recipe, &*backends[&device]),
        );
        end = offset + bytes;
        (
            (device, recipe),
            Constant {
                device,
                recipe: recipe.clone(),
                offset,
                bytes,
            },
        )
    };
    used.into_iter().map(constant).collect()
}

struct Scheduler<'s> {
    graph: &'s Graph,
    constants: IndexMap<(Device, &'s Recipe), Constant>,
    inputs: IndexSet<Value>,
    states: IndexSet<Value>,
    outputs: IndexSet<Value>,
    /// The device that computes each value.
    homes: IndexMap<Value, Device>,
    buffers: IndexMap<(Operand, Device), Buffer>,
    hazards: Hazards<Place>,
    levels: Vec<Vec<Action>>,
}

impl Scheduler<'_> {
    fn add(&mut self, uses: impl Iterator<Item = (Place, bool)> + Clone, action: Action) {
        let level = self.hazards.level(uses);
        self.levels
            .resize_with(self.levels.len().max(level + 1), Vec::new);
        self.levels[level].push(action);
    }

    /// The buffer that holds `operand` on `device`, after any transfers that bring it there.
    fn fetch(&mut self, operand: &Operand, device: Device) -> Place {
        let key = (operand.clone(), device);
        if let Some(place) = self.buffers.get_index_of(&key) {
            return place;
        }
        let value = match operand {
            Operand::Value(value) => *value,
            Operand::Constant(recipe) => {
                let (index, _, constant) = self
                    .constants
                    .get_full(&(device, recipe))
                    .expect("all constants are listed");
                let bytes = Extent {
                    symbol: None,
                    factor: constant.bytes,
                };
                return self
                    .buffers
                    .insert_full(
                        key,
                        Buffer {
                            device,
                            home: Home::Constant(index),
                            bytes,
                        },
                    )
                    .0;
            }
        };
        let state = self.states.get_index_of(&value).map(Home::State);
        let input = self.inputs.get_index_of(&value).map(Home::Input);
        let port = input.or(self.outputs.get_index_of(&value).map(Home::Output));
        let home = state
            .or(port.filter(|_| device == Device::Cpu))
            .unwrap_or(Home::Scratch(0));
        let place = self
            .buffers
            .insert_full(
                key,
                Buffer {
                    device,
                    home,
                    bytes: bytes(&self.graph[value].ty),
                },
            )
            .0;

        // GPUs reach each other through the host.
        let source = self.homes.get(&value).copied().unwrap_or(Device::Cpu);
        if source != device && state.is_none() {
            let from = self.fetch(
                operand,
                if device == Device::Cpu {
                    source
                } else {
                    Device::Cpu
                },
            );
            self.add(
                [(from, false), (place, true)].into_iter(),
                Action::Transfer([from, place]),
            );
        }
        place
    }
}
