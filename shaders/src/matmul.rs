//! Orders the tiers of a matmul, and holds what their shaders have in common.

use tensorkiln_ir::{Expr, MatMul, Part, Plan, Refusal, Tier, Tile};

use crate::layout::{self, Bands, TILE_DEPTH};
use crate::shader::Shader;
use crate::{Built, Job, Tiles, dot, hooks, matrix};

/// Up to this many rows, dot products keep up with the memory, and matrices would be mostly empty.
const FEW_ROWS: usize = 4;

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
    if product.rows <= FEW_ROWS {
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
    let built = match tier {
        Tier::Fragments | Tier::Coopmat => matrix::build(&product, tier, tile)?,
        _ => dot::build(&product, tier, tile)?,
    };
    let weights = 8 * product.bands.iter().map(|bands| bands.count).sum::<usize>() * matmul.depth;
    let bytes_read = product.bands.iter().map(|bands| bands.bytes()).sum();
    Ok(Built {
        bytes_read,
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

    /// The workgroups across each part, when one covers `columns` rows of weights.
    fn groups_across(&self, columns: usize) -> Vec<usize> {
        self.bands
            .iter()
            .map(|bands| (8 * bands.count).div_ceil(columns))
            .collect()
    }

    pub(crate) fn groups(&self, tile: Tile) -> usize {
        self.rows.div_ceil(tile.rows) * self.groups_across(tile.columns).iter().sum::<usize>()
    }

    pub(crate) fn strip_words(&self) -> usize {
        self.bands
            .iter()
            .map(|bands| bands.strip_words())
            .fold(1, usize::max)
    }

    /// The rows of a workspace, and where their values start, after a scale for each.
    pub(crate) fn staging(&self, tile: Tile) -> (usize, usize) {
        let rows = self.rows.next_multiple_of(tile.rows);
        (rows, (4 * rows).next_multiple_of(Plan::ALIGNMENT))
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
        hooks::sized(Shader::new(job, template, threads, groups), job)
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
        layout::describe(
            self.shader(template, tile.threads, self.groups(tile), tile),
            &matrices,
        )
        .numbers(&[
            ("SPLIT", tile.split),
            ("ROW_GROUPS", self.rows.div_ceil(tile.rows)),
        ])
        .part_groups(&self.groups_across(tile.columns))
        .table("COLUMNS", parts.iter().map(|part| part.columns))
        .table("LANES", parts.iter().map(|part| part.lanes))
    }
}
