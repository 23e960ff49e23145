//! Fits `attention.glsl` and the attention shaders on cooperative matrices.

use itertools::iproduct;
use tensorkiln_ir::{AttentionKernel, CacheType, Refusal, Tier, Tile};

use crate::expression::float;
use crate::shader::Shader;
use crate::{Built, Job, Tiles, matrix, require};

/// The most workgroups that share one context.
const MAX_SPLIT: usize = 32;
/// The most elements of a key and a value together for which a subgroup has registers.
const MAX_ELEMENTS: usize = 320;

struct Shape {
    /// The query heads of a KV head.
    queries: usize,
    rows: usize,
    context: usize,
    /// The rows that are likely to be of one sequence, and so can share keys and values.
    run: usize,
}

impl Shape {
    fn new(job: Job<'_>, a: &AttentionKernel) -> Self {
        let (queries, tokens) = (a.heads / a.kv_heads, a.tokens.bound(job.bucket));
        let context = (a.table_width * a.page)
            .min(a.settings.window.map_or(usize::MAX, |window| window + 32));
        Shape {
            queries,
            rows: tokens * queries,
            context,
            run: tokens.div_ceil(a.sequences.bound(job.bucket)) * queries,
        }
    }
}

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
    let fills = |tile: &Tile| 2 * shape.rows.div_ceil(tile.rows) * a.kv_heads >= job.gpu.units;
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
        let (filling, others): (Vec<_>, Vec<_>) = tall(matrices, 1, 1).partition(fills);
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
    let portable = iproduct!([16, 8, 4, 2, 1], [threads, 128]).flat_map(|(rows, threads)| {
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
    vec![
        (Tier::Fragments, fragments),
        (Tier::Coopmat, coopmat),
        (Tier::Portable, Ok(portable.collect())),
    ]
}

/// The subgroups over which a head is spread, so that it stays in registers.
fn across(a: &AttentionKernel) -> usize {
    let needed = (a.keys.size + a.values.size).div_ceil(MAX_ELEMENTS);
    let whole = (a.values.size / 32).isolate_lowest_one();
    needed.next_power_of_two().min(whole).clamp(1, 8)
}

/// The `[m, n, k]` of a tier's matrices and the size of a subgroup, if they suit this attention.
fn matrices(job: Job<'_>, a: &AttentionKernel, tier: Tier) -> Result<([usize; 3], usize), Refusal> {
    let ([m, n, k], subgroup) = matrix::shape(job.gpu, tier)?;
    let fragments = tier == Tier::Fragments;
    require(a.settings.alibi.is_none(), "it has no ALiBi")?;
    let brains = a.types().0.map(|ty| ty == CacheType::BF16);
    require(
        brains == [false; 2] || (brains == [true; 2] && fragments && job.gpu.bf16),
        "a bf16 cache needs bf16 fragments, and keys and values of one type",
    )?;
    let whole = a.keys.size.is_multiple_of(32)
        && a.values.size.is_multiple_of(if fragments { 8 } else { 32 })
        && a.page.is_multiple_of(32);
    require(whole, "the heads or the pages are not whole matrices")?;
    require(
        n <= 16 && (m..=4 * m).contains(&subgroup),
        "the matrices do not suit the subgroups",
    )?;
    Ok(([m, n, k], subgroup))
}

pub(crate) fn build<'j>(
    job: Job<'j>,
    a: &AttentionKernel,
    tier: Tier,
    tile: Tile,
) -> Result<Built<'j>, Refusal> {
    require(tile.rows > 0 && tile.split > 0, "the tile is empty")?;
    let shape = Shape::new(job, a);
    let (key_size, value_size, row_groups) =
        (a.keys.size, a.values.size, shape.rows.div_ceil(tile.rows));
    let (template, fit): (_, Fit<'j>) = match (tier, tile.staged) {
        (Tier::Fragments, true) => ("attention_fragments.glsl", staged),
        (Tier::Fragments, false) => ("attention_fragments.glsl", sliced),
        (Tier::Coopmat, _) => ("attention_shared.glsl", shared),
        _ => ("attention.glsl", portable),
    };
    let mut shader = Shader::new(
        job,
        template,
        tile.threads,
        row_groups * a.kv_heads * tile.split,
    )
    .numbers(&[
        ("GROUP_ROWS", tile.rows),
        ("ROW_GROUPS", row_groups),
        ("SPLIT", tile.split),
    ])
    .numbers(&[
        ("KV_HEADS", a.kv_heads),
        ("QUERY_HEADS", shape.queries),
        ("KEY_SIZE", key_size),
        ("VALUE_SIZE", value_size),
    ])
    .numbers(&[
        ("PAGE", a.page),
        ("PAGES", a.pages),
        ("TABLE_WIDTH", a.table_width),
    ])
    .define(
        "WINDOW",
        a.settings.window.unwrap_or(0).min(a.table_width * a.page),
    )
    .define("ONE_SEQUENCE", u8::from(a.sequences.bound(job.bucket) == 1))
    .define("SINKS", u8::from(a.sinks))
    .define("SCALE", float(a.settings.scale.0))
    .extent("TOKENS", a.tokens)
    .extent("SEQUENCES", a.sequences);
    for (role, cache) in [("KEY", a.keys), ("VALUE", a.values)] {
        let brain = u8::from(cache.ty == CacheType::BF16);
        shader = shader
            .define(&format!("{role}_BITS"), cache.ty.bits())
            .define(&format!("{role}_BRAIN"), brain);
        if let Some(slot) = cache.scales {
            require(
                a.page.is_multiple_of(8),
                "the pages of a quantized cache are not whole octets",
            )?;
            shader = shader.define(&format!("{role}_SCALES"), format!("arguments[{slot}]"));
        }
    }
    if let Some(slopes) = (0..a.heads)
        .map(|head| a.slope(head))
        .collect::<Option<Vec<_>>>()
    {
        let bits = slopes.into_iter().map(|slope| (slope as f32).to_bits());
        shader = shader.table("SLOPE_BITS", bits);
    }
    if let Some(cap) = a.settings.soft_cap {
        shader = shader.define("SOFT_CAP", float(cap.0));
    }

    let counters = if tile.split > 1 {
        row_groups * a.kv_heads
    } else {
        0
    };
    let elements = a.kv_heads * shape.context * (key_size + value_size);
    Ok(Built {
        shaders: vec![
            fit(shader, job, a, tile)?.chain(!tile.staged && a.tokens.bound(job.bucket) == 1),
        ],
        workspace_bytes: 4 * counters * tile.split * tile.rows * (value_size + 2),
        counters,
        bytes_read: shape.context * a.position_bytes() * a.sequences.bound(job.bucket),
        operations: 2 * elements * shape.rows,
    })
}

/// Gives one of the templates what it alone needs.
type Fit<'j> = fn(Shader<'j>, Job<'j>, &AttentionKernel, Tile) -> Fitted<'j>;
type Fitted<'j> = Result<Shader<'j>, Refusal>;

fn portable<'j>(shader: Shader<'j>, job: Job<'j>, a: &AttentionKernel, tile: Tile) -> Fitted<'j> {
    let subgroups = tile.threads / job.gpu.subgroup.unwrap_or(1);
    let aligned = a.keys.size.is_multiple_of(8) && a.page.is_multiple_of(8);
    let shader = shader
        .define("ALIGNED", u8::from(aligned))
        .shared("vec4", "queries", tile.rows * 2 * a.keys.size.div_ceil(8))
        .shared("vec4", "weights", tile.rows * tile.threads / 4)
        .shared("float", "maxima", tile.rows * subgroups)
        .shared("uint", "starts", tile.threads)
        .exchange(true);
    Ok(joining(shader, a, tile, 1))
}

fn sliced<'j>(shader: Shader<'j>, job: Job<'j>, a: &AttentionKernel, tile: Tile) -> Fitted<'j> {
    let (shape @ [m, ..], subgroup) = matrices(job, a, Tier::Fragments)?;
    let across = a.values.size.checked_div(tile.columns).unwrap_or(1).max(1);
    let (teams, own_rows) = (
        tile.threads / subgroup / across,
        tile.rows.min(m).div_ceil(8),
    );
    require(
        teams * across * subgroup == tile.threads
            && (across == 1 || a.values.size.is_multiple_of(32 * across)),
        "the head does not divide among the subgroups",
    )?;
    let mut shader = parts(shader.matrices(shape, true), a, across)
        .numbers(&[("STAGED", 0), ("HIGH", 1), ("OWN_ROWS", own_rows)])
        .define("CARRIED", "((OWN_KEYS + OWN_VALUES) / 8)");
    if across > 1 {
        shader = shader.shared("vec4", "partials", 2 * own_rows * tile.threads);
    }
    if tile.rows <= m {
        return Ok(joining(shader, a, tile, teams));
    }
    require(
        tile.split == 1 && tile.rows == m * teams,
        "the rows do not match the subgroups",
    )?;
    Ok(shader.define("SLICES", 1))
}

/// Divides a head among `across` subgroups of `attention_fragments.glsl`.
fn parts<'j>(shader: Shader<'j>, a: &AttentionKernel, across: usize) -> Shader<'j> {
    shader.numbers(&[
        ("ACROSS", across),
        ("OWN_KEYS", a.keys.size.div_ceil(32 * across) * 32),
        ("OWN_VALUES", a.values.size / across),
    ])
}

fn staged<'j>(shader: Shader<'j>, job: Job<'j>, a: &AttentionKernel, tile: Tile) -> Fitted<'j> {
    Ok(
        carrying(parts(shader, a, 1), job, a, Tier::Fragments, tile)?
            .numbers(&[("STAGED", 1), ("SLICES", 1), ("HIGH", tile.reuse)])
            .define("OWN_ROWS", 2 * tile.reuse)
            .shared("uvec4", "pool", 2 * 32 * pieces(a)),
    )
}

fn shared<'j>(shader: Shader<'j>, job: Job<'j>, a: &AttentionKernel, tile: Tile) -> Fitted<'j> {
    require(tile.reuse == 1, "a subgroup has one matrix of rows")?;
    let vectors = 32 * (a.keys.size / 8 + 1) + 5 * a.values.size + 9 * tile.rows;
    Ok(carrying(shader, job, a, Tier::Coopmat, tile)?
        .define("OCTETS", 4 * tile.rows / tile.threads)
        .shared("uvec4", "pool", vectors))
}

/// For a template that ends with `finish`, of `slices` results.
fn joining<'j>(shader: Shader<'j>, a: &AttentionKernel, tile: Tile, slices: usize) -> Shader<'j> {
    shader
        .define("SLICES", slices)
        .shared("float", "outputs", slices * tile.rows * a.values.size)
        .shared("vec2", "totals", slices * tile.rows)
        .shared("uint", "arrived", 1)
}

/// For a template whose subgroups have rows of their own, and load each block together.
fn carrying<'j>(
    shader: Shader<'j>,
    job: Job<'j>,
    a: &AttentionKernel,
    tier: Tier,
    tile: Tile,
) -> Fitted<'j> {
    let (shape @ [m, ..], subgroup) = matrices(job, a, tier)?;
    require(
        tile.staged && tile.split == 1 && tile.rows * subgroup == m * tile.reuse * tile.threads,
        "the rows do not match the subgroups",
    )?;
    Ok(shader
        .matrices(shape, tier == Tier::Fragments)
        .define("CARRIED", pieces(a).div_ceil(tile.threads / 32)))
}

fn pieces(a: &AttentionKernel) -> usize {
    (a.keys.size + a.values.size) / 8
}
