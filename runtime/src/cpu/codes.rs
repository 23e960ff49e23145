//! Quantized weights times 8-bit inputs. A block's sums stay in integers, which are exact, and then
//! take the same few steps in `f32` in every kernel.

use std::mem::offset_of;

use tensorkiln_ir::panels::{Fields, PANEL, TILE, UNIT, planes};
use tensorkiln_ir::{Coding, Levels};

use super::matmul::Piece;
use super::stream::Stream;
use super::vector::{LANES, Vector, eight, opaque};

/// Adding this to a small `f32` rounds it to a whole number, which is then in the sum's low bits.
pub const ROUNDER: f32 = (3 << 22) as f32;

/// 256 values of one row of the input, quantized with a scale for each block of the weights.
#[repr(C)]
pub struct Record {
    quads: [[i8; 4]; 64],
    pub scales: [f32; 8],
    /// The sum of each group, in pairs.
    sums: [[i16; 2]; 8],
    /// What the dot product of each run starts from, so that it takes no notice of the offset.
    seeds: [i32; 16],
}

/// The distance from one row's record to the next.
pub const RECORD: usize = size_of::<Record>();

/// The middle of the 4-bit codes.
const CENTRE: i32 = 8;

/// How a tier sums the codes of a coding.
#[derive(Clone, Copy)]
struct Summing {
    /// Whether a run, which is summed before it is scaled, is half a unit rather than a whole one.
    halves: bool,
    /// Whether the sums of a run are too large for `i16`, where that matters.
    wide: bool,
    /// What is taken from each code. A table's levels become codes with an offset of 128.
    offset: i32,
    /// Whether the offset is `CENTRE`, where the coding has none, so that a run fits an `i16`.
    centred: bool,
}
impl Summing {
    #[inline]
    fn new<V: Vector>(coding: &Coding) -> Self {
        let (offset, byte) = match coding.levels {
            Levels::Offset(offset) => (offset.into(), coding.bits == 8),
            Levels::Table(_) => (128, true),
        };
        let centred = !V::SHORT_SUMS
            && V::REGISTERS >= 8
            && coding.nested()
            && (coding.bits, offset) == (4, 0);
        let offset = if centred { CENTRE } else { offset };
        let largest: i32 = i32::max(offset, (1 << coding.bits) - 1 - offset);
        let overflows = |terms: i32| largest * 127 * terms > i16::MAX.into();
        // Short sums have half the terms each, and it pays to halve their runs too.
        let wide = match V::SHORT_SUMS {
            true => byte || overflows(8),
            false => byte || (coding.nested() && overflows(coding.group as i32)),
        };
        Summing {
            halves: coding.group == 16 || (V::SHORT_SUMS && !wide && overflows(16)),
            wide,
            offset: offset - if wide && V::SHORT_SUMS { 128 } else { 0 },
            centred,
        }
    }
}

/// Writes the record of 256 `values`.
///
/// # Safety
/// `record` has room for one, and the processor has `V`.
pub unsafe fn quantize<V: Vector>(coding: &Coding, values: &[f32], record: *mut u8) {
    // SAFETY: the caller's promise. A record is plain data.
    let record = unsafe { &mut *record.cast::<Record>() };
    let Summing {
        halves,
        wide,
        offset,
        ..
    } = Summing::new::<V>(coding);
    let (vectors, group) = (coding.block / LANES, coding.group);
    let values = values.as_chunks::<LANES>().0;
    V::compiled(
        #[inline(always)]
        move || {
            let mut inverses = [0.0; 8];
            for (block, values) in values.chunks_exact(vectors).enumerate() {
                // As integers, magnitudes keep their order, and a NaN is the largest.
                let mut top = V::splat(0);
                for &values in values {
                    top = top.max_int(V::new(values).and(V::splat(i32::MAX)));
                }
                let top = f32::from_bits(top.largest_int() as u32);
                record.scales[block] = top * (1.0 / 127.0);
                inverses[block] = if top > 1e-36 { 127.0 / top } else { 0.0 };
            }
            // One sum of these products holds two: those of the first and the last bytes of the quads.
            let places = V::new(std::array::from_fn(|lane| 1 << ((lane & 2) * 8)));
            let quads: &mut [[i8; LANES]] = bytemuck::cast_slice_mut(&mut record.quads);
            let sums: &mut [i16] = bytemuck::cast_slice_mut(&mut record.sums);
            for (unit, values) in values.as_chunks::<2>().0.iter().enumerate().take(8) {
                let (mut placed, inverse) = ([places; 2], inverses[(2 * unit) >> vectors.ilog2()]);
                for half in 0..2 {
                    let rounded =
                        V::new(values[half]).mul_add(V::splat(inverse), V::splat(ROUNDER));
                    let codes = rounded.add_int(V::splat(-(ROUNDER.to_bits() as i32)));
                    quads[2 * unit + half] = codes.to_i8();
                    placed[half] = codes.mul_int(places);
                }
                let both = match halves {
                    true => [placed[0].sum_int(), placed[1].sum_int()],
                    false => [placed[0].add_int(placed[1]).sum_int(), 0],
                };
                let mut totals = [0; 2];
                for (half, both) in both.into_iter().enumerate() {
                    let low = i32::from(both as i16);
                    let high = both.wrapping_sub(low) >> 16;
                    totals[half] = (low + high) as i16;
                    record.seeds[2 * unit + half] = match V::SHORT_SUMS && !wide {
                        true => (-offset * low) & 0xffff | (-offset * high) << 16,
                        false => -offset * (low + high),
                    };
                }
                match group {
                    16 => sums[2 * unit..][..2].copy_from_slice(&totals),
                    _ => sums[unit] = totals[0].wrapping_add(totals[1]),
                }
            }
        },
    );
}

/// The bytes that a quad of each column stands for: its codes, or their levels plus 128.
///
/// # Safety
/// `unit` is one of `BITS` bits.
#[inline(always)]
pub unsafe fn quad<V: Vector, const BITS: usize>(
    unit: *const u8,
    index: usize,
    table: Option<[u8; 16]>,
) -> V {
    let mut codes = V::splat(0);
    for plane in planes(BITS, index) {
        if plane.width > 0 {
            // SAFETY: the caller's promise.
            let bits = unsafe { V::load(unit.add(64 * plane.vector)) };
            let moved = match plane.shift.checked_sub(plane.place) {
                Some(down) => bits.shift_right(down),
                None => bits.shift_left(plane.place - plane.shift),
            };
            codes = codes.or(moved.and(V::splat(plane.mask() << plane.place)));
        }
    }
    match table {
        Some(table) if BITS == 4 => codes.look_up(table),
        _ => codes,
    }
}

/// A coding's levels plus 128, if it has a table.
pub fn table(coding: &Coding) -> Option<[u8; 16]> {
    match coding.levels {
        Levels::Table(table) => Some(table.map(|level| level as u8 ^ 0x80)),
        Levels::Offset(_) => None,
    }
}

/// Picks the instance of a generic function for a width of codes.
macro_rules! for_bits {
    ($bits:expr, $name:ident => $instance:expr) => {
        match $bits {
            2 => {
                const $name: usize = 2;
                $instance
            }
            3 => {
                const $name: usize = 3;
                $instance
            }
            4 => {
                const $name: usize = 4;
                $instance
            }
            5 => {
                const $name: usize = 5;
                $instance
            }
            6 => {
                const $name: usize = 6;
                $instance
            }
            _ => {
                const $name: usize = 8;
                $instance
            }
        }
    };
}
pub(super) use for_bits;

/// Sixteen values at some address.
///
/// # Safety
/// They can be read.
#[inline(always)]
pub unsafe fn field<T>(block: *const u8, offset: usize) -> [T; PANEL] {
    // SAFETY: the caller's promise.
    unsafe { block.add(offset).cast::<[T; PANEL]>().read_unaligned() }
}

/// The minimums of two groups, as pairs of `i16`. Without `nested` scales, only one group counts.
///
/// # Safety
/// `block` has these `fields`, and those groups.
#[inline(always)]
pub unsafe fn minimums<V: Vector>(block: *const u8, fields: &Fields, pair: usize) -> V {
    let at = fields.minimums + 2 * pair * PANEL;
    // SAFETY: the caller's promise.
    unsafe { V::from_u8(field(block, at)).or(V::from_u8(field(block, at + PANEL)).shift_left(16)) }
}

/// The two factors of a block, the second negated, if it has one.
///
/// # Safety
/// `block` has these `fields`.
#[inline(always)]
pub unsafe fn factors<V: Vector>(block: *const u8, fields: &Fields) -> [V; 2] {
    // SAFETY: the caller's promise. Without minimums, these are the bytes of another field.
    unsafe {
        let second = V::from_f16(field(block, fields.minimum_factors));
        [V::from_f16(field(block, 0)), V::splat(0.0_f32).sub(second)]
    }
}

impl Record {
    /// The sums of two neighbouring groups, in every lane.
    #[inline(always)]
    pub fn sums<V: Vector>(&self, pair: usize) -> V {
        V::splat(self.sums[pair % 8])
    }

    /// The sum of one group, in every lane.
    #[inline(always)]
    pub fn sum<V: Vector>(&self, group: usize) -> V {
        V::splat(i32::from(self.sums[group / 2 % 8][group % 2]))
    }

    /// Adds one block's sums of levels, and of minimums, to `total`.
    #[inline(always)]
    pub fn finish<V: Vector>(
        &self,
        block: usize,
        total: V,
        factors: [V; 2],
        levels: V,
        minimums: Option<V>,
    ) -> V {
        let mut sum = levels.to_float().mul(factors[0]);
        if let Some(minimums) = minimums {
            sum = minimums.to_float().mul_add(factors[1], sum);
        }
        sum.mul_add(V::splat(self.scales[block % 8]), total)
    }
}

/// What the kernels know of the blocks that they read.
#[derive(Clone, Copy)]
struct Blocks {
    coding: Coding,
    fields: Fields,
    table: Option<[u8; 16]>,
    centred: bool,
}

/// Multiplies a panel's weights, of some depth, by a fixed number of records, and adds to a tile.
type Kernel = unsafe fn(&Blocks, *const u8, usize, *const u8, *mut f32, &mut Stream);

/// The kernels for one coding.
pub struct Codes {
    packed: Blocks,
    /// For one row and for a tile of them, straight from the packed codes.
    direct: [Option<Kernel>; 2],
    /// Gives each code a byte, once for all rows.
    expand: unsafe fn(&Blocks, *const u8, usize, *mut u8),
    expanded: Blocks,
    /// For expanded codes, by their rows, in rising order.
    kernels: [(usize, Kernel); 3],
}

impl Codes {
    pub fn new<V: Vector>(coding: Coding) -> Self {
        let Summing {
            halves,
            wide,
            centred,
            ..
        } = Summing::new::<V>(&coding);
        let shape = (halves, coding.nested());
        let packed = Blocks {
            coding,
            fields: Fields::new(&coding),
            table: table(&coding),
            centred,
        };

        let single = match (coding.bits, wide) {
            _ if const { V::REGISTERS < 8 } => None,
            (2, false) => Some(select::<V, 1, 2, false>(shape)),
            (3, false) => Some(select::<V, 1, 3, false>(shape)),
            (4, false) => Some(select::<V, 1, 4, false>(shape)),
            (4, true) if packed.table.is_some() => Some(select::<V, 1, 4, true>(shape)),
            (5, _) if const { !V::SHORT_SUMS } => Some(select::<V, 1, 5, true>(shape)),
            (6, _) if const { !V::SHORT_SUMS } => Some(select::<V, 1, 6, true>(shape)),
            (5, false) => Some(select::<V, 1, 5, false>(shape)),
            (6, false) => Some(select::<V, 1, 6, false>(shape)),
            _ => None,
        };
        let tile: Option<Kernel> = match (coding.bits, wide, shape) {
            _ if const { V::REGISTERS <= 8 } => None,
            (4, false, (false, false)) => Some(multiply::<V, 8, 4, false, 1, false>),
            (4, false, (false, true)) => Some(multiply::<V, 8, 4, false, 1, true>),
            (6, _, (true, true)) => Some(multiply::<V, 8, 6, true, 2, true>),
            _ => None,
        };
        macro_rules! by_rows {
            ($wide:literal: $($rows:literal),*) => { [$(($rows, select::<V, $rows, 8, $wide>(shape))),*] };
        }
        let kernels = match wide {
            _ if const { V::REGISTERS < 8 } => by_rows!(true: 1, 2, 2),
            true if const { V::REGISTERS > 8 } => by_rows!(true: 1, 4, 8),
            _ if const { V::REGISTERS > 8 } => by_rows!(false: 1, 4, 8),
            true => by_rows!(true: 1, 2, 4),
            false => by_rows!(false: 1, 2, 4),
        };
        let mut expanded = packed;
        if coding.bits < 8 {
            expanded.fields.codes = packed.fields.codes.next_multiple_of(64);
        }
        Codes {
            packed,
            direct: [single, tile],
            expand: for_bits!(coding.bits, BITS => expand::<V, BITS>),
            expanded,
            kernels,
        }
    }

    /// # Safety
    /// `piece` lies inside buffers of this coding, and the processor has the vector.
    #[inline]
    pub unsafe fn multiply(&self, piece: &Piece, stream: &mut Stream) {
        let tallest = self.kernels[2];
        let direct = match piece.rows {
            1 => self.direct[0],
            5..=8 => self.direct[1],
            _ => None,
        };
        let tiles = (piece.rows + tallest.0 - 1) >> tallest.0.ilog2();
        stream.spread(piece.bytes, piece.panels * tiles * piece.depth / UNIT);
        // SAFETY: the caller's promise. Records and the tile have room for the rows past the last.
        unsafe {
            for panel in 0..piece.panels {
                let mut weights = piece.weights.add(panel * piece.stride);
                let (depth, tile) = (piece.depth, piece.tile.add(panel * PANEL));
                if let Some(direct) = direct {
                    direct(&self.packed, weights, depth, piece.inputs, tile, stream);
                    continue;
                }
                if self.packed.coding.bits < 8 {
                    (self.expand)(&self.packed, weights, depth, piece.buffer);
                    weights = piece.buffer;
                }
                let mut row = 0;
                while row < piece.rows {
                    let fitting = self.kernels.iter().find(|k| row + k.0 >= piece.rows);
                    let (rows, kernel) = *fitting.unwrap_or(&tallest);
                    let (inputs, tile) = (piece.inputs.add(row * RECORD), tile.add(row * TILE));
                    kernel(&self.expanded, weights, depth, inputs, tile, stream);
                    row += rows;
                }
            }
        }
    }
}

fn select<V: Vector, const ROWS: usize, const BITS: usize, const WIDE: bool>(
    shape: (bool, bool),
) -> Kernel {
    match shape {
        (false, false) => multiply::<V, ROWS, BITS, WIDE, 1, false>,
        (false, true) => multiply::<V, ROWS, BITS, WIDE, 1, true>,
        (true, false) => multiply::<V, ROWS, BITS, WIDE, 2, false>,
        (true, true) => multiply::<V, ROWS, BITS, WIDE, 2, true>,
    }
}

/// Copies a chunk of a panel, with 8 bits for each code.
unsafe fn expand<V: Vector, const BITS: usize>(
    blocks: &Blocks,
    from: *const u8,
    depth: usize,
    to: *mut u8,
) {
    // SAFETY: the piece has these blocks, and the buffer is far larger than a chunk.
    V::compiled(
        #[inline(always)]
        move || unsafe {
            let (
                Blocks {
                    coding,
                    fields,
                    table,
                    ..
                },
                mut from,
                mut to,
            ) = (*blocks, from, to);
            for _ in 0..depth >> coding.block.ilog2() {
                for at in (0..fields.codes).step_by(64) {
                    V::load(from.add(at)).store(to.add(at));
                }
                (from, to) = (
                    from.add(fields.codes),
                    to.add(fields.codes.next_multiple_of(64)),
                );
                for _ in 0..coding.block / UNIT {
                    eight(
                        #[inline(always)]
                        |at| quad::<V, BITS>(from, at, table).store(to.add(64 * at)),
                    );
                    (from, to) = (from.add(64 * BITS), to.add(64 * 8));
                }
            }
        },
    );
}

/// Adds the sums of a run, times their scale, to `levels`. For `short` ones that is one product.
#[inline(always)]
fn scale_sums<V: Vector, const ROWS: usize>(
    levels: &mut [V; ROWS],
    sums: [V; ROWS],
    scale: V,
    short: bool,
) {
    let mut pairs = scale.and(V::splat(0xffff));
    if V::SHORT_SUMS {
        pairs = pairs.or(scale.shift_left(16));
    }
    for (level, sum) in levels.iter_mut().zip(sums) {
        *level = match short {
            true => level.add_pairs(sum, pairs),
            false => level.add_int(sum.mul_int(scale)),
        };
    }
}

/// A unit has `RUNS` runs. Four wide bits index a table.
unsafe fn multiply<
    V: Vector,
    const ROWS: usize,
    const BITS: usize,
    const WIDE: bool,
    const RUNS: usize,
    const NESTED: bool,
>(
    blocks: &Blocks,
    weights: *const u8,
    depth: usize,
    inputs: *const u8,
    tile: *mut f32,
    shared_stream: &mut Stream,
) {
    // SAFETY: the piece has these blocks, records and rows of the tile.
    V::compiled(
        #[inline(always)]
        move || unsafe {
            let (Blocks { coding, fields, .. }, mut stream) = (*blocks, *shared_stream);
            let table = WIDE.then_some(blocks.table.unwrap_or_default());
            let records = &*inputs.cast::<[Record; ROWS]>();
            let paired = WIDE && RUNS == 2 && !NESTED && coding.paired();
            let units = if NESTED { coding.block / UNIT } else { 1 };
            let pairs = (fields.minimums - fields.scales) / (2 * PANEL);
            let (zero, between_halves) = (V::splat(0), if coding.group == 16 { PANEL } else { 0 });
            let mut totals = [zero; ROWS];
            for (row, total) in totals.iter_mut().enumerate() {
                *total = V::load(tile.add(row * TILE));
            }
            // These walk along the first record.
            let mut quads = inputs.cast::<[i8; 4]>();
            let mut seeds = inputs.add(offset_of!(Record, seeds)).cast::<i32>();
            let mut unit = weights;
            for index in 0..depth >> coding.block.ilog2() {
                let (number, block, mut scales) = (index, unit, unit.add(fields.scales));
                unit = unit.add(fields.codes);
                let mut levels = [zero; ROWS];
                for _ in 0..units {
                    stream.tick();
                    (quads, seeds, unit) = (opaque(quads), opaque(seeds), opaque(unit));
                    let mut sums = [zero; ROWS];
                    eight(
                        #[inline(always)]
                        |index| {
                            let (run, step) = (index / (8 / RUNS), index % (8 / RUNS));
                            let codes = quad::<V, BITS>(unit, index, table);
                            for (row, sum) in sums.iter_mut().enumerate() {
                                if step == 0 {
                                    *sum = V::splat(*seeds.add(run).byte_add(row * RECORD));
                                }
                                let inputs = V::splat(*quads.add(index).byte_add(row * RECORD));
                                *sum = if WIDE {
                                    sum.dot_wide(codes, inputs)
                                } else {
                                    sum.dot(codes, inputs)
                                };
                            }
                            if step + 1 == 8 / RUNS && paired {
                                let own = [V::from_f16(field(block, run * 2 * PANEL)); 2];
                                for (row, total) in totals.iter_mut().enumerate() {
                                    *total =
                                        records[row].finish(number, *total, own, sums[row], None);
                                }
                            } else if step + 1 == 8 / RUNS {
                                let mut scale = V::splat(1);
                                if NESTED {
                                    scale = V::from_i8(field(scales, 0));
                                    scales = scales.add(if run + 1 == RUNS {
                                        PANEL
                                    } else {
                                        between_halves
                                    });
                                }
                                scale_sums(
                                    &mut levels,
                                    sums,
                                    scale,
                                    !WIDE && (NESTED || V::SHORT_SUMS),
                                );
                            }
                        },
                    );
                    (quads, seeds, unit) = (quads.add(8), seeds.add(2), unit.add(64 * BITS));
                }
                if paired {
                    continue;
                }
                for pair in 0..if NESTED && !WIDE && !V::SHORT_SUMS && blocks.centred {
                    pairs
                } else {
                    0
                } {
                    let at = fields.scales + 2 * pair * PANEL;
                    let first = V::from_i8(field(block, at))
                        .mul_int(V::splat(CENTRE))
                        .and(V::splat(0xffff));
                    let second =
                        V::from_i8(field(block, at + PANEL)).mul_int(V::splat(CENTRE << 16));
                    for (level, record) in levels.iter_mut().zip(records) {
                        *level =
                            level.add_pairs(first.or(second), record.sums(index * pairs + pair));
                    }
                }
                let factors = factors::<V>(block, &fields);
                if !coding.minimums {
                    for row in 0..ROWS {
                        totals[row] =
                            records[row].finish(index, totals[row], factors, levels[row], None);
                    }
                    continue;
                }
                let mut lows = [zero; ROWS];
                for pair in 0..if NESTED { pairs } else { 1 } {
                    let minimums = if NESTED {
                        minimums(block, &fields, pair)
                    } else {
                        zero
                    };
                    for (low, record) in lows.iter_mut().zip(records) {
                        *low = match NESTED {
                            true => low.add_pairs(minimums, record.sums(index * pairs + pair)),
                            false => record.sum(index),
                        };
                    }
                }
                for row in 0..ROWS {
                    totals[row] = records[row].finish(
                        index,
                        totals[row],
                        factors,
                        levels[row],
                        Some(lows[row]),
                    );
                }
            }
            for (row, total) in totals.into_iter().enumerate() {
                total.store(tile.add(row * TILE));
            }
            *shared_stream = stream;
        },
    );
}
