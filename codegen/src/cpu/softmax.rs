//! Finds the kernels whose exponentials the runtime computes, once and in its wider vectors.

use tensorkiln_ir::{Body, Expr, ExprId, Function, Kernel, Nest, Number, Reducer};

/// Shorter rows do not fill one of those vectors, and longer ones do not fit in a thread's tile.
const LENGTHS: std::ops::RangeInclusive<usize> = 16..=1 << 20;

/// A kernel of one nest, whose reductions are those of a softmax. Any op may be fused on either side.
pub struct Softmax<'k> {
    pub nest: &'k Nest,
    /// What the softmax is of.
    pub score: ExprId,
    /// `exp(score - max(largest, f32::MIN))`.
    pub weight: ExprId,
}

pub fn find(kernel: &Kernel) -> Option<Softmax<'_>> {
    let Body::Loops(nests) = &kernel.body else {
        return None;
    };
    let ([nest], exprs) = (&nests[..], &kernel.exprs) else {
        return None;
    };
    let [largest, total] = &nest.reductions[..] else {
        return None;
    };
    let operands = |id, wanted| match &exprs[id] {
        Expr::Apply(function, operands) if *function == wanted => Some(operands),
        _ => None,
    };
    let difference = operands(operands(total.value, Function::Exp)?[0], Function::Sub)?;
    let top = operands(difference[1], Function::Max)?;
    let found = (largest.by, total.by) == (Reducer::Max, Reducer::Sum)
        && difference[0] == largest.value
        && exprs[top[0]] == Expr::Reduced(0)
        && exprs[top[1]] == Expr::Float(Number(f32::MIN.into()))
        && [largest.length, total.length] == [nest.columns; 2]
        && LENGTHS.contains(&nest.columns);
    found.then_some(Softmax {
        nest,
        score: largest.value,
        weight: total.value,
    })
}
