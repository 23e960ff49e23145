//! One device's scratch memory over the levels of a schedule.
//!
//! Two lives overlap if one of them starts during the other. A segment tree over the levels finds
//! both kinds of neighbour in a few sets of addresses, however many buffers are live.

use std::iter::successors;
use std::ops::RangeInclusive;

use rangemap::RangeSet;

/// Node 1 is the root, node `n` has the children `2n` and `2n + 1`, and each leaf is a level.
pub(crate) struct Arena {
    /// For each node, the bytes of the buffers that start at one of its levels.
    starting: Vec<RangeSet<usize>>,
    /// And of those whose life has it as one of its pieces.
    living: Vec<RangeSet<usize>>,
    /// Nothing lies across a multiple of this.
    span: usize,
}

impl Arena {
    pub(crate) fn new(levels: usize, span: usize) -> Self {
        let nodes = vec![RangeSet::new(); 2 * levels.next_power_of_two()];
        Arena {
            starting: nodes.clone(),
            living: nodes,
            span,
        }
    }

    /// Takes the lowest gap of `size` bytes that is free throughout `life`, and gives its offset.
    pub(crate) fn take(&mut self, size: usize, life: RangeInclusive<usize>) -> usize {
        let [first, last] = [life.start(), life.end()].map(|level| self.living.len() / 2 + level);
        let path = successors(Some(first), |&node| (node > 1).then_some(node / 2));
        let pieces = pieces(first, last + 1);
        let neighbours = (path.clone().map(|node| &self.living[node]))
            .chain(pieces.iter().map(|&node| &self.starting[node]));
        let mut gap = 0..size.max(1);
        while let Some(end) = (neighbours.clone())
            .filter_map(|taken| Some(taken.overlapping(&gap).next()?.end))
            .max()
        {
            let start = match end % self.span + size > self.span {
                true => end.next_multiple_of(self.span),
                false => end,
            };
            gap = start..start + gap.len();
        }
        path.for_each(|node| self.starting[node].insert(gap.clone()));
        for node in pieces {
            self.living[node].insert(gap.clone());
        }
        gap.start
    }
}

/// The fewest nodes whose leaves are `start..end`.
fn pieces(mut start: usize, mut end: usize) -> Vec<usize> {
    let mut pieces = Vec::new();
    while start < end {
        pieces.extend((start % 2 == 1).then_some(start));
        pieces.extend((end % 2 == 1).then_some(end - 1));
        (start, end) = (start.div_ceil(2), end / 2);
    }
    pieces
}
