//! Finds the arguments that a kernel reads or writes as they are, row after row. Those need no
//! generated function, whose narrow vectors would only copy them.

use tensorkiln_ir::{Body, COLUMN, DType, Expr, ExprId, Function, Kernel, Nest, Number, ROW, Slot};

/// The input of a matmul or the scores of a softmax, and then the result of a softmax.
pub fn arguments(kernel: &Kernel) -> [Option<Slot>; 2] {
    match &kernel.body {
        Body::MatMul(matmul) => {
            let source = loaded(kernel, matmul.prologue.value, matmul.depth);
            [
                source.filter(|_| is_one(kernel, matmul.prologue.scale)),
                None,
            ]
        }
        Body::Loops(nests)
            if let [nest] = &nests[..]
                && let [largest, total] = &nest.reductions[..] =>
        {
            let source = loaded(kernel, largest.value, nest.columns);
            [source, normalised(kernel, nest, total.value)]
        }
        _ => [None; 2],
    }
}

fn is_one(kernel: &Kernel, id: ExprId) -> bool {
    kernel.exprs[id] == Expr::Float(Number(1.0))
}

/// `slot`, if it is of `f32` and `index` goes through it in rows of so many `columns`.
fn dense(kernel: &Kernel, slot: Slot, index: ExprId, columns: usize) -> Option<Slot> {
    let (terms, offset) = kernel.exprs.linear(index);
    let steps = terms.iter().all(|&(term, by)| match kernel.exprs[term] {
        Expr::Variable { id: ROW, .. } => by == columns as i64,
        ref other => matches!(other, Expr::Variable { id: COLUMN, .. }) && by == 1,
    });
    let whole = steps && terms.len() == 2 && offset == 0;
    (whole && kernel.arguments[slot].dtype == DType::F32).then_some(slot)
}

fn loaded(kernel: &Kernel, id: ExprId, columns: usize) -> Option<Slot> {
    match kernel.exprs[id] {
        Expr::Load { slot, index, .. } => dense(kernel, slot, index, columns),
        _ => None,
    }
}

/// The argument to which a nest stores each `weight` over the sum of its row, and nothing else.
fn normalised(kernel: &Kernel, nest: &Nest, weight: ExprId) -> Option<Slot> {
    let operands = |id: ExprId, wanted| match &kernel.exprs[id] {
        Expr::Apply(function, operands) if *function == wanted => Some((operands[0], operands[1])),
        _ => None,
    };
    let [store] = nest.stores[..] else {
        return None;
    };
    let (stored, scale) = operands(store.value, Function::Mul)?;
    let (numerator, denominator) = operands(scale, Function::Div)?;
    let (sum, floor) = operands(denominator, Function::Max)?;
    let found = stored == weight
        && kernel.exprs[sum] == Expr::Reduced(1)
        && is_one(kernel, numerator)
        && is_one(kernel, floor);
    dense(kernel, store.slot, store.index, nest.columns).filter(|_| found)
}
