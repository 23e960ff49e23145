//! Pieces of a matmul in the tiles of AMX.
//!
//! Quantized weights give the same integers as in `codes`, and so the same bits. Tiles multiply no
//! floats but `bf16`, so an input is split into the sum of two. `f16` weights stay with vectors:
//! splitting them too would slow a single row, whose bits must be those of any batch.

use std::arch::asm;
use std::arch::x86_64::*;

use tensorkiln_ir::panels::{Fields, PANEL, Packing, TILE, UNIT};
use tensorkiln_ir::{Coding, Layout, Levels};

use super::blocks::{factors, for_bits, minimums, offset, quad, table};
use super::codes::field;
use super::matmul::Piece;
use super::pieces;
use super::records::{RECORD, Record};
use super::stream::Stream;
use super::vector::{Avx512 as V, Vector, eight, opaque};

/// The rows of a tile, and its size.
const ROWS: usize = 16;
const BYTES: usize = 1024;
/// From this many rows, tiles beat vectors on quantized weights.
const WORTHWHILE: usize = 13;
/// The depth of a chunk, and the size of a record of split floats.
const CHUNK: usize = 256;
const SPLIT: usize = 4 * CHUNK + 64;

macro_rules! load {
    ($tile:literal, $from:expr, $stride:expr) => {
        asm!(concat!("tileloadd tmm", $tile, ", [{} + {}]"), in(reg) $from, in(reg) $stride, options(nostack, readonly, preserves_flags))
    };
}

/// The same, without pushing other data out of the first cache.
macro_rules! load_once {
    ($tile:literal, $from:expr, $stride:expr) => {
        asm!(concat!("tileloaddt1 tmm", $tile, ", [{} + {}]"), in(reg) $from, in(reg) $stride, options(nostack, readonly, preserves_flags))
    };
}

macro_rules! store {
    ($tile:literal, $to:expr, $stride:expr) => {
        asm!(concat!("tilestored [{} + {}], tmm", $tile), in(reg) $to, in(reg) $stride, options(nostack, preserves_flags))
    };
}

/// An instruction on tiles alone.
macro_rules! tiles {
    ($($instruction:literal),*) => { asm!($($instruction),*, options(nostack, nomem, preserves_flags)) };
}

/// This thread's tiles, set up for one kind of weights.
pub struct Tiles {
    layout: Layout,
    kernel: unsafe fn(&Layout, &Piece, &mut Stream),
}

impl Tiles {
    /// The tiles for so many rows, if they are the best way.
    ///
    /// # Safety
    /// The process may use AMX.
    pub unsafe fn new(packing: &Packing, rows: usize) -> Option<Tiles> {
        let signed = |coding: &Coding| match coding.levels {
            Levels::Offset(offset) => {
                offset <= 128 && (1 << coding.bits) - i32::from(offset) <= 128
            }
            Levels::Table(_) => true,
        };

        // Tiles 4 and 5 hold inputs, and 6 and 7 weights, with so many bytes of depth.
        let (kernel, depth): (unsafe fn(&Layout, &Piece, &mut Stream), u8) = match packing.layout {
            Layout::Float(_) if packing.tiled => (floats, 64),
            Layout::Codes(coding) if rows >= WORTHWHILE && signed(&coding) => match coding.block {
                CHUNK if !coding.minimums => (nested::<0>, 64),
                CHUNK if coding.group == 32 => (nested::<4>, 64),
                CHUNK => (nested::<8>, 64),
                UNIT if coding.paired() => return None,
                UNIT if coding.minimums => (plain::<true>, 32),
                UNIT => (plain::<false>, 32),
                _ => return None,
            },
            _ => return None,
        };
        let mut palette = [0_u8; 64];
        palette[0] = 1;
        for tile in 0..8 {
            palette[16 + 2 * tile] = if matches!(tile, 4 | 5) { depth } else { 64 };
            palette[48 + tile] = match tile {
                6 | 7 => depth / 4,
                // Shorter tiles take less time.
                _ if packing.tiled => rows.min(ROWS) as u8,
                _ => ROWS as u8,
            };
        }
        // SAFETY: the caller's promise, and the palette is valid.
        unsafe {
            asm!("ldtilecfg [{}]", in(reg) &palette, options(nostack, readonly, preserves_flags))
        };
        Some(Tiles {
            layout: packing.layout,
            kernel,
        })
    }

    /// # Safety
    /// `piece` lies inside buffers of this packing.
    #[inline]
    pub unsafe fn multiply(&self, piece: &Piece, stream: &mut Stream) {
        // SAFETY: the caller's promise.
        unsafe { (self.kernel)(&self.layout, piece, stream) }
    }
}

impl Drop for Tiles {
    fn drop(&mut self) {
        // SAFETY: `new` has used the tiles. Released, they cost the system nothing to save.
        unsafe { tiles!("tilerelease") }
    }
}

/// Writes the record of a chunk of `values`: the high and the low parts of each 32, whose sums are
/// within 2^-17 of them.
///
/// # Safety
/// `record` has room for one, and the processor has AVX-512.
pub unsafe fn split(values: &[f32], record: *mut u8) {
    // SAFETY: the caller's promise.
    V::compiled(
        #[inline(always)]
        move || unsafe {
            for (index, &values) in values.as_chunks().0.iter().enumerate() {
                let (half, to) = (
                    V::splat(0x8000),
                    record.add(index / 2 * 128 + index % 2 * 32),
                );
                let high = V::new(values).add_int(half).and(V::splat(0xffff_0000_u32));
                for (part, at) in [(high, 0), (V::new(values).sub(high).add_int(half), 64)] {
                    _mm256_storeu_si256(
                        to.add(at).cast(),
                        _mm512_cvtepi32_epi16(part.shift_right(16).0),
                    );
                }
            }
        },
    );
}

/// Each sum takes a unit's high inputs, then its low ones, however the rows are tiled.
unsafe fn floats(_: &Layout, piece: &Piece, shared_stream: &mut Stream) {
    /// The bytes between two rows of a tile, of weights or of sums.
    const LINE: usize = 4 * TILE;
    let (piece, units, mut stream) = (*piece, piece.depth.div_ceil(UNIT), *shared_stream);
    let few = piece.rows <= ROWS;
    // Tiles 0 to 3 are four panels of few rows, or else two panels of twice 16.
    let (passes, next) = if few {
        (1, 2 * PANEL)
    } else {
        (piece.panels.div_ceil(2), ROWS * TILE)
    };
    stream.spread(
        piece.bytes,
        passes * piece.rows.div_ceil(2 * ROWS) * units * 2,
    );
    for (pass, row) in (0..passes).flat_map(|pass| {
        (0..piece.rows)
            .step_by(2 * ROWS)
            .map(move |row| (pass, row))
    }) {
        // SAFETY: the piece has these weights, and the records and the tile have room for whole tiles.
        unsafe {
            let sums = piece.tile.add(row * TILE + 2 * PANEL * pass);
            if piece.first {
                tiles!(
                    "tilezero tmm0",
                    "tilezero tmm1",
                    "tilezero tmm2",
                    "tilezero tmm3"
                );
            } else {
                load!(0, sums, LINE);
                load!(1, sums.add(PANEL), LINE);
                load!(2, sums.add(next), LINE);
                load!(3, sums.add(next + PANEL), LINE);
            }
            for unit in 0..units {
                let inputs = piece.inputs.add(row * SPLIT + 128 * unit);
                let weights = piece.weights.add(unit * ROWS * LINE + 128 * pass);
                stream.tick();
                load_once!(4, inputs, SPLIT);
                load!(6, weights, LINE);
                tiles!("tdpbf16ps tmm0, tmm4, tmm6");
                load!(7, weights.add(64), LINE);
                tiles!("tdpbf16ps tmm1, tmm4, tmm7");
                if few {
                    load!(5, inputs.add(64), SPLIT);
                    tiles!("tdpbf16ps tmm0, tmm5, tmm6", "tdpbf16ps tmm1, tmm5, tmm7");
                    stream.tick();
                    load!(6, weights.add(128), LINE);
                    load!(7, weights.add(192), LINE);
                    tiles!("tdpbf16ps tmm2, tmm4, tmm6", "tdpbf16ps tmm3, tmm4, tmm7");
                } else {
                    load_once!(5, inputs.add(ROWS * SPLIT), SPLIT);
                    tiles!("tdpbf16ps tmm2, tmm5, tmm6", "tdpbf16ps tmm3, tmm5, tmm7");
                    stream.tick();
                    load_once!(4, inputs.add(64), SPLIT);
                    tiles!("tdpbf16ps tmm0, tmm4, tmm6", "tdpbf16ps tmm1, tmm4, tmm7");
                    load_once!(5, inputs.add(ROWS * SPLIT + 64), SPLIT);
                }
                tiles!("tdpbf16ps tmm2, tmm5, tmm6", "tdpbf16ps tmm3, tmm5, tmm7");
            }
            store!(0, sums, LINE);
            store!(1, sums.add(PANEL), LINE);
            store!(2, sums.add(next), LINE);
            store!(3, sums.add(next + PANEL), LINE);
        }
    }
    *shared_stream = stream;
}

/// One panel's chunk, as tiles read it.
#[repr(C)]
struct Expanded {
    /// A vector for each quad. Nested codings have `scale * level` here as a low, unsigned byte,
    /// and a high one 64 vectors on. Others have the level.
    weights: [V; 128],
    factors: [[V; 2]; 8],
    minimums: [V; 8],
}

unsafe fn expand<const BITS: usize>(
    coding: &Coding,
    from: *const u8,
    depth: usize,
    to: &mut Expanded,
) {
    let (fields, offset) = (Fields::new(coding), offset(coding));
    let table = table(coding, offset);
    // SAFETY: the piece has these blocks.
    V::compiled(
        #[inline(always)]
        move || unsafe {
            let offset = _mm512_set1_epi8(offset as i8);
            if !coding.nested() {
                for (unit, weights) in to
                    .weights
                    .as_chunks_mut::<8>()
                    .0
                    .iter_mut()
                    .enumerate()
                    .take(depth / UNIT)
                {
                    let block = from.add(unit * fields.end);
                    to.factors[unit] = factors(block, &fields);
                    for (index, weight) in weights.iter_mut().enumerate() {
                        let codes = quad::<V, BITS>(block.add(fields.codes), index, table);
                        *weight = V(_mm512_sub_epi8(codes.0, offset));
                    }
                }
                return;
            }
            to.factors[0] = factors(from, &fields);
            let pairs = (fields.codes - fields.minimums) / (2 * PANEL);
            for (pair, both) in to.minimums[..pairs].iter_mut().enumerate() {
                *both = minimums(from, &fields, pair);
            }
            let (halves, odd_bytes) = (coding.group == 16, 0xaaaa_aaaa_aaaa_aaaa);
            for unit in 0..CHUNK / UNIT {
                for half in 0..2 {
                    let group = if halves { 2 * unit + half } else { unit };
                    let scale = V::from_u8(field(from, fields.scales + group * PANEL));
                    let even = scale.or(scale.shift_left(16));
                    let (odd, taken) = (even.shift_left(8), _mm512_maddubs_epi16(offset, even.0));
                    for index in 4 * half..4 * half + 4 {
                        let codes = quad::<V, BITS>(
                            from.add(fields.codes + 64 * BITS * unit),
                            index,
                            table,
                        )
                        .0;
                        let even = _mm512_sub_epi16(_mm512_maddubs_epi16(codes, even.0), taken);
                        let odd = _mm512_sub_epi16(_mm512_maddubs_epi16(codes, odd.0), taken);
                        let low =
                            _mm512_mask_blend_epi8(odd_bytes, even, _mm512_slli_epi16::<8>(odd));
                        let high =
                            _mm512_mask_blend_epi8(odd_bytes, _mm512_srli_epi16::<8>(even), odd);
                        (
                            to.weights[8 * unit + index],
                            to.weights[64 + 8 * unit + index],
                        ) = (V(low), V(high));
                    }
                }
            }
        },
    );
}

/// Sixteen rows of one panel. While tiles sum one step, vectors finish the step before it.
#[derive(Clone, Copy)]
struct Step {
    panel: *const Expanded,
    records: *const Record,
    /// The integer sums, tile after tile.
    sums: *mut u8,
    tile: *mut f32,
    /// Whether the step before it had other rows.
    new_rows: bool,
}

/// Expands a piece's panels, `width` at a time, and calls `run` with each step and the one before
/// it. The first has none before it, and the last comes once more, to be finished.
#[inline(always)]
unsafe fn pipeline(
    coding: &Coding,
    piece: &Piece,
    width: usize,
    mut run: impl FnMut(Option<Step>, Option<Step>),
) {
    let expand = for_bits!(coding.bits, BITS => expand::<BITS>);
    // SAFETY: the buffer holds four panels, and the sums of two steps.
    unsafe {
        let expanded = piece.buffer.cast::<Expanded>();
        let mut sums = [0, 8 * BYTES].map(|at| expanded.add(4).cast::<u8>().add(at));
        for panels in pieces(0..piece.panels, width) {
            for (slot, panel) in panels.clone().enumerate() {
                let weights = piece.weights.add(panel * piece.stride);
                expand(coding, weights, piece.depth, &mut *expanded.add(slot));
            }
            let (mut before, mut row, mut slot) = (None, 0, 0);
            while row < piece.rows || before.is_some() {
                let step = (row < piece.rows).then_some(Step {
                    panel: expanded.add(slot),
                    records: piece.inputs.wrapping_add(row * RECORD).cast(),
                    sums: sums[0],
                    tile: piece.tile.add(row * TILE + (panels.start + slot) * PANEL),
                    new_rows: slot == 0,
                });
                run(step, before);
                (before, sums) = (step, [sums[1], sums[0]]);
                (row, slot) = if slot + 1 < panels.len() {
                    (row, slot + 1)
                } else {
                    (row + ROWS, 0)
                };
            }
        }
    }
}

/// Blocks of 256, whose scales are folded into the weights, with so many pairs of minimums. The
/// inputs stay in tiles 2 to 5. Tile 0 sums the low bytes of the weights, and tile 1 the high.
unsafe fn nested<const PAIRS: usize>(layout: &Layout, piece: &Piece, shared_stream: &mut Stream) {
    let Layout::Codes(coding) = *layout else {
        return;
    };
    shared_stream.spread(piece.bytes, piece.panels * piece.rows.div_ceil(ROWS));
    // SAFETY: the steps lie inside the piece, and the records and the tile have room for 16 rows.
    V::compiled(
        #[inline(always)]
        move || unsafe {
            let (piece, mut stream) = (*piece, *shared_stream);
            pipeline(
                &coding,
                &piece,
                4,
                #[inline(always)]
                |step, before| {
                    stream.tick();
                    if let Some(Step {
                        records,
                        new_rows: true,
                        ..
                    }) = step
                    {
                        load!(2, records, RECORD);
                        load!(3, records.byte_add(64), RECORD);
                        load!(4, records.byte_add(128), RECORD);
                        load!(5, records.byte_add(192), RECORD);
                    }
                    let done = before.map(|before| {
                        (before, (*before.panel).factors[0], (*before.panel).minimums)
                    });
                    eight(
                        #[inline(always)]
                        |turn| {
                            if let Some(step) = step {
                                let weights = step.panel.byte_add(turn * BYTES);
                                match turn % 2 {
                                    0 => load!(6, weights, 64_usize),
                                    _ => load!(7, weights, 64_usize),
                                }
                                match turn {
                                    0 => tiles!("tilezero tmm0", "tdpbsud tmm0, tmm2, tmm6"),
                                    1 => tiles!("tdpbsud tmm0, tmm3, tmm7"),
                                    2 => tiles!("tdpbsud tmm0, tmm4, tmm6"),
                                    3 => tiles!("tdpbsud tmm0, tmm5, tmm7"),
                                    4 => tiles!("tilezero tmm1", "tdpbssd tmm1, tmm2, tmm6"),
                                    5 => tiles!("tdpbssd tmm1, tmm3, tmm7"),
                                    6 => tiles!("tdpbssd tmm1, tmm4, tmm6"),
                                    _ => tiles!("tdpbssd tmm1, tmm5, tmm7"),
                                }
                                // Each tile is stored two turns after its last product, when it is ready.
                                if turn == 5 {
                                    store!(0, step.sums, 64_usize);
                                }
                            }
                            let Some((
                                Step {
                                    records,
                                    sums,
                                    tile,
                                    ..
                                },
                                factors,
                                minimums,
                            )) = done
                            else {
                                return;
                            };
                            if turn == 1 {
                                store!(1, sums.add(BYTES), 64_usize);
                            }
                            for row in (4 * turn).max(ROWS) - ROWS..(4 * turn + 4).max(ROWS) - ROWS
                            {
                                let (record, total) = (&*records.add(row), tile.add(row * TILE));
                                let high = V::load(sums.add(BYTES + 64 * row));
                                let levels =
                                    V::load(sums.add(64 * row)).add_int(high.shift_left(8));
                                let mut lows = V::splat(0);
                                for (pair, &minimums) in minimums[..PAIRS].iter().enumerate() {
                                    lows = lows.add_pairs(minimums, V::splat(record.sums(pair)));
                                }
                                let lows = (PAIRS > 0).then_some(lows);
                                record
                                    .finish(0, V::load(total), factors, levels, lows)
                                    .store(total);
                            }
                        },
                    );
                },
            );
            *shared_stream = stream;
        },
    );
}

/// Blocks of 32. The sums of each go to one of tiles 0 to 3, and are stored two blocks later.
unsafe fn plain<const MINIMUMS: bool>(layout: &Layout, piece: &Piece, shared_stream: &mut Stream) {
    let Layout::Codes(coding) = *layout else {
        return;
    };
    shared_stream.spread(piece.bytes, piece.panels * piece.rows.div_ceil(ROWS));
    // SAFETY: the steps lie inside the piece, and the records and the tile have room for 16 rows.
    V::compiled(
        #[inline(always)]
        move || unsafe {
            let (piece, mut stream) = (*piece, *shared_stream);
            let blocks = piece.depth / UNIT;
            pipeline(
                &coding,
                &piece,
                2,
                #[inline(always)]
                |step, before| {
                    stream.tick();
                    let mut totals = [V::splat(0); ROWS];
                    for (row, total) in totals.iter_mut().enumerate() {
                        *total = V::load(
                            before
                                .map_or(piece.tile, |before| before.tile)
                                .add(row * TILE),
                        );
                    }
                    eight(
                        #[inline(always)]
                        |block| {
                            if let Some(step) = step.filter(|_| block < blocks) {
                                let inputs = step.records.byte_add(UNIT * block);
                                let weights = step.panel.byte_add(block * BYTES / 2);
                                if block % 2 == 0 {
                                    load!(4, inputs, RECORD);
                                    load!(6, weights, 64_usize);
                                } else {
                                    load!(5, inputs, RECORD);
                                    load!(7, weights, 64_usize);
                                }
                                match block % 4 {
                                    0 => tiles!("tilezero tmm0", "tdpbssd tmm0, tmm4, tmm6"),
                                    1 => tiles!("tilezero tmm1", "tdpbssd tmm1, tmm5, tmm7"),
                                    2 => tiles!("tilezero tmm2", "tdpbssd tmm2, tmm4, tmm6"),
                                    _ => tiles!("tilezero tmm3", "tdpbssd tmm3, tmm5, tmm7"),
                                }
                            }
                            let earlier = (block + 6) % 8;
                            if let Some(owner) =
                                if block < 2 { before } else { step }.filter(|_| earlier < blocks)
                            {
                                let sums = owner.sums.add(earlier * BYTES);
                                match earlier % 4 {
                                    0 => store!(0, sums, 64_usize),
                                    1 => store!(1, sums, 64_usize),
                                    2 => store!(2, sums, 64_usize),
                                    _ => store!(3, sums, 64_usize),
                                }
                            }
                            if let Some(before) = before.filter(|_| block < blocks) {
                                let (factors, sums) = (
                                    (*before.panel).factors[block],
                                    before.sums.add(block * BYTES),
                                );
                                let (records, sums) = (opaque(before.records), opaque(sums));
                                for (row, total) in totals.iter_mut().enumerate() {
                                    let (record, levels) =
                                        (&*records.add(row), V::load(sums.add(64 * row)));
                                    let lows = MINIMUMS.then_some(record.sum(block));
                                    *total = record.finish(block, *total, factors, levels, lows);
                                }
                            }
                        },
                    );
                    if let Some(before) = before {
                        for (row, total) in totals.into_iter().enumerate() {
                            total.store(before.tile.add(row * TILE));
                        }
                    }
                },
            );
            *shared_stream = stream;
        },
    );
}
