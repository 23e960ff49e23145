//! Quantized weights times 8-bit inputs. A block's sums stay in integers, which are exact, and then
//! take the same few steps in `f32` in every kernel.

use std::mem::offset_of;

use tensorkiln_ir::panels::{PANEL, TILE, UNIT};
use tensorkiln_ir::{Coding, Format, Levels};

use super::blocks::{Blocks, Expanded, Packed, Reader, Shape, expand, for_bits};
use super::matmul::Piece;
use super::records::{RECORD, Record};
use super::stream::{LINE, Stream, fetch};
use super::vector::{Vector, eight, opaque};

/// Adding this to a small `f32` rounds it to a whole number, which is then in the sum's low bits.
pub const ROUNDER: f32 = (3 << 22) as f32;

/// Sixteen values at some address.
///
/// # Safety
/// They can be read.
#[inline(always)]
pub unsafe fn field<T>(block: *const u8, offset: usize) -> [T; PANEL] {
    // SAFETY: the caller's promise.
    unsafe { block.add(offset).cast::<[T; PANEL]>().read_unaligned() }
}

/// Multiplies a piece, in whole tiles of its own shape.
pub type Kernel = unsafe fn(&Blocks, &Piece, &mut Stream);

/// The rows of a tile that unpacks the codes for itself.
const DIRECT: usize = 4;

/// The kernels for one coding.
#[derive(Debug)]
pub struct Codes {
    pub blocks: Blocks,
    /// The portable tier has none.
    direct: Option<Direct>,
    many: Many,
}

/// The kernels that read the packed codes.
#[derive(Debug)]
struct Direct {
    /// For one row and for a few, with the panels of their tiles.
    kernels: [(Kernel, usize); 2],
    /// Up to this many rows, they are faster than preparing the codes once.
    rows: usize,
}

/// The kernels for many rows.
#[derive(Debug)]
enum Many {
    Expanded(Expanding),
    /// It prepares the codes for itself, and takes as long for one panel as for four.
    #[cfg(target_arch = "x86_64")]
    Signs(Kernel),
}

#[derive(Debug)]
struct Expanding {
    expand: Kernel,
    /// For expanded codes, by their rows, in rising order.
    kernels: [(usize, Kernel); 3],
    /// The panels of their tiles.
    panels: usize,
}

impl Codes {
    pub fn new<V: Vector>(coding: Coding) -> Self {
        let blocks = Blocks::new::<V>(coding);
        macro_rules! direct {
            ($rows:tt x $panels:literal) => {
                (match blocks.table {
                    Some(_) => select::<V, Packed<4, true, $panels>, $rows, $panels>(blocks.shape),
                    None => for_bits!(coding.bits, BITS => select::<V, Packed<BITS, false, $panels>, $rows, $panels>(blocks.shape)),
                }, $panels)
            };
        }
        let up_to = |rows, kernels| Some(Direct { kernels, rows });
        let direct = match () {
            _ if const { V::REGISTERS > 8 } => up_to(20, [direct!(1 x 4), direct!(DIRECT x 2)]),
            _ if const { V::REGISTERS == 8 } => up_to(12, [direct!(1 x 2), direct!(DIRECT x 1)]),
            _ => None,
        };
        let many = match () {
            #[cfg(target_arch = "x86_64")]
            _ if V::SHORT_SUMS && blocks.shape.wide => Many::Signs(super::signs::select(&blocks)),
            _ => Many::Expanded(Expanding::new::<V>(&blocks)),
        };
        Codes {
            blocks,
            direct,
            many,
        }
    }

    /// # Safety
    /// `piece` lies inside buffers of this coding, and the processor has the vector.
    #[inline]
    pub unsafe fn multiply(&self, piece: &Piece, stream: &mut Stream) {
        let blocks = &self.blocks;
        // SAFETY: the caller's promise. Records and the tile have room for whole tiles, and the sums
        // past the last row or panel are ignored.
        unsafe {
            match (&self.direct, &self.many) {
                (Some(direct), _) if piece.rows <= direct.rows => {
                    direct.multiply(blocks, piece, stream)
                }
                #[cfg(target_arch = "x86_64")]
                (Some(direct), Many::Signs(_)) if piece.panels <= 2 => {
                    direct.multiply(blocks, piece, stream)
                }
                #[cfg(target_arch = "x86_64")]
                (_, Many::Signs(kernel)) => kernel(blocks, piece, stream),
                (_, Many::Expanded(many)) => many.multiply(blocks, piece, stream),
            }
        }
    }
}

impl Direct {
    #[inline]
    unsafe fn multiply(&self, blocks: &Blocks, piece: &Piece, stream: &mut Stream) {
        let (kernel, panels) = self.kernels[usize::from(piece.rows > 1)];
        // A last row is cheaper by itself than in a tile of its own.
        let rows = piece.rows - usize::from(piece.rows > 1 && piece.rows % DIRECT == 1);
        let tiles = rows.div_ceil(DIRECT) * piece.panels.div_ceil(panels);
        stream.spread(piece.bytes, tiles * piece.depth / UNIT);
        // SAFETY: that of `Codes::multiply`.
        unsafe {
            kernel(blocks, &piece.band(0..rows, RECORD), stream);
            if rows < piece.rows {
                stream.spread(0, 1);
                self.kernels[0].0(blocks, &piece.band(rows..piece.rows, RECORD), stream);
            }
        }
    }
}

impl Expanding {
    fn new<V: Vector>(blocks: &Blocks) -> Self {
        macro_rules! kernels {
            ([$($rows:literal),*] x $panels:literal) => {
                ([$(($rows, select::<V, Expanded<V>, $rows, $panels>(blocks.shape))),*], $panels)
            };
        }
        let (kernels, panels) = match () {
            _ if const { V::REGISTERS > 8 } => kernels!([2, 4, 6] x 2),
            _ if const { V::REGISTERS == 8 } => kernels!([2, 4, 6] x 1),
            _ => kernels!([1, 2, 2] x 1),
        };
        let expand = match blocks.table {
            Some(_) => expand::<V, Packed<4, true, 1>>,
            None => for_bits!(blocks.coding.bits, BITS => expand::<V, Packed<BITS, false, 1>>),
        };
        Expanding {
            expand,
            kernels,
            panels,
        }
    }

    #[inline]
    unsafe fn multiply(&self, blocks: &Blocks, piece: &Piece, stream: &mut Stream) {
        let (height, tallest) = self.kernels[2];
        let tiles = piece.rows.div_ceil(height) * piece.panels.div_ceil(self.panels);
        stream.spread(piece.bytes, (piece.panels + tiles) * piece.depth / UNIT);
        let rest = piece.rows % height;
        let whole = piece.rows - rest;
        let fits = |kernel: &&(usize, Kernel)| (1..=kernel.0).contains(&rest);
        // SAFETY: that of `Codes::multiply`.
        unsafe {
            (self.expand)(blocks, piece, stream);
            tallest(blocks, &piece.band(0..whole, RECORD), stream);
            if let Some((_, last)) = self.kernels.iter().find(fits) {
                last(blocks, &piece.band(whole..piece.rows, RECORD), stream);
            }
        }
    }
}

/// Whether `R` reads some format of this shape. No other kernels are compiled.
const fn occurs<V: Vector, R: Reader<V>>(
    wide: bool,
    runs: usize,
    nested: bool,
    seeded: bool,
) -> bool {
    let mut index = 0;
    while let Some(format) = Format::nth(index) {
        let coding = format.coding();
        let (shape, indexes) = (
            Shape::new::<V>(&coding),
            matches!(coding.levels, Levels::Table(_)),
        );
        let read = match R::ONLY {
            Some((bits, table)) => bits == coding.bits && table == indexes,
            None => !(V::SHORT_SUMS && shape.wide),
        };
        let alike = shape.wide == wide && shape.halves == (runs == 2) && shape.nested == nested;
        if read && alike && shape.seeded == seeded {
            return true;
        }
        index += 1;
    }
    false
}

fn select<V: Vector, R: Reader<V>, const ROWS: usize, const PANELS: usize>(shape: Shape) -> Kernel {
    macro_rules! shapes {
        ($(($wide:literal, $runs:literal, $nested:literal)),*) => {
            match (shape.wide, 1 + usize::from(shape.halves), shape.nested, shape.seeded) {
                $(($wide, $runs, $nested, true) if const { occurs::<V, R>($wide, $runs, $nested, true) } => {
                    multiply::<V, R, ROWS, PANELS, $wide, $runs, $nested, true>
                }
                ($wide, $runs, $nested, false) if const { occurs::<V, R>($wide, $runs, $nested, false) } => {
                    multiply::<V, R, ROWS, PANELS, $wide, $runs, $nested, false>
                })*
                _ => unreachable!("each coding is that of a format"),
            }
        };
    }
    shapes! {
        (false, 1, false), (false, 2, false), (true, 1, false),
        (false, 1, true), (false, 2, true), (true, 1, true), (true, 2, true)
    }
}

/// A unit has `RUNS` runs.
unsafe fn multiply<
    V: Vector,
    R: Reader<V>,
    const ROWS: usize,
    const PANELS: usize,
    const WIDE: bool,
    const RUNS: usize,
    const NESTED: bool,
    const SEEDED: bool,
>(
    blocks: &Blocks,
    piece: &Piece,
    shared_stream: &mut Stream,
) {
    // Closures would not always be compiled with the vector's instructions.
    macro_rules! each {
        (|$row:ident, $panel:ident| $body:expr) => {
            for $row in 0..ROWS {
                for $panel in 0..PANELS {
                    $body;
                }
            }
        };
    }
    macro_rules! by_panel {
        (|$panel:ident| $vector:expr) => {{
            let $panel = 0;
            let mut vectors = [$vector; PANELS];
            for $panel in 1..PANELS {
                vectors[$panel] = $vector;
            }
            vectors
        }};
    }
    // SAFETY: the piece has these blocks, records and rows of the tile.
    V::compiled(
        #[inline(always)]
        move || unsafe {
            let (blocks @ Blocks { coding, .. }, piece, mut stream) =
                (*blocks, *piece, *shared_stream);
            let (units, pairs) = (if NESTED { coding.block / UNIT } else { 1 }, blocks.pairs());
            let zeros = [[V::splat(0); PANELS]; ROWS];
            // Whether the totals stay in registers from block to block.
            let kept = const { !NESTED && 2 * ROWS * PANELS + 2 <= V::REGISTERS };
            for top in (0..piece.rows).step_by(ROWS) {
                for left in (0..piece.panels).step_by(PANELS) {
                    let inputs = opaque(piece.inputs.add(top * RECORD));
                    let records = &*inputs.cast::<[Record; ROWS]>();
                    let tile = opaque(piece.tile.add(top * TILE + left * PANEL)).cast_mut();
                    let place = |row: usize, panel: usize| tile.add(row * TILE + panel * PANEL);
                    let mut reader = R::new(&blocks, &piece, left);
                    let mut totals = zeros;
                    if kept {
                        each!(|row, panel| totals[row][panel] = V::load(place(row, panel)));
                    }
                    // These walk along the first record.
                    let mut quads = inputs.cast::<[i8; 4]>();
                    let mut seeds = inputs.add(offset_of!(Record, seeds)).cast::<i32>();
                    for index in 0..piece.depth >> coding.block.ilog2() {
                        reader.start_block();
                        // Without nested scales, the first of two runs is summed apart.
                        let (mut firsts, mut levels) = (zeros, zeros);
                        // Where they do not fit beside the sums, the optimiser would spill both.
                        let levels = match const { NESTED && 2 * ROWS * PANELS > V::REGISTERS } {
                            true => &mut *opaque(&raw mut levels).cast_mut(),
                            false => &mut levels,
                        };
                        for _ in 0..units {
                            stream.tick();
                            // The processor does not foresee the next tile's records and totals.
                            if R::ONLY.is_none() && left == 0 {
                                let done = quads.addr() - inputs.addr();
                                for (start, bytes) in [
                                    (inputs.addr(), ROWS * RECORD),
                                    (tile.addr(), ROWS * 4 * TILE),
                                ] {
                                    for line in 0..(bytes / 8).div_ceil(LINE) {
                                        fetch::<true>(&[start
                                            + bytes
                                            + done * (bytes / 256)
                                            + line * LINE]);
                                    }
                                }
                            }
                            let mut sums = zeros;
                            eight(
                                #[inline(always)]
                                |index| {
                                    let (run, step) = (index / (8 / RUNS), index % (8 / RUNS));
                                    let codes = by_panel!(|panel| reader.quad(panel, index, WIDE));
                                    each!(|row, panel| {
                                        let sum = match step {
                                            0 if !SEEDED => V::splat(0),
                                            0 => V::splat(*seeds.add(run).byte_add(row * RECORD)),
                                            _ => sums[row][panel],
                                        };
                                        let inputs =
                                            V::splat(*quads.add(index).byte_add(row * RECORD));
                                        sums[row][panel] = match WIDE {
                                            true => sum.dot_wide(codes[panel], inputs),
                                            false => sum.dot(codes[panel], inputs),
                                        }
                                    });
                                    if step + 1 < 8 / RUNS {
                                        return;
                                    }
                                    let scales = by_panel!(|panel| match NESTED {
                                        true => reader.scale(panel, run, WIDE),
                                        false => V::splat([1_i16; 2]),
                                    });
                                    each!(|row, panel| {
                                        let (level, sum) = (levels[row][panel], sums[row][panel]);
                                        levels[row][panel] =
                                            match !WIDE && (NESTED || V::SHORT_SUMS) {
                                                true => level.add_pairs(sum, scales[panel]),
                                                false if NESTED => {
                                                    level.add_int(sum.mul_int(scales[panel]))
                                                }
                                                false => sum,
                                            }
                                    });
                                    if !NESTED && run + 1 < RUNS {
                                        firsts = std::mem::replace(levels, zeros);
                                    }
                                },
                            );
                            (quads, seeds) = (opaque(quads.add(8)), opaque(seeds.add(2)));
                            reader.next_unit();
                        }

                        let group_sums =
                            |row: usize, pair: usize| records[row].sums(index * pairs + pair);
                        for pair in 0..if NESTED && !WIDE && !V::SHORT_SUMS && blocks.shape.centred
                        {
                            pairs
                        } else {
                            0
                        } {
                            let centres = by_panel!(|panel| reader.centres(panel, pair));
                            each!(|row, panel| levels[row][panel] = levels[row][panel]
                                .add_pairs(centres[panel], V::splat(group_sums(row, pair))));
                        }
                        macro_rules! finish {
                            (|$row:ident, $panel:ident| $low:expr) => {{
                                let factors = by_panel!(|panel| reader.factors(panel));
                                each!(|$row, $panel| {
                                    let (total, place) =
                                        (&mut totals[$row][$panel], place($row, $panel));
                                    let before = if kept { *total } else { V::load(place) };
                                    *total = records[$row].finish(
                                        index,
                                        before,
                                        factors[$panel],
                                        levels[$row][$panel],
                                        $low,
                                    );
                                    if !kept {
                                        total.store(place);
                                    }
                                })
                            }};
                        }
                        if !NESTED && RUNS == 2 {
                            if coding.paired() {
                                // The second run takes the place of the minimums, which are subtracted.
                                let seconds = std::mem::replace(levels, firsts);
                                finish!(|row, panel| Some(
                                    V::splat(0).sub_int(seconds[row][panel])
                                ));
                                continue;
                            }
                            each!(|row, panel| levels[row][panel] =
                                levels[row][panel].add_int(firsts[row][panel]));
                        }
                        if !coding.minimums {
                            finish!(|row, panel| None);
                        } else if !NESTED {
                            finish!(|row, panel| Some(records[row].sum(index)));
                        } else {
                            let mut lows = zeros;
                            for pair in 0..pairs {
                                let minimums = by_panel!(|panel| reader.minimums(panel, pair));
                                each!(|row, panel| lows[row][panel] = lows[row][panel]
                                    .add_pairs(minimums[panel], V::splat(group_sums(row, pair))));
                            }
                            finish!(|row, panel| Some(lows[row][panel]));
                        }
                    }
                    if kept {
                        each!(|row, panel| totals[row][panel].store(place(row, panel)));
                    }
                }
            }
            *shared_stream = stream;
        },
    );
}
