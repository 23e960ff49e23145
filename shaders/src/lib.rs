//! GLSL templates, and the rules that fit them to a device.
//!
//! Each kind of kernel lists its tiers and tiles, best first, and builds a shader from one of them.
//! `fit` takes the first that builds, so a [`Config`] and its code cannot disagree.
//!
//! | file | job |
//! |---|---|
//! | `glsl/` | the templates |
//! | `shader` | fills a template: constants, shared memory, hooks and the grid |
//! | `unroll` | writes out the loops that a driver must not keep |
//! | `expression`, `hooks` | a kernel's expressions as GLSL functions |
//! | `layout` | how weights are packed |
//! | `loops`, `lookup`, `attention`, `recurrence` | the tiles and the shaders of those kernels |
//! | `matmul`, `dot`, `matrix` | the same for matmuls, by dot products or cooperative matrices |
#![forbid(unsafe_code)]

mod attention;
mod dot;
mod expression;
mod hooks;
mod layout;
mod lookup;
mod loops;
mod matmul;
mod matrix;
mod recurrence;
mod shader;
mod unroll;

use tensorkiln_ir::{
    Backend, Body, Bucket, CacheRole, Config, Gpu, Kernel, Matrix, Refusal, Selected, Tier, Tile,
};

use shader::Shader;
pub use shader::Source;

/// One Vulkan device, as the compiler sees it.
#[derive(Clone, Debug)]
pub struct VulkanBackend {
    gpu: Gpu,
}

impl VulkanBackend {
    /// The backend for a device that can do what `gpu` says.
    pub fn new(gpu: Gpu) -> Self {
        VulkanBackend { gpu }
    }
}

impl Backend for VulkanBackend {
    fn fit(&self, kernel: &Kernel, bucket: &Bucket) -> Result<Config, Refusal> {
        let job = Job {
            kernel,
            bucket,
            gpu: &self.gpu,
        };
        let tuned = self
            .gpu
            .tuned
            .get(&signature(kernel, bucket))
            .map(|&(tier, tile)| (tier, Ok(vec![tile])));
        let mut refusals = Vec::new();
        for (tier, tiles) in tuned.into_iter().chain(job.tiers()) {
            let first_fit = tiles.and_then(|tiles| {
                let mut built = tiles.into_iter().map(|tile| job.config(tier, tile));
                let best = built.next().unwrap_or(Err(Refusal("no tile fits".into())));
                best.or_else(|refusal| built.flatten().next().ok_or(refusal))
            });
            match first_fit {
                Ok(config) => return Ok(Config { refusals, ..config }),
                Err(refusal) => refusals.push(format!("{tier}: {refusal}")),
            }
        }
        Err(Refusal(refusals.join("; ")))
    }

    fn cache_order(&self, role: CacheRole) -> [usize; 4] {
        // Each is contiguous along the axis that its product sums over.
        match role {
            CacheRole::Keys => [0, 2, 1, 3],
            CacheRole::Values => [0, 2, 3, 1],
        }
    }

    fn packed_bytes(&self, matrix: &Matrix) -> usize {
        layout::Bands::of(matrix).bytes()
    }

    fn pack<'w>(
        &self,
        matrix: &Matrix,
        row: &(dyn Fn(usize, usize) -> &'w [u8] + Sync),
        packed: &mut [u8],
    ) {
        layout::pack(matrix, row, packed);
    }
}

/// The shader of each of a kernel's dispatches.
pub fn sources(selected: &Selected, gpu: &Gpu) -> Result<Vec<Source>, Refusal> {
    let job = Job {
        kernel: &selected.kernel,
        bucket: &selected.bucket,
        gpu,
    };
    let built = job.build(selected.config.tier, selected.config.tile)?;
    Ok(built.shaders.iter().map(Shader::source).collect())
}

/// Every way in which `gpu` can run a kernel, by tier and then from the most promising tile on.
pub fn candidates(selected: &Selected, gpu: &Gpu) -> Vec<(Tier, Vec<Tile>)> {
    let job = Job {
        kernel: &selected.kernel,
        bucket: &selected.bucket,
        gpu,
    };
    let fitting = |(tier, tiles): (Tier, Tiles)| {
        let tiles = tiles
            .ok()?
            .into_iter()
            .filter(|&tile| job.config(tier, tile).is_ok());
        Some((tier, tiles.collect()))
    };
    job.tiers().into_iter().filter_map(fitting).collect()
}

/// The key of a kernel in [`Gpu::tuned`]: all that decides which tile is best.
pub fn signature(kernel: &Kernel, bucket: &Bucket) -> String {
    match &kernel.body {
        Body::Loops(nests) => {
            let nests = nests.iter().map(|nest| {
                let lengths: String = nest
                    .reductions
                    .iter()
                    .map(|r| format!("/{}", r.length))
                    .collect();
                format!(" {}x{}{lengths}", nest.rows.bound(bucket), nest.columns)
            });
            format!("loops{}", nests.collect::<String>())
        }
        Body::MatMul(matmul) => {
            let dtype = |slot: usize| kernel.arguments[slot].dtype;
            let parts = matmul
                .parts
                .iter()
                .map(|part| format!(" {}x{}", dtype(part.weights), part.columns * part.lanes));
            let experts = matmul
                .experts
                .map(|experts| format!(" of {}", experts.count));
            format!(
                "matmul {}x{}{}",
                matmul.rows.bound(bucket),
                matmul.depth,
                parts.chain(experts).collect::<String>()
            )
        }
        Body::Lookup(lookup) => format!("lookup {}x{}", lookup.rows.bound(bucket), lookup.depth),
        Body::Recurrence(r) => {
            let (rule, tokens, heads) = (r.rule, r.tokens.bound(bucket), r.heads);
            format!("{rule} {tokens}x{heads}x{}x{}", r.key_size, r.value_size)
        }
        Body::Attention(a) => {
            let (tokens, sequences) = (a.tokens.bound(bucket), a.sequences.bound(bucket));
            let (heads, sizes) = (
                format!("{}/{}", a.heads, a.kv_heads),
                format!("{}/{}", a.keys.size, a.values.size),
            );
            let types = (a.types() != Default::default()).then(|| format!(" {}", a.types()));
            format!(
                "attention {tokens}x{heads}x{sizes} {sequences}x{}{}",
                a.table_width * a.page,
                types.unwrap_or_default()
            )
        }
    }
}

/// A tier's tiles from the best on, or why the tier cannot be used.
type Tiles = Result<Vec<Tile>, Refusal>;

fn require(condition: bool, reason: &str) -> Result<(), Refusal> {
    if condition {
        Ok(())
    } else {
        Err(Refusal(reason.into()))
    }
}

/// A kernel that is being fitted to a device.
#[derive(Clone, Copy)]
struct Job<'j> {
    kernel: &'j Kernel,
    bucket: &'j Bucket,
    gpu: &'j Gpu,
}

/// A kernel's shaders, with what they use.
#[derive(Default)]
struct Built<'j> {
    shaders: Vec<Shader<'j>>,
    workspace_bytes: usize,
    counters: usize,
    bytes_read: usize,
    operations: usize,
}

impl<'j> Job<'j> {
    /// Whether a thread can have about 200 registers and still leave room for others. Intel's narrow
    /// subgroups give it 128, as Apple's GPUs do, and wider ones are of phones or of older cards.
    fn is_roomy(self) -> bool {
        self.gpu.subgroup == Some(32) && (self.gpu.integer_dot || !self.gpu.unified)
    }

    fn tiers(self) -> Vec<(Tier, Tiles)> {
        match &self.kernel.body {
            Body::Loops(nests) => vec![(Tier::Portable, Ok(loops::tiles(self, nests)))],
            Body::Lookup(_) => vec![(Tier::Portable, Ok(vec![lookup::TILE]))],
            Body::MatMul(matmul) => matmul::tiers(self, matmul),
            Body::Recurrence(r) => vec![(Tier::Portable, Ok(recurrence::tiles(self, r)))],
            Body::Attention(attention) => attention::tiers(self, attention),
        }
    }

    fn build(self, tier: Tier, tile: Tile) -> Result<Built<'j>, Refusal> {
        let subgroup = self.gpu.subgroup.unwrap_or(1).max(32);
        let whole = tile.threads > 0 && tile.threads.is_multiple_of(subgroup);
        require(
            whole && tile.threads <= self.gpu.max_threads,
            "the workgroup's size does not suit the device",
        )?;
        match &self.kernel.body {
            Body::Loops(nests) => loops::build(self, nests, tile),
            Body::Lookup(lookup) => Ok(lookup::build(self, lookup, tile)),
            Body::MatMul(matmul) => matmul::build(self, matmul, tier, tile),
            Body::Recurrence(r) => recurrence::build(self, r, tile),
            Body::Attention(attention) => attention::build(self, attention, tier, tile),
        }
    }

    fn config(self, tier: Tier, tile: Tile) -> Result<Config, Refusal> {
        let (gpu, built) = (self.gpu, self.build(tier, tile)?);
        let shared_bytes = built
            .shaders
            .iter()
            .map(Shader::shared_bytes)
            .max()
            .unwrap_or(0);
        if shared_bytes > gpu.shared_memory {
            return Err(Refusal(format!(
                "needs {shared_bytes} bytes of shared memory, has {}",
                gpu.shared_memory
            )));
        }
        require(
            built
                .shaders
                .iter()
                .all(|shader| shader.grid()[2] <= gpu.max_groups),
            "needs too many workgroups",
        )?;
        let work =
            (built.bytes_read / gpu.bandwidth.max(1)).max(built.operations / gpu.gigaflops.max(1));
        Ok(Config {
            tier,
            tile,
            shared_bytes,
            workspace_bytes: built.workspace_bytes,
            counters: built.counters,
            nanoseconds: built.shaders.len() as u64 * gpu.barrier_nanoseconds + work as u64,
            refusals: Vec::new(),
        })
    }
}
