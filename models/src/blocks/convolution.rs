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
    w.linear(name, x.apply(Derived::Im2row(window)))
}

/// The largest of each window of `x [space.., channels]`.
pub(crate) fn max_pool(x: Tensor<'_>, mut window: Window) -> Tensor<'_> {
    // One more axis, along which it covers a single channel, keeps the channels last in memory.
    window.size.push(1);
    window.stride.push(1);
    window.padding.push(0);
    x.apply(Derived::MaxPool(window))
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
