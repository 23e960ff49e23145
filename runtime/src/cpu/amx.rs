//! Pieces of a matmul in the tiles of AMX.
//!
//! Quantized weights give the same integers as in `codes`, and so the same bits. Tiles multiply no
//! floats but `bf16`, so an input, and an `f16` weight, is split into the sum of two.

use std::arch::asm;
use std::arch::x86_64::*;

use tensorkiln_ir::panels::{Fields, PANEL, Packing, TILE, UNIT};
use tensorkiln_ir::{Coding, DType, Layout, Levels};

use super::codes::{Record, factors, field, for_bits, minimums, quad, table};
use super::matmul::Piece;
use super::pieces;
use super::stream::Stream;
use super::vector::{Avx512 as V, LANES, Vector};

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
        // Tiles 0 to 3 hold sums, 4 and 5 inputs, and 6 and 7 weights, with so many bytes of depth.
        let (kernel, depth): (unsafe fn(&Layout, &Piece, &mut Stream), u8) = match packing.layout {
            Layout::Float(DType::F16) => (floats::<true>, 64),
            Layout::Float(DType::BF16) => (floats::<false>, 64),
            Layout::Codes(coding) if rows >= WORTHWHILE && signed(&coding) => match coding.block {
                CHUNK if coding.nested() => (nested, 64),
                UNIT if !coding.nested() => (plain, 32),
                _ => return None,
            },
            _ => return None,
        };
        let mut palette = [0_u8; 64];
        palette[0] = 1;
        for tile in 0..8 {
            palette[16 + 2 * tile] = if matches!(tile, 4 | 5) { depth } else { 64 };
            palette[48 + tile] = if tile >= 6 { depth / 4 } else { 16 };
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

/// 32 floats as two runs of `bf16`, whose sums are within 2^-17 of them.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn high_and_low(values: [V; 2]) -> [V; 2] {
    let upper_halves = V::new::<[u16; 2]>(std::array::from_fn(|i| {
        [4 * i as u16 + 1, 4 * i as u16 + 3]
    }));
    let high = values.map(|x| x.add_int(V::splat(0x8000)).and(V::splat(0xffff_0000_u32)));
    let low = [0, 1].map(|i| values[i].sub(high[i]).add_int(V::splat(0x8000)));
    [high, low].map(|[a, b]| V(_mm512_permutex2var_epi16(a.0, upper_halves.0, b.0)))
}

/// Writes the record of a chunk of `values`: the high and the low run of each 32.
///
/// # Safety
/// `record` has room for one, and the processor has AVX-512.
pub unsafe fn split(values: &[f32], record: *mut u8) {
    let units = values.as_chunks::<LANES>().0.as_chunks::<2>().0;
    // SAFETY: the caller's promise.
    V::compiled(
        #[inline(always)]
        move || unsafe {
            for (unit, &[a, b]) in units.iter().enumerate() {
                let [high, low] = high_and_low([V::new(a), V::new(b)]);
                high.store(record.add(128 * unit));
                low.store(record.add(128 * unit + 64));
            }
        },
    );
}

/// Two panels at a time, with 16 or 32 rows. The product of the two low parts is left out.
unsafe fn floats<const F16: bool>(_: &Layout, piece: &Piece, stream: &mut Stream) {
    let (units, pair) = (piece.depth.div_ceil(UNIT), 4 * TILE);
    // With few rows, widening the weights is most of the work, so that is when the next ones come.
    let early = F16 && piece.rows <= ROWS;
    let ticks = if early {
        2 * ROWS
    } else {
        piece.rows.div_ceil(2 * ROWS)
    };
    stream.spread(piece.bytes, piece.panels.div_ceil(2) * units * ticks);
    // SAFETY: the piece has these weights, and the records and the tile have room for whole tiles.
    V::compiled(
        #[inline(always)]
        move || unsafe {
            for half in 0..piece.panels.div_ceil(2) {
                let weights = piece.weights.add(128 * half);
                for line in 0..if F16 { units * ROWS } else { 0 } {
                    for panel in 0..2 {
                        if early {
                            stream.tick();
                        }
                        let from = weights.add(line * pair + 64 * panel);
                        let [high, low] = high_and_low([
                            V::from_f16(field(from, 0)),
                            V::from_f16(field(from, 32)),
                        ]);
                        high.store(piece.buffer.add(line * pair + 64 * panel));
                        low.store(piece.buffer.add(line * pair + 64 * panel + 128));
                    }
                }
                let weights = if F16 { piece.buffer } else { weights };
                for rows in pieces(0..piece.rows, 2 * ROWS) {
                    let both = rows.len() > ROWS;
                    let top = piece.tile.add(rows.start * TILE + 2 * PANEL * half);
                    let bottom = top.add(ROWS * TILE);
                    load!(0, top, 4 * TILE);
                    load!(1, top.add(PANEL), 4 * TILE);
                    if both {
                        load!(2, bottom, 4 * TILE);
                        load!(3, bottom.add(PANEL), 4 * TILE);
                    }
                    // Loads new inputs or new weights, each just before it is needed, and multiplies.
                    let multiply = |inputs: Option<*const u8>, weights: Option<*const u8>| {
                        inputs.inspect(|&from| load!(4, from, SPLIT));
                        weights.inspect(|&from| load!(6, from, pair));
                        tiles!("tdpbf16ps tmm0, tmm4, tmm6");
                        weights.inspect(|&from| load!(7, from.add(64), pair));
                        tiles!("tdpbf16ps tmm1, tmm4, tmm7");
                        if both {
                            inputs.inspect(|&from| load!(5, from.add(ROWS * SPLIT), SPLIT));
                            tiles!("tdpbf16ps tmm2, tmm5, tmm6", "tdpbf16ps tmm3, tmm5, tmm7");
                        }
                    };
                    for unit in 0..units {
                        if !early {
                            stream.tick();
                        }
                        let inputs = piece.inputs.add(rows.start * SPLIT + 128 * unit);
                        let weights = weights.add(unit * ROWS * pair);
                        if F16 {
                            multiply(Some(inputs), Some(weights.add(128)));
                        }
                        multiply((!F16).then_some(inputs), Some(weights));
                        multiply(Some(inputs.add(64)), None);
                    }
                    store!(0, top, 4 * TILE);
                    store!(1, top.add(PANEL), 4 * TILE);
                    if both {
                        store!(2, bottom, 4 * TILE);
                        store!(3, bottom.add(PANEL), 4 * TILE);
                    }
                }
            }
        },
    );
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

/// The offset that makes levels of what [`quad`] gives.
fn offset(coding: &Coding) -> u8 {
    match coding.levels {
        Levels::Offset(offset) => offset,
        Levels::Table(_) => 128,
    }
}

unsafe fn expand<const BITS: usize>(
    coding: &Coding,
    from: *const u8,
    depth: usize,
    to: &mut Expanded,
) {
    let (fields, table, offset) = (Fields::new(coding), table(coding), offset(coding));
    // SAFETY: the piece has these blocks.
    V::compiled(
        #[inline(always)]
        move || unsafe {
            let offset = _mm512_set1_epi8(offset as i8);
            if !coding.nested() {
                for (unit, weights) in to
                    .weights
                    .chunks_exact_mut(8)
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
            for pair in 0..(fields.codes - fields.minimums) / (2 * PANEL) {
                to.minimums[pair] = minimums(from, &fields, pair);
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

/// Some rows of one panel. While tiles sum one step, vectors finish the step before it.
#[derive(Clone, Copy)]
struct Step {
    panel: *const Expanded,
    records: *const Record,
    rows: usize,
    /// The integer sums, tile after tile.
    sums: *mut u8,
    tile: *mut f32,
}

/// Expands a piece's panels, two at a time, and calls `run` with each step of `height` rows and the
/// one before it. The first has no step before it, and the last is only there to finish another.
#[inline(always)]
unsafe fn pipeline(
    coding: &Coding,
    piece: &Piece,
    height: usize,
    mut run: impl FnMut(Option<&Step>, &Step),
) {
    let expand = for_bits!(coding.bits, BITS => expand::<BITS>);
    // SAFETY: the buffer holds two panels, and the sums of two steps.
    unsafe {
        let expanded = piece.buffer.cast::<Expanded>();
        let mut sums = [0, 8 * BYTES].map(|at| expanded.add(2).cast::<u8>().add(at));
        for panels in pieces(0..piece.panels, 2) {
            for (slot, panel) in panels.clone().enumerate() {
                expand(
                    coding,
                    piece.weights.add(panel * piece.stride),
                    piece.depth,
                    &mut *expanded.add(slot),
                );
            }
            let (records, tile) = (piece.inputs.cast::<Record>(), piece.tile);
            let mut before = Step {
                panel: expanded,
                records,
                rows: 0,
                sums: sums[1],
                tile,
            };
            for rows in pieces(0..piece.rows, height) {
                for (slot, panel) in panels.clone().enumerate() {
                    let step = Step {
                        panel: expanded.add(slot),
                        records: records.add(rows.start),
                        rows: rows.len(),
                        sums: sums[0],
                        tile: tile.add(rows.start * TILE + panel * PANEL),
                    };
                    run(Some(&step), &before);
                    (before, sums) = (step, [sums[1], sums[0]]);
                }
            }
            run(None, &before);
        }
    }
}

/// Blocks of 256, whose scales are folded into the weights: 32 rows, times the low and high bytes.
unsafe fn nested(layout: &Layout, piece: &Piece, stream: &mut Stream) {
    let Layout::Codes(coding) = *layout else {
        return;
    };
    let (record, pairs) = (
        size_of::<Record>(),
        usize::from(coding.minimums) * CHUNK / coding.group / 2,
    );
    stream.spread(
        piece.bytes,
        piece.panels * piece.rows.div_ceil(2 * ROWS) * 4,
    );
    // SAFETY: the steps lie inside the piece, and the records have room for whole tiles.
    V::compiled(
        #[inline(always)]
        move || unsafe {
            pipeline(
                &coding,
                piece,
                2 * ROWS,
                #[inline(always)]
                |step, before| {
                    let Step {
                        panel,
                        records,
                        rows,
                        sums,
                        tile,
                    } = *before;
                    let (factors, minimums) = ((*panel).factors[0], (*panel).minimums);
                    tiles!(
                        "tilezero tmm0",
                        "tilezero tmm1",
                        "tilezero tmm2",
                        "tilezero tmm3"
                    );
                    for quarter in 0..4 {
                        if let Some(step) = step {
                            stream.tick();
                            let inputs = step.records.cast::<u8>().add(64 * quarter);
                            let weights = step.panel.cast::<u8>().add(quarter * BYTES);
                            load!(4, inputs, record);
                            load!(6, weights, 64_usize);
                            tiles!("tdpbsud tmm0, tmm4, tmm6");
                            load!(7, weights.add(4 * BYTES), 64_usize);
                            tiles!("tdpbssd tmm2, tmm4, tmm7");
                            if step.rows > ROWS {
                                load!(5, inputs.add(ROWS * record), record);
                                tiles!("tdpbsud tmm1, tmm5, tmm6", "tdpbssd tmm3, tmm5, tmm7");
                            }
                        }
                        for row in 8 * quarter..rows.min(8 * quarter + 8) {
                            let (record, total) = (&*records.add(row), tile.add(row * TILE));
                            let high = V::load(sums.add(2 * BYTES + 64 * row));
                            let levels = V::load(sums.add(64 * row)).add_int(high.shift_left(8));
                            let mut lows = V::splat(0);
                            for (pair, minimums) in minimums.iter().enumerate() {
                                if pair / 4 * 4 < pairs {
                                    lows = V(_mm512_dpwssd_epi32(
                                        lows.0,
                                        minimums.0,
                                        record.sums::<V>(pair).0,
                                    ));
                                }
                            }
                            record
                                .finish(
                                    0,
                                    V::load(total),
                                    factors,
                                    levels,
                                    (pairs > 0).then_some(lows),
                                )
                                .store(total);
                        }
                    }
                    if let Some(step) = step {
                        store!(0, step.sums, 64_usize);
                        store!(2, step.sums.add(2 * BYTES), 64_usize);
                        if step.rows > ROWS {
                            store!(1, step.sums.add(BYTES), 64_usize);
                            store!(3, step.sums.add(3 * BYTES), 64_usize);
                        }
                    }
                },
            );
        },
    );
}

/// Blocks of 32: 16 rows, with a tile of sums for each block.
unsafe fn plain(layout: &Layout, piece: &Piece, stream: &mut Stream) {
    let Layout::Codes(coding) = *layout else {
        return;
    };
    let (record, blocks) = (size_of::<Record>(), piece.depth / UNIT);
    stream.spread(
        piece.bytes,
        piece.panels * piece.rows.div_ceil(ROWS) * blocks,
    );
    // SAFETY: the steps lie inside the piece, and the records and the tile have room for whole tiles.
    V::compiled(
        #[inline(always)]
        move || unsafe {
            pipeline(
                &coding,
                piece,
                ROWS,
                #[inline(always)]
                |step, before| {
                    let Step {
                        panel,
                        records,
                        rows,
                        sums,
                        tile,
                    } = *before;
                    let mut totals = [V::splat(0); ROWS];
                    for (row, total) in totals.iter_mut().enumerate() {
                        *total = V::load(tile.add(row * TILE));
                    }
                    for block in 0..blocks {
                        if let Some(step) = step {
                            stream.tick();
                            let inputs = step.records.cast::<u8>().add(UNIT * block);
                            let weights = step.panel.cast::<u8>().add(block * BYTES / 2);
                            // A tile is stored a turn later, when its sums are ready.
                            let earlier = step.sums.add(block.saturating_sub(1) * BYTES);
                            if block % 2 == 0 {
                                load!(4, inputs, record);
                                load!(6, weights, 64_usize);
                                tiles!("tilezero tmm0", "tdpbssd tmm0, tmm4, tmm6");
                                if block > 0 {
                                    store!(1, earlier, 64_usize);
                                }
                            } else {
                                load!(5, inputs, record);
                                load!(7, weights, 64_usize);
                                tiles!("tilezero tmm1", "tdpbssd tmm1, tmm5, tmm7");
                                store!(0, earlier, 64_usize);
                            }
                        }
                        let (factors, sums) =
                            ((*panel).factors[block % 8], sums.add(block * BYTES));
                        if rows > 0 && coding.minimums {
                            for (row, total) in totals.iter_mut().enumerate() {
                                let (record, levels) =
                                    (&*records.add(row), V::load(sums.add(64 * row)));
                                *total = record.finish(
                                    block,
                                    *total,
                                    factors,
                                    levels,
                                    Some(record.sum(block)),
                                );
                            }
                        } else if rows > 0 {
                            for (row, total) in totals.iter_mut().enumerate() {
                                let (record, levels) =
                                    (&*records.add(row), V::load(sums.add(64 * row)));
                                *total = record.finish(block, *total, factors, levels, None);
                            }
                        }
                    }
                    match step {
                        Some(step) if blocks % 2 == 0 => {
                            store!(1, step.sums.add((blocks - 1) * BYTES), 64_usize)
                        }
                        Some(step) => store!(0, step.sums.add((blocks - 1) * BYTES), 64_usize),
                        None => {}
                    }
                    for (row, total) in totals.into_iter().enumerate() {
                        total.store(tile.add(row * TILE));
                    }
                },
            );
        },
    );
}
