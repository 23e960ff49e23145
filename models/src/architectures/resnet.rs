//! ResNet, with basic or with bottleneck layers.

use tensorkiln_ir::{Derived, Tensor, Window};

use crate::blocks::{Scope, convolution};
use crate::folder::Import;
use crate::{Error, Result, Stored};

const EPSILON: f32 = 1e-5;

pub(super) fn logits<'g>(w: &Scope<'_, 'g>, pixels: Tensor<'g>) -> Result<Tensor<'g>> {
    let x = convolve(&w.within("embedder.embedder"), pixels, 7, 2).relu();
    let mut x = convolution::max_pool(x, Window::new(&[3, 3], 2, 1));
    let first_shrinks = w.setting("downsample_in_first_stage")?.unwrap_or(false);
    let shrink_early = w.setting("downsample_in_bottleneck")?.unwrap_or(false);
    for stage in w.numbered("encoder.stages") {
        for w in stage.numbered("layers") {
            let stride = 1 + usize::from(w.layer == 0 && (stage.layer > 0 || first_shrinks));
            let parts = w.numbered("layer");
            let windows = match parts.len() {
                2 => vec![(3, stride), (3, 1)],
                _ if shrink_early => vec![(1, stride), (3, 1), (1, 1)],
                _ => vec![(1, 1), (3, stride), (1, 1)],
            };
            let mut h = x;
            for (part, (size, stride)) in parts.iter().zip(windows) {
                let input = if part.layer == 0 { h } else { h.relu() };
                h = convolve(part, input, size, stride);
            }
            if w.has("shortcut.convolution") {
                x = convolve(&w.within("shortcut"), x, 1, stride);
            }
            x = (x + h).relu();
        }
    }
    let means = x.permute(&[2, 0, 1]).join_heads().apply(Derived::Mean);
    Ok(w.linear("classifier.1", means.permute(&[1, 0])))
}

/// A convolution and its batch norm.
fn convolve<'g>(w: &Scope<'_, 'g>, x: Tensor<'g>, size: usize, stride: usize) -> Tensor<'g> {
    let window = Window::new(&[size, size], stride, size / 2);
    let y = convolution::convolve(w, "convolution", x, window);
    w.biased("normalization", y * w.get("normalization"))
}

pub(super) fn import(import: &mut Import) -> Result<()> {
    import.config.expect("hidden_act", &["relu"])?;
    let flags = ["downsample_in_first_stage", "downsample_in_bottleneck"];
    import.copy::<bool>(&flags.map(|key| (key, key)))?;
    import.change(&["convolution"], convolution::flatten);

    // A batch norm's statistics are fixed, so they fold into its weight and bias.
    let tensors = &mut import.gguf.tensors.0;
    let norms = tensors
        .keys()
        .flat_map(|name| name.strip_suffix("running_var"));
    for norm in Vec::from_iter(norms.map(String::from)) {
        let [weight, bias, mean, variance] = ["weight", "bias", "running_mean", "running_var"]
            .map(|name| tensors.swap_remove(&format!("{norm}{name}")))
            .map(|stored| stored.map(|stored| stored.values()).unwrap_or_default());
        if [&weight, &bias, &mean].map(Vec::len) != [variance.len(); 3] {
            return Err(Error::Invalid(format!(
                "the tensors `{norm}*` differ in size"
            )));
        }
        let scale = |at: usize| weight[at] / (variance[at] + EPSILON).sqrt();
        let shift = |at: usize| bias[at] - mean[at] * scale(at);
        let (scales, shifts): (Vec<_>, Vec<_>) =
            (0..weight.len()).map(|at| (scale(at), shift(at))).unzip();
        tensors.insert(format!("{norm}weight"), Stored::vector(scales));
        tensors.insert(format!("{norm}bias"), Stored::vector(shifts));
    }
    Ok(())
}
