//! What passes ask a backend.

use serde::{Deserialize, Serialize};

use crate::{Bucket, Kernel, Matrix};

/// The kind of arithmetic, and so the template, that runs a kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Tier {
    /// Plain `f32` code, which runs anywhere.
    #[default]
    Portable,
    /// Vulkan: packed 8-bit dot products.
    IntegerDot,
    /// Vulkan: cooperative matrices, loaded from shared memory.
    Coopmat,
    /// Vulkan: cooperative matrices, filled in registers. See [`Gpu::fragments`](crate::Gpu).
    Fragments,
    /// CPU: AVX2 with FMA and F16C.
    Avx2,
    /// CPU: AVX2, with VNNI's 8-bit dot products.
    AvxVnni,
    /// CPU: AVX-512 with VNNI.
    Avx512,
    /// CPU: AVX-512, with products of `bf16`, to which the inputs of such weights are rounded.
    Avx512Bf16,
    /// CPU: AVX-512, with the tiles of AMX for many rows.
    Amx,
}

impl std::fmt::Display for Tier {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// How a kernel's work is divided. A field that a template does not use is 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tile {
    /// The threads of a workgroup.
    pub threads: usize,
    /// The rows that a workgroup covers.
    pub rows: usize,
    /// The columns that a workgroup covers.
    pub columns: usize,
    /// The pieces in which a sum is computed side by side.
    pub split: usize,
    /// The workgroups that share a tile of a matmul, each for a part of its depth. 0 counts as 1.
    pub shares: usize,
    /// How many of its own operands a subgroup multiplies with each one that it loads of the other.
    pub reuse: usize,
    /// Whether the input is prepared once for many readers: by a dispatch of its own for dot
    /// products, and in shared memory for cooperative matrices.
    pub staged: bool,
}

/// How a kernel runs on a device. Code is generated from the kernel and this alone.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Config {
    /// Which template.
    pub tier: Tier,
    /// How the work is divided.
    pub tile: Tile,
    /// The shared memory of a workgroup.
    pub shared_bytes: usize,
    /// Scratch memory that only this kernel uses, while it runs.
    pub workspace_bytes: usize,
    /// How many 32-bit counters it needs. It finds them zero and leaves them zero.
    pub counters: usize,
    /// Its estimated time, with every length at the bucket's bound.
    pub nanoseconds: u64,
    /// Why each better tier was refused.
    pub refusals: Vec<String>,
}

/// Why a device cannot run a kernel.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Refusal(pub String);

/// Which operand of attention a cache is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CacheRole {
    /// The keys.
    Keys,
    /// The values.
    Values,
}

/// One device of a target, as the compiler sees it.
pub trait Backend: Sync {
    /// The best way to run `kernel` with lengths up to those of `bucket`.
    fn fit(&self, kernel: &Kernel, bucket: &Bucket) -> Result<Config, Refusal>;

    /// The order in memory, outermost first, of a cache's axes: 0 is the page, 1 the position in
    /// it, 2 the head and 3 the element.
    fn cache_order(&self, role: CacheRole) -> [usize; 4];

    /// The size of `matrix` once it is packed.
    fn packed_bytes(&self, matrix: &Matrix) -> usize;

    /// Packs `matrix` into `packed`, which is zeroed and [`packed_bytes`](Self::packed_bytes) long.
    /// `row(column, lane)` gives one row of weights, as the model's file holds it.
    fn pack<'w>(
        &self,
        matrix: &Matrix,
        row: &(dyn Fn(usize, usize) -> &'w [u8] + Sync),
        packed: &mut [u8],
    );
}
