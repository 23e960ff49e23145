//! The data of the tensorkiln compiler. A [`Graph`] says what to compute, a [`Plan`] says how and
//! where on a [`Target`], and a [`Program`] adds the code.
//!
//! | file | job |
//! |---|---|
//! | `types`, `format` | element types, shapes, and the quantized weight formats |
//! | `op`, `infer`, `expand` | the ops, their typing rules, and composite ops as primitives |
//! | `derived`, `image` | ops that are nothing but their definitions, such as pooling and top-k |
//! | `recurrence` | the scans of Mamba, RWKV and linear attention, as one op |
//! | `cache` | the types of a KV cache, and how a quantized one is written and read |
//! | `graph`, `builder`, `text` | the graph and its verifier, building one, its text form |
//! | `interpret` | the f64 interpreter that every backend is tested against |
//! | `expr`, `kernel` | what one dispatch computes |
//! | `target`, `gpus`, `backend` | what a machine can do, the built-in GPUs, and how passes ask a backend |
//! | `plan`, `program` | the lowered and the compiled graph |
//! | [`language`] | the inputs and outputs that all language models share |
//! | [`panels`] | the CPU backend's memory layouts |
#![forbid(unsafe_code)]

mod backend;
mod builder;
mod cache;
mod derived;
mod expand;
mod expr;
mod format;
mod gpus;
mod graph;
mod image;
mod infer;
mod interpret;
mod kernel;
pub mod language;
mod op;
pub mod panels;
mod plan;
mod program;
mod recurrence;
mod target;
mod text;
mod types;

pub use backend::{Backend, CacheRole, Config, Refusal, Tier, Tile};
pub use builder::{Builder, Tensor};
pub use cache::{AttentionOperands, CacheType, CacheTypes};
pub use derived::{Activation, Derived};
pub use expand::{expand, rewrite};
pub use expr::{COLUMN, Expr, ExprId, Exprs, ROW};
pub use format::{Block, Coding, Format, Levels};
pub use graph::{Graph, GraphError, Node, Value, WeightError, Weights};
pub use image::{Interpolation, Window};
pub use interpret::{Array, Interpreter, evaluate};
pub use kernel::{
    Argument, AttentionKernel, Body, Cache, Experts, Extent, Kernel, Layout, Lookup, MatMul, Nest,
    Part, Prologue, Reduction, Slot, Store,
};
pub use op::{Attention, Function, Number, Op, Pairing, Reducer};
pub use plan::{
    Bucket, Buffer, Constant, Home, Matrix, Place, Plan, Port, Recipe, Rows, Schedule, Selected,
    Step,
};
pub use program::{Code, Launch, MachineCode, Program};
pub use recurrence::{Recurrence, Rule};
pub use target::{Cpu, Device, Gpu, Target};
pub use types::{DType, Dim, Symbol, Type};
