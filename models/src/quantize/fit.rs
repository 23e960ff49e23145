//! Finds the codes and scales that come closest to a block of weights, for any [`Coding`].

use half::f16;
use tensorkiln_ir::{Block, Coding, Levels};

use super::pack::Packer;

/// `values` in the packer's format.
pub(super) fn encode(packer: &Packer, values: &[f32]) -> Vec<u8> {
    let (format, grid) = (packer.format, Grid::new(packer.format.coding()));
    let mut bytes = vec![0; values.len() / format.block() * format.block_bytes()];
    let blocks = bytes.chunks_exact_mut(format.block_bytes());
    let scale_bits = packer.scale_bits();
    for (values, bytes) in values.chunks_exact(format.block()).zip(blocks) {
        packer.pack(&block(&grid, scale_bits, values), bytes);
    }
    bytes
}

/// The levels that codes can stand for.
struct Grid {
    coding: Coding,
    lowest: f32,
    highest: f32,
    /// The nearest code for each half unit from the lowest level up.
    codes: Vec<u8>,
}

impl Grid {
    fn new(coding: Coding) -> Self {
        let codes = 0..=u8::MAX >> (8 - coding.bits);
        let [lowest, highest] = [codes.start(), codes.end()].map(|&code| coding.level(code));
        let nearest = |half: i32| {
            let distance = |&code: &u8| (4 * coding.level(code) - 2 * half - 1).abs();
            match coding.levels {
                Levels::Offset(_) => ((half - 2 * lowest + 1) / 2) as u8,
                Levels::Table(_) => codes.clone().min_by_key(distance).unwrap_or(0),
            }
        };
        Grid {
            coding,
            lowest: lowest as f32,
            highest: highest as f32,
            codes: (2 * lowest..=2 * highest).map(nearest).collect(),
        }
    }

    #[inline]
    fn code(&self, value: f32) -> u8 {
        let half = (2.0 * (value - self.lowest)) as u16;
        self.codes[usize::from(half).min(self.codes.len() - 1)]
    }
}

/// Weights are `scale * level - minimum`.
#[derive(Clone, Copy, Default)]
struct Line {
    scale: f32,
    minimum: f32,
}

impl Line {
    /// The levels in a unit of weight.
    fn inverse(self) -> f32 {
        if self.scale == 0.0 {
            0.0
        } else {
            1.0 / self.scale
        }
    }
}

/// Sums over a group, weighted by importance, of `1`, each value `x`, and its level `l`.
#[derive(Clone, Copy, Default)]
struct Sums {
    one: f32,
    x: f32,
    l: f32,
    ll: f32,
    lx: f32,
}

impl Sums {
    /// The squared error of `line` with these levels, less a constant.
    fn error(&self, Line { scale, minimum }: Line) -> f32 {
        let level_terms = scale * self.ll - 2.0 * (minimum * self.l + self.lx);
        scale * level_terms + minimum * (minimum * self.one + 2.0 * self.x)
    }

    /// The line with the least error, whose minimum is not negative.
    fn best(&self, minimums: bool) -> Line {
        let spread = self.one * self.ll - self.l * self.l;
        let scale = (self.one * self.lx - self.l * self.x) / spread;
        let minimum = (scale * self.l - self.x) / self.one;
        if minimums && spread > 0.0 && minimum > 0.0 {
            return Line { scale, minimum };
        }
        let scale = if self.ll > 0.0 {
            self.lx / self.ll
        } else {
            0.0
        };
        Line {
            scale,
            minimum: 0.0,
        }
    }
}

/// The weights that share a scale.
struct Group<'a> {
    grid: &'a Grid,
    values: &'a [f32],
    importance: [f32; 32],
    /// The sums that do not depend on the levels.
    fixed: Sums,
}

impl<'a> Group<'a> {
    fn new(grid: &'a Grid, values: &'a [f32]) -> Self {
        // Errors in large weights harm a model more than those in small ones.
        let typical = (values.iter().map(|x| x * x).sum::<f32>() / values.len() as f32).sqrt();
        let (mut importance, mut fixed) = ([0.0; 32], Sums::default());
        for (importance, x) in importance.iter_mut().zip(values) {
            *importance = typical + x.abs();
            fixed.one += *importance;
            fixed.x += *importance * x;
        }
        Group {
            grid,
            values,
            importance,
            fixed,
        }
    }

    /// For each of `lines`, the sums when each value takes its nearest level.
    fn sums<const N: usize>(&self, lines: &[Line; N]) -> [Sums; N] {
        // Adding and subtracting this rounds to a whole number on any CPU, without a call.
        const ROUNDER: f32 = (3 << 22) as f32;
        let Grid {
            lowest, highest, ..
        } = *self.grid;
        match &self.grid.coding.levels {
            Levels::Offset(_) => self.sums_by(lines, |level| {
                let level = if level > lowest { level } else { lowest };
                ROUNDER + if level < highest { level } else { highest } - ROUNDER
            }),
            Levels::Table(table) => self.sums_by(lines, |level| {
                table[usize::from(self.grid.code(level) & 15)].into()
            }),
        }
    }

    /// The inner loop runs over the lines, so that it becomes vector code.
    fn sums_by<const N: usize>(&self, lines: &[Line; N], snap: impl Fn(f32) -> f32) -> [Sums; N] {
        let (inverses, minimums) = (lines.map(Line::inverse), lines.map(|line| line.minimum));
        let [mut l, mut ll, mut lx] = [[0.0; N]; 3];
        for (x, importance) in self.values.iter().zip(self.importance) {
            for line in 0..N {
                let level = snap((x + minimums[line]) * inverses[line]);
                let weighted = importance * level;
                l[line] += weighted;
                ll[line] += weighted * level;
                lx[line] += weighted * x;
            }
        }
        std::array::from_fn(|line| Sums {
            l: l[line],
            ll: ll[line],
            lx: lx[line],
            ..self.fixed
        })
    }

    /// Stretches the values over the levels in several ways, and refits the line for each.
    fn fit(&self) -> Line {
        let Grid {
            coding,
            lowest,
            highest,
            ..
        } = *self.grid;
        let low = self.values.iter().copied().fold(0.0, f32::min);
        let high = self.values.iter().copied().fold(0.0, f32::max);
        let (reach, level, minimum) = match coding.minimums {
            true => (high - low, highest, -low),
            false => (if high > -low { high } else { low }, lowest, 0.0),
        };
        if coding.bits == 8 {
            // GGML's kernels cannot multiply by the level -128.
            let scale = reach.abs() / highest;
            return Line { scale, minimum };
        }
        let step = (level.abs() / 60.0).max(0.1);
        let lines: [Line; 20] = std::array::from_fn(|index| {
            let scale = reach / (level + step * (index as f32 - 10.0));
            Line { scale, minimum }
        });
        let refitted = |sums: &Sums| {
            let line = sums.best(coding.minimums);
            (sums.error(line), line)
        };
        least(self.sums(&lines).iter().map(refitted))
    }
}

fn least<T: Default>(candidates: impl Iterator<Item = (f32, T)>) -> T {
    let best = candidates.min_by(|a, b| a.0.total_cmp(&b.0));
    best.unwrap_or_default().1
}

fn block(grid: &Grid, scale_bits: usize, values: &[f32]) -> Block {
    let coding = grid.coding;
    let groups = values.chunks(coding.group);
    let groups = groups.map(|values| Group::new(grid, values));
    let groups: Vec<(Line, Group<'_>)> = groups.map(|group| (group.fit(), group)).collect();

    // The group with the largest scale takes the integer scale that is furthest from 0.
    let count = 1 << scale_bits;
    let (range, furthest) = match (coding.nested(), coding.minimums) {
        (false, _) => (1..=1, 1),
        (true, true) => (0..=count - 1, count - 1),
        (true, false) => (-count / 2..=count / 2 - 1, -count / 2),
    };
    let factor = |part: fn(&Line) -> f32| {
        let parts = groups.iter().map(|(line, _)| part(line));
        f16::from_f32(least(parts.map(|part| (-part.abs(), part))) / furthest as f32)
    };
    let mut block = Block {
        factor: factor(|line| line.scale),
        minimum_factor: factor(|line| line.minimum),
        ..Block::default()
    };
    let factors = [block.factor, block.minimum_factor].map(f16::to_f32);
    let line = |[scale, minimum]: [i32; 2]| Line {
        scale: factors[0] * scale as f32,
        minimum: factors[1] * minimum as f32,
    };
    let near = |value: f32, factor: f32, offset: usize| {
        let nearest = (value / factor).round() as i32;
        nearest
            .saturating_add(offset as i32 - 1)
            .clamp(*range.start(), *range.end())
    };
    for (index, (ideal, group)) in groups.iter().enumerate() {
        let mut chosen = [1, 1];
        if coding.nested() {
            // Rounding a scale moves the levels, so its neighbours and the minimum's are tried too.
            let pairs = [0, 1, 3, 4, 5, 6, 7, 8].map(|at| {
                [
                    near(ideal.scale, factors[0], at / 3),
                    near(ideal.minimum, factors[1], at % 3),
                ]
            });
            let sums = group.sums(&pairs.map(line));
            chosen = least(
                sums.iter()
                    .zip(pairs)
                    .map(|(sums, pair)| (sums.error(line(pair)), pair)),
            );
        }
        (block.scales[index], block.minimums[index]) = (chosen[0] as i8, chosen[1] as u8);
        let (minimum, inverse) = (line(chosen).minimum, line(chosen).inverse());
        for (code, value) in block.codes[index * coding.group..]
            .iter_mut()
            .zip(group.values)
        {
            *code = grid
                .code((value + minimum) * inverse)
                .max(u8::from(coding.bits == 8));
        }
    }
    block
}
