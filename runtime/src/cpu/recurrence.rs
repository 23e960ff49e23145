//! Linear recurrences. The columns of a state are independent, so a task takes a strip of them
//! through all the tokens of one slot while it stays in cache. A head holds its strips one after
//! the other, each row by row.
//!
//! A token costs three to five products for each element of the state. Chunks of tokens as matmuls
//! would save one at most, and a token's bits would depend on its batch.

use std::slice::from_raw_parts;

use tensorkiln_ir::{Recurrence, Rule};

use super::softmax::exp;
use super::stream::{fetch, prefetch};
use super::vector::{LANES, Vector};
use super::{Frame, Team, pieces};

/// The vectors in a row of a strip. They share each key, and hide the latency of their sums.
const WIDE: usize = 4;
/// How many tokens early the values and the results are fetched.
const AHEAD: usize = 4;

// The kernel's arguments. Those after the values depend on the rule.
const STATE: usize = 0;
const SLOTS: usize = 1;
const POSITIONS: usize = 2;
const VALUES: usize = 3;
const QUERIES: usize = 4;
const FILTERS: usize = 4;
const KEYS: usize = 5;
const DECAYS: usize = 6;
const STEPS: usize = 6;
const STRENGTHS: usize = 7;
const RATES: usize = 7;
const READERS: usize = 7;
const WRITERS: usize = 8;

/// # Safety
/// That of [`Kernels::run`](super::Kernels::run), on a processor that has `V`.
pub unsafe fn run<V: Vector>(kernel: &Recurrence, frame: &Frame<'_>, team: &mut Team<'_>) {
    let (columns, across) = (kernel.value_size, kernel.value_size.div_ceil(WIDE * LANES));
    // Slots vary fastest, so that the idle ones are spread evenly among the tasks.
    team.share(kernel.heads * across * kernel.slots, &|tasks, scratch| {
        for task in tasks {
            let (piece, slot) = (task / kernel.slots, task % kernel.slots);
            let left = piece % across * WIDE * LANES;
            let whole = left + WIDE * LANES <= columns;
            // With few registers, a strip is swept in halves.
            let width = match whole {
                true if const { V::REGISTERS > 8 } => WIDE * LANES,
                true => WIDE / 2 * LANES,
                false => LANES,
            };
            for columns in pieces(left..columns.min(left + WIDE * LANES), width) {
                let strip = Strip {
                    kernel,
                    frame,
                    slot,
                    head: piece / across,
                    left: columns.start,
                    width: columns.len(),
                    pitch: if whole { WIDE * LANES } else { columns.len() },
                    table: scratch.floats,
                };
                // SAFETY: the caller's promise, and no other task has this strip.
                V::compiled(
                    #[inline(always)]
                    move || unsafe {
                        match whole {
                            true if const { V::REGISTERS > 8 } => strip.sweep::<V, WIDE>(),
                            true => strip.sweep::<V, { WIDE / 2 }>(),
                            false => strip.sweep::<V, 1>(),
                        }
                    },
                );
            }
        }
    });
}

/// The first row of a strip's state, and the floats from one row to the next.
type Rows = (*mut f32, usize);

/// Some columns of one head of one slot. Its unsafe methods need the call to have them, and `N`
/// to be the number of vectors that hold them.
struct Strip<'a> {
    kernel: &'a Recurrence,
    frame: &'a Frame<'a>,
    slot: usize,
    head: usize,
    left: usize,
    width: usize,
    /// The floats from one row of the state to the next.
    pitch: usize,
    /// Scratch memory for the rates or the filters, row by row, and then for a copy of the state.
    table: *mut f32,
}

impl Strip<'_> {
    #[inline(always)]
    fn floats(&self, argument: usize, at: usize) -> *mut f32 {
        let start = self.frame.call.arguments[argument];
        start.cast::<f32>().wrapping_add(at)
    }

    /// A row of the strip. Only a strip of one vector can be short of whole vectors.
    #[inline(always)]
    unsafe fn load<V: Vector, const N: usize>(&self, from: *const f32) -> [V; N] {
        // SAFETY: the caller's promise.
        unsafe {
            if N == 1 && self.width < LANES {
                let mut lanes = [0f32; LANES];
                lanes[..self.width].copy_from_slice(from_raw_parts(from, self.width));
                return [V::new(lanes); N];
            }
            from.cast::<[V; N]>().read_unaligned()
        }
    }

    #[inline(always)]
    unsafe fn store<V: Vector, const N: usize>(&self, row: [V; N], to: *mut f32) {
        // SAFETY: the caller's promise.
        unsafe {
            match N == 1 && self.width < LANES {
                true => to.copy_from(row[0].lanes::<f32>().as_ptr(), self.width),
                false => to.cast::<[V; N]>().write_unaligned(row),
            }
        }
    }

    /// Runs the tokens of its slot, in order.
    #[inline(always)]
    unsafe fn sweep<V: Vector, const N: usize>(&self) {
        let (kernel, rows) = (self.kernel, self.kernel.key_size);
        let first = self.head * kernel.value_size + self.left;
        let within = if N > 1 { self.left % self.pitch } else { 0 };
        let start = (self.slot * kernel.heads * kernel.value_size + first - within) * rows;
        let home = (self.floats(STATE, start + within), self.pitch);
        let (mut state, mut steps) = (home, 0);
        let mut unread = match kernel.rule {
            Rule::Selective => Some(RATES),
            Rule::Convolution => Some(FILTERS),
            _ => None,
        };
        // SAFETY: the caller's promise. The most rows that a state has fit the scratch memory.
        unsafe {
            for token in 0..kernel.tokens.length(self.frame.lengths) {
                if self.frame.index(SLOTS, token, kernel.slots) != self.slot {
                    continue;
                }
                if let Some(argument) = unread.take() {
                    let by_column = self.floats(argument, first * rows);
                    for row in 0..rows {
                        for column in 0..self.width {
                            *self.table.add(row * self.width + column) =
                                *by_column.add(column * rows + row);
                        }
                    }
                }
                // Rows with gaps between them would crowd into half the sets of the cache.
                if steps == 1 && self.width < self.pitch {
                    state = (self.table.add(rows * self.width), self.width);
                    self.copy::<V, N>(home, state);
                }
                if *self.floats(POSITIONS, token).cast::<i32>() == 0 {
                    for row in 0..rows {
                        self.store([V::splat(0); N], state.0.add(row * state.1));
                    }
                }
                self.step::<V, N>(state, token * kernel.heads + self.head);
                steps += 1;
            }
            if state != home {
                self.copy::<V, N>(state, home);
            }
        }
    }

    #[inline(always)]
    unsafe fn copy<V: Vector, const N: usize>(&self, from: Rows, to: Rows) {
        for row in 0..self.kernel.key_size {
            // SAFETY: the caller's promise.
            unsafe {
                self.store(
                    self.load::<V, N>(from.0.add(row * from.1)),
                    to.0.add(row * to.1),
                )
            };
        }
    }

    /// Runs one token, for which this head is the entry `own` of `[tokens, heads]`.
    #[inline(always)]
    unsafe fn step<V: Vector, const N: usize>(&self, state: Rows, own: usize) {
        let (kernel, rows) = (self.kernel, self.kernel.key_size);
        let (at, group) = (
            own * kernel.value_size + self.left,
            own / (kernel.heads / kernel.groups) * rows,
        );
        for line in (0..rows)
            .step_by(LANES)
            .filter(|_| kernel.rule != Rule::Convolution)
        {
            let next = group + kernel.groups * rows + line;
            fetch::<true>(&[QUERIES, KEYS].map(|slot| self.floats(slot, next).addr()));
        }
        // A token's row is far from the last one's, further than the processor looks ahead.
        for soon in (0..N).map(|i| at + AHEAD * kernel.heads * kernel.value_size + i * LANES) {
            prefetch(self.floats(VALUES, soon).addr());
            prefetch(self.floats(kernel.operands(), soon).addr());
        }
        // Copies, which no store to the state can change.
        let (arguments, table) = (self.frame.call.arguments, (self.table, self.width));
        let decay_step = usize::from(kernel.decay_by_row);
        let first_decay = if kernel.decay_by_row { own * rows } else { own };
        // Closures would not always be compiled with the vector's instructions.
        macro_rules! each {
            ($i:ident => $vector:expr) => {{
                let mut vectors = [V::splat(0f32); N];
                for $i in 0..N {
                    vectors[$i] = $vector;
                }
                vectors
            }};
        }
        macro_rules! splat {
            ($argument:ident[$at:expr]) => {
                V::splat(*arguments[$argument].cast::<f32>().add($at))
            };
        }
        macro_rules! row {
            ($start:expr, $row:expr) => {
                self.load::<V, N>($start.0.add($row * $start.1))
            };
        }
        // SAFETY: the caller's promise.
        unsafe {
            let mut values = self.load::<V, N>(self.floats(VALUES, at));
            let zeros = [V::splat(0f32); N];
            let (mut recalled, mut result) = (zeros, zeros);
            // Replaces each row `old` of the state, and adds `read` times the query to the result.
            macro_rules! update {
                (|$row:ident, $i:ident, $old:ident, $new:ident| $decayed:expr, $read:expr) => {
                    for $row in 0..rows {
                        let (query, key) = (splat!(QUERIES[group + $row]), splat!(KEYS[group + $row]));
                        let $old = row!(state, $row);
                        let $new = each!($i => key.mul_add(values[$i], $decayed));
                        result = each!($i => query.mul_add($read, result[$i]));
                        self.store($new, state.0.add($row * state.1));
                    }
                };
            }
            macro_rules! decay {
                ($row:expr) => {
                    splat!(DECAYS[first_decay + $row * decay_step])
                };
            }
            match kernel.rule {
                Rule::Linear | Rule::Delta => {
                    if kernel.rule == Rule::Delta {
                        for row in 0..rows {
                            let (key, old) =
                                (splat!(KEYS[group + row]).mul(decay!(row)), row!(state, row));
                            recalled = each!(i => key.mul_add(old[i], recalled[i]));
                        }
                    }
                    values = each!(i => values[i].sub(recalled[i]).mul(splat!(STRENGTHS[own])));
                    update!(|row, i, old, new| old[i].mul(decay!(row)), new[i]);
                }
                Rule::Lagged => update!(|row, i, old, new| old[i].mul(decay!(row)), old[i]),
                Rule::LowRank => {
                    for row in 0..rows {
                        let (reader, old) = (splat!(READERS[own * rows + row]), row!(state, row));
                        recalled = each!(i => reader.mul_add(old[i], recalled[i]));
                    }
                    update!(
                        |row, i, old, new| splat!(WRITERS[own * rows + row])
                            .mul_add(recalled[i], old[i].mul(decay!(row))),
                        new[i]
                    );
                }
                Rule::Selective => {
                    let (steps, most) =
                        (self.load::<V, N>(self.floats(STEPS, at)), V::splat(88f32));
                    values = each!(i => values[i].mul(steps[i]));
                    update!(
                        |row, i, old, new| old[i]
                            .mul(exp(most.min(steps[i].mul(row!(table, row)[i])))),
                        new[i]
                    );
                }
                Rule::Convolution => {
                    for row in 0..rows {
                        let new = if row + 1 < rows {
                            row!(state, row + 1)
                        } else {
                            values
                        };
                        let filters = row!(table, row);
                        result = each!(i => filters[i].mul_add(new[i], result[i]));
                        self.store(new, state.0.add(row * state.1));
                    }
                }
            }
            self.store(result, self.floats(kernel.operands(), at));
        }
    }
}
