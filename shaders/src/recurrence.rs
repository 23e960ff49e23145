//! Fits `recurrence.glsl`. A tile's `rows` are the tokens that are fetched together, and its
//! `split` is the threads that share a column of the state.

use itertools::iproduct;
use tensorkiln_ir::{Recurrence, Refusal, Rule, Tile};

use crate::shader::Shader;
use crate::{Built, Job, require};

/// The most groups of four rows that a thread's registers are asked to hold.
const MAX_QUADS: usize = 64;

/// The most threads that can share a column. A convolution moves its rows, so one holds them all.
fn widest(job: Job<'_>, r: &Recurrence) -> usize {
    match r.rule {
        Rule::Convolution => 1,
        _ => job.gpu.subgroup.unwrap_or(1),
    }
}

pub(crate) fn tiles(job: Job<'_>, r: &Recurrence) -> Vec<Tile> {
    let tokens = r.tokens.bound(job.bucket);
    // Sixteen rows a thread keep a token's chain of sums short, without many shuffles.
    let usual = r.key_size.div_ceil(16).next_power_of_two();
    let splits = [usual, 2 * usual, usual.div_ceil(2)].map(|split| split.min(widest(job, r)));
    let mut tiles = Vec::new();
    for (split, rows, threads) in iproduct!(splits, [16, 32, 8, 4, 1], [128, 64, 256]) {
        let tile = Tile {
            threads,
            rows: tokens.min(rows),
            split,
            ..Tile::default()
        };
        tiles.extend((!tiles.contains(&tile)).then_some(tile));
    }
    tiles
}

pub(crate) fn build<'j>(job: Job<'j>, r: &Recurrence, tile: Tile) -> Result<Built<'j>, Refusal> {
    require(
        tile.rows > 0 && tile.split.is_power_of_two() && tile.split <= widest(job, r),
        "the tile does not suit the recurrence",
    )?;
    let (quads, columns) = (
        r.key_size.div_ceil(4 * tile.split),
        tile.threads / tile.split,
    );
    require(quads <= MAX_QUADS, "the keys are too long for registers")?;
    let tokens = r.tokens.bound(job.bucket);
    let owners = tokens.min(r.slots);
    let groups = owners * r.heads * r.value_size.div_ceil(columns);
    let is = |rule| r.rule == rule;
    let decays = !is(Rule::Selective) && !is(Rule::Convolution);

    let mut shader = Shader::new(job, "recurrence.glsl", tile.threads, groups)
        .extent("TOKENS", r.tokens)
        .numbers(&[
            ("SLOTS", r.slots),
            ("HEADS", r.heads),
            ("GROUP_HEADS", r.heads / r.groups),
            ("KEY_SIZE", r.key_size),
            ("VALUE_SIZE", r.value_size),
            ("OPERANDS", r.operands()),
            ("SPLIT", tile.split),
            ("QUADS", quads),
            ("CHUNK", tile.rows),
            ("BY_TOKEN", (tokens < r.slots).into()),
            ("DECAY_BY_HEAD", (decays && !r.decay_by_row).into()),
            ("LINEAR", is(Rule::Linear).into()),
            ("LAGGED", is(Rule::Lagged).into()),
            ("DELTA", is(Rule::Delta).into()),
            ("LOW_RANK", is(Rule::LowRank).into()),
            ("SELECTIVE", is(Rule::Selective).into()),
            ("CONVOLUTION", is(Rule::Convolution).into()),
        ]);
    let key_quads = quads * tile.split;
    for (wanted, element, name, count) in [
        (true, "vec4", "facts", 1),
        (true, "float", "values", columns),
        (is(Rule::Selective), "float", "steps", columns),
        (!is(Rule::Convolution), "vec4", "queries", key_quads),
        (!is(Rule::Convolution), "vec4", "keys", key_quads),
        (decays && r.decay_by_row, "vec4", "decays", key_quads),
        (is(Rule::LowRank), "vec4", "readers", key_quads),
        (is(Rule::LowRank), "vec4", "writers", key_quads),
    ] {
        if wanted {
            shader = shader.shared(element, name, tile.rows * count);
        }
    }
    let elements = r.heads * r.key_size * r.value_size;
    Ok(Built {
        shaders: vec![shader.chain(tokens == 1)],
        bytes_read: 8 * owners * elements,
        operations: 8 * tokens * elements,
        ..Built::default()
    })
}
