//! Fits `recurrence.glsl` and `convolution.glsl`. A tile's `rows` are the tokens that are fetched
//! together, and its `split` is the threads that share a column of the state.

use itertools::{Itertools, iproduct};
use tensorkiln_ir::{Recurrence, Refusal, Rule, Tile};

use crate::shader::Shader;
use crate::{Built, Job, require};

/// The most groups of four rows that a thread's registers are asked to hold.
const MAX_QUADS: usize = 64;
/// Up to this many tokens, each thread looks at all of them to find those of its slot.
const FEW_TOKENS: usize = 8;

pub(crate) fn tiles(job: Job<'_>, r: &Recurrence) -> Vec<Tile> {
    let tokens = r.tokens.bound(job.bucket);
    let tile = |(split, rows, threads): (usize, usize, usize)| Tile {
        threads,
        rows: tokens.min(rows),
        split,
        ..Tile::default()
    };
    if r.rule == Rule::Convolution {
        // A thread takes 16 tokens or more, and neighbouring threads 32 columns or more.
        let shares = (tokens / 16).max(1);
        let split = |threads: usize| (1 << shares.ilog2()).min(threads / 32);
        let sizes = if shares > 4 {
            [512, 256, 128]
        } else {
            [128, 64, 256]
        };
        let tiles = iproduct!([8, 4], sizes).map(|(rows, size)| (split(size), rows, size));
        return tiles.map(tile).unique().collect();
    }
    // Sixteen rows a thread keep a token's chain of sums short, without many shuffles. Fewer pay
    // where some multiprocessors would have no workgroup.
    let filling = (96 * job.gpu.units).div_ceil(r.heads * r.value_size);
    let usual = filling.clamp(r.key_size.div_ceil(16), r.key_size.div_ceil(4));
    let usual = usual.next_power_of_two();
    let widest = job.gpu.subgroup.unwrap_or(1);
    let splits = [usual, 2 * usual, usual.div_ceil(2)].map(|split| split.min(widest));
    let tiles = iproduct!(splits, [16, 32, 8, 4, 1], [128, 64, 256]);
    tiles.map(tile).unique().collect()
}

pub(crate) fn build<'j>(job: Job<'j>, r: &Recurrence, tile: Tile) -> Result<Built<'j>, Refusal> {
    let convolves = r.rule == Rule::Convolution;
    // The threads of a convolution's column share its tokens, and those of the others its rows.
    let (template, sharing, widest) = match convolves {
        true => ("convolution.glsl", 1, tile.threads),
        false => ("recurrence.glsl", tile.split, job.gpu.subgroup.unwrap_or(1)),
    };
    let suits = (1..=tile.threads).contains(&tile.rows) && tile.split <= widest;
    require(
        suits && tile.split.is_power_of_two() && tile.threads.is_power_of_two(),
        "the tile does not suit the recurrence",
    )?;
    let (quads, columns) = (r.key_size.div_ceil(4 * sharing), tile.threads / tile.split);
    require(quads <= MAX_QUADS, "the keys are too long for registers")?;
    let tokens = r.tokens.bound(job.bucket);
    let owners = tokens.min(r.slots);
    let groups = owners * r.heads * r.value_size.div_ceil(columns);
    let searches_together = tokens > FEW_TOKENS;

    let mut shader = Shader::new(job, template, tile.threads, groups)
        .extent("TOKENS", r.tokens)
        .numbers(&[
            ("SLOTS", r.slots),
            ("HEADS", r.heads),
            ("KEY_SIZE", r.key_size),
            ("VALUE_SIZE", r.value_size),
            ("OPERANDS", r.operands()),
            ("SPLIT", tile.split),
            ("QUADS", quads),
            ("CHUNK", tile.rows),
            ("BY_TOKEN", (tokens < r.slots).into()),
            ("TEAM", if searches_together { tile.threads } else { 1 }),
        ])
        .exchange(searches_together);
    if !convolves {
        shader = staged(shader, r, tile, quads);
    }
    let elements = r.heads * r.key_size * r.value_size;
    Ok(Built {
        shaders: vec![shader.chain(tokens == 1)],
        bytes_read: 8 * owners * elements,
        operations: 8 * tokens * elements,
        ..Built::default()
    })
}

/// Adds the rule of `recurrence.glsl`, and the shared memory for a chunk of its operands.
fn staged<'j>(shader: Shader<'j>, r: &Recurrence, tile: Tile, quads: usize) -> Shader<'j> {
    let is = |rule| r.rule == rule;
    let decays = !is(Rule::Selective);
    let by_key = tile.rows * quads * tile.split;
    let by_value = tile.rows * tile.threads / tile.split;
    let mut shader = shader.numbers(&[
        ("GROUP_HEADS", r.heads / r.groups),
        ("KEY_LOADS", by_key.div_ceil(tile.threads)),
        ("VALUE_LOADS", by_value.div_ceil(tile.threads)),
        ("RUN", if quads <= 4 { tile.rows.min(4) } else { 1 }),
        ("DECAY_BY_HEAD", (decays && !r.decay_by_row).into()),
        ("LINEAR", is(Rule::Linear).into()),
        ("LAGGED", is(Rule::Lagged).into()),
        ("DELTA", is(Rule::Delta).into()),
        ("LOW_RANK", is(Rule::LowRank).into()),
        ("SELECTIVE", is(Rule::Selective).into()),
    ]);
    for (wanted, element, name, count) in [
        (true, "vec4", "facts", tile.rows),
        (true, "float", "values", by_value),
        (is(Rule::Selective), "float", "steps", by_value),
        (true, "vec4", "queries", by_key),
        (true, "vec4", "keys", by_key),
        (decays && r.decay_by_row, "vec4", "decays", by_key),
        (is(Rule::LowRank), "vec4", "readers", by_key),
        (is(Rule::LowRank), "vec4", "writers", by_key),
    ] {
        if wanted {
            shader = shader.shared(element, name, count);
        }
    }
    shader
}
