//! Llama, and the families that differ from it in optional tensors: Mistral, Qwen2 (biases), Qwen3
//! (norms of queries and keys), Phi-3 (fused matrices), Mixtral and Qwen3-MoE (experts).

use std::num::NonZeroU32;

use serde_json::json;
use tensorkiln_ir::{DType, Pairing, Tensor};

use crate::blocks::{Heads, Rope, Scope, Step, experts, rope};
use crate::folder::{Import, Names};
use crate::{Error, Result, Stored};

pub(super) fn layers<'g>(w: &Scope<'_, 'g>, step: &Step<'g>) -> Result<Tensor<'g>> {
    let epsilon = w.require("attention.layer_norm_rms_epsilon")?;
    let rope = Rope::read(w, step, pairing(w.architecture), Heads::read(w, 0)?.size)?;
    let sharpness = sharpness(w, step)?;
    let mut x = w.get("token_embd").gather(step.tokens);
    for w in &w.layers()? {
        let heads = Heads::read(w, 0)?;
        let [mut q, mut k, v] = heads.project(w, w.rms_norm("attn_norm", x, epsilon));
        if w.has("attn_q_norm") {
            q = w.rms_norm("attn_q_norm", q, epsilon);
            k = w.rms_norm("attn_k_norm", k, epsilon);
        }
        let q = sharpness.map_or(q, |sharpness| q * sharpness);
        let attended = step
            .cache
            .attend(w, [rope.turn(q), rope.turn(k), v], heads.attention);
        x = step.narrow(w, x + w.linear("attn_output", attended));
        x = x + experts::feed_forward(w, w.rms_norm("ffn_norm", x, epsilon), experts::swiglu)?;
    }
    Ok(w.rms_norm("output_norm", x, epsilon))
}

fn pairing(architecture: &str) -> Pairing {
    match architecture {
        "llama" | "mistral3" => Pairing::Adjacent,
        _ => Pairing::Halves,
    }
}

/// Mistral 3 and 4 lengthen their queries each time the position passes the original context again.
pub(super) fn sharpness<'g>(w: &Scope<'_, 'g>, step: &Step<'g>) -> Result<Option<Tensor<'g>>> {
    let Some(beta) = w.setting::<f64>("attention.temperature_scale")? else {
        return Ok(None);
    };
    let original = w.size_or(rope::ORIGINAL_CONTEXT, w.size("context_length")?)?;
    let passes = (step.positions / original as f64).cast(DType::F32);
    let sharpness = (passes + 1.0).log() * beta + 1.0;
    Ok((step.limits.context > original).then(|| sharpness.reshape_last(0, &[1, 1])))
}

const NAMES: Names = &[
    ("embed_tokens", "token_embd"),
    ("norm", "output_norm"),
    ("lm_head", "output"),
    ("layers.#.input_layernorm", "blk.#.attn_norm"),
    ("layers.#.self_attn.q_proj", "blk.#.attn_q"),
    ("layers.#.self_attn.k_proj", "blk.#.attn_k"),
    ("layers.#.self_attn.v_proj", "blk.#.attn_v"),
    ("layers.#.self_attn.qkv_proj", "blk.#.attn_qkv"),
    ("layers.#.self_attn.q_norm", "blk.#.attn_q_norm"),
    ("layers.#.self_attn.k_norm", "blk.#.attn_k_norm"),
    ("layers.#.self_attn.o_proj", "blk.#.attn_output"),
    ("layers.#.post_attention_layernorm", "blk.#.ffn_norm"),
    ("layers.#.mlp.gate_proj", "blk.#.ffn_gate"),
    ("layers.#.mlp.up_proj", "blk.#.ffn_up"),
    ("layers.#.mlp.gate_up_proj", "blk.#.ffn_up"),
    ("layers.#.mlp.down_proj", "blk.#.ffn_down"),
];

/// The sizes that most of transformers' models name alike.
pub(super) const SIZES: Names = &[
    ("num_hidden_layers", "block_count"),
    ("max_position_embeddings", "context_length"),
    ("hidden_size", "embedding_length"),
    ("intermediate_size", "feed_forward_length"),
    ("num_attention_heads", "attention.head_count"),
    ("num_key_value_heads", "attention.head_count_kv"),
    ("vocab_size", "vocab_size"),
];

pub(super) fn import(import: &mut Import) -> Result<()> {
    import.config.expect("hidden_act", &["silu", "swish"])?;
    let defaults = json!({"rms_norm_eps": 1e-6, "max_position_embeddings": 2048});
    import.config.default_to(defaults);
    experts::import(import)?;
    import_decoder(import)
}

/// All of the import that does not depend on the activation.
pub(super) fn import_decoder(import: &mut Import) -> Result<()> {
    import.copy::<u32>(SIZES)?;
    import.copy::<f64>(&[("rms_norm_eps", "attention.layer_norm_rms_epsilon")])?;
    import.rename(NAMES);
    import.tie()?;
    import_window(import)?;

    let config = &import.config;
    let heads: NonZeroU32 = config.require("num_attention_heads")?;
    let size = config.require::<u32>("hidden_size")? / heads;
    let size = config.get("head_dim")?.unwrap_or(size) as usize;
    import.set("attention.key_length", size);
    import.set("attention.value_length", size);
    let turned = rope::import(import, size)?;
    if turned == 0 || turned > size || turned % 2 == 1 {
        let reason = format!("RoPE cannot turn {turned} elements of a head of {size}");
        return Err(Error::Invalid(reason));
    }
    if pairing(import.name) == Pairing::Adjacent {
        import.change(&["attn_q.", "attn_k."], |rows| {
            interleave(rows, size, turned)
        });
    }
    Ok(())
}

fn import_window(import: &mut Import) -> Result<()> {
    let config = import.config.clone();
    let qwen = import.name.starts_with("qwen");
    if !config.get("use_sliding_window")?.unwrap_or(!qwen) {
        return Ok(());
    }
    let pattern = "attention.sliding_window_pattern";
    import.copy::<u32>(&[
        ("sliding_window", "attention.sliding_window"),
        ("sliding_window_pattern", pattern),
    ])?;
    if let Some(kinds) = config.get::<Vec<String>>("layer_types")? {
        let slides = kinds.iter().map(|kind| kind == "sliding_attention");
        import.set(pattern, slides.collect::<Vec<_>>());
    } else if let Some(first) = config.get::<u16>("max_window_layers")? {
        let slides = (0..config.require("num_hidden_layers")?).map(|layer: u16| layer >= first);
        import.set(pattern, slides.collect::<Vec<_>>());
    }
    Ok(())
}

/// Moves the rows of each head so that those that RoPE turns together are neighbours.
fn interleave(rows: Stored, size: usize, turned: usize) -> Stored {
    let width = rows.ty.shape.get(1).map_or(1, |dim| dim.bound.max(1));
    rows.clone().derive(rows.ty, move |values| {
        let mut moved = values.clone();
        let head = size.saturating_mul(width);
        for (to, from) in moved.chunks_exact_mut(head).zip(values.chunks(head)) {
            for (row, to) in to.chunks_exact_mut(width).take(turned).enumerate() {
                to.copy_from_slice(&from[(row % 2 * turned + row) / 2 * width..][..width]);
            }
        }
        moved
    })
}
