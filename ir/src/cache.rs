//! The types of a KV cache, and how a quantized one is written and read.
//!
//! A quantized cache is two states. Each block of 32 neighbours in a head has an `f16` scale, and
//! as many `i32` words as a code has bits. The code of its element `e` is in word `e % bits`, from
//! bit `e - e % bits`, and stands for `(code - 2^(bits - 1)) * scale`.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{DType, Function, Reducer, Tensor, Type};

/// How a cache holds keys or values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CacheType {
    /// IEEE half precision.
    #[default]
    F16,
    /// The range of `f32`, with 8 bits of precision.
    BF16,
    /// Codes of 8 bits.
    Q8_0,
    /// Codes of 4 bits.
    Q4_0,
}

impl CacheType {
    /// Every type.
    pub const ALL: [CacheType; 4] = [Self::F16, Self::BF16, Self::Q8_0, Self::Q4_0];
    /// The elements that share a scale.
    pub const BLOCK: usize = 32;
    /// The order in memory of the axes of scales, on every device: positions are innermost.
    pub const SCALE_ORDER: [usize; 4] = [0, 2, 3, 1];

    /// The type of a cache that is these `elements`, with these `scales` if they are codes.
    pub fn of(elements: &Type, scales: Option<&Type>) -> Option<CacheType> {
        let Some(scales) = scales else {
            return [Self::F16, Self::BF16]
                .into_iter()
                .find(|ty| ty.dtype() == elements.dtype);
        };
        let ((words, rows), (blocks, same)) =
            (elements.shape.split_last()?, scales.shape.split_last()?);
        let suits = rows == same && scales.dtype == DType::F16 && blocks.symbol.is_none();
        [Self::Q8_0, Self::Q4_0]
            .into_iter()
            .find(|ty| suits && words.bound == ty.bits() * blocks.bound)
    }

    /// The type of the state that holds its elements.
    pub fn dtype(self) -> DType {
        match self {
            Self::F16 => DType::F16,
            Self::BF16 => DType::BF16,
            Self::Q8_0 | Self::Q4_0 => DType::I32,
        }
    }

    /// Whether it has codes and scales.
    pub fn is_quantized(self) -> bool {
        self.dtype() == DType::I32
    }

    /// The width of an element, without its scale.
    pub fn bits(self) -> usize {
        match self {
            Self::F16 | Self::BF16 => 16,
            Self::Q8_0 => 8,
            Self::Q4_0 => 4,
        }
    }

    /// The size of `count` elements with their scales.
    pub fn bytes(self, count: usize) -> usize {
        count * self.bits() / 8 + usize::from(self.is_quantized()) * 2 * count / Self::BLOCK
    }

    /// The code that stands for 0.
    pub fn offset(self) -> usize {
        1 << (self.bits() - 1)
    }

    /// The words and the scales of `rows [n, heads, size]`, whose heads are whole blocks. The
    /// element of a block that is farthest from 0 gets the code 0.
    #[track_caller]
    pub fn quantize(self, rows: Tensor<'_>) -> [Tensor<'_>; 2] {
        let (bits, offset) = (self.bits(), self.offset() as f64);
        let (heads, count) = (rows.dim(1).bound, rows.width().bound / Self::BLOCK);
        // The words get their scales from a view of their own, so they need not wait for the others.
        let blocks = rows.join_heads().heads(Self::BLOCK);
        let codes = blocks / scale(blocks, offset).cast(DType::F16) + (offset + 0.5);
        let codes = codes.cast(DType::I32).at_most(2.0 * offset - 1.0);
        let field = |start| codes.at_least(0.0).slice(2, start, bits);
        let starts = (0..Self::BLOCK - bits).step_by(bits).rev();
        let words = starts.fold(field(Self::BLOCK - bits), |higher, start| {
            higher * (2.0 * offset) + field(start)
        });
        [
            words.reshape_last(2, &[heads, count * bits]),
            scale(rows.heads(Self::BLOCK), offset).join_heads(),
        ]
    }

    /// The elements that `words` and `scales` stand for.
    #[track_caller]
    pub fn dequantize<'g>(self, words: Tensor<'g>, scales: Tensor<'g>) -> Tensor<'g> {
        let (bits, offset) = (self.bits(), self.offset() as f64);
        let words = words.reshape_last(1, &[scales.width().bound, 1, bits]);
        let places = (0..Self::BLOCK).step_by(bits).map(|at| (at as f64).exp2());
        let ty = Type::new(DType::I32, [Self::BLOCK / bits, 1]);
        // Division rounds toward zero, so the bits of a negative word are flipped meanwhile.
        let negative = words.map(Function::Less, &[words.scalar(0.0)]);
        let flipped = |x: Tensor<'g>| negative.select(-1.0 - x, x);
        let shifted = flipped(words) / words.builder().constant(places, ty);
        let levels = flipped(shifted - shifted / (2.0 * offset) * (2.0 * offset) - offset);
        (levels.cast(DType::F32).join_heads() * scales.reshape_last(0, &[1])).join_heads()
    }
}

fn scale(blocks: Tensor<'_>, offset: f64) -> Tensor<'_> {
    let [above, below] = [blocks, -blocks].map(|side| side.reduce(Reducer::Max));
    above.map(Function::Less, &[below]).select(below, -above) * (1.0 / offset)
}

impl fmt::Display for CacheType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// The types of the keys and of the values, spelled `q8_0` if they are the same, else `q8_0,q4_0`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct CacheTypes(pub [CacheType; 2]);

impl FromStr for CacheTypes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let named = |name: &str| {
            let mut all = CacheType::ALL.into_iter();
            all.find(|ty| name.eq_ignore_ascii_case(&ty.to_string()))
                .ok_or_else(|| format!("a KV cache is f16, bf16, q8_0 or q4_0, not `{name}`"))
        };
        let (keys, values) = text.split_once(',').unwrap_or((text, text));
        Ok(CacheTypes([named(keys)?, named(values)?]))
    }
}

impl fmt::Display for CacheTypes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            [keys, values] if keys == values => write!(f, "{keys}"),
            [keys, values] => write!(f, "{keys},{values}"),
        }
    }
}

/// The operands of [`Op::Attention`](crate::Op::Attention), or something for each of them.
#[derive(Clone, Copy, Debug)]
pub struct AttentionOperands<T> {
    /// The queries, the keys, the values, the table, the sequences and the last positions.
    pub usual: [T; 6],
    /// The sinks.
    pub sinks: Option<T>,
    /// The scales of the keys and of the values.
    pub scales: [Option<T>; 2],
}

impl<T: Copy> AttentionOperands<T> {
    /// Tells `operands` apart, unless there are too few or too many.
    pub fn new(operands: &[T], dtype: impl Fn(T) -> DType) -> Option<Self> {
        let (&usual, rest) = operands.split_first_chunk()?;
        let mut rest = rest.iter().copied();
        let mut scales = |cache| match dtype(cache) {
            DType::I32 => rest.next_back().map(Some),
            _ => Some(None),
        };
        let (of_values, of_keys) = (scales(usual[2])?, scales(usual[1])?);
        (rest.len() <= 1).then(|| AttentionOperands {
            usual,
            sinks: rest.next(),
            scales: [of_keys, of_values],
        })
    }

    /// The keys and the values, each with its scales.
    pub fn caches(&self) -> [(T, Option<T>); 2] {
        [0, 1].map(|cache| (self.usual[1 + cache], self.scales[cache]))
    }
}
