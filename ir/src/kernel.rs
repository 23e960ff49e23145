//! What one dispatch computes. A kernel names its buffers by slot, so equal layers share one.

use serde::{Deserialize, Serialize};

use crate::{
    Attention, Bucket, CacheType, CacheTypes, Coding, DType, ExprId, Exprs, Recurrence, Reducer,
    derived,
};

/// A position in a kernel's arguments.
pub type Slot = usize;

/// A buffer that a kernel reads or writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Argument {
    /// Its element type. For a packed matrix, that of the weights.
    pub dtype: DType,
    /// Whether the kernel writes it.
    pub written: bool,
}

/// A number of rows: `factor`, times the length of a symbol if there is one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Extent {
    /// The symbol that it grows with.
    pub symbol: Option<usize>,
    /// The rows for each unit of the symbol.
    pub factor: usize,
}

impl Extent {
    /// The count when each symbol has its entry in `lengths`.
    pub fn length(self, lengths: &[usize]) -> usize {
        self.factor * self.symbol.map_or(1, |symbol| lengths[symbol])
    }

    /// The largest count in a bucket.
    pub fn bound(self, bucket: &Bucket) -> usize {
        self.length(&bucket.0)
    }
}

/// Combines `value` over the columns `0..length`, once for each row.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Reduction {
    /// How values combine.
    pub by: Reducer,
    /// How many there are.
    pub length: usize,
    /// An `f32`, which may read the results of earlier reductions.
    pub value: ExprId,
}

/// Writes one element, converted to its argument's type. All of a point's values and indices are
/// computed before any is stored, since an output may take the place of an input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Store {
    /// The argument.
    pub slot: Slot,
    /// The element's position in it. A negative one, where [`Exprs::may_skip`] allows it, stores nothing.
    pub index: ExprId,
    /// What is written.
    pub value: ExprId,
}

/// For each row: the reductions in order, then the stores at each column.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Nest {
    /// How many rows.
    pub rows: Extent,
    /// How many columns the stores run over.
    pub columns: usize,
    /// What [`Expr::Reduced`](crate::Expr::Reduced) reads.
    pub reductions: Vec<Reduction>,
    /// The results.
    pub stores: Vec<Store>,
}

/// How a packed matrix holds its weights. Kernels are written per layout, never per format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Layout {
    /// `F32`, `F16` or `BF16` values.
    Float(DType),
    /// Integer codes and scales.
    Codes(Coding),
}

impl From<DType> for Layout {
    fn from(dtype: DType) -> Self {
        match dtype {
            DType::Quantized(format) => Layout::Codes(format.coding()),
            float => Layout::Float(float),
        }
    }
}

/// A matmul's input: `value * scale` at each row and each column below the depth.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Prologue {
    /// What `value` and `scale` may read.
    pub reductions: Vec<Reduction>,
    /// The part that varies along a row. After an RMS norm it reads no reduction, so one pass over
    /// the row can serve both.
    pub value: ExprId,
    /// The part that does not.
    pub scale: ExprId,
}

/// One packed matrix of a matmul, with its epilogue.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Part {
    /// The argument that holds the [`Matrix`](crate::Matrix).
    pub weights: Slot,
    /// How it is packed.
    pub layout: Layout,
    /// How many columns the stores run over.
    pub columns: usize,
    /// How many dot products each column has: 1, or 2 as for gate and up, or a RoPE pair.
    pub lanes: usize,
    /// The results, which read [`Expr::Lane`](crate::Expr::Lane).
    pub stores: Vec<Store>,
}

/// The matrices among which each row of a [`MatMul`] chooses. A part's packed matrix holds them one
/// after the other, so it has `count` times the part's columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Experts {
    /// How many there are.
    pub count: usize,
    /// The argument that has an `i32` for each row, which is clamped.
    pub chosen: Slot,
}

impl Experts {
    /// A part's columns times its lanes are a multiple of this, so experts are whole packed blocks.
    pub const UNIT: usize = 64;
}

/// One input times several matrices.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MatMul {
    /// How many rows the input has.
    pub rows: Extent,
    /// How long they are.
    pub depth: usize,
    /// The input.
    pub prologue: Prologue,
    /// If set, rows have different matrices.
    pub experts: Option<Experts>,
    /// Whether matrix cores may take `f32` weights. See [`Graph::rounds`](crate::Graph::rounds).
    pub rounds: bool,
    /// The matrices. None reads what another writes.
    pub parts: Vec<Part>,
}

/// Decodes rows of a packed matrix of one lane. Its arguments are the matrix, `i32` indices
/// (which are clamped) and the `f32` result `[rows, depth]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Lookup {
    /// How many indices there are.
    pub rows: Extent,
    /// How many rows the matrix has.
    pub entries: usize,
    /// How long they are.
    pub depth: usize,
    /// How it is packed.
    pub layout: Layout,
}

/// The keys or the values of an [`AttentionKernel`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Cache {
    /// The elements of one head.
    pub size: usize,
    /// How they are stored.
    pub ty: CacheType,
    /// The argument that has their scales, if they are quantized.
    pub scales: Option<Slot>,
    /// The distance between pages, positions in a page, heads, and a head's elements or words.
    /// The backend chooses their order, in [`Backend::cache_order`](crate::Backend::cache_order).
    pub strides: [usize; 4],
}

/// [`Op::Attention`](crate::Op::Attention). Its arguments are that op's six operands, then the
/// `f32` result, then its other operands. Sequences, positions and pages are clamped. Positions that
/// a token does not see may hold anything, NaN included.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct AttentionKernel {
    /// How many tokens.
    pub tokens: Extent,
    /// How many rows the page table has.
    pub sequences: Extent,
    /// How long they are.
    pub table_width: usize,
    /// How many pages the cache has.
    pub pages: usize,
    /// The positions in a page.
    pub page: usize,
    /// How many query heads.
    pub heads: usize,
    /// How many heads the cache has. Each serves `heads / kv_heads` neighbouring query heads.
    pub kv_heads: usize,
    /// The keys.
    pub keys: Cache,
    /// The values.
    pub values: Cache,
    /// The scale, the window, the cap and ALiBi.
    pub settings: Attention,
    /// Whether the result is followed by an `f32` sink for each head.
    pub sinks: bool,
}

impl AttentionKernel {
    /// The types of its caches.
    pub fn types(&self) -> CacheTypes {
        CacheTypes([self.keys.ty, self.values.ty])
    }

    /// By how much ALiBi lowers a head's scores for each position of distance.
    pub fn slope(&self, head: usize) -> Option<f64> {
        (self.settings.alibi).map(|max_bias| derived::slope(max_bias.0, self.heads, head))
    }

    /// What the caches hold for one position.
    pub fn position_bytes(&self) -> usize {
        let bytes = |cache: Cache| cache.ty.bytes(cache.size);
        self.kv_heads * (bytes(self.keys) + bytes(self.values))
    }
}

/// A kernel's anchor, with what is fused around it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Body {
    /// No anchor: loop nests, none of which reads what another writes.
    Loops(Vec<Nest>),
    /// A product with packed weights.
    MatMul(MatMul),
    /// Rows of packed weights.
    Lookup(Lookup),
    /// Attention over a paged cache.
    Attention(AttentionKernel),
    /// A linear recurrence.
    Recurrence(Recurrence),
}

/// What one dispatch computes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Kernel {
    /// Its buffers.
    pub arguments: Vec<Argument>,
    /// The expressions that the body names.
    pub exprs: Exprs,
    /// The work.
    pub body: Body,
}

impl Kernel {
    /// The most arguments that a kernel has. With the three that the runtime adds, their addresses
    /// fill the 128 bytes of push constants that every Vulkan device offers.
    pub const MAX_ARGUMENTS: usize = 13;
}
