//! A graph to check, with seeded weights and inputs.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{LazyLock, Mutex};

use half::{bf16, f16};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tensorkiln::Options;
use tensorkiln_ir::{Bucket, Builder, DType, Dim, Format, Graph, Op, Tensor, Type};

/// The elements of inputs, by name.
pub type Inputs = HashMap<String, Vec<f64>>;

/// One run: the length of each symbol, and the inputs.
pub struct Step {
    pub lengths: Vec<usize>,
    pub inputs: Inputs,
}

/// A graph, and the runs that one context makes of it, in order.
pub struct Case {
    pub name: String,
    pub graph: Graph,
    pub options: Options,
    pub steps: Vec<Step>,
    /// Whether its values can be so sensitive to rounding that any answer is within tolerance.
    pub chaotic: bool,
}

impl Case {
    /// A case that runs once, with each symbol at its bound.
    pub fn new(name: impl Into<String>, build: impl FnOnce(&Builder)) -> Self {
        let (name, builder) = (name.into(), Builder::default());
        build(&builder);
        let graph = builder.finish().unwrap_or_else(|e| panic!("{name}: {e}"));
        let bounds: Vec<usize> = graph.symbols.iter().map(|symbol| symbol.bound).collect();
        let case = Case {
            name,
            graph,
            options: Options::default(),
            steps: Vec::new(),
            chaotic: false,
        };
        case.runs([bounds])
    }

    /// Sets the buckets and the runs of a graph that has one symbol.
    pub fn rows(mut self, buckets: &[usize], lengths: &[usize]) -> Self {
        self.options.buckets = buckets.iter().map(|&rows| Bucket(vec![rows])).collect();
        self.runs(lengths.iter().map(|&rows| vec![rows]))
    }

    /// Sets the runs. Floats are drawn from a normal distribution, and integers from -20 to 20.
    pub fn runs(mut self, lengths: impl IntoIterator<Item = Vec<usize>>) -> Self {
        let mut random = seeded(&self.name);
        let step = |lengths: Vec<usize>| {
            let mut inputs = Inputs::new();
            for node in &self.graph.nodes {
                let Op::Input { name } = &node.op else {
                    continue;
                };
                let count = node.ty.shape.iter().map(|d| d.length(&lengths)).product();
                let element = |_: usize| match node.ty.dtype {
                    DType::I32 => random.random_range(-20..=20).into(),
                    float => float.round(normal(&mut random)),
                };
                inputs.insert(name.clone(), (0..count).map(element).collect());
            }
            Step { lengths, inputs }
        };
        self.steps = lengths.into_iter().map(step).collect();
        self
    }

    /// Changes one input in every run.
    pub fn input(mut self, name: &str, mut edit: impl FnMut(&mut StdRng, &mut [f64])) -> Self {
        let mut random = seeded((&self.name, name));
        for step in &mut self.steps {
            let values = step.inputs.get_mut(name).expect("the case has this input");
            edit(&mut random, values);
            values.iter_mut().for_each(|v| *v = f64::from(*v as f32));
        }
        self
    }

    /// Vectors are near 1, as a norm's weights are. Larger tensors are near 0.
    pub fn weights(&self) -> HashMap<String, Vec<u8>> {
        let mut random = seeded((&self.name, "weights"));
        let weights = self.graph.nodes.iter().filter_map(|node| {
            let Op::Weight { name } = &node.op else {
                return None;
            };
            let (dtype, count) = (node.ty.dtype, node.ty.count());
            if let DType::Quantized(format) = dtype {
                return Some((name.clone(), blocks(format, count, &mut random)));
            }
            let element = |_| match (dtype, node.ty.shape.len()) {
                (DType::I32, _) => random.random_range(-20..=20).into(),
                (_, 1) => 1.0 + 0.3 * normal(&mut random),
                _ => DEVIATION * normal(&mut random),
            };
            let values: Vec<f64> = (0..count).map(element).collect();
            Some((name.clone(), encode(dtype, &values)))
        });
        weights.collect()
    }
}

/// The standard deviation of a matrix's weights.
const DEVIATION: f64 = 0.04;

/// Draws weights from a pool of random blocks that happen to decode to ordinary values. That needs
/// no knowledge of the format, and reaches codes that no quantizer writes.
fn blocks(format: Format, count: usize, random: &mut StdRng) -> Vec<u8> {
    type Pool = Vec<Vec<u8>>;
    static POOLS: LazyLock<Mutex<HashMap<Format, Pool>>> = LazyLock::new(Mutex::default);
    let mut pools = POOLS.lock().unwrap();
    let pool = pools.entry(format).or_insert_with(|| {
        let (mut random, mut values) = (seeded(format.name()), vec![0.0; format.block()]);
        let candidate = || {
            let mut block = vec![0; format.block_bytes()];
            random.fill(&mut block[..]);
            DType::Quantized(format).decode(&block, &mut values);
            let mean = |f: fn(&f32) -> f32| values.iter().map(f).sum::<f32>() / values.len() as f32;
            let size = mean(|v| v * v).sqrt();
            let ordinary = (0.5..1.5).contains(&(f64::from(size) / DEVIATION));
            (ordinary && mean(|v| *v).abs() < size / 2.0).then_some(block)
        };
        std::iter::repeat_with(candidate)
            .flatten()
            .take(64)
            .collect()
    });
    let picks = (0..count / format.block()).map(|_| &pool[random.random_range(0..pool.len())][..]);
    picks.collect::<Vec<_>>().concat()
}

/// The bytes of `values` in a type that is not quantized.
pub fn encode(dtype: DType, values: &[f64]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(dtype.bytes(values.len()));
    for &value in values {
        match dtype {
            DType::I32 => bytes.extend((value as i32).to_le_bytes()),
            DType::F16 => bytes.extend(f16::from_f64(value).to_le_bytes()),
            DType::BF16 => bytes.extend(bf16::from_f64(value).to_le_bytes()),
            _ => bytes.extend((value as f32).to_le_bytes()),
        }
    }
    bytes
}

/// A number that depends on `key` alone.
pub fn hash(key: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    key.hash(&mut hasher);
    hasher.finish()
}

pub fn seeded(key: impl Hash) -> StdRng {
    StdRng::seed_from_u64(hash(key))
}

/// An `f32` with mean 0 and variance 1, from a sum of four uniform ones.
pub fn normal(random: &mut StdRng) -> f64 {
    let sum: f32 = random.random::<[f32; 4]>().iter().sum();
    f64::from((sum - 2.0) * 3f32.sqrt())
}

/// Every type that a matrix of weights may have.
pub fn weight_types() -> impl Iterator<Item = DType> {
    let floats = [DType::F32, DType::F16, DType::BF16];
    floats
        .into_iter()
        .chain(Format::all().map(DType::Quantized))
}

/// An input whose first axis may be a symbol.
pub fn input<'g>(
    builder: &'g Builder,
    name: &str,
    dtype: DType,
    rows: impl Into<Dim>,
    rest: &[usize],
) -> Tensor<'g> {
    let rest = rest.iter().map(|&length| length.into());
    builder.input(
        name,
        Type::new(dtype, [rows.into()].into_iter().chain(rest)),
    )
}

/// `x` times a new matrix of weights.
pub fn linear<'g>(x: Tensor<'g>, name: &str, dtype: DType, columns: usize) -> Tensor<'g> {
    let ty = Type::new(dtype, [columns, x.width().bound]);
    x.matmul(x.builder().weight(name, ty))
}

/// A new vector of weights, as wide as `x`.
pub fn vector<'g>(x: Tensor<'g>, name: &str) -> Tensor<'g> {
    x.builder().weight(name, Type::new(DType::F32, [x.width()]))
}

/// RMS norm, with new weights.
pub fn norm<'g>(x: Tensor<'g>, name: &str) -> Tensor<'g> {
    x.rms_norm(1e-5) * vector(x, name)
}
