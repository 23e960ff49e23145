//! Fits `dot.glsl`: matmuls by dot products, of 8-bit integers or of floats.

use itertools::iproduct;
use tensorkiln_ir::{Layout, Refusal, Tier, Tile};

use crate::matmul::Product;
use crate::{Built, Tiles, require};

/// The rows for which a thread keeps sums, when there are many.
const TILED_ROWS: usize = 8;
/// The threads that a multiprocessor holds at once, at the 64 registers of a streaming one.
const RESIDENT_THREADS: usize = 1024;
/// The registers that a streaming thread has for weights on their way.
const LOADING_WORDS: usize = 32;
/// With more weights than this, or with several rows, a chained matmul is slower than its barrier.
const CHAINED_BYTES: usize = 128 << 20;

fn usable(product: &Product<'_>, tier: Tier) -> Result<(), Refusal> {
    let gpu = product.job.gpu;
    if tier == Tier::IntegerDot {
        require(
            product
                .matmul
                .parts
                .iter()
                .all(|part| matches!(part.layout, Layout::Codes(_))),
            "the weights are floats",
        )?;
        require(gpu.integer_dot, "the device has no integer dot product")?;
        require(
            gpu.subgroup.is_some_and(|size| size >= 8),
            "needs subgroups of 8 or more",
        )?;
    }
    Ok(())
}

pub(crate) fn tiles(product: &Product<'_>, tier: Tier) -> Tiles {
    usable(product, tier)?;
    let mut tiles = if product.streams() {
        streaming(product)
    } else {
        tiled(product, tier)
    };
    // The compilers of small GPUs spill registers to fit a larger workgroup than 256.
    let gpu = product.job.gpu;
    tiles.retain(|tile| tile.threads <= gpu.max_threads && (tile.threads <= 256 || !gpu.unified));
    Ok(tiles)
}

/// With few rows, one wave of workgroups shares out the weights evenly, since each has to prepare
/// the input first.
fn streaming(product: &Product<'_>) -> Vec<Tile> {
    let (units, rows, depth) = (product.job.gpu.units, product.sharing(), product.tiles);
    let matrices = product.rows / rows;
    let total: usize = product.bands.iter().map(|bands| bands.count).sum();
    let splits = (1..=depth.min(32)).filter(|split| split.is_power_of_two());
    let mut tiles = Vec::new();
    for (threads, waves, split, staged) in
        iproduct!([1024, 512, 256, 128], [1, 4, 32], splits, [false, true])
    {
        let groups = units * waves * (RESIDENT_THREADS / threads);
        let with = |bands: usize| Tile {
            threads,
            rows,
            columns: 8 * bands,
            split,
            shares: 0,
            reuse: 1,
            staged,
        };
        let tile = ((matrices * total).div_ceil(groups).min(total)..)
            .map(with)
            .find(|&tile| product.groups(tile) <= groups.max(matrices * product.bands.len()));
        tiles.extend(tile.filter(|tile| !tiles.contains(tile)));
    }
    // In the time that a crew takes for a tile of weights.
    tiles.sort_by_cached_key(|&tile| {
        let waves = product
            .groups(tile)
            .div_ceil(units * (RESIDENT_THREADS / tile.threads));
        let items = (tile.columns / 8 * tile.split).div_ceil(tile.threads / 32);
        let span = depth.div_ceil(tile.split);
        let rounds = span.div_ceil(unroll(product, tile));
        let preparing = rows * (32 * depth).div_ceil(tile.threads);
        let per_group = items * (2 * span + rounds + 1) + if tile.staged { 0 } else { preparing };
        waves * (per_group + 4) + if tile.staged { 16 } else { 0 }
    });
    tiles
}

/// With many rows, the input is prepared once and a thread holds a tile of sums.
fn tiled(product: &Product<'_>, tier: Tier) -> Vec<Tile> {
    // Twice the rows unpack and load each weight half as often, which matters beside integer products.
    let mut heights = [TILED_ROWS, 2 * TILED_ROWS];
    if tier == Tier::IntegerDot && product.job.is_roomy() && product.sharing() >= 4 * TILED_ROWS {
        heights.reverse();
    }
    let shapes = iproduct!(heights, [4, 2, 1], [128, 256], [1, 2, 4, 8]);
    let tile = |(rows, reuse, threads, split)| Tile {
        threads,
        rows,
        columns: threads / 32 / split * reuse * 8,
        split,
        shares: 0,
        reuse,
        staged: true,
    };
    let mut tiles: Vec<Tile> = shapes
        .map(tile)
        .filter(|tile| tile.columns > 0 && tile.split <= product.tiles)
        .collect();
    tiles.sort_by_cached_key(|&tile| {
        let idle =
            (512 * product.job.gpu.units).saturating_sub(product.groups(tile) * tile.threads);
        (tile.reuse * product.strip_words() > 64, idle)
    });
    tiles
}

/// How many tiles of the depth a thread loads at once.
fn unroll(product: &Product<'_>, tile: Tile) -> usize {
    let span = product.tiles.div_ceil(tile.split);
    let most = (LOADING_WORDS / (tile.reuse * product.strip_words())).max(1);
    // Two tiles share the factors of a block.
    if span <= most {
        span
    } else {
        (most / 2 * 2).max(1)
    }
}

pub(crate) fn build<'j>(
    product: &Product<'j>,
    tier: Tier,
    tile: Tile,
) -> Result<Built<'j>, Refusal> {
    usable(product, tier)?;
    let positive = tile.rows * tile.columns * tile.split * tile.reuse > 0;
    require(
        positive && tile.columns.is_multiple_of(8 * tile.reuse),
        "the tile has no whole bands",
    )?;
    require(tile.shares <= 1, "a tile has one workgroup")?;
    let integer = tier == Tier::IntegerDot;
    let reduces = !product.matmul.prologue.reductions.is_empty();
    let vectors = if integer { 12 } else { 32 };
    let (staged_rows, values_at) = product.staging(tile);
    let numbers = [
        ("INTEGER", integer.into()),
        ("STAGED", tile.staged.into()),
        ("VECTORS", vectors),
    ];

    let pieces = if product.job.gpu.subgroup.is_some_and(|size| size >= 4) {
        1
    } else {
        4
    };
    let shader = product
        .multiplier("dot.glsl", tile)
        .numbers(&numbers)
        .define("REUSE", tile.reuse)
        .define("UNROLL", unroll(product, tile))
        .shared(
            "float",
            "partials",
            tile.rows * tile.columns * tile.split * pieces,
        );
    if tile.staged {
        let stage = product
            .stage("dot_stage.glsl", product.slots(tile), tile)
            .numbers(&numbers)
            .define("GROUP_ROWS", tile.rows)
            .exchange(reduces);
        let workspace_bytes = values_at + 16 * staged_rows * product.tiles * vectors;
        return Ok(Built {
            shaders: vec![stage, shader],
            workspace_bytes,
            ..Built::default()
        });
    }
    let shader = shader
        .shared("uvec4", "inputs", tile.rows * product.tiles * vectors)
        .shared("float", "scales", tile.rows)
        .chain(product.sharing() == 1 && product.bytes() < CHAINED_BYTES)
        .exchange(reduces);
    Ok(Built {
        shaders: vec![shader],
        workspace_bytes: usize::from(product.routes(tile)) * values_at,
        ..Built::default()
    })
}
