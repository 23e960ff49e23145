//! Products of two computed tensors, for the CPU's matmul kernel in place of a loop nest.
//!
//! A kernel of its own copies the second operand into the layout of packed `f32` weights, and each
//! matrix of its batch is an expert. The result only looks like a graph: that operand has the shape
//! `[experts, columns, depth]`, but its elements are in the order of panels.

use tensorkiln_ir::panels::PANEL;
use tensorkiln_ir::{DType, Derived, Dim, Experts, Graph, GraphError, Node, Op, Tensor, rewrite};

use crate::shape::count;
use crate::simplify::is_matrix;

/// With fewer rows for a matrix, fewer columns or less depth, the copy costs what the kernel saves.
const LEAST: usize = 16;

/// Whether it is a product that gains by this.
pub(crate) fn suits(graph: &Graph, node: &Node) -> bool {
    let (Op::MatMul, &[_, second]) = (&node.op, &node.operands[..]) else {
        return false;
    };
    let shape = &graph[second].ty.shape;
    let [ref batch @ .., columns, depth] = shape[..] else {
        return false;
    };
    let rows = node.ty.count() / columns.bound / count(batch);
    let padded = columns.bound.next_multiple_of(Experts::UNIT);
    let largest = count(batch) * padded * rows.max(depth.bound);
    !is_matrix(&graph[second])
        && i32::try_from(largest).is_ok()
        && shape.iter().all(|dim| dim.symbol.is_none())
        && rows.min(columns.bound).min(depth.bound) >= LEAST
}

/// Rewrites each product that [`suits`].
pub(crate) fn panel(graph: &Graph) -> Result<Graph, GraphError> {
    rewrite(graph, |node, operands| {
        suits(graph, node).then(|| product(operands[0], operands[1], &node.ty.shape))
    })
}

fn product<'g>(x: Tensor<'g>, w: Tensor<'g>, result: &[Dim]) -> Tensor<'g> {
    let (shape, rows) = (w.shape(), &result[..result.len() - 1]);
    let (batch, axis) = (&shape[..shape.len() - 2], shape.len() - 2);
    let (experts, columns, depth) = (count(batch), shape[axis].bound, w.width().bound);
    let padded = columns.next_multiple_of(Experts::UNIT);
    let (before, after) = (0, padded - columns);
    let panels = (w.cast(DType::F32))
        .apply(Derived::Pad {
            axis,
            before,
            after,
        })
        .reshape([experts * padded / PANEL, PANEL, depth])
        .permute(&[0, 2, 1]);
    let y = if batch.is_empty() {
        x.matmul(panels.reshape([padded, depth]))
    } else {
        let numbers = x
            .builder()
            .iota(experts)
            .reshape([batch, &[1.into()]].concat());
        let chosen = numbers.broadcast(rows.to_vec());
        x.expert_matmul(panels.reshape([experts, padded, depth]), chosen)
    };
    y.slice(rows.len(), 0, columns)
}
