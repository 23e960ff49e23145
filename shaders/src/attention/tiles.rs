//! Orders the tiers and the tiles of attention.

use itertools::iproduct;
use tensorkiln_ir::{AttentionKernel, Tier, Tile};

use super::{MAX_ELEMENTS, Shape, matrices};
use crate::{Job, Tiles};

/// The most workgroups that share one context.
const MAX_SPLIT: usize = 32;

pub(crate) fn tiers(job: Job<'_>, a: &AttentionKernel) -> Vec<(Tier, Tiles)> {
    let shape = Shape::new(job, a);
    // As many shares of the context as fill the device with `threads_each`, then fewer and more.
    let splits = |tile: Tile, positions: usize, threads_each: usize| {
        let threads = shape.rows.div_ceil(tile.rows) * a.kv_heads * tile.threads;
        let most = shape.context.div_ceil(positions).min(MAX_SPLIT);
        let filling = (job.gpu.units * threads_each / threads).max(1);
        [filling, filling.div_ceil(2), 2 * filling].map(|split| Tile {
            split: split.min(most),
            ..tile
        })
    };
    // A head that is not spread has no `columns`.
    let columns = move |across: usize| usize::from(across > 1) * a.values.size / across;
    // Tiles in which each `across` subgroups have up to `most` matrices of rows to themselves.
    let tall = |([m, ..], subgroup): ([usize; 3], usize), most: usize, across: usize| {
        let tiles = iproduct!(1..=most, [8, 4]).map(move |(reuse, subgroups)| Tile {
            threads: subgroups * subgroup,
            rows: subgroups / across * reuse * m,
            columns: columns(across),
            split: 1,
            shares: 0,
            reuse,
            staged: across == 1,
        });
        tiles.filter(move |tile| (m + 1..=shape.run).contains(&tile.rows))
    };
    let fills =
        |tile: &Tile| 2 * shape.rows.div_ceil(tile.rows) * a.kv_heads * tile.split >= job.gpu.units;
    let fragments = matrices(job, a, Tier::Fragments).map(|matrices| {
        let across = across(a);
        let sliced = iproduct!([16, 8], [256, 128, 64, 32]).flat_map(|(rows, threads)| {
            let tile = Tile {
                threads,
                rows: shape.run.min(rows),
                columns: columns(across),
                reuse: 1,
                ..Tile::default()
            };
            splits(tile, threads.div_ceil(across), 256)
        });
        let spread = tall(matrices, 1, across).filter(|_| across > 1);
        let tall = tall(matrices, 2, 1).chain(spread);
        tall.filter(fills).chain(sliced).collect()
    });
    let coopmat = matrices(job, a, Tier::Coopmat).map(|matrices| {
        let split = across(a);
        let tiles = tall(matrices, 1, 1).map(|tile| Tile { split, ..tile });
        let (filling, others): (Vec<_>, Vec<_>) = tiles.partition(fills);
        filling
            .into_iter()
            .chain(others.into_iter().rev())
            .collect()
    });
    let threads = a
        .values
        .size
        .next_power_of_two()
        .clamp(64, 128)
        .max(job.gpu.subgroup.unwrap_or(1));
    let heights = [16, 8, 4, 2, 1].into_iter().skip((!job.is_roomy()).into());
    let portable = iproduct!(heights, [threads, 128]).flat_map(|(rows, threads)| {
        splits(
            Tile {
                threads,
                rows: shape.run.min(rows),
                ..Tile::default()
            },
            threads,
            512,
        )
    });
    // A prompt's threads take two positions each, where they have the registers for it.
    let doubled = Tile {
        threads: 64,
        rows: 16,
        reuse: 2,
        ..Tile::default()
    };
    let doubles = job.is_roomy() && shape.run >= 64 && a.values.size <= 128;
    let doubled = splits(doubled, 128, 256);
    let portable = doubled.into_iter().filter(|_| doubles).chain(portable);
    vec![
        (Tier::Fragments, fragments),
        (Tier::Coopmat, coopmat),
        (Tier::Portable, Ok(portable.collect())),
    ]
}

/// The parts into which a head is divided, so that each stays in registers.
fn across(a: &AttentionKernel) -> usize {
    let needed = (a.keys.size + a.values.size).div_ceil(MAX_ELEMENTS);
    let whole = (a.values.size / 32).isolate_lowest_one();
    needed.next_power_of_two().min(whole).clamp(1, 8)
}
