//! Lowers a tensorkiln [`Graph`] to a [`Plan`]. No pass knows a model, or touches a device.
//!
//! | file | job |
//! |---|---|
//! | `simplify` | composite ops become primitives; repeated and dead nodes go |
//! | `winograd` | takes fewer products for convolutions of three taps |
//! | `panel` | packs the second operand of a batched matmul as if it were weights |
//! | `roots` | chooses the values that are stored; all others are computed where they are read |
//! | `fuse`, `element` | a kernel for each root, with the expression of one element |
//! | `split` | cuts matrices and KV caches that are too large for one buffer |
//! | `merge` | joins kernels that can run side by side |
//! | `select` | asks the backends how to run each distinct kernel |
//! | `place` | gives each kernel a device |
//! | `schedule` | gives values their buffers, and adds transfers |
//! | `turns` | orders the devices' work, and finds the barriers and the waits from the hazards |
//! | `allocate`, `arena` | gives scratch buffers their offsets, from live ranges |
//! | `task`, `shape` | what the passes hand each other, and facts about shapes |
#![forbid(unsafe_code)]

mod allocate;
mod arena;
mod element;
mod fuse;
mod merge;
mod panel;
mod place;
mod roots;
mod schedule;
mod select;
mod shape;
mod simplify;
mod split;
mod task;
mod turns;
mod winograd;

use std::collections::{BTreeMap, BTreeSet, HashSet};

use tensorkiln_ir::{
    Backend, Bucket, Device, Graph, GraphError, Matrix, Op, Plan, Port, Target, Value,
};

/// The backend of each of a target's devices.
pub type Backends = BTreeMap<Device, Box<dyn Backend>>;

/// How a graph is lowered.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Options {
    /// A schedule is made for each. With none, there is one for the symbols' bounds.
    pub buckets: Vec<Bucket>,
    /// Without it, each primitive is a kernel of its own. That is for finding faults.
    pub fuse: bool,
}

impl Default for Options {
    fn default() -> Self {
        Options {
            buckets: Vec::new(),
            fuse: true,
        }
    }
}

/// Why a graph cannot be lowered.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LowerError {
    /// The graph breaks a rule.
    #[error(transparent)]
    Graph(#[from] GraphError),
    /// A bucket does not match the graph's symbols.
    #[error("the bucket {0:?} needs a bound for each symbol, from 1 to the symbol's own")]
    Bucket(Vec<usize>),
    /// An entry of [`Gpu::without`](tensorkiln_ir::Gpu) is no regular expression, or matches nothing.
    #[error("the pattern `{0}` for placing weights: {1}")]
    Pattern(String, String),
    /// Every device refused a kernel.
    #[error("no device can run a kernel: {0}")]
    Refused(String),
}

/// Runs all passes.
pub fn lower(
    graph: &Graph,
    target: &Target,
    backends: &Backends,
    options: &Options,
) -> Result<Plan, LowerError> {
    graph.verify()?;
    let buckets = buckets(graph, options)?;
    let smallest = (target.gpus.iter().enumerate()).min_by_key(|(_, gpu)| gpu.span());
    let limit = smallest.map_or(usize::MAX, |(_, gpu)| gpu.span());
    let fits = |matrix: &Matrix| {
        smallest.is_none_or(|(gpu, _)| backends[&Device::Vulkan(gpu)].packed_bytes(matrix) <= limit)
    };
    let (rewritten, filters) = match target.gpus.is_empty() {
        true => winograd::winograd(graph)?,
        false => (split::attention(graph, limit)?, Default::default()),
    };
    let graph = &simplify::simplify(rewritten.as_ref().unwrap_or(graph), target.gpus.is_empty())?;
    let tasks_with = |home: &dyn Fn(Value) -> Device| {
        let strides = fuse::cache_strides(graph, |state, role| {
            backends[&home(state)].cache_order(role)
        });
        let tasks = fuse::fuse(graph, roots::choose(graph, options.fuse), &strides);
        let tasks = Vec::from_iter(
            tasks
                .into_iter()
                .flat_map(|task| split::matmul(task, &fits)),
        );
        if options.fuse {
            merge::merge(tasks)
        } else {
            tasks
        }
    };

    // A cache's layout depends on its device, but placement does not depend on the layout.
    let first = target.devices().next().unwrap_or(Device::Cpu);
    let mut selector = select::Selector::new(backends, &buckets);
    let mut tasks = tasks_with(&|_| first);
    let placement = place::place(graph, &tasks, target, &mut selector)?;
    if placement.states.values().any(|&device| device != first) {
        tasks = tasks_with(&|state| placement.state(state));
    }

    let ports = |wanted: fn(&Op) -> bool| {
        let nodes = graph.iter().filter(|(_, node)| wanted(&node.op));
        let port = |(value, node): (Value, &tensorkiln_ir::Node)| Port {
            name: node.op.name().unwrap_or_default().into(),
            ty: node.ty.clone(),
            device: placement.state(value),
        };
        nodes.map(port).collect()
    };
    let output = |(name, value): &(String, Value)| Port {
        name: name.clone(),
        ty: graph[*value].ty.clone(),
        device: Device::Cpu,
    };
    let timeline = schedule::schedule(graph, &tasks, &placement, target, backends);
    let choices = tasks
        .iter()
        .zip(&placement.tasks)
        .map(|(task, &device)| selector.select(&task.kernel, device));
    let choices = choices
        .collect::<Result<Vec<_>, _>>()
        .map_err(|refusal| LowerError::Refused(refusal.0))?;
    let kernels = selector.finish();
    let schedules = buckets.iter().enumerate().map(|(index, bucket)| {
        allocate::allocate(&timeline, target, bucket, |task| {
            (choices[task][index], &kernels[choices[task][index]].config)
        })
    });
    Ok(Plan {
        target: target.clone(),
        symbols: graph.symbols.clone(),
        inputs: ports(|op| matches!(op, Op::Input { .. })),
        outputs: graph.outputs.iter().map(output).collect(),
        states: ports(|op| matches!(op, Op::State { .. })),
        schedules: schedules.collect(),
        constants: filters.blend(timeline.constants),
        kernels,
        notes: placement.notes,
    })
}

/// `graph` with an output for each value that a kernel stores or puts into a state, where an
/// output can hold it.
pub fn exposed(graph: &Graph) -> Result<Graph, LowerError> {
    graph.verify()?;
    let mut graph = simplify::simplify(graph, false)?;
    let strides = fuse::cache_strides(&graph, |_, _| [0, 1, 2, 3]);
    let tasks = fuse::fuse(&graph, roots::choose(&graph, true), &strides);
    let known: HashSet<Value> = graph
        .outputs
        .iter()
        .map(|&(_, value)| shape::storage(&graph, value))
        .collect();
    let suits = |&value: &Value| {
        graph[value].ty.has_fixed_rows()
            && graph.state_of(value).is_none()
            && !known.contains(&value)
    };
    let written = tasks
        .iter()
        .flat_map(task::Task::values)
        .filter_map(|(value, written)| written.then_some(value));
    let scatters = graph.nodes.iter().filter(|node| node.op == Op::Scatter);
    let rows = scatters.map(|node| shape::storage(&graph, node.operands[2]));
    let values = BTreeSet::from_iter(written.chain(rows).filter(suits));
    let outputs = values
        .into_iter()
        .map(|value| (format!("%{}", value.0), value));
    graph.outputs.extend(outputs);
    Ok(graph)
}

fn buckets(graph: &Graph, options: &Options) -> Result<Vec<Bucket>, LowerError> {
    let bounds: Vec<usize> = graph.symbols.iter().map(|symbol| symbol.bound).collect();
    for Bucket(bucket) in &options.buckets {
        let within = bucket
            .iter()
            .zip(&bounds)
            .all(|(length, &bound)| (1..=bound).contains(length));
        if !within || bucket.len() != bounds.len() {
            return Err(LowerError::Bucket(bucket.clone()));
        }
    }
    Ok(if options.buckets.is_empty() {
        vec![Bucket(bounds)]
    } else {
        options.buckets.clone()
    })
}
