//! A matmul: stages a batch of rows, cuts the product into pieces that fit the caches, and calls
//! the epilogues on tiles that are still there.

use std::ops::Range;
use std::slice;

use tensorkiln_ir::panels::{BATCH, PANEL, Packing, TILE};
use tensorkiln_ir::{Layout, MatMul, Part};

use super::codes::{self, Codes};
use super::stream::Stream;
use super::threads::{Scratch, Team};
use super::vector::Vector;
use super::{Frame, floats, pieces};

/// The panels of a tile.
const GROUP: usize = TILE / PANEL;
/// Up to this many rows, reading the weights is the work, so they are read in order. With more, it
/// is worth keeping a chunk of the input in the cache for `SPAN` panels.
const FEW_ROWS: usize = 16;
const SPAN: usize = 2 * GROUP;
/// The most of a row that the prologue computes at once.
const STRETCH: usize = 1 << 18;

/// One chunk of the depth, for some rows and up to four panels. Its product is added to `tile`.
#[derive(Clone, Copy)]
pub struct Piece {
    /// The chunk's weights in the first strip.
    pub weights: *const u8,
    /// The bytes from one strip to the next.
    pub stride: usize,
    /// The chunk's bytes in all its strips.
    pub bytes: usize,
    pub panels: usize,
    pub depth: usize,
    /// The first row's record.
    pub inputs: *const u8,
    pub rows: usize,
    /// The first row's sums, which are `TILE` from the next row's. It has room for three more rows.
    pub tile: *mut f32,
    /// [`Scratch::buffer`].
    pub buffer: *mut u8,
}

/// # Safety
/// That of [`Kernels::run`](super::Kernels::run), on a processor that has `V`.
pub unsafe fn run<V: Vector>(matmul: &MatMul, frame: &Frame<'_>, team: &mut Team<'_>) {
    for rows in pieces(0..matmul.rows.length(frame.lengths), BATCH) {
        let batch = Batch {
            matmul,
            frame,
            rows,
        };
        team.share(batch.rows.len(), &|rows, scratch| {
            // SAFETY: the caller's promise. Each row has its own records.
            rows.for_each(|row| unsafe { batch.stage::<V>(row, scratch) });
        });

        // A task is some rows of a few panels. Rows are split only if the panels are too few.
        let grain = |part: &Part| match batch.rows.len() {
            ..=FEW_ROWS => batch.packing(part).0.strip().max(part.lanes),
            _ => GROUP,
        };
        let count = |part: &Part| (part.columns.div_ceil(PANEL) * part.lanes).div_ceil(grain(part));
        let across: usize = matmul.parts.iter().map(count).sum();
        let wanted = (8 * team.size()).div_ceil(across.max(1));
        let height = batch.rows.len().div_ceil(wanted).next_multiple_of(64);
        team.share(
            batch.rows.len().div_ceil(height) * across,
            &|tasks, scratch| {
                let mut first = 0;
                for rows in pieces(0..batch.rows.len(), height) {
                    for (index, part) in matmul.parts.iter().enumerate() {
                        let (grain, end) = (grain(part), first + count(part));
                        let [from, to] =
                            [tasks.start, tasks.end].map(|t| t.clamp(first, end) - first);
                        let all = part.columns.div_ceil(PANEL) * part.lanes;
                        if from < to {
                            let panels = from * grain..all.min(to * grain);
                            // SAFETY: the caller's promise. No two tasks share a row and a column.
                            unsafe { batch.multiply::<V>(index, rows.clone(), panels, scratch) };
                        }
                        first = end;
                    }
                }
            },
        );
    }
}

/// The rows that are staged together. Its methods count rows from the first of them.
struct Batch<'a> {
    matmul: &'a MatMul,
    frame: &'a Frame<'a>,
    rows: Range<usize>,
}

impl Batch<'_> {
    fn packing(&self, part: &Part) -> &(Packing, usize) {
        let mut stages = self.frame.kernel.stages.iter();
        let stage = stages.find(|(packing, _)| packing.layout == part.layout);
        stage.expect("each part has a stage")
    }

    fn record(&self, (packing, offset): &(Packing, usize), chunk: usize, row: usize) -> *mut u8 {
        let record = (chunk * self.rows.len() + row) * packing.chunk().1;
        self.frame.call.workspace.wrapping_add(offset + record)
    }

    /// Runs the prologue for one row, and writes its records for each packing.
    unsafe fn stage<V: Vector>(&self, row: usize, scratch: Scratch) {
        let absolute = self.rows.start + row;
        for columns in pieces(0..self.matmul.depth, STRETCH) {
            // SAFETY: the scratch memory holds a stretch, and the workspace these records.
            unsafe {
                self.frame
                    .invoke(0, scratch.floats, absolute..absolute + 1, columns.clone());
                for stage @ (packing, _) in &self.frame.kernel.stages {
                    let depth = packing.chunk().0;
                    let padded = columns.len().next_multiple_of(depth);
                    let values = slice::from_raw_parts_mut(scratch.floats, padded);
                    values[columns.len()..].fill(0.0);
                    for (chunk, values) in (columns.start / depth..).zip(values.chunks(depth)) {
                        let record = self.record(stage, chunk, row);
                        match &packing.layout {
                            Layout::Codes(coding) => codes::quantize::<V>(coding, values, record),
                            #[cfg(target_arch = "x86_64")]
                            _ if packing.paired => super::amx::split(values, record),
                            _ => record.cast::<f32>().copy_from(values.as_ptr(), depth),
                        }
                    }
                }
            }
        }
    }

    /// Computes and stores some rows and panels of one part.
    unsafe fn multiply<V: Vector>(
        &self,
        index: usize,
        rows: Range<usize>,
        panels: Range<usize>,
        scratch: Scratch,
    ) {
        let packing = self.packing(&self.matmul.parts[index]).0;
        // SAFETY: the caller's promise, and `walk` cuts pieces that lie inside their buffers.
        unsafe {
            let walk = |kernel: &dyn Fn(&Piece, &mut Stream)| {
                self.walk(index, rows.clone(), panels.clone(), scratch, kernel);
            };
            #[cfg(target_arch = "x86_64")]
            if self.frame.kernel.tier == tensorkiln_ir::Tier::Amx
                && let Some(tiles) = super::amx::Tiles::new(&packing, rows.len())
            {
                return walk(&|piece, stream| tiles.multiply(piece, stream));
            }
            match packing.layout {
                Layout::Float(dtype) => walk(&|p, stream| floats::multiply::<V>(dtype, p, stream)),
                Layout::Codes(coding) => {
                    let codes = Codes::new::<V>(coding);
                    walk(&|piece, stream| codes.multiply(piece, stream));
                }
            }
        }
    }

    unsafe fn walk(
        &self,
        index: usize,
        rows: Range<usize>,
        panels: Range<usize>,
        scratch: Scratch,
        kernel: &dyn Fn(&Piece, &mut Stream),
    ) {
        let part = &self.matmul.parts[index];
        let stage @ (packing, _) = self.packing(part);
        let (strip, depth, chunk) = (packing.strip(), packing.depth, packing.chunk().0);
        let (stride, chunks) = (packing.bytes(depth), depth.div_ceil(chunk));
        let [chunk_bytes, last_bytes] = [chunk, depth % chunk].map(|depth| packing.bytes(depth));
        let matrix = self.frame.call.arguments[part.weights].cast_const();
        let weights = |panel: usize| matrix.wrapping_add(panel.div_ceil(strip) * stride);
        let few = rows.len() <= FEW_ROWS;
        let (span, pass) = if few { (GROUP, strip) } else { (SPAN, SPAN) };
        let (start, end) = (weights(panels.start), weights(panels.end));
        let mut stream = Stream::ahead(start, end.addr() - start.addr());

        for span in pieces(panels.clone(), span) {
            let floats = rows.len().next_multiple_of(if few { 4 } else { 32 }) * TILE;
            let tile = |panel: usize| {
                let panel = panel - span.start;
                scratch
                    .floats
                    .wrapping_add(panel / GROUP * floats + panel % GROUP * PANEL)
            };
            // SAFETY: the scratch memory holds a span's tiles for a whole batch.
            unsafe {
                scratch
                    .floats
                    .write_bytes(0, span.len().div_ceil(GROUP) * floats)
            };
            for pass in pieces(span.clone(), pass) {
                let first = weights(pass.start);
                for at in 0..chunks {
                    let bytes = if (at + 1) * chunk <= depth {
                        chunk_bytes
                    } else {
                        last_bytes
                    };
                    for group in pieces(pass.clone(), GROUP) {
                        let strips = if strip == 1 { group.len() } else { 1 };
                        let start = if few { first } else { weights(group.start) };
                        let piece = Piece {
                            weights: start.wrapping_add(at * chunk_bytes),
                            stride,
                            bytes: strips * bytes,
                            panels: group.len(),
                            depth: chunk.min(depth - at * chunk),
                            inputs: self.record(stage, at, rows.start),
                            rows: rows.len(),
                            tile: tile(group.start),
                            buffer: scratch.buffer,
                        };
                        if few {
                            stream.reach(piece.weights);
                        } else {
                            let next = match at + 1 < chunks {
                                true => piece.weights.wrapping_add(chunk_bytes),
                                false => weights(group.start + SPAN),
                            };
                            stream = Stream::next(next, chunk_bytes, strips, stride);
                        }
                        kernel(&piece, &mut stream);
                    }
                }
            }
            for group in pieces(span.clone(), GROUP) {
                let [left, right] = [group.start, group.end].map(|p| p / part.lanes * PANEL);
                let rows = self.rows.start + rows.start..self.rows.start + rows.end;
                let columns = left..right.min(part.columns);
                // SAFETY: the tile holds these rows and columns of the part.
                unsafe {
                    self.frame
                        .invoke(1 + index, tile(group.start), rows, columns)
                };
            }
        }
    }
}
