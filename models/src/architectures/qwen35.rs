//! Qwen3.5: most layers are gated delta nets, and the rest gated attention.

use serde_json::json;
use tensorkiln_ir::{Pairing, Reducer, Rule, Tensor};

use crate::blocks::recurrent::{self, convolve, split, steps_and_decays};
use crate::blocks::{Heads, Rope, Scope, Step, experts};
use crate::folder::{Import, Names};
use crate::{Error, Result};

pub(super) fn layers<'g>(w: &Scope<'_, 'g>, step: &Step<'g>) -> Result<Tensor<'g>> {
    let epsilon = w.require("attention.layer_norm_rms_epsilon")?;
    let heads = Heads::read(w, 0)?;
    // For text, all three axes of its RoPE have the same position.
    let rope = Rope::read(w, step, Pairing::Halves, heads.size)?;
    let mut x = w.get("token_embd").gather(step.tokens);
    for w in &w.layers()? {
        let h = w.rms_norm("attn_norm", x, epsilon);
        let h = if w.has("ssm_out") {
            delta_net(w, step, h, epsilon)?
        } else {
            let [q, gate] = split(w.linear("attn_q", h).heads(2 * heads.size), [heads.size; 2]);
            let [k, v] = ["attn_k", "attn_v"].map(|name| w.linear(name, h).heads(heads.size));
            let q = rope.turn(w.rms_norm("attn_q_norm", q, epsilon));
            let k = rope.turn(w.rms_norm("attn_k_norm", k, epsilon));
            let attended = step.cache.attend(w, [q, k, v], heads.attention);
            w.linear("attn_output", attended * gate.sigmoid().join_heads())
        };
        x = step.narrow(w, x + h);
        let h = w.rms_norm("post_attention_norm", x, epsilon);
        x = x + experts::feed_forward(w, h, experts::swiglu)?;
    }
    Ok(w.rms_norm("output_norm", x, epsilon))
}

fn delta_net<'g>(
    w: &Scope<'_, 'g>,
    step: &Step<'g>,
    x: Tensor<'g>,
    epsilon: f64,
) -> Result<Tensor<'g>> {
    let [inner, size, heads, groups] = recurrent::sizes(w)?;
    let shared = groups * size;
    let pair = |both, apart: [&str; 2], sizes| match w.has(both) {
        true => split(w.linear(both, x), sizes),
        false => apart.map(|name| w.linear(name, x)),
    };
    let [all, gate] = pair(
        "attn_qkv_gate",
        ["attn_qkv", "attn_gate"],
        [2 * shared + inner, inner],
    );
    let [strengths, steps] = pair("ssm_beta_alpha", ["ssm_beta", "ssm_alpha"], [heads; 2]);
    let [q, k, v] = convolve(w, step, all, [shared, shared, inner]);
    let [q, k] = [(q, (size as f64).powf(-0.5)), (k, 1.0)].map(|(x, length)| {
        let x = x.heads(size);
        x * (length / ((x * x).reduce(Reducer::Sum) + epsilon).sqrt())
    });
    // In GGUF, neighbouring heads are of different groups.
    let transposed = |x: Tensor<'g>, rows: usize| {
        let grid = x.reshape_last(2, &[rows, heads / rows.max(1), x.width().bound]);
        grid.permute(&[0, 2, 1, 3]).reshape(x.shape())
    };
    let [_, decays] = steps_and_decays(w, steps);
    let [v, decays, strengths] = [
        v.heads(inner / heads),
        decays,
        strengths.sigmoid().unsqueeze(2),
    ]
    .map(|x| transposed(x, heads / groups));
    let y = step.recur(w, "state", Rule::Delta, size, &[v, q, k, decays, strengths]);
    let y = w.rms_norm("ssm_norm", transposed(y, groups), epsilon);
    Ok(w.linear(
        "ssm_out",
        (y * gate.heads(inner / heads).silu()).join_heads(),
    ))
}

#[rustfmt::skip]
const NAMES: Names = &[
    ("layers.#.post_attention_layernorm", "blk.#.post_attention_norm"),
    ("layers.#.linear_attn.in_proj_qkv", "blk.#.attn_qkv"),
    ("layers.#.linear_attn.in_proj_z", "blk.#.attn_gate"),
    ("layers.#.linear_attn.in_proj_a", "blk.#.ssm_alpha"),
    ("layers.#.linear_attn.in_proj_b", "blk.#.ssm_beta"),
    ("layers.#.linear_attn.conv1d", "blk.#.ssm_conv1d"),
    ("layers.#.linear_attn.dt_bias", "blk.#.ssm_dt.bias"),
    ("layers.#.linear_attn.A_log", "blk.#.ssm_a"),
    ("layers.#.linear_attn.norm", "blk.#.ssm_norm"),
    ("layers.#.linear_attn.out_proj", "blk.#.ssm_out"),
    ("layers.#.mlp.shared_expert_gate", "blk.#.ffn_gate_inp_shexp"),
];

pub(super) fn import(import: &mut Import) -> Result<()> {
    import
        .config
        .default_to(json!({"partial_rotary_factor": 0.25}));
    import.rename(NAMES);
    super::llama::import(import)?;
    recurrent::import(import);
    let norms = [
        "attn_norm",
        "attention_norm",
        "q_norm",
        "k_norm",
        "output_norm",
    ];
    import.change(&norms, |weight| weight.mapped_by(|value| value + 1.0));
    import.change(&["ffn_gate_inp_shexp"], crate::Stored::squeezed);

    let config = import.config.clone();
    let size = |key| {
        config
            .require(key)
            .map(|size: std::num::NonZeroU16| usize::from(size.get()))
    };
    let (heads, groups) = (
        size("linear_num_value_heads")?,
        size("linear_num_key_heads")?,
    );
    let (keys, values) = (size("linear_key_head_dim")?, size("linear_value_head_dim")?);
    import.set("ssm.conv_kernel", size("linear_conv_kernel_dim")?);
    import.set("ssm.state_size", keys);
    import.set("ssm.group_count", groups);
    import.set("ssm.time_step_rank", heads);
    import.set("ssm.inner_size", heads * values);
    import.set("rope.dimension_sections", vec![11i32, 11, 10, 0]);
    import.copy::<u32>(&[
        (
            "shared_expert_intermediate_size",
            "expert_shared_feed_forward_length",
        ),
        ("full_attention_interval", "full_attention_interval"),
    ])?;
    if let Some(kinds) = config.get::<Vec<String>>("layer_types")? {
        let recurrent = kinds.iter().map(|kind| kind == "linear_attention");
        import.set("attention.recurrent_layers", recurrent.collect::<Vec<_>>());
    }
    if !heads.is_multiple_of(groups) {
        return Err(Error::Invalid(format!(
            "{heads} heads do not make {groups} groups"
        )));
    }

    // Each tensor's axis that ends with the heads, and the entries of a head.
    for (names, axis, size) in [
        (&["attn_qkv.", "attn_gate.", "ssm_conv1d."][..], 0, values),
        (&["ssm_alpha.", "ssm_beta.", "ssm_dt.", "ssm_a."], 0, 1),
        (&["ssm_out."], 1, values),
    ] {
        let order = |count: usize| {
            let start = count.saturating_sub(heads * size);
            let source = |at: usize| {
                let head = at / size % groups * (heads / groups) + at / size / groups;
                start + head * size + at % size
            };
            (0..start).chain((0..count - start).map(source)).collect()
        };
        if heads > groups {
            import.change(names, |stored| {
                stored.clone().picked(axis, order).unwrap_or(stored)
            });
        }
    }
    Ok(())
}
