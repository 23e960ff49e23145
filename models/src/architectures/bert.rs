//! BERT: each token attends to its whole text, and norms follow the residuals.

use tensorkiln_ir::Tensor;

use crate::Result;
use crate::blocks::{Heads, Scope, Step};
use crate::folder::{Import, Names};

pub(super) fn layers<'g>(w: &Scope<'_, 'g>, step: &Step<'g>) -> Result<Tensor<'g>> {
    let epsilon = w.require("attention.layer_norm_epsilon")?;
    let x = w.get("token_embd").gather(step.tokens) + step.place(w.get("position_embd"))?;
    let first_segment = w.get("token_types").slice(0, 0, 1);
    let mut x = w.layer_norm("token_embd_norm", x + first_segment, epsilon);
    for w in &w.layers()? {
        let heads = Heads::read(w, 0)?;
        let attended = step.cache.attend(w, heads.project(w, x), heads.attention);
        let h = w.linear("attn_output", attended);
        x = w.layer_norm("attn_output_norm", x + h, epsilon);
        let h = w.linear("ffn_down", w.linear("ffn_up", x).gelu());
        x = w.layer_norm("layer_output_norm", x + h, epsilon);
    }
    Ok(x)
}

#[rustfmt::skip]
const NAMES: Names = &[
    ("embeddings.word_embeddings", "token_embd"),
    ("embeddings.position_embeddings", "position_embd"),
    ("embeddings.token_type_embeddings", "token_types"),
    ("embeddings.LayerNorm", "token_embd_norm"),
    ("encoder.layer.#.attention.self.query", "blk.#.attn_q"),
    ("encoder.layer.#.attention.self.key", "blk.#.attn_k"),
    ("encoder.layer.#.attention.self.value", "blk.#.attn_v"),
    ("encoder.layer.#.attention.output.dense", "blk.#.attn_output"),
    ("encoder.layer.#.attention.output.LayerNorm", "blk.#.attn_output_norm"),
    ("encoder.layer.#.intermediate.dense", "blk.#.ffn_up"),
    ("encoder.layer.#.output.dense", "blk.#.ffn_down"),
    ("encoder.layer.#.output.LayerNorm", "blk.#.layer_output_norm"),
];

pub(super) fn import(import: &mut Import) -> Result<()> {
    import.config.expect("hidden_act", &["gelu"])?;
    (import.config).expect("position_embedding_type", &["absolute"])?;
    import.copy::<u32>(super::llama::SIZES)?;
    import.copy::<f64>(&[("layer_norm_eps", "attention.layer_norm_epsilon")])?;
    import.set("attention.causal", false);
    let types: usize = import.config.get("type_vocab_size")?.unwrap_or(2);
    (import.gguf.metadata).set("tokenizer.ggml.token_type_count", types);
    import.rename(NAMES);
    let heads = ["pooler.", "cls.", "classifier."];
    let kept = |name: &String| !heads.iter().any(|head| name.starts_with(head));
    import.gguf.tensors.0.retain(|name, _| kept(name));
    Ok(())
}
