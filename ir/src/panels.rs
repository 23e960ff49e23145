//! The CPU backend's memory layouts, on which its compiler and its runtime must agree.
//!
//! A *panel* is 16 columns of one lane, so a vector holds one dot product per element and nothing
//! is summed across it. Panels follow each other lane by lane, then column by column.

use half::f16;

use crate::{AttentionKernel, Block, Bucket, Coding, DType, Layout, MatMul, Nest, Tier};

/// The columns of a panel.
pub const PANEL: usize = 16;
/// The floats in a row of the tile that an epilogue reads: four panels.
pub const TILE: usize = 4 * PANEL;
/// The most rows that are multiplied by one matrix at once.
pub const BATCH: usize = 512;
/// The most of a row that a matmul's prologue computes at once.
pub const STRETCH: usize = 1 << 18;
/// The weights of each column in a *unit* of codes, which is one 64-byte vector per bit. A vector
/// has a *quad* of four neighbouring codes for each column.
pub const UNIT: usize = 32;
/// Attention sums this many positions apart from the others, whether or not threads share them.
pub const SEGMENT: usize = 512;

/// Where a quad's bits are among the vectors of a unit.
#[derive(Clone, Copy, Debug)]
pub struct Plane {
    /// Which vector.
    pub vector: usize,
    /// The lowest bit in each of its bytes.
    pub shift: usize,
    /// How many bits. The second plane of 2, 4 and 8-bit codes has none.
    pub width: usize,
    /// The lowest bit in the code.
    pub place: usize,
}

/// The low and the high bits of one of the eight quads in a unit.
#[inline(always)]
pub const fn planes(bits: usize, quad: usize) -> [Plane; 2] {
    #[inline(always)]
    const fn plane(place: usize, width: usize, quad: usize) -> Plane {
        Plane {
            vector: place + quad * width / 8,
            shift: quad * width % 8,
            width,
            place,
        }
    }
    let low = 1 << bits.ilog2();
    [plane(0, low, quad), plane(low, bits - low, quad)]
}

/// The byte offsets within one block of a panel. Each field has a value for every column, and the
/// scales and minimums have them group after group. The `f16` factors come first.
#[derive(Clone, Copy, Debug)]
pub struct Fields {
    /// The `f16` factors of the minimums.
    pub minimum_factors: usize,
    /// The `i8` scales.
    pub scales: usize,
    /// The `u8` minimums.
    pub minimums: usize,
    /// The units.
    pub codes: usize,
    /// The next block.
    pub end: usize,
}

impl Fields {
    /// The offsets for `coding`.
    #[inline]
    pub fn new(coding: &Coding) -> Self {
        let (minimums, nested) = (usize::from(coding.minimums), usize::from(coding.nested()));
        let per_group = nested * coding.block / coding.group * PANEL;
        let scales = coding.factors() * 2 * PANEL;
        let codes = scales + (1 + minimums) * per_group;
        Fields {
            minimum_factors: 2 * PANEL,
            scales,
            minimums: scales + per_group,
            codes,
            end: codes + coding.block * coding.bits / 8 * PANEL,
        }
    }
}

/// How a matrix is packed, and how the input that it multiplies is staged.
///
/// A *strip* is the panels that are interleaved along the depth. That is four for AMX's floats, and
/// otherwise one, since a core reads four runs of memory faster than a single one. The input is cut
/// into *chunks* of the depth, with a *record* for each row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packing {
    /// What the weights are.
    pub layout: Layout,
    /// The length of a row of weights.
    pub depth: usize,
    /// Whether these are multiplied as `bf16`: whole units, with two neighbours of a column together.
    pub paired: bool,
    /// Whether that is in the tiles of AMX.
    pub tiled: bool,
}

impl Packing {
    /// The packing that the kernels of `tier` read.
    pub fn new(layout: Layout, depth: usize, tier: Tier) -> Self {
        let paired =
            layout == Layout::Float(DType::BF16) && matches!(tier, Tier::Avx512Bf16 | Tier::Amx);
        Packing {
            layout,
            depth,
            paired,
            tiled: paired && tier == Tier::Amx,
        }
    }

    /// The panels in a strip.
    #[inline]
    pub fn strip(&self) -> usize {
        if self.tiled { TILE / PANEL } else { 1 }
    }

    /// The size of a strip's first `depth` weights of each column.
    #[inline]
    pub fn bytes(&self, depth: usize) -> usize {
        let width = self.strip() * PANEL;
        match &self.layout {
            Layout::Float(dtype) if self.paired => {
                dtype.bytes(depth.next_multiple_of(UNIT) * width)
            }
            Layout::Float(dtype) => dtype.bytes(depth * width),
            Layout::Codes(coding) => depth / coding.block * Fields::new(coding).end,
        }
    }

    /// The panels of a matrix, in whole strips.
    pub fn panels(&self, columns: usize, lanes: usize) -> usize {
        (columns.div_ceil(PANEL) * lanes).next_multiple_of(self.strip())
    }

    /// The depth of a chunk, and the size of a record.
    #[inline]
    pub fn chunk(&self) -> (usize, usize) {
        match self.layout {
            // Two `bf16` for each value, and a line that spreads the rows over the cache's sets.
            Layout::Float(_) if self.tiled => (256, 1024 + 64),
            Layout::Float(_) if self.paired => (128, 256),
            Layout::Float(_) => (64, 256),
            Layout::Codes(_) => (256, 384),
        }
    }

    /// The size of `rows` staged rows. Kernels read whole tiles of up to 32 rows, past the last.
    pub fn staged_bytes(&self, rows: usize) -> usize {
        let (chunk, record) = self.chunk();
        (self.depth.div_ceil(chunk) * rows + 32) * record
    }

    /// The position in a strip of floats of one column's weight.
    fn float_position(&self, column: usize, at: usize) -> usize {
        match self.paired {
            true => (at / 2 * self.strip() * PANEL + column) * 2 + at % 2,
            false => at * PANEL + column,
        }
    }

    /// Writes one column of a zeroed `strip`, from a `row` of weights as a model's file holds it.
    pub fn pack(&self, dtype: DType, row: &[u8], column: usize, strip: &mut [u8]) {
        let format = match dtype {
            DType::Quantized(format) => format,
            DType::F16 | DType::BF16 => return self.pack_floats::<2>(row, column, strip),
            DType::F32 | DType::I32 => return self.pack_floats::<4>(row, column, strip),
        };
        let coding = format.coding();
        let fields = Fields::new(&coding);
        let pack_codes = match coding.bits {
            2 => pack_codes::<2>,
            3 => pack_codes::<3>,
            4 => pack_codes::<4>,
            5 => pack_codes::<5>,
            6 => pack_codes::<6>,
            _ => pack_codes::<8>,
        };
        let mut block = Block::default();
        for (index, packed) in (0..format.count(row)).zip(strip.chunks_exact_mut(fields.end)) {
            format.unpack(row, index, &mut block);
            packed[2 * column..][..2].copy_from_slice(&block.factor.to_le_bytes());
            if coding.factors() == 2 {
                packed[fields.minimum_factors + 2 * column..][..2]
                    .copy_from_slice(&block.minimum_factor.to_le_bytes());
            }
            for group in 0..(fields.minimums - fields.scales) / PANEL {
                packed[fields.scales + group * PANEL + column] = block.scales[group] as u8;
                if coding.minimums {
                    packed[fields.minimums + group * PANEL + column] = block.minimums[group];
                }
            }
            pack_codes(&block, column, &mut packed[fields.codes..]);
        }
    }

    fn pack_floats<const BYTES: usize>(&self, row: &[u8], column: usize, strip: &mut [u8]) {
        let strip = strip.as_chunks_mut::<BYTES>().0;
        for (at, &value) in row.as_chunks().0.iter().enumerate() {
            strip[self.float_position(column, at)] = value;
        }
    }

    /// Decodes one column of `strip`.
    pub fn decode(&self, strip: &[u8], column: usize, values: &mut [f32]) {
        let coding = match self.layout {
            Layout::Codes(coding) => coding,
            Layout::Float(dtype) => {
                for (at, value) in values.iter_mut().enumerate() {
                    let start = dtype.bytes(self.float_position(column, at));
                    dtype.decode(&strip[start..], std::slice::from_mut(value));
                }
                return;
            }
        };
        let fields = Fields::new(&coding);
        let blocks = strip.chunks_exact(fields.end);
        for (packed, values) in blocks.zip(values.chunks_exact_mut(coding.block)) {
            let half = |at: usize| f16::from_le_bytes([packed[at], packed[at + 1]]).to_f32();
            for (group, values) in values.chunks_exact_mut(coding.group).enumerate() {
                let own = |field: usize| match coding.nested() {
                    true => packed[field + group * PANEL + column],
                    false => 1,
                };
                let factor = fields.minimum_factors * group * usize::from(coding.paired());
                let scale = half(factor + 2 * column) * f32::from(own(fields.scales) as i8);
                let minimum = match coding.minimums {
                    true => half(fields.minimum_factors + 2 * column) * own(fields.minimums) as f32,
                    false => 0.0,
                };
                for (at, values) in (group * coding.group / 4..).zip(values.as_chunks_mut::<4>().0)
                {
                    let unit = &packed[fields.codes + at / 8 * coding.bits * 64..];
                    let codes = read_quad(unit, coding.bits, at % 8, column);
                    for (value, code) in values.iter_mut().zip(codes) {
                        *value = scale * coding.level(code) as f32 - minimum;
                    }
                }
            }
        }
    }
}

impl Plane {
    /// The low `width` bits of each byte.
    #[inline(always)]
    pub const fn mask(self) -> u32 {
        ((1 << self.width) - 1) * 0x0101_0101
    }
}

fn pack_codes<const BITS: usize>(block: &Block, column: usize, units: &mut [u8]) {
    let units = units.chunks_exact_mut(BITS * 64);
    for (codes, unit) in block.codes.as_chunks::<UNIT>().0.iter().zip(units) {
        let mut words = [0; 9];
        for (quad, &codes) in codes.as_chunks().0.iter().enumerate() {
            for plane in planes(BITS, quad) {
                let bits = (u32::from_le_bytes(codes) >> plane.place) & plane.mask();
                words[plane.vector] |= bits << plane.shift;
            }
        }
        for (vector, word) in unit.as_chunks_mut::<64>().0.iter_mut().zip(words) {
            vector[4 * column..][..4].copy_from_slice(&word.to_le_bytes());
        }
    }
}

fn read_quad(unit: &[u8], bits: usize, quad: usize, column: usize) -> [u8; 4] {
    let planes = planes(bits, quad).into_iter().filter(|p| p.width > 0);
    let fields = planes.map(|plane| {
        let word = u32::from_le_bytes(unit.as_chunks().0[plane.vector * PANEL + column]);
        ((word >> plane.shift) & plane.mask()) << plane.place
    });
    fields.sum::<u32>().to_le_bytes()
}

/// Whether a nest's rows are so short that its vectors hold several, as for the windows of a pool.
pub fn by_rows(nest: &Nest) -> bool {
    nest.columns == 1 && nest.reductions.iter().all(|r| r.length < PANEL)
}

/// The most rows of a matmul's input that are staged at once. Experts each get only some of them.
pub fn batch(matmul: &MatMul) -> usize {
    BATCH
        * matmul
            .experts
            .map_or(1, |experts| experts.count.clamp(1, 16))
}

/// Each distinct packing of a matmul's parts with the offset of its staged input, and the size of
/// that workspace. With experts, it starts with 12 bytes a row in which to sort them.
pub fn stages(matmul: &MatMul, bucket: &Bucket, tier: Tier) -> (Vec<(Packing, usize)>, usize) {
    let rows = matmul.rows.bound(bucket).min(batch(matmul));
    let sorting = matmul.experts.map_or(0, |_| 12 * rows);
    let (mut stages, mut bytes) = (Vec::new(), sorting.next_multiple_of(64));
    for part in &matmul.parts {
        let packing = Packing::new(part.layout, matmul.depth, tier);
        if stages.iter().all(|&(known, _)| known != packing) {
            stages.push((packing, bytes));
            bytes += packing.staged_bytes(rows);
        }
    }
    (stages, bytes)
}

/// The floats that one query head has gathered from some positions: a vector each for the largest
/// score and the sum of the weights, then the weighted values.
pub fn gathered_floats(attention: &AttentionKernel) -> usize {
    2 * PANEL + attention.values.size.next_multiple_of(PANEL)
}

/// The workspace in which threads share the segments of a few tokens. With many tokens, or a short
/// context, there is none.
pub fn segments_bytes(attention: &AttentionKernel, bucket: &Bucket) -> usize {
    let segments = (attention.table_width * attention.page).div_ceil(SEGMENT);
    match attention.tokens.bound(bucket) {
        tokens @ ..=4 if segments > 1 => {
            4 * tokens * attention.heads * segments * gathered_floats(attention)
        }
        _ => 0,
    }
}
