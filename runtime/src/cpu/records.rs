//! The input of a matmul with quantized weights, in 8 bits.

use super::blocks::{Blocks, Shape};
use super::codes::ROUNDER;
use super::vector::{LANES, Vector};

/// 256 values of one row of the input, quantized with a scale for each block of the weights.
#[repr(C)]
pub struct Record {
    pub quads: [[i8; 4]; 64],
    pub scales: [f32; 8],
    /// The sum of each group, in pairs.
    sums: [[i16; 2]; 8],
    /// What the dot product of each run starts from, so that it takes no notice of the offset,
    /// or of the [`excess`].
    pub seeds: [i32; 16],
}

/// The distance from one row's record to the next.
pub const RECORD: usize = size_of::<Record>();

impl Record {
    /// The sums of two neighbouring groups.
    #[inline(always)]
    pub fn sums(&self, pair: usize) -> [i16; 2] {
        self.sums[pair % 8]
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

/// Writes the record of 256 `values`.
///
/// # Safety
/// `record` has room for one, and the processor has `V`.
pub unsafe fn quantize<V: Vector>(blocks: &Blocks, values: &[f32], record: *mut u8) {
    // SAFETY: the caller's promise. A record is plain data.
    let record = unsafe { &mut *record.cast::<Record>() };
    let Blocks {
        coding,
        shape:
            Shape {
                halves,
                wide,
                offset,
                ..
            },
        ..
    } = *blocks;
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
                    record.seeds[2 * unit + half] = match V::SHORT_SUMS {
                        true if wide && half == 0 => -excess(&quads[2 * unit..][..2]),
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

/// The sum of the second inputs of those pairs whose signs differ. Full bytes cannot all be negated,
/// so the copies in `signs` have `-1 - level`, which adds this to a dot product.
#[inline(always)]
fn excess(quads: &[[i8; LANES]]) -> i32 {
    let pairs = bytemuck::cast_slice::<_, [i8; 2]>(quads).iter();
    let excess = |&pair: &[i8; 2]| {
        let pair = bytemuck::cast::<_, i16>(pair);
        (pair >> 8) & ((pair ^ (pair << 8)) >> 15)
    };
    pairs.map(excess).sum::<i16>().into()
}
