//! Fits `matrix.glsl`: matmuls on cooperative matrices.

use itertools::iproduct;
use tensorkiln_ir::{DType, Gpu, Layout, Part, Refusal, Tier, Tile};

use crate::layout::TILE_DEPTH;
use crate::matmul::Product;
use crate::{Built, Tiles, require};

/// The most operands of the input in each half of shared memory, at 512 bytes each.
const CHUNK_OPERANDS: usize = 32;
/// The registers of a multiprocessor, for each thread of a subgroup.
const REGISTERS: usize = 2048;

/// How a tile is dealt to subgroups. See the template for the names.
#[derive(Clone, Copy)]
struct Arrangement {
    down: usize,
    across: usize,
    wide: usize,
}

/// The `[m, n, k]` of a tier's matrices, and the size of a subgroup.
pub(crate) fn shape(gpu: &Gpu, tier: Tier) -> Result<([usize; 3], usize), Refusal> {
    let suits = |&&[m, n, k]: &&[usize; 3]| [m, n, k].iter().all(|size| [8, 16, 32].contains(size));
    let largest = gpu
        .coopmat
        .iter()
        .filter(suits)
        .max_by_key(|[m, n, k]| m * n * k);
    let (shape, subgroup) = largest
        .zip(gpu.subgroup)
        .ok_or(Refusal("the device has no cooperative matrices".into()))?;
    if tier == Tier::Fragments {
        require(
            gpu.fragments && subgroup == 32,
            "the device's layout of matrices is not known",
        )?;
        return Ok(([16, 8, 16], subgroup));
    }
    Ok((*shape, subgroup))
}

/// That shape, if it suits these weights.
fn shape_for(product: &Product<'_>, tier: Tier) -> Result<([usize; 3], usize), Refusal> {
    let exact = |part: &Part| part.layout != Layout::Float(DType::F32);
    let gpu = product.job.gpu;
    let shape = shape(gpu, tier)?;
    require(
        product.matmul.parts.iter().all(exact) || (product.matmul.rounds && gpu.has_matrix_cores()),
        "f16 operands would round f32 weights",
    )?;
    Ok(shape)
}

fn arrange(tile: Tile, [m, n, _]: [usize; 3], subgroup: usize) -> Option<Arrangement> {
    let exactly = |whole: usize, part: usize| {
        whole
            .checked_div(part)
            .filter(|&count| count > 0 && count * part == whole)
    };
    let down = exactly(tile.rows, m * tile.reuse)?;
    let across = exactly(tile.threads, subgroup * down * tile.split)?;
    Some(Arrangement {
        down,
        across,
        wide: exactly(tile.columns, n * across)?,
    })
}

/// The steps of the input that `fragments` loads at a time.
fn chunk(tile: Tile, m: usize) -> usize {
    let fitting = if tile.staged {
        CHUNK_OPERANDS / (tile.split * tile.rows / m)
    } else {
        8 / tile.reuse
    };
    1 << fitting.clamp(1, 8).ilog2()
}

/// The octets of each strip that `coopmat` takes at a time: enough to give each slice a step, and
/// more while they leave shared memory for other workgroups.
fn octets(tile: Tile, k: usize, gpu: &Gpu) -> usize {
    let fitting = (gpu.shared_memory / 3 / 16 / (tile.rows + tile.columns)).saturating_sub(1) / 4;
    1 << fitting.max(tile.split * k / 32).clamp(1, 4).ilog2()
}

/// A tile, with how it is dealt out.
struct Candidate<'p> {
    product: &'p Product<'p>,
    tile: Tile,
    arrangement: Arrangement,
    /// The `[m, n, k]` of a matrix.
    matrix: [usize; 3],
    fragments: bool,
}

impl Candidate<'_> {
    fn subgroups(&self) -> usize {
        self.arrangement.down * self.arrangement.across * self.tile.split
    }

    /// The registers of a strip. A long one is held a chunk at a time.
    fn strip_words(&self) -> usize {
        let words = self.product.strip_words();
        words.min((words * chunk(self.tile, self.matrix[0]) / 8).max(8))
    }

    fn registers(&self) -> usize {
        let (tile, wide) = (self.tile, self.arrangement.wide);
        let sums = tile.rows * tile.columns * tile.split / tile.threads;
        let loading = match (self.fragments, tile.staged) {
            (true, true) => 2 * wide * self.strip_words(),
            (true, false) => 2 * wide * self.strip_words() + 24,
            (false, _) => {
                let octets = octets(tile, self.matrix[2], self.product.job.gpu);
                let each = |count: usize| (4 * count).div_ceil(tile.threads);
                let weights = self.product.strip_words() * each(tile.columns);
                4 * tile.reuse + weights + 4 * each(octets * tile.rows) + 8
            }
        };
        sums + 4 * tile.reuse + 32 + loading
    }

    /// Whether it is of a kind that can win.
    fn sensible(&self) -> bool {
        let (product, tile, [m, n, _]) = (self.product, self.tile, self.matrix);
        let Arrangement { down, across, wide } = self.arrangement;
        let (high, experts) = (tile.reuse, product.matmul.experts.is_some());
        let most_registers = if product.job.is_roomy() { 256 } else { 128 };
        let suits_tier = match (self.fragments, tile.staged) {
            (true, true) => {
                let tall = high != 3 && 8 * tile.rows >= product.sharing().min(512);
                tall && across >= 4 && self.subgroups() >= 8 && wide <= 4
            }
            (true, false) => across == 1 && high <= 2 && [1, 2, 4].contains(&wide),
            // Drivers that emulate matrices take very long over many.
            (false, staged) => !staged && high <= 4 && high * wide <= m * n / 16,
        };
        suits_tier
            && tile.rows < 2 * product.sharing().max(m) + usize::from(experts)
            && (if tile.rows < 64 { 4 } else { 8 }..=16).contains(&self.subgroups())
            && (down == 1 || high >= 4)
            && (tile.shares == 0 || (!experts && product.blocks(tile).1 > 0))
            && self.registers() <= most_registers.min(REGISTERS / self.subgroups())
    }

    /// In cycles of a multiprocessor. The terms of `fragments` were fitted to an H200's times. Those of
    /// `coopmat` count the instructions that AMD's devices need, whose products are slower.
    fn cost(&self) -> usize {
        let (product, tile, [m, n, _]) = (self.product, self.tile, self.matrix);
        let (Arrangement { wide, .. }, high) = (self.arrangement, tile.reuse);
        // What a subgroup issues for a tile of the depth, and how long it waits.
        let decoding = 12 * wide * self.strip_words();
        let (loading, waiting) = match (self.fragments, tile.staged) {
            (true, true) => (
                decoding + 60 * high + 16 * tile.split * tile.rows / self.subgroups(),
                150,
            ),
            (true, false) => (decoding + 40 * high, 420 * high),
            (false, _) => {
                let sharing = 12 * (tile.columns + tile.rows) * tile.split / self.subgroups();
                (sharing + 2 * (high * m + wide * n), 600 * tile.split)
            }
        };
        let slowness = if self.fragments { 3 } else { 8 };
        let issuing = slowness * high * wide * m * n / 16 + loading;
        let resident = REGISTERS / (self.subgroups() * self.registers());
        let time = |groups: usize, pieces: usize, joining: usize| {
            let (groups, turns) = (
                groups.div_ceil(product.job.gpu.units),
                product.tiles.div_ceil(pieces),
            );
            let ending = tile.rows * tile.columns * tile.split / 5 + joining;
            groups * (turns * self.subgroups() * issuing / 4 + ending)
                + groups.div_ceil(resident) * turns * (issuing + waiting)
        };
        let (unshared, shared) = product.blocks(tile);
        let joining = 10_000 + tile.rows * tile.columns * tile.shares / 8;
        time(unshared, tile.split, 0) + time(shared * tile.shares, tile.shares.max(1), joining)
    }
}

pub(crate) fn tiles(product: &Product<'_>, tier: Tier) -> Tiles {
    let ([m, n, k], subgroup) = shape_for(product, tier)?;
    let fragments = tier == Tier::Fragments;
    let most_split = if fragments {
        product.tiles
    } else {
        TILE_DEPTH / k
    };
    let splits = [1, 2, 4, 8, 16].map(|split| (split, 0));
    let pieces = (splits.into_iter().chain([(1, 2), (1, 3), (1, 4)]))
        .filter(|&(split, shares)| split <= most_split && shares <= product.tiles);
    let shapes = iproduct!([1, 2, 3, 4, 8], [1, 2, 3, 4, 6, 8], [1, 2], [1, 2, 4, 8]);
    let mut candidates: Vec<_> = iproduct!(shapes, pieces, [false, true])
        .map(
            |((high, wide, down, across), (split, shares), staged)| Candidate {
                product,
                tile: Tile {
                    threads: down * across * split * subgroup,
                    rows: down * high * m,
                    columns: across * wide * n,
                    split,
                    shares,
                    reuse: high,
                    staged,
                },
                arrangement: Arrangement { down, across, wide },
                matrix: [m, n, k],
                fragments,
            },
        )
        .filter(Candidate::sensible)
        .collect();
    candidates.sort_by_cached_key(Candidate::cost);
    Ok(candidates.iter().map(|candidate| candidate.tile).collect())
}

pub(crate) fn build<'j>(
    product: &Product<'j>,
    tier: Tier,
    tile: Tile,
) -> Result<Built<'j>, Refusal> {
    let ([m, n, k], subgroup) = shape_for(product, tier)?;
    let arrangement = arrange(tile, [m, n, k], subgroup)
        .ok_or(Refusal("the tile has no whole matrices".into()))?;
    let (Arrangement { down, across, wide }, fragments) = (arrangement, tier == Tier::Fragments);
    require(
        fragments || (TILE_DEPTH / k).is_multiple_of(tile.split),
        "the slices are uneven",
    )?;
    require(
        tile.threads.is_multiple_of(down * m),
        "the rows do not share the threads evenly",
    )?;
    require(
        tile.shares <= 1 || (tile.split == 1 && tile.shares <= product.tiles),
        "the depth cannot be shared so",
    )?;
    // The vectors of the input in a chunk, and all that are in shared memory.
    let (chunk, inputs, loaded) = if fragments {
        let chunk = chunk(tile, m);
        let inputs = chunk * tile.split * tile.rows / m * 32;
        (chunk, inputs, 2 * inputs * usize::from(tile.staged))
    } else {
        let chunk = octets(tile, k, product.job.gpu);
        let lines = tile.rows + tile.columns;
        (chunk, 4 * chunk * tile.rows, lines * (4 * chunk + 1))
    };
    let summed = tile.split * down * m * (tile.columns / 4 + 1);

    let exprs = &product.job.kernel.exprs;
    // Such as values on their way into a cache, where neighbours in memory are of different rows.
    let by_rows = |part: &Part| {
        let terms = part
            .stores
            .iter()
            .flat_map(|store| exprs.linear(store.index).0);
        u8::from(
            terms
                .filter(|&(term, _)| exprs.reads_column(term))
                .all(|(_, stride)| stride >= 16),
        )
    };
    let shader = product
        .multiplier("matrix.glsl", tile)
        .matrices([m, n, k], fragments)
        .define("CHUNK", chunk)
        .numbers(&[
            ("DOWN", down),
            ("ACROSS", across),
            ("HIGH", tile.reuse),
            ("WIDE", wide),
            ("STAGED", tile.staged.into()),
            ("CARRIED", inputs.div_ceil(tile.threads)),
            ("BANDS_EACH", (4 * tile.columns).div_ceil(tile.threads)),
        ])
        .define(
            "WHOLE_BANDS",
            u8::from(
                product
                    .bands
                    .iter()
                    .all(|bands| bands.count.is_multiple_of(wide)),
            ),
        )
        .table("BY_ROWS", product.matmul.parts.iter().map(by_rows))
        .shared("uvec4", "pool", loaded.max(summed));
    // Writing both rows of an operand at once is faster, if there are enough to fill the device.
    let slots = product.slots(tile);
    let (taken, groups) = if fragments && slots > product.job.gpu.units {
        (2, slots / 16 * 8 + (slots % 16).min(8))
    } else {
        (1, slots)
    };
    let stage = product
        .stage("matrix_stage.glsl", groups, tile)
        .numbers(&[("FRAGMENTS", fragments.into()), ("TAKEN", taken)])
        .define("GROUP_ROWS", tile.rows)
        .exchange(true);
    let (rows, values_at) = product.staging(tile);
    let records_at = values_at + 2 * rows * product.tiles * TILE_DEPTH;
    let (_, shared) = product.blocks(tile);
    let shader = if tile.shares > 1 {
        let shader = shader.define("RECORDS_AT", records_at);
        shader.shared("uint", "arrived", 1)
    } else {
        shader
    };
    Ok(Built {
        shaders: vec![stage, shader],
        workspace_bytes: records_at + 4 * shared * tile.shares * tile.rows * tile.columns,
        counters: shared,
        ..Built::default()
    })
}
