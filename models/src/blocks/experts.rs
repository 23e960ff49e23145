//! A mixture of experts: a router picks a few gated networks for each token.

use std::collections::BTreeMap;

use tensorkiln_ir::{Derived, Function, Reducer, Tensor};

use super::Scope;
use crate::folder::Import;
use crate::{Error, Result, Stored};

/// The experts' results for `x`, weighted by the router.
pub(crate) fn mixture<'g>(w: &Scope<'_, 'g>, x: Tensor<'g>) -> Result<Tensor<'g>> {
    let (logits, k) = (w.linear("ffn_gate_inp", x), w.size("expert_used_count")?);
    if k > logits.width().bound {
        return Err(Error::Invalid(format!(
            "the router cannot pick {k} experts"
        )));
    }
    let chosen = logits.apply(Derived::TopK { k });
    let experts = w.builder.iota(logits.width());
    let here = experts.map(Function::Equal, &[chosen.unsqueeze(2)]);
    let of_chosen = |scores: Tensor<'g>| {
        let masked = here.select(scores.unsqueeze(1), x.scalar(f64::NEG_INFINITY));
        masked.reduce(Reducer::Max).join_heads()
    };
    let shares = match w.setting("expert_weights_norm")? {
        Some(false) => of_chosen(logits.softmax()),
        _ => of_chosen(logits).softmax(),
    };

    let x = x.unsqueeze(1);
    let linear = |name: &str, x: Tensor<'g>| match w.get(name) {
        stack if stack.dim(0) == logits.width() => x.expert_matmul(stack, chosen),
        _ => (w.builder).fail(format!("`{}{name}` lacks some experts", w.prefix)),
    };
    let hidden = linear("ffn_gate_exps", x).silu() * linear("ffn_up_exps", x);
    let results = linear("ffn_down_exps", hidden) * shares.unsqueeze(2);
    // Unlike a reduction, a sum of slices fuses into whatever reads it.
    let result = |index| results.slice(1, index, 1).join_heads();
    Ok((1..k).map(result).fold(result(0), |sum, next| sum + next))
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
