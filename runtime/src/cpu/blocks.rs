//! Reads a panel of quantized weights: as it is packed, or expanded once for many rows.

use tensorkiln_ir::panels::{Fields, PANEL, UNIT, planes};
use tensorkiln_ir::{Coding, Levels};

use super::codes::field;
use super::matmul::Piece;
use super::stream::Stream;
use super::vector::{Vector, eight, opaque};

/// The middle of the 4-bit codes.
const CENTRE: i32 = 8;

/// How a tier reads and sums the codes of a coding.
#[derive(Clone, Copy, Debug)]
pub struct Blocks {
    pub coding: Coding,
    pub fields: Fields,
    /// The levels of a table, plus the shape's offset.
    pub table: Option<[u8; 16]>,
    pub shape: Shape,
}

/// What makes one kernel differ from another.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// Whether groups have their own scales.
    pub nested: bool,
    /// Whether a run, which is summed before it is scaled, is half a unit rather than a whole one.
    pub halves: bool,
    /// Whether the sums of a run are too large for `i16`, where that matters.
    pub wide: bool,
    /// Whether the offset is `CENTRE`, where the coding has none, so that a run fits an `i16`.
    pub centred: bool,
    /// What is taken from each byte that a [`Reader`] gives.
    pub offset: i32,
    /// Whether a run starts from its seed. That costs short sums an addition, so they skip zeros.
    pub seeded: bool,
}

impl Shape {
    pub const fn new<V: Vector>(coding: &Coding) -> Self {
        let nested = coding.nested();
        let centred = !V::SHORT_SUMS
            && nested
            && matches!((coding.bits, coding.levels), (4, Levels::Offset(0)));
        let largest = if centred { CENTRE } else { largest(coding) };
        // How many products fit an `i16`. Short sums have half of a run each.
        let room = i16::MAX as usize / (127 * largest as usize);
        let wide = match V::SHORT_SUMS {
            true => room < UNIT / 4,
            false => nested && room < coding.group,
        };
        let offset = match () {
            _ if centred => CENTRE,
            _ if wide && V::SHORT_SUMS => 0,
            _ => offset(coding) as i32,
        };
        Shape {
            nested,
            halves: coding.group == 16 || (V::SHORT_SUMS && !wide && room < UNIT / 2),
            wide,
            centred,
            offset,
            seeded: offset != 0 || !V::SHORT_SUMS,
        }
    }
}

/// The largest size of a level.
const fn largest(coding: &Coding) -> i32 {
    let (mut code, step) = match coding.levels {
        Levels::Offset(_) => (0, (1 << coding.bits) - 1),
        Levels::Table(_) => (0, 1),
    };
    let mut largest = 0;
    while code < 1 << coding.bits {
        let size = coding.level(code as u8).abs();
        largest = if size > largest { size } else { largest };
        code += step;
    }
    largest
}

/// What makes levels of the bytes that [`quad`] gives. A table's is small if its levels are.
pub const fn offset(coding: &Coding) -> u8 {
    match coding.levels {
        Levels::Offset(offset) => offset,
        Levels::Table(_) if largest(coding) > 64 => 128,
        Levels::Table(_) => largest(coding) as u8,
    }
}

/// A coding's levels plus `offset`, if it has a table.
pub fn table(coding: &Coding, offset: u8) -> Option<[u8; 16]> {
    let Levels::Table(table) = coding.levels else {
        return None;
    };
    Some(table.map(|level| offset.wrapping_add_signed(level)))
}

impl Blocks {
    pub fn new<V: Vector>(coding: Coding) -> Self {
        let shape = Shape::new::<V>(&coding);
        Blocks {
            coding,
            fields: Fields::new(&coding),
            table: table(&coding, shape.offset as u8),
            shape,
        }
    }

    /// The pairs of groups in a block with nested scales.
    #[inline(always)]
    pub fn pairs(&self) -> usize {
        (self.fields.minimums - self.fields.scales) / (2 * PANEL)
    }
}

/// The bytes that a quad of each column stands for: its codes, or their levels plus the [`offset`].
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

/// A place in the weights of some neighbouring panels. Its unsafe methods need them to go on there.
pub trait Reader<V: Vector>: Copy {
    /// The bits of the codes that it reads and whether they index a table, unless it reads any.
    const ONLY: Option<(usize, bool)> = None;

    /// Starts at the first unit of a piece's `panel`.
    unsafe fn new(blocks: &Blocks, piece: &Piece, panel: usize) -> Self;
    /// Says that the current unit is the first of a block.
    unsafe fn start_block(&mut self);
    unsafe fn next_unit(&mut self);
    /// A quad of the unit, as [`Vector::dot_wide`] takes it if `wide`.
    unsafe fn quad(&self, panel: usize, index: usize, wide: bool) -> V;
    /// The nested scale of a run of the unit: an `i32` if `wide`, or else the `i16` for each sum.
    unsafe fn scale(&self, panel: usize, run: usize, wide: bool) -> V;
    /// The block's [`factors`].
    unsafe fn factors(&self, panel: usize) -> [V; 2];
    /// The block's [`minimums`].
    unsafe fn minimums(&self, panel: usize, pair: usize) -> V;
    /// `CENTRE` times the scales of two groups, as pairs of `i16`.
    unsafe fn centres(&self, panel: usize, pair: usize) -> V;
}

/// Up to `PANELS` panels as they are packed. With a `TABLE`, their codes index one.
#[derive(Clone, Copy)]
pub struct Packed<const BITS: usize, const TABLE: bool, const PANELS: usize> {
    blocks: Blocks,
    /// The distance to each panel. Those that the piece lacks repeat its last.
    gaps: [usize; PANELS],
    block: *const u8,
    unit: *const u8,
    scales: *const u8,
}

impl<V: Vector, const BITS: usize, const TABLE: bool, const PANELS: usize> Reader<V>
    for Packed<BITS, TABLE, PANELS>
{
    const ONLY: Option<(usize, bool)> = Some((BITS, TABLE));

    #[inline(always)]
    unsafe fn new(blocks: &Blocks, piece: &Piece, panel: usize) -> Self {
        let start = piece.weights.wrapping_add(panel * piece.stride);
        let gaps = std::array::from_fn(|next| next.min(piece.panels - panel - 1) * piece.stride);
        Packed {
            blocks: *blocks,
            gaps,
            block: start,
            unit: start,
            scales: start,
        }
    }

    #[inline(always)]
    unsafe fn start_block(&mut self) {
        self.block = self.unit;
        self.scales = self.block.wrapping_add(self.blocks.fields.scales);
        self.unit = opaque(self.block.wrapping_add(self.blocks.fields.codes));
    }

    #[inline(always)]
    unsafe fn next_unit(&mut self) {
        let groups = if self.blocks.coding.group == 16 { 2 } else { 1 };
        self.scales = self.scales.wrapping_add(groups * PANEL);
        self.unit = opaque(self.unit.wrapping_add(64 * BITS));
    }

    #[inline(always)]
    unsafe fn quad(&self, panel: usize, index: usize, wide: bool) -> V {
        let table = TABLE.then_some(self.blocks.table.unwrap_or_default());
        // SAFETY: here and below, the caller's promise.
        let codes =
            unsafe { quad::<V, BITS>(opaque(self.unit.add(self.gaps[panel])), index, table) };
        match V::SHORT_SUMS && wide && !TABLE {
            true => codes.xor(V::splat([0x80_u8; 4])),
            false => codes,
        }
    }

    #[inline(always)]
    unsafe fn scale(&self, panel: usize, run: usize, wide: bool) -> V {
        let group = if self.blocks.coding.group == 16 {
            run
        } else {
            0
        };
        // SAFETY: as above.
        let scale = V::from_i8(unsafe { field(self.scales, self.gaps[panel] + group * PANEL) });
        match wide {
            true => scale,
            false if V::SHORT_SUMS => scale.and(V::splat(0xffff)).or(scale.shift_left(16)),
            false => scale.and(V::splat(0xffff)),
        }
    }

    #[inline(always)]
    unsafe fn factors(&self, panel: usize) -> [V; 2] {
        // SAFETY: as above.
        unsafe { factors(self.block.add(self.gaps[panel]), &self.blocks.fields) }
    }

    #[inline(always)]
    unsafe fn minimums(&self, panel: usize, pair: usize) -> V {
        // SAFETY: as above.
        unsafe { minimums(self.block.add(self.gaps[panel]), &self.blocks.fields, pair) }
    }

    #[inline(always)]
    unsafe fn centres(&self, panel: usize, pair: usize) -> V {
        let at = self.gaps[panel] + self.blocks.fields.scales + 2 * pair * PANEL;
        // SAFETY: as above.
        let (first, second) = unsafe { (field(self.block, at), field(self.block, at + PANEL)) };
        let shift = CENTRE.ilog2() as usize;
        let first = V::from_i8(first).shift_left(shift).and(V::splat(0xffff));
        first.or(V::from_i8(second).shift_left(16 + shift))
    }
}

/// All that a [`Reader`] gives of one unit. A block has its factors in its first unit, and each pair
/// of groups in the unit of that number.
#[repr(C)]
pub struct Unit<V> {
    quads: [V; 8],
    scales: [V; 2],
    factors: [V; 2],
    minimums: V,
    centres: V,
}

/// The units of a chunk.
const UNITS: usize = 8;

/// Panels of one chunk each, as [`expand`] leaves them.
#[derive(Clone, Copy)]
pub struct Expanded<V> {
    block: *const Unit<V>,
    unit: *const Unit<V>,
}

impl<V: Vector> Reader<V> for Expanded<V> {
    #[inline(always)]
    unsafe fn new(_: &Blocks, piece: &Piece, panel: usize) -> Self {
        let start = opaque(piece.buffer.cast::<Unit<V>>().wrapping_add(panel * UNITS));
        Expanded {
            block: start,
            unit: start,
        }
    }

    #[inline(always)]
    unsafe fn start_block(&mut self) {
        self.block = self.unit;
    }

    #[inline(always)]
    unsafe fn next_unit(&mut self) {
        self.unit = opaque(self.unit.wrapping_add(1));
    }

    #[inline(always)]
    unsafe fn quad(&self, panel: usize, index: usize, _: bool) -> V {
        // SAFETY: here and below, the caller's promise.
        unsafe { (*self.unit.add(panel * UNITS)).quads[index] }
    }

    #[inline(always)]
    unsafe fn scale(&self, panel: usize, run: usize, _: bool) -> V {
        // SAFETY: as above.
        unsafe { (*self.unit.add(panel * UNITS)).scales[run] }
    }

    #[inline(always)]
    unsafe fn factors(&self, panel: usize) -> [V; 2] {
        // SAFETY: as above.
        unsafe { (*self.block.add(panel * UNITS)).factors }
    }

    #[inline(always)]
    unsafe fn minimums(&self, panel: usize, pair: usize) -> V {
        // SAFETY: as above.
        unsafe { (*self.block.add(panel * UNITS + pair)).minimums }
    }

    #[inline(always)]
    unsafe fn centres(&self, panel: usize, pair: usize) -> V {
        // SAFETY: as above.
        unsafe { (*self.block.add(panel * UNITS + pair)).centres }
    }
}

/// Writes what `R` reads of a piece's panels to its buffer.
///
/// # Safety
/// `piece` lies inside buffers of these blocks, and the processor has `V`.
pub unsafe fn expand<V: Vector, R: Reader<V>>(
    blocks: &Blocks,
    piece: &Piece,
    shared_stream: &mut Stream,
) {
    // SAFETY: the caller's promise, and the buffer is larger than four expanded panels.
    V::compiled(
        #[inline(always)]
        move || unsafe {
            let (blocks, piece, mut stream) = (*blocks, *piece, *shared_stream);
            let (coding, wide) = (blocks.coding, blocks.shape.wide);
            for panel in 0..piece.panels {
                let mut reader = R::new(&blocks, &piece, panel);
                let mut unit = piece.buffer.cast::<Unit<V>>().add(panel * UNITS);
                for _ in 0..piece.depth >> coding.block.ilog2() {
                    reader.start_block();
                    (*unit).factors = reader.factors(0);
                    for pair in 0..blocks.pairs() {
                        if coding.minimums {
                            (*unit.add(pair)).minimums = reader.minimums(0, pair);
                        }
                        if blocks.shape.centred {
                            (*unit.add(pair)).centres = reader.centres(0, pair);
                        }
                    }
                    for _ in 0..coding.block / UNIT {
                        stream.tick();
                        eight(
                            #[inline(always)]
                            |index| (*unit).quads[index] = reader.quad(0, index, false),
                        );
                        if coding.nested() {
                            (*unit).scales[0] = reader.scale(0, 0, wide);
                            if blocks.shape.halves {
                                (*unit).scales[1] = reader.scale(0, 1, wide);
                            }
                        }
                        reader.next_unit();
                        unit = unit.add(1);
                    }
                }
            }
            *shared_stream = stream;
        },
    );
}
