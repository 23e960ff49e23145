//! Builds `attention.glsl` and the attention shaders on cooperative matrices.

mod tiles;

use tensorkiln_ir::{AttentionKernel, CacheType, Refusal, Tier, Tile};

use crate::expression::float;
use crate::shader::Shader;
use crate::{Built, Job, matrix, require};
pub(crate) use tiles::tiers;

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

/// The `[m, n, k]` of a tier's matrices and the size of a subgroup, if they suit this attention.
fn matrices(job: Job<'_>, a: &AttentionKernel, tier: Tier) -> Result<([usize; 3], usize), Refusal> {
    let ([m, n, k], subgroup) = matrix::shape(job.gpu, tier)?;
    let fragments = tier == Tier::Fragments;
    require(a.settings.alibi.is_none(), "it has no ALiBi")?;
    let fits = job.is_roomy() && (fragments || a.keys.size <= MAX_ELEMENTS);
    require(
        fits || !job.gpu.has_matrix_cores(),
        "a subgroup has too few registers for its matrices",
    )?;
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
    require(
        tier != Tier::Portable || !tile.staged,
        "only matrices are staged",
    )?;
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

    let counters = if tile.split > 1 && !tile.staged {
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
    let (reuse, elements) = (tile.reuse.max(1), a.values.size.div_ceil(tile.threads));
    // The octets that are loaded together. Few rows wait for memory, and many need the registers.
    let batch = |octets: usize, most: usize| {
        let even = (1..=most).rfind(|&batch| octets.is_multiple_of(batch));
        even.unwrap_or(1)
    };
    let key_batch = batch(a.keys.size.div_ceil(8), (64 / tile.rows / reuse).min(16));
    let shader = shader
        .define("ALIGNED", u8::from(aligned))
        .numbers(&[("REUSE", reuse), ("ELEMENTS", elements)])
        .numbers(&[
            ("KEY_BATCH", key_batch),
            ("VALUE_BATCH", batch(4, 4 / elements)),
        ])
        .shared("float", "maxima", tile.rows * subgroups)
        .shared("uint", "starts", reuse * tile.threads)
        .exchange(true);
    let working = a.keys.size.next_multiple_of(8) + reuse * tile.threads;
    Ok(joining(shader, tile, 1, working.max(a.values.size)))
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
        return Ok(joining(shader, tile, teams, a.values.size));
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
    require(tile.split == 1, "a workgroup has the whole head")?;
    Ok(
        carrying(parts(shader, a, 1), job, a, Tier::Fragments, tile)?
            .numbers(&[("STAGED", 1), ("SLICES", 1), ("HIGH", tile.reuse)])
            .define("OWN_ROWS", 2 * tile.reuse)
            .shared("uvec4", "pool", 2 * 32 * pieces(a, tile)),
    )
}

fn shared<'j>(shader: Shader<'j>, job: Job<'j>, a: &AttentionKernel, tile: Tile) -> Fitted<'j> {
    require(tile.reuse == 1, "a subgroup has one matrix of rows")?;
    require(
        a.values.size.is_multiple_of(32 * tile.split),
        "the values do not divide among the workgroups",
    )?;
    // In vectors. Each stride has a spare one, which spreads rows over the banks.
    let [key, value, desk] = [a.keys.size / 8, 32 / 8, 32 / 4].map(|vectors| vectors + 1);
    let own_values = a.values.size / tile.split;
    let (values_at, desks_at) = (32 * key, 32 * key + value * own_values);
    Ok(carrying(shader, job, a, Tier::Coopmat, tile)?
        .numbers(&[
            ("KEY_STRIDE", key),
            ("VALUE_STRIDE", value),
            ("DESK_STRIDE", desk),
        ])
        .numbers(&[("VALUES_AT", values_at), ("DESKS_AT", desks_at)])
        .define("OWN_VALUES", own_values)
        .define("OCTETS", 4 * tile.rows / tile.threads)
        .shared("uvec4", "pool", desks_at + desk * tile.rows))
}

/// For a template that ends with `finish`, of `slices` results. Each has `room` for a row.
fn joining(shader: Shader<'_>, tile: Tile, slices: usize, room: usize) -> Shader<'_> {
    shader
        .define("SLICES", slices)
        .shared("vec4", "outputs", (slices * tile.rows * room).div_ceil(4))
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
        tile.staged && tile.rows * subgroup == m * tile.reuse * tile.threads,
        "the rows do not match the subgroups",
    )?;
    Ok(shader
        .matrices(shape, tier == Tier::Fragments)
        .define("CARRIED", pieces(a, tile).div_ceil(tile.threads / 32)))
}

/// The pieces of a block that such a workgroup loads.
fn pieces(a: &AttentionKernel, tile: Tile) -> usize {
    (a.keys.size + a.values.size / tile.split) / 8
}
