//! GPT-2: learned positions, layer norms, and a feed-forward network without a gate.

use tensorkiln_ir::Tensor;

use crate::blocks::{Cache, Heads, Scope, Step};
use crate::folder::{Import, Names};
use crate::{Error, Result, Stored};

pub(super) fn layers<'g>(w: &Scope<'_, 'g>, step: &Step<'g>) -> Result<Tensor<'g>> {
    let epsilon = w.require("attention.layer_norm_epsilon")?;
    let mut x = w.get("token_embd").gather(step.tokens) + step.place(w.get("position_embd"))?;
    for w in &w.layers()? {
        x = step.narrow(w, x + attention(w, &step.cache, x, epsilon)?);
        x = x + feed_forward(w, x, epsilon, Tensor::gelu_tanh);
    }
    Ok(w.layer_norm("output_norm", x, epsilon))
}

/// What the first half of a layer adds to `x`.
pub(super) fn attention<'g>(
    w: &Scope<'_, 'g>,
    cache: &Cache<'g>,
    x: Tensor<'g>,
    epsilon: f64,
) -> Result<Tensor<'g>> {
    let heads = Heads::read(w, 0)?;
    let projected = heads.project(w, w.layer_norm("attn_norm", x, epsilon));
    Ok(w.linear("attn_output", cache.attend(w, projected, heads.attention)))
}

/// What the second half adds.
pub(super) fn feed_forward<'g>(
    w: &Scope<'_, 'g>,
    x: Tensor<'g>,
    epsilon: f64,
    activation: fn(Tensor<'g>) -> Tensor<'g>,
) -> Tensor<'g> {
    let h = w.linear("ffn_up", w.layer_norm("ffn_norm", x, epsilon));
    w.linear("ffn_down", activation(h))
}

const NAMES: Names = &[
    ("wte", "token_embd"),
    ("wpe", "position_embd"),
    ("ln_f", "output_norm"),
    ("lm_head", "output"),
    ("h.#.attn", ""),
    ("h.#.ln_1", "blk.#.attn_norm"),
    ("h.#.attn.c_attn", "blk.#.attn_qkv"),
    ("h.#.attn.c_proj", "blk.#.attn_output"),
    ("h.#.ln_2", "blk.#.ffn_norm"),
    ("h.#.mlp.c_fc", "blk.#.ffn_up"),
    ("h.#.mlp.c_proj", "blk.#.ffn_down"),
];

pub(super) fn import(import: &mut Import) -> Result<()> {
    let config = &import.config;
    config.expect("activation_function", &["gelu_new", "gelu_pytorch_tanh"])?;
    if config.get("scale_attn_by_inverse_layer_idx")? == Some(true)
        || config.get("scale_attn_weights")? == Some(false)
    {
        return Err(Error::Unsupported("GPT-2 with rescaled attention".into()));
    }
    let usual = 4 * config.require::<u32>("n_embd")? as usize;
    import.set("feed_forward_length", usual);
    import.copy::<u32>(&[
        ("n_layer", "block_count"),
        ("n_positions", "context_length"),
        ("n_embd", "embedding_length"),
        ("n_inner", "feed_forward_length"),
        ("n_head", "attention.head_count"),
        ("vocab_size", "vocab_size"),
    ])?;
    import.copy::<f64>(&[("layer_norm_epsilon", "attention.layer_norm_epsilon")])?;
    import.rename(NAMES);
    // Its checkpoints hold each matrix with its inputs first.
    import.change(
        &["attn_qkv", "attn_output", "ffn_up", "ffn_down"],
        Stored::transposed,
    );
    import.tie()
}
