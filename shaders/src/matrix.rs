//! Fits `matrix.glsl`: matmuls on cooperative matrices.

use itertools::iproduct;
use tensorkiln_ir::{DType, Layout, Part, Refusal, Tier, Tile};

use crate::layout::TILE_DEPTH;
use crate::matmul::Product;
use crate::{Built, Tiles, require};

/// The most operands of the input in each half of shared memory, at 512 bytes each.
const CHUNK_OPERANDS: usize = 32;

/// How a tile is dealt to subgroups. See the template for the names.
struct Arrangement {
    down: usize,
    across: usize,
    wide: usize,
}

/// The `[m, n, k]` of the matrices, and the size of a subgroup.
fn shape(product: &Product<'_>, tier: Tier) -> Result<([usize; 3], usize), Refusal> {
    let gpu = product.job.gpu;
    let exact = |part: &Part| part.layout != Layout::Float(DType::F32);
    require(
        product.matmul.parts.iter().all(exact),
        "f16 operands would round f32 weights",
    )?;
    let suits = |&&[m, n, k]: &&[usize; 3]| [m, n, k].iter().all(|size| [8, 16, 32].contains(size));
    let largest = gpu
        .coopmat
        .iter()
        .filter(suits)
        .max_by_key(|[m, n, k]| m * n * k);
    let (shape, subgroup) = largest
        .zip(gpu.subgroup)
        .ok_or(Refusal("the device has no cooperative matrices".into()))?;
    if tier == Tier::Fragments {
        require(
            gpu.fragments && subgroup == 32,
            "the device's layout of matrices is not known",
        )?;
        return Ok(([16, 8, 16], subgroup));
    }
    Ok((*shape, subgroup))
}

fn arrange(tile: Tile, [m, n, _]: [usize; 3], subgroup: usize) -> Option<Arrangement> {
    let exactly = |whole: usize, part: usize| {
        whole
            .checked_div(part)
            .filter(|&count| count > 0 && count * part == whole)
    };
    let down = exactly(tile.rows, m * tile.reuse)?;
    let across = exactly(tile.threads, subgroup * down * tile.split)?;
    Some(Arrangement {
        down,
        across,
        wide: exactly(tile.columns, n * across)?,
    })
}

pub(crate) fn tiles(product: &Product<'_>, tier: Tier) -> Tiles {
    let ([m, n, k], subgroup) = shape(product, tier)?;
    let fragments = tier == Tier::Fragments;
    let mut costs = Vec::new();
    let powers = [1, 2, 4, 8];
    for (high, wide, down, across, split, staged) in iproduct!(
        [1, 2, 3, 4, 8],
        [1, 2, 3, 4, 6, 8],
        [1, 2],
        powers,
        [1, 2, 4, 8, 16],
        [false, true]
    ) {
        let (subgroups, rows, columns) =
            (down * across * split, down * high * m, across * wide * n);
        let tile = Tile {
            threads: subgroups * subgroup,
            rows,
            columns,
            split,
            reuse: high,
            staged,
        };
        let sums = high * wide * m * n / subgroup;
        let registers = sums
            + 4 * high
            + 32
            + if fragments {
                2 * wide * product.strip_words()
            } else {
                16
            };
        let sensible = rows
            < 2 * product.sharing().max(m) + usize::from(product.matmul.experts.is_some())
            && (if rows < 64 { 4 } else { 8 }..=16).contains(&subgroups)
            && (down == 1 || high >= 4);
        let sliced = split
            <= if fragments {
                product.tiles
            } else {
                TILE_DEPTH / k
            };
        // Drivers that emulate matrices take very long over many.
        let many = !fragments && high * wide > m * n / 16;
        if !sensible
            || !sliced
            || many
            || registers > 256.min(2048 / subgroups)
            || (staged && !(fragments && across > 1))
        {
            continue;
        }
        // In cycles of one multiprocessor, for a tile of the depth in all of a workgroup's subgroups.
        let groups = product.groups(tile).div_ceil(product.job.gpu.units);
        let resident = (2048 / (subgroups * registers)).clamp(1, groups) * subgroups;
        let issue = subgroups
            * (high * wide * m * n * 3 / 32
                + wide * n * if fragments { 2 } else { 4 / down }
                + high * m / 2);
        let traffic = split * (rows * 256 + columns * 16 * product.strip_words()) / 32;
        let latency = 600 * subgroups / resident * if staged || rows < 64 { 1 } else { 2 };
        let steps = product.tiles.div_ceil(split);
        costs.push((
            groups
                * (steps * (issue.max(traffic) + latency / 4).max(latency)
                    + rows * columns * split / 16
                    + 500),
            tile,
        ));
    }
    costs.sort_by_key(|&(cost, _)| cost);
    Ok(costs.into_iter().map(|(_, tile)| tile).collect())
}

pub(crate) fn build<'j>(
    product: &Product<'j>,
    tier: Tier,
    tile: Tile,
) -> Result<Built<'j>, Refusal> {
    let ([m, n, k], subgroup) = shape(product, tier)?;
    let arrangement = arrange(tile, [m, n, k], subgroup)
        .ok_or(Refusal("the tile has no whole matrices".into()))?;
    let (Arrangement { down, across, wide }, fragments) = (arrangement, tier == Tier::Fragments);
    require(
        fragments || (TILE_DEPTH / k).is_multiple_of(tile.split),
        "the slices are uneven",
    )?;
    require(
        tile.threads.is_multiple_of(down * m),
        "the rows do not share the threads evenly",
    )?;
    let operands = tile.split * tile.rows / m;
    let chunk = if tile.staged {
        1 << (CHUNK_OPERANDS / operands).clamp(1, 8).ilog2()
    } else {
        0
    };
    let loaded = if fragments {
        2 * chunk * operands * 32
    } else {
        tile.columns * (TILE_DEPTH / 8 + 1)
    };
    let summed = tile.split * down * m * (tile.columns / 4 + 1);

    let exprs = &product.job.kernel.exprs;
    // Such as values on their way into a cache, where neighbours in memory are of different rows.
    let by_rows = |part: &Part| {
        let terms = part
            .stores
            .iter()
            .flat_map(|store| exprs.linear(store.index).0);
        u8::from(
            terms
                .filter(|&(term, _)| exprs.reads_column(term))
                .all(|(_, stride)| stride >= 16),
        )
    };
    let shader = product
        .multiplier("matrix.glsl", tile)
        .matrices([m, n, k], fragments)
        .define("CHUNK", chunk)
        .numbers(&[
            ("DOWN", down),
            ("ACROSS", across),
            ("HIGH", tile.reuse),
            ("WIDE", wide),
            (
                "AHEAD",
                if tile.staged {
                    1
                } else {
                    1 << (8 / tile.reuse).max(1).ilog2()
                },
            ),
            (
                "CARRIED",
                (chunk * operands).div_ceil(tile.threads / subgroup),
            ),
        ])
        .define(
            "WHOLE_BANDS",
            u8::from(
                product
                    .bands
                    .iter()
                    .all(|bands| bands.count.is_multiple_of(wide)),
            ),
        )
        .table("BY_ROWS", product.matmul.parts.iter().map(by_rows))
        .shared("uvec4", "pool", loaded.max(summed));
    let slots = product.slots(tile);
    let groups = if fragments {
        slots / 16 * 8 + (slots % 16).min(8)
    } else {
        slots
    };
    let stage = product
        .stage("matrix_stage.glsl", groups, tile)
        .define("FRAGMENTS", u8::from(fragments))
        .exchange(true);
    let (rows, values_at) = product.staging(tile);
    let workspace_bytes = values_at + 2 * rows * product.tiles * TILE_DEPTH;
    Ok(Built {
        shaders: vec![stage, shader],
        workspace_bytes,
        ..Built::default()
    })
}
