//! Leaves only primitives and anchors, each once, and only those that matter.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};

use tensorkiln_ir::{
    DType, Experts, Function, Graph, GraphError, Node, Number, Op, Type, Value, expand,
};

use crate::panel;
use crate::roots::{is_lookup, is_ranking};
use crate::shape::{cache_types, caches, given, readers, storage, viewed};

/// With `panels`, large products of computed tensors stay matmuls too: see [`panel`].
pub(crate) fn simplify(graph: &Graph, panels: bool) -> Result<Graph, GraphError> {
    let mut roles: HashMap<&str, HashSet<_>> = HashMap::new();
    for (cache, role) in graph.nodes.iter().flat_map(|node| caches(graph, node)) {
        if let Some(name) = state_name(graph, cache) {
            roles.entry(name).or_default().insert(role);
        }
    }
    let define = |graph: &Graph| {
        let derived = |node: &Node| matches!(node.op, Op::Derived(_));
        expand(graph, |graph, node| {
            !derived(node) || is_ranking(graph, node)
        })
    };
    let paneled = Cell::new(false);
    let mut expanded = expand(&flatten_weights(define(graph)?), |graph, node| {
        match node.op {
            Op::MatMul if node.operands.len() == 3 => {
                let Node { op, ty, .. } = &graph[node.operands[1]];
                matches!(op, Op::Weight { .. }) && ty.shape[1].bound.is_multiple_of(Experts::UNIT)
            }
            Op::MatMul if panels && panel::suits(graph, node) => {
                paneled.set(true);
                true
            }
            Op::MatMul => is_matrix(&graph[node.operands[1]]),
            // Each role has its own layout, so no state can have two.
            Op::Attention(_) => {
                let alone = |name| roles.get(name).is_some_and(|roles| roles.len() == 1);
                cache_types(graph, node).is_some()
                    && caches(graph, node)
                        .all(|(cache, _)| state_name(graph, cache).is_some_and(alone))
            }
            _ => is_ranking(graph, node),
        }
    })?;
    if paneled.get() {
        expanded = define(&panel::panel(&expanded)?)?;
    }
    let simple = rebuild(&expanded);
    debug_assert_eq!(simple.verify(), Ok(()));
    Ok(simple)
}

/// A weight that is only ever seen as a matrix, as a convolution's filters are, becomes that matrix.
fn flatten_weights(mut graph: Graph) -> Graph {
    let readers = readers(&graph);
    for index in 0..graph.nodes.len() {
        if graph.nodes[index].op == Op::MatMul
            && let Node {
                op: Op::Reshape,
                operands,
                ty,
            } = &graph[graph.nodes[index].operands[1]]
            && let (&[weight], [_, depth]) = (&operands[..], &ty.shape[..])
            && matches!(graph[weight].op, Op::Weight { .. })
            && readers[weight.0] == 1
            && depth.bound.is_multiple_of(graph[weight].ty.dtype.block())
        {
            graph.nodes[weight.0].ty.shape = ty.shape.clone();
            graph.nodes[index].operands[1] = weight;
        }
    }
    graph
}

/// Whether a backend can pack it.
pub(crate) fn is_matrix(node: &Node) -> bool {
    matches!(node.op, Op::Weight { .. }) && node.ty.shape.len() == 2 && node.ty.dtype != DType::I32
}

/// The name of the state that `value` is a version of.
fn state_name(graph: &Graph, value: Value) -> Option<&str> {
    graph[graph.state_of(value)?].op.name()
}

fn live(graph: &Graph) -> Vec<bool> {
    let mut live = vec![false; graph.nodes.len()];
    graph
        .outputs
        .iter()
        .for_each(|(_, value)| live[value.0] = true);
    for (value, node) in graph.iter().rev() {
        live[value.0] |= matches!(
            node.op,
            Op::Input { .. } | Op::State { .. } | Op::Scatter | Op::Recurrence { .. }
        );
        if live[value.0] {
            node.operands
                .iter()
                .for_each(|operand| live[operand.0] = true);
        }
    }
    live
}

/// Drops dead and repeated nodes, and adds a copy wherever a kernel needs memory of its own.
fn rebuild(old: &Graph) -> Graph {
    let mut new = old.emptied();
    let mut renamed = vec![Value(0); old.nodes.len()];
    let mut known: HashMap<Node, Value> = HashMap::new();
    let live = live(old);
    for (value, node) in old.iter().filter(|(value, _)| live[value.0]) {
        let sinks = old.attention(node).and_then(|operands| operands.sinks);
        let mut node = node.clone();
        for (position, operand) in node.operands.iter_mut().enumerate() {
            *operand = renamed[operand.0];
            let copied = match node.op {
                Op::Scatter => position > 0 && new.state_of(viewed(&new, *operand)).is_some(),
                Op::Attention(_) => {
                    (position == 0 || (position == 6 && sinks.is_some()))
                        && new[*operand].ty.dtype != DType::F32
                }
                Op::Recurrence { .. } => position > 2 && new[*operand].ty.dtype != DType::F32,
                _ => false,
            };
            if copied {
                let dtype = new[*operand].ty.dtype.computed();
                *operand = copy(&mut new, *operand, dtype);
            }
        }
        renamed[value.0] = *known
            .entry(node)
            .or_insert_with_key(|node| push_scaled(&mut new, node));
    }
    let mut taken = HashSet::new();
    for (name, value) in &old.outputs {
        let mut value = renamed[value.0];
        let stored = storage(&new, value);
        if given(&new[stored]) || new[stored].op == Op::Scatter || !taken.insert(stored) {
            let dtype = new[value].ty.dtype;
            value = copy(&mut new, value, dtype);
        }
        new.outputs.push((name.clone(), value));
    }
    new
}

/// Adds `node`, times the unit of its weights if it reads them packed.
fn push_scaled(graph: &mut Graph, node: &Node) -> Value {
    let packed = match node.op {
        Op::MatMul => Some(node.operands[1]),
        _ => is_lookup(graph, node).then(|| node.operands[0]),
    };
    let value = push(graph, node.clone());
    let unit = match packed.map(|weight| graph[weight].ty.dtype) {
        Some(DType::Quantized(format)) if format.unit() != 1.0 => format.unit(),
        _ => return value,
    };
    let like = |op, operands| Node {
        op,
        operands,
        ty: node.ty.clone(),
    };
    let values = vec![Number(unit.into())];
    let unit = push(graph, like(Op::Constant { values }, Vec::new()));
    push(graph, like(Op::Map(Function::Mul), vec![value, unit]))
}

fn copy(graph: &mut Graph, value: Value, dtype: DType) -> Value {
    let ty = Type {
        dtype,
        shape: graph[value].ty.shape.clone(),
    };
    push(
        graph,
        Node {
            op: Op::Cast,
            operands: vec![value],
            ty,
        },
    )
}

fn push(graph: &mut Graph, node: Node) -> Value {
    graph.nodes.push(node);
    Value(graph.nodes.len() - 1)
}
