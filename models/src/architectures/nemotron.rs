//! Nemotron-H: each layer is one of a Mamba-2 mixer, attention without positions, a feed-forward
//! network or experts.

use serde_json::json;
use tensorkiln_ir::{Derived, Tensor};

use super::{llama, mamba};
use crate::blocks::experts::{self, Project};
use crate::blocks::{Heads, Scope, Step};
use crate::folder::{Import, Names};
use crate::{Error, Result};

pub(super) fn layers<'g>(w: &Scope<'_, 'g>, step: &Step<'g>) -> Result<Tensor<'g>> {
    let epsilon = w.setting("attention.layer_norm_rms_epsilon")?;
    let epsilon = epsilon.map_or_else(|| w.require("attention.layer_norm_epsilon"), Ok)?;
    let mut x = w.get("token_embd").gather(step.tokens);
    for w in &w.layers()? {
        let h = w.rms_norm("attn_norm", x, epsilon);
        let h = if w.has("ssm_in") {
            mamba::second(w, step, h, epsilon)?
        } else if w.has("attn_output") {
            let heads = Heads::read(w, 0)?;
            let attended = step.cache.attend(w, heads.project(w, h), heads.attention);
            w.linear("attn_output", attended)
        } else {
            experts::feed_forward(w, h, squared_relu)?
        };
        x = step.narrow(w, x + h);
    }
    Ok(w.rms_norm("output_norm", x, epsilon))
}

fn squared_relu<'g>(project: Project<'_, 'g>) -> Tensor<'g> {
    project("up").relu().apply(Derived::Square)
}

#[rustfmt::skip]
const NAMES: Names = &[
    ("layers.#.mixer.q_proj", "blk.#.attn_q"),
    ("layers.#.mixer.k_proj", "blk.#.attn_k"),
    ("layers.#.mixer.v_proj", "blk.#.attn_v"),
    ("layers.#.mixer.o_proj", "blk.#.attn_output"),
    ("layers.#.mixer.up_proj", "blk.#.ffn_up"),
    ("layers.#.mixer.down_proj", "blk.#.ffn_down"),
    ("layers.#.mixer.gate", "blk.#.ffn_gate_inp"),
    ("layers.#.mixer.gate.e_score_correction_bias", "blk.#.exp_probs_b.bias"),
    ("layers.#.mixer.shared_experts.up_proj", "blk.#.ffn_up_shexp"),
    ("layers.#.mixer.shared_experts.down_proj", "blk.#.ffn_down_shexp"),
    ("layers.#.mixer.fc1_latent_proj", "blk.#.ffn_latent_down"),
    ("layers.#.mixer.fc2_latent_proj", "blk.#.ffn_latent_up"),
];

pub(super) fn import(import: &mut Import) -> Result<()> {
    import.config.expect("mlp_hidden_act", &["relu2"])?;
    import
        .config
        .expect("mamba_hidden_act", &["silu", "swish"])?;
    import
        .config
        .default_to(json!({"n_groups": 8, "head_dim": 128, "norm_topk_prob": true}));
    let config = import.config.clone();
    let size = |key| config.require::<u16>(key).map(usize::from);
    let inner = size("mamba_num_heads")? * size("mamba_head_dim")?;
    mamba::import_second(import, inner, "mamba_num_heads")?;
    import.rename(NAMES);
    if import
        .gguf
        .tensors
        .0
        .keys()
        .any(|name| name.contains("ffn_gate_inp"))
    {
        experts::import(import)?;
        import.set("expert_gating_func", experts::SIGMOID);
        import.copy::<bool>(&[("norm_topk_prob", "expert_weights_norm")])?;
        import.copy::<f64>(&[("routed_scaling_factor", "expert_weights_scale")])?;
        import.copy::<u32>(&[
            (
                "moe_shared_expert_intermediate_size",
                "expert_shared_feed_forward_length",
            ),
            ("moe_latent_size", "moe_latent_size"),
            ("n_group", "expert_group_count"),
            ("topk_group", "expert_group_used_count"),
        ])?;
    }
    import.copy::<u32>(llama::SIZES)?;
    import.copy::<f64>(&[("layer_norm_epsilon", "attention.layer_norm_epsilon")])?;
    import.copy::<u32>(&[
        ("ssm_state_size", "ssm.state_size"),
        ("head_dim", "attention.key_length"),
        ("head_dim", "attention.value_length"),
    ])?;

    // GGUF tells the kinds of layer apart by which of two sizes is 0.
    let pattern = config.get::<String>("hybrid_override_pattern")?;
    let kinds = config.get::<Vec<String>>("layers_block_type")?;
    let layers = pattern
        .map(|pattern| pattern.len())
        .or(kinds.map(|kinds| kinds.len()));
    let layers = layers.ok_or(Error::Invalid(
        "the kinds of the layers are not given".into(),
    ))?;
    let tensors = &import.gguf.tensors.0;
    let width = |layer: usize, names: &[&str]| {
        let mut names = names
            .iter()
            .map(|name| format!("blk.{layer}.{name}.weight"));
        names.find_map(|name| tensors.get(&name)?.ty.bounds().pop())
    };
    let heads = size("num_key_value_heads")?;
    let sizes = |layer| {
        let hidden = width(layer, &["ffn_down", "ffn_down_exps"]).unwrap_or(0);
        (hidden, width(layer, &["attn_k"]).map_or(0, |_| heads))
    };
    let (hidden, heads): (Vec<usize>, Vec<usize>) = (0..layers).map(sizes).unzip();
    import.set("block_count", layers);
    import.set("feed_forward_length", hidden);
    import.set("attention.head_count_kv", heads);
    Ok(())
}
