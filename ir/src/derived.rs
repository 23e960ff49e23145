//! Ops that no pass and no backend knows. Each is a variant and its definition in other ops, from
//! which its typing rule follows.

use serde::{Deserialize, Serialize};

use crate::image::{self, Interpolation, Window};
use crate::{DType, Function, Number, Op, Reducer, Tensor, Type};

/// An op that is only ever run by its definition. Axes are in PyTorch's order.
///
/// ```
/// use tensorkiln_ir::{Builder, DType, Derived, Type, Window};
///
/// let builder = Builder::default();
/// let image = builder.input("image", Type::new(DType::F32, [1, 3, 32, 32]));
/// let filters = builder.weight("filters", Type::new(DType::F32, [8, 3, 3, 3]));
/// let features = image.convolve(filters, Window::new(&[3, 3], 1, 1)).apply(Derived::Relu);
/// let pooled = features.apply(Derived::MaxPool(Window::new(&[2, 2], 2, 0)));
/// assert_eq!(pooled.ty().bounds(), [1, 8, 16, 16]);
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[allow(missing_docs, reason = "each variant's comment covers its fields")]
pub enum Derived {
    /// `x * x`.
    Square,
    /// Moves each element into `min..=max`.
    Clamp { min: Number, max: Number },
    /// `max(x, 0)`.
    Relu,
    /// `x`, times `slope` where it is negative.
    LeakyRelu { slope: Number },
    /// `x * sigmoid(1.702 * x)`.
    GeluQuick,
    /// `log(1 + exp(x))`.
    Softplus,
    /// The activation of the first half of the last axis, times the second half.
    Gated { activation: Activation },

    /// Adds zeros before and after the entries of an axis.
    Pad {
        axis: usize,
        before: usize,
        after: usize,
    },
    /// All the entries of an axis, `times` over.
    Repeat { axis: usize, times: usize },
    /// `(x, y)`: `x`, with `y` added to the part of it that begins at `start`.
    Accumulate { start: Vec<usize> },

    /// The mean of the last axis, leaving it with length 1.
    Mean,
    /// Divides the last axis by its Euclidean length, or by `epsilon` if that is larger.
    L2Norm { epsilon: Number },
    /// Gives each group of neighbouring channels of `[n, channels, ..]` mean 0 and variance 1.
    GroupNorm { groups: usize, epsilon: Number },

    /// Of scores `[.., queries, keys]`, those of keys after `past + query` become minus infinity.
    CausalMask { past: usize },
    /// Lowers scores `[.., heads, queries, keys]` by each head's slope times the distance from the
    /// key to `past + query`. The usual `max_bias` is 8.
    Alibi { max_bias: Number, past: usize },

    /// The running sum along the last axis.
    CumulativeSum,
    /// The indices that sort the last axis, smallest first and NaN last. Equal elements keep their order.
    Argsort,
    /// The indices of the `k` largest of the last axis, largest first, as `Argsort` breaks ties.
    TopK { k: usize },

    /// `[n, channels, space..]` to `[n, positions.., channels * window]`: a row for each window.
    Im2col(Window),
    /// `[n, space.., channels]` to `[n, positions.., window * channels]`: the same with channels last.
    Im2row(Window),
    /// `(x [n, channels, space..], w [filters, channels, window..])`, as `[n, filters,
    /// positions..]`. With `w [channels, 1, window..]`, each channel has a filter of its own.
    Convolve(Window),
    /// The largest of each window.
    MaxPool(Window),
    /// The mean of each window, in which padding counts as zeros.
    AveragePool(Window),
    /// Resamples the last axes to `size`, as PyTorch does without `align_corners`.
    Upscale {
        size: Vec<usize>,
        mode: Interpolation,
    },
    /// Adds an axis of `size` cosines, then sines, with periods up to `2π * max_period`.
    TimestepEmbedding { size: usize, max_period: Number },
}

/// The gate of [`Derived::Gated`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs, reason = "each is the op of the same name")]
pub enum Activation {
    Sigmoid,
    Relu,
    Silu,
    Gelu,
    GeluTanh,
    GeluQuick,
}

impl From<Derived> for Op {
    fn from(derived: Derived) -> Op {
        Op::Derived(derived)
    }
}

/// A result, or why the op does not apply.
pub(crate) type Defined<'g> = Result<Tensor<'g>, String>;

/// The longest axis for which a definition makes a table of constants.
pub(crate) const MAX_TABLE: usize = 1 << 16;

impl Derived {
    pub(crate) fn define<'g>(&self, operands: &[Tensor<'g>]) -> Defined<'g> {
        use Derived::*;
        let x = match (self, operands) {
            (Convolve(window), &[x, filters]) => return image::convolve(x, filters, window),
            (Accumulate { start }, &[x, y]) => return accumulate(x, y, start),
            (Convolve(_) | Accumulate { .. }, _) => return Err("takes 2 operands".into()),
            (_, &[x]) => x,
            _ => return Err("takes 1 operand".into()),
        };
        Ok(match *self {
            Square => x * x,
            Clamp { min, max } => x.at_least(min.0).at_most(max.0),
            Relu => x.at_least(0.0),
            LeakyRelu { slope } => x.at_least(0.0) + x.at_most(0.0) * slope.0,
            GeluQuick => x * (x * 1.702).sigmoid(),
            Softplus => x.at_least(0.0) + ((-x.abs()).exp() + 1.0).log(),
            Gated { activation } => gated(x, activation)?,
            Pad {
                axis,
                before,
                after,
            } => pad(x, axis, [before, after], 0.0)?,
            Repeat { axis, times } => repeat(x, axis, times)?,
            Mean => x.reduce(Reducer::Sum) / fixed(x, last(x))? as f64,
            L2Norm { epsilon } => x / (x * x).reduce(Reducer::Sum).sqrt().at_least(epsilon.0),
            GroupNorm { groups, epsilon } => group_norm(x, groups, epsilon.0)?,
            CausalMask { past } => {
                let hidden = distances(x, past)?.map(Function::Less, &[x.scalar(0.0)]);
                hidden.select(x.scalar(f64::NEG_INFINITY), x)
            }
            Alibi { max_bias, past } => x - slopes(x, max_bias.0)? * distances(x, past)?.abs(),
            CumulativeSum => cumulative_sum(x)?,
            Argsort => top(-x, fixed(x, last(x))?)?,
            TopK { k } => top(x, k)?,
            Im2col(ref window) => image::im2col(x, window)?,
            Im2row(ref window) => image::im2row(x, window)?,
            MaxPool(ref window) => image::pool(x, window, Reducer::Max)?,
            AveragePool(ref window) => {
                let count: f64 = window.size.iter().map(|&size| size as f64).product();
                image::pool(x, window, Reducer::Sum)? / count
            }
            Upscale { ref size, mode } => image::upscale(x, size, mode)?,
            TimestepEmbedding { size, max_period } => timestep_embedding(x, size, max_period.0)?,
            Convolve(_) | Accumulate { .. } => unreachable!("they have two operands"),
        })
    }
}

fn last(x: Tensor<'_>) -> usize {
    x.shape().len().saturating_sub(1)
}

/// The length of an axis that must not be symbolic.
pub(crate) fn fixed(x: Tensor<'_>, axis: usize) -> Result<usize, String> {
    let dim = x
        .shape()
        .get(axis)
        .copied()
        .filter(|dim| dim.symbol.is_none());
    (dim.map(|dim| dim.bound)).ok_or_else(|| format!("needs an axis {axis} of fixed length"))
}

fn gated(x: Tensor<'_>, activation: Activation) -> Defined<'_> {
    let width = fixed(x, last(x))?;
    if width % 2 != 0 {
        return Err("needs a last axis of even length".into());
    }
    let op = match activation {
        Activation::Sigmoid => Op::Sigmoid,
        Activation::Relu => Derived::Relu.into(),
        Activation::Silu => Op::Silu,
        Activation::Gelu => Op::Gelu,
        Activation::GeluTanh => Op::GeluTanh,
        Activation::GeluQuick => Derived::GeluQuick.into(),
    };
    let [gate, values] = [0, width / 2].map(|start| x.slice(last(x), start, width / 2));
    Ok(gate.apply(op) * values)
}

pub(crate) fn pad(x: Tensor<'_>, axis: usize, sides: [usize; 2], fill: f64) -> Defined<'_> {
    fixed(x, axis)?;
    let [before, after] = sides.map(|length| {
        let mut shape = x.shape();
        shape[axis] = length.into();
        (length > 0).then(|| x.scalar(fill).broadcast(shape))
    });
    let x = x.cast(x.ty().dtype.computed());
    let x = before.map_or(x, |before| before.concat(x, axis));
    Ok(after.map_or(x, |after| x.concat(after, axis)))
}

fn repeat(x: Tensor<'_>, axis: usize, times: usize) -> Defined<'_> {
    let length = fixed(x, axis)?.saturating_mul(times);
    let (mut copies, mut joined) = (x.shape(), x.shape());
    copies.insert(axis, times.into());
    joined[axis] = length.into();
    Ok(x.unsqueeze(axis).broadcast(copies).reshape(joined))
}

fn accumulate<'g>(x: Tensor<'g>, mut y: Tensor<'g>, start: &[usize]) -> Defined<'g> {
    if start.len() != x.shape().len() || start.len() != y.shape().len() {
        return Err("needs a start for each axis of both operands".into());
    }
    for (axis, &before) in start.iter().enumerate() {
        if before > 0 || x.dim(axis) != y.dim(axis) {
            let after = fixed(x, axis)?.checked_sub(before.saturating_add(y.dim(axis).bound));
            let after = after.ok_or_else(|| format!("reaches outside axis {axis}"))?;
            y = pad(y, axis, [before, after], 0.0)?;
        }
    }
    Ok(x + y)
}

fn group_norm(x: Tensor<'_>, groups: usize, epsilon: f64) -> Defined<'_> {
    if !fixed(x, 1)?.is_multiple_of(groups) {
        return Err("needs whole groups of channels".into());
    }
    let size = x.ty().count() / x.dim(0).bound / groups;
    let grouped = x.reshape_last(last(x), &[groups, size]);
    Ok(grouped.layer_norm(epsilon).reshape(x.shape()))
}

/// How far each key of `scores` lies before each query.
fn distances(scores: Tensor<'_>, past: usize) -> Defined<'_> {
    let [.., queries, keys] = scores.shape()[..] else {
        return Err("needs scores [.., queries, keys]".into());
    };
    let [queries, keys] = [queries, keys].map(|axis| scores.builder().iota(axis));
    Ok((queries.unsqueeze(1) - keys).cast(DType::F32) + past as f64)
}

/// A geometric series for the largest power of two of the heads. The rest fall between its terms.
pub(crate) fn slope(max_bias: f64, heads: usize, head: usize) -> f64 {
    let power = 1 << heads.ilog2();
    let steps = if head < power {
        2 * head + 2
    } else {
        2 * (head - power) + 1
    };
    (-max_bias * steps as f64 / (2 * power) as f64).exp2()
}

fn slopes(scores: Tensor<'_>, max_bias: f64) -> Defined<'_> {
    let axis = scores.shape().len().checked_sub(3);
    let heads = fixed(
        scores,
        axis.ok_or("needs scores [.., heads, queries, keys]")?,
    )?;
    let slope = |head| slope(max_bias, heads, head);
    Ok(table(scores, heads, slope)?.reshape([heads, 1, 1]))
}

/// A vector of constants, in the graph of `x`.
fn table(x: Tensor<'_>, length: usize, entry: impl Fn(usize) -> f64) -> Defined<'_> {
    if length > MAX_TABLE {
        return Err(format!("needs a table of more than {MAX_TABLE} entries"));
    }
    let ty = Type::new(DType::F32, [length]);
    Ok(x.builder().constant((0..length).map(entry), ty))
}

/// Sums along short pieces of each row, then adds to each piece the totals of those before it.
fn cumulative_sum(x: Tensor<'_>) -> Defined<'_> {
    const PIECE: usize = 16;
    let (axis, width) = (last(x), fixed(x, last(x))?);
    let x = x.cast(x.ty().dtype.computed());
    if width <= PIECE {
        let places = x.builder().iota(width);
        let term = |at: usize| {
            let before = places.map(Function::Less, &[places.scalar(at as f64)]);
            before.select(x.scalar(0.0), x.slice(axis, at, 1))
        };
        return Ok((1..width).fold(term(0), |sum, at| sum + term(at)));
    }
    let pieces = width.div_ceil(PIECE);
    let own = cumulative_sum(pad(x, axis, [0, pieces * PIECE - width], 0.0)?.heads(PIECE))?;
    let totals = own.slice(axis + 1, PIECE - 1, 1).slice(axis, 0, pieces - 1);
    let earlier = pad(cumulative_sum(totals.join_heads())?, axis, [1, 0], 0.0)?;
    let sums = own + earlier.unsqueeze(axis + 1);
    Ok(sums.join_heads().slice(axis, 0, width))
}

fn top(x: Tensor<'_>, k: usize) -> Defined<'_> {
    let mut width = fixed(x, last(x))?;
    if !(1..=width).contains(&k) || width > 1 << 24 {
        return Err("needs a k from 1 to the length of a row, which is at most 2^24".into());
    }
    let (axis, piece) = (last(x), (4 * k).max(128));
    // A NaN would leave the pairs in no order, and let the padding in.
    let x = (x.map(Function::Equal, &[x])).select(x, x.scalar(f64::NEG_INFINITY));
    if k > 128 && width > 256 {
        return Ok(sorted(x, width)?.slice(axis, 0, k).cast(DType::I32));
    }
    let mut best = [x, x.builder().iota(width).cast(DType::F32)];
    // Ranking compares all pairs, so a long row is first cut down to the best of each piece.
    while width > 2 * piece {
        let padding = [0, width.next_multiple_of(piece) - width];
        let values = pad(best[0], axis, padding, f64::NEG_INFINITY)?;
        let indices = pad(best[1].broadcast(best[0].shape()), axis, padding, 0.0)?;
        best = ranked([values.heads(piece), indices.heads(piece)], k).map(Tensor::join_heads);
        width = width.div_ceil(piece) * k;
    }
    Ok(ranked(best, k)[1].cast(DType::I32))
}

/// The indices of a row from its largest element down, by Batcher's bitonic network. It has
/// `log(n)² / 2` steps, each of which orders pairs of elements.
fn sorted(x: Tensor<'_>, width: usize) -> Defined<'_> {
    let (builder, axis, length) = (x.builder(), last(x), width.next_power_of_two());
    let values = pad(x, axis, [0, length - width], f64::NEG_INFINITY)?;
    let indices = builder.iota(length).broadcast(values.shape());
    let mut both = [values, indices];
    for run in 0..length.ilog2() {
        for distance in (0..=run).rev() {
            let shape = [length >> (distance + 1), 2, 1 << distance];
            let [[a, b], [i, j]] = both
                .map(|all| [0, 1].map(|side| all.reshape_last(1, &shape).slice(axis + 1, side, 1)));
            let ahead = (i.map(Function::Less, &[j])).select(
                b.map(Function::LessEqual, &[a]),
                b.map(Function::Less, &[a]),
            );
            // Every other run is sorted backwards, so that two make one that falls and then rises.
            let runs = builder.iota(shape[0]) / f64::from(1 << (run - distance));
            let backwards = (runs - runs / 2.0 * 2.0).reshape([shape[0], 1, 1]);
            let swaps = ahead.map(Function::Equal, &[backwards]);
            both = [[a, b], [i, j]].map(|[first, second]| {
                (swaps.select(second, first))
                    .concat(swaps.select(first, second), axis + 1)
                    .reshape_last(3, &[length])
            });
        }
    }
    Ok(both[1])
}

/// The `k` largest values in order, and their indices. A value's rank is the count of its betters.
fn ranked<'g>([values, indices]: [Tensor<'g>; 2], k: usize) -> [Tensor<'g>; 2] {
    let (builder, axis) = (values.builder(), last(values));
    let (own, others) = (values.unsqueeze(axis + 1), values.unsqueeze(axis));
    let places = builder.iota(values.width());
    let earlier = places.map(Function::Less, &[places.unsqueeze(1)]);
    let [at_least, above] = [Function::LessEqual, Function::Less].map(|f| own.map(f, &[others]));
    let betters = earlier.select(at_least, above).cast(DType::F32);
    let ranks = betters.reduce(Reducer::Sum).reshape(others.shape());
    let chosen = ranks.map(
        Function::Equal,
        &[builder.iota(k).cast(DType::F32).unsqueeze(1)],
    );
    [(values, f64::NEG_INFINITY), (indices, 0.0)].map(|(from, least)| {
        let picked = chosen.select(from.unsqueeze(last(from)), from.scalar(least));
        picked.reduce(Reducer::Max).reshape_last(1, &[])
    })
}

fn timestep_embedding(x: Tensor<'_>, size: usize, max_period: f64) -> Defined<'_> {
    let (axis, half) = (x.shape().len(), size / 2);
    let frequencies = table(x, half, |i| max_period.powf(-(i as f64) / half as f64))?;
    let angles = x.cast(DType::F32).unsqueeze(axis) * frequencies;
    pad(
        angles.cos().concat(angles.sin(), axis),
        axis,
        [0, size % 2],
        0.0,
    )
}
