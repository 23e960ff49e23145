//! The ops. Their serde names and fields are their spelling in the text form.

use std::hash::{Hash, Hasher};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::{Derived, Rule};

/// An `f64` that compares by its bits, so that ops and expressions can be hashed.
#[derive(Clone, Copy, Debug)]
pub struct Number(pub f64);

impl PartialEq for Number {
    fn eq(&self, other: &Self) -> bool {
        self.0.to_bits() == other.0.to_bits()
    }
}

impl Eq for Number {}

impl Hash for Number {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.to_bits().hash(state);
    }
}

// JSON has no infinities, so the text form spells them as strings.
impl Serialize for Number {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() && !self.0.is_finite() {
            return serializer.collect_str(&self.0);
        }
        serializer.serialize_f64(self.0)
    }
}

impl<'de> Deserialize<'de> for Number {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if !deserializer.is_human_readable() {
            return f64::deserialize(deserializer).map(Number);
        }
        let value = serde_json::Value::deserialize(deserializer)?;
        let number = value.as_f64().or_else(|| value.as_str()?.parse().ok());
        number
            .map(Number)
            .ok_or_else(|| de::Error::custom(format!("{value} is not a number")))
    }
}

/// A function of single elements. These are all that a backend's expression compiler has to know.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Function {
    /// `a + b`. Integer arithmetic wraps.
    Add,
    /// `a - b`.
    Sub,
    /// `a * b`.
    Mul,
    /// `a / b`. Integers round toward zero, and give 0 where `b` is not positive.
    Div,
    /// The smaller operand.
    Min,
    /// The larger operand.
    Max,
    /// 1 if `a < b`, else 0.
    Less,
    /// 1 if `a <= b`, else 0.
    LessEqual,
    /// 1 if `a == b`, else 0.
    Equal,
    /// `b` where the integer `a` is not 0, else `c`. The other operand has no effect, even a NaN.
    Select,
    /// The magnitude of a float.
    Abs,
    /// The largest whole float that is not above the operand.
    Floor,
    /// The square root.
    Sqrt,
    /// `e` to a power.
    Exp,
    /// The natural logarithm.
    Log,
    /// The sine, of radians.
    Sin,
    /// The cosine, of radians.
    Cos,
}

impl Function {
    /// How many operands it takes. Functions of one operand take floats only.
    pub fn arity(self) -> usize {
        use Function::*;
        match self {
            Select => 3,
            Add | Sub | Mul | Div | Min | Max | Less | LessEqual | Equal => 2,
            Abs | Floor | Sqrt | Exp | Log | Sin | Cos => 1,
        }
    }

    /// Whether the result is 0 or 1, whatever the operands' type.
    pub fn compares(self) -> bool {
        matches!(self, Function::Less | Function::LessEqual | Function::Equal)
    }

    /// The exact result. `integer` says whether the operands are `I32`.
    pub fn evaluate(self, operands: &[f64], integer: bool) -> f64 {
        use Function::*;
        let (a, b) = (operands[0], operands.get(1).copied().unwrap_or(0.0));
        let (i, j) = (a as i32, b as i32);
        match self {
            Add if integer => i.wrapping_add(j).into(),
            Sub if integer => i.wrapping_sub(j).into(),
            Mul if integer => i.wrapping_mul(j).into(),
            Div if integer => if j > 0 { i / j } else { 0 }.into(),
            Add => a + b,
            Sub => a - b,
            Mul => a * b,
            Div => a / b,
            Min => a.min(b),
            Max => a.max(b),
            Less => u8::from(a < b).into(),
            LessEqual => u8::from(a <= b).into(),
            Equal => u8::from(a == b).into(),
            Select => operands[if a != 0.0 { 1 } else { 2 }],
            Abs => a.abs(),
            Floor => a.floor(),
            Sqrt => a.sqrt(),
            Exp => a.exp(),
            Log => a.ln(),
            Sin => a.sin(),
            Cos => a.cos(),
        }
    }
}

/// How a reduction combines floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reducer {
    /// Their sum.
    Sum,
    /// The largest.
    Max,
}

impl Reducer {
    /// The result for no elements.
    pub fn identity(self) -> f64 {
        match self {
            Reducer::Sum => 0.0,
            Reducer::Max => f64::NEG_INFINITY,
        }
    }

    /// The function that combines two elements.
    pub fn function(self) -> Function {
        match self {
            Reducer::Sum => Function::Add,
            Reducer::Max => Function::Max,
        }
    }
}

/// Which two elements of a head RoPE turns together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Pairing {
    /// Elements `2i` and `2i + 1`: GGML's normal mode.
    Adjacent,
    /// Elements `i` and `i + n/2`: GGML's NeoX mode, and the order of transformers.
    Halves,
}

/// The settings of [`Op::Attention`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Attention {
    /// Multiplies each score.
    pub scale: Number,
    /// If set, a query sees only this many positions, ending with its last.
    pub window: Option<usize>,
    /// If set, a scaled score `s` becomes `cap * tanh(s / cap)`.
    pub soft_cap: Option<Number>,
    /// If set, the `max_bias` of [`Derived::Alibi`], which then lowers each score by its distance.
    pub alibi: Option<Number>,
}

/// What a node computes. Indices that point outside a tensor are clamped into it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[allow(missing_docs, reason = "each variant's comment covers its fields")]
pub enum Op {
    /// Given for each run.
    Input { name: String },
    /// Given once, when the graph is compiled.
    Weight { name: String },
    /// Kept between runs, and zero at first. Each `Scatter` makes its next version.
    State { name: String },
    /// Literal elements in row-major order, or one that fills the tensor.
    Constant { values: Vec<Number> },
    /// 0, 1, 2, … along one axis.
    Iota,

    /// The same elements in a new shape. Symbolic axes stay whole and in order.
    Reshape,
    /// Axis `i` of the result is axis `axes[i]` of the operand.
    Permute { axes: Vec<usize> },
    /// Every `step`th entry of an axis, from `start`.
    Slice {
        axis: usize,
        start: usize,
        step: usize,
    },
    /// Repeats axes of length 1, and adds leading axes.
    Broadcast,

    /// Converts to the node's element type.
    Cast,
    /// Combines the last axis, leaving it with length 1.
    Reduce { by: Reducer },
    /// Joins two tensors along an axis.
    Concat { axis: usize },
    /// `(table, indices)`: the table's entries along its first axis.
    Gather,
    /// `(state, indices [n], rows [n, ..])`: the state with rows replaced. An index counts through
    /// all the leading axes that the rows lack. The indices must differ from each other.
    Scatter,
    /// `(x [.., m, k], w [n, k] or [.., n, k])`: `x` times the transpose of `w`. With
    /// `(x [.., k], w [experts, n, k], chosen [..])`, each row of `x` has the matrix that it chose.
    #[serde(rename = "matmul")]
    MatMul,

    /// Divides by the root mean square of the last axis.
    RmsNorm { epsilon: Number },
    /// Gives the last axis mean 0 and variance 1.
    LayerNorm { epsilon: Number },
    /// Softmax over the last axis. A row of negative infinities gives zeros.
    Softmax,
    /// The first index of the largest element of the last axis, which is dropped.
    Argmax,
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
    /// `x * sigmoid(x)`.
    Silu,
    /// The hyperbolic tangent.
    Tanh,
    /// GELU, by the error function.
    Gelu,
    /// GELU, by its approximation with `tanh`.
    GeluTanh,
    /// `(x [tokens, heads, size], cos [tokens, n/2], sin)`: turns the first `n` of each head.
    Rope { pairing: Pairing },
    /// `(queries [tokens, heads, size], keys [pages, page, kv_heads, size], values, table
    /// [sequences, n], sequences [tokens], last [tokens])`. A token attends to positions `0..=last`
    /// of its sequence, whose row in the table lists its pages. A next operand `sinks [heads]` is a
    /// score that joins each head's softmax, with no value. Keys or values in `i32` are the words of
    /// a quantized [`CacheType`](crate::CacheType), and their scales are the last operands.
    Attention(Attention),
    /// `(state [slots, heads, key size, value size], slots [tokens], positions [tokens], values
    /// [tokens, heads, value size], ..)`: each token in turn changes its slot as the rule says, and
    /// gets a result like its values. At position 0 it first clears the slot. Nothing else may use
    /// the state.
    Recurrence { rule: Rule },

    /// A function of the elements of operands that have one shape.
    #[serde(untagged)]
    Map(Function),
    /// One of the ops that are run by their definitions alone.
    #[serde(untagged)]
    Derived(Derived),
}

impl Op {
    /// Whether it only maps indices.
    pub fn is_view(&self) -> bool {
        matches!(
            self,
            Op::Reshape | Op::Permute { .. } | Op::Slice { .. } | Op::Broadcast
        )
    }

    /// The name of an input, a weight or a state.
    pub fn name(&self) -> Option<&str> {
        match self {
            Op::Input { name } | Op::Weight { name } | Op::State { name } => Some(name),
            _ => None,
        }
    }
}
