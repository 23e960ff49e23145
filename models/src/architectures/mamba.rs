//! Mamba and Mamba-2: each layer is a selective state space between two projections.

use serde_json::{Value, json};
use tensorkiln_ir::{Derived, Rule, Tensor};

use crate::blocks::recurrent::{self, convolve, split, steps_and_decays};
use crate::blocks::{Scope, Step};
use crate::folder::{Import, Names};
use crate::{Error, Result};

pub(super) fn layers<'g>(w: &Scope<'_, 'g>, step: &Step<'g>) -> Result<Tensor<'g>> {
    let epsilon = w.require("attention.layer_norm_rms_epsilon")?;
    let mixer = if w.architecture == "mamba" {
        first
    } else {
        second
    };
    let mut x = w.get("token_embd").gather(step.tokens);
    for w in &w.layers()? {
        let mixed = mixer(w, step, w.rms_norm("attn_norm", x, epsilon), epsilon)?;
        x = step.narrow(w, x + mixed);
    }
    Ok(w.rms_norm("output_norm", x, epsilon))
}

/// Mamba's mixer, in which each element of the state decays at its own rate.
fn first<'g>(
    w: &Scope<'_, 'g>,
    step: &Step<'g>,
    x: Tensor<'g>,
    epsilon: f64,
) -> Result<Tensor<'g>> {
    let (inner, size) = (w.size("ssm.inner_size")?, w.size("ssm.state_size")?);
    let [x, gate] = split(w.linear("ssm_in", x), [inner, inner]);
    let [x] = convolve(w, step, x, [inner]);
    let mut parts = split(
        w.linear("ssm_x", x),
        [w.size("ssm.time_step_rank")?, size, size],
    );
    // Falcon Mamba.
    if w.setting("ssm.dt_b_c_rms")? == Some(true) {
        parts = parts.map(|part| part.rms_norm(epsilon));
    }
    let [short, keys, queries] = parts;
    let steps = w.linear("ssm_dt", short).apply(Derived::Softplus);
    let mut operands = Vec::from([x, queries, keys, steps].map(|x| x.unsqueeze(1)));
    operands.push(w.tensor("ssm_a").unsqueeze(0));
    let y = step
        .recur(w, "state", Rule::Selective, size, &operands)
        .join_heads();
    Ok(w.linear("ssm_out", (y + x * w.tensor("ssm_d")) * gate.silu()))
}

/// Mamba-2's, in which a head decays as a whole.
pub(super) fn second<'g>(
    w: &Scope<'_, 'g>,
    step: &Step<'g>,
    x: Tensor<'g>,
    epsilon: f64,
) -> Result<Tensor<'g>> {
    let [inner, size, heads, groups] = recurrent::sizes(w)?;
    let shared = groups * size;
    let [gate, x, steps] = split(w.linear("ssm_in", x), [inner, inner + 2 * shared, heads]);
    let [x, keys, queries] = convolve(w, step, x, [inner, shared, shared]);
    let (x, [steps, decays]) = (x.heads(inner / heads), steps_and_decays(w, steps));
    let operands = [x, queries.heads(size), keys.heads(size), decays, steps];
    let y = step.recur(w, "state", Rule::Linear, size, &operands) + x * w.tensor("ssm_d");
    let gated = (y.join_heads() * gate.silu()).heads(inner / groups);
    let epsilon = w
        .setting("ssm.norm_epsilon")?
        .filter(|&own| own > 0.0)
        .unwrap_or(epsilon);
    Ok(w.linear(
        "ssm_out",
        w.rms_norm("ssm_norm", gated, epsilon).join_heads(),
    ))
}

const NAMES: Names = &[
    ("embeddings", "token_embd"),
    ("embedding", "token_embd"),
    ("norm_f", "output_norm"),
    ("lm_head", "output"),
    ("layers.#.norm", "blk.#.attn_norm"),
    ("layers.#.mixer.in_proj", "blk.#.ssm_in"),
    ("layers.#.mixer.conv1d", "blk.#.ssm_conv1d"),
    ("layers.#.mixer.x_proj", "blk.#.ssm_x"),
    ("layers.#.mixer.dt_proj", "blk.#.ssm_dt"),
    ("layers.#.mixer.dt_bias", "blk.#.ssm_dt.bias"),
    ("layers.#.mixer.A_log", "blk.#.ssm_a"),
    ("layers.#.mixer.D", "blk.#.ssm_d"),
    ("layers.#.mixer.norm", "blk.#.ssm_norm"),
    ("layers.#.mixer.out_proj", "blk.#.ssm_out"),
];

pub(super) fn import(import: &mut Import) -> Result<()> {
    import.config.expect("hidden_act", &["silu", "swish"])?;
    import
        .config
        .default_to(json!({"expand": 2, "max_position_embeddings": 1 << 20}));
    let width: u16 = import.config.require("hidden_size")?;
    let inner = usize::from(width) * usize::from(import.config.require::<u8>("expand")?);
    import.copy::<u32>(&[("state_size", "ssm.state_size")])?;
    import.copy::<u32>(super::llama::SIZES)?;
    for key in [
        "feed_forward_length",
        "attention.head_count",
        "attention.head_count_kv",
    ] {
        import.set(key, 0u32);
    }
    if import.name == "mamba2" {
        return import_second(import, inner, "num_heads");
    }
    let inner = import.config.get("intermediate_size")?.unwrap_or(inner);
    // The rank may be "auto".
    let rank = import.config.get("time_step_rank").ok().flatten();
    import.set(
        "ssm.time_step_rank",
        rank.unwrap_or(u32::from(width).div_ceil(16)),
    );
    let falcon = import.config.require::<String>("model_type")? == "falcon_mamba";
    import.set("ssm.dt_b_c_rms", falcon);
    import_mixer(import, inner)
}

fn import_mixer(import: &mut Import, inner: usize) -> Result<()> {
    import
        .config
        .default_to(json!({"conv_kernel": 4, "layer_norm_epsilon": 1e-5}));
    import.set("ssm.inner_size", inner);
    import.copy::<u32>(&[("conv_kernel", "ssm.conv_kernel")])?;
    import.copy::<f64>(&[("layer_norm_epsilon", "attention.layer_norm_rms_epsilon")])?;
    import.rename(NAMES);
    recurrent::import(import);
    import.tie()
}

/// Restates mixers of Mamba-2, whose count of heads is the entry `heads`.
pub(super) fn import_second(import: &mut Import, inner: usize, heads: &str) -> Result<()> {
    let limits: Option<[Value; 2]> = import.config.get("time_step_limit")?;
    if limits.is_some_and(|[least, most]| least != 0.0 && least != 0 || most.is_number()) {
        return Err(Error::Unsupported("a `time_step_limit`".into()));
    }
    import.copy::<u32>(&[
        (heads, "ssm.time_step_rank"),
        ("n_groups", "ssm.group_count"),
    ])?;
    import_mixer(import, inner)?;
    let (heads, groups) = (
        import.config.require(heads)?,
        import.config.require("n_groups")?,
    );
    import.change(&[".ssm_a.", ".ssm_d."], |stored| stored.with_rows(heads));
    import.change(&["ssm_norm"], |stored| stored.with_rows(groups));
    Ok(())
}
