//! Cuts matrices and KV caches that are larger than a GPU's largest buffer into pieces that fit.
//! What cannot be cut is left whole, and placement sends it elsewhere.

use std::collections::HashMap;
use std::ops::Range;

use tensorkiln_ir::{
    Body, Builder, COLUMN, Experts, Expr, Graph, GraphError, Matrix, Op, Recipe, Tensor, Type,
    Value,
};

use crate::shape::caches;
use crate::task::{Operand, Task};

/// A matmul of one part, as tasks that each compute some of its columns from a matrix that `fits`.
pub(crate) fn matmul(task: Task, fits: &dyn Fn(&Matrix) -> bool) -> Vec<Task> {
    let Body::MatMul(matmul) = &task.kernel.body else {
        return vec![task];
    };
    let (slot, columns) = (matmul.parts[0].weights, matmul.parts[0].columns);
    let matrix = match &task.operands[slot] {
        Operand::Constant(Recipe::Packed(matrix)) if !fits(matrix) => matrix,
        _ => return vec![task],
    };
    let narrowed = |kept: Range<usize>| {
        let mut matrix = matrix.clone();
        matrix.columns = matrix.columns / columns * kept.len();
        for rows in &mut matrix.lanes {
            rows.kept = Some((kept.clone(), columns));
        }
        matrix
    };
    let width = (2..=columns.div_ceil(Experts::UNIT))
        .map(|pieces| columns.div_ceil(pieces).next_multiple_of(Experts::UNIT))
        .find(|&width| fits(&narrowed(0..width)));
    let Some(width) = width else {
        return vec![task];
    };
    let piece = |start: usize| {
        let (mut piece, kept) = (task.clone(), start..columns.min(start + width));
        let mut matmul = matmul.clone();
        let (part, exprs) = (&mut matmul.parts[0], &mut piece.kernel.exprs);
        part.columns = kept.len();
        let own = exprs.add(Expr::Variable {
            id: COLUMN,
            bound: kept.len(),
        });
        let column = exprs.add(Expr::Sum {
            terms: vec![(own, 1)],
            offset: start as i64,
        });
        for id in part
            .stores
            .iter_mut()
            .flat_map(|store| [&mut store.index, &mut store.value])
        {
            *id = exprs.import(&task.kernel.exprs, *id, &mut |exprs, expr| match expr {
                Expr::Variable { id: COLUMN, .. } => column,
                other => exprs.add(other),
            });
        }
        piece.kernel.body = Body::MatMul(matmul);
        piece.operands[slot] = Operand::Constant(Recipe::Packed(narrowed(kept)));
        piece
    };
    (0..columns).step_by(width).map(piece).collect()
}

/// `graph` with each cache of more than `limit` bytes as several states, which each have some of
/// its heads and a number after its name. It is `None` if there is none, or one cannot be cut.
pub(crate) fn attention(graph: &Graph, limit: usize) -> Result<Option<Graph>, GraphError> {
    let Some(counts) = piece_counts(graph, limit) else {
        return Ok(None);
    };
    let builder = Builder::like(graph);
    // Each value's pieces. Only the versions of caches have more than one.
    let mut values: Vec<Vec<Tensor<'_>>> = Vec::with_capacity(graph.nodes.len());
    for (value, node) in graph.iter() {
        let operands = Vec::from_iter(node.operands.iter().map(|operand| &values[operand.0]));
        let most = operands.iter().map(|pieces| pieces.len()).max();
        let count = counts.get(&value).copied().or(most).unwrap_or(1);
        let piece = |index: usize| {
            let heads = |whole, axis| share(whole, axis, index, count);
            let mut own =
                Vec::from_iter(operands.iter().map(|pieces| pieces[index % pieces.len()]));
            match &node.op {
                op if count == 1 => return builder.apply(op.clone(), &own, Some(node.ty.clone())),
                Op::State { name } => {
                    let mut shape = node.ty.bounds();
                    shape[2] /= count;
                    return builder
                        .state(&format!("{name}.{index}"), Type::new(node.ty.dtype, shape));
                }
                Op::Scatter => own[2] = heads(own[2], 1),
                _ => {
                    own[0] = heads(own[0], 1);
                    if graph
                        .attention(node)
                        .is_some_and(|named| named.sinks.is_some())
                    {
                        own[6] = heads(own[6], 0);
                    }
                }
            }
            builder.apply(node.op.clone(), &own, None)
        };
        let pieces = (0..count).map(piece);
        let pieces = match node.op {
            Op::Attention(_) => Vec::from_iter(pieces.reduce(|a, b| a.concat(b, 1))),
            _ => pieces.collect(),
        };
        values.push(pieces);
    }
    for (name, value) in &graph.outputs {
        builder.output(name, values[value.0][0]);
    }
    builder.finish().map(Some)
}

fn share(whole: Tensor<'_>, axis: usize, index: usize, count: usize) -> Tensor<'_> {
    let length = whole.dim(axis).bound / count;
    whole.slice(axis, index * length, length)
}

/// The number of pieces of each state that is cut.
fn piece_counts(graph: &Graph, limit: usize) -> Option<HashMap<Value, usize>> {
    let mut counts = HashMap::new();
    for node in &graph.nodes {
        let bytes = caches(graph, node).map(|(cache, _)| graph[cache].ty.bytes());
        let Some(bytes) = bytes.max().filter(|&bytes| bytes > limit) else {
            continue;
        };
        let heads = graph[node.operands[1]].ty.shape[2].bound;
        let count =
            (2..=heads).find(|count| heads.is_multiple_of(*count) && bytes / count <= limit)?;
        for (cache, _) in caches(graph, node) {
            counts.insert(graph.state_of(cache)?, count);
        }
    }
    let count = |value: Value| counts.get(&graph.state_of(value)?);
    let suits = |node: &tensorkiln_ir::Node| {
        let cut = Vec::from_iter(node.operands.iter().filter_map(|&operand| count(operand)));
        match &node.op {
            _ if cut.is_empty() => true,
            Op::Scatter => {
                let rows = node.operands[2];
                count(rows).is_none()
                    && count(node.operands[1]).is_none()
                    && graph[rows].ty.shape.len() == 3
            }
            // The slopes of ALiBi depend on the number of heads.
            Op::Attention(settings) => {
                settings.alibi.is_none()
                    && caches(graph, node).all(|(cache, _)| count(cache) == Some(cut[0]))
            }
            _ => false,
        }
    };
    let hidden = graph
        .outputs
        .iter()
        .all(|&(_, value)| count(value).is_none());
    (!counts.is_empty() && hidden && graph.nodes.iter().all(suits)).then_some(counts)
}
