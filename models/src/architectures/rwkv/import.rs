//! Restates RWKV's own folders of RWKV-6, and those of flash-linear-attention for RWKV-7.

use serde_json::json;

use crate::architectures::llama::SIZES;
use crate::folder::{Import, Names};
use crate::{Error, Result, Stored};

#[rustfmt::skip]
const NAMES: Names = &[
    ("embeddings", "token_embd"),
    // RWKV-6.
    ("ln_out", "output_norm"),
    ("head", "output"),
    ("blocks.#.pre_ln", "token_embd_norm"),
    ("blocks.#.ln1", "blk.#.attn_norm"),
    ("blocks.#.ln2", "blk.#.attn_norm_2"),
    ("blocks.#.attention.time_maa_x", "blk.#.time_mix_lerp_x.weight"),
    ("blocks.#.attention.time_maa_w1", "blk.#.time_mix_w1.weight"),
    ("blocks.#.attention.time_maa_w2", "blk.#.time_mix_w2.weight"),
    ("blocks.#.attention.time_faaaa", "blk.#.time_mix_first.weight"),
    ("blocks.#.attention.time_decay", "blk.#.time_mix_decay.weight"),
    ("blocks.#.attention.time_decay_w1", "blk.#.time_mix_decay_w1.weight"),
    ("blocks.#.attention.time_decay_w2", "blk.#.time_mix_decay_w2.weight"),
    ("blocks.#.attention.key", "blk.#.time_mix_key"),
    ("blocks.#.attention.value", "blk.#.time_mix_value"),
    ("blocks.#.attention.receptance", "blk.#.time_mix_receptance"),
    ("blocks.#.attention.gate", "blk.#.time_mix_gate"),
    ("blocks.#.attention.ln_x", "blk.#.time_mix_ln"),
    ("blocks.#.attention.output", "blk.#.time_mix_output"),
    ("blocks.#.feed_forward.time_maa_k", "blk.#.channel_mix_lerp_k.weight"),
    ("blocks.#.feed_forward.time_maa_r", "blk.#.channel_mix_lerp_r.weight"),
    ("blocks.#.feed_forward.key", "blk.#.channel_mix_key"),
    ("blocks.#.feed_forward.value", "blk.#.channel_mix_value"),
    ("blocks.#.feed_forward.receptance", "blk.#.channel_mix_receptance"),
    // RWKV-7.
    ("norm", "output_norm"),
    ("lm_head", "output"),
    ("layers.#.pre_norm", "token_embd_norm"),
    ("layers.#.attn_norm", "blk.#.attn_norm"),
    ("layers.#.ffn_norm", "blk.#.attn_norm_2"),
    ("layers.#.attn.k_k", "blk.#.time_mix_k_k.weight"),
    ("layers.#.attn.k_a", "blk.#.time_mix_k_a.weight"),
    ("layers.#.attn.r_k", "blk.#.time_mix_r_k.weight"),
    ("layers.#.attn.k_proj", "blk.#.time_mix_key"),
    ("layers.#.attn.v_proj", "blk.#.time_mix_value"),
    ("layers.#.attn.r_proj", "blk.#.time_mix_receptance"),
    ("layers.#.attn.g_norm", "blk.#.time_mix_ln"),
    ("layers.#.attn.o_proj", "blk.#.time_mix_output"),
    ("layers.#.ffn.x_k", "blk.#.channel_mix_lerp_k.weight"),
    ("layers.#.ffn.key", "blk.#.channel_mix_key"),
    ("layers.#.ffn.value", "blk.#.channel_mix_value"),
];

pub(in crate::architectures) fn import(import: &mut Import) -> Result<()> {
    import
        .config
        .default_to(json!({"layer_norm_epsilon": 1e-5}));
    import.copy::<u32>(SIZES)?;
    import.copy::<u32>(&[
        ("head_size", "wkv.head_size"),
        ("head_dim", "wkv.head_size"),
    ])?;
    let epsilon = "attention.layer_norm_epsilon";
    import.copy::<f64>(&[("layer_norm_epsilon", epsilon), ("norm_eps", epsilon)])?;
    import.set("context_length", 1u32 << 20);
    import.set("attention.head_count", 0u32);
    import.set("attention.head_count_kv", 0u32);
    import.rename(NAMES);
    let sixth = import.name == "rwkv6";
    if sixth {
        import.change(&["_w1.", "_w2."], Stored::transposed);
        import.change(&["time_mix_decay."], Stored::squeezed);
    } else {
        import.change(&["_k_k.", "_k_a.", "_r_k."], |stored| {
            stored.with_rows(1).squeezed()
        });
    }

    let layers: u16 = import.config.require("num_hidden_layers")?;
    let tensors = &mut import.gguf.tensors.0;
    for layer in 0..layers {
        let (prefix, blends) = match sixth {
            true => (format!("blocks.{layer}.attention.time_maa_"), "wkvrg"),
            false => (format!("layers.{layer}.attn.x_"), "rwkvag"),
        };
        let blends = blends
            .chars()
            .map(|name| tensors.shift_remove(&format!("{prefix}{name}")));
        let missing = || Error::Invalid(format!("some `{prefix}` are missing or differ in type"));
        let blends = blends
            .collect::<Option<_>>()
            .and_then(Stored::stack)
            .ok_or_else(missing)?;
        let new = |name: &str| format!("blk.{layer}.time_mix_{name}.weight");
        tensors.insert(new("lerp_fused"), blends);
        for (old, part) in [("2.bias", 0), ("0.weight", 1), ("2.weight", 2)] {
            for name in ['w', 'a', 'v', 'g'] {
                let found =
                    tensors.shift_remove(&format!("layers.{layer}.attn.{name}_lora.lora.{old}"));
                tensors.extend(found.map(|stored| (new(&format!("{name}{part}")), stored)));
            }
            // GGUF wants these in the first layer too, where they have no effect.
            if let Some(filler) = tensors
                .get(&new(&format!("a{part}")))
                .filter(|_| layer == 0)
            {
                tensors.insert(new(&format!("v{part}")), filler.clone());
            }
        }
    }
    // A configuration may leave these sizes to a formula.
    let ranks: &[_] = match sixth {
        true => &[
            ("time_mix_w2", "time_mix_extra_dim"),
            ("time_mix_decay_w2", "time_decay_extra_dim"),
        ],
        false => &[
            ("time_mix_w2", "attention.decay_lora_rank"),
            ("time_mix_a2", "attention.iclr_lora_rank"),
            ("time_mix_v2", "attention.value_residual_mix_lora_rank"),
            ("time_mix_g2", "attention.gate_lora_rank"),
        ],
    };
    for (name, key) in ranks
        .iter()
        .chain(&[("channel_mix_value", "feed_forward_length")])
    {
        let name = format!("blk.{}.{name}.weight", layers.saturating_sub(1));
        let width = import
            .gguf
            .tensors
            .0
            .get(&name)
            .and_then(|stored| stored.ty.bounds().pop());
        import.set(key, width.unwrap_or(0));
    }
    import.tie()
}
