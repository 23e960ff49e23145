//! What Mamba and the gated delta net share: a short convolution, and steps that set the decay.

use tensorkiln_ir::{Derived, Rule, Tensor};

use super::{Scope, Step};
use crate::Stored;
use crate::folder::Import;

/// A layer's width inside, the rows of a head's state, its heads, and the groups that share keys.
pub(crate) fn sizes(w: &Scope<'_, '_>) -> crate::Result<[usize; 4]> {
    let [inner, size, heads, groups] =
        ["inner_size", "state_size", "time_step_rank", "group_count"]
            .map(|key| w.size(&format!("ssm.{key}")));
    Ok([inner?, size?, heads?, groups?])
}

/// Neighbouring runs of the last axis of `x`, which must be all of it.
#[track_caller]
pub(crate) fn split<const N: usize>(x: Tensor<'_>, sizes: [usize; N]) -> [Tensor<'_>; N] {
    let x = x.reshape_last(1, &[sizes.iter().sum()]);
    let (axis, mut end) = (x.shape().len().saturating_sub(1), 0);
    sizes.map(|size| {
        end += size;
        x.slice(axis, end - size, size)
    })
}

/// The SiLU of each channel's causal convolution, in runs of these sizes.
pub(crate) fn convolve<'g, const N: usize>(
    w: &Scope<'_, 'g>,
    step: &Step<'g>,
    x: Tensor<'g>,
    sizes: [usize; N],
) -> [Tensor<'g>; N] {
    let filters = w.get("ssm_conv1d");
    let operands = [x.unsqueeze(1), filters.unsqueeze(0)];
    let sums = step.recur(w, "window", Rule::Convolution, filters.width(), &operands);
    let sums = split(sums.join_heads(), sizes);
    // Each run is finished apart, so that it fuses with its own reader.
    let biases = w.optional("ssm_conv1d.bias").map(|bias| split(bias, sizes));
    std::array::from_fn(|run| biases.map_or(sums[run], |all| sums[run] + all[run]).silu())
}

/// From a number for each head `[tokens, heads]`: its step and its decay, `[tokens, heads, 1]`.
pub(crate) fn steps_and_decays<'g>(w: &Scope<'_, 'g>, x: Tensor<'g>) -> [Tensor<'g>; 2] {
    let steps = (x + w.tensor("ssm_dt.bias")).apply(Derived::Softplus);
    let decays = (steps * w.tensor("ssm_a").reshape([x.width()])).exp();
    [steps, decays].map(|x| x.unsqueeze(2))
}

/// Restates the filters, and the rates, of which checkpoints hold the logarithms.
pub(crate) fn import(import: &mut Import) {
    import.change(&["ssm_conv1d.weight"], Stored::squeezed);
    import.change(&["ssm_a."], |stored| stored.mapped_by(|value| -value.exp()));
}
