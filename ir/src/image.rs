//! The definitions of ops that slide a window over a signal or an image, or resample one.

use serde::{Deserialize, Serialize};

use crate::derived::{Defined, MAX_TABLE, fixed};
use crate::{DType, Function, Reducer, Tensor, Type};

/// A window that slides over the last axes. Each list has an entry for each of those axes, or is
/// empty for the usual value.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Window {
    /// How many elements it covers.
    pub size: Vec<usize>,
    /// How far it moves; usually 1.
    pub stride: Vec<usize>,
    /// How far it reaches past each end; usually 0.
    pub padding: Vec<usize>,
    /// The distance between its elements; usually 1.
    pub dilation: Vec<usize>,
}

impl Window {
    /// A window with one stride and one padding for all its axes.
    pub fn new(size: &[usize], stride: usize, padding: usize) -> Self {
        Window {
            size: size.to_vec(),
            stride: vec![stride; size.len()],
            padding: vec![padding; size.len()],
            dilation: Vec::new(),
        }
    }

    /// The size, stride, padding and dilation along one of its axes.
    pub fn along(&self, axis: usize) -> Result<[usize; 4], String> {
        let entry = |list: &[usize], usual: usize| match list.len() {
            0 => Ok(usual),
            length if length == self.size.len() && (usual..=MAX_TABLE).contains(&list[axis]) => {
                Ok(list[axis])
            }
            _ => Err(format!(
                "needs a number from {usual} to {MAX_TABLE} for each axis of the window"
            )),
        };
        let (size, stride) = (entry(&self.size, 1)?, entry(&self.stride, 1)?);
        Ok([
            size,
            stride,
            entry(&self.padding, 0)?,
            entry(&self.dilation, 1)?,
        ])
    }
}

/// How [`Derived::Upscale`](crate::Derived::Upscale) fills in between elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Interpolation {
    /// The element at or before the position.
    Nearest,
    /// A line between two elements: bilinear, for an image.
    Linear,
    /// Keys' cubic through four, with `a = -0.75`: bicubic, for an image.
    Cubic,
}

/// The first of the last `count` axes.
fn first_axis(x: Tensor<'_>, count: usize) -> Result<usize, String> {
    let first = x.shape().len().checked_sub(count).filter(|_| count > 0);
    first.ok_or_else(|| "needs a size for one or more of its last axes".into())
}

impl Tensor<'_> {
    /// Moves one axis, leaving the others in order. If `to` is past the end, it comes last.
    #[track_caller]
    pub fn move_axis(self, from: usize, to: usize) -> Self {
        let mut axes = Vec::from_iter((0..self.shape().len()).filter(|&axis| axis != from));
        axes.insert(to.min(axes.len()), from);
        self.permute(&axes)
    }
}

/// Gathers along `axis` by `indices [positions, taps]`. The positions take the place of that axis,
/// and the taps come last.
fn taps<'g>(x: Tensor<'g>, axis: usize, indices: Tensor<'g>) -> Tensor<'g> {
    let gathered = x.move_axis(axis, 0).gather(indices);
    gathered.move_axis(1, usize::MAX).move_axis(0, axis)
}

/// `[.., space..]` to `[.., positions.., window]`, with `fill` in the padding.
fn windows<'g>(mut x: Tensor<'g>, window: &Window, fill: f64) -> Defined<'g> {
    let (builder, count) = (x.builder(), window.size.len());
    let first = first_axis(x, count)?;
    let mut inside = Vec::new();
    for axis in 0..count {
        let [size, stride, padding, dilation] = window.along(axis)?;
        if [size, stride, padding] == [1, 1, 0] {
            // Without a gather, kernels see that neighbours along this axis are so in memory.
            x = x.unsqueeze(x.shape().len());
            continue;
        }
        let length = fixed(x, first + axis)?;
        let room = (length + 2 * padding).checked_sub(dilation * (size - 1) + 1);
        let positions = room.ok_or("has a window that is larger than its input")? / stride + 1;
        let starts = builder.iota(positions).unsqueeze(1) * stride as f64 - padding as f64;
        let indices = starts + builder.iota(size) * dilation as f64;
        x = taps(x, first + axis, indices);
        if padding > 0 {
            let mut shape = vec![1; 2 * count];
            (shape[axis], shape[count + axis]) = (positions, size);
            let clamped = indices.at_least(0.0).at_most(length as f64 - 1.0);
            inside.push(indices.map(Function::Equal, &[clamped]).reshape(shape));
        }
    }
    // One mask for all axes would be stored, and be as large as the windows of a channel.
    let x = (inside.into_iter()).fold(x, |x, inside| inside.select(x, x.scalar(fill)));
    let covered = x.ty().bounds().iter().rev().take(count).product();
    Ok(x.reshape_last(count, &[covered]))
}

pub(crate) fn im2col<'g>(x: Tensor<'g>, window: &Window) -> Defined<'g> {
    let channels = first_axis(x, window.size.len() + 1)?;
    let last_but_one = x.shape().len() - 1;
    Ok(windows(x, window, 0.0)?
        .move_axis(channels, last_but_one)
        .join_heads())
}

pub(crate) fn im2row<'g>(x: Tensor<'g>, window: &Window) -> Defined<'g> {
    let first = first_axis(x, window.size.len() + 1)?;
    if (0..window.size.len()).all(|axis| matches!(window.along(axis), Ok([1, 1, 0, _]))) {
        return Ok(x);
    }
    let planes = x.move_axis(x.shape().len() - 1, first);
    Ok(windows(planes, window, 0.0)?
        .move_axis(first, usize::MAX)
        .join_heads())
}

pub(crate) fn convolve<'g>(x: Tensor<'g>, filters: Tensor<'g>, window: &Window) -> Defined<'g> {
    let axis = first_axis(x, window.size.len() + 1)?;
    let (channels, count) = (fixed(x, axis)?, fixed(filters, 0)?);
    let shape = filters.ty().bounds();
    let rows = filters.reshape([count, filters.ty().count() / count]);
    match shape[1..].split_first() {
        Some((&depth, size)) if depth == channels && size == window.size => Ok(im2col(x, window)?
            .matmul(rows)
            .move_axis(x.shape().len() - 1, axis)),
        Some((1, size)) if count == channels && size == window.size => {
            let rows = size.iter().fold(rows, |rows, _| rows.unsqueeze(1));
            Ok((windows(x, window, 0.0)? * rows)
                .reduce(Reducer::Sum)
                .reshape_last(1, &[]))
        }
        _ => Err("needs filters [filters, channels, window..] or [channels, 1, window..]".into()),
    }
}

pub(crate) fn pool<'g>(x: Tensor<'g>, window: &Window, by: Reducer) -> Defined<'g> {
    Ok(windows(x, window, by.identity())?
        .reduce(by)
        .reshape_last(1, &[]))
}

pub(crate) fn upscale<'g>(mut x: Tensor<'g>, size: &[usize], mode: Interpolation) -> Defined<'g> {
    let (builder, first) = (x.builder(), first_axis(x, size.len())?);
    for (axis, &to) in (first..).zip(size) {
        if !(1..=MAX_TABLE).contains(&to) {
            return Err(format!("needs sizes from 1 to {MAX_TABLE}"));
        }
        let from = fixed(x, axis)?;
        let (indices, weights): (Vec<f64>, Vec<f64>) = (0..to)
            .flat_map(|position| mode.samples(position, from, to))
            .unzip();
        let mut shape = vec![1; x.shape().len() - axis + 1];
        let count = indices.len() / to;
        (shape[0], shape[x.shape().len() - axis]) = (to, count);
        let indices = builder.constant(indices, Type::new(DType::I32, [to, count]));
        let weights = builder.constant(weights, Type::new(DType::F32, shape));
        x = (taps(x, axis, indices) * weights)
            .reduce(Reducer::Sum)
            .reshape_last(1, &[]);
    }
    Ok(x)
}

impl Interpolation {
    /// The index and the weight of each element that one result is made from. Indices past an
    /// end are clamped by the gather, which repeats the edge.
    fn samples(self, position: usize, from: usize, to: usize) -> Vec<(f64, f64)> {
        let centre = (position as f64 + 0.5) * from as f64 / to as f64 - 0.5;
        let (offsets, weight): (_, fn(f64) -> f64) = match self {
            Interpolation::Nearest => return vec![((position * from / to) as f64, 1.0)],
            Interpolation::Linear => (0..=1, |distance| 1.0 - distance),
            Interpolation::Cubic => (-1..=2, |distance| match distance {
                ..=1.0 => (1.25 * distance - 2.25) * distance * distance + 1.0,
                _ => -0.75 * (distance - 1.0) * (distance - 2.0).powi(2),
            }),
        };
        let indices = offsets.map(|offset| centre.floor() + f64::from(offset));
        indices
            .map(|index| (index, weight((index - centre).abs())))
            .collect()
    }
}
