//! Winograd's method for convolutions on the CPU. Along an axis with three taps and a stride of 1,
//! four results take six products in place of twelve.
//!
//! The input is mixed into six *points* for each *tile* of four results, and so are the filters when
//! they are packed. Each point is an expert of one matmul, whose products are mixed into the results.

use std::collections::HashMap;

use tensorkiln_ir::{
    Constant, DType, Derived, Dim, Experts, Graph, GraphError, Number, Op, Recipe, Tensor, Type,
    Value, Window, rewrite,
};

use crate::shape::readers;

const TAPS: usize = 3;
const TILE: usize = 4;
const POINTS: usize = TILE + TAPS - 1;

// The points are 0, ±A, ±B and infinity. These have a quarter of the worst error of the usual ±1 and
// ±2, and the factors of inputs and results are still exact in `f32`.
const A: f64 = 0.75;
const B: f64 = 1.5;
const PRODUCT: f64 = A * A * B * B;
const SUM: f64 = A * A + B * B;
const INPUTS: [[f64; POINTS]; POINTS] = [
    [PRODUCT, 0.0, -SUM, 0.0, 1.0, 0.0],
    [0.0, -A * B * B, -B * B, A, 1.0, 0.0],
    [0.0, A * B * B, -B * B, -A, 1.0, 0.0],
    [0.0, -B * A * A, -A * A, B, 1.0, 0.0],
    [0.0, B * A * A, -A * A, -B, 1.0, 0.0],
    [0.0, PRODUCT, 0.0, -SUM, 0.0, 1.0],
];
const FILTERS: [[f64; TAPS]; POINTS] = [
    [1.0 / PRODUCT, 0.0, 0.0],
    filter(A, B),
    filter(-A, B),
    filter(B, A),
    filter(-B, A),
    [0.0, 0.0, 1.0],
];
const RESULTS: [[f64; POINTS]; TILE] = [
    [1.0, 1.0, 1.0, 1.0, 1.0, 0.0],
    [0.0, A, -A, B, -B, 0.0],
    [0.0, A * A, A * A, B * B, B * B, 0.0],
    [0.0, A * A * A, -A * A * A, B * B * B, -B * B * B, 1.0],
];

/// The powers of `point`, over the product of its distances from the other finite points.
const fn filter(point: f64, other: f64) -> [f64; TAPS] {
    let scale = 0.5 / (point * point * (point * point - other * other));
    [scale, scale * point, scale * point * point]
}

/// With less depth in a product, the mixing costs what it saves.
const LEAST_DEPTH: usize = 128;
/// With fewer rows for a point, reading the weights is the work, and each axis doubles them.
const LEAST_ROWS: usize = 12;

/// The weights that have become experts, with the number of axes along which each is to be mixed.
#[derive(Default)]
pub(crate) struct Filters(HashMap<String, usize>);

impl Filters {
    /// Has these mixed as they are packed.
    pub(crate) fn blend(&self, mut constants: Vec<Constant>) -> Vec<Constant> {
        for constant in &mut constants {
            if let Recipe::Packed(matrix) = &constant.recipe
                && let Some(&axes) = self.0.get(&matrix.lanes[0].weight)
            {
                let digit = |of: usize, base: usize, place| of / base.pow(place) % base;
                let factor = |point, tap| {
                    let along = |axis| FILTERS[digit(point, POINTS, axis)][digit(tap, TAPS, axis)];
                    Number((0..axes as u32).map(along).product())
                };
                let [points, taps] = [POINTS, TAPS].map(|base| 0..base.pow(axes as u32));
                let blends =
                    points.map(|point| taps.clone().map(|tap| factor(point, tap)).collect());
                constant.recipe = Recipe::Blended(matrix.clone(), blends.collect());
            }
        }
        constants
    }
}

/// A product of windows and filters, which is tiled along the first `axes` of its window.
#[derive(Clone)]
struct Convolution {
    window: Window,
    axes: usize,
    /// The shape of its result, but for the filters.
    positions: Vec<usize>,
}

/// Rewrites each convolution that gains by it, if there is one.
pub(crate) fn winograd(graph: &Graph) -> Result<(Option<Graph>, Filters), GraphError> {
    let (readers, mut filters) = (readers(graph), Filters::default());
    let mut found: HashMap<Value, Convolution> = HashMap::new();
    let mut retyped = None;
    for (value, node) in graph.iter() {
        if let (Op::MatMul, &[windows, weight]) = (&node.op, &node.operands[..])
            && let Op::Derived(Derived::Im2row(window)) = &graph[windows].op
            && let Op::Weight { name } = &graph[weight].op
            && [windows, weight].iter().all(|read| readers[read.0] == 1)
            && let Some(convolution) =
                Convolution::new(window, &graph[windows].ty, &graph[weight].ty)
        {
            let shape = &mut retyped.get_or_insert_with(|| graph.clone()).nodes[weight.0]
                .ty
                .shape;
            let [points, taps] = [POINTS, TAPS].map(|base| base.pow(convolution.axes as u32));
            *shape = vec![points.into(), shape[0], (shape[1].bound / taps).into()];
            filters.0.insert(name.clone(), convolution.axes);
            found.extend([windows, value].map(|value| (value, convolution.clone())));
        }
    }
    let Some(retyped) = retyped else {
        return Ok((None, filters));
    };
    let mut values = (0..).map(Value);
    let graph = rewrite(&retyped, |_, operands| {
        let convolution = found.get(&values.next()?)?;
        Some(match *operands {
            [points, filters] => convolution.results(points, filters),
            _ => convolution.points(operands[0]),
        })
    })?;
    Ok((Some(graph), filters))
}

impl Convolution {
    fn new(window: &Window, windows: &Type, filters: &Type) -> Option<Self> {
        let [count, mut depth] = filters.bounds()[..] else {
            return None;
        };
        let mut positions = windows.bounds();
        positions.pop();
        let mut rows: usize = positions.iter().product();
        let lengths = positions[positions.len() - window.size.len()..].iter();
        let gains = |&(axis, &length): &(usize, &usize)| {
            let tiles = length.div_ceil(TILE);
            (rows, depth) = (rows / length * tiles, depth / TAPS);
            matches!(window.along(axis), Ok([TAPS, 1, _, 1]))
                && POINTS * tiles <= 2 * length
                && rows >= LEAST_ROWS
                && depth >= LEAST_DEPTH
        };
        // A third axis would multiply the rounding errors once more.
        let axes = lengths.enumerate().take(2).take_while(gains).count();
        let suits = axes > 0
            && [windows.dtype, filters.dtype] == [DType::F32; 2]
            && count.is_multiple_of(Experts::UNIT)
            && i32::try_from(4 * windows.count().max(filters.count())).is_ok()
            && i32::try_from(4 * count * positions.iter().product::<usize>()).is_ok()
            && windows.shape.iter().all(|dim| dim.symbol.is_none());
        suits.then(|| Convolution {
            window: window.clone(),
            axes,
            positions,
        })
    }

    /// Where one of the window's axes is in `x`, and how many results lie along it.
    fn locate(&self, x: Tensor<'_>, axis: usize) -> (usize, usize) {
        let from_end = self.window.size.len() - axis;
        let results = self.positions[self.positions.len() - from_end];
        (x.shape().len() - 1 - from_end, results)
    }

    /// `[.., space.., channels]` to `[points.., .., tiles.., positions.., depth]`.
    fn points<'g>(&self, mut x: Tensor<'g>) -> Tensor<'g> {
        let mut rest = self.window.clone();
        for axis in (0..self.axes).rev() {
            let (at, results) = self.locate(x, axis);
            let (length, tiles) = (x.dim(at).bound, results.div_ceil(TILE));
            let padding = rest.padding.get_mut(axis).map_or(0, std::mem::take);
            rest.size[axis] = 1;
            let terms = |index: usize| {
                let read = (index % tiles * TILE..).zip(INPUTS[index / tiles]);
                let inside = read.filter(|(at, _)| (padding..padding + length).contains(at));
                inside.map(|(at, factor)| (at - padding, factor)).collect()
            };
            x = mix(x.move_axis(at, 0), &[POINTS, tiles], terms).move_axis(1, at + 1);
        }
        x.apply(Derived::Im2row(rest))
    }

    fn results<'g>(&self, points: Tensor<'g>, filters: Tensor<'g>) -> Tensor<'g> {
        let mut rows = points.shape();
        rows.pop();
        let mut shape = vec![1; rows.len()];
        shape[..self.axes].fill(POINTS);
        let chosen = points.builder().iota(filters.dim(0)).reshape(shape);
        let mut y = points.expert_matmul(filters, chosen.broadcast(rows));
        for axis in 0..self.axes {
            let (at, results) = self.locate(y, axis);
            let (tiles, products) = (y.dim(at).bound, y.move_axis(at, 1));
            let joined = [&[Dim::from(POINTS * tiles)], &products.shape()[2..]].concat();
            let terms = |index: usize| {
                let read = (index / TILE..).step_by(tiles);
                read.zip(RESULTS[index % TILE]).collect()
            };
            y = mix(products.reshape(joined), &[results], terms).move_axis(0, at - 1);
        }
        y
    }
}

/// Replaces the first axis of `x` by those of `shape`. Each entry is a sum of `terms`, which are old
/// entries with their factors.
fn mix<'g>(
    x: Tensor<'g>,
    shape: &[usize],
    terms: impl Fn(usize) -> Vec<(usize, f64)>,
) -> Tensor<'g> {
    let mut sums = Vec::from_iter((0..shape.iter().product()).map(terms));
    (sums.iter_mut()).for_each(|terms| terms.retain(|&(_, factor)| factor != 0.0));
    let longest = sums.iter().map(Vec::len).fold(1, usize::max);
    for terms in &mut sums {
        terms.resize(longest, (terms.first().map_or(0, |term| term.0), 0.0));
    }
    let (builder, mut table) = (x.builder(), [shape, &[longest]].concat());
    let indices = sums.iter().flatten().map(|term| term.0 as f64);
    let indices = builder.constant(indices, Type::new(DType::I32, table.clone()));
    table.resize(shape.len() + x.shape().len(), 1);
    let factors = sums.iter().flatten().map(|term| term.1);
    let factors = builder.constant(factors, Type::new(DType::F32, table));
    let products = x.gather(indices) * factors;
    let term = |term: usize| products.slice(shape.len(), term, 1);
    let sum = (1..longest).fold(term(0), |sum, next| sum + term(next));
    sum.reshape([shape, &x.ty().bounds()[1..]].concat())
}
