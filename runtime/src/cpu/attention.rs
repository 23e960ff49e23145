//! Attention over a paged cache. The heads that share a KV head, of a few neighbouring tokens, are
//! the rows of two small products for each step of up to 64 positions.

mod window;

use std::f32::consts::{LN_2, LOG2_E};
use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use tensorkiln_ir::panels::{SEGMENT, gathered_floats};
use tensorkiln_ir::{AttentionKernel, Cache, CacheType};

use super::codes::ROUNDER;
use super::floats::{Product, SIDE};
use super::stream::Stream;
use super::threads::{Scratch, Team};
use super::vector::{LANES, Vector};
use super::{Frame, pieces};
use crate::Error;
use window::Window;

/// The rows that share one reading of the keys and values.
const ROWS: usize = 96;

/// By how many powers of two a weight may pass 1, before those so far are scaled down. The branch
/// for that is then rare enough to be predicted.
const SLACK: f32 = 12.0;

// The kernel's arguments.
const QUERIES: usize = 0;
const KEYS: usize = 1;
const VALUES: usize = 2;
const TABLE: usize = 3;
const SEQUENCES: usize = 4;
const LAST: usize = 5;
const RESULT: usize = 6;
const SINKS: usize = 7;

/// What a head has gathered, as [`gathered_floats`] lays it out.
type Gathered = [[f32; LANES]];

/// The most tokens whose rows fit a thread's scratch memory.
fn room(kernel: &AttentionKernel) -> usize {
    let row = SIDE + 2 * gathered_floats(kernel) + kernel.keys.size.next_multiple_of(SIDE);
    Scratch::FLOATS / (row * (kernel.heads / kernel.kv_heads.max(1))).max(1)
}

/// Refuses heads that are thousands of times larger than any model's.
pub fn check(kernel: &AttentionKernel) -> Result<(), Error> {
    debug_assert_eq!([kernel.keys.strides[1], kernel.values.strides[3]], [1; 2]);
    match room(kernel) {
        0 => Err(Error::Unsupported(
            "attention's heads are too large for the CPU".into(),
        )),
        _ => Ok(()),
    }
}

/// # Safety
/// That of [`Kernels::run`](super::Kernels::run), on a processor that has `V`.
pub unsafe fn run<V: Vector>(kernel: &AttentionKernel, frame: &Frame<'_>, team: &mut Team<'_>) {
    let (tokens, group) = (
        kernel.tokens.length(frame.lengths),
        kernel.heads / kernel.kv_heads.max(1),
    );
    if tokens == 0 || group == 0 {
        return;
    }
    let this = Attention {
        kernel,
        frame,
        group,
        floats: gathered_floats(kernel),
    };
    // SAFETY: the caller's promise. Each task has its own heads, tokens and segments.
    unsafe {
        let seen = this.seen_by_any(0..tokens);
        let segments = seen.start / SEGMENT..seen.end.div_ceil(SEGMENT);
        let apart = frame.kernel.has_workspace && segments.len() > 1;
        let splits = if apart { segments.len() } else { 1 };
        let most = (ROWS / group).clamp(1, room(kernel));
        let height = (tokens * kernel.kv_heads * splits / (4 * team.size())).clamp(1, most);
        let tiles = tokens.div_ceil(height);
        let kept = |token: usize, head: usize, split: usize| {
            let at = ((token * kernel.heads + head) * splits + split) * this.floats;
            this.gathered(frame.call.workspace.cast::<f32>().add(at))
        };

        team.share(kernel.kv_heads * splits * tiles, &|tasks, scratch| {
            for task in tasks {
                let (kv_head, split) = (task / tiles / splits, task / tiles % splits);
                // Later tokens see more, so they go first.
                let mut first = (tiles - 1 - task % tiles) * height;
                let end = tokens.min(first + height);
                while first < end {
                    let same =
                        (first..end).take_while(|&t| this.sequence(t) == this.sequence(first));
                    let tile = Tile::new(&this, first..first + same.count(), kv_head, scratch);
                    first = tile.tokens.end;
                    if apart {
                        tile.gather::<V>(segments.start + split);
                        for (row, token, head) in tile.heads() {
                            kept(token, head, split).copy_from_slice(tile.part(row));
                        }
                    } else {
                        tile.attend::<V>();
                    }
                }
            }
        });
        let heads = if apart { tokens * kernel.heads } else { 0 };
        team.share(heads, &|heads, scratch| {
            for (token, head) in heads.map(|at| (at / kernel.heads, at % kernel.heads)) {
                let total = this.gathered(scratch.floats);
                clear(total);
                (0..splits).for_each(|split| merge::<V>(total, kept(token, head, split)));
                this.finish(total, token, head);
            }
        });
    }
}

/// One call of the kernel. Its unsafe methods need tokens and heads that the call has.
struct Attention<'a> {
    kernel: &'a AttentionKernel,
    frame: &'a Frame<'a>,
    /// The heads that share a KV head.
    group: usize,
    /// The size of a [`Gathered`].
    floats: usize,
}

impl Attention<'_> {
    unsafe fn gathered<'m>(&self, at: *mut f32) -> &'m mut Gathered {
        // SAFETY: the caller has the sole use of so many floats.
        unsafe { from_raw_parts_mut(at.cast(), self.floats / LANES) }
    }

    unsafe fn sequence(&self, token: usize) -> usize {
        // SAFETY: the caller's promise.
        unsafe {
            self.frame.index(
                SEQUENCES,
                token,
                self.kernel.sequences.length(self.frame.lengths),
            )
        }
    }

    /// The positions that a token sees.
    #[inline]
    unsafe fn seen(&self, token: usize) -> Range<usize> {
        let context = self.kernel.table_width * self.kernel.page;
        // SAFETY: the caller's promise.
        let end = context.min(unsafe { self.frame.index(LAST, token, context) } + 1);
        end.saturating_sub(self.kernel.settings.window.unwrap_or(end))..end
    }

    unsafe fn seen_by_any(&self, tokens: Range<usize>) -> Range<usize> {
        // SAFETY: the caller's promise.
        let ranges = tokens.map(|token| unsafe { self.seen(token) });
        ranges
            .reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
            .unwrap_or(0..0)
    }

    unsafe fn finish(&self, total: &Gathered, token: usize, head: usize) {
        let size = self.kernel.values.size;
        // One score has weight 1, so the floor acts only where nothing was seen.
        let mut sum: f32 = total[1].iter().sum();
        if self.kernel.sinks {
            // SAFETY: the caller's promise.
            let sink = unsafe { *self.frame.call.arguments[SINKS].cast::<f32>().add(head) };
            sum += (sink * LOG2_E - total[0][0]).exp2();
        }
        let inverse = if sum == 0.0 { 0.0 } else { 1.0 / sum };
        let result = self.frame.call.arguments[RESULT].cast::<f32>();
        // SAFETY: the caller's promise, and no other task has this head.
        let result = unsafe {
            from_raw_parts_mut(result.add((token * self.kernel.heads + head) * size), size)
        };
        for (result, value) in result.iter_mut().zip(total[2..].as_flattened()) {
            *result = value * inverse;
        }
    }
}

/// Tokens of one sequence and one KV head, with a row for each of their heads in scratch memory.
struct Tile<'a> {
    attention: &'a Attention<'a>,
    tokens: Range<usize>,
    kv_head: usize,
    rows: usize,
    /// The positions that any of the tokens sees.
    seen: Range<usize>,
    buffer: *mut u8,
    scores: *mut f32,
    /// What each row has gathered from the current segment, and from all so far.
    parts: *mut f32,
    totals: *mut f32,
    /// [`SIDE`] elements of each row, then the next so many of each.
    queries: *mut f32,
}

impl<'a> Tile<'a> {
    unsafe fn new(
        attention: &'a Attention<'a>,
        tokens: Range<usize>,
        kv_head: usize,
        scratch: Scratch,
    ) -> Self {
        let (kernel, rows) = (attention.kernel, tokens.len() * attention.group);
        let (size, scale) = (kernel.keys.size, kernel.settings.scale.0 as f32 * LOG2_E);
        // SAFETY: `room` limits the rows to what the scratch memory holds.
        unsafe {
            let parts = scratch.floats.add(rows * SIDE);
            let tile = Tile {
                attention,
                seen: attention.seen_by_any(tokens.clone()),
                tokens,
                kv_head,
                rows,
                buffer: scratch.buffer,
                scores: scratch.floats,
                parts,
                totals: parts.add(rows * attention.floats),
                queries: parts.add(2 * rows * attention.floats),
            };
            let queries = attention.frame.call.arguments[QUERIES].cast::<f32>();
            for (row, token, head) in tile.heads() {
                let query = from_raw_parts(queries.add((token * kernel.heads + head) * size), size);
                for (index, query) in query.chunks(SIDE).enumerate() {
                    let scaled = tile.queries.add((index * rows + row) * SIDE);
                    for (at, value) in query.iter().enumerate() {
                        *scaled.add(at) = value * scale;
                    }
                }
            }
            tile
        }
    }

    /// Each row, with its token and its head.
    fn heads(&self) -> impl Iterator<Item = (usize, usize, usize)> {
        let (group, first) = (self.attention.group, self.kv_head * self.attention.group);
        let heads = self
            .tokens
            .clone()
            .flat_map(move |token| (first..first + group).map(move |head| (token, head)));
        heads
            .enumerate()
            .map(|(row, (token, head))| (row, token, head))
    }

    #[inline]
    unsafe fn part<'m>(&self, row: usize) -> &'m mut Gathered {
        // SAFETY: the tile has this row.
        unsafe {
            self.attention
                .gathered(self.parts.add(row * self.attention.floats))
        }
    }

    /// Gathers every segment, and writes the results.
    unsafe fn attend<V: Vector>(&self) {
        // SAFETY: the tile has these rows.
        unsafe {
            let total = |row| {
                self.attention
                    .gathered(self.totals.add(row * self.attention.floats))
            };
            (0..self.rows).for_each(|row| clear(total(row)));
            for segment in self.seen.start / SEGMENT..self.seen.end.div_ceil(SEGMENT) {
                self.gather::<V>(segment);
                (0..self.rows).for_each(|row| merge::<V>(total(row), self.part(row)));
            }
            for (row, token, head) in self.heads() {
                self.attention.finish(total(row), token, head);
            }
        }
    }

    /// Fills the parts from one segment. Its steps start at the same positions for any tokens.
    unsafe fn gather<V: Vector>(&self, segment: usize) {
        let page = self.attention.kernel.page;
        let (mut start, end) = (
            segment * SEGMENT,
            self.seen.end.min((segment + 1) * SEGMENT),
        );
        // SAFETY: the tile has these rows, and a step stays within a page of the context.
        unsafe {
            (0..self.rows).for_each(|row| clear(self.part(row)));
            while start < end {
                let count = (page - start % page)
                    .min(SIDE)
                    .min((segment + 1) * SEGMENT - start);
                if start + count > self.seen.start {
                    self.step::<V>(start..start + count);
                }
                start += count;
            }
        }
    }

    /// The keys and the values from a position on.
    unsafe fn locate(&self, position: usize) -> [Window; 2] {
        let Attention { kernel, frame, .. } = *self.attention;
        // SAFETY: the sequence and the page are clamped, and the position is within the context.
        unsafe {
            let entry = self.attention.sequence(self.tokens.start) * kernel.table_width
                + position / kernel.page;
            let (page, within) = (
                frame.index(TABLE, entry, kernel.pages),
                position % kernel.page,
            );
            [(KEYS, kernel.keys), (VALUES, kernel.values)].map(|(slot, cache)| {
                let Cache { size, strides, .. } = cache;
                let at = page * strides[0] + within * strides[1] + self.kv_head * strides[2];
                let blocks = (page * kernel.kv_heads + self.kv_head) * (size / CacheType::BLOCK);
                let scales = |slot: usize| {
                    let first = frame.call.arguments[slot].cast::<u16>();
                    first.add(blocks * kernel.page + within).cast_const()
                };
                Window {
                    cache,
                    start: frame.call.arguments[slot].add(cache.ty.dtype().bytes(at)),
                    scales: cache.scales.map_or(std::ptr::null(), scales),
                    page: kernel.page,
                }
            })
        }
    }

    unsafe fn step<V: Vector>(&self, positions: Range<usize>) {
        let Attention {
            kernel,
            group,
            floats,
            ..
        } = *self.attention;
        let count = positions.len();
        // SAFETY: each product lies inside the tile and the cache, but for lanes that are ignored,
        // which the bytes after every buffer allow for.
        unsafe {
            let [keys, values] = self.locate(positions.start);
            let [next_keys, next_values] = self.locate(positions.end.min(self.seen.end - 1));
            let ahead = if positions.end < self.seen.end {
                count
            } else {
                0
            };
            let bytes = |window: &Window, elements| window.cache.ty.bits() * ahead * elements / 8;
            // The two halves of the next keys, beside those of the next values.
            let run = bytes(&keys, kernel.keys.size).max(bytes(&values, kernel.values.size)) / 2;
            let gap = next_values
                .start
                .addr()
                .wrapping_sub(next_keys.start.addr());
            let mut stream = Stream::runs(next_keys.start, run, [run, gap]);
            next_keys.prefetch_scales();
            next_values.prefetch_scales();
            let visible = |token| {
                let seen = self.attention.seen(token);
                let [from, to] =
                    [seen.start, seen.end].map(|at| at.clamp(positions.start, positions.end));
                from - positions.start..to - positions.start
            };
            // The first tokens of a prompt may see none of these positions.
            let blind = self
                .tokens
                .clone()
                .take_while(|&t| visible(t).is_empty())
                .count();
            for elements in pieces(0..kernel.keys.size.max(1), SIDE) {
                let (right, stride) = keys.keys::<V>(0..count, elements.clone(), self.buffer);
                let product = Product {
                    sums: self.scores.add(blind * group * SIDE),
                    left: self
                        .queries
                        .add(blind * group * SIDE + elements.start * self.rows),
                    right,
                    strides: [SIDE, stride],
                    gap: LANES * keys.element_bytes(),
                    rows: self.rows - blind * group,
                    vectors: count.div_ceil(LANES),
                    depth: elements.len().min(kernel.keys.size),
                    fresh: elements.start == 0,
                };
                let bytes = bytes(&keys, elements.len());
                keys.multiply::<V>(product, self.buffer, &mut stream, bytes);
            }

            // A weight of zero would let a NaN through, so only tokens that see alike go together.
            let mut token = self.tokens.start + blind;
            while token < self.tokens.end {
                let seen = visible(token);
                let alike = (token..self.tokens.end)
                    .take_while(|&t| visible(t) == seen)
                    .count();
                let first = (token - self.tokens.start) * group;
                token += alike;
                if seen.is_empty() {
                    continue;
                }
                self.weigh::<V>(first..first + alike * group, positions.start, seen.clone());
                for elements in pieces(0..kernel.values.size, SIDE) {
                    let (right, stride) =
                        values.values::<V>(seen.clone(), elements.clone(), self.buffer);
                    let product = Product {
                        sums: self.parts.add(first * floats + 2 * LANES + elements.start),
                        left: self.scores.add(first * SIDE + seen.start),
                        right,
                        strides: [floats, stride],
                        gap: LANES * values.element_bytes(),
                        rows: alike * group,
                        vectors: elements.len().div_ceil(LANES),
                        depth: seen.len(),
                        fresh: false,
                    };
                    let bytes = if alike == self.tokens.len() {
                        bytes(&values, elements.len())
                    } else {
                        0
                    };
                    values.multiply::<V>(product, self.buffer, &mut stream, bytes);
                }
            }
        }
    }

    /// Turns the scores that some rows see, from the position `start` on, into weights, relative to
    /// a large one so far.
    unsafe fn weigh<V: Vector>(&self, rows: Range<usize>, start: usize, seen: Range<usize>) {
        let cap = self
            .attention
            .kernel
            .settings
            .soft_cap
            .map(|cap| cap.0 as f32);
        // SAFETY: the tile has these rows.
        V::compiled(
            #[inline(always)]
            move || unsafe {
                for row in rows {
                    let (scores, part) = (
                        &mut *self.scores.add(row * SIDE).cast::<[[f32; LANES]; 4]>(),
                        self.part(row),
                    );
                    if let Some(cap) = cap {
                        for scores in scores.iter_mut() {
                            let (one, doubled) =
                                (V::splat(1.0_f32), V::new(*scores).mul(V::splat(2.0 / cap)));
                            let power = exp2(V::splat(100.0_f32).min(doubled));
                            *scores = power
                                .sub(one)
                                .div(power.add(one))
                                .mul(V::splat(cap * LOG2_E))
                                .lanes();
                        }
                    }
                    let Attention { kernel, group, .. } = *self.attention;
                    if let Some(slope) = kernel.slope(self.kv_head * group + row % group) {
                        let last = self.attention.seen(self.tokens.start + row / group).end - 1;
                        for (age, score) in (0..=last - start).rev().zip(scores.as_flattened_mut())
                        {
                            *score -= slope as f32 * LOG2_E * age as f32;
                        }
                    }
                    if seen.len() < SIDE {
                        scores.as_flattened_mut()[..seen.start].fill(f32::NEG_INFINITY);
                        scores.as_flattened_mut()[seen.end..].fill(f32::NEG_INFINITY);
                    }
                    let [a, b, c, d] = [
                        V::new(scores[0]),
                        V::new(scores[1]),
                        V::new(scores[2]),
                        V::new(scores[3]),
                    ];
                    let (largest, mut top) = (a.max(b).max(c.max(d)).largest(), V::new(part[0]));
                    if largest > part[0][0] + SLACK {
                        let fade = exp2(top.sub(V::splat(largest)));
                        top = V::splat(largest);
                        part[0] = top.lanes();
                        for values in &mut part[1..] {
                            *values = V::new(*values).mul(fade).lanes();
                        }
                    }
                    let mut sum = V::new(part[1]);
                    for (weights, scores) in scores.iter_mut().zip([a, b, c, d]) {
                        let weight = exp2(scores.sub(top));
                        (*weights, sum) = (weight.lanes(), sum.add(weight));
                    }
                    part[1] = sum.lanes();
                }
            },
        );
    }
}

fn clear(gathered: &mut Gathered) {
    gathered.fill([0.0; LANES]);
    gathered[0] = [f32::MIN; LANES];
}

/// Adds a segment's `part` to `total`. A part from which nothing was seen changes no bit of it.
fn merge<V: Vector>(total: &mut Gathered, part: &Gathered) {
    V::compiled(
        #[inline(always)]
        move || {
            let (old, new) = (V::new(total[0]), V::new(part[0]));
            let top = old.max(new);
            let (old, new) = (exp2(old.sub(top)), exp2(new.sub(top)));
            total[0] = top.lanes();
            for (total, part) in total[1..].iter_mut().zip(&part[1..]) {
                *total = V::new(*part).mul_add(new, V::new(*total).mul(old)).lanes();
            }
        },
    );
}

/// 2 to a power under 127. It never goes below 2^-100, since subnormal weights would be slow.
#[inline(always)]
fn exp2<V: Vector>(x: V) -> V {
    let (x, rounder) = (V::splat(-100.0_f32).max(x), V::splat(ROUNDER + 127.0));
    let biased = x.add(rounder);
    let rest = x.sub(biased.sub(rounder));
    // The Taylor series of exp(rest * ln 2).
    let mut terms = [1.0; 7];
    for power in 1..7 {
        terms[power] = terms[power - 1] * LN_2 / power as f32;
    }
    let mut series = V::splat(terms[6]);
    for power in (0..6).rev() {
        series = series.mul_add(rest, V::splat(terms[power]));
    }
    series.mul(biased.shift_left(23))
}
