//! Gemma 2 and 3: a norm before and after each half of a layer, and layers with sliding windows.

use serde_json::json;
use tensorkiln_ir::{Number, Pairing, Tensor};

use crate::blocks::{Heads, Rope, Scope, Step, experts};
use crate::folder::{Import, Names};
use crate::{Error, Result};

pub(super) fn layers<'g>(w: &Scope<'_, 'g>, step: &Step<'g>) -> Result<Tensor<'g>> {
    let second = w.architecture == "gemma2";
    let (period, layers_of_27b) = if second { (2, 46) } else { (6, 62) };
    let (layers, width) = (w.layers()?, w.size("embedding_length")? as f64);
    let epsilon = w.require("attention.layer_norm_rms_epsilon")?;
    let size = Heads::read(w, period)?.size;
    let global = Rope::read(w, step, Pairing::Halves, size)?;
    let local = match w.setting("rope.freq_base_swa")? {
        None if second => global,
        base => Rope::plain(step, Pairing::Halves, base.unwrap_or(10_000.0), size)?,
    };

    let mut x = w.get("token_embd").gather(step.tokens) * width.sqrt();
    for w in &layers {
        let mut heads = Heads::read(w, period)?;
        // The 27B models scale their scores differently, and llama.cpp's files do not say so.
        if layers.len() == layers_of_27b && w.setting::<f64>("attention.scale")?.is_none() {
            heads.attention.scale = Number((w.size("attention.head_count")? as f64 / width).sqrt());
        }
        let [mut q, mut k, v] = heads.project(w, w.rms_norm("attn_norm", x, epsilon));
        if !second {
            q = w.rms_norm("attn_q_norm", q, epsilon);
            k = w.rms_norm("attn_k_norm", k, epsilon);
        }
        let rope = heads.attention.window.map_or(global, |_| local);
        let attended = step
            .cache
            .attend(w, [rope.turn(q), rope.turn(k), v], heads.attention);
        let h = w.linear("attn_output", attended);
        x = step.narrow(w, x + w.rms_norm("post_attention_norm", h, epsilon));
        let h = w.rms_norm("ffn_norm", x, epsilon);
        let h = experts::feed_forward(w, h, |project| project("gate").gelu_tanh() * project("up"))?;
        x = x + w.rms_norm("post_ffw_norm", h, epsilon);
    }
    Ok(w.rms_norm("output_norm", x, epsilon))
}

const NAMES: Names = &[
    (
        "layers.#.post_attention_layernorm",
        "blk.#.post_attention_norm",
    ),
    ("layers.#.pre_feedforward_layernorm", "blk.#.ffn_norm"),
    ("layers.#.post_feedforward_layernorm", "blk.#.post_ffw_norm"),
];

pub(super) fn import(import: &mut Import) -> Result<()> {
    let config = &mut import.config;
    config.expect("hidden_activation", &["gelu_pytorch_tanh"])?;
    if config.get("use_bidirectional_attention")? == Some(true) {
        return Err(Error::Unsupported("a bidirectional Gemma".into()));
    }
    config.default_to(match import.name {
        "gemma2" => json!({"attn_logit_softcapping": 50, "final_logit_softcapping": 30}),
        _ => json!({"vocab_size": 262_208, "rope_theta": 1e6, "max_position_embeddings": 131_072}),
    });
    config.default_to(json!({
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "rms_norm_eps": 1e-6,
        "query_pre_attn_scalar": 256, "sliding_window": 4096, "tie_word_embeddings": true,
    }));
    let scalar: f64 = config.require("query_pre_attn_scalar")?;
    import.set("attention.scale", scalar.powf(-0.5));
    let caps = ["attn_logit_softcapping", "final_logit_softcapping"];
    import.copy::<f64>(&caps.map(|key| (key, key)))?;
    import.rename(NAMES);
    super::llama::import_decoder(import)?;
    // Checkpoints hold each norm's weight less one.
    import.change(&["norm.weight"], |weight| {
        weight.mapped_by(|value| value + 1.0)
    });
    Ok(())
}
