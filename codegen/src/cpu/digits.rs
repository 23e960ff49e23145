//! Splits a prologue's columns where its indices divide them, as between the taps of a convolution
//! and the channels. Each digit gets a loop, and the innermost is left with plain runs of memory.

use std::collections::BTreeSet;

use tensorkiln_ir::panels::STRETCH;
use tensorkiln_ir::{COLUMN, Expr, ExprId, Exprs};

/// The variable of the outermost digit. The others follow it, but for the last, which is the column.
pub const FIRST_DIGIT: usize = 2;

/// Rewrites `roots` in terms of digits. Gives the length of each outer one, and of the last.
pub fn split(exprs: &mut Exprs, roots: &mut [ExprId], columns: usize) -> (Vec<usize>, usize) {
    let is_column = |expr: &Expr| matches!(expr, Expr::Variable { id: COLUMN, .. });
    let divisor = |id: ExprId| match exprs[id] {
        Expr::Quotient(of, by) | Expr::Remainder(of, by) if is_column(&exprs[of]) => Some(by),
        _ => None,
    };
    let reached = exprs.reachable(roots.iter().copied());
    let divisors = BTreeSet::from_iter(reached.into_iter().filter_map(divisor));
    let (mut outer, mut terms, mut run) = (Vec::new(), Vec::new(), columns);
    // A longer row is computed in pieces.
    for divisor in divisors.into_iter().rev().filter(|_| columns <= STRETCH) {
        if run.is_multiple_of(divisor) && run > divisor {
            let (id, bound) = (FIRST_DIGIT + outer.len(), run / divisor);
            terms.push((exprs.add(Expr::Variable { id, bound }), divisor as i64));
            outer.push(bound);
            run = divisor;
        }
    }
    if !outer.is_empty() {
        let (id, bound) = (COLUMN, run);
        terms.push((exprs.add(Expr::Variable { id, bound }), 1));
        let (column, whole) = (exprs.add(Expr::Sum { terms, offset: 0 }), exprs.clone());
        for root in roots {
            *root = exprs.import(&whole, *root, &mut |exprs, expr| match is_column(&expr) {
                true => column,
                false => exprs.add(expr),
            });
        }
    }
    (outer, run)
}
