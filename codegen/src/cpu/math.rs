//! The functions that Cranelift lacks, on vectors of four, from plain arithmetic.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, FRAC_PI_2, LN_2, LOG2_E};

use cranelift_codegen::ir::condcodes::{FloatCC, IntCC};
use cranelift_codegen::ir::types::{F32X4, F64X2, I32, I32X4, I64};
use cranelift_codegen::ir::{Endianness, InstBuilder, MemFlagsData, Type, Value};
use cranelift_frontend::{FuncInstBuilder, FunctionBuilder};
use tensorkiln_ir::{Cpu, DType};

/// Adding this to a small `f32` rounds it to a whole number, which is then in the sum's low bits.
const ROUNDER: f32 = (3 << 22) as f32;
/// The same for an `f64`.
const WIDE_ROUNDER: f64 = (3_u64 << 51) as f64;
/// The first bits of ln 2: so few that products with an exponent are exact.
const LN_2_HIGH: f64 = 355.0 / 512.0;
/// The first bits of π / 2, for the same reason.
const QUARTER_HIGH: f64 = FRAC_PI_2 as f32 as f64;
/// What `FRAC_PI_2` lacks of π / 2.
const QUARTER_ERROR: f64 = 6.123_233_995_736_766e-17;

/// A builder of vector arithmetic.
pub struct Math<'a, 'f> {
    /// Where instructions go.
    pub builder: &'a mut FunctionBuilder<'f>,
    /// Whether the processor has fused multiply-adds and rounding. If not, Cranelift would call out.
    modern: bool,
}

/// The coefficients of `sign^i / (first + i * step)!`.
fn taylor<const N: usize>(first: usize, step: usize, sign: f64) -> [f64; N] {
    let factorial = |n: usize| (1..=n).product::<usize>() as f64;
    std::array::from_fn(|i| sign.powi(i as i32) / factorial(first + i * step))
}

impl<'a, 'f> Math<'a, 'f> {
    pub fn new(builder: &'a mut FunctionBuilder<'f>, cpu: &Cpu) -> Self {
        let modern = cpu.architecture == "aarch64" || cpu.has(Cpu::AVX2);
        Math { builder, modern }
    }

    pub fn ins(&mut self) -> FuncInstBuilder<'_, 'f> {
        self.builder.ins()
    }

    /// A 64-bit scalar.
    pub fn index(&mut self, number: i64) -> Value {
        self.ins().iconst(I64, number)
    }

    pub fn plus(&mut self, index: Value, number: i64) -> Value {
        let number = self.index(number);
        self.ins().iadd(index, number)
    }

    pub fn times(&mut self, index: Value, number: i64) -> Value {
        let number = self.index(number);
        self.ins().imul(index, number)
    }

    pub fn constant<T: bytemuck::Pod>(&mut self, ty: Type, lanes: &[T]) -> Value {
        let bytes: &[u8] = bytemuck::cast_slice(lanes);
        let constant = self.builder.func.dfg.constants.insert(bytes.into());
        self.ins().vconst(ty, constant)
    }

    pub fn float(&mut self, number: f32) -> Value {
        self.constant(F32X4, &[number; 4])
    }

    pub fn int(&mut self, number: i32) -> Value {
        self.constant(I32X4, &[number; 4])
    }

    /// Four floats from memory. Cranelift would make an unaligned load the operand of SSE's `cmpps`,
    /// which faults, so without AVX they pass through an addition that changes nothing.
    pub fn load(&mut self, flags: MemFlagsData, address: Value, offset: i32) -> Value {
        let loaded = self.ins().load(F32X4, flags, address, offset);
        if self.modern {
            loaded
        } else {
            self.add(loaded, -0.0)
        }
    }

    /// The same bits as another type.
    pub fn cast(&mut self, ty: Type, value: Value) -> Value {
        let flags = MemFlagsData::new().with_endianness(Endianness::Little);
        match self.builder.func.dfg.value_type(value) == ty {
            true => value,
            false => self.ins().bitcast(ty, flags, value),
        }
    }

    pub fn choose(&mut self, mask: Value, yes: Value, no: Value) -> Value {
        let mask = self.cast(self.builder.func.dfg.value_type(yes), mask);
        self.ins().bitselect(mask, yes, no)
    }

    /// `x`, or `low` if that is larger. So a NaN in `x` stays, and one in `low` is ignored.
    pub fn at_least(&mut self, x: Value, low: Value) -> Value {
        let below = self.ins().fcmp(FloatCC::LessThan, x, low);
        self.choose(below, low, x)
    }

    /// `x`, or `high` if that is smaller.
    pub fn at_most(&mut self, x: Value, high: Value) -> Value {
        let above = self.ins().fcmp(FloatCC::LessThan, high, x);
        self.choose(above, high, x)
    }

    fn clamp(&mut self, x: Value, low: f32, high: f32) -> Value {
        let (low, high) = (self.float(low), self.float(high));
        let x = self.at_least(x, low);
        self.at_most(x, high)
    }

    /// `yes` where `x` compares to `number` as asked, else `no`.
    fn when(&mut self, (x, is, number): (Value, FloatCC, f32), yes: Value, no: Value) -> Value {
        let number = self.float(number);
        let mask = self.ins().fcmp(is, x, number);
        self.choose(mask, yes, no)
    }

    pub fn shift_right(&mut self, bits: Value, by: i64) -> Value {
        let by = self.ins().iconst(I32, by);
        self.ins().ushr(bits, by)
    }

    fn shift_left(&mut self, bits: Value, by: i64) -> Value {
        let by = self.ins().iconst(I32, by);
        self.ins().ishl(bits, by)
    }

    fn shift_signed(&mut self, bits: Value, by: i64) -> Value {
        let by = self.ins().iconst(I32, by);
        self.ins().sshr(bits, by)
    }

    fn mask(&mut self, bits: Value, mask: i32) -> Value {
        let mask = self.int(mask);
        self.ins().band(bits, mask)
    }

    fn offset(&mut self, bits: Value, by: i32) -> Value {
        let by = self.int(by);
        self.ins().iadd(bits, by)
    }

    fn add(&mut self, x: Value, number: f32) -> Value {
        let number = self.float(number);
        self.ins().fadd(x, number)
    }

    fn scale(&mut self, x: Value, number: f32) -> Value {
        let number = self.float(number);
        self.ins().fmul(x, number)
    }

    pub fn multiply_add(&mut self, a: Value, b: Value, c: Value) -> Value {
        if self.modern {
            return self.ins().fma(a, b, c);
        }
        let product = self.ins().fmul(a, b);
        self.ins().fadd(product, c)
    }

    /// `sum + x * number`.
    fn add_scaled(&mut self, sum: Value, x: Value, number: f64) -> Value {
        let number = self.float(number as f32);
        self.multiply_add(x, number, sum)
    }

    /// The coefficients start with the constant.
    fn polynomial(&mut self, x: Value, coefficients: &[f64]) -> Value {
        let first = self.float(coefficients[0] as f32);
        if coefficients.len() == 1 {
            return first;
        }
        let rest = self.polynomial(x, &coefficients[1..]);
        self.multiply_add(rest, x, first)
    }

    pub fn floor(&mut self, x: Value) -> Value {
        if self.modern {
            return self.ins().floor(x);
        }
        let whole = self.ins().fcvt_to_sint_sat(I32X4, x);
        let whole = self.ins().fcvt_from_sint(F32X4, whole);
        let (above, lower) = (
            self.ins().fcmp(FloatCC::LessThan, x, whole),
            self.add(whole, -1.0),
        );
        let (floor, size) = (self.choose(above, lower, whole), self.ins().fabs(x));
        self.when((size, FloatCC::LessThan, ROUNDER), floor, x)
    }

    /// `2^(n - 1) * 2 e^r`, so that `n` can be 128. Results under 2e-38 become 0.
    pub fn exp(&mut self, x: Value) -> Value {
        let x = self.clamp(x, -87.3, 89.0);
        let rounder = self.float(ROUNDER + 126.0);
        let biased = self.add_scaled(rounder, x, LOG2_E);
        let n = self.ins().fsub(biased, rounder);
        let r = self.add_scaled(x, n, -LN_2_HIGH);
        let r = self.add_scaled(r, n, LN_2_HIGH - LN_2);
        let series = self.polynomial(r, &taylor::<7>(0, 1, 1.0).map(|c| 2.0 * c));
        let power = self.cast(I32X4, biased);
        let power = self.shift_left(power, 23);
        let power = self.cast(F32X4, power);
        self.ins().fmul(series, power)
    }

    /// `n ln 2 + 2 atanh((m - 1) / (m + 1))`, where `x = 2^n m` and `m` is near 1.
    pub fn log(&mut self, x: Value) -> Value {
        let subnormal = (x, FloatCC::LessThan, f32::MIN_POSITIVE);
        let (raised, [shift, zero]) = (
            self.scale(x, (1 << 24) as f32),
            [-24, 0].map(|n| self.int(n)),
        );
        let (normal, shift) = (
            self.when(subnormal, raised, x),
            self.when(subnormal, shift, zero),
        );
        let lowest = (FRAC_1_SQRT_2 as f32).to_bits() as i32;
        let bits = self.cast(I32X4, normal);
        let bits = self.offset(bits, -lowest);
        let n = self.shift_signed(bits, 23);
        let n = self.ins().iadd(n, shift);
        let n = self.ins().fcvt_from_sint(F32X4, n);
        let m = self.mask(bits, 0x007f_ffff);
        let m = self.offset(m, lowest);
        let m = self.cast(F32X4, m);
        let (below, above) = (self.add(m, -1.0), self.add(m, 1.0));
        let s = self.ins().fdiv(below, above);
        let square = self.ins().fmul(s, s);
        let series = self.polynomial(square, &[1.0, 3.0, 5.0, 7.0, 9.0].map(|odd| 2.0 / odd));
        let log = self.ins().fmul(series, s);
        let log = self.add_scaled(log, n, LN_2 - LN_2_HIGH);
        let log = self.add_scaled(log, n, LN_2_HIGH);
        let [nan, bottom] = [f32::NAN, f32::NEG_INFINITY].map(|number| self.float(number));
        let log = self.when((x, FloatCC::LessThan, f32::INFINITY), log, x);
        let log = self.when((x, FloatCC::LessThan, 0.0), nan, log);
        self.when((x, FloatCC::Equal, 0.0), bottom, log)
    }

    /// The first two lanes of `x` as whole quarter turns, modulo 4, and the angle that is left.
    /// It is computed in `f64`, which is exact enough for angles up to 8e8.
    fn quarter_turns(&mut self, x: Value) -> [Value; 2] {
        let x = self.ins().fvpromote_low(x);
        let times = |math: &mut Self, x, number: f64| {
            let number = math.constant(F64X2, &[number; 2]);
            math.ins().fmul(x, number)
        };
        let round = |math: &mut Self, x, to: f64| {
            let rounder = math.constant(F64X2, &[WIDE_ROUNDER * to; 2]);
            let raised = math.ins().fadd(x, rounder);
            math.ins().fsub(raised, rounder)
        };
        let turns = times(self, x, FRAC_2_PI);
        let turns = round(self, turns, 1.0);
        let pieces = [QUARTER_HIGH, FRAC_PI_2 - QUARTER_HIGH + QUARTER_ERROR];
        let rest = pieces.into_iter().fold(x, |rest, piece| {
            let piece = times(self, turns, piece);
            self.ins().fsub(rest, piece)
        });
        let circles = round(self, turns, 4.0);
        [self.ins().fsub(turns, circles), rest].map(|wide| self.ins().fvdemote(wide))
    }

    /// The sine of `x` plus some quarter turns.
    pub fn sine(&mut self, x: Value, quarters: i32) -> Value {
        let second = self.cast(F64X2, x);
        let second = self.ins().extractlane(second, 1);
        let second = self.ins().splat(F64X2, second);
        let halves = [x, self.cast(F32X4, second)].map(|half| self.quarter_turns(half));
        let [turns, rest] = [0, 1].map(|which| {
            let [low, high] = halves.map(|half| self.cast(F64X2, half[which]));
            let high = self.ins().extractlane(high, 0);
            let both = self.ins().insertlane(low, high, 1);
            self.cast(F32X4, both)
        });
        let rest = self.clamp(rest, -1.0, 1.0);
        let square = self.ins().fmul(rest, rest);
        let sine = self.polynomial(square, &taylor::<5>(1, 2, -1.0));
        let sine = self.ins().fmul(sine, rest);
        let cosine = self.polynomial(square, &taylor::<6>(0, 2, -1.0));
        let turns = self.add(turns, ROUNDER + quarters as f32);
        let turns = self.cast(I32X4, turns);
        let (odd, zero) = (self.mask(turns, 1), self.int(0));
        let even = self.ins().icmp(IntCC::Equal, odd, zero);
        let (size, half_turns) = (self.choose(even, sine, cosine), self.mask(turns, 2));
        let sign = self.shift_left(half_turns, 30);
        let sign = self.cast(F32X4, sign);
        self.ins().bxor(size, sign)
    }

    /// Widens what a buffer of `dtype` holds.
    pub fn decode(&mut self, dtype: DType, bits: Value) -> Value {
        match dtype {
            DType::BF16 => {
                let bits = self.shift_left(bits, 16);
                self.cast(F32X4, bits)
            }
            DType::F16 => {
                let (sign, size) = (self.mask(bits, 0x8000), self.mask(bits, 0x7fff));
                let (sign, size) = (self.shift_left(sign, 16), self.shift_left(size, 13));
                let signed = self.ins().bor(sign, size);
                let signed = self.cast(F32X4, signed);
                // The product moves the exponent, and normalises subnormals too.
                let finite = self.scale(signed, 2_f32.powi(127 - 15));
                let (infinity, size) = (self.float(f32::INFINITY), self.ins().fabs(finite));
                let special = self.ins().bor(finite, infinity);
                self.when((size, FloatCC::LessThan, 65_536.0), finite, special)
            }
            _ => bits,
        }
    }

    /// Rounds floats to what a buffer of `dtype` holds.
    pub fn encode(&mut self, dtype: DType, x: Value) -> Value {
        let (rounded, nan) = match dtype {
            DType::I32 => return self.ins().fcvt_to_sint_sat(I32X4, x),
            DType::BF16 => (self.drop_bits(x, 16), 0x7fc0),
            DType::F16 => {
                let size = self.ins().fabs(x);
                let overflow = self.float(65_536.0);
                let size = self.at_most(size, overflow);
                let normal = self.drop_bits(size, 13);
                let normal = self.offset(normal, -((127 - 15) << 10));
                // Beside 0.5, the last bit of an `f32` is worth that of a subnormal `f16`.
                let subnormal = self.add(size, 0.5);
                let subnormal = self.cast(I32X4, subnormal);
                let subnormal = self.mask(subnormal, 0x7ff);
                let size = self.when(
                    (size, FloatCC::LessThan, 2_f32.powi(-14)),
                    subnormal,
                    normal,
                );
                let sign = self.cast(I32X4, x);
                let sign = self.shift_right(sign, 16);
                let sign = self.mask(sign, 0x8000);
                (self.ins().bor(size, sign), 0x7e00)
            }
            _ => return x,
        };
        let (is_nan, nan) = (self.ins().fcmp(FloatCC::Unordered, x, x), self.int(nan));
        self.choose(is_nan, nan, rounded)
    }

    /// The bits of `x` without the last `count`, rounded to the nearest, and ties to even.
    fn drop_bits(&mut self, x: Value, count: i64) -> Value {
        let bits = self.cast(I32X4, x);
        let kept = self.shift_right(bits, count);
        let (odd, raised) = (
            self.mask(kept, 1),
            self.offset(bits, (1 << (count - 1)) - 1),
        );
        let raised = self.ins().iadd(raised, odd);
        self.shift_right(raised, count)
    }

    /// The low 16 bits of each lane, side by side at the front.
    pub fn low_halves(&mut self, bits: Value) -> Value {
        let signed = self.shift_left(bits, 16);
        let signed = self.shift_signed(signed, 16);
        self.ins().snarrow(signed, signed)
    }
}
