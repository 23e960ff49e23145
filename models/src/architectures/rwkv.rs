//! RWKV-6 and RWKV-7. Each half of a layer reads blends of a token and the one before it.

mod import;

use tensorkiln_ir::{DType, Derived, Number, Reducer, Rule, Tensor, Type};

pub(super) use import::import;

use crate::Result;
use crate::blocks::{Scope, Step};

pub(super) fn layers<'g>(w: &Scope<'_, 'g>, step: &Step<'g>) -> Result<Tensor<'g>> {
    let epsilon = w.require("attention.layer_norm_epsilon")?;
    let size = w.size("wkv.head_size")?;
    let rescale = w.setting("rescale_every_n_layers")?.unwrap_or(0);
    let mut x = w.layer_norm(
        "token_embd_norm",
        w.get("token_embd").gather(step.tokens),
        epsilon,
    );
    let mut first_values = None;
    for w in &w.layers()? {
        let h = Shifted::new(w, step, "attn_norm", x, epsilon);
        let mixed = match w.architecture {
            "rwkv6" => sixth(w, step, h, size),
            _ => seventh(w, step, h, size, &mut first_values),
        };
        x = x + w.linear("time_mix_output", mixed.join_heads());

        let h = Shifted::new(w, step, "attn_norm_2", x, epsilon);
        let hidden = w.linear("channel_mix_key", h.blend(w.get("channel_mix_lerp_k")));
        let mut y = w.linear("channel_mix_value", hidden.relu().apply(Derived::Square));
        if w.architecture == "rwkv6" {
            let gate = h.blend(w.get("channel_mix_lerp_r"));
            y = y * w.linear("channel_mix_receptance", gate).sigmoid();
        }
        x = step.narrow(w, x + y);
        // Such a file's later weights are halved to match.
        if (w.layer + 1).is_multiple_of(rescale) {
            x = x * 0.5;
        }
    }
    Ok(w.layer_norm("output_norm", x, epsilon))
}

/// Normalised tokens, and the way from each to the one before it.
#[derive(Clone, Copy)]
struct Shifted<'g> {
    x: Tensor<'g>,
    back: Tensor<'g>,
}

impl<'g> Shifted<'g> {
    fn new(w: &Scope<'_, 'g>, step: &Step<'g>, norm: &str, x: Tensor<'g>, epsilon: f64) -> Self {
        let x = w.layer_norm(norm, x, epsilon);
        let filter = w.builder.constant([1.0, -1.0], Type::new(DType::F32, [2]));
        let operands = [x.unsqueeze(1), filter.broadcast([1, x.width().bound, 2])];
        let back = step
            .recur(w, norm, Rule::Convolution, 2, &operands)
            .join_heads();
        Shifted { x, back }
    }

    fn blend(self, shares: Tensor<'g>) -> Tensor<'g> {
        self.x + self.back * shares.reshape([self.x.width()])
    }
}

fn sixth<'g>(w: &Scope<'_, 'g>, step: &Step<'g>, h: Shifted<'g>, size: usize) -> Tensor<'g> {
    // Its five blends depend on the token.
    let short = w
        .linear("time_mix_w1", h.blend(w.get("time_mix_lerp_x")))
        .tanh();
    let each = w.builder.iota(5).broadcast([h.x.dim(0), 5.into()]);
    let shares = short
        .heads(short.width().bound / 5)
        .expert_matmul(w.get("time_mix_w2"), each)
        + w.get("time_mix_lerp_fused").reshape([5, h.x.width().bound]);
    let blends = h.x.unsqueeze(1) + h.back.unsqueeze(1) * shares;
    let [decays, k, v, r, gate] = [0, 1, 2, 3, 4].map(|at| blends.slice(1, at, 1).join_heads());
    let [k, v, r, gate] = [("key", k), ("value", v), ("receptance", r), ("gate", gate)]
        .map(|(name, x)| w.linear(&format!("time_mix_{name}"), x).heads(size));
    let rates = w.linear(
        "time_mix_decay_w2",
        w.linear("time_mix_decay_w1", decays).tanh(),
    );
    let decays = (-(rates + w.get("time_mix_decay")).exp()).exp().heads(size);
    let past = step.recur(w, "state", Rule::Lagged, size, &[v, r, k, decays]);
    let own = (r * k * w.get("time_mix_first")).reduce(Reducer::Sum) * v;
    head_norm(w, past + own) * gate.silu()
}

fn seventh<'g>(
    w: &Scope<'_, 'g>,
    step: &Step<'g>,
    h: Shifted<'g>,
    size: usize,
    first_values: &mut Option<Tensor<'g>>,
) -> Tensor<'g> {
    let shares = w.get("time_mix_lerp_fused");
    let [xr, xw, xk, xv, xa, xg] = [0, 1, 2, 3, 4, 5].map(|at| h.blend(shares.slice(0, at, 1)));
    let linear = |name: &str, x| w.linear(&format!("time_mix_{name}"), x);
    let vector = |name: &str| w.get(&format!("time_mix_{name}"));
    let (r, k, mut v) = (
        linear("receptance", xr),
        linear("key", xk),
        linear("value", xv),
    );
    let rates = (linear("w2", linear("w1", xw).tanh()) + vector("w0")).sigmoid();
    let decays = (rates * -(-0.5f64).exp()).exp();
    let learning = (linear("a2", linear("a1", xa)) + vector("a0")).sigmoid();
    let gate = linear("g2", linear("g1", xg).sigmoid());
    // The first layer has these tensors too, only to fill their places.
    let pull = (linear("v2", linear("v1", xv)) + vector("v0")).sigmoid();
    match *first_values {
        Some(first) => v = v + (first - v) * pull,
        None => *first_values = Some(v),
    }
    let epsilon = Number(1e-12);
    let erased = (k * vector("k_k"))
        .heads(size)
        .apply(Derived::L2Norm { epsilon });
    let k = k * ((learning - 1.0) * vector("k_a") + 1.0);
    let [v, r, k, decays, learning, gate] =
        [v, r, k, decays, learning, gate].map(|x| x.heads(size));
    let operands = [v, r, k, decays, erased, -erased * learning];
    let y = head_norm(w, step.recur(w, "state", Rule::LowRank, size, &operands));
    (y + (r * k * vector("r_k").heads(size)).reduce(Reducer::Sum) * v) * gate
}

fn head_norm<'g>(w: &Scope<'_, 'g>, x: Tensor<'g>) -> Tensor<'g> {
    let [weight, bias] = ["time_mix_ln.weight", "time_mix_ln.bias"]
        .map(|name| w.tensor(name).heads(x.width().bound));
    x.layer_norm(64e-5) * weight + bias
}
