//! Facts about shapes, and about where values lie in memory.
//!
//! A stored value is row-major. Only its outermost axis may shrink with its symbol; any other
//! symbolic axis is padded to the symbol's bound.

use tensorkiln_ir::{CacheRole, CacheType, CacheTypes, Dim, Extent, Graph, Node, Op, Type, Value};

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

/// How many operands and outputs each value is.
pub(crate) fn readers(graph: &Graph) -> Vec<usize> {
    let mut readers = vec![0; graph.nodes.len()];
    let operands = graph.nodes.iter().flat_map(|node| &node.operands);
    let outputs = graph.outputs.iter().map(|(_, value)| value);
    operands
        .chain(outputs)
        .for_each(|read| readers[read.0] += 1);
    readers
}

/// The value that a chain of views looks at.
pub(crate) fn viewed(graph: &Graph, mut value: Value) -> Value {
    while graph[value].op.is_view() {
        value = graph[value].operands[0];
    }
    value
}

/// What attention reads as its caches. Scales have no role.
pub(crate) fn caches(
    graph: &Graph,
    node: &Node,
) -> impl Iterator<Item = (Value, Option<CacheRole>)> + use<> {
    graph.attention(node).into_iter().flat_map(|operands| {
        let [_, keys, values, ..] = operands.usual;
        let scales = operands.scales.into_iter().flatten();
        [
            (keys, Some(CacheRole::Keys)),
            (values, Some(CacheRole::Values)),
        ]
        .into_iter()
        .chain(scales.map(|scales| (scales, None)))
    })
}

/// The types of attention's caches, if its kernels read them.
pub(crate) fn cache_types(graph: &Graph, node: &Node) -> Option<CacheTypes> {
    let [keys, values] = graph.attention(node)?.caches().map(|(cache, scales)| {
        CacheType::of(&graph[cache].ty, scales.map(|scales| &graph[scales].ty))
    });
    Some(CacheTypes([keys?, values?]))
}

/// Whether a node's elements are in memory without any kernel's help.
pub(crate) fn given(node: &Node) -> bool {
    match &node.op {
        Op::Constant { values } => values.len() > 1,
        op => op.name().is_some(),
    }
}
