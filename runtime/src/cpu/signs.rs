//! Large levels times many rows, on AVX2 without VNNI.
//!
//! Its product of bytes needs one side unsigned, and saturates unless that side is under 128. So the
//! inputs give their sizes, and their signs go elsewhere at no cost: that of the first of each pair
//! into the widening of its sum, and that of the second into the choice among four copies of the
//! weights. The integers are those of `codes`, in three instructions for its four.

use std::arch::x86_64::*;
use std::mem::{replace, transmute};

use tensorkiln_ir::panels::{PANEL, TILE, UNIT};

use super::blocks::{Blocks, Packed, Reader, Shape};
use super::codes::Kernel;
use super::matmul::Piece;
use super::pieces;
use super::records::{RECORD, Record};
use super::stream::{Stream, fetch};
use super::vector::{Avx2, Vector, eight, four, opaque};

type V = Avx2<false>;
/// A vector for each panel of a tile.
type Wide = [V; TILE / PANEL];

/// The units whose copies fill half of the first cache, and whose inputs are one vector.
const UNITS: usize = 2;
/// The rows whose signs are taken apart together, well before they are used.
const BAND: usize = 8;

/// The bytes of a quad that each copy negates.
const NEGATED: [u32; 4] = [0, 0xff00, 0xff00_0000, 0xff00_ff00];

/// One unit of a tile's weights.
#[repr(C)]
struct Copies {
    quads: [[Wide; 4]; 8],
    scales: [Wide; 2],
    factors: Wide,
}

impl Copies {
    /// Reads the current unit.
    #[inline(always)]
    unsafe fn fill<R: Reader<V>>(&mut self, blocks: &Blocks, reader: &R, stream: &mut Stream) {
        // A table has no -128. For full bytes, the record's seeds make up for the missing 1.
        let exact = const { matches!(R::ONLY, Some((_, true))) };
        // SAFETY: the caller's promise, and the rule about the instructions of `V`.
        unsafe {
            eight(
                #[inline(always)]
                |index| {
                    stream.tick();
                    four(
                        #[inline(always)]
                        |panel| {
                            let levels = reader.quad(panel, index, true);
                            for (copy, mask) in self.quads[index].iter_mut().zip(NEGATED) {
                                let mask = V::splat(mask);
                                let mut halves = levels.xor(mask).0;
                                if exact {
                                    halves[0] = _mm256_sub_epi8(halves[0], mask.0[0]);
                                    halves[1] = _mm256_sub_epi8(halves[1], mask.0[1]);
                                }
                                copy[panel] = Avx2(halves);
                            }
                        },
                    );
                },
            );
            for panel in 0..4 {
                self.factors[panel] = reader.factors(panel)[0];
                if blocks.coding.nested() {
                    self.scales[0][panel] = reader.scale(panel, 0, true);
                    self.scales[1][panel] = reader.scale(panel, 1, true);
                }
            }
        }
    }
}

/// The quads of one row, for `UNITS` units.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Inputs {
    sizes: [[u8; 4]; 16],
    /// 1 or -1, as the first of each pair is.
    signs: [[i16; 2]; 16],
    /// The distance to the copy that has the signs of the second ones, relative to the first.
    copies: [u32; 16],
}

impl Inputs {
    #[inline(always)]
    fn new(quads: V) -> Self {
        let mut vectors = [quads.sizes(); 3];
        for (half, quads) in quads.0.into_iter().enumerate() {
            let distances = V::splat([-1, -2].map(|copy| copy * size_of::<Wide>() as i16)).0[0];
            // SAFETY: the rule about the instructions of `V`.
            unsafe {
                let firsts = _mm256_slli_epi16::<8>(quads);
                let differ = _mm256_srai_epi16::<15>(_mm256_xor_si256(quads, firsts));
                vectors[1].0[half] =
                    _mm256_or_si256(_mm256_srai_epi16::<15>(firsts), _mm256_set1_epi16(1));
                vectors[2].0[half] = _mm256_madd_epi16(differ, distances);
            }
        }
        // SAFETY: both are plain data.
        unsafe { transmute(vectors) }
    }
}

/// The kernel for wide blocks.
pub fn select(blocks: &Blocks) -> Kernel {
    let Shape { nested, halves, .. } = blocks.shape;
    match (blocks.table, nested, halves) {
        (None, ..) => multiply::<8, false, 1, false>,
        (_, false, _) => multiply::<4, true, 1, false>,
        (_, true, false) => multiply::<4, true, 1, true>,
        (_, true, true) => multiply::<4, true, 2, true>,
    }
}

/// A unit has `RUNS` runs, and a `NESTED` block is the whole piece.
unsafe fn multiply<const BITS: usize, const TABLE: bool, const RUNS: usize, const NESTED: bool>(
    blocks: &Blocks,
    piece: &Piece,
    shared_stream: &mut Stream,
) {
    // SAFETY: the piece has these blocks, records and rows of the tile. The buffer holds the copies,
    // and the sums of a block for a whole batch.
    V::compiled(
        #[inline(always)]
        move || unsafe {
            let (piece, mut stream) = (*piece, *shared_stream);
            let copies = piece.buffer.cast::<Copies>();
            let (levels, tile) = (copies.add(UNITS).cast::<Wide>(), piece.tile.cast::<Wide>());
            let records = piece.inputs.cast::<Record>();
            let mut reader = <Packed<BITS, TABLE, 4> as Reader<V>>::new(blocks, &piece, 0);
            let mut inputs = [Inputs::new(V::splat(0)); BAND];
            let all = piece.depth / UNIT;
            stream.spread(piece.bytes, all * 8 + all.div_ceil(UNITS) * piece.rows);

            for units in pieces(0..all, UNITS) {
                for unit in units.clone() {
                    if !NESTED || unit == 0 {
                        Reader::<V>::start_block(&mut reader);
                    }
                    (*copies.add(unit % UNITS)).fill(blocks, &reader, &mut stream);
                    Reader::<V>::next_unit(&mut reader);
                }
                for band in pieces(0..piece.rows, BAND) {
                    for (row, inputs) in band.clone().zip(&mut inputs) {
                        let record = &*records.add(row);
                        let quads = record.quads.as_ptr().add(8 * units.start);
                        *inputs = Inputs::new(V::load(quads));
                        let ahead = [
                            quads.addr(),
                            record.scales.as_ptr().addr(),
                            record.seeds.as_ptr().addr(),
                        ];
                        fetch::<true>(
                            &ahead.map(|address| address + BAND * RECORD)
                                [..if TABLE { 2 } else { 3 }],
                        );
                    }
                    for (row, inputs) in band.zip(&inputs) {
                        let record = &*opaque(records.add(row));
                        let levels = &mut *opaque(levels.add(row)).cast_mut();
                        let totals = &mut *opaque(tile.add(row)).cast_mut();
                        if NESTED && units.start == 0 {
                            *levels = [V::splat(0); 4];
                        }
                        stream.tick();
                        for unit in units.clone() {
                            let copies = &*opaque(copies.add(unit % UNITS));
                            let inputs =
                                &*opaque((&raw const *inputs).byte_add(unit % UNITS * UNIT));
                            let seed = if TABLE {
                                0
                            } else {
                                record.seeds[2 * unit % 16]
                            };
                            let mut sums = [V::splat(seed); 4];
                            eight(
                                #[inline(always)]
                                |index| {
                                    let copy = (&raw const *copies)
                                        .byte_add(inputs.copies[index] as usize);
                                    let weights = &(*opaque(copy)).quads[index][0];
                                    let sizes = V::splat(inputs.sizes[index]);
                                    let signs = V::splat(inputs.signs[index]);
                                    four(
                                        #[inline(always)]
                                        |at| {
                                            sums[at] = sums[at].dot_signs(sizes, weights[at], signs)
                                        },
                                    );
                                    if NESTED && (index + 1) % (8 / RUNS) == 0 {
                                        let scales = &copies.scales[index / (8 / RUNS)];
                                        four(
                                            #[inline(always)]
                                            |at| {
                                                let sum = replace(&mut sums[at], V::splat(0));
                                                levels[at] =
                                                    levels[at].add_int(sum.mul_int(scales[at]));
                                            },
                                        );
                                    }
                                },
                            );
                            if NESTED && unit + 1 < all {
                                continue;
                            }
                            let block = if NESTED { 0 } else { unit };
                            four(
                                #[inline(always)]
                                |at| {
                                    let sum = if NESTED { levels[at] } else { sums[at] };
                                    let factors = [copies.factors[at]; 2];
                                    totals[at] =
                                        record.finish(block, totals[at], factors, sum, None);
                                },
                            );
                        }
                    }
                }
            }
            *shared_stream = stream;
        },
    );
}
