//! Convolutions over signals and images whose channels come last, as a matmul's rows do.

use tensorkiln_ir::{Derived, Tensor, Type, Window};

use super::Scope;
use crate::Stored;

/// The convolution `name` of `x [space.., channels]`, with filters that [`flatten`] has laid out.
pub(crate) fn convolve<'g>(
    w: &Scope<'_, 'g>,
    name: &str,
    x: Tensor<'g>,
    window: Window,
) -> Tensor<'g> {
    let axes = window.size.len();
    if window == Window::new(&vec![1; axes], 1, 0) {
        return w.linear(name, x);
    }
    // Each channel is cut up as an image of its own, so that channels stay neighbours in a row.
    let windows = channels_first(x)
        .unsqueeze(1)
        .apply(Derived::Im2col(window));
    w.linear(name, channels_last(windows).join_heads())
}

/// The largest of each window of `x [space.., channels]`.
pub(crate) fn max_pool(x: Tensor<'_>, mut window: Window) -> Tensor<'_> {
    // One more axis, along which it covers a single channel, keeps the channels last in memory.
    window.size.push(1);
    window.stride.push(1);
    window.padding.push(0);
    x.apply(Derived::MaxPool(window))
}

fn channels_first(x: Tensor<'_>) -> Tensor<'_> {
    let mut axes = Vec::from_iter(0..x.shape().len());
    axes.rotate_right(1);
    x.permute(&axes)
}

fn channels_last(x: Tensor<'_>) -> Tensor<'_> {
    let mut axes = Vec::from_iter(0..x.shape().len());
    axes.rotate_left(1);
    x.permute(&axes)
}

/// PyTorch's `[filters, channels, window..]` as the matrix `[filters, window * channels]`.
pub(crate) fn flatten(filters: Stored) -> Stored {
    let [count, channels, _, ..] = filters.ty.bounds()[..] else {
        return filters;
    };
    let width = filters.ty.count() / count;
    let ty = Type::new(filters.ty.dtype, [count, width]);
    filters.transpose(ty, channels, width / channels)
}
