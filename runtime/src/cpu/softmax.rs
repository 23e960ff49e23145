//! A nest whose reductions are those of a softmax. Its first function writes a row of scores to the
//! tile, and they become `exp(score - largest)` here. Its second does the stores, and finds the
//! largest score and the sum of the row in the two floats before the tile.

use std::f32::consts::LOG2_E;

use tensorkiln_ir::Nest;

use super::codes::ROUNDER;
use super::stream::prefetch;
use super::vector::{LANES, Vector};
use super::{Frame, GRAIN, Team};

/// # Safety
/// That of [`Kernels::run`](super::Kernels::run), on a processor that has `V`.
pub unsafe fn run<V: Vector>(nest: &Nest, frame: &Frame<'_>, team: &mut Team<'_>) {
    let (rows, length) = (nest.rows.length(frame.lengths), nest.columns);
    let height = GRAIN.div_ceil(length);
    let plain = |end: usize, row: usize| {
        let start = frame.call.arguments[frame.kernel.plain[end]?];
        Some(start.wrapping_add(4 * row * length))
    };
    team.share(rows.div_ceil(height), &|tasks, scratch| {
        for row in tasks.start * height..rows.min(tasks.end * height) {
            // SAFETY: the row is this task's, and the compiler keeps it far shorter than the tile.
            unsafe {
                let tile = scratch.floats.add(LANES);
                match plain(0, row) {
                    Some(scores) => scores.copy_to_nonoverlapping(tile.cast(), 4 * length),
                    None => frame.invoke(0, tile, row..row + 1, 0..length),
                }
                let result = plain(1, row);
                let soon =
                    [plain(0, row + 1), result].map(|at| at.map_or(tile.addr(), <*mut u8>::addr));
                V::compiled(
                    #[inline(always)]
                    || {
                        let [largest, sum] = exponentiate::<V>(tile, length, soon);
                        tile.sub(2).cast::<[f32; 2]>().write([largest, sum]);
                        if let Some(result) = result {
                            scale::<V>(tile, length, 1.0 / sum.max(1.0), result.cast());
                        }
                    },
                );
                if result.is_none() {
                    frame.invoke(1, tile, row..row + 1, 0..length);
                }
            }
        }
    });
}

/// Gives the largest score and the sum. Meanwhile it fetches the rows that are needed `soon`.
///
/// # Safety
/// `row` has room for a vector more than `length`.
#[inline(always)]
unsafe fn exponentiate<V: Vector>(row: *mut f32, length: usize, soon: [usize; 2]) -> [f32; 2] {
    let (mut largest, mut sums) = (V::splat(f32::NEG_INFINITY), V::splat(0_f32));
    // SAFETY: the caller's promise.
    unsafe {
        largest.store(row.add(length));
        for at in (0..length).step_by(LANES) {
            largest = V::load(row.add(at)).max(largest);
        }
        let largest = largest.largest();
        let top = V::splat(largest.max(f32::MIN));
        for at in (0..length).step_by(LANES) {
            soon.iter().for_each(|start| prefetch(start + 4 * at));
            let weights = exp(V::load(row.add(at)).sub(top));
            weights.store(row.add(at));
            sums = sums.add(weights);
        }
        [largest, sums.lanes::<f32>().iter().sum()]
    }
}

/// # Safety
/// Both rows have `length` elements, which is at least a vector.
#[inline(always)]
unsafe fn scale<V: Vector>(row: *const f32, length: usize, by: f32, result: *mut f32) {
    // The last vector may overlap the one before.
    for at in (0..length).step_by(LANES).map(|at| at.min(length - LANES)) {
        // SAFETY: the caller's promise.
        unsafe { V::load(row.add(at)).mul(V::splat(by)).store(result.add(at)) }
    }
}

/// `2^(n - 1) * 2 e^r` of a power up to 88, as generated code has it: 0 under 2e-38.
#[inline(always)]
pub fn exp<V: Vector>(x: V) -> V {
    /// The part of ln 2 whose products with `n` are exact, and the rest.
    const HIGH: f32 = 355.0 / 512.0;
    const LOW: f32 = (std::f64::consts::LN_2 - HIGH as f64) as f32;
    let (x, rounder) = (V::splat(-87.3_f32).max(x), V::splat(ROUNDER + 126.0));
    let biased = x.mul_add(V::splat(LOG2_E), rounder);
    let n = biased.sub(rounder);
    let rest = n.mul_add(V::splat(-LOW), n.mul_add(V::splat(-HIGH), x));
    let mut series = V::splat(2_f32 / 720.0);
    for factorial in [120_f32, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = series.mul_add(rest, V::splat(2.0 / factorial));
    }
    series.mul(biased.shift_left(23))
}
