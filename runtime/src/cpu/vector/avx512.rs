//! A vector as one register of AVX-512.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use bytemuck::{Pod, cast};

use super::{LANES, Vector, Work};

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Avx512(pub __m512i);

macro_rules! binary {
    ($($name:ident: $intrinsic:ident,)*) => {
        methods! { $($name(self, other: Self) -> Self = $intrinsic(transmute(self), transmute(other));)* }
    };
}

/// Keeps the products in the order of the source, where independent sums take turns.
#[inline]
#[target_feature(enable = "avx512f")]
fn pinned(mut sum: __m512i) -> __m512i {
    // SAFETY: no instruction runs.
    unsafe { asm!("/* {0} */", inout(zmm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

/// The optimiser would split the intrinsic in two, to shorten a latency that does not matter here.
#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
fn add_pairs(mut sum: __m512i, a: __m512i, b: __m512i) -> __m512i {
    // SAFETY: it only computes.
    unsafe {
        asm!("vpdpwssd {}, {}, {}", inout(zmm_reg) sum, in(zmm_reg) a, in(zmm_reg) b, options(pure, nomem, nostack, preserves_flags))
    };
    sum
}

/// In assembly, so that the kernels around them need not be compiled with the extension. It is not
/// marked as pure, since the optimiser would then reorder the products, and spill.
#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn add_bf16_pairs(mut sum: __m512i, a: __m512i, b: __m512i) -> __m512i {
    // SAFETY: it only computes, and the caller has the extension.
    unsafe {
        asm!("vdpbf16ps {}, {}, {}", inout(zmm_reg) sum, in(zmm_reg) a, in(zmm_reg) b, options(nomem, nostack, preserves_flags))
    };
    sum
}

#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn to_bf16(values: __m512i) -> __m256i {
    let rounded;
    // SAFETY: as above.
    unsafe {
        asm!("vcvtneps2bf16 {}, {}", lateout(ymm_reg) rounded, in(zmm_reg) values, options(pure, nomem, nostack, preserves_flags))
    };
    rounded
}

impl Avx512 {
    #[inline(always)]
    fn floats(self) -> __m512 {
        // SAFETY: both are 64 bytes of plain data.
        unsafe { transmute(self) }
    }
}

// SAFETY: it is 64 bytes of plain data.
unsafe impl Vector for Avx512 {
    type Floats = Self;
    const REGISTERS: usize = 32;

    #[inline(always)]
    fn compiled<R>(work: impl FnOnce() -> R) -> R {
        // SAFETY: the trait's rule about instructions.
        unsafe { work.with_avx512() }
    }

    #[inline(always)]
    fn splat<T: Pod>(lane: T) -> Self {
        // SAFETY: the trait's rule about instructions.
        Avx512(unsafe { _mm512_set1_epi32(cast(lane)) })
    }

    binary! {
        add: _mm512_add_ps,
        sub: _mm512_sub_ps,
        mul: _mm512_mul_ps,
        div: _mm512_div_ps,
        max: _mm512_max_ps,
        min: _mm512_min_ps,
        and: _mm512_and_si512,
        or: _mm512_or_si512,
        xor: _mm512_xor_si512,
        add_int: _mm512_add_epi32,
        sub_int: _mm512_sub_epi32,
        mul_int: _mm512_mullo_epi32,
        max_int: _mm512_max_epi32,
        dot_pairs: _mm512_madd_epi16,
    }

    methods! {
        from_f16(bits: [u16; LANES]) -> Self = _mm512_cvtph_ps(cast(bits));
        from_u16(values: [u16; LANES]) -> Self = _mm512_cvtepu16_epi32(cast(values));
        from_u8(values: [u8; LANES]) -> Self = _mm512_cvtepu8_epi32(cast(values));
        from_i8(values: [i8; LANES]) -> Self = _mm512_cvtepi8_epi32(cast(values));
        to_i8(self) -> [i8; LANES] = _mm512_cvtepi32_epi8(self.0);
        to_float(self) -> Self = _mm512_cvtepi32_ps(self.0);
        shift_left(self, by: usize) -> Self = _mm512_sllv_epi32(self.0, _mm512_set1_epi32(by as i32));
        shift_right(self, by: usize) -> Self = _mm512_srlv_epi32(self.0, _mm512_set1_epi32(by as i32));
        mul_add(self, factor: Self, term: Self) -> Self =
            _mm512_fmadd_ps(self.floats(), factor.floats(), term.floats());
        largest(self) -> f32 = _mm512_reduce_max_ps(self.floats());
        largest_int(self) -> i32 = _mm512_reduce_max_epi32(self.0);
        sum_int(self) -> i32 = _mm512_reduce_add_epi32(self.0);
        look_up(self, table: [u8; 16]) -> Self =
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(cast(table)), self.0);
        dot(self, codes: Self, inputs: Self) -> Self = pinned(_mm512_dpbusd_epi32(self.0, codes.0, inputs.0));
        add_bf16_pairs(self, a: Self, b: Self) -> Self = add_bf16_pairs(self.0, a.0, b.0);
        pinned(self) -> Self = pinned(self.0);
        to_bf16(self) -> [u16; LANES] = to_bf16(self.0);
        add_pairs(self, a: Self, b: Self) -> Self = add_pairs(self.0, a.0, b.0);
    }
}
