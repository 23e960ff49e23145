//! Products in `f32`, for float weights and for attention. Each sum runs along the depth in order.

use tensorkiln_ir::panels::{Packing, TILE};
use tensorkiln_ir::{DType, Layout};

use super::codes::field;
use super::matmul::Piece;
use super::stream::{Stream, fetch};
use super::vector::{LANES, Vector, eight, opaque};

/// The most depth, and the most columns, of a product.
pub const SIDE: usize = 64;
/// From this many rows, it pays to widen the right side once.
const MANY_ROWS: usize = 13;
/// The steps along the depth between two ticks of the stream.
const TICK: usize = 8;

/// How the right side's elements are stored.
pub type Element = u8;
pub const F32: Element = 0;
pub const F16: Element = 1;
pub const BF16: Element = 2;
/// Two `bf16` that are neighbours along the depth, on the left side too.
const PAIRS: Element = 3;

/// `sums[row][column] += left[row][at] * right[at][column]`, over whole vectors of columns.
#[derive(Clone, Copy)]
pub struct Product {
    pub sums: *mut f32,
    /// Its rows are [`SIDE`] apart.
    pub left: *const f32,
    pub right: *const u8,
    /// The elements from one row to the next, of the sums and of the right side.
    pub strides: [usize; 2],
    /// The bytes from one vector of the right side to the next.
    pub gap: usize,
    pub rows: usize,
    pub vectors: usize,
    pub depth: usize,
    /// Whether the sums start from zero.
    pub fresh: bool,
}

/// # Safety
/// `piece` lies inside buffers of `packing`, and the processor has `V`.
pub unsafe fn multiply<V: Vector>(packing: &Packing, piece: &Piece, stream: &mut Stream) {
    let product = Product {
        sums: piece.tile,
        left: piece.inputs.cast(),
        right: piece.weights,
        strides: [TILE, LANES],
        gap: piece.stride,
        rows: piece.rows,
        vectors: piece.panels,
        depth: piece.depth.div_ceil(1 + usize::from(packing.paired)),
        fresh: piece.first,
    };
    let add = match packing.layout {
        _ if const { V::REGISTERS > 8 } && packing.paired => Product::add::<V, PAIRS>,
        Layout::Float(DType::F16) => Product::add::<V, F16>,
        Layout::Float(DType::BF16) => Product::add::<V, BF16>,
        _ => Product::add::<V, F32>,
    };
    // SAFETY: the caller's promise.
    unsafe { add(product, piece.buffer, stream, piece.bytes) }
}

/// Writes the record of a chunk of `values`.
///
/// # Safety
/// `record` has room for one, and the processor has `V`.
pub unsafe fn copy<V: Vector>(values: &[f32], record: *mut u8) {
    let values = values.first_chunk::<SIDE>().expect("a whole chunk");
    V::compiled(
        #[inline(always)]
        // SAFETY: the caller's promise.
        move || unsafe { record.cast::<[f32; SIDE]>().write(*values) },
    );
}

/// Writes the record of a chunk of `values`, for paired weights.
///
/// # Safety
/// `record` has room for one, and the processor has `V` with `bf16`.
pub unsafe fn round<V: Vector>(values: &[f32], record: *mut u8) {
    V::compiled(
        #[inline(always)]
        move || {
            for (index, &values) in values.as_chunks::<LANES>().0.iter().enumerate() {
                // SAFETY: the caller's promise.
                unsafe { *record.cast::<[u16; LANES]>().add(index) = V::new(values).to_bf16() };
            }
        },
    );
}

/// The vector that starts at `right`.
#[inline(always)]
unsafe fn load<V: Vector, const ELEMENT: Element>(right: *const u8) -> V {
    // SAFETY: the caller's promise.
    unsafe {
        match ELEMENT {
            F32 | PAIRS => V::load(right),
            F16 => V::from_f16(field(right, 0)),
            _ => V::from_u16(field(right, 0)).shift_left(16),
        }
    }
}

impl Product {
    /// Computes the product, and meanwhile fetches so many `bytes` of `stream`.
    ///
    /// # Safety
    /// All three operands can be accessed, `buffer` is a thread's, and the processor has `V`.
    pub unsafe fn add<V: Vector, const ELEMENT: Element>(
        mut self,
        buffer: *mut u8,
        stream: &mut Stream,
        bytes: usize,
    ) {
        // SAFETY: the caller's promise. Each tile is a part of the product.
        unsafe {
            if matches!(ELEMENT, F16 | BF16) && self.rows >= MANY_ROWS {
                V::compiled(
                    #[inline(always)]
                    move || {
                        for vector in 0..self.vectors {
                            let from = self.right.add(vector * self.gap);
                            let to = buffer.cast::<[f32; LANES]>().add(vector * SIDE);
                            for at in 0..self.depth {
                                load::<V, ELEMENT>(from.add(2 * at * self.strides[1]))
                                    .store(to.add(at));
                            }
                        }
                    },
                );
                (self.right, self.strides[1], self.gap) = (buffer, LANES, 4 * LANES * SIDE);
                return self.add::<V, F32>(buffer, stream, bytes);
            }
            let all = self.rows;
            while self.rows > 0 {
                // The height of the next tiles, and how many there are.
                let (rows, count) = match self.rows {
                    _ if const { V::REGISTERS < 8 } => (self.rows.min(2), self.rows / 2),
                    5 => (3, 1),
                    7 | 8 => (4, self.rows / 4),
                    rows @ ..=6 => (rows, 1),
                    // One or two rows would be a slow tile, so they join the six before them.
                    rows => (6, rows / 6 - usize::from(matches!(rows % 6, 1 | 2))),
                };
                let (roomy, full) = (const { V::REGISTERS > 8 }, self.vectors == 4);
                let (vectors, tiles): (usize, unsafe fn(&Product, &mut Stream)) = match rows {
                    1 if full && const { V::REGISTERS >= 8 } => (4, tiles::<V, ELEMENT, 1, 4>),
                    2 if full && roomy => (4, tiles::<V, ELEMENT, 2, 4>),
                    3 if full && roomy => (4, tiles::<V, ELEMENT, 3, 4>),
                    4 if full && roomy => (4, tiles::<V, ELEMENT, 4, 4>),
                    6 if full && roomy => (4, tiles::<V, ELEMENT, 6, 4>),
                    2 if full && const { V::REGISTERS == 8 } => (2, tiles::<V, ELEMENT, 2, 2>),
                    1 => (1, tiles::<V, ELEMENT, 1, 1>),
                    2 => (1, tiles::<V, ELEMENT, 2, 1>),
                    3 => (1, tiles::<V, ELEMENT, 3, 1>),
                    4 => (1, tiles::<V, ELEMENT, 4, 1>),
                    _ => (1, tiles::<V, ELEMENT, 6, 1>),
                };
                stream.spread(
                    bytes * rows * vectors,
                    all * self.vectors * self.depth.div_ceil(TICK),
                );
                let rows = rows * count.max(1);
                tiles(&Product { rows, ..self }, stream);
                self.rows -= rows;
                self.sums = self.sums.wrapping_add(rows * self.strides[0]);
                self.left = self.left.wrapping_add(rows * SIDE);
            }
        }
    }
}

/// A product of whole tiles, each of which is summed in registers.
unsafe fn tiles<V: Vector, const ELEMENT: Element, const ROWS: usize, const VECTORS: usize>(
    product: &Product,
    shared_stream: &mut Stream,
) {
    if const { ROWS * VECTORS > V::REGISTERS } {
        unreachable!("no tier picks a tile that spills");
    }
    // SAFETY: the product has these rows and vectors.
    V::compiled(
        #[inline(always)]
        move || unsafe {
            let (product @ Product { strides, depth, .. }, mut stream) = (*product, *shared_stream);
            let size = if matches!(ELEMENT, F16 | BF16) { 2 } else { 4 };
            for top in (0..product.rows).step_by(ROWS) {
                for first in (0..product.vectors * LANES).step_by(VECTORS * LANES) {
                    let tile = product.sums.add(top * strides[0] + first);
                    let place =
                        |row: usize, vector: usize| tile.add(row * strides[0] + vector * LANES);
                    let mut sums = [[V::splat(0); VECTORS]; ROWS];
                    for (row, sums) in sums.iter_mut().enumerate().filter(|_| !product.fresh) {
                        for (vector, sum) in sums.iter_mut().enumerate() {
                            *sum = V::load(place(row, vector));
                        }
                    }
                    let (mut left, mut right) = (
                        product.left.add(top * SIDE),
                        product.right.add(first / LANES * product.gap),
                    );
                    macro_rules! step {
                        ($at:expr) => {{
                            let mut columns = [V::splat(0); VECTORS];
                            for (vector, column) in columns.iter_mut().enumerate() {
                                *column = load::<V, ELEMENT>(right.add(vector * product.gap));
                            }
                            right = opaque(right.wrapping_add(strides[1] * size));
                            for (row, sums) in sums.iter_mut().enumerate() {
                                let value = V::splat(left.add(row * SIDE + $at).read());
                                for (sum, column) in sums.iter_mut().zip(columns) {
                                    *sum = match ELEMENT {
                                        PAIRS => sum.add_bf16_pairs(column, value),
                                        _ => column.mul_add(value, *sum).pinned(),
                                    };
                                }
                            }
                        }};
                    }
                    // Tall tiles are limited by arithmetic, so their loop is worth unrolling.
                    let unrolled = if ROWS < 4 { 0 } else { depth / TICK };
                    for turn in 0..unrolled {
                        stream.tick();
                        // The processor does not foresee the next rows. Each turn fetches one.
                        if first == 0 && turn < ROWS {
                            let left = product.left.wrapping_add((top + ROWS + turn) * SIDE);
                            let sums = tile.wrapping_add((ROWS + turn) * strides[0]);
                            for row in [left.addr(), sums.addr()] {
                                fetch::<true>(&[row, row + 64, row + 128, row + 192]);
                            }
                        }
                        eight(
                            #[inline(always)]
                            |at| step!(at),
                        );
                        left = opaque(left.add(TICK));
                    }
                    for steps in super::pieces(0..depth - unrolled * TICK, TICK) {
                        stream.tick();
                        for at in steps {
                            step!(at);
                        }
                    }
                    for (row, sums) in sums.iter().enumerate() {
                        for (vector, sum) in sums.iter().enumerate() {
                            sum.store(place(row, vector));
                        }
                    }
                }
            }
            *shared_stream = stream;
        },
    );
}
