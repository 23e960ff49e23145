//! Each composite op in terms of simpler ones. This is its definition: the interpreter and the
//! generic kernels both run it.

use std::f64::consts::FRAC_2_PI;

use crate::infer::MAX_ELEMENTS;
use crate::{
    Attention, AttentionOperands, Builder, CacheType, DType, Derived, Function, Graph, GraphError,
    Node, Op, Pairing, Reducer, Tensor,
};

/// Rewrites `graph` in primitives, leaving the nodes for which `keep` holds.
pub fn expand(graph: &Graph, keep: impl Fn(&Graph, &Node) -> bool) -> Result<Graph, GraphError> {
    let mut graph = graph.clone();
    loop {
        let mut changed = false;
        let expanded = rewrite(&graph, |node, operands| {
            let tensor = (!keep(&graph, node)).then(|| definition(&node.op, operands))??;
            changed = true;
            Some(tensor)
        })?;
        if !changed {
            return Ok(graph);
        }
        graph = expanded;
    }
}

/// A copy of `graph`, with what `replace` makes of a node and its new operands in place of that node.
pub fn rewrite(
    graph: &Graph,
    mut replace: impl for<'g> FnMut(&Node, &[Tensor<'g>]) -> Option<Tensor<'g>>,
) -> Result<Graph, GraphError> {
    let builder = Builder::like(graph);
    let mut tensors: Vec<Tensor<'_>> = Vec::with_capacity(graph.nodes.len());
    for node in &graph.nodes {
        let operands: Vec<Tensor<'_>> = node.operands.iter().map(|v| tensors[v.0]).collect();
        let copy = || builder.apply(node.op.clone(), &operands, Some(node.ty.clone()));
        tensors.push(replace(node, &operands).unwrap_or_else(copy));
    }
    for (name, value) in &graph.outputs {
        builder.output(name, tensors[value.0]);
    }
    builder.finish()
}

fn definition<'g>(op: &Op, operands: &[Tensor<'g>]) -> Option<Tensor<'g>> {
    let &x = operands.first()?;
    Some(match *op {
        Op::MatMul if operands.len() == 3 => {
            let rows = x.unsqueeze(x.shape().len() - 1);
            rows.matmul(operands[1].gather(operands[2])).join_heads()
        }
        Op::MatMul => matmul(x, operands[1]),
        Op::RmsNorm { epsilon } => x * (1.0 / (mean(x * x) + epsilon.0).sqrt()),
        Op::LayerNorm { epsilon } => (x - mean(x)).rms_norm(epsilon.0),
        Op::Softmax => softmax(x),
        Op::Argmax => argmax(x),
        Op::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Op::Silu => x / (1.0 + (-x).exp()),
        Op::Tanh => 1.0 - 2.0 / ((x * 2.0).exp() + 1.0),
        Op::Gelu => gelu(x),
        Op::GeluTanh => x * (x * (x * x * 0.044715 + 1.0) * (2.0 * FRAC_2_PI.sqrt())).sigmoid(),
        Op::Rope { pairing } => rope(pairing, x, operands[1], operands[2]),
        Op::Attention(settings) => attention(
            settings,
            AttentionOperands::new(operands, |x| x.ty().dtype)?,
        ),
        Op::Derived(ref derived) => derived.define(operands).ok()?,
        _ => return None,
    })
}

fn mean(x: Tensor<'_>) -> Tensor<'_> {
    x.reduce(Reducer::Sum) / x.width().bound as f64
}

fn matmul<'g>(x: Tensor<'g>, w: Tensor<'g>) -> Tensor<'g> {
    // The products are a tensor, though nothing stores it, so too many are summed in two halves.
    let (depth, columns) = (x.width(), w.dim(w.shape().len() - 2).bound);
    let tensors = x
        .ty()
        .count()
        .saturating_mul(columns)
        .div_ceil(MAX_ELEMENTS);
    if (2..=256).contains(&tensors) && depth.symbol.is_none() && depth.bound > 1 {
        let part = |start, length: usize| {
            let [x, w] = [x, w].map(|side| side.slice(side.shape().len() - 1, start, length));
            matmul(x, w)
        };
        let half = depth.bound / 2;
        return part(0, half) + part(half, depth.bound - half);
    }
    let w = if w.shape().len() > 2 {
        w.unsqueeze(w.shape().len() - 2)
    } else {
        w
    };
    (x.unsqueeze(x.shape().len() - 1) * w)
        .reduce(Reducer::Sum)
        .reshape_last(1, &[])
}

fn softmax(x: Tensor<'_>) -> Tensor<'_> {
    // The two floors only act on a row that is masked entirely: any other sums to at least 1.
    let top = x.reduce(Reducer::Max).at_least(f32::MIN.into());
    let weights = (x - top).exp();
    weights * (1.0 / weights.reduce(Reducer::Sum).at_least(1.0))
}

fn argmax(x: Tensor<'_>) -> Tensor<'_> {
    let width = x.width();
    let first_of_largest = |values, indices| first_of_largest(values, indices, width.bound);
    let indices = x.builder().iota(width).cast(DType::F32);
    // A long row is searched in pieces first, so that many threads share it.
    let pieces = (2..=256)
        .rev()
        .find(|&pieces| width.bound.is_multiple_of(pieces));
    let first = match pieces.filter(|_| width.bound > 4096 && width.symbol.is_none()) {
        Some(pieces) => {
            let [x, indices] = [x, indices].map(|t| t.heads(width.bound / pieces));
            let (largest, first) = first_of_largest(x, indices);
            let both = largest.concat(first, largest.shape().len() - 1);
            let [largest, first] = [0, 1].map(|i| both.slice(both.shape().len() - 1, i, 1));
            first_of_largest(largest.join_heads(), first.join_heads()).1
        }
        None => first_of_largest(x, indices).1,
    };
    first.reshape_last(1, &[]).cast(DType::I32)
}

/// The largest of `values`, and the lowest of the `indices` that hold it.
fn first_of_largest<'g>(
    values: Tensor<'g>,
    indices: Tensor<'g>,
    count: usize,
) -> (Tensor<'g>, Tensor<'g>) {
    let largest = values.reduce(Reducer::Max);
    let last = indices.scalar(count as f64 - 1.0);
    let candidates = values
        .map(Function::Equal, &[largest])
        .select(indices, last);
    (largest, -(-candidates).reduce(Reducer::Max))
}

/// The normal distribution's tail is `1 / (2 p(|x|)^8)`, which needs no exponential. The polynomial
/// is a minimax fit, with which the result is within 7e-8.
fn gelu(x: Tensor<'_>) -> Tensor<'_> {
    let terms = [
        -1.35211258e-5,
        8.12153272e-5,
        1.54047455e-4,
        9.19589082e-4,
        8.63869764e-3,
        4.47711586e-2,
        9.97348865e-2,
    ];
    let size = x.abs();
    let series = (terms.into_iter()).fold(size * 2.67781657e-6, |sum, term| (sum + term) * size);
    let tail = 0.5 / (0..3).fold(series + 1.0, |power, _| power * power);
    x * x
        .map(Function::Less, &[x.scalar(0.0)])
        .select(tail, 1.0 - tail)
}

fn rope<'g>(pairing: Pairing, x: Tensor<'g>, cos: Tensor<'g>, sin: Tensor<'g>) -> Tensor<'g> {
    let (pairs, size) = (cos.width().bound, x.width().bound);
    let (split, axis) = match pairing {
        Pairing::Adjacent => ([pairs, 2], 3),
        Pairing::Halves => ([2, pairs], 2),
    };
    let paired = x.slice(2, 0, 2 * pairs).reshape_last(1, &split);
    let [a, b] = [0, 1].map(|half| paired.slice(axis, half, 1));
    let [cos, sin] = [cos, sin].map(|angles| angles.unsqueeze(1).unsqueeze(axis));
    let turned = (a * cos - b * sin)
        .concat(a * sin + b * cos, axis)
        .join_heads();
    match size - 2 * pairs {
        0 => turned,
        rest => turned.concat(x.slice(2, 2 * pairs, rest), 2),
    }
}

fn attention<'g>(settings: Attention, operands: AttentionOperands<Tensor<'g>>) -> Tensor<'g> {
    let [queries, keys, _, table, sequences, last] = operands.usual;
    let (heads, kv_heads) = (queries.dim(1).bound, keys.dim(2).bound);
    let context = table.width().bound * keys.dim(1).bound;
    let pages = table.gather(sequences);
    let [keys, values] = operands.caches().map(|(mut cache, scales)| {
        if let Some(scales) = scales
            && let Some(ty) = CacheType::of(&cache.ty(), Some(&scales.ty()))
        {
            cache = ty.dequantize(cache, scales);
        }
        let by_position = [context, kv_heads, cache.width().bound];
        cache
            .gather(pages)
            .reshape_last(4, &by_position)
            .permute(&[0, 2, 1, 3])
    });

    let last = last.at_most(context as f64 - 1.0).at_least(0.0);
    let age = last.reshape_last(0, &[1, 1, 1]) - last.builder().iota(context);
    let mut visible = age.scalar(0.0).map(Function::LessEqual, &[age]);
    if let Some(window) = settings.window {
        visible = visible * age.map(Function::Less, &[age.scalar(window as f64)]);
    }

    let grouped = queries.reshape_last(2, &[kv_heads, heads / kv_heads, queries.width().bound]);
    let mut scores = grouped.matmul(keys) * settings.scale.0;
    if let Some(cap) = settings.soft_cap {
        scores = (scores / cap.0).tanh() * cap.0;
    }
    if let Some(max_bias) = settings.alibi {
        // The bias at a distance of 1.
        let zeros = scores.scalar(0.0).broadcast([heads, 1, 1]);
        let slopes = zeros.apply(Derived::Alibi { max_bias, past: 1 });
        scores = scores + slopes.reshape([kv_heads, heads / kv_heads, 1]) * age.cast(DType::F32);
    }
    let scores = visible.select(scores, scores.scalar(f64::NEG_INFINITY));
    let weights = match operands.sinks {
        None => scores.softmax(),
        Some(sinks) => {
            let mut shape = scores.shape();
            shape[3] = 1.into();
            let sinks = sinks.reshape(shape[1..].to_vec()).broadcast(shape);
            scores.concat(sinks, 3).softmax().slice(3, 0, context)
        }
    };
    let seen = visible.select(values.permute(&[0, 1, 3, 2]), values.scalar(0.0));
    weights
        .matmul(seen)
        .reshape_last(3, &[heads, values.width().bound])
}
