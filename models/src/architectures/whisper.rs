//! Whisper: an encoder of spectrograms, and a decoder that attends to it. Both have GPT-2's layers.

use tensorkiln_ir::language::{LOGITS, Limits};
use tensorkiln_ir::{DType, Tensor, Type, Window};

use super::gpt2::{attention, feed_forward};
use crate::blocks::{Cache, Heads, Scope, Step, convolution};
use crate::folder::{Import, Names};
use crate::speech::{ENCODED, MEL};
use crate::{Error, Result};

const EPSILON: f64 = 1e-5;

pub(crate) fn encoder(w: &Scope<'_, '_>) -> Result<()> {
    let w = &w.within("encoder");
    let shape = [2 * w.size("frame_count")?, w.size("band_count")?];
    let mut x = w.builder.input(MEL, Type::new(DType::F32, shape));
    for (name, stride) in [("conv1", 1), ("conv2", 2)] {
        x = convolution::convolve(w, name, x, Window::new(&[3], stride, 1)).gelu();
    }
    x = x + w.get("embed_positions");
    let cache = Cache::whole(w.builder, x.dim(0), x.dim(0), false);
    for w in &w.numbered("blk") {
        x = x + attention(w, &cache, x, EPSILON)?;
        x = x + feed_forward(w, x, EPSILON, Tensor::gelu);
    }
    w.builder
        .output(ENCODED, w.layer_norm("layer_norm", x, EPSILON));
    Ok(())
}

pub(crate) fn decoder(w: &Scope<'_, '_>, limits: &Limits) -> Result<()> {
    let step = Step::new(w.builder, limits, false);
    let frames = w.builder.symbol("frames", w.size("frame_count")?);
    let shape = [frames, w.size("embedding_length")?.into()];
    let encoded = w.builder.input(ENCODED, Type::new(DType::F32, shape));
    let heard = Cache::whole(w.builder, frames, step.tokens.dim(0), true);

    let table = w.get("token_embd");
    let mut x = table.gather(step.tokens) + step.place(w.get("position_embd"))?;
    for w in &w.layers()? {
        x = x + attention(w, &step.cache, x, EPSILON)?;
        let (cross, heads) = (&w.within("cross"), Heads::read(w, 0)?);
        let [queries, ..] = heads.project(cross, cross.layer_norm("attn_norm", x, EPSILON));
        let [_, keys, values] = heads.project(cross, encoded);
        let attended = heard.attend(cross, [queries, keys, values], heads.attention);
        x = step.narrow(w, x + cross.linear("attn_output", attended));
        x = x + feed_forward(w, x, EPSILON, Tensor::gelu);
    }
    let logits = w.layer_norm("output_norm", x, EPSILON).matmul(table);
    w.builder.output(LOGITS, logits);
    Ok(())
}

const NAMES: Names = &[
    ("decoder.embed_tokens", "token_embd"),
    ("decoder.embed_positions", "position_embd"),
    ("decoder.layer_norm", "output_norm"),
    ("proj_out", "output"),
];

const ATTENTION: Names = &[
    ("_layer_norm", "attn_norm"),
    (".q_proj", "attn_q"),
    (".k_proj", "attn_k"),
    (".v_proj", "attn_v"),
    (".out_proj", "attn_output"),
];
const FEED_FORWARD: Names = &[
    ("final_layer_norm", "ffn_norm"),
    ("fc1", "ffn_up"),
    ("fc2", "ffn_down"),
];
/// The start of the old names, that of the new ones, and their ends.
const MODULES: [(&str, &str, Names); 5] = [
    ("encoder.layers.#.self_attn", "encoder.blk.#.", ATTENTION),
    ("encoder.layers.#.", "encoder.blk.#.", FEED_FORWARD),
    ("decoder.layers.#.self_attn", "blk.#.", ATTENTION),
    ("decoder.layers.#.encoder_attn", "blk.#.cross.", ATTENTION),
    ("decoder.layers.#.", "blk.#.", FEED_FORWARD),
];

pub(super) fn import(import: &mut Import) -> Result<()> {
    let config = &mut import.config;
    config.expect("activation_function", &["gelu"])?;
    config.default_to(serde_json::json!({"tie_word_embeddings": true}));
    let heads: usize = config.require("encoder_attention_heads")?;
    if config.require::<usize>("decoder_attention_heads")? != heads {
        return Err(Error::Unsupported("Whisper with two sizes of head".into()));
    }
    import.set("attention.head_count", heads);
    import.copy::<u32>(&[
        ("decoder_layers", "block_count"),
        ("max_target_positions", "context_length"),
        ("d_model", "embedding_length"),
        ("max_source_positions", "frame_count"),
        ("num_mel_bins", "band_count"),
    ])?;
    import.rename(NAMES);
    for (from, to, modules) in MODULES {
        for (old, new) in modules {
            import.rename(&[(&format!("{from}{old}"), &format!("{to}{new}"))]);
        }
    }
    import.change(&["encoder.conv"], convolution::flatten);
    import.tie()
}
