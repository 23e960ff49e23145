//! gpt-oss: attention with sinks, in which every other layer has a window, and experts in MXFP4.

use serde_json::json;
use tensorkiln_ir::{DType, Derived, Pairing, Tensor, Type};

use crate::blocks::experts::{self, Project};
use crate::blocks::{Heads, Rope, Scope, Step};
use crate::folder::{Import, Names};
use crate::{Error, Result, Stored};

pub(super) fn layers<'g>(w: &Scope<'_, 'g>, step: &Step<'g>) -> Result<Tensor<'g>> {
    let epsilon = w.require("attention.layer_norm_rms_epsilon")?;
    let rope = Rope::read(w, step, Pairing::Halves, Heads::read(w, 2)?.size)?;
    let mut x = w.get("token_embd").gather(step.tokens);
    for w in &w.layers()? {
        let heads = Heads::read(w, 2)?;
        let [q, k, v] = heads.project(w, w.rms_norm("attn_norm", x, epsilon));
        let attended = step
            .cache
            .attend(w, [rope.turn(q), rope.turn(k), v], heads.attention);
        x = step.narrow(w, x + w.linear("attn_output", attended));
        let h = w.rms_norm("post_attention_norm", x, epsilon);
        x = x + experts::feed_forward(w, h, clamped)?;
    }
    Ok(w.rms_norm("output_norm", x, epsilon))
}

fn clamped<'g>(project: Project<'_, 'g>) -> Tensor<'g> {
    let gate = project("gate").at_most(7.0).apply(Derived::GeluQuick);
    gate * (project("up").at_most(7.0).at_least(-7.0) + 1.0)
}

#[rustfmt::skip]
const NAMES: Names = &[
    ("layers.#.post_attention_layernorm", "blk.#.post_attention_norm"),
    ("layers.#.self_attn.sinks", "blk.#.attn_sinks.weight"),
    ("layers.#.mlp.router", "blk.#.ffn_gate_inp"),
    ("layers.#.mlp.experts.down_proj_bias", "blk.#.ffn_down_exps.bias"),
];

pub(super) fn import(import: &mut Import) -> Result<()> {
    for layer in 0..import.config.require::<u16>("num_hidden_layers")? {
        let tensors = &mut import.gguf.tensors.0;
        let mut take =
            |name: &str| tensors.shift_remove(&format!("layers.{layer}.mlp.experts.{name}"));
        let bias = take("gate_up_proj_bias");
        let [both, down] = ["gate_up_proj", "down_proj"].map(|name| {
            match take(&format!("{name}_blocks")).zip(take(&format!("{name}_scales"))) {
                Some((codes, scales)) => mxfp4(codes, scales),
                None => take(name).map(Stored::transposed),
            }
        });
        let damaged = || {
            Error::Invalid(format!(
                "the experts of layer {layer} are missing or damaged"
            ))
        };
        let mut add = |name: &str, stored: Option<Stored>| {
            tensors.insert(
                format!("blk.{layer}.ffn_{name}"),
                stored.ok_or_else(damaged)?,
            );
            Ok::<_, Error>(())
        };
        add("down_exps.weight", down)?;
        // The rows of the gate and of its values take turns.
        for (kind, stored) in [("weight", both), ("bias", bias)] {
            for (first, name) in ["gate", "up"].into_iter().enumerate() {
                let rows = |count| (first..count).step_by(2).collect();
                let half = stored.clone().and_then(|stored| stored.picked(1, rows));
                add(&format!("{name}_exps.{kind}"), half)?;
            }
        }
    }
    import
        .config
        .default_to(json!({"head_dim": 64, "rope_theta": 150_000.0}));
    import.copy::<u32>(&[("intermediate_size", "expert_feed_forward_length")])?;
    import.rename(NAMES);
    super::llama::import(import)
}

/// GGML's blocks, from the checkpoint's: a byte there holds the codes of two neighbours, and in
/// GGML those of weights 16 apart.
fn mxfp4(codes: Stored, scales: Stored) -> Option<Stored> {
    let [experts, rows, blocks, 4] = codes.ty.bounds()[..] else {
        return None;
    };
    let ty = Type::new("mxfp4".parse::<DType>().ok()?, [experts, rows, 32 * blocks]);
    (16 * scales.ty.bytes() == codes.ty.bytes()).then(|| {
        Stored::lazy(ty, move || {
            let block = |(pairs, &scale): (&[u8; 16], &u8)| {
                let code = |at: usize| (pairs[at / 2] >> (at % 2 * 4)) & 15;
                let mut block = [scale; 17];
                (0..16).for_each(|at| block[at + 1] = code(at) | code(at + 16) << 4);
                block
            };
            let blocks = codes.bytes().as_chunks().0.iter().zip(scales.bytes());
            let bytes = blocks.flat_map(block).collect();
            codes.release();
            bytes
        })
    })
}
