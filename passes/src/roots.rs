//! Chooses the roots: the values that a kernel stores. Any other value is computed inside the
//! kernel that reads it. `fuse` adds more where it finds that it must.

use std::collections::BTreeSet;

use tensorkiln_ir::{DType, Derived, Function, Graph, Node, Op, Type, Value};

use crate::shape::{count, given, storage, viewed};
use crate::simplify::is_matrix;

/// The longest chain of ops in one kernel.
const MAX_DEPTH: usize = 64;
/// The most buffers that one expression reads, which leaves arguments for a matmul.
const MAX_LEAVES: usize = 8;
/// A value that is this many additions or products from the inputs is cheaper than a barrier.
const CHEAP_OPS: usize = 2;
/// A reduction is short beside a row that is this many times as long.
const SHORT: usize = 4;
/// The longest row in which a top-k compares all pairs.
const MAX_RANKED: usize = 512;

#[derive(Clone)]
pub(crate) struct Roots<'g> {
    graph: &'g Graph,
    marked: Vec<bool>,
}

impl Roots<'_> {
    pub(crate) fn contains(&self, value: Value) -> bool {
        self.marked[value.0]
    }

    /// Whether a kernel can load it.
    pub(crate) fn stored(&self, value: Value) -> bool {
        let value = storage(self.graph, value);
        self.contains(value) || given(&self.graph[value])
    }

    /// Has `value` stored, and says whether that is new.
    pub(crate) fn insert(&mut self, value: Value) -> bool {
        let new = !self.stored(value);
        self.marked[storage(self.graph, value).0] |= new;
        new
    }
}

pub(crate) fn is_lookup(graph: &Graph, node: &Node) -> bool {
    node.op == Op::Gather && is_matrix(&graph[node.operands[0]])
}

/// Whether it is a top-k of so few floats that each can count its betters, and so find its place.
pub(crate) fn is_ranking(graph: &Graph, node: &Node) -> bool {
    let few =
        |ty: &Type| ty.dtype != DType::I32 && count(&ty.shape[ty.shape.len() - 1..]) <= MAX_RANKED;
    matches!(node.op, Op::Derived(Derived::TopK { .. })) && few(&graph[node.operands[0]].ty)
}

pub(crate) fn choose(graph: &Graph, fuse: bool) -> Roots<'_> {
    let mut roots = Roots {
        graph,
        marked: vec![false; graph.nodes.len()],
    };
    let mut users = vec![Vec::new(); graph.nodes.len()];
    for (value, node) in graph.iter() {
        node.operands
            .iter()
            .for_each(|operand| users[operand.0].push(value));
    }
    let cheap = cheap(graph);
    required(&mut roots, &users, &cheap);
    if fuse {
        shared(&mut roots, &users, &cheap);
        // Cuts make values shared, such as a residual sum. With those stored, few cuts are needed.
        let mut trial = roots.clone();
        cuts(&mut trial, &users);
        let cut = trial.clone();
        shared(&mut trial, &users, &cheap);
        for (value, _) in graph.iter() {
            roots.marked[value.0] |= trial.contains(value) && !cut.contains(value);
        }
        cuts(&mut roots, &users);
        shared(&mut roots, &users, &cheap);
    } else {
        for (value, node) in graph.iter() {
            if !node.op.is_view() && !node.operands.is_empty() {
                roots.insert(value);
            }
        }
    }
    roots
}

/// Which values are so cheap that each reader computes them for itself.
fn cheap(graph: &Graph) -> Vec<bool> {
    let mut ops: Vec<usize> = Vec::with_capacity(graph.nodes.len());
    for node in &graph.nodes {
        let own = match node.op {
            Op::Cast | Op::Map(Function::Add | Function::Sub | Function::Mul) => 1,
            _ if node.op.is_view() || node.operands.is_empty() => 0,
            _ => usize::MAX,
        };
        ops.push(
            node.operands
                .iter()
                .fold(own, |total, operand| total.saturating_add(ops[operand.0])),
        );
    }
    ops.into_iter().map(|count| count <= CHEAP_OPS).collect()
}

/// Results, anchors and their buffers, and values that a reader would compute many times.
fn required(roots: &mut Roots<'_>, users: &[Vec<Value>], cheap: &[bool]) {
    let graph = roots.graph;
    let replaces = |version: Value| {
        let scatters =
            |user: &Value| graph[*user].op == Op::Scatter && graph[*user].operands[0] == version;
        matches!(graph[version].op, Op::State { .. } | Op::Scatter)
            && users[version.0].iter().any(scatters)
    };
    let mut needed: Vec<Value> = graph.outputs.iter().map(|&(_, value)| value).collect();
    for (value, node) in graph.iter() {
        needed.extend(
            node.operands
                .iter()
                .skip(1)
                .filter(|_| node.op == Op::MatMul),
        );
        match (&node.op, &node.operands[..]) {
            (Op::Attention(_) | Op::Recurrence { .. } | Op::Derived(_), operands) => {
                needed.extend(operands.iter().chain([&value]));
            }
            (Op::Gather, &[_, indices]) if is_lookup(graph, node) => {
                needed.extend([value, indices])
            }
            // The windows of a convolution repeat their input.
            (Op::Gather, &[table, _])
                if let source = viewed(graph, table)
                    && node.ty.count() > graph[table].ty.count()
                    && !matches!(graph[source].op, Op::Gather)
                    && graph.state_of(source).is_none()
                    && !cheap[source.0] =>
            {
                needed.push(source)
            }
            (Op::Scatter, _) => needed.push(value),
            (Op::Broadcast, _)
                if users[value.0]
                    .iter()
                    .all(|&user| graph[user].op == Op::MatMul) => {}
            // Repeats along a row cost nothing, since backends compute them once for the row.
            (Op::Broadcast, &[operand]) => {
                let source = viewed(graph, operand);
                let by_column = graph[operand]
                    .ty
                    .shape
                    .last()
                    .is_some_and(|dim| dim.bound > 1);
                let repeats = node.ty.count() > graph[operand].ty.count();
                needed.extend((by_column && repeats && !cheap[source.0]).then_some(source));
            }
            (op, _) if op.is_view() => {}
            // Fusing would move this read past the scatter that replaces what it reads.
            (_, operands)
                if operands
                    .iter()
                    .any(|&operand| replaces(viewed(graph, operand))) =>
            {
                needed.push(value)
            }
            _ => {}
        }
    }
    for value in needed {
        roots.insert(value);
    }
}

/// The kernel that computes a value.
#[derive(Clone, Copy, PartialEq)]
enum Group {
    Root(Value),
    /// The prologues of matmuls, which each compute their input for next to nothing.
    Prologue,
    Several,
}

/// Whether it is a fused projection, whose slices each take their own rows of its weights.
fn sliced(graph: &Graph, users: &[Vec<Value>], value: Value) -> bool {
    let (node, users) = (
        &graph[value],
        users[value.0].iter().map(|&user| &graph[user]),
    );
    let last = node.ty.shape.len().saturating_sub(1);
    let slice = |user: &Node| matches!(user.op, Op::Slice { axis, .. } if axis == last);
    let taken: usize = users.clone().map(|user| user.ty.count()).sum();
    node.op == Op::MatMul && users.clone().all(slice) && taken <= node.ty.count()
}

/// Values that more than one kernel reads.
fn shared(roots: &mut Roots<'_>, users: &[Vec<Value>], cheap: &[bool]) {
    let graph = roots.graph;
    let mut groups: Vec<Option<Group>> = vec![None; graph.nodes.len()];
    for (value, node) in graph.iter().rev() {
        if groups[value.0] == Some(Group::Several)
            && !(node.op.is_view() || cheap[value.0] || sliced(graph, users, value))
        {
            roots.insert(value);
        }
        let group = match node.op {
            Op::MatMul => Some(Group::Prologue),
            _ if roots.contains(value) => Some(Group::Root(value)),
            _ => groups[value.0],
        };
        for operand in &node.operands {
            let known = &mut groups[operand.0];
            *known = if known.is_none() || *known == group {
                group
            } else {
                Some(Group::Several)
            };
        }
    }
}

/// What a kernel takes in by computing a value.
#[derive(Clone, Default)]
struct Reach {
    depth: usize,
    leaves: BTreeSet<Value>,
    matmul: bool,
    /// The length of its longest reduction.
    reduction: Option<usize>,
}

/// Ends an epilogue where it cannot go on, and an expression where it grows too large.
fn cuts(roots: &mut Roots<'_>, users: &[Vec<Value>]) {
    let graph = roots.graph;
    // Whether a value goes into a reduction of the kernel that computes it.
    let mut reduced = vec![false; graph.nodes.len()];
    let mut reduces = reduced.clone();
    for (value, node) in graph.iter().rev() {
        reduced[value.0] = users[value.0].iter().any(|user| reduces[user.0]);
        let passes = reduced[value.0] && node.op != Op::MatMul && !roots.contains(value);
        reduces[value.0] = passes || matches!(node.op, Op::Reduce { .. });
    }

    let mut reaches: Vec<Reach> = Vec::with_capacity(graph.nodes.len());
    for (value, node) in graph.iter() {
        let width = |value: Value| graph[value].ty.shape.last().map_or(1, |dim| dim.bound);
        let mut reach = Reach {
            reduction: matches!(node.op, Op::Reduce { .. }).then(|| width(node.operands[0])),
            ..Reach::default()
        };
        for &operand in &node.operands {
            let below = &reaches[operand.0];
            let epilogue = below.matmul && below.reduction.is_none();
            let large =
                below.depth >= MAX_DEPTH || reach.leaves.union(&below.leaves).count() >= MAX_LEAVES;
            let forks = reduced[operand.0] && users[operand.0].iter().any(|user| !reduces[user.0]);
            // Joined results of reductions are a stage of a longer one.
            let stage = matches!(graph[operand].op, Op::Concat { .. })
                && below.reduction.is_some()
                && reduced[operand.0];
            if stage || (large && below.depth > 1) || (epilogue && (forks || node.op == Op::MatMul))
            {
                roots.insert(if sliced(graph, users, operand) {
                    value
                } else {
                    operand
                });
            }
            // A reduction along other rows than its reader's is stored, and so is ready beforehand.
            let apart = below.reduction.is_some_and(|length| match node.op {
                Op::Broadcast => width(operand) == 1 && SHORT * length <= width(value),
                _ => reduced[operand.0] && ![1, length].contains(&width(operand)),
            });
            if apart {
                roots.insert(viewed(graph, operand));
            }
            if roots.stored(operand) {
                reach.leaves.insert(storage(graph, operand));
                continue;
            }
            reach.leaves.extend(&below.leaves);
            reach.depth = reach.depth.max(below.depth + 1);
            reach.matmul |= below.matmul;
            reach.reduction = reach.reduction.max(below.reduction);
        }
        if node.op == Op::MatMul {
            reach = Reach {
                matmul: true,
                ..Reach::default()
            };
        }
        debug_assert_eq!(reaches.len(), value.0);
        reaches.push(reach);
    }
}
