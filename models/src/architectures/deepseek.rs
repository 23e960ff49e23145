//! DeepSeek-V2 and V3, and Mistral 4: latent attention, and experts with a shared one beside them.
//!
//! The cache holds one short latent vector a token, for all heads. Each head's queries are taken
//! into that space, and its results out of it, so keys and values are never expanded.

use serde_json::json;
use tensorkiln_ir::{Attention, Number, Pairing, Tensor, Type};

use crate::blocks::{Rope, Scope, Step, experts, rope};
use crate::folder::{Import, Names};
use crate::{Error, Result, Stored};

pub(super) fn layers<'g>(w: &Scope<'_, 'g>, step: &Step<'g>) -> Result<Tensor<'g>> {
    if w.has("blk.0.attn_kv_b") {
        let what = "a DeepSeek GGUF of the older kind, with `attn_kv_b` in one piece,";
        return Err(Error::Unsupported(what.into()));
    }
    let epsilon = w.require("attention.layer_norm_rms_epsilon")?;
    let (size, turned) = (
        w.size("attention.key_length_mla")?,
        w.size("rope.dimension_count")?,
    );
    let (rank, plain) = (
        w.size("attention.kv_lora_rank")?,
        size.saturating_sub(turned),
    );
    let rope = Rope::read(w, step, Pairing::Adjacent, turned)?;
    let factor = w.setting("rope.scaling.factor")?.unwrap_or(1.0);
    let strength = 10.0
        * w.setting("rope.scaling.yarn_log_multiplier")?
            .unwrap_or(0.0);
    let attention = Attention {
        scale: Number(rope::yarn_gain(factor, strength).powi(2) / (size as f64).sqrt()),
        window: None,
        soft_cap: None,
        alibi: None,
    };
    let sharpness = super::llama::sharpness(w, step)?;
    let heads = w.builder.iota(w.size("attention.head_count")?);
    let heads = heads.broadcast([step.tokens.dim(0), heads.dim(0)]);

    let mut x = w.get("token_embd").gather(step.tokens);
    for w in &w.layers()? {
        let per_head = |name, x: Tensor<'g>| x.expert_matmul(w.get(name), heads);
        let h = w.rms_norm("attn_norm", x, epsilon);
        let q = match w.has("attn_q_a").then(|| w.linear("attn_q_a", h)) {
            Some(short) => w.linear("attn_q_b", w.rms_norm("attn_q_a_norm", short, epsilon)),
            None => w.linear("attn_q", h),
        };
        let (q, k) = (q.heads(size), w.linear("attn_kv_a_mqa", h));
        let latent = w
            .rms_norm("attn_kv_a_norm", k.slice(1, 0, rank), epsilon)
            .unsqueeze(1);
        let k = latent.concat(rope.turn(k.slice(1, rank, turned).unsqueeze(1)), 2);
        let q = per_head("attn_k_b", q.slice(2, 0, plain))
            .concat(rope.turn(q.slice(2, plain, turned)), 2);
        let q = sharpness.map_or(q, |sharpness| q * sharpness);
        let attended = step.cache.attend(w, [q, k, latent], attention).heads(rank);
        let h = w.linear("attn_output", per_head("attn_v_b", attended).join_heads());
        x = step.narrow(w, x + h);
        x = x + experts::feed_forward(w, w.rms_norm("ffn_norm", x, epsilon), experts::swiglu)?;
    }
    Ok(w.rms_norm("output_norm", x, epsilon))
}

#[rustfmt::skip]
const NAMES: Names = &[
    ("layers.#.self_attn.q_a_proj", "blk.#.attn_q_a"),
    ("layers.#.self_attn.q_a_layernorm", "blk.#.attn_q_a_norm"),
    ("layers.#.self_attn.q_b_proj", "blk.#.attn_q_b"),
    ("layers.#.self_attn.kv_a_proj_with_mqa", "blk.#.attn_kv_a_mqa"),
    ("layers.#.self_attn.kv_a_layernorm", "blk.#.attn_kv_a_norm"),
    ("layers.#.mlp.shared_experts.gate_proj", "blk.#.ffn_gate_shexp"),
    ("layers.#.mlp.shared_experts.up_proj", "blk.#.ffn_up_shexp"),
    ("layers.#.mlp.shared_experts.down_proj", "blk.#.ffn_down_shexp"),
];

pub(super) fn import(import: &mut Import) -> Result<()> {
    let config = import.config.clone();
    if config.get("rope_interleave")? == Some(false) {
        return Err(Error::Unsupported(
            "DeepSeek without `rope_interleave`".into(),
        ));
    }
    let size = |key| config.require::<u16>(key).map(usize::from);
    let (plain, turned) = (size("qk_nope_head_dim")?, size("qk_rope_head_dim")?);
    let (rank, value, layers) = (
        size("kv_lora_rank")?,
        size("v_head_dim")?,
        size("num_hidden_layers")?,
    );
    let tensors = &mut import.gguf.tensors.0;
    // The layer after the last predicts a second token.
    tensors.retain(|name, _| !name.starts_with(&format!("layers.{layers}.")));
    for layer in 0..layers {
        let mut take = |name| tensors.swap_remove(&format!("layers.{layer}.{name}"));
        let bias = take("mlp.gate.e_score_correction_bias");
        let halves = take("self_attn.kv_b_proj.weight").and_then(|both| split(both, plain, value));
        let halves = ["attn_k_b.weight", "attn_v_b.weight"]
            .into_iter()
            .zip(halves.into_iter().flatten());
        for (name, stored) in halves.chain(bias.map(|bias| ("exp_probs_b.bias", bias))) {
            tensors.insert(format!("blk.{layer}.{name}"), stored);
        }
    }
    import.rename(NAMES);
    import.config.default_to(json!({"head_dim": turned}));
    super::llama::import(import)?;

    import.set("rope.dimension_count", turned);
    import.set("attention.head_count_kv", 1u32);
    import.set("attention.key_length", rank + turned);
    import.set("attention.value_length", rank);
    import.set("attention.key_length_mla", plain + turned);
    import.set("attention.value_length_mla", value);
    import.copy::<u32>(&[
        ("q_lora_rank", "attention.q_lora_rank"),
        ("kv_lora_rank", "attention.kv_lora_rank"),
        ("first_k_dense_replace", "leading_dense_block_count"),
        ("n_shared_experts", "expert_shared_count"),
    ])?;
    import.copy::<f64>(&[("routed_scaling_factor", "expert_weights_scale")])?;
    config.expect(
        "topk_method",
        &["greedy", "group_limited_greedy", "noaux_tc"],
    )?;
    let third = config.require::<String>("model_type")? == "deepseek_v3";
    import.set(
        "expert_gating_func",
        if third {
            experts::SIGMOID
        } else {
            experts::SOFTMAX
        },
    );
    import.set(
        "expert_weights_norm",
        (third || import.name == "mistral4") && config.get("norm_topk_prob")?.unwrap_or(true),
    );
    if third
        || import.name == "mistral4"
        || config.get("topk_method")? == Some("group_limited_greedy".to_owned())
    {
        import.copy::<u32>(&[
            ("n_group", "expert_group_count"),
            ("topk_group", "expert_group_used_count"),
        ])?;
    }

    let scaling = config
        .section("rope_scaling")?
        .or(config.section("rope_parameters")?);
    let scaling = scaling.unwrap_or_default();
    if let Some(strength) = scaling
        .get::<f64>("mscale_all_dim")?
        .filter(|&all| all != 0.0)
    {
        if scaling.get("mscale")? != Some(strength) {
            return Err(Error::Unsupported(
                "an `mscale` other than `mscale_all_dim`".into(),
            ));
        }
        import.set("rope.scaling.attn_factor", 1.0);
        import.set("rope.scaling.yarn_log_multiplier", 0.1 * strength);
    }
    Ok(())
}

/// From the matrix that expands a latent vector into each head's key and value: the transposes of
/// its parts for keys, and its parts for values.
fn split(both: Stored, keys: usize, values: usize) -> Option<[Stored; 2]> {
    let [rows, rank] = both.ty.bounds()[..] else {
        return None;
    };
    let ty =
        |shape: [usize; 2]| Type::new(both.ty.dtype, [rows / (keys + values), shape[0], shape[1]]);
    let part = |start: usize, count: usize| {
        both.clone().derive(ty([count, rank]), move |all| {
            let heads = all.chunks_exact((keys + values) * rank);
            heads
                .flat_map(|head| &head[start * rank..][..count * rank])
                .copied()
                .collect()
        })
    };
    let whole = keys > 0 && values > 0 && rows.is_multiple_of(keys + values);
    whole.then(|| {
        [
            part(0, keys).transpose(ty([rank, keys]), keys, rank),
            part(keys, values),
        ]
    })
}
