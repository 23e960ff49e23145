//! Fits `attention.glsl` and `attention_fragments.glsl`.

use itertools::iproduct;
use tensorkiln_ir::{AttentionKernel, CacheType, Refusal, Tier, Tile};

use crate::expression::float;
use crate::shader::Shader;
use crate::{Built, Job, Tiles, require};

/// The most workgroups that share one context.
const MAX_SPLIT: usize = 32;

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
    let fragments = usable(job, a).map(|()| {
        let staged = iproduct!([1, 2], [256, 128]).map(|(reuse, threads)| Tile {
            threads,
            rows: threads / 2 * reuse,
            columns: 0,
            split: 1,
            shares: 0,
            reuse,
            staged: true,
        });
        let fills = |tile: &Tile| {
            tile.rows <= shape.run
                && 2 * shape.rows.div_ceil(tile.rows) * a.kv_heads >= job.gpu.units
        };
        let sliced = iproduct!([shape.run.min(16), shape.run.min(8)], [256, 128, 64, 32]).flat_map(
            |(rows, threads)| {
                splits(
                    Tile {
                        threads,
                        rows,
                        reuse: 1,
                        ..Tile::default()
                    },
                    threads,
                    256,
                )
            },
        );
        staged.filter(fills).chain(sliced).collect()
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
        (Tier::Portable, Ok(portable.collect())),
    ]
}

fn usable(job: Job<'_>, a: &AttentionKernel) -> Result<(), Refusal> {
    require(
        job.gpu.fragments && job.gpu.subgroup == Some(32),
        "the device's layout of matrices is not known",
    )?;
    require(a.settings.alibi.is_none(), "it has no ALiBi")?;
    let brains = a.types().0.map(|ty| ty == CacheType::BF16);
    require(
        brains == [false; 2] || (brains == [true; 2] && job.gpu.bf16),
        "a bf16 cache needs bf16 matrices, and keys and values of one type",
    )?;
    let whole = a.keys.size.is_multiple_of(32)
        && a.values.size.is_multiple_of(8)
        && a.page.is_multiple_of(32);
    require(whole, "the heads or the pages are not whole matrices")
}

pub(crate) fn build<'j>(
    job: Job<'j>,
    a: &AttentionKernel,
    tier: Tier,
    tile: Tile,
) -> Result<Built<'j>, Refusal> {
    require(tile.rows > 0 && tile.split > 0, "the tile is empty")?;
    let (shape, fragments) = (Shape::new(job, a), tier == Tier::Fragments);
    let (key_size, value_size, row_groups) =
        (a.keys.size, a.values.size, shape.rows.div_ceil(tile.rows));
    let template = if fragments {
        "attention_fragments.glsl"
    } else {
        "attention.glsl"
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

    let subgroups = tile.threads / job.gpu.subgroup.unwrap_or(1);
    let slices = if fragments && !tile.staged {
        subgroups
    } else {
        1
    };
    shader = if fragments {
        usable(job, a)?;
        let held = 16 * tile.reuse * subgroups / slices;
        require(
            if tile.staged {
                tile.rows == held && tile.split == 1
            } else {
                tile.rows <= held
            },
            "the rows do not match the subgroups",
        )?;
        shader.matrices([16, 8, 16], true).numbers(&[
            ("HIGH", tile.reuse),
            ("OWN_ROWS", if tile.rows <= 8 { 1 } else { 2 * tile.reuse }),
            (
                "CARRIED",
                ((key_size + value_size) / 8).div_ceil(subgroups / slices),
            ),
            ("STAGED", tile.staged.into()),
        ])
    } else {
        shader
            .define(
                "ALIGNED",
                u8::from(key_size.is_multiple_of(8) && a.page.is_multiple_of(8)),
            )
            .shared("vec4", "queries", tile.rows * 2 * key_size.div_ceil(8))
            .shared("vec4", "weights", tile.rows * tile.threads / 4)
            .shared("float", "maxima", tile.rows * subgroups)
            .shared("uint", "starts", tile.threads)
            .exchange(true)
    };
    shader = if fragments && tile.staged {
        shader.shared("uvec4", "pool", 2 * 32 * (key_size + value_size) / 8)
    } else {
        let shader = shader.shared("float", "outputs", slices * tile.rows * value_size);
        shader
            .shared("vec2", "totals", slices * tile.rows)
            .shared("uint", "arrived", 1)
    };
    let counters = if tile.split > 1 {
        row_groups * a.kv_heads
    } else {
        0
    };
    let elements = a.kv_heads * shape.context * (key_size + value_size);
    Ok(Built {
        shaders: vec![
            shader
                .define("SLICES", slices)
                .chain(!tile.staged && a.tokens.bound(job.bucket) == 1),
        ],
        workspace_bytes: 4 * counters * tile.split * tile.rows * (value_size + 2),
        counters,
        bytes_read: shape.context * a.position_bytes() * a.sequences.bound(job.bucket),
        operations: 2 * elements * shape.rows,
    })
}
