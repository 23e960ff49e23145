//! Orders the tiers of a matmul, and holds what their shaders have in common.

use itertools::Itertools;
use tensorkiln_ir::{Expr, MatMul, Part, Plan, Refusal, Tier, Tile};

use crate::layout::{self, Bands, TILE_DEPTH};
use crate::shader::Shader;
use crate::{Built, Job, Tiles, dot, hooks, matrix, require};

/// Up to this many rows, dot products keep up with the memory, and matrices would be mostly empty.
const FEW_ROWS: usize = 4;
/// But from these weights on, `fragments` makes up for its second dispatch with more than two rows.
const MANY_BYTES: usize = 16 << 20;

/// A matmul that is being fitted.
pub(crate) struct Product<'j> {
    pub(crate) job: Job<'j>,
    pub(crate) matmul: &'j MatMul,
    pub(crate) rows: usize,
    /// The tiles along the depth.
    pub(crate) tiles: usize,
    pub(crate) bands: Vec<Bands>,
}

pub(crate) fn tiers<'j>(job: Job<'j>, matmul: &'j MatMul) -> Vec<(Tier, Tiles)> {
    let product = Product::new(job, matmul);
    let dots = [Tier::IntegerDot, Tier::Portable].map(|tier| (tier, dot::tiles(&product, tier)));
    let matrices =
        [Tier::Fragments, Tier::Coopmat].map(|tier| (tier, matrix::tiles(&product, tier)));
    let long = matmul.experts.is_none() && product.rows > 2 && product.bytes() > MANY_BYTES;
    // Matrices of 8 by 8 read so much shared memory for their products that integers do better.
    let small = job.gpu.has_matrix_cores() && job.gpu.coopmat.iter().all(|[m, n, _]| m * n <= 64);
    if (product.streams() && !(long && matrices[0].1.is_ok())) || (small && dots[0].1.is_ok()) {
        [dots, matrices]
    } else {
        [matrices, dots]
    }
    .concat()
}

pub(crate) fn build<'j>(
    job: Job<'j>,
    matmul: &'j MatMul,
    tier: Tier,
    tile: Tile,
) -> Result<Built<'j>, Refusal> {
    let product = Product::new(job, matmul);
    require(tile.rows > 0 && tile.columns > 0, "the tile is empty")?;
    let mut built = match tier {
        Tier::Fragments | Tier::Coopmat => matrix::build(&product, tier, tile)?,
        _ => dot::build(&product, tier, tile)?,
    };
    if let Some(experts) = matmul.experts.filter(|_| product.routes(tile)) {
        let threads = tile.threads.max(job.gpu.max_threads.min(1024) / 128 * 128);
        let routes = product
            .shader("routes.glsl", threads, 1, tile)
            .define("GROUP_ROWS", tile.rows);
        built.shaders.insert(
            0,
            routes
                .shared("uint", "counts", experts.count)
                .shared("uint", "cursors", experts.count),
        );
    }
    let weights = 8 * product.bands.iter().map(|bands| bands.count).sum::<usize>() * matmul.depth;
    Ok(Built {
        bytes_read: product.bytes(),
        operations: 2 * product.rows * weights,
        ..built
    })
}

impl<'j> Product<'j> {
    fn new(job: Job<'j>, matmul: &'j MatMul) -> Self {
        let bands = |part: &Part| Bands::new(part.layout, part.columns * part.lanes, matmul.depth);
        Product {
            job,
            matmul,
            rows: matmul.rows.bound(job.bucket),
            tiles: matmul.depth.div_ceil(TILE_DEPTH),
            bands: matmul.parts.iter().map(bands).collect(),
        }
    }

    /// The most experts that the rows choose between them, or 1.
    fn matrices(&self) -> usize {
        self.matmul
            .experts
            .map_or(1, |experts| experts.count.min(self.rows))
    }

    /// The most bytes of weights that it reads.
    pub(crate) fn bytes(&self) -> usize {
        self.matrices() * self.bands.iter().map(|bands| bands.bytes()).sum::<usize>()
    }

    /// The rows that share a matrix, on average.
    pub(crate) fn sharing(&self) -> usize {
        self.rows.div_ceil(self.matrices())
    }

    /// Whether reading the weights is nearly all of the work.
    pub(crate) fn streams(&self) -> bool {
        self.matmul
            .experts
            .map_or(self.rows <= FEW_ROWS, |experts| self.rows <= experts.count)
    }

    /// Whether rows are first sorted by expert.
    pub(crate) fn routes(&self, tile: Tile) -> bool {
        self.matmul.experts.is_some() && tile.rows > 1
    }

    /// The most tiles down the rows. Each expert may leave one nearly empty.
    fn row_groups(&self, tile: Tile) -> usize {
        (self.rows + self.matrices() * (tile.rows - 1)) / tile.rows
    }

    /// The slots that a stage has to visit.
    pub(crate) fn slots(&self, tile: Tile) -> usize {
        if self.routes(tile) {
            self.staging(tile).0
        } else {
            self.rows
        }
    }

    /// The workgroups across each part, when one covers `columns` rows of weights.
    fn groups_across(&self, columns: usize) -> Vec<usize> {
        self.bands
            .iter()
            .map(|bands| (8 * bands.count).div_ceil(columns))
            .collect()
    }

    /// The blocks of results that have one workgroup, and those of the last wave, which have `shares`.
    pub(crate) fn blocks(&self, tile: Tile) -> (usize, usize) {
        let blocks = self.row_groups(tile) * self.groups_across(tile.columns).iter().sum::<usize>();
        let shared = usize::from(tile.shares > 1) * (blocks % self.job.gpu.units);
        (blocks - shared, shared)
    }

    pub(crate) fn groups(&self, tile: Tile) -> usize {
        let (unshared, shared) = self.blocks(tile);
        unshared + shared * tile.shares
    }

    pub(crate) fn strip_words(&self) -> usize {
        self.bands
            .iter()
            .map(|bands| bands.strip_words())
            .fold(1, usize::max)
    }

    /// The slots of a workspace, and where their values start, after their scales and routes.
    pub(crate) fn staging(&self, tile: Tile) -> (usize, usize) {
        let slots = self.row_groups(tile) * tile.rows;
        (
            slots,
            (4 * (2 * slots + 1)).next_multiple_of(Plan::ALIGNMENT),
        )
    }

    fn shader(
        &self,
        template: &'static str,
        threads: usize,
        groups: usize,
        tile: Tile,
    ) -> Shader<'j> {
        let (job, matmul) = (self.job, self.matmul);
        let reduces_first = job.kernel.exprs.reads(matmul.prologue.value, |expr| {
            matches!(expr, Expr::Reduced(_))
        });
        let mut shader = hooks::sized(Shader::new(job, template, threads, groups), job);
        if let Some(experts) = matmul.experts {
            shader = shader.numbers(&[("EXPERTS", experts.count), ("CHOSEN", experts.chosen)]);
        }
        if self.routes(tile) {
            shader = shader.define("ROUTES_AT", 4 * self.staging(tile).0);
        }
        shader
            .numbers(&[
                ("DEPTH", matmul.depth),
                ("TILES", self.tiles),
                ("REDUCES_FIRST", reduces_first.into()),
            ])
            .define("VALUES_AT", self.staging(tile).1)
            .extent("ROWS", matmul.rows)
    }

    /// A shader that prepares the input in `groups` workgroups.
    pub(crate) fn stage(&self, template: &'static str, groups: usize, tile: Tile) -> Shader<'j> {
        // A few rows are done soonest with a thread for each quad.
        let quads_each = if groups < self.job.gpu.units { 1 } else { 4 };
        let most = 1 << self.job.gpu.max_threads.min(1024).ilog2();
        let threads = (32 * self.tiles / quads_each)
            .next_power_of_two()
            .clamp(128, most.max(128));
        self.shader(template, threads, groups, tile)
    }

    /// A shader that multiplies.
    pub(crate) fn multiplier(&self, template: &'static str, tile: Tile) -> Shader<'j> {
        let parts = &self.matmul.parts;
        let matrices: Vec<_> = parts
            .iter()
            .map(|part| part.weights)
            .zip(self.bands.iter().copied())
            .collect();
        let firsts: Vec<usize> = (0..parts.len()).unique_by(|&at| parts[at].layout).collect();
        let layout = |part: &Part| {
            firsts
                .iter()
                .position(|&at| parts[at].layout == part.layout)
        };
        layout::describe(
            self.shader(template, tile.threads, self.groups(tile), tile),
            &matrices,
        )
        .numbers(&[("SPLIT", tile.split), ("ROW_GROUPS", self.row_groups(tile))])
        .define("SHARES", tile.shares.max(1))
        .define("UNSHARED", self.blocks(tile).0)
        .part_groups(&self.groups_across(tile.columns))
        .numbers(&[("GROUP_ROWS", tile.rows), ("GROUP_WIDTH", tile.columns)])
        .define("LAYOUTS", firsts.len())
        .table("LAYOUT", parts.iter().flat_map(layout))
        .table("FIRST_WITH", &firsts)
        .table("COLUMNS", parts.iter().map(|part| part.columns))
        .table("LANES", parts.iter().map(|part| part.lanes))
    }
}
