//! The vision transformer: GPT-2's layers over the patches of an image, all of which see each other.

use serde_json::json;
use tensorkiln_ir::{Tensor, Window};

use super::gpt2::{attention, feed_forward};
use crate::Result;
use crate::blocks::{Cache, Scope, convolution};
use crate::folder::{Import, Names};

pub(super) fn logits<'g>(w: &Scope<'_, 'g>, pixels: Tensor<'g>) -> Result<Tensor<'g>> {
    let (epsilon, size) = (
        w.require("attention.layer_norm_epsilon")?,
        w.size("patch_size")?,
    );
    let window = Window::new(&[size, size], size, 0);
    let patches = convolution::convolve(w, "patch_embd", pixels, window);
    let rows = |x: Tensor<'g>| x.reshape([x.ty().count() / x.width().bound, x.width().bound]);
    let x = rows(w.tensor("embeddings.cls_token")).concat(rows(patches), 0);
    let mut x = x + rows(w.tensor("embeddings.position_embeddings"));
    let cache = Cache::whole(w.builder, x.dim(0), x.dim(0), false);
    let layers = w.layers()?;
    for w in &layers {
        x = x + attention(w, &cache, x, epsilon)?;
        if w.layer + 1 == layers.len() {
            x = x.slice(0, 0, 1);
        }
        x = x + feed_forward(w, x, epsilon, Tensor::gelu);
    }
    Ok(w.linear("classifier", w.layer_norm("layernorm", x, epsilon)))
}

#[rustfmt::skip]
const NAMES: Names = &[
    ("embeddings.patch_embeddings.projection", "patch_embd"),
    ("encoder.layer.#.layernorm_before", "blk.#.attn_norm"),
    ("encoder.layer.#.attention.attention.query", "blk.#.attn_q"),
    ("encoder.layer.#.attention.attention.key", "blk.#.attn_k"),
    ("encoder.layer.#.attention.attention.value", "blk.#.attn_v"),
    ("encoder.layer.#.attention.output.dense", "blk.#.attn_output"),
    ("encoder.layer.#.layernorm_after", "blk.#.ffn_norm"),
    ("encoder.layer.#.intermediate.dense", "blk.#.ffn_up"),
    ("encoder.layer.#.output.dense", "blk.#.ffn_down"),
];

pub(super) fn import(import: &mut Import) -> Result<()> {
    import.config.expect("hidden_act", &["gelu"])?;
    let defaults = json!({"patch_size": 16, "layer_norm_eps": 1e-12});
    import.config.default_to(defaults);
    import.copy::<u32>(super::llama::SIZES)?;
    import.copy::<u32>(&[("patch_size", "patch_size")])?;
    import.copy::<f64>(&[("layer_norm_eps", "attention.layer_norm_epsilon")])?;
    import.rename(NAMES);
    import.change(&["patch_embd"], convolution::flatten);
    Ok(())
}
