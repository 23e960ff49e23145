//! Feed-forward networks, and mixtures of experts, in which a router picks a few for each token.

use std::collections::BTreeMap;
use std::ops::Add;

use tensorkiln_ir::{DType, Derived, Function, Reducer, Tensor};

use super::Scope;
use crate::folder::Import;
use crate::{Error, Result, Stored};

/// The values of the setting `expert_gating_func`.
pub(crate) const SOFTMAX: u32 = 1;
pub(crate) const SIGMOID: u32 = 2;

/// Gives the `"gate"` or the `"up"` projection of a feed-forward network's input.
pub(crate) type Project<'p, 'g> = &'p dyn Fn(&str) -> Tensor<'g>;
/// Makes a feed-forward network's hidden values from its projections.
pub(crate) type Activation = for<'g> fn(Project<'_, 'g>) -> Tensor<'g>;

pub(crate) fn swiglu<'g>(project: Project<'_, 'g>) -> Tensor<'g> {
    project("gate").silu() * project("up")
}

/// A layer's feed-forward network or, if it has a router, the weighted sum of its experts'.
pub(crate) fn feed_forward<'g>(
    w: &Scope<'_, 'g>,
    x: Tensor<'g>,
    activation: Activation,
) -> Result<Tensor<'g>> {
    let dense = |suffix| network(w, suffix, x, &|name, x| w.linear(name, x), activation);
    if !w.has("ffn_gate_inp") {
        return Ok(dense(""));
    }
    let logits = w.linear("ffn_gate_inp", x);
    let (chosen, shares) = route(w, logits)?;
    let linear = |name: &str, x: Tensor<'g>| {
        let y = match w.get(name) {
            stack if stack.dim(0) == logits.width() => x.expert_matmul(stack, chosen),
            _ => (w.builder).fail(format!("`{}{name}` lacks some experts", w.prefix)),
        };
        let y = (w.factor(name)).map_or(y, |factors| y * factors.gather(chosen).unsqueeze(2));
        // With a third axis the biases are read in place, where a matrix would be looked up first.
        let biases = w.optional(&format!("{name}.bias"));
        biases.map_or(y, |biases| {
            y + biases.unsqueeze(1).gather(chosen).join_heads()
        })
    };
    let latent = |name, x| if w.has(name) { w.linear(name, x) } else { x };
    let row = latent("ffn_latent_down", x).unsqueeze(1);
    let results = network(w, "_exps", row, &linear, activation) * shares.unsqueeze(2);
    // Unlike a reduction, a sum of slices fuses into whatever reads it.
    let result = |index| results.slice(1, index, 1).join_heads();
    let sum = (1..chosen.width().bound)
        .map(result)
        .fold(result(0), Add::add);
    let sum = latent("ffn_latent_up", sum);
    if !w.has("ffn_up_shexp") {
        return Ok(sum);
    }
    let shared = dense("_shexp");
    Ok(match w.optional("ffn_gate_inp_shexp.weight") {
        Some(gate) => sum + shared * x.matmul(gate.reshape([1.into(), x.width()])).sigmoid(),
        None => sum + shared,
    })
}

/// The network whose matrices' names end in `suffix`. One of twice the size is gate and up in one.
fn network<'g>(
    w: &Scope<'_, 'g>,
    suffix: &str,
    x: Tensor<'g>,
    linear: &dyn Fn(&str, Tensor<'g>) -> Tensor<'g>,
    activation: Activation,
) -> Tensor<'g> {
    let name = |part: &str| format!("ffn_{part}{suffix}");
    let (size, axis) = (
        w.get(&name("down")).width().bound,
        x.shape().len().saturating_sub(1),
    );
    let doubled =
        |name: &String| w.has(name) && w.get(name).dim(axis.saturating_sub(1)).bound == 2 * size;
    let both = ["gate_up", "up"].map(name).into_iter().find(doubled);
    let both = both.map(|name| linear(&name, x));
    let project = |part: &str| match both {
        Some(both) => both.slice(axis, usize::from(part == "up") * size, size),
        None => linear(&name(part), x),
    };
    linear(&name("down"), activation(&project))
}

/// The experts of each token, and their shares of its result.
fn route<'g>(w: &Scope<'_, 'g>, logits: Tensor<'g>) -> Result<(Tensor<'g>, Tensor<'g>)> {
    let usual = if w.architecture.starts_with("nemotron") {
        SIGMOID
    } else {
        SOFTMAX
    };
    let softmax = match w.setting("expert_gating_func")?.unwrap_or(usual) {
        function @ (SOFTMAX | SIGMOID) => function == SOFTMAX,
        other => return Err(Error::Unsupported(format!("the gating function {other}"))),
    };
    let scores = if softmax {
        logits.softmax()
    } else {
        logits.sigmoid()
    };
    let groups = w.setting("expert_group_count")?.unwrap_or(1usize);
    let mut ranked = match w.optional("exp_probs_b.bias") {
        Some(bias) => scores + bias,
        // The logits are in the scores' order, and are ready sooner.
        None if softmax && groups < 2 => logits,
        None => scores,
    };
    if groups > 1 {
        // Only the best groups are open. One is judged by its best expert, or by its best two.
        let grouped = ranked.heads(ranked.width().bound / groups);
        let alone = softmax && w.architecture == "deepseek2";
        let best = picked(grouped, top(grouped, if alone { 1 } else { 2 }));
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

/// Stacks each layer's experts, which most checkpoints hold one by one.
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
        (
            "layers.#.mlp.experts.gate_up_proj",
            "blk.#.ffn_gate_up_exps.weight",
        ),
        (
            "layers.#.mlp.experts.down_proj",
            "blk.#.ffn_down_exps.weight",
        ),
        (
            "layers.#.mlp.shared_expert.gate_proj",
            "blk.#.ffn_gate_shexp",
        ),
        ("layers.#.mlp.shared_expert.up_proj", "blk.#.ffn_up_shexp"),
        (
            "layers.#.mlp.shared_expert.down_proj",
            "blk.#.ffn_down_shexp",
        ),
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
