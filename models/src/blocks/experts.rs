//! A mixture of experts: a router picks a few gated networks for each token.

use std::collections::BTreeMap;
use std::ops::Add;

use tensorkiln_ir::{DType, Derived, Function, Reducer, Tensor};

use super::Scope;
use crate::folder::Import;
use crate::{Error, Result, Stored};

/// The values of the setting `expert_gating_func`.
pub(crate) const SOFTMAX: u32 = 1;
pub(crate) const SIGMOID: u32 = 2;

/// A layer's gated network with SiLU or, if it has a router, the weighted sum of its experts'.
pub(crate) fn feed_forward<'g>(w: &Scope<'_, 'g>, x: Tensor<'g>) -> Result<Tensor<'g>> {
    if !w.has("ffn_gate_inp") {
        return Ok(w.gated(x, Tensor::silu));
    }
    let logits = w.linear("ffn_gate_inp", x);
    let (chosen, shares) = route(w, logits)?;
    let linear = |name: &str, x: Tensor<'g>| match w.get(name) {
        stack if stack.dim(0) == logits.width() => x.expert_matmul(stack, chosen),
        _ => (w.builder).fail(format!("`{}{name}` lacks some experts", w.prefix)),
    };
    let row = x.unsqueeze(1);
    let hidden = linear("ffn_gate_exps", row).silu() * linear("ffn_up_exps", row);
    let results = linear("ffn_down_exps", hidden) * shares.unsqueeze(2);
    // Unlike a reduction, a sum of slices fuses into whatever reads it.
    let result = |index| results.slice(1, index, 1).join_heads();
    let sum = (1..chosen.width().bound)
        .map(result)
        .fold(result(0), Add::add);
    if !w.has("ffn_up_shexp") {
        return Ok(sum);
    }
    let hidden = w.linear("ffn_gate_shexp", x).silu() * w.linear("ffn_up_shexp", x);
    Ok(sum + w.linear("ffn_down_shexp", hidden))
}

/// The experts of each token, and their shares of its result.
fn route<'g>(w: &Scope<'_, 'g>, logits: Tensor<'g>) -> Result<(Tensor<'g>, Tensor<'g>)> {
    let softmax = match w.setting("expert_gating_func")?.unwrap_or(SOFTMAX) {
        function @ (SOFTMAX | SIGMOID) => function == SOFTMAX,
        other => return Err(Error::Unsupported(format!("the gating function {other}"))),
    };
    let scores = if softmax {
        logits.softmax()
    } else {
        logits.sigmoid()
    };
    let mut ranked = match w.optional("exp_probs_b.bias") {
        Some(bias) => scores + bias,
        // The logits are in the scores' order, and are ready sooner.
        None if softmax => logits,
        None => scores,
    };
    if let Some(groups @ 2..) = w.setting::<usize>("expert_group_count")? {
        // Only the best groups are open. One is judged by its best expert, or by its best two.
        let grouped = ranked.heads(ranked.width().bound / groups);
        let best = picked(grouped, top(grouped, if softmax { 1 } else { 2 }));
        let open = top(
            best.reduce(Reducer::Sum).join_heads(),
            w.size("expert_group_used_count")?,
        );
        let numbers = w.builder.iota(groups).unsqueeze(1);
        let open = numbers
            .map(Function::Equal, &[open.unsqueeze(1)])
            .cast(DType::F32);
        let open = open.reduce(Reducer::Max).cast(DType::I32);
        ranked = open
            .select(grouped, grouped.scalar(f64::NEG_INFINITY))
            .join_heads();
    }
    let chosen = top(ranked, w.size("expert_used_count")?);
    let shares = picked(scores, chosen);
    let shares = match w
        .setting("expert_weights_norm")?
        .unwrap_or(w.architecture != "deepseek2")
    {
        true if softmax => picked(logits, chosen).softmax(),
        true => shares / (shares.reduce(Reducer::Sum) + 1e-20),
        false => shares,
    };
    let scale = w
        .setting("expert_weights_scale")?
        .filter(|&scale: &f64| scale != 0.0);
    Ok((chosen, scale.map_or(shares, |scale| shares * scale)))
}

fn top(values: Tensor<'_>, k: usize) -> Tensor<'_> {
    values.apply(Derived::TopK { k })
}

/// The elements of each row of `values` that the same row of `indices` names.
fn picked<'g>(values: Tensor<'g>, indices: Tensor<'g>) -> Tensor<'g> {
    let (rank, places) = (values.shape().len(), values.builder().iota(values.width()));
    let here = places.map(Function::Equal, &[indices.unsqueeze(rank)]);
    let row = values.unsqueeze(rank.saturating_sub(1));
    let masked = here.select(row, row.scalar(f64::NEG_INFINITY));
    masked.reduce(Reducer::Max).join_heads()
}

/// Each matrix of an expert: its name in GGUF, then Qwen's and Mixtral's.
const MATRICES: [[&str; 3]; 3] = [
    ["ffn_gate_exps", "gate_proj", "w1"],
    ["ffn_down_exps", "down_proj", "w2"],
    ["ffn_up_exps", "up_proj", "w3"],
];

/// Stacks each layer's experts, which checkpoints hold one by one.
pub(crate) fn import(import: &mut Import) -> Result<()> {
    import.copy::<u32>(&[
        ("num_local_experts", "expert_count"),
        ("n_routed_experts", "expert_count"),
        ("num_experts", "expert_count"),
        ("num_experts_per_tok", "expert_used_count"),
        ("moe_intermediate_size", "expert_feed_forward_length"),
    ])?;
    if import.name == "qwen3moe" && import.config.get("norm_topk_prob")? != Some(true) {
        import.set("expert_weights_norm", false);
    }
    import.rename(&[
        ("layers.#.mlp.gate", "blk.#.ffn_gate_inp"),
        ("layers.#.block_sparse_moe.gate", "blk.#.ffn_gate_inp"),
    ]);
    let place = |name: &str| match name.split('.').collect::<Vec<_>>()[..] {
        ["layers", layer, _, "experts", expert, matrix, "weight"] => {
            let [stack, ..] = MATRICES.iter().find(|names| names.contains(&matrix))?;
            Some((format!("blk.{layer}.{stack}.weight"), expert.parse().ok()?))
        }
        _ => None,
    };
    let mut stacks: BTreeMap<String, BTreeMap<u32, Stored>> = BTreeMap::new();
    let tensors = &mut import.gguf.tensors.0;
    for (name, stored) in std::mem::take(tensors) {
        match place(&name) {
            Some((stack, expert)) => stacks.entry(stack).or_default().insert(expert, stored),
            None => tensors.insert(name, stored),
        };
    }
    for (name, experts) in stacks {
        let stacked = Stored::stack(experts.into_values().collect());
        let differ = || Error::Invalid(format!("the experts of `{name}` differ in type"));
        tensors.insert(name.clone(), stacked.ok_or_else(differ)?);
    }
    Ok(())
}
