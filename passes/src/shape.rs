//! Facts about shapes, and about where values lie in memory.
//!
//! A stored value is row-major. Only its outermost axis may shrink with its symbol; any other
//! symbolic axis is padded to the symbol's bound.

use tensorkiln_ir::{Dim, Extent, Graph, Node, Op, Type, Value};

/// The position of the outermost axis that is not a fixed 1, or the rank.
pub(crate) fn outermost(shape: &[Dim]) -> usize {
    shape.iter().take_while(|&&dim| dim == 1.into()).count()
}

/// The number of elements, padding included.
pub(crate) fn extent(shape: &[Dim]) -> Extent {
    let shape = &shape[outermost(shape)..];
    let symbol = shape.first().and_then(|dim| dim.symbol);
    Extent {
        symbol,
        factor: count(&shape[usize::from(symbol.is_some())..]),
    }
}

pub(crate) fn count(shape: &[Dim]) -> usize {
    shape.iter().map(|dim| dim.bound).product()
}

pub(crate) fn bytes(ty: &Type) -> Extent {
    let elements = extent(&ty.shape);
    Extent {
        factor: ty.dtype.bytes(elements.factor),
        ..elements
    }
}

/// The value whose memory `value` shares: a reshape moves nothing.
pub(crate) fn storage(graph: &Graph, mut value: Value) -> Value {
    while let Node {
        op: Op::Reshape,
        operands,
        ty,
    } = &graph[value]
        && graph[operands[0]].ty.dtype == ty.dtype
    {
        value = operands[0];
    }
    value
}

/// The value that a chain of views looks at.
pub(crate) fn viewed(graph: &Graph, mut value: Value) -> Value {
    while graph[value].op.is_view() {
        value = graph[value].operands[0];
    }
    value
}

/// Whether a node's elements are in memory without any kernel's help.
pub(crate) fn given(node: &Node) -> bool {
    match &node.op {
        Op::Constant { values } => values.len() > 1,
        op => op.name().is_some(),
    }
}
