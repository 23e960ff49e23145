//! Gives each value a buffer on each device that uses it, with the transfers between them. This
//! serves all buckets.

use std::collections::{HashMap, HashSet};

use indexmap::{IndexMap, IndexSet};
use tensorkiln_ir::{
    Body, Buffer, Constant, Device, Extent, Graph, Home, Op, Place, Plan, Recipe, Target, Value,
};

use crate::Backends;
use crate::place::{Placement, constant_bytes};
use crate::shape::{bytes, storage};
use crate::task::{Operand, Task};
use crate::turns::{Action, Level, levels};

/// The only GPU that can use the host's buffers in place: it holds their memory.
const FIRST: Device = Device::Vulkan(0);

/// A schedule that lacks only its kernels' configurations and its scratch offsets.
pub(crate) struct Timeline {
    pub(crate) constants: Vec<Constant>,
    pub(crate) buffers: Vec<Buffer>,
    pub(crate) levels: Vec<Level>,
}

pub(crate) fn schedule(
    graph: &Graph,
    tasks: &[Task],
    placement: &Placement,
    target: &Target,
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
        in_place: match target.gpus.first() {
            Some(gpu) if gpu.unified => crossing(tasks, placement),
            _ => HashSet::new(),
        },
        buffers: IndexMap::new(),
        actions: Vec::new(),
    };
    for &port in scheduler.inputs.iter().chain(&scheduler.outputs) {
        scheduler.in_place.remove(&port);
    }
    for (index, (task, &device)) in tasks.iter().zip(&placement.tasks).enumerate() {
        for (value, _) in task.values().filter(|&(_, written)| written) {
            let holder = scheduler.holder(&Operand::Value(value), device);
            scheduler.homes.insert(value, holder);
        }
        let uses = task.operands.iter().zip(&task.kernel.arguments);
        let uses = uses.map(|(operand, argument)| {
            let holder = scheduler.holder(operand, device);
            (scheduler.fetch(operand, holder), argument.written)
        });
        let action = Action {
            task: Some(index),
            device,
            uses: uses.collect(),
            heavy: !matches!(task.kernel.body, Body::Loops(_) | Body::Lookup(_)),
        };
        scheduler.actions.push(action);
    }
    for output in scheduler.outputs.clone() {
        scheduler.fetch(&Operand::Value(output), Device::Cpu);
    }
    let mut buffers: Vec<Buffer> = scheduler.buffers.into_values().collect();
    Timeline {
        constants: scheduler.constants.into_values().collect(),
        levels: levels(scheduler.actions, &mut buffers),
        buffers,
    }
}

/// The values that several devices use.
fn crossing(tasks: &[Task], placement: &Placement) -> HashSet<Value> {
    let uses = tasks.iter().zip(&placement.tasks);
    let uses = uses.flat_map(|(task, device)| task.values().map(move |(value, _)| (value, device)));
    let mut first = HashMap::new();
    uses.filter(|&(value, device)| *first.entry(value).or_insert(device) != device)
        .map(|(value, _)| value)
        .collect()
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
    /// The device whose buffer each value is written to.
    homes: IndexMap<Value, Device>,
    /// The values that the first GPU uses in the host's buffer.
    in_place: HashSet<Value>,
    buffers: IndexMap<(Operand, Device), Buffer>,
    actions: Vec<Action>,
}

impl Scheduler<'_> {
    /// The device in whose buffer a task on `device` uses `operand`.
    fn holder(&self, operand: &Operand, device: Device) -> Device {
        match operand {
            Operand::Value(value) if device == FIRST && self.in_place.contains(value) => {
                Device::Cpu
            }
            _ => device,
        }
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
            self.actions.push(Action {
                task: None,
                device: if device == Device::Cpu {
                    source
                } else {
                    device
                },
                uses: vec![(from, false), (place, true)],
                heavy: false,
            });
        }
        place
    }
}
