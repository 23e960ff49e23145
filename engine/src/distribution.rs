//! Draws from a row of logits without sorting it.
//!
//! Every sampler keeps the tokens at or above some logit, its floor. The row is cut into blocks,
//! and their maxima say which few are worth reading a second time.

use std::cell::LazyCell;

use rand::{Rng, RngExt};
use tensorkiln_ir::language::Sampling;

const BLOCK: usize = 128;
/// Sums and maxima are kept in this many lanes, so that they compile to vector instructions.
const LANES: usize = 16;
/// A token this far below the best, in nats, is never drawn.
const NEGLIGIBLE: f32 = 30.0;

/// The distribution that a row of logits stands for. NaN counts as impossible.
#[derive(Debug)]
pub struct Distribution<'a> {
    logits: &'a [f32],
    maxima: Vec<f32>,
    maximum: f32,
}

impl<'a> Distribution<'a> {
    /// Reads the row once. There is no distribution unless its maximum is finite.
    pub fn new(logits: &'a [f32]) -> Option<Self> {
        let larger = |a: f32, b: f32| if b > a { b } else { a };
        let maximum = |values: &[f32]| fold(values, f32::NEG_INFINITY, |x| x, larger);
        let maxima: Vec<f32> = logits.chunks(BLOCK).map(maximum).collect();
        let maximum = maximum(&maxima);
        maximum.is_finite().then_some(Distribution {
            logits,
            maxima,
            maximum,
        })
    }

    /// Picks a token. The filters apply as in transformers: temperature, top-k, top-p, min-p.
    pub fn draw(&self, sampling: &Sampling, random: &mut impl Rng) -> u32 {
        let Sampling {
            temperature,
            top_k,
            top_p,
            min_p,
            ..
        } = *sampling;
        if temperature < 1e-5 {
            return self.above(self.maximum).next().map_or(0, |(id, _)| id);
        }
        let lowest = self
            .floor_of_best(top_k)
            .max(self.maximum - NEGLIGIBLE * temperature);
        let peaks = |floor| {
            self.maxima
                .iter()
                .map(move |&peak| self.weight(peak, floor, temperature))
        };
        let whole = LazyCell::new(|| total(&self.masses(lowest, temperature)));
        let mut floor = lowest.max(self.maximum + min_p.ln() * temperature);
        // Rejection sampling: until a block has been read, its maximum bounds its mass.
        let mut masses: Vec<f32> = peaks(floor).map(|peak| peak * BLOCK as f32).collect();
        loop {
            let block = pick(&masses, random);
            let logits = self.logits[block * BLOCK..].iter().take(BLOCK);
            let weights =
                Vec::from_iter(logits.map(|&logit| self.weight(logit, floor, temperature)));
            let bound = std::mem::replace(&mut masses[block], total(&weights) as f32);
            if random.random::<f32>() * bound > masses[block] {
                continue;
            }
            let id = block * BLOCK + pick(&weights, random);
            if top_p >= 1.0 || self.logits[id] == self.maximum {
                return id as u32;
            }
            // A token is in the nucleus unless the better ones fill it. Then draw among those.
            floor = self.logits[id].next_up();
            masses = self.masses(floor, temperature);
            let needed = total(&masses) / f64::from(top_p);
            let seen = peaks(lowest)
                .zip(&masses)
                .map(|(peak, &mass)| peak.max(mass));
            if needed < total(&seen.collect::<Vec<_>>()) || needed < *whole {
                return id as u32;
            }
        }
    }

    /// The `count` most likely tokens with their logits, best first.
    pub fn best(&self, count: usize) -> Vec<(u32, f32)> {
        let mut best: Vec<_> = self.above(self.floor_of_best(count.max(1))).collect();
        best.sort_by(|a, b| b.1.total_cmp(&a.1));
        best.truncate(count);
        best
    }

    /// What to take from a logit to get its log probability.
    pub fn normalizer(&self) -> f32 {
        self.maximum + total(&self.masses(self.maximum - NEGLIGIBLE, 1.0)).ln() as f32
    }

    /// The lowest logit among the best `count`, where 0 means all.
    fn floor_of_best(&self, count: usize) -> f32 {
        let nth = |mut values: Vec<f32>| match count <= values.len() {
            true => {
                *values
                    .select_nth_unstable_by(count - 1, |a, b| b.total_cmp(a))
                    .1
            }
            false => f32::MIN,
        };
        if count == 0 {
            return f32::MIN;
        }
        nth(self
            .above(nth(self.maxima.clone()))
            .map(|(_, logit)| logit)
            .collect())
    }

    fn above(&self, floor: f32) -> impl Iterator<Item = (u32, f32)> {
        let blocks = self.logits.chunks(BLOCK).zip(&self.maxima).enumerate();
        blocks
            .filter(move |(_, (_, maximum))| **maximum >= floor)
            .flat_map(|(block, (logits, _))| ((block * BLOCK) as u32..).zip(logits.iter().copied()))
            .filter(move |&(_, logit)| logit >= floor)
    }

    /// For each block, the weight of its tokens at or above `floor`.
    fn masses(&self, floor: f32, temperature: f32) -> Vec<f32> {
        let weight = |logit| self.weight(logit, floor, temperature);
        let blocks = self.logits.chunks(BLOCK).zip(&self.maxima);
        let mass = |(logits, &maximum)| match maximum >= floor {
            true => fold(logits, 0.0, weight, |a, b| a + b),
            false => 0.0,
        };
        blocks.map(mass).collect()
    }

    /// A token's probability relative to the best one's, within a few parts in a million.
    #[inline(always)]
    fn weight(&self, logit: f32, floor: f32, temperature: f32) -> f32 {
        // Adding this rounds to an integer, which is then in the low bits.
        const ROUND: f32 = (3 << 22) as f32;
        let power = (logit - self.maximum) * (std::f32::consts::LOG2_E / temperature);
        let whole = power + ROUND;
        let x = (power - (whole - ROUND)) * std::f32::consts::LN_2;
        let series =
            1.0 + x * (1.0 + x * (0.5 + x * (1.0 / 6.0 + x * (1.0 / 24.0 + x * (1.0 / 120.0)))));
        let weight = f32::from_bits(series.to_bits().wrapping_add(whole.to_bits() << 23));
        if logit >= floor { weight } else { 0.0 }
    }
}

#[inline(always)]
fn fold(
    values: &[f32],
    start: f32,
    map: impl Fn(f32) -> f32,
    join: impl Fn(f32, f32) -> f32,
) -> f32 {
    let (rows, rest) = values.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for row in rows {
        lanes = std::array::from_fn(|lane| join(lanes[lane], map(row[lane])));
    }
    let quarter = |at: usize| {
        join(
            join(lanes[at], lanes[at + 4]),
            join(lanes[at + 8], lanes[at + 12]),
        )
    };
    let whole = join(join(quarter(0), quarter(2)), join(quarter(1), quarter(3)));
    rest.iter()
        .fold(whole, |result, &value| join(result, map(value)))
}

fn total(weights: &[f32]) -> f64 {
    weights.iter().copied().map(f64::from).sum()
}

/// An index, with a probability in proportion to its weight.
fn pick(weights: &[f32], random: &mut impl Rng) -> usize {
    let point = random.random::<f64>() * total(weights);
    let mut sum = 0.0;
    let passes = |&weight: &f32| {
        sum += f64::from(weight);
        sum > point
    };
    weights.iter().position(passes).unwrap_or_default()
}
