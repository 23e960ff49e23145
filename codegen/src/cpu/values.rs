//! Expressions, four columns (or rows) at a time. Floats are always vectors. Indices are 64-bit scalars, and
//! how they step from column to column decides between a vector access and one per lane.

use std::collections::HashMap;

use cranelift_codegen::ir::condcodes::{FloatCC, IntCC};
use cranelift_codegen::ir::types::{F32, F32X4, I16, I32, I32X4, I64, I64X2};
use cranelift_codegen::ir::{InstBuilder, MemFlagsData, StackSlotData, StackSlotKind, Value};
use tensorkiln_ir::panels::PANEL;
use tensorkiln_ir::{COLUMN, DType, Expr, ExprId, Function, Kernel, ROW, Slot, Store};

use super::digits::FIRST_DIGIT;
use super::math::Math;

/// The lanes of Cranelift's vectors.
pub const WIDTH: usize = 4;

/// Accesses stay inside their buffers, and need not be aligned.
const ACCESS: MemFlagsData = MemFlagsData::new().with_notrap();

/// What has been computed: an expression's vector, or one of its lanes as an index.
type Known = HashMap<(ExprId, Option<usize>), Value>;

/// Generates the expressions of one function.
pub struct Values<'a, 'f> {
    /// Where instructions go.
    pub math: Math<'a, 'f>,
    /// The current row.
    pub row: Value,
    /// The variables after the row and the column, as far as their loops have begun.
    pub digits: Vec<Value>,
    /// The results of the row's reductions so far.
    pub reduced: Vec<Value>,
    /// An expression that is read from the tile, and not computed.
    pub tiled: Option<ExprId>,
    /// The variable that grows from lane to lane.
    pub along: usize,
    kernel: &'a Kernel,
    buffers: Vec<Value>,
    lengths: Value,
    lanes: usize,
    /// The first of the current columns: a multiple of [`WIDTH`], unless it is the only one.
    column: Value,
    /// How many there are. A single one fills all lanes.
    width: usize,
    /// The address of the row's tile, and the current column's distance from the tile's first.
    tile: Option<[Value; 2]>,
    for_row: Known,
    for_column: Known,
    steps: HashMap<ExprId, Option<i64>>,
}

impl<'a, 'f> Values<'a, 'f> {
    /// Starts in a function's entry block.
    pub fn new(
        mut math: Math<'a, 'f>,
        kernel: &'a Kernel,
        arguments: Value,
        lengths: Value,
        lanes: usize,
    ) -> Self {
        let slots = 0..kernel.arguments.len() as i32;
        let buffers = slots.map(|slot| math.ins().load(I64, ACCESS, arguments, 8 * slot));
        let buffers = buffers.collect();
        let zero = math.index(0);
        Values {
            math,
            row: zero,
            digits: Vec::new(),
            reduced: Vec::new(),
            tiled: None,
            along: COLUMN,
            kernel,
            buffers,
            lengths,
            lanes,
            column: zero,
            width: 1,
            tile: None,
            for_row: Known::new(),
            for_column: Known::new(),
            steps: HashMap::new(),
        }
    }

    /// Computes, ahead of a loop over columns, all that `roots` read and no column changes.
    pub fn hoist(&mut self, roots: &[ExprId]) {
        let exprs = &self.kernel.exprs;
        self.enter(self.column, 1, None);
        let next = FIRST_DIGIT + self.digits.len();
        let inner = |expr: &Expr| matches!(*expr, Expr::Variable { id, .. } if id >= next);
        for id in exprs.reachable(roots.iter().copied()) {
            let varies = || exprs.reads_column(id) || exprs.reads(id, inner);
            if matches!(exprs[id], Expr::Load { .. }) && !varies() {
                self.vector(id);
            }
        }
        // Cranelift moves arithmetic out of loops by itself, but not loads.
        self.for_row = self.for_column.clone();
    }

    /// Moves to `width` columns.
    pub fn enter(&mut self, column: Value, width: usize, tile: Option<[Value; 2]>) {
        (self.column, self.width, self.tile) = (column, width, tile);
        self.for_column = self.for_row.clone();
        self.steps.clear();
    }

    /// By how much `id` grows from lane to lane, if that is known.
    fn step(&mut self, id: ExprId) -> Option<i64> {
        if self.width == 1 {
            return Some(0);
        }
        if let Some(&step) = self.steps.get(&id) {
            return step;
        }
        let expr = &self.kernel.exprs[id];
        let uniform = expr.operands().iter().all(|&o| self.step(o) == Some(0));
        let step = match *expr {
            Expr::Variable { id, .. } if id == self.along => Some(1),
            Expr::Reduced(_) if self.along != COLUMN => None,
            Expr::Lane(_) => None,
            _ if uniform => Some(0),
            Expr::Sum { ref terms, .. } => {
                let steps = terms.iter().map(|&(term, by)| Some(self.step(term)? * by));
                steps.sum()
            }
            Expr::Quotient(value, divisor) => self.step_within(value, divisor).map(|_| 0),
            Expr::Remainder(value, divisor) => self.step_within(value, divisor),
            _ => None,
        };
        self.steps.insert(id, step);
        step
    }

    /// The step of `value`, if no multiple of `divisor` falls between its lanes.
    fn step_within(&mut self, value: ExprId, divisor: usize) -> Option<i64> {
        let step = self.step(value).filter(|&step| step > 0)?;
        let span = step * self.width as i64;
        (divisor as i64 % span == 0 && self.starts_at_multiple(value, span)).then_some(step)
    }

    /// Whether the first lane of `id` is always a multiple of `span`.
    fn starts_at_multiple(&self, id: ExprId, span: i64) -> bool {
        match self.kernel.exprs[id] {
            Expr::Variable { id, .. } if id == self.along => WIDTH as i64 % span == 0,
            Expr::Sum { ref terms, offset } => {
                let fits = |&(term, by): &(ExprId, i64)| {
                    by % span == 0 || (span % by == 0 && self.starts_at_multiple(term, span / by))
                };
                offset % span == 0 && terms.iter().all(fits)
            }
            Expr::Remainder(value, divisor) => {
                divisor as i64 % span == 0 && self.starts_at_multiple(value, span)
            }
            _ => false,
        }
    }

    /// One lane of an integer, in 64 bits.
    fn scalar(&mut self, id: ExprId, lane: usize) -> Value {
        if let Some(&known) = self.for_column.get(&(id, Some(lane))) {
            return known;
        }
        let value = match (self.step(id), &self.kernel.exprs[id]) {
            (Some(step), _) if lane > 0 => {
                let first = self.scalar(id, 0);
                self.math.plus(first, step * lane as i64)
            }
            (_, Expr::Variable { id: COLUMN, .. }) => self.column,
            (_, Expr::Variable { id: ROW, .. }) => self.row,
            (_, Expr::Variable { id, .. }) => self.digits[id - FIRST_DIGIT],
            (_, &Expr::Length(symbol)) => {
                let (lengths, offset) = (self.lengths, 8 * symbol as i32);
                let fixed = ACCESS.with_readonly(true).with_can_move(true);
                self.math.ins().load(I64, fixed, lengths, offset)
            }
            (_, Expr::Sum { terms, offset }) => {
                // What the whole row shares is added first, so that it leaves the loop.
                let mut terms = terms.clone();
                terms.sort_by_key(|&(term, _)| self.kernel.exprs.reads_column(term));
                let offset = self.math.index(*offset);
                terms.into_iter().fold(offset, |sum, (term, coefficient)| {
                    let term = self.scalar(term, lane);
                    let term = self.math.times(term, coefficient);
                    self.math.ins().iadd(sum, term)
                })
            }
            (_, expr @ &(Expr::Quotient(value, divisor) | Expr::Remainder(value, divisor))) => {
                let (value, divisor) = (self.scalar(value, lane), self.math.index(divisor as i64));
                match expr {
                    Expr::Quotient(..) => self.math.ins().udiv(value, divisor),
                    _ => self.math.ins().urem(value, divisor),
                }
            }
            (_, &Expr::Clamp { value, length }) => {
                let value = self.scalar(value, lane);
                let [first, last] = [0, length as i64 - 1].map(|end| self.math.index(end));
                let value = self.math.ins().smin(value, last);
                self.math.ins().smax(value, first)
            }
            (_, &Expr::Load { slot, index, .. }) => {
                let address = self.address(slot, DType::I32, index, lane);
                self.math.ins().sload32(ACCESS, address, 0)
            }
            _ => {
                let vector = self.vector(id);
                let value = self.math.ins().extractlane(vector, lane as u8);
                self.math.ins().sextend(I64, value)
            }
        };
        self.for_column.insert((id, Some(lane)), value);
        value
    }

    fn address(&mut self, slot: Slot, dtype: DType, index: ExprId, lane: usize) -> Value {
        let size = dtype.bytes(1) as i64;
        if let (Some(step), 1..) = (self.step(index), lane) {
            let first = self.address(slot, dtype, index, 0);
            return self.math.plus(first, step * size * lane as i64);
        }
        let index = self.scalar(index, lane);
        let (buffer, offset) = (self.buffers[slot], self.math.times(index, size));
        self.math.ins().iadd(buffer, offset)
    }

    /// A vector of what `lane` gives, which is asked only for the first if all are the same.
    fn assemble(&mut self, same: bool, mut lane: impl FnMut(&mut Self, usize) -> Value) -> Value {
        let first = lane(self, 0);
        let float = self.math.builder.func.dfg.value_type(first) == F32;
        let vector = self
            .math
            .ins()
            .splat(if float { F32X4 } else { I32X4 }, first);
        (1..if same { 1 } else { self.width }).fold(vector, |vector, index| {
            let value = lane(self, index);
            self.math.ins().insertlane(vector, value, index as u8)
        })
    }

    /// All lanes of an expression.
    pub fn vector(&mut self, id: ExprId) -> Value {
        if let Some(&known) = self.for_column.get(&(id, None)) {
            return known;
        }
        let exprs = &self.kernel.exprs;
        let value = match exprs[id] {
            _ if self.tiled == Some(id) => self.lane(0),
            Expr::Float(number) => self.math.float(number.0 as f32),
            Expr::Reduced(index) => self.reduced[index],
            Expr::Lane(lane) => self.lane(lane),
            Expr::Load {
                dtype: DType::I32, ..
            } if self.step(id) == Some(0) => self.integer(id),
            Expr::Load { slot, dtype, index } => self.load(slot, dtype, index),
            Expr::Convert(dtype, value) => {
                let bits = self.encode(dtype, value);
                self.math.decode(dtype, bits)
            }
            Expr::Apply(function, ref operands) => {
                let integer = exprs.dtype(operands[0]) == DType::I32;
                match function {
                    Function::Div if integer => self.divide(id, operands[0], operands[1]),
                    Function::Select => self.select(operands),
                    _ if let Some(mask) = self.compare(id) => self.math.shift_right(mask, 31),
                    // A step of Horner's rule is rounded once.
                    Function::Add
                        if let Expr::Apply(Function::Mul, factors) = &exprs[operands[0]]
                            && let Expr::Float(_) = exprs[operands[1]] =>
                    {
                        let [a, b, c] =
                            [factors[0], factors[1], operands[1]].map(|id| self.vector(id));
                        self.math.multiply_add(a, b, c)
                    }
                    _ => self.apply(function, integer, operands),
                }
            }
            _ => self.integer(id),
        };
        self.for_column.insert((id, None), value);
        value
    }

    /// The vector of an integer that is computed in scalars.
    fn integer(&mut self, id: ExprId) -> Value {
        let step = self.step(id);
        let vector = self.assemble(step.is_some(), |values, lane| {
            let value = values.scalar(id, lane);
            values.math.ins().ireduce(I32, value)
        });
        let Some(step) = step.filter(|&step| step != 0) else {
            return vector;
        };
        let steps = [0, 1, 2, 3].map(|lane| (lane * step) as i32);
        let steps = self.math.constant(I32X4, &steps);
        self.math.ins().iadd(vector, steps)
    }

    fn lane(&mut self, lane: usize) -> Value {
        let [tile, mut offset] = self.tile.expect("only epilogues read lanes");
        if self.lanes > 1 {
            let mask = self.math.index(-(PANEL as i64));
            let panels = self.math.ins().band(offset, mask);
            let others = self.math.times(panels, self.lanes as i64 - 1);
            offset = self.math.ins().iadd(offset, others);
        }
        let offset = self.math.times(offset, 4);
        let (address, at) = (
            self.math.ins().iadd(tile, offset),
            (4 * PANEL * lane) as i32,
        );
        match self.width {
            1 => self.assemble(true, |v, _| v.math.ins().load(F32, ACCESS, address, at)),
            _ => self.math.load(ACCESS, address, at),
        }
    }

    fn load(&mut self, slot: Slot, dtype: DType, index: ExprId) -> Value {
        let step = self.step(index);
        let bits = if step == Some(1) {
            let address = self.address(slot, dtype, index, 0);
            match dtype {
                DType::F32 => self.math.load(ACCESS, address, 0),
                DType::I32 => self.math.ins().load(I32X4, ACCESS, address, 0),
                _ => self.math.ins().uload16x4(ACCESS, address, 0),
            }
        } else {
            self.assemble(step == Some(0), |values, lane| {
                let address = values.address(slot, dtype, index, lane);
                match dtype {
                    DType::F32 => values.math.ins().load(F32, ACCESS, address, 0),
                    DType::I32 => values.math.ins().load(I32, ACCESS, address, 0),
                    _ => values.math.ins().uload16(I32, ACCESS, address, 0),
                }
            })
        };
        self.math.decode(dtype, bits)
    }

    /// `id` as `dtype` holds it. 16-bit floats are the low halves of integers.
    fn encode(&mut self, dtype: DType, id: ExprId) -> Value {
        let value = self.vector(id);
        let float = match (self.kernel.exprs.dtype(id), dtype) {
            (DType::I32, DType::I32) => return value,
            (DType::I32, _) => self.math.ins().fcvt_from_sint(F32X4, value),
            _ => value,
        };
        self.math.encode(dtype, float)
    }

    fn divide(&mut self, id: ExprId, dividend: ExprId, divisor: ExprId) -> Value {
        let same = self.step(id) == Some(0);
        self.assemble(same, |values, lane| {
            let (dividend, divisor) = (values.scalar(dividend, lane), values.scalar(divisor, lane));
            let math = &mut values.math;
            let [zero, one] = [0, 1].map(|number| math.index(number));
            let positive = math.ins().icmp(IntCC::SignedGreaterThan, divisor, zero);
            let divisor = math.ins().select(positive, divisor, one);
            let dividend = math.ins().select(positive, dividend, zero);
            let quotient = math.ins().sdiv(dividend, divisor);
            math.ins().ireduce(I32, quotient)
        })
    }

    /// If `id` is a comparison, all bits in the lanes where it holds.
    fn compare(&mut self, id: ExprId) -> Option<Value> {
        let exprs = &self.kernel.exprs;
        let Expr::Apply(function, operands) = &exprs[id] else {
            return None;
        };
        let (signed, float) = match function {
            Function::Less => (IntCC::SignedLessThan, FloatCC::LessThan),
            Function::LessEqual => (IntCC::SignedLessThanOrEqual, FloatCC::LessThanOrEqual),
            Function::Equal => (IntCC::Equal, FloatCC::Equal),
            _ => return None,
        };
        let [a, b] = [0, 1].map(|side| self.vector(operands[side]));
        Some(match exprs.dtype(operands[0]) {
            DType::I32 => self.math.ins().icmp(signed, a, b),
            _ => self.math.ins().fcmp(float, a, b),
        })
    }

    fn select(&mut self, operands: &[ExprId]) -> Value {
        let [condition, yes, no] = [0, 1, 2].map(|which| self.vector(operands[which]));
        if let Some(holds) = self.compare(operands[0]) {
            return self.math.choose(holds, yes, no);
        }
        let zero = self.math.int(0);
        let unset = self.math.ins().icmp(IntCC::Equal, condition, zero);
        self.math.choose(unset, no, yes)
    }

    fn apply(&mut self, function: Function, integer: bool, operands: &[ExprId]) -> Value {
        use Function::*;
        let last = &self.kernel.exprs[operands[operands.len() - 1]];
        let number = matches!(last, Expr::Float(number) if !number.0.is_nan());
        let operands: Vec<Value> = operands.iter().map(|&id| self.vector(id)).collect();
        let (a, b, math) = (operands[0], operands[operands.len() - 1], &mut self.math);
        match function {
            Add if integer => math.ins().iadd(a, b),
            Sub if integer => math.ins().isub(a, b),
            Mul if integer => math.ins().imul(a, b),
            Min if integer => math.ins().smin(a, b),
            Max if integer => math.ins().smax(a, b),
            Add => math.ins().fadd(a, b),
            Sub => math.ins().fsub(a, b),
            Mul => math.ins().fmul(a, b),
            Div => math.ins().fdiv(a, b),
            Min if number => math.at_most(b, a),
            Max if number => math.at_least(b, a),
            Min | Max => {
                let chosen = match function {
                    Min => math.at_most(a, b),
                    _ => math.at_least(a, b),
                };
                let nan = math.ins().fcmp(FloatCC::Unordered, a, a);
                math.choose(nan, b, chosen)
            }
            Select | Less | LessEqual | Equal => unreachable!("they have masks"),
            Abs => math.ins().fabs(a),
            Floor => math.floor(a),
            Sqrt => math.ins().sqrt(a),
            Exp => math.exp(a),
            Log => math.log(a),
            Sin => math.sine(a, 0),
            Cos => math.sine(a, 1),
        }
    }

    /// Computes all of `stores` at the current columns, and then writes them.
    pub fn store(&mut self, stores: &[Store]) {
        let mut writes: Vec<(Value, Value)> = Vec::new();
        for &Store { slot, index, value } in stores {
            let dtype = self.kernel.arguments[slot].dtype;
            let (mut bits, short) = (self.encode(dtype, value), dtype.bytes(1) == 2);
            if self.step(index) == Some(1) {
                if short {
                    let packed = self.math.low_halves(bits);
                    let packed = self.math.cast(I64X2, packed);
                    bits = self.math.ins().extractlane(packed, 0);
                }
                writes.push((bits, self.address(slot, dtype, index, 0)));
                continue;
            }
            for lane in 0..self.width {
                let mut element = self.math.ins().extractlane(bits, lane as u8);
                if short {
                    element = self.math.ins().ireduce(I16, element);
                }
                let address = self.address(slot, dtype, index, lane);
                writes.push((element, self.unless_skipped(address, index, lane)));
            }
        }
        for (bits, address) in writes {
            self.math.ins().store(ACCESS, bits, address, 0);
        }
    }

    /// The address of a store, or one that nobody reads if its index is negative.
    fn unless_skipped(&mut self, address: Value, index: ExprId, lane: usize) -> Value {
        if !self.kernel.exprs.may_skip(index) {
            return address;
        }
        let unread = StackSlotData::new(StackSlotKind::ExplicitSlot, 4, 2);
        let unread = self.math.builder.create_sized_stack_slot(unread);
        let unread = self.math.ins().stack_addr(I64, unread, 0);
        let (index, zero) = (self.scalar(index, lane), self.math.index(0));
        let skipped = self.math.ins().icmp(IntCC::SignedLessThan, index, zero);
        self.math.ins().select(skipped, unread, address)
    }
}
