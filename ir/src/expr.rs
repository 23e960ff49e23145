//! Scalar expressions: the prologues, epilogues and loop bodies of kernels.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::ops::Index;

use indexmap::IndexSet;
use serde::{Deserialize, Serialize};

use crate::{DType, Function, Number, Slot};

/// The [`Expr::Variable`] that counts a kernel's rows.
pub const ROW: usize = 0;
/// The [`Expr::Variable`] that counts along a row: in a reduction, a prologue or the stores.
pub const COLUMN: usize = 1;

/// An expression's position in its [`Exprs`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ExprId(pub usize);

/// An `f32` or an `i32`, computed from earlier expressions. A load is inside its buffer whenever
/// the variables are below their bounds, so both sides of a `Select` may be evaluated.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs, reason = "each variant's comment covers its fields")]
pub enum Expr {
    /// A literal, to be rounded to `f32`.
    Float(Number),
    /// An integer from 0 to below `bound`. Backends see only [`ROW`] and [`COLUMN`].
    Variable { id: usize, bound: usize },
    /// The length of a symbol in this run.
    Length(usize),
    /// The matmul's result at this row and column, for one of the part's lanes.
    Lane(usize),
    /// The result of one of this row's reductions.
    Reduced(usize),
    /// An element of an argument, widened to `f32` unless it is `i32`.
    Load {
        slot: Slot,
        dtype: DType,
        index: ExprId,
    },
    /// `offset` plus each term times its coefficient. With no terms, an integer literal.
    Sum {
        terms: Vec<(ExprId, i64)>,
        offset: i64,
    },
    /// An integer that is not negative, divided by a constant.
    Quotient(ExprId, usize),
    /// An integer that is not negative, modulo a constant.
    Remainder(ExprId, usize),
    /// An integer moved into `0..length`.
    Clamp { value: ExprId, length: usize },
    /// The operand as [`DType::round`] gives it. `F16` and `BF16` round an `f32` and stay `f32`.
    Convert(DType, ExprId),
    /// A function of its operands.
    Apply(Function, Vec<ExprId>),
}

impl Expr {
    /// The expressions that it reads.
    pub fn operands(&self) -> Vec<ExprId> {
        match self {
            Expr::Load { index: one, .. }
            | Expr::Quotient(one, _)
            | Expr::Remainder(one, _)
            | Expr::Clamp { value: one, .. }
            | Expr::Convert(_, one) => vec![*one],
            Expr::Sum { terms, .. } => terms.iter().map(|&(term, _)| term).collect(),
            Expr::Apply(_, operands) => operands.clone(),
            _ => Vec::new(),
        }
    }
}

/// A kernel's expressions, each stored once. [`add`](Self::add) simplifies as it goes, so that the
/// index maps of a chain of views collapse.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Exprs(IndexSet<Expr>);

impl PartialEq for Exprs {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_slice() == other.0.as_slice()
    }
}

impl Eq for Exprs {}

impl Hash for Exprs {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.as_slice().hash(state);
    }
}

impl Index<ExprId> for Exprs {
    type Output = Expr;

    fn index(&self, id: ExprId) -> &Expr {
        &self.0[id.0]
    }
}

type Terms = Vec<(ExprId, i64)>;

impl Exprs {
    /// Adds `expr`, or something simpler with the same value.
    pub fn add(&mut self, expr: Expr) -> ExprId {
        let simpler = match expr {
            Expr::Variable { bound: 1, .. } => Some(self.int(0)),
            Expr::Sum { ref terms, offset } => Some(self.sum(terms, offset)),
            Expr::Quotient(value, divisor) => Some(self.divide(value, divisor).0),
            Expr::Remainder(value, divisor) => Some(self.divide(value, divisor).1),
            Expr::Clamp { value, length } => match self.range(value) {
                (low, high) if low >= 0 && high < length as i64 => Some(value),
                (_, high) if high <= 0 || length == 1 => Some(self.int(0)),
                (low, _) if low >= length as i64 - 1 => Some(self.int(length as i64 - 1)),
                _ => None,
            },
            Expr::Convert(dtype, value) if dtype == self.dtype(value) => Some(value),
            Expr::Apply(function, ref operands) => self.fold(function, operands),
            _ => None,
        };
        simpler.unwrap_or_else(|| self.intern(expr))
    }

    fn intern(&mut self, expr: Expr) -> ExprId {
        ExprId(self.0.insert_full(expr).0)
    }

    /// An integer literal.
    pub fn int(&mut self, offset: i64) -> ExprId {
        self.intern(Expr::Sum {
            terms: Vec::new(),
            offset,
        })
    }

    /// `F32` or `I32`.
    pub fn dtype(&self, id: ExprId) -> DType {
        match &self[id] {
            Expr::Float(_) | Expr::Lane(_) | Expr::Reduced(_) => DType::F32,
            Expr::Load { dtype, .. } | Expr::Convert(dtype, _) => dtype.computed(),
            Expr::Apply(function, operands) if !function.compares() => {
                self.dtype(operands[operands.len() - 1])
            }
            _ => DType::I32,
        }
    }

    /// An integer as terms with coefficients, and an offset.
    pub fn linear(&self, id: ExprId) -> (Terms, i64) {
        match &self[id] {
            Expr::Sum { terms, offset } => (terms.clone(), *offset),
            _ => (vec![(id, 1)], 0),
        }
    }

    /// All that `roots` read, and they themselves, each after its operands.
    pub fn reachable(&self, roots: impl IntoIterator<Item = ExprId>) -> Vec<ExprId> {
        let mut reached = vec![false; self.0.len()];
        let mut pending: Vec<ExprId> = roots.into_iter().collect();
        while let Some(id) = pending.pop() {
            if !std::mem::replace(&mut reached[id.0], true) {
                pending.extend(self[id].operands());
            }
        }
        (0..reached.len())
            .filter(|&index| reached[index])
            .map(ExprId)
            .collect()
    }

    /// Whether `id` is, or reads, an expression for which `wanted` holds.
    pub fn reads(&self, id: ExprId, wanted: impl Fn(&Expr) -> bool) -> bool {
        self.reachable([id]).into_iter().any(|id| wanted(&self[id]))
    }

    /// Whether `id` varies along a row.
    pub fn reads_column(&self, id: ExprId) -> bool {
        self.reads(id, |expr| {
            matches!(expr, Expr::Variable { id: COLUMN, .. } | Expr::Lane(_))
        })
    }

    /// Whether a store at this index has to look at its sign first.
    pub fn may_skip(&self, index: ExprId) -> bool {
        matches!(self[index], Expr::Apply(Function::Select, _))
    }

    /// Every expression, whether a kernel's body reads it or not.
    pub fn iter(&self) -> impl Iterator<Item = &Expr> {
        self.0.iter()
    }

    /// Copies `root` from `other`. `add` puts each expression in, once its operands are here.
    pub fn import(
        &mut self,
        other: &Exprs,
        root: ExprId,
        add: &mut impl FnMut(&mut Exprs, Expr) -> ExprId,
    ) -> ExprId {
        let mut copies: HashMap<ExprId, ExprId> = HashMap::new();
        for id in other.reachable([root]) {
            let mut expr = other[id].clone();
            match &mut expr {
                Expr::Load { index: one, .. }
                | Expr::Quotient(one, _)
                | Expr::Remainder(one, _)
                | Expr::Clamp { value: one, .. }
                | Expr::Convert(_, one) => *one = copies[one],
                Expr::Sum { terms, .. } => terms.iter_mut().for_each(|t| t.0 = copies[&t.0]),
                Expr::Apply(_, operands) => operands.iter_mut().for_each(|o| *o = copies[o]),
                _ => {}
            }
            copies.insert(id, add(self, expr));
        }
        copies[&root]
    }

    /// The lowest and the highest value of an integer.
    fn range(&self, id: ExprId) -> (i64, i64) {
        match self[id] {
            Expr::Variable { bound: length, .. }
            | Expr::Remainder(_, length)
            | Expr::Clamp { length, .. } => (0, length as i64 - 1),
            Expr::Quotient(value, divisor) => (0, self.range(value).1 / divisor as i64),
            Expr::Sum { ref terms, offset } => {
                terms
                    .iter()
                    .fold((offset, offset), |(low, high), &(term, coefficient)| {
                        let (a, b) = self.range(term);
                        let (a, b) = (a * coefficient, b * coefficient);
                        (low + a.min(b), high + a.max(b))
                    })
            }
            _ => (i32::MIN.into(), i32::MAX.into()),
        }
    }

    fn sum(&mut self, given: &[(ExprId, i64)], mut offset: i64) -> ExprId {
        let mut terms = Terms::new();
        for &(term, coefficient) in given {
            let (inner, inner_offset) = self.linear(term);
            offset += coefficient * inner_offset;
            for (term, inner_coefficient) in inner {
                match terms.iter_mut().find(|(known, _)| *known == term) {
                    Some((_, total)) => *total += coefficient * inner_coefficient,
                    None => terms.push((term, coefficient * inner_coefficient)),
                }
            }
        }
        terms.retain(|&(_, coefficient)| coefficient != 0);
        terms.sort_unstable();
        if let Some(rejoined) = self.rejoin_digits(&terms) {
            return self.sum(&rejoined, offset);
        }
        match terms[..] {
            [(term, 1)] if offset == 0 => term,
            _ => self.intern(Expr::Sum { terms, offset }),
        }
    }

    /// Undoes a split: `x / d * d + x % d` is `x`, and `x / d % e * d + x % d` is `x % (d * e)`.
    fn rejoin_digits(&mut self, terms: &Terms) -> Option<Terms> {
        for &(low, coefficient) in terms {
            let Expr::Remainder(whole, divisor) = self[low] else {
                continue;
            };
            let Some(&(high, _)) = terms.iter().find(|t| t.1 == coefficient * divisor as i64)
            else {
                continue;
            };
            let quotient = self.divide(whole, divisor).0;
            let joined = match self[high] {
                _ if high == quotient => whole,
                Expr::Remainder(of, next) if of == quotient => self.divide(whole, divisor * next).1,
                _ => continue,
            };
            let others = terms
                .iter()
                .copied()
                .filter(|&(term, _)| term != low && term != high);
            return Some(others.chain([(joined, coefficient)]).collect());
        }
        None
    }

    /// The quotient and the remainder of an integer whose terms are not negative.
    fn divide(&mut self, value: ExprId, divisor: usize) -> (ExprId, ExprId) {
        let by = divisor as i64;
        let (terms, offset) = self.linear(value);
        let (mut whole, rest): (Terms, Terms) = terms.into_iter().partition(|t| t.1 % by == 0);
        whole.iter_mut().for_each(|term| term.1 /= by);
        let mut remainder = self.sum(&rest, offset % by);
        let carries = self.range(remainder).1 >= by;
        let stops_carry = |&step: &i64| {
            let low = rest.iter().filter(|term| term.1 % step != 0);
            let highest: i64 = low.map(|term| term.1 * self.range(term.0).1).sum();
            step > 1 && by % step == 0 && highest + offset % step < step
        };
        if let Some(step) = rest
            .iter()
            .map(|term| term.1)
            .find(stops_carry)
            .filter(|_| carries)
        {
            // `(128 * row + column) / 4096` does not depend on a column that is below 128.
            let (high, low) = self.divide(remainder, step as usize);
            let (carry, middle) = self.divide(high, divisor / step as usize);
            whole.push((carry, 1));
            remainder = self.sum(&[(middle, step), (low, 1)], 0);
        } else if carries {
            let (carry, of) = match self[remainder] {
                Expr::Quotient(inner, first) => (Expr::Quotient(inner, first * divisor), remainder),
                Expr::Remainder(inner, first) if first % divisor == 0 => (
                    Expr::Remainder(self.divide(inner, divisor).0, first / divisor),
                    inner,
                ),
                _ => (Expr::Quotient(remainder, divisor), remainder),
            };
            whole.push((self.intern(carry), 1));
            remainder = self.intern(Expr::Remainder(of, divisor));
        }
        (self.sum(&whole, offset / by), remainder)
    }

    fn fold(&mut self, function: Function, operands: &[ExprId]) -> Option<ExprId> {
        match (function, operands) {
            (Function::Select, &[condition, yes, no]) => match self.range(condition) {
                (0, 0) => Some(no),
                (1.., _) => Some(yes),
                _ => (yes == no).then_some(yes),
            },
            (Function::Less, &[a, b]) if self.dtype(a) == DType::I32 => {
                let (a, b) = (self.range(a), self.range(b));
                (a.1 < b.0 || a.0 >= b.1).then(|| self.int((a.1 < b.0).into()))
            }
            _ => None,
        }
    }
}
