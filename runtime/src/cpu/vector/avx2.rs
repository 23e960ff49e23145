//! A vector as two registers of AVX2, with or without VNNI.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::{Pod, cast};

use super::{LANES, Vector, Work};

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Avx2<const VNNI: bool>(pub [__m256i; 2]);

/// Applies a function to the first halves of its operands, and to the second.
macro_rules! both {
    ($function:ident($($operand:expr),*)) => {
        [$function($(cast($operand[0])),*), $function($(cast($operand[1])),*)]
    };
}

macro_rules! binary {
    ($($name:ident: $intrinsic:ident,)*) => {
        methods! { $($name(self, other: Self) -> Self = both!($intrinsic(self.0, other.0));)* }
    };
}

/// Combines all lanes into the first.
macro_rules! fold {
    ($vector:expr, $combine:ident) => {{
        let [a, b, c, d]: [__m128i; 4] = cast($vector.0);
        let x = $combine($combine(cast(a), cast(c)), $combine(cast(b), cast(d)));
        let x = $combine(x, cast(_mm_shuffle_epi32::<0b01_00_11_10>(cast(x))));
        _mm_cvtsi128_si32(cast($combine(x, cast(_mm_shuffle_epi32::<1>(cast(x))))))
    }};
}

/// Hides `sum` from the optimiser, which would make a tree of a chain of additions, and spill.
#[inline]
#[target_feature(enable = "avx2")]
fn pinned(mut sum: __m256i) -> __m256i {
    // SAFETY: no instruction runs.
    unsafe { asm!("/* {0} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

#[inline]
#[target_feature(enable = "avx2")]
fn dot_short(sums: __m256i, codes: __m256i, inputs: __m256i) -> __m256i {
    pinned(_mm256_add_epi16(sums, _mm256_maddubs_epi16(codes, inputs)))
}

#[inline]
#[target_feature(enable = "avx2,avxvnni")]
fn dot_fused(sum: __m256i, codes: __m256i, inputs: __m256i) -> __m256i {
    pinned(_mm256_dpbusd_avx_epi32(sum, codes, inputs))
}

#[inline]
#[target_feature(enable = "avx2,avxvnni")]
fn add_pairs_fused(mut sum: __m256i, a: __m256i, b: __m256i) -> __m256i {
    // SAFETY: it only computes. The optimiser would split the intrinsic in two.
    unsafe {
        asm!("{{vex}} vpdpwssd {}, {}, {}", inout(ymm_reg) sum, in(ymm_reg) a, in(ymm_reg) b, options(pure, nomem, nostack, preserves_flags))
    };
    sum
}

#[inline]
#[target_feature(enable = "avx2")]
fn dot_signs(sum: __m256i, sizes: __m256i, signed: __m256i, signs: __m256i) -> __m256i {
    let pairs = _mm256_maddubs_epi16(sizes, signed);
    pinned(_mm256_add_epi32(sum, _mm256_madd_epi16(pairs, signs)))
}

/// With the signs moved to the inputs, no pair of products can saturate.
#[inline]
#[target_feature(enable = "avx2")]
fn dot_signed(sum: __m256i, levels: __m256i, sizes: __m256i, inputs: __m256i) -> __m256i {
    let ones = _mm256_set1_epi16(1);
    dot_signs(sum, sizes, _mm256_sign_epi8(inputs, levels), ones)
}

impl Avx2<false> {
    /// Adds the products of four `sizes` and four `signed` bytes, with an `i16` sign for each pair.
    #[inline(always)]
    pub fn dot_signs(self, sizes: Self, signed: Self, signs: Self) -> Self {
        // SAFETY: the trait's rule about instructions.
        Avx2(unsafe { both!(dot_signs(self.0, sizes.0, signed.0, signs.0)) })
    }
}

/// Each half of `bytes`, at the front of a register.
#[inline(always)]
fn halves(bytes: [u8; LANES]) -> [[u64; 2]; 2] {
    let [low, high] = cast(bytes);
    [[low, 0], [high, 0]]
}

// SAFETY: it is 64 bytes of plain data.
unsafe impl<const VNNI: bool> Vector for Avx2<VNNI> {
    type Floats = Avx2<false>;
    const REGISTERS: usize = 8;
    const SHORT_SUMS: bool = !VNNI;

    #[inline(always)]
    fn compiled<R>(work: impl FnOnce() -> R) -> R {
        // SAFETY: the trait's rule about instructions.
        unsafe {
            if VNNI {
                work.with_vnni()
            } else {
                work.with_avx2()
            }
        }
    }

    #[inline(always)]
    fn splat<T: Pod>(lane: T) -> Self {
        // SAFETY: the trait's rule about instructions.
        Avx2([unsafe { _mm256_set1_epi32(cast(lane)) }; 2])
    }

    binary! {
        add: _mm256_add_ps,
        sub: _mm256_sub_ps,
        mul: _mm256_mul_ps,
        div: _mm256_div_ps,
        max: _mm256_max_ps,
        min: _mm256_min_ps,
        and: _mm256_and_si256,
        or: _mm256_or_si256,
        xor: _mm256_xor_si256,
        add_int: _mm256_add_epi32,
        sub_int: _mm256_sub_epi32,
        mul_int: _mm256_mullo_epi32,
        max_int: _mm256_max_epi32,
        dot_pairs: _mm256_madd_epi16,
    }

    methods! {
        from_f16(bits: [u16; LANES]) -> Self = both!(_mm256_cvtph_ps(cast::<_, [__m128i; 2]>(bits)));
        from_u16(values: [u16; LANES]) -> Self =
            both!(_mm256_cvtepu16_epi32(cast::<_, [__m128i; 2]>(values)));
        from_u8(values: [u8; LANES]) -> Self = both!(_mm256_cvtepu8_epi32(halves(values)));
        from_i8(values: [i8; LANES]) -> Self = both!(_mm256_cvtepi8_epi32(halves(cast(values))));
        to_i8(self) -> [i8; LANES] = {
            let words = _mm256_packs_epi32(self.0[0], self.0[1]);
            let [low, high]: [__m128i; 2] = cast(words);
            _mm_shuffle_epi32::<0b11_01_10_00>(_mm_packs_epi16(low, high))
        };
        to_float(self) -> Self = both!(_mm256_cvtepi32_ps(self.0));
        shift_left(self, by: usize) -> Self = both!(_mm256_sllv_epi32(self.0, Self::splat(by as i32).0));
        shift_right(self, by: usize) -> Self = both!(_mm256_srlv_epi32(self.0, Self::splat(by as i32).0));
        mul_add(self, factor: Self, term: Self) -> Self = both!(_mm256_fmadd_ps(self.0, factor.0, term.0));
        largest(self) -> f32 = f32::from_bits(fold!(self, _mm_max_ps) as u32);
        largest_int(self) -> i32 = fold!(self, _mm_max_epi32);
        sum_int(self) -> i32 = fold!(self, _mm_add_epi32);
        pinned(self) -> Self = both!(pinned(self.0));
        sizes(self) -> Self = both!(_mm256_abs_epi8(self.0));
        look_up(self, table: [u8; 16]) -> Self = both!(_mm256_shuffle_epi8([[table; 2]; 2], self.0));
        dot(self, codes: Self, inputs: Self) -> Self = if VNNI {
            both!(dot_fused(self.0, codes.0, inputs.0))
        } else {
            both!(dot_short(self.0, codes.0, inputs.0))
        };
        add_pairs(self, a: Self, b: Self) -> Self = if VNNI {
            both!(add_pairs_fused(self.0, a.0, b.0))
        } else {
            self.add_int(a.dot_pairs(b)).0
        };
        dot_wide(self, codes: Self, inputs: Self) -> Self = if VNNI {
            self.dot(codes, inputs).0
        } else {
            both!(dot_signed(self.0, codes.0, codes.sizes().0, inputs.0))
        };
    }
}
