//! The keys or the values of one step, as the right side of its products. Floats are read where they
//! are, and codes are first expanded into the thread's buffer.

use std::array::from_fn;
use std::ops::Range;

use tensorkiln_ir::{Cache, CacheType};

use crate::cpu::codes::field;
use crate::cpu::floats::{BF16, F16, F32, Product, SIDE};
use crate::cpu::stream::{Stream, prefetch};
use crate::cpu::vector::{LANES, Vector};

const BLOCK: usize = CacheType::BLOCK;

/// One head of a cache, from some position to the end of its page. Keys are contiguous along the
/// positions, and values along the elements.
///
/// Its unsafe methods need positions and elements that it has, at most [`SIDE`] of each, a thread's
/// buffer, and a processor that has `V`.
#[derive(Clone, Copy)]
pub struct Window {
    pub cache: Cache,
    pub start: *const u8,
    /// Those of the first block, if it is quantized. Each other block's are a page further on.
    pub scales: *const u16,
    pub page: usize,
}

impl Window {
    /// A row for each element, and the distance between rows.
    pub unsafe fn keys<V: Vector>(
        &self,
        positions: Range<usize>,
        elements: Range<usize>,
        buffer: *mut u8,
    ) -> (*const u8, usize) {
        let stride = self.cache.strides[3];
        // SAFETY: the caller's promise.
        unsafe {
            match self.cache.ty {
                CacheType::Q8_0 => self.expand_keys::<V, 8>(positions, elements, buffer.cast()),
                CacheType::Q4_0 => self.expand_keys::<V, 4>(positions, elements, buffer.cast()),
                _ => return (self.float(positions.start, elements.start), stride),
            }
        }
        (buffer, SIDE)
    }

    /// A row for each position, and the distance between rows.
    pub unsafe fn values<V: Vector>(
        &self,
        positions: Range<usize>,
        elements: Range<usize>,
        buffer: *mut u8,
    ) -> (*const u8, usize) {
        let stride = self.cache.strides[1];
        // SAFETY: the caller's promise.
        unsafe {
            match self.cache.ty {
                CacheType::Q8_0 => self.expand_values::<V, 8>(positions, elements, buffer.cast()),
                CacheType::Q4_0 => self.expand_values::<V, 4>(positions, elements, buffer.cast()),
                _ => return (self.float(positions.start, elements.start), stride),
            }
        }
        (buffer, SIDE)
    }

    /// The size of an element of such rows.
    pub fn element_bytes(&self) -> usize {
        match self.cache.ty {
            CacheType::F16 | CacheType::BF16 => 2,
            CacheType::Q8_0 | CacheType::Q4_0 => 4,
        }
    }

    /// Computes a product with such rows, and meanwhile fetches so many `bytes` of `stream`.
    pub unsafe fn multiply<V: Vector>(
        &self,
        product: Product,
        buffer: *mut u8,
        stream: &mut Stream,
        bytes: usize,
    ) {
        let add = match self.cache.ty {
            CacheType::F16 => Product::add::<V, F16>,
            CacheType::BF16 => Product::add::<V, BF16>,
            CacheType::Q8_0 | CacheType::Q4_0 => Product::add::<V, F32>,
        };
        // SAFETY: the caller's promise. A product of `f32` leaves the buffer alone.
        unsafe { add(product, buffer, stream, bytes) }
    }

    pub fn prefetch_scales(&self) {
        for block in (0..self.cache.size / BLOCK).filter(|_| !self.scales.is_null()) {
            for position in [0, SIDE / 2] {
                prefetch(
                    self.scales
                        .wrapping_add(block * self.page + position)
                        .addr(),
                );
            }
        }
    }

    fn float(&self, position: usize, element: usize) -> *const u8 {
        let strides = self.cache.strides;
        (self.start).wrapping_add(2 * (position * strides[1] + element * strides[3]))
    }

    /// The scales of a block at 16 positions.
    #[inline(always)]
    unsafe fn scales<V: Vector>(&self, block: usize, position: usize) -> V {
        // SAFETY: the caller's promise, and the bytes after every buffer.
        V::from_f16(unsafe { field(self.scales.cast(), 2 * (block * self.page + position)) })
    }

    unsafe fn expand_keys<V: Vector, const BITS: usize>(
        self,
        positions: Range<usize>,
        elements: Range<usize>,
        rows: *mut f32,
    ) {
        let (words, stride) = (self.start.cast::<u32>(), self.cache.strides[3]);
        V::compiled(
            #[inline(always)]
            // SAFETY: the caller's promise, and the bytes after every buffer.
            move || unsafe {
                for first in elements.clone().step_by(BLOCK) {
                    for position in positions.clone().step_by(LANES) {
                        let scales = self.scales::<V>(first / BLOCK, position);
                        let rows =
                            rows.add((first - elements.start) * SIDE + position - positions.start);
                        for word in 0..BITS {
                            let codes = V::load(
                                words.add((first / BLOCK * BITS + word) * stride + position),
                            );
                            for bit in (0..BLOCK / BITS).map(|field| field * BITS) {
                                scaled::<V, BITS>(codes.shift_right(bit), scales)
                                    .store(rows.add((bit + word) * SIDE));
                            }
                        }
                    }
                }
            },
        );
    }

    unsafe fn expand_values<V: Vector, const BITS: usize>(
        self,
        positions: Range<usize>,
        elements: Range<usize>,
        rows: *mut f32,
    ) {
        let (words, stride) = (self.start.cast::<u32>(), self.cache.strides[1]);
        V::compiled(
            #[inline(always)]
            // SAFETY: the caller's promise, and the bytes after every buffer.
            move || unsafe {
                for first in elements.clone().step_by(BLOCK) {
                    for start in positions.clone().step_by(LANES) {
                        let scales = self.scales::<V>(first / BLOCK, start).lanes::<f32>();
                        for (position, &scale) in (start..positions.end).zip(&scales) {
                            let block = words.add(position * stride + first / BLOCK * BITS);
                            let block = block.cast::<[u32; BITS]>().read();
                            let codes =
                                V::new(from_fn(|lane| block[lane % BITS] >> (lane - lane % BITS)));
                            let row = rows
                                .add((position - positions.start) * SIDE + first - elements.start);
                            for half in [0, LANES] {
                                scaled::<V, BITS>(codes.shift_right(half), V::splat(scale))
                                    .store(row.add(half));
                            }
                        }
                    }
                }
            },
        );
    }
}

/// What the lowest code of each lane stands for.
#[inline(always)]
fn scaled<V: Vector, const BITS: usize>(codes: V, scales: V) -> V {
    let codes = codes.and(V::splat((1_u32 << BITS) - 1)).to_float();
    codes.mul_add(scales, scales.mul(V::splat(-((1 << (BITS - 1)) as f32))))
}
