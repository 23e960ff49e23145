//! Gives each task a device. Devices are filled in the target's order, so that a model which is
//! split crosses each border once. A task that a device refuses goes to the next. Last, work that
//! is not worth a trip to a GPU stays on the CPU.

use std::collections::{BTreeSet, HashMap, HashSet};

use itertools::Itertools;
use petgraph::unionfind::UnionFind;
use regex_lite::Regex;
use tensorkiln_ir::{Backend, Body, Device, Graph, Op, Plan, Recipe, Target, Value};

use crate::LowerError;
use crate::select::Selector;
use crate::task::{Operand, Task};

pub(crate) struct Placement {
    pub(crate) tasks: Vec<Device>,
    pub(crate) states: HashMap<Value, Device>,
    pub(crate) notes: Vec<String>,
}

impl Placement {
    /// Where a state lives. Inputs, and states that no task uses, are on the host.
    pub(crate) fn state(&self, value: Value) -> Device {
        self.states.get(&value).copied().unwrap_or(Device::Cpu)
    }
}

pub(crate) fn constant_bytes(recipe: &Recipe, backend: &dyn Backend) -> usize {
    match recipe {
        Recipe::Literal(dtype, values) => dtype.bytes(values.len()),
        Recipe::Decoded(_, ty) => ty.dtype.computed().bytes(ty.count()),
        Recipe::Packed(matrix) | Recipe::Blended(matrix, _) => backend.packed_bytes(matrix),
    }
}

pub(crate) fn place(
    graph: &Graph,
    tasks: &[Task],
    target: &Target,
    selector: &mut Selector<'_>,
) -> Result<Placement, LowerError> {
    let mut placement = Placement {
        tasks: vec![Device::Cpu; tasks.len()],
        states: HashMap::new(),
        notes: Vec::new(),
    };
    let mut waiting = units(graph, tasks);
    for (index, gpu) in target.gpus.iter().enumerate() {
        let device = Device::Vulkan(index);
        let mut refusals = BTreeSet::new();
        let mut needs = Vec::new();
        let patterns = gpu.without.iter().map(|text| pattern(text, tasks));
        let patterns = patterns.collect::<Result<Vec<_>, _>>()?;
        for unit in &waiting {
            let excludes =
                |pattern: &&Regex| unit.iter().any(|&task| reads_match(&tasks[task], pattern));
            if let Some(pattern) = patterns.iter().find(excludes) {
                refusals.insert(format!("its weights match `{pattern}`"));
                needs.push(None);
                continue;
            }
            let need = Need::of(
                graph,
                unit.iter().map(|&task| &tasks[task]),
                device,
                gpu.span(),
                selector,
            );
            needs.push(need.map_err(|reason| refusals.insert(reason)).ok());
        }
        placement.notes.extend(
            refusals
                .iter()
                .map(|reason| format!("a kernel is not on {device}: {reason}")),
        );

        let mut queue = Vec::from_iter(waiting.into_iter().zip(needs));
        let scratch = queue
            .iter()
            .filter_map(|(_, need)| Some(need.as_ref()?.scratch));
        let scratch = scratch.max().unwrap_or(0);
        let bytes = |experts: bool| {
            let counted = queue
                .iter()
                .filter(|(unit, _)| experts || !is_sparse(&tasks[unit[0]]));
            let kept = counted
                .flat_map(|(_, need)| need)
                .flat_map(|need| need.kept.iter().copied());
            scratch + HashMap::<_, _>::from_iter(kept).values().sum::<usize>()
        };
        let (total, dense) = (bytes(true), bytes(false));
        // A step reads little of the experts' weights, so they take the room that the rest leaves.
        // But while later GPUs could hold that rest, layers stay whole, which saves a trip for each.
        let later = target.gpus[index + 1..].iter().map(|gpu| gpu.memory);
        if dense >= later.fold(0, usize::saturating_add) {
            queue.sort_by_key(|(unit, _)| is_sparse(&tasks[unit[0]]));
        }
        let (mut room, mut resident) = (gpu.memory.checked_sub(scratch), HashSet::new());
        queue.retain(|(unit, need)| {
            let Some(need) = need else {
                return true;
            };
            // A lookup reads a few rows of a large table, so it is the first to leave.
            if total > gpu.memory && matches!(tasks[unit[0]].kernel.body, Body::Lookup(_)) {
                return true;
            }
            let new = need
                .kept
                .iter()
                .filter(|&&(operand, _)| resident.insert(operand));
            let bytes: usize = new.map(|&(_, bytes)| bytes).sum();
            room = room.and_then(|room| room.checked_sub(bytes));
            unit.iter()
                .filter(|_| room.is_some())
                .for_each(|&task| placement.tasks[task] = device);
            room.is_none()
        });
        waiting = queue.into_iter().map(|(unit, _)| unit).sorted().collect();
        if total > gpu.memory {
            let (total, memory, left) = (
                total.div_ceil(1 << 20),
                gpu.memory >> 20,
                waiting.concat().len(),
            );
            let note = format!(
                "{device} has {memory} MiB of the {total} MiB needed, so {left} of {} kernels run elsewhere",
                tasks.len()
            );
            placement.notes.push(note);
        }
    }
    spare_trips(graph, tasks, target, selector, &mut placement);
    for (task, &device) in tasks.iter().zip(&placement.tasks) {
        placement
            .states
            .extend(states(graph, task).map(|state| (state, device)));
    }
    Ok(placement)
}

/// Whether a token reads only some of its experts. A matrix for each head has the same form.
fn is_sparse(task: &Task) -> bool {
    matches!(&task.kernel.body, Body::MatMul(matmul)
        if matmul.experts.is_some_and(|experts| matmul.rows.factor < experts.count))
}

/// What a submission costs until the host has its results, in barriers.
const TRIP_BARRIERS: u64 = 6;

/// Keeps on the CPU each run of tasks between two of the CPU's, if by the estimates it finishes them
/// in every bucket before an infinitely fast GPU would: a GPU's own speed is often a guess.
fn spare_trips(
    graph: &Graph,
    tasks: &[Task],
    target: &Target,
    selector: &mut Selector<'_>,
    placement: &mut Placement,
) {
    let mut unit_sizes = vec![0; tasks.len()];
    for unit in units(graph, tasks) {
        unit.iter().for_each(|&task| unit_sizes[task] = unit.len());
    }
    let on_cpu = (0..tasks.len()).filter(|&task| placement.tasks[task] == Device::Cpu);
    let mut spared = 0;
    for pair in Vec::from_iter(on_cpu).windows(2) {
        let run = pair[0] + 1..pair[1];
        let Device::Vulkan(gpu) = placement.tasks[run.start] else {
            continue;
        };
        let trip = (TRIP_BARRIERS + run.len() as u64) * target.gpus[gpu].barrier_nanoseconds;
        let slowest = |task: usize| {
            let fitted = selector.fit(&tasks[task].kernel, Device::Cpu).ok()?;
            let times = fitted.iter().map(|selected| selected.config.nanoseconds);
            times.max().filter(|_| unit_sizes[task] == 1)
        };
        if run
            .clone()
            .map(slowest)
            .sum::<Option<u64>>()
            .is_some_and(|time| time < trip)
        {
            spared += run.len();
            placement.tasks[run].fill(Device::Cpu);
        }
    }
    if spared > 0 {
        let note = format!("{spared} kernels take less time on the CPU than a trip to a GPU");
        placement.notes.push(note);
    }
}

fn reads_match(task: &Task, pattern: &Regex) -> bool {
    task.operands.iter().any(|operand| match operand {
        Operand::Constant(Recipe::Decoded(name, _)) => pattern.is_match(name),
        Operand::Constant(Recipe::Packed(matrix)) => matrix
            .lanes
            .iter()
            .any(|rows| pattern.is_match(&rows.weight)),
        _ => false,
    })
}

fn pattern(text: &str, tasks: &[Task]) -> Result<Regex, LowerError> {
    let refuse = |reason: String| LowerError::Pattern(text.into(), reason);
    let pattern = Regex::new(text).map_err(|error| refuse(error.to_string()))?;
    match tasks.iter().any(|task| reads_match(task, &pattern)) {
        true => Ok(pattern),
        false => Err(refuse("no weight's name matches it".into())),
    }
}

fn states(graph: &Graph, task: &Task) -> impl Iterator<Item = Value> {
    task.values()
        .map(|(value, _)| value)
        .filter(|&value| matches!(graph[value].op, Op::State { .. }))
}

/// The tasks in groups that share a device because they share a state, or write one value.
fn units(graph: &Graph, tasks: &[Task]) -> Vec<Vec<usize>> {
    let mut sets = UnionFind::new(tasks.len());
    let mut first_user = HashMap::new();
    for (index, task) in tasks.iter().enumerate() {
        let written = task
            .values()
            .filter_map(|(value, written)| written.then_some(value));
        for value in states(graph, task).chain(written) {
            sets.union(*first_user.entry(value).or_insert(index), index);
        }
    }
    let mut units: indexmap::IndexMap<usize, Vec<usize>> = Default::default();
    (0..tasks.len()).for_each(|task| units.entry(sets.find(task)).or_default().push(task));
    units.into_values().collect()
}

/// The memory that some tasks take on a GPU.
struct Need<'t> {
    /// Constants and states, with their sizes.
    kept: Vec<(&'t Operand, usize)>,
    /// An estimate: what one task uses, and as much again for what is live across it.
    scratch: usize,
}

impl<'t> Need<'t> {
    fn of(
        graph: &Graph,
        tasks: impl Iterator<Item = &'t Task>,
        device: Device,
        max_buffer: usize,
        selector: &mut Selector<'_>,
    ) -> Result<Self, String> {
        let mut need = Need {
            kept: Vec::new(),
            scratch: 0,
        };
        let mut largest = 0;
        for task in tasks {
            let fitted = selector
                .fit(&task.kernel, device)
                .map_err(|refusal| refusal.0)?;
            let mut scratch = fitted
                .iter()
                .map(|selected| selected.config.workspace_bytes)
                .max()
                .unwrap_or(0);
            largest = largest.max(scratch);
            for operand in &task.operands {
                let (bytes, kept) = match operand {
                    Operand::Constant(recipe) => {
                        (constant_bytes(recipe, &*selector.backends[&device]), true)
                    }
                    &Operand::Value(value) => {
                        (graph[value].ty.bytes(), graph.state_of(value).is_some())
                    }
                };
                let bytes = bytes.next_multiple_of(Plan::ALIGNMENT);
                largest = largest.max(bytes);
                if kept {
                    need.kept.push((operand, bytes))
                } else {
                    scratch += bytes
                }
            }
            need.scratch = need.scratch.max(2 * scratch);
        }
        if largest > max_buffer {
            return Err(format!(
                "needs a buffer of {} KiB, and the largest has {} KiB",
                largest >> 10,
                max_buffer >> 10
            ));
        }
        Ok(need)
    }
}
