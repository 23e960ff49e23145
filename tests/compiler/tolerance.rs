//! How far a result may be from the interpreter's. The variance of the rounding error is carried
//! through the graph element by element, so no tolerance is chosen by hand, and an exact
//! computation must give the exact answer.

use std::rc::Rc;

use tensorkiln_ir::{
    Array, Body, CacheType, DType, Device, Function, Graph, Layout, Node, Op, Plan, Recurrence,
    Reducer, Schedule, Step, Tier, Value, evaluate,
};

/// The standard deviations by which one element may be off.
const LIMIT: f64 = 7.0;
/// The standard deviations by which many elements may be off, in the quadratic mean.
const MEAN_LIMIT: f64 = 2.0;
/// The relative error of an `f32` operation. Vulkan allows a few of these.
const SINGLE: f64 = f32::EPSILON as f64;
/// The relative error of rounding to `f16`, in either direction.
const HALF: f64 = 1.0 / 2048.0;
/// The bits by which that is coarser than `f32`.
const HALF_DROPS: u8 = 12;
/// Stands for an infinite variance, and still gives 0 when multiplied by 0.
const UNBOUNDED: f64 = 1e200;

/// The shortcuts that the kernels of a run may take.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Arithmetic {
    /// Matmuls round their input to 8 bits, with a scale for each block of quantized weights.
    bytes: bool,
    /// The bits of an `f32` that matmuls drop from both operands.
    matmul: u8,
    /// The bits that attention drops.
    attention: u8,
}

fn dropped_bits(tier: Tier) -> u8 {
    match tier {
        Tier::Coopmat | Tier::Fragments => HALF_DROPS,
        // The sum of two `bf16`.
        Tier::Amx => 6,
        Tier::Avx512Bf16 => 15,
        _ => 0,
    }
}

impl Arithmetic {
    pub fn of(plan: &Plan, schedule: &Schedule) -> Self {
        let mut arithmetic = Arithmetic::default();
        for step in &schedule.steps {
            let &Step::Run { kernel, .. } = step else {
                continue;
            };
            let selected = &plan.kernels[kernel];
            let dropped = dropped_bits(selected.config.tier);
            match &selected.kernel.body {
                Body::MatMul(matmul) => {
                    let codes = (matmul.parts.iter()).any(|p| matches!(p.layout, Layout::Codes(_)));
                    let integers = selected.config.tier == Tier::IntegerDot;
                    arithmetic.bytes |= codes && (integers || selected.device == Device::Cpu);
                    arithmetic.matmul = arithmetic.matmul.max(dropped);
                }
                Body::Attention(attention) => {
                    // The matrices have the type of the cache.
                    let brain = dropped > 0 && attention.keys.ty == CacheType::BF16;
                    let dropped = dropped + 3 * u8::from(brain);
                    arithmetic.attention = arithmetic.attention.max(dropped);
                }
                _ => {}
            }
        }
        arithmetic
    }
}

/// The variance of each element's error, or nothing for a tensor that is exact.
pub type Variance = Option<Rc<Array>>;

/// The variance of each output in each run, given the interpreter's value of every node.
pub fn variances(
    graph: &Graph,
    traces: &[Vec<Rc<Array>>],
    arithmetic: &[Arithmetic],
) -> Vec<Vec<Variance>> {
    let mut variances: Vec<Variance> = vec![None; graph.nodes.len()];
    let run = |(values, &arithmetic): (&Vec<Rc<Array>>, _)| {
        for (value, node) in graph.iter() {
            if !matches!(node.op, Op::State { .. }) {
                let known = |&Value(index): &Value| Known {
                    weight: weight(graph, Value(index)),
                    value: &values[index],
                    variance: variances[index].as_deref(),
                };
                let operands: Vec<Known> = node.operands.iter().map(known).collect();
                let mut state = None;
                let mut data = match graph.recurrence(node) {
                    Some(recurrence) => recurred(&recurrence, &operands, &mut state),
                    None => propagate(node, &values[value.0], &operands, arithmetic),
                };
                // Both factors have the same error. In a high power, that is too much to ignore.
                if is_square(node) && is_square(&graph[node.operands[0]]) {
                    data.iter_mut().for_each(|variance| *variance *= 2.0);
                }
                if let Some(state) = state {
                    variances[node.operands[0].0] = Some(Rc::new(state));
                }
                let shape = values[value.0].shape.clone();
                let exact = data.iter().all(|&variance| variance == 0.0);
                variances[value.0] = (!exact).then(|| Rc::new(Array { shape, data }));
            }
            if let Some(state) = graph.state_of(value) {
                variances[state.0] = variances[value.0].clone();
            }
        }
        let outputs = graph.outputs.iter();
        outputs.map(|(_, v)| variances[v.0].clone()).collect()
    };
    traces.iter().zip(arithmetic).map(run).collect()
}

fn is_square(node: &Node) -> bool {
    node.op == Op::Map(Function::Mul) && node.operands[0] == node.operands[1]
}

/// The type of the weight that a value is, or is taken from as chosen experts are.
fn weight(graph: &Graph, value: Value) -> Option<DType> {
    match graph[value].op {
        Op::Weight { .. } => Some(graph[value].ty.dtype),
        Op::Gather | Op::Reshape => weight(graph, graph[value].operands[0]),
        _ => None,
    }
}

/// An operand.
struct Known<'a> {
    weight: Option<DType>,
    value: &'a Array,
    variance: Option<&'a Array>,
}

impl Known<'_> {
    /// An element's value and variance.
    fn at(&self, index: usize) -> (f64, f64) {
        let variance = self.variance.map_or(0.0, |variance| variance.data[index]);
        (self.value.data[index], variance)
    }

    fn map(&self, element: impl Fn(usize, f64, f64) -> f64) -> Array {
        let element = |index| {
            let (value, variance) = self.at(index);
            element(index, value, variance)
        };
        Array {
            shape: self.value.shape.clone(),
            data: (0..self.value.data.len()).map(element).collect(),
        }
    }

    fn variances(&self) -> Array {
        self.map(|_, _, variance| variance)
    }

    /// The largest square in each block of a row, which sets the scale that the block shares.
    fn peaks(&self, block: usize) -> Vec<f64> {
        let peak = |block: &[f64]| block.iter().fold(0.0, |peak: f64, x| peak.max(x * x));
        self.value.data.chunks(block).map(peak).collect()
    }
}

/// The variance of each element of `result`. No elements means that all are exact.
fn propagate(node: &Node, result: &Array, operands: &[Known], shortcuts: Arithmetic) -> Vec<f64> {
    let (dtype, count) = (node.ty.dtype, result.data.len());
    let exact = operands.iter().all(|operand| operand.variance.is_none());
    // Moves variances as the node moves elements.
    let moved = |arrays: &[&Array]| {
        let mut node = node.clone();
        node.ty.dtype = DType::F32;
        evaluate(&node, result.shape.clone(), arrays).data
    };
    match (&node.op, operands) {
        _ if count == 0 => Vec::new(),
        (Op::Constant { .. }, _) => (result.data.iter())
            .map(|&value| converted(dtype, value, 0.0))
            .collect(),
        (Op::Cast, [x]) => x.map(|_, x, variance| converted(dtype, x, variance)).data,
        (&Op::Map(function), _) => {
            let element = |i: usize| {
                let at = |n: usize| operands.get(n).map_or((0.0, 0.0), |operand| operand.at(i));
                mapped(function, result.data[i], at(0), at(1), at(2)).min(UNBOUNDED)
            };
            let skip = exact && (dtype == DType::I32 || function == Function::Select);
            (0..if skip { 0 } else { count }).map(element).collect()
        }
        (&Op::Reduce { by }, [x]) => {
            let width = x.value.data.len() / count;
            let row =
                |i: usize| reduced(by, result.data[i], (0..width).map(|k| x.at(i * width + k)));
            (0..count).map(row).collect()
        }
        (Op::MatMul, [x, w]) => {
            let depth = *x.value.shape.last().unwrap();
            let (block, dropped) = match w.weight {
                Some(dtype) => (dtype.block(), shortcuts.matmul),
                None => (1, shortcuts.attention),
            };
            let operand = square(SINGLE * f64::from((1 << dropped) - 1));
            let bytes = shortcuts.bytes && block > 1;
            // Weights are decoded as a product less a minimum, which may be larger than the result.
            let (x_peaks, w_peaks) = (x.peaks(block), w.peaks(block));
            let sum = summation(depth);
            let x_variances = x.map(|i, x, variance| {
                let rounded = (x_peaks[i / block] / square(127.0) / 12.0).min(x * x);
                variance + operand * x * x + if bytes { rounded } else { 0.0 }
            });
            // Unlike inputs, weights are not scaled into the range of `f16`, and may be subnormal.
            let subnormal = f64::from(dropped == HALF_DROPS) * square(HALF / 32_768.0);
            let w_variances =
                w.map(|i, _, variance| variance + (operand + sum) * w_peaks[i / block] + subnormal);
            let [x_squares, w_squares] = [x, w].map(|known| known.map(|_, value, _| value * value));
            let (from_x, from_w) = (
                moved(&[&x_variances, &w_squares]),
                moved(&[&x_squares, &w_variances]),
            );
            let total = |i: usize| from_x[i] + from_w[i] + sum * square(result.data[i]);
            (0..count).map(total).collect()
        }
        (Op::Scatter, [state, indices, rows]) => {
            let rows = rows.map(|_, x, variance| converted(dtype, x, variance));
            moved(&[&state.variances(), indices.value, &rows])
        }
        _ if exact => Vec::new(),
        (Op::Gather, [table, indices]) => {
            let width = count / indices.value.data.len();
            let variances = moved(&[&table.variances(), indices.value]).into_iter();
            let unsure = |i: usize| (indices.at(i / width).1 * UNBOUNDED).min(UNBOUNDED);
            variances.enumerate().map(|(i, v)| v + unsure(i)).collect()
        }
        _ => {
            let variances: Vec<Array> = operands.iter().map(Known::variances).collect();
            moved(&variances.iter().collect::<Vec<_>>())
        }
    }
}

/// The variances of a recurrence's result. Those of its next state go to `next`.
fn recurred(recurrence: &Recurrence, operands: &[Known], next: &mut Option<Array>) -> Vec<f64> {
    let pairs = |known: &Known| Vec::from_iter((0..known.value.data.len()).map(|i| known.at(i)));
    let (mut state, floats) = (
        pairs(&operands[0]),
        Vec::from_iter(operands[3..].iter().map(pairs)),
    );
    let apply = |function: Function, a: (f64, f64), b: (f64, f64)| {
        let y = function.evaluate(&[a.0, b.0], false);
        (y, mapped(function, y, a, b, b))
    };
    let indices = [1, 2].map(|index| &operands[index].value.data[..]);
    let floats = Vec::from_iter(floats.iter().map(Vec::as_slice));
    let result = recurrence.evaluate(&mut state, indices, &floats, apply);
    *next = Some(operands[0].map(|index, _, _| state[index].1));
    result.into_iter().map(|(_, variance)| variance).collect()
}

fn square(x: f64) -> f64 {
    x * x
}

/// Whether an error with this variance may bridge `distance`.
fn within_reach(distance: f64, variance: f64) -> bool {
    square(distance) < square(LIMIT) * variance
}

/// The variance of adding `count` terms in any order, relative to their squares.
fn summation(count: usize) -> f64 {
    square(SINGLE) * (1.0 + count as f64 / 16.0)
}

/// Whether `f32` arithmetic on exact operands gives this result exactly, as it does in counting.
fn whole(y: f64) -> bool {
    y.fract() == 0.0 && y.abs() < f64::from(1 << 24)
}

fn converted(dtype: DType, x: f64, variance: f64) -> f64 {
    match dtype {
        _ if !x.is_finite() => 0.0,
        DType::I32 if within_reach(x - x.round(), variance) => variance + 0.1,
        DType::I32 => 0.0,
        // An inexact value may round to the other neighbour. Devices may flush subnormals.
        DType::F16 if variance > 0.0 || x.abs() < 1e-4 => {
            variance + square(HALF * x) + square(x.abs().min(1e-5))
        }
        DType::BF16 if variance > 0.0 => variance + square(8.0 * HALF * x),
        DType::F16 | DType::BF16 => 0.0,
        _ => variance + square(x - f64::from(x as f32)),
    }
}

/// The variance of `y = function(a, b, c)`: to the first order, where that is enough.
fn mapped(function: Function, y: f64, a: (f64, f64), b: (f64, f64), c: (f64, f64)) -> f64 {
    use Function::*;
    let ((a, va), (b, vb), (c, vc)) = (a, b, c);
    let shifts = function == Mul && b.abs().log2().fract() == 0.0 && f64::from(y as f32) == y;
    let exact = va + vb == 0.0 && (whole(y) || y.is_infinite() || shifts);
    let rounding = if exact { 0.0 } else { square(SINGLE * y) };
    match function {
        Add | Sub => va + vb + rounding,
        Mul => square(b) * va + square(a) * vb + va * vb + rounding,
        Div if within_reach(b, vb) => UNBOUNDED,
        Div => (va + square(y) * vb) / square(b) + square(SINGLE * y),
        Min | Max if within_reach(a - b, va + vb) => va.max(vb),
        Min | Max => [va, vb][usize::from(y == b)],
        // In argmax, an element is compared with a copy of itself.
        Equal if a == b => 0.0,
        Less | LessEqual | Equal => f64::from(within_reach(a - b, va + vb)),
        Select if va > 0.0 => square(b - c) + vb + vc,
        Select => [vb, vc][usize::from(a == 0.0)],
        Abs => va,
        Floor => converted(DType::I32, a, va),
        Sqrt => (va / (4.0 * a)).min(va.sqrt()) + square(SINGLE * y),
        // The argument is first scaled or reduced, with an error that grows with it.
        Exp if y == 0.0 => 0.0,
        Exp => {
            let carried = (LIMIT * va.sqrt()).exp_m1() / LIMIT;
            square(y) * (square(carried) + square(SINGLE * (1.0 + a.abs())))
        }
        Sin | Cos => va + square(2.0 * SINGLE * (1.0 + a.abs())),
        Log => va / square(a) + square(SINGLE * (1.0 + y.abs())),
    }
}

fn reduced(by: Reducer, y: f64, terms: impl ExactSizeIterator<Item = (f64, f64)>) -> f64 {
    if by == Reducer::Max {
        let rivals = terms.filter(|&(x, variance)| within_reach(y - x, variance));
        return rivals.fold(0.0, |largest, (_, variance)| largest.max(variance));
    }
    // The terms may share one error, so their deviations add, rather than their variances.
    let (count, mut deviation, mut squares, mut exact) = (terms.len(), 0.0, y * y, whole(y));
    for (x, variance) in terms {
        deviation += variance.sqrt();
        squares += x * x;
        exact &= whole(x);
    }
    square(deviation)
        + if exact {
            0.0
        } else {
            summation(count) * squares
        }
}

/// The largest error in standard deviations, or what is wrong with `found`.
pub fn compare(found: &[f64], expected: &Array, variance: &Variance) -> Result<f64, String> {
    let (count, shape) = (expected.data.len(), &expected.shape);
    if found.len() != count {
        return Err(format!("has {} elements, not {count}", found.len()));
    }
    // The floor lets devices flush subnormal numbers to zero.
    let deviation = |i: usize| variance.as_ref().map_or(0.0, |v| v.data[i].sqrt()) + 1e-37;
    let error = |i: usize| match (found[i], expected.data[i]) {
        (a, b) if a == b || (a.is_nan() && b.is_nan()) => 0.0,
        (a, b) => ((a - b).abs() / deviation(i)).min(f64::INFINITY),
    };
    let wrong: Vec<usize> = (0..count).filter(|&i| error(i) > LIMIT).collect();
    if let (Some(&first), Some(&last)) = (wrong.first(), wrong.last()) {
        let describe = |i: usize| {
            let place =
                (0..shape.len()).map(|a| i / shape[a + 1..].iter().product::<usize>() % shape[a]);
            let (found, expected) = (found[i] as f32, expected.data[i] as f32);
            let (place, allowed) = (place.collect::<Vec<_>>(), LIMIT * deviation(i));
            format!("{place:?} is {found:?}, not {expected:?} ± {allowed:.1e}")
        };
        let (wrong, first, last) = (wrong.len(), describe(first), describe(last));
        return Err(format!(
            "{wrong} of {shape:?} wrong: first {first}; last {last}"
        ));
    }
    let mean = ((0..count).map(|i| square(error(i))).sum::<f64>() / count as f64).sqrt();
    if count >= 64 && mean > MEAN_LIMIT {
        return Err(format!("is {mean:.1} standard deviations off, on average"));
    }
    Ok((0..count).map(error).fold(0.0, f64::max))
}

/// Whether so much is allowed that a comparison would say little: half the size of the values,
/// in most elements.
pub fn too_loose(expected: &Array, variance: &Variance) -> bool {
    let finite = expected.data.iter().filter(|value| value.is_finite());
    let power = finite.map(|&value| square(value)).sum::<f64>() / expected.data.len() as f64;
    variance.as_ref().is_some_and(|variance| {
        let loose = (variance.data.iter()).filter(|&&v| within_reach(power.sqrt() / 2.0, v));
        variance.data.len() >= 16 && power > 0.0 && 2 * loose.count() > variance.data.len()
    })
}
