//! A matmul: stages a batch of rows, cuts the product into pieces that fit the caches, and calls
//! the epilogues on tiles that are still there.

use std::ops::Range;
use std::slice;

use tensorkiln_ir::panels::{self, BATCH, PANEL, Packing, STRETCH, TILE};
use tensorkiln_ir::{Layout, MatMul, Part, Tier};

use super::codes::Codes;
use super::features::prefers_near_prefetches;
use super::stream::{LINE, Stream, fetch};
use super::threads::{Scratch, Team};
use super::vector::Vector;
use super::{Frame, floats, pieces, records};

/// The panels of a tile.
const GROUP: usize = TILE / PANEL;
/// Up to this many rows, reading the weights is the work, so they are read in order. With more, it
/// is worth keeping a chunk of the input in the cache for `SPAN` panels.
const FEW_ROWS: usize = 16;
const SPAN: usize = 4 * GROUP;
/// The rows for which the epilogue goes along a whole span, so that it reads and writes long runs.
const BAND: usize = 4;
/// Weights of up to this size stay in a core's cache, or near it, from one run of rows to the next.
const SMALL: usize = 2 << 20;
/// Rows are not split into runs much shorter than this, since each run reads the weights again.
const RUN: usize = 64;
/// One row of floats does so little arithmetic that AMD's own prefetcher keeps up, and works best if
/// ours is only this many bytes ahead.
const CLOSE: usize = 4 * LINE;
/// A whole number of tiles, for the kernels of every tier.
const OWN_ROWS: usize = 96;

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
    /// The first row's sums, `TILE` from the next row's. Kernels may write 31 rows past the last.
    pub tile: *mut f32,
    /// Whether this is the first chunk. Products of floats then set the tile, and do not read it.
    pub first: bool,
    /// [`Scratch::buffer`].
    pub buffer: *mut u8,
}

impl Piece {
    /// Some of its rows, whose records are so many bytes apart.
    #[inline]
    pub fn band(&self, rows: Range<usize>, record: usize) -> Piece {
        Piece {
            inputs: self.inputs.wrapping_add(rows.start * record),
            rows: rows.len(),
            tile: self.tile.wrapping_add(rows.start * TILE),
            ..*self
        }
    }
}

/// One form in which a matmul's input is staged.
#[derive(Debug)]
pub struct Stage {
    pub packing: Packing,
    /// Where it starts in the workspace.
    pub offset: usize,
    /// The kernels, if the weights are quantized.
    pub codes: Option<Codes>,
}

/// # Safety
/// That of [`Kernels::run`](super::Kernels::run), on a processor that has `V`.
pub unsafe fn run<V: Vector>(matmul: &MatMul, frame: &Frame<'_>, team: &mut Team<'_>) {
    let rows = matmul.rows.length(frame.lengths);
    let threads = team.size();
    if rows >= 2 * threads * OWN_ROWS && matmul.experts.is_none() && is_small(matmul, frame) {
        let height = (rows / (8 * threads * OWN_ROWS)).clamp(1, 2) * OWN_ROWS;
        return team.share(rows.div_ceil(height), &|tasks, scratch| {
            for rows in pieces(tasks.start * height..rows.min(tasks.end * height), height) {
                // SAFETY: the caller's promise.
                unsafe { alone::<V>(matmul, frame, (rows, &[]), scratch) };
            }
        });
    }
    for rows in pieces(0..rows, panels::batch(matmul)) {
        // SAFETY: the caller's promise.
        unsafe {
            let (order, ends) = sort(matmul, frame, rows.clone());
            if ends.len() >= 8 * threads && is_small(matmul, frame) {
                team.share(ends.len(), &|runs, scratch| {
                    for run in runs {
                        let start = run.checked_sub(1).map_or(0, |last| ends[last]);
                        let order = &order[start as usize..ends[run] as usize];
                        alone::<V>(matmul, frame, (0..order.len(), order), scratch);
                    }
                });
                continue;
            }
            let batch = Batch {
                matmul,
                frame,
                rows,
                order,
                records: frame.call.workspace,
            };
            together::<V>(&batch, ends, team);
        }
    }
}

/// Whether the weights, or one expert's, are so small that a task may be given all the columns. Its
/// input then stays in its own cache, and the threads meet only once.
fn is_small(matmul: &MatMul, frame: &Frame<'_>) -> bool {
    let bytes = |part: &Part| {
        let packing = stage(frame, part).packing;
        panel_count(part).div_ceil(packing.strip()) * packing.bytes(matmul.depth)
    };
    frame.kernel.staged_bytes <= 2 * Scratch::FLOATS
        && matmul.parts.iter().map(bytes).sum::<usize>() <= SMALL
}

/// One task stages some rows, which share their matrices, and computes all their columns.
unsafe fn alone<V: Vector>(
    matmul: &MatMul,
    frame: &Frame<'_>,
    (rows, order): (Range<usize>, &[[u32; 2]]),
    scratch: Scratch,
) {
    // Prologues and tiles take far less than the first half of the scratch memory.
    let records = scratch.floats.wrapping_add(Scratch::FLOATS / 2).cast();
    let count = rows.len();
    let batch = Batch {
        matmul,
        frame,
        rows,
        order,
        records,
    };
    // SAFETY: the caller's promise. No two tasks share a row.
    unsafe {
        (0..count).for_each(|row| batch.stage::<V>(row, scratch));
        for (index, part) in matmul.parts.iter().enumerate() {
            batch.multiply::<V>(index, 0..count, 0..panel_count(part), scratch);
        }
    }
}

/// The threads stage a batch together, and then share out its columns.
unsafe fn together<V: Vector>(batch: &Batch<'_>, ends: &[u32], team: &mut Team<'_>) {
    let Batch { matmul, frame, .. } = *batch;
    let rows = batch.rows.len();
    team.share(rows, &|rows, scratch| {
        // SAFETY: the caller's promise. Each row has its own records.
        rows.for_each(|row| unsafe { batch.stage::<V>(row, scratch) });
    });

    // A task is a run of rows and a few panels. Rows are split only if the panels are too few.
    let all: usize = matmul.parts.iter().map(panel_count).sum();
    let scarce = rows <= FEW_ROWS && all < 2 * GROUP * team.size();
    let grain = |part: &Part| match part.layout {
        Layout::Codes(_) if scarce => part.lanes,
        _ => GROUP,
    };
    let count = |part: &Part| panel_count(part).div_ceil(grain(part));
    let across = matmul.parts.iter().map(count).sum::<usize>().max(1);
    let runs = (8 * team.size()).div_ceil(across).min(rows.div_ceil(RUN));
    let tile = if frame.kernel.tier == Tier::Amx {
        32
    } else {
        12
    };
    let height = rows.div_ceil(runs).next_multiple_of(tile);
    let end = |run: usize| {
        ends.get(run)
            .map_or(rows.min((run + 1) * height), |&end| end as usize)
    };
    let runs = if ends.is_empty() {
        rows.div_ceil(height)
    } else {
        ends.len()
    };
    team.share(runs * across, &|tasks, scratch| {
        for run in tasks.start / across..tasks.end.div_ceil(across) {
            let (rows, mut first) = (run.checked_sub(1).map_or(0, end)..end(run), run * across);
            for (index, part) in matmul.parts.iter().enumerate() {
                let (grain, last) = (grain(part), first + count(part));
                let [from, to] = [tasks.start, tasks.end].map(|t| t.clamp(first, last) - first);
                if from < to {
                    let panels = from * grain..panel_count(part).min(to * grain);
                    // SAFETY: the caller's promise. No two tasks share a row and a column.
                    unsafe { batch.multiply::<V>(index, rows.clone(), panels, scratch) };
                }
                first = last;
            }
        }
    });
}

fn stage<'f>(frame: &Frame<'f>, part: &Part) -> &'f Stage {
    let mut stages = frame.kernel.stages.iter();
    let stage = stages.find(|stage| stage.packing.layout == part.layout);
    stage.expect("each part has a stage")
}

fn panel_count(part: &Part) -> usize {
    part.columns.div_ceil(PANEL) * part.lanes
}

/// The experts and the numbers of `rows` in order, and where each run with one expert ends. Both are
/// in the workspace, and empty if there are no experts.
unsafe fn sort<'w>(
    matmul: &MatMul,
    frame: &Frame<'w>,
    rows: Range<usize>,
) -> (&'w [[u32; 2]], &'w [u32]) {
    let Some(experts) = matmul.experts else {
        return (&[], &[]);
    };
    // SAFETY: the workspace starts with room for this, and each row has chosen an expert.
    unsafe {
        let room = slice::from_raw_parts_mut(frame.call.workspace.cast::<u32>(), 3 * rows.len());
        let (ends, order) = room.split_at_mut(rows.len());
        let order = order.as_chunks_mut().0;
        for (entry, row) in order.iter_mut().zip(rows) {
            *entry = [
                frame.index(experts.chosen, row, experts.count) as u32,
                row as u32,
            ];
        }
        order.sort_unstable();
        let (mut count, mut end) = (0, 0);
        for run in order
            .chunk_by(|a, b| a[0] == b[0])
            .flat_map(|run| run.chunks(BATCH))
        {
            end += run.len() as u32;
            ends[count] = end;
            count += 1;
        }
        (order, &ends[..count])
    }
}

/// The rows that are staged together. Its methods count rows as they are staged.
struct Batch<'a> {
    matmul: &'a MatMul,
    frame: &'a Frame<'a>,
    rows: Range<usize>,
    /// With experts, the expert and the kernel's number of each row.
    order: &'a [[u32; 2]],
    /// Where they are staged.
    records: *mut u8,
}

// SAFETY: threads write to records of their own rows only, and read them after all are written.
unsafe impl Sync for Batch<'_> {}

impl Batch<'_> {
    /// A row's expert, and its number in the kernel.
    fn origin(&self, row: usize) -> [usize; 2] {
        self.order
            .get(row)
            .map_or([0, self.rows.start + row], |entry| {
                entry.map(|x| x as usize)
            })
    }

    fn record(&self, stage: &Stage, chunk: usize, row: usize) -> *mut u8 {
        let record = (chunk * self.rows.len() + row) * stage.packing.chunk().1;
        self.records.wrapping_add(stage.offset + record)
    }

    /// Runs the prologue for one row, and writes its records for each packing.
    unsafe fn stage<V: Vector>(&self, row: usize, scratch: Scratch) {
        let ([_, absolute], depth) = (self.origin(row), self.matmul.depth);
        let Frame { kernel, call, .. } = self.frame;
        let whole = |stage: &Stage| depth.is_multiple_of(stage.packing.chunk().0);
        // SAFETY: a plain input has this row, and the scratch memory holds a stretch.
        unsafe {
            if let Some(slot) = kernel.plain[0]
                && kernel.stages.iter().all(whole)
            {
                let values = call.arguments[slot].cast::<f32>().add(absolute * depth);
                for stage in &kernel.stages {
                    self.write::<V>(stage, row, 0, slice::from_raw_parts(values, depth));
                }
                return;
            }
            for columns in pieces(0..depth, STRETCH) {
                let rows = absolute..absolute + 1;
                self.frame.invoke(0, scratch.floats, rows, columns.clone());
                for stage in &kernel.stages {
                    let padded = columns.len().next_multiple_of(stage.packing.chunk().0);
                    let values = slice::from_raw_parts_mut(scratch.floats, padded);
                    values[columns.len()..].fill(0.0);
                    self.write::<V>(stage, row, columns.start, values);
                }
            }
        }
    }

    /// Writes the records of whole chunks of a row, from the column `start`.
    unsafe fn write<V: Vector>(&self, stage: &Stage, row: usize, start: usize, values: &[f32]) {
        let (packing, (depth, bytes)) = (stage.packing, stage.packing.chunk());
        let mut record = self.record(stage, start / depth, row);
        for values in values.chunks(depth) {
            // Far from this one's other records, the next row's would each stall a store.
            for line in (bytes..2 * bytes)
                .step_by(LINE)
                .filter(|_| row + 1 < self.rows.len())
            {
                fetch::<true>(&[record.addr() + line]);
            }
            // SAFETY: the workspace holds these records.
            unsafe {
                match &stage.codes {
                    Some(codes) => records::quantize::<V>(&codes.blocks, values, record),
                    #[cfg(target_arch = "x86_64")]
                    _ if packing.tiled => super::amx::split(values, record),
                    _ if const { V::REGISTERS > 8 } && packing.paired => {
                        floats::round::<V::Floats>(values, record)
                    }
                    _ => floats::copy::<V::Floats>(values, record),
                }
            }
            record = record.wrapping_add(self.rows.len() * bytes);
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
        let Stage { packing, codes, .. } = stage(self.frame, &self.matmul.parts[index]);
        // SAFETY: the caller's promise, and `walk` cuts pieces that lie inside their buffers.
        unsafe {
            let walk = |kernel: &dyn Fn(&Piece, &mut Stream)| {
                self.walk(index, rows.clone(), panels.clone(), scratch, kernel);
            };
            #[cfg(target_arch = "x86_64")]
            if self.frame.kernel.tier == Tier::Amx
                && let Some(tiles) = super::amx::Tiles::new(packing, rows.len())
            {
                return walk(&|piece, stream| tiles.multiply(piece, stream));
            }
            match codes {
                None => walk(&|p, stream| floats::multiply::<V::Floats>(packing, p, stream)),
                Some(codes) => walk(&|piece, stream| codes.multiply(piece, stream)),
            }
        }
    }

    /// Calls `kernel` on each piece of some rows and panels, and then the epilogue.
    unsafe fn walk(
        &self,
        index: usize,
        rows: Range<usize>,
        panels: Range<usize>,
        scratch: Scratch,
        kernel: &dyn Fn(&Piece, &mut Stream),
    ) {
        let part = &self.matmul.parts[index];
        let stage @ Stage { packing, .. } = stage(self.frame, part);
        let (strip, depth, (chunk, record)) = (packing.strip(), packing.depth, packing.chunk());
        let (stride, chunk_bytes) = (packing.bytes(depth), packing.bytes(chunk));
        let (matrix, skipped) = (
            self.frame.call.arguments[part.weights],
            self.origin(rows.start)[0] * panel_count(part),
        );
        let weights = |panel: usize| {
            let strips = (skipped + panel + strip - 1) >> strip.ilog2();
            matrix.wrapping_add(strips * stride).cast_const()
        };
        let few = rows.len() <= FEW_ROWS;
        let close = rows.len() == 1 && stage.codes.is_none() && prefers_near_prefetches();
        let width = if few { GROUP } else { SPAN };
        let floats = rows.len().next_multiple_of(if few { 4 } else { 32 }) * TILE;
        let (start, inputs) = (weights(panels.start), self.record(stage, 0, rows.start));
        let mut stream = Stream::range(start, weights(panels.end).addr() - start.addr());

        for span in pieces(panels, width) {
            let tile = |panel: usize| {
                let (group, within) = ((panel - span.start) / GROUP, (panel - span.start) % GROUP);
                scratch.floats.wrapping_add(group * floats + within * PANEL)
            };
            if stage.codes.is_some() || depth == 0 {
                let count = span.len().div_ceil(GROUP) * floats;
                // SAFETY: the scratch memory holds a span's tiles for a whole batch.
                unsafe { scratch.floats.write_bytes(0, count) };
            }
            for (at, steps) in pieces(0..depth, chunk).enumerate() {
                let bytes = chunk_bytes.min(stride - at * chunk_bytes);
                for group in pieces(span.clone(), GROUP) {
                    let strips = if strip == 1 { group.len() } else { 1 };
                    let piece = Piece {
                        weights: weights(group.start).wrapping_add(at * chunk_bytes),
                        stride,
                        bytes: strips * bytes,
                        panels: group.len(),
                        depth: steps.len(),
                        inputs: inputs.wrapping_add(at * self.rows.len() * record),
                        rows: rows.len(),
                        tile: tile(group.start),
                        first: at == 0,
                        buffer: scratch.buffer,
                    };
                    let next = match steps.end < depth {
                        _ if close => piece.weights.wrapping_add(CLOSE),
                        true => piece.weights.wrapping_add(chunk_bytes),
                        false => weights(group.start + width),
                    };
                    match strips {
                        1 if few && strip > 1 => stream.reach(piece.weights),
                        1 => stream = Stream::range(next, chunk_bytes),
                        _ => stream = Stream::runs(next, chunk_bytes, [stride, 2 * stride]),
                    }
                    kernel(&piece, &mut stream);
                }
            }
            let mut band = rows.start..rows.start;
            while band.end < rows.end {
                // The rows of an expert need not be neighbours in the kernel.
                let [_, top] = self.origin(band.end);
                let next = (band.end..rows.end).take(BAND).zip(top..);
                let count = next
                    .take_while(|&(row, at)| self.origin(row)[1] == at)
                    .count();
                band = band.end..band.end + count;
                for group in pieces(span.clone(), GROUP) {
                    let [left, right] = [group.start, group.end].map(|p| p / part.lanes * PANEL);
                    let tile = tile(group.start).wrapping_add((band.start - rows.start) * TILE);
                    let (rows, columns) = (top..top + band.len(), left..right.min(part.columns));
                    // SAFETY: the tile holds these rows and columns of the part.
                    unsafe { self.frame.invoke(1 + index, tile, rows, columns) };
                }
            }
        }
    }
}
