//! Element types and shapes.

use std::fmt;
use std::str::FromStr;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use crate::Format;

/// How a tensor's elements are stored. Ops read every type but `I32` as `F32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an `F32`.
    BF16,
    /// A 32-bit integer. Comparisons give 0 or 1 in this type.
    I32,
    /// Blocks of codes and scales. Only weights are quantized.
    Quantized(Format),
}

impl DType {
    /// The type that ops compute in when they read this one.
    pub fn computed(self) -> DType {
        if self == DType::I32 { self } else { DType::F32 }
    }

    /// How many neighbours along the last axis are stored as one unit.
    pub fn block(self) -> usize {
        match self {
            DType::Quantized(format) => format.block(),
            _ => 1,
        }
    }

    /// The size of `count` elements, which must be whole blocks.
    pub fn bytes(self, count: usize) -> usize {
        match self {
            DType::F32 | DType::I32 => 4 * count,
            DType::F16 | DType::BF16 => 2 * count,
            DType::Quantized(format) => count / format.block() * format.block_bytes(),
        }
    }

    /// Decodes little-endian `bytes` into `values`.
    pub fn decode(self, bytes: &[u8], values: &mut [f32]) {
        fn each<const N: usize>(bytes: &[u8], values: &mut [f32], read: impl Fn([u8; N]) -> f32) {
            for (value, &element) in values.iter_mut().zip(bytes.as_chunks().0) {
                *value = read(element);
            }
        }
        match self {
            DType::F32 => each(bytes, values, f32::from_le_bytes),
            DType::F16 => each(bytes, values, |b| f16::from_le_bytes(b).to_f32()),
            DType::BF16 => each(bytes, values, |b| bf16::from_le_bytes(b).to_f32()),
            DType::I32 => each(bytes, values, |b| i32::from_le_bytes(b) as f32),
            DType::Quantized(format) => format.decode(bytes, values),
        }
    }

    /// The first `count` elements in `bytes`, exactly.
    pub fn numbers(self, bytes: &[u8], count: usize) -> Vec<f64> {
        let bytes = &bytes[..self.bytes(count)];
        if self == DType::I32 {
            let words = bytes.as_chunks().0.iter();
            return words.map(|&word| i32::from_le_bytes(word).into()).collect();
        }
        let mut values = vec![0.0; count];
        self.decode(bytes, &mut values);
        values.into_iter().map(f64::from).collect()
    }

    /// The nearest value that this type holds. Integers truncate and saturate.
    pub fn round(self, value: f64) -> f64 {
        match self {
            DType::F16 => f16::from_f32(value as f32).to_f64(),
            DType::BF16 => bf16::from_f32(value as f32).to_f64(),
            DType::I32 => f64::from(value as i32),
            DType::F32 | DType::Quantized(_) => value,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            DType::F32 => "f32",
            DType::F16 => "f16",
            DType::BF16 => "bf16",
            DType::I32 => "i32",
            DType::Quantized(format) => format.name(),
        })
    }
}

impl FromStr for DType {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        [DType::F32, DType::F16, DType::BF16, DType::I32]
            .into_iter()
            .chain(Format::all().map(DType::Quantized))
            .find(|dtype| dtype.to_string() == name)
            .ok_or_else(|| format!("unknown element type `{name}`"))
    }
}

/// A length that is chosen for each run, from 0 to `bound`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Symbol {
    /// Its name in the text form.
    pub name: String,
    /// Its largest value.
    pub bound: usize,
}

/// The length of one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Dim {
    /// The length, or a symbolic axis's largest length.
    pub bound: usize,
    /// The index of the graph's [`Symbol`] that gives the length, if it varies.
    pub symbol: Option<usize>,
}

impl Dim {
    /// The length when each symbol has its entry in `lengths`.
    pub fn length(self, lengths: &[usize]) -> usize {
        self.symbol.map_or(self.bound, |symbol| lengths[symbol])
    }
}

impl From<usize> for Dim {
    fn from(bound: usize) -> Self {
        Dim {
            bound,
            symbol: None,
        }
    }
}

/// An element type and a row-major shape.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Type {
    /// The element type.
    pub dtype: DType,
    /// The axes, outermost first.
    pub shape: Vec<Dim>,
}

impl Type {
    /// A type from anything that lists dimensions, such as `[2, 3]`.
    pub fn new(dtype: DType, shape: impl IntoIterator<Item = impl Into<Dim>>) -> Self {
        Type {
            dtype,
            shape: shape.into_iter().map(Into::into).collect(),
        }
    }

    /// Each axis's largest length.
    pub fn bounds(&self) -> Vec<usize> {
        self.shape.iter().map(|dim| dim.bound).collect()
    }

    /// The largest number of elements.
    pub fn count(&self) -> usize {
        self.shape.iter().map(|dim| dim.bound).product()
    }

    /// Whether no axis but the first varies, as in an input or an output.
    pub fn has_fixed_rows(&self) -> bool {
        self.shape.iter().skip(1).all(|dim| dim.symbol.is_none())
    }

    /// The largest size in bytes.
    pub fn bytes(&self) -> usize {
        self.dtype.bytes(self.count())
    }

    /// The type as the text form spells it, such as `f32[tokens, 576]`.
    pub fn spelled(&self, symbols: &[Symbol]) -> String {
        let spell = |dim: &Dim| match dim.symbol.and_then(|symbol| symbols.get(symbol)) {
            Some(symbol) => symbol.name.clone(),
            None => dim.bound.to_string(),
        };
        let dims: Vec<String> = self.shape.iter().map(spell).collect();
        format!("{}[{}]", self.dtype, dims.join(", "))
    }
}
