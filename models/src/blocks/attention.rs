//! The shape of a layer's attention.

use tensorkiln_ir::{Attention, Number, Tensor};

use super::Scope;
use crate::Result;

/// How many heads a layer has, how large they are, and what they see.
pub(crate) struct Heads {
    queries: usize,
    keys: usize,
    pub size: usize,
    value_size: usize,
    pub attention: Attention,
}

impl Heads {
    /// Reads the settings of the layer `w`. If the model has a sliding window and names no pattern,
    /// each `period`th layer sees everything, or none does if `period` is 0.
    pub fn read(w: &Scope<'_, '_>, period: usize) -> Result<Self> {
        let queries = w.size("attention.head_count")?;
        let size = w.size("embedding_length")? / queries;
        let size = w.size_or("attention.key_length", size)?;
        let pattern = "attention.sliding_window_pattern";
        let slides = match w.setting::<Vec<bool>>(pattern) {
            Ok(Some(layers)) => layers.get(w.layer) == Some(&true),
            _ => !(w.layer + 1).is_multiple_of(w.setting(pattern)?.unwrap_or(period)),
        };
        let window = w.setting("attention.sliding_window")?;
        let scale = w.setting("attention.scale")?;
        let cap = w.setting("attn_logit_softcapping")?;
        Ok(Heads {
            queries,
            keys: w.size_or("attention.head_count_kv", queries)?,
            size,
            value_size: w.size_or("attention.value_length", size)?,
            attention: Attention {
                scale: Number(scale.unwrap_or((size as f64).powf(-0.5))),
                window: window.filter(|&window| slides && window > 0),
                soft_cap: cap.filter(|&cap| cap > 0.0).map(Number),
                alibi: None,
            },
        })
    }

    /// The queries, keys and values of `x`, each `[tokens, heads, size]`.
    pub fn project<'g>(&self, w: &Scope<'_, 'g>, x: Tensor<'g>) -> [Tensor<'g>; 3] {
        let fused = w.has("attn_qkv").then(|| w.product("attn_qkv", x));
        let biases = w.optional("attn_qkv.bias");
        let mut start = 0;
        [
            ("attn_q", self.queries, self.size),
            ("attn_k", self.keys, self.size),
            ("attn_v", self.keys, self.value_size),
        ]
        .map(|(name, count, size)| {
            // Each takes its own biases, so that it fuses with its own reader.
            let part = fused.map(|fused| {
                let part = fused.slice(1, start, count * size);
                biases.map_or(part, |all| part + all.slice(0, start, count * size))
            });
            start += count * size;
            let part = part.unwrap_or_else(|| w.linear(name, x));
            part.reshape_last(1, &[count, size])
        })
    }
}
