//! Sixteen lanes of 32 bits. The microkernels are written once, over [`Vector`].

/// Defines methods by intrinsics, whose results are read as the type that each returns.
#[cfg(target_arch = "x86_64")]
macro_rules! methods {
    ($($name:ident $parameters:tt -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        #[allow(clippy::useless_transmute, clippy::missing_transmute_annotations)]
        fn $name $parameters -> $result {
            // SAFETY: the trait's rule about instructions. All these types are plain data.
            unsafe { std::mem::transmute($body) }
        }
    )*};
}

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;

use std::arch::asm;
use std::array::from_fn;
use std::mem::transmute_copy;

use bytemuck::{Pod, cast};
use half::{bf16, f16};

#[cfg(target_arch = "x86_64")]
pub use {avx2::Avx2, avx512::Avx512};

/// The lanes of a vector.
pub const LANES: usize = 16;

/// Declares methods that combine the lanes of two vectors, read as one type.
macro_rules! lanewise {
    ($($(#[$doc:meta])* $name:ident: |$a:ident, $b:ident: $ty:ty| $body:expr;)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        fn $name(self, other: Self) -> Self {
            let (a, b) = (self.lanes::<$ty>(), other.lanes::<$ty>());
            Self::new(from_fn(|lane| {
                let ($a, $b) = (a[lane], b[lane]);
                $body
            }))
        }
    )*};
}

/// Lanes that each method reads as `f32`, `i32`, two `i16` or four bytes. The bodies here define
/// the methods, and are the portable tier.
///
/// # Safety
/// An implementation is 64 bytes of plain data. Its methods run only on a processor that has its
/// instructions, which `Kernels::load` checks.
pub unsafe trait Vector: Copy + 'static {
    /// The same vector without what only integers need, so that kernels of floats exist once.
    type Floats: Vector;
    /// How many vectors the registers hold.
    const REGISTERS: usize;
    /// Whether [`dot`](Self::dot) keeps two wrapping `i16` sums in a lane, one for each pair of
    /// bytes. Its codes must then be under 128.
    const SHORT_SUMS: bool = false;

    /// Runs `work`, which must be inlined, in a function that may use the vector's instructions.
    #[inline(always)]
    fn compiled<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    fn new<T: Pod>(lanes: [T; LANES]) -> Self {
        // SAFETY: both are 64 bytes of plain data.
        unsafe { transmute_copy(&cast::<_, [u32; LANES]>(lanes)) }
    }

    #[inline(always)]
    fn lanes<T: Pod>(self) -> [T; LANES] {
        // SAFETY: both are 64 bytes of plain data.
        cast::<[u32; LANES], _>(unsafe { transmute_copy(&self) })
    }

    #[inline(always)]
    fn splat<T: Pod>(lane: T) -> Self {
        Self::new([lane; LANES])
    }

    /// # Safety
    /// 64 bytes can be read.
    #[inline(always)]
    unsafe fn load<T>(from: *const T) -> Self {
        // SAFETY: the caller's promise.
        unsafe { from.cast::<Self>().read_unaligned() }
    }

    /// # Safety
    /// 64 bytes can be written.
    #[inline(always)]
    unsafe fn store<T>(self, to: *mut T) {
        // SAFETY: the caller's promise.
        unsafe { to.cast::<Self>().write_unaligned(self) }
    }

    #[inline(always)]
    fn from_f16(bits: [u16; LANES]) -> Self {
        // The product moves the exponent, and normalises subnormals too.
        let widen = |bits: u32| f32::from_bits((bits & 0x8000) << 16 | (bits & 0x7fff) << 13);
        let finite = bits.map(|bits| widen(bits.into()) * f32::from_bits((2 * 127 - 15) << 23));
        let special = |x: f32| f32::from_bits(x.to_bits() | f32::INFINITY.to_bits());
        Self::new(finite.map(|x| {
            if x.abs() > f16::MAX.to_f32_const() {
                special(x)
            } else {
                x
            }
        }))
    }

    #[inline(always)]
    fn from_u16(values: [u16; LANES]) -> Self {
        Self::new(values.map(u32::from))
    }

    #[inline(always)]
    fn from_u8(values: [u8; LANES]) -> Self {
        Self::new(values.map(u32::from))
    }

    #[inline(always)]
    fn from_i8(values: [i8; LANES]) -> Self {
        Self::new(values.map(i32::from))
    }

    /// Integers that fit.
    #[inline(always)]
    fn to_i8(self) -> [i8; LANES] {
        self.lanes::<i32>().map(|lane| lane as i8)
    }

    #[inline(always)]
    fn to_float(self) -> Self {
        Self::new(self.lanes::<i32>().map(|lane| lane as f32))
    }

    lanewise! {
        add: |a, b: f32| a + b;
        sub: |a, b: f32| a - b;
        mul: |a, b: f32| a * b;
        div: |a, b: f32| a / b;
        /// `other` if either is NaN.
        max: |a, b: f32| if a > b { a } else { b };
        /// `other` if either is NaN.
        min: |a, b: f32| if a < b { a } else { b };
        and: |a, b: u32| a & b;
        or: |a, b: u32| a | b;
        xor: |a, b: u32| a ^ b;
        add_int: |a, b: i32| a.wrapping_add(b);
        sub_int: |a, b: i32| a.wrapping_sub(b);
        mul_int: |a, b: i32| a.wrapping_mul(b);
        max_int: |a, b: i32| a.max(b);
        /// The sum of the products of two `i16`.
        dot_pairs: |a, b: [i16; 2]| a[0] as i32 * b[0] as i32 + a[1] as i32 * b[1] as i32;
    }

    #[inline(always)]
    fn shift_left(self, by: usize) -> Self {
        Self::new(self.lanes::<u32>().map(|lane| lane << by))
    }

    #[inline(always)]
    fn shift_right(self, by: usize) -> Self {
        Self::new(self.lanes::<u32>().map(|lane| lane >> by))
    }

    /// `self * factor + term`, rounded once where the processor can.
    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        self.mul(factor).add(term)
    }

    /// The same value, computed in the order of the source, where the optimiser's would spill.
    #[inline(always)]
    fn pinned(self) -> Self {
        self
    }

    /// Adds the products of two `i16`.
    #[inline(always)]
    fn add_pairs(self, a: Self, b: Self) -> Self {
        self.add_int(a.dot_pairs(b))
    }

    /// Adds the products of two `bf16`. AVX-512 needs its extension for them, here and below.
    #[inline(always)]
    fn add_bf16_pairs(self, a: Self, b: Self) -> Self {
        let high = Self::splat(0xffff_0000_u32);
        let sum = a.and(high).mul_add(b.and(high), self);
        a.shift_left(16).mul_add(b.shift_left(16), sum)
    }

    /// The nearest `bf16`.
    #[inline(always)]
    fn to_bf16(self) -> [u16; LANES] {
        self.lanes().map(|lane| bf16::from_f32(lane).to_bits())
    }

    /// The largest float.
    #[inline(always)]
    fn largest(self) -> f32 {
        self.lanes().into_iter().fold(f32::MIN, f32::max)
    }

    #[inline(always)]
    fn largest_int(self) -> i32 {
        self.lanes().into_iter().fold(i32::MIN, i32::max)
    }

    #[inline(always)]
    fn sum_int(self) -> i32 {
        self.lanes().into_iter().fold(0, i32::wrapping_add)
    }

    /// The entry of `table` for each byte, which is under 16.
    #[inline(always)]
    fn look_up(self, table: [u8; 16]) -> Self {
        let entries = |codes: [u8; 4]| codes.map(|code| table[usize::from(code & 15)]);
        Self::new(self.lanes().map(entries))
    }

    /// Adds the products of four unsigned `codes` and four signed `inputs`.
    #[inline(always)]
    fn dot(self, codes: Self, inputs: Self) -> Self {
        // Even and odd bytes as `i16`, which every instruction set can multiply.
        let even = |bytes: Self| bytes.and(Self::splat(0x00ff_00ff));
        let signed = |shift| {
            Self::new(
                inputs
                    .lanes::<[i16; 2]>()
                    .map(|p| p.map(|x| x << shift >> 8)),
            )
        };
        let (low, high) = (even(codes), even(codes.shift_right(8)));
        self.add_int(low.dot_pairs(signed(8)))
            .add_int(high.dot_pairs(signed(0)))
    }

    /// The same for codes of any size, into `i32`. With short sums, the codes are signed.
    #[inline(always)]
    fn dot_wide(self, codes: Self, inputs: Self) -> Self {
        self.dot(codes, inputs)
    }

    /// The size of each signed byte.
    #[inline(always)]
    fn sizes(self) -> Self {
        Self::new(
            self.lanes::<[i8; 4]>()
                .map(|quad| quad.map(i8::unsigned_abs)),
        )
    }
}

/// Calls a closure in a function that may use some instructions. As methods of the closure, these
/// are compiled with its module, and not all in one unit.
#[cfg(target_arch = "x86_64")]
trait Work<R>: FnOnce() -> R + Sized {
    #[inline(never)]
    #[target_feature(enable = "avx2,fma,f16c")]
    unsafe fn with_avx2(self) -> R {
        align_frame();
        self()
    }

    #[inline(never)]
    #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
    unsafe fn with_vnni(self) -> R {
        align_frame();
        self()
    }

    #[inline(never)]
    #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
    unsafe fn with_avx512(self) -> R {
        align_frame();
        self()
    }
}

#[cfg(target_arch = "x86_64")]
impl<R, F: FnOnce() -> R> Work<R> for F {}

/// Aligns the caller's frame to a cache line. Otherwise vectors are spilled wherever the stack
/// happens to be, and one that straddles two pages slows a whole kernel by a fifth.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn align_frame() {
    #[repr(align(64))]
    struct Line(#[expect(dead_code)] u8);
    std::hint::black_box(&Line(std::hint::black_box(0)));
}

/// Hides where `address` came from. The optimiser would add an index to it in every access, which
/// costs an x86 processor a slot each time.
#[inline(always)]
pub fn opaque<T>(address: *const T) -> *const T {
    let mut bits = address.expose_provenance();
    // SAFETY: no instruction runs.
    unsafe { asm!("/* {0} */", inout(reg) bits, options(pure, nomem, nostack, preserves_flags)) };
    std::ptr::with_exposed_provenance(bits)
}

/// Calls `step` with 0 to 7, as constants. The optimiser would not unroll so long a loop.
#[inline(always)]
pub fn eight(mut step: impl FnMut(usize)) {
    macro_rules! steps { ($($index:literal)*) => { $(step($index);)* }; }
    steps!(0 1 2 3 4 5 6 7);
}

/// The same with 0 to 3.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn four(mut step: impl FnMut(usize)) {
    step(0);
    step(1);
    step(2);
    step(3);
}

/// Plain arrays, which the compiler vectorises as it can.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Portable([u32; LANES]);

// SAFETY: it is 64 bytes of plain data, and needs no instructions.
unsafe impl Vector for Portable {
    type Floats = Self;
    const REGISTERS: usize = 4;
}
