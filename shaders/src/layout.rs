//! How weights are packed for every Vulkan template.
//!
//! The lanes of a column are neighbouring rows. A *strip* is 32 weights of one row, which one
//! thread loads; a *tile* is 8 rows by 4 strips, for 32 threads; a *band* is the tiles of 8 rows.
//! A band holds its tiles' codes, then each strip's group scales, then the blocks' factors. Codes
//! are a low plane of 2, 4 or 8 bits and a high plane of the rest. Byte `i` of a plane's word holds
//! weight `i` of several quads, so that a shift and a mask give four codes for a dot product.
//! In the place of factors, `bf16` and `f32` have a gain for each row, which brings it into the range of `f16`.

use rayon::prelude::*;
use tensorkiln_ir::{Block, Coding, DType, Format, Layout, Levels, Matrix};

use crate::shader::Shader;

/// The weights of a row in one tile.
pub(crate) const TILE_DEPTH: usize = 128;

#[derive(Clone, Copy)]
pub(crate) struct Bands {
    layout: Layout,
    pub(crate) count: usize,
    tiles: usize,
}

impl Bands {
    pub(crate) fn new(layout: Layout, rows: usize, depth: usize) -> Self {
        Bands {
            layout,
            count: rows.div_ceil(8),
            tiles: depth.div_ceil(TILE_DEPTH),
        }
    }

    pub(crate) fn of(matrix: &Matrix) -> Self {
        Bands::new(
            matrix.dtype.into(),
            matrix.columns * matrix.lanes.len(),
            matrix.depth,
        )
    }

    pub(crate) fn bytes(self) -> usize {
        self.count * self.band_bytes()
    }

    /// The registers that a strip takes.
    pub(crate) fn strip_words(self) -> usize {
        self.bits() + self.scale_bytes().min(1) + self.factor_bytes().min(1)
    }

    fn coding(self) -> Option<Coding> {
        if let Layout::Codes(coding) = self.layout {
            Some(coding)
        } else {
            None
        }
    }

    fn is_brain(self) -> bool {
        self.layout == Layout::Float(DType::BF16)
    }

    fn has_gains(self) -> bool {
        matches!(self.layout, Layout::Float(DType::BF16 | DType::F32))
    }

    fn bits(self) -> usize {
        match self.layout {
            Layout::Codes(coding) => coding.bits,
            Layout::Float(dtype) => dtype.bytes(8),
        }
    }

    /// The bytes of scales and minimums for a strip.
    fn scale_bytes(self) -> usize {
        let nested = self.coding().filter(Coding::nested);
        nested.map_or(0, |coding| {
            32 / coding.group * (1 + usize::from(coding.minimums))
        })
    }

    /// The bytes of factors for a block.
    fn factor_bytes(self) -> usize {
        self.coding().map_or(0, |coding| 2 * coding.factors())
    }

    fn scales_at(self) -> usize {
        self.tiles * 128 * self.bits()
    }

    fn factors_at(self) -> usize {
        self.scales_at() + self.tiles * 32 * self.scale_bytes()
    }

    fn band_bytes(self) -> usize {
        let blocks = self
            .coding()
            .map_or(0, |coding| 8 * self.tiles * TILE_DEPTH / coding.block);
        let gains = if self.has_gains() {
            8 * size_of::<f32>()
        } else {
            0
        };
        (self.factors_at() + blocks * self.factor_bytes() + gains).next_multiple_of(32)
    }

    /// Writes a thread's words of a plane that starts `at`, in vectors of up to 16 bytes.
    fn put_plane(self, band: &mut [u8], at: usize, lane: usize, words: &[u32]) {
        for (index, vector) in words.chunks(4).enumerate() {
            let bytes: &[u8] = bytemuck::cast_slice(vector);
            band[at + (32 * index + lane) * bytes.len()..][..bytes.len()].copy_from_slice(bytes);
        }
    }

    fn pack_floats(self, weights: &[u8], row: usize, band: &mut [u8]) {
        let bits = self.bits();
        if self.has_gains() {
            // Both types end with the same two bytes.
            let exponent = |&end: &[u8; 2]| u32::from(u16::from_le_bytes(end) >> 7 & 0xff);
            let ends = weights.as_chunks().0.iter().rev().step_by(bits / 16);
            let largest = ends.map(exponent).fold(64, u32::max);
            let gain = f32::from_bits((2 * 127 + 14 - largest) << 23);
            band[self.factors_at() + 4 * row..][..4].copy_from_slice(&gain.to_le_bytes());
        }
        for (strip, values) in weights.chunks(4 * bits).enumerate() {
            let mut words = [0u32; 32];
            bytemuck::cast_slice_mut(&mut words)[..values.len()].copy_from_slice(values);
            if bits == 16 {
                // Weights 0 and 2 of a quad are a pair, as they are when codes are widened.
                bytemuck::cast_slice_mut::<_, [u16; 4]>(&mut words)
                    .iter_mut()
                    .for_each(|quad| quad.swap(1, 2));
            }
            self.put_plane(
                band,
                strip / 4 * 128 * bits,
                4 * row + strip % 4,
                &words[..bits],
            );
        }
    }

    fn pack_codes(self, format: Format, weights: &[u8], row: usize, band: &mut [u8]) {
        let (coding, mut block) = (format.coding(), Block::default());
        let (strips, groups, low) = (
            coding.block / 32,
            32 / coding.group,
            1 << coding.bits.ilog2(),
        );
        let (scale_bytes, factor_bytes) = (self.scale_bytes(), self.factor_bytes());
        for index in 0..format.count(weights) {
            format.unpack(weights, index, &mut block);
            for (within, codes) in block.codes.as_chunks::<32>().0[..strips].iter().enumerate() {
                let strip = index * strips + within;
                let (tile, lane) = (strip / 4, 4 * row + strip % 4);
                for (shift, width) in [(0, low), (low, coding.bits - low)]
                    .into_iter()
                    .filter(|plane| plane.1 > 0)
                {
                    let mut words = [0u32; 8];
                    for (quad, &four) in codes.as_chunks().0.iter().enumerate() {
                        let field = (u32::from_le_bytes(four) >> shift)
                            & (0x0101_0101 * ((1 << width) - 1));
                        words[quad * width / 8] |= field << (quad * width % 8);
                    }
                    self.put_plane(
                        band,
                        128 * (tile * coding.bits + shift),
                        lane,
                        &words[..width],
                    );
                }
                let scales =
                    &mut band[self.scales_at() + (32 * tile + lane) * scale_bytes..][..scale_bytes];
                for (group, entry) in scales.chunks_mut((scale_bytes / groups).max(1)).enumerate() {
                    let group = within * groups + group;
                    entry.copy_from_slice(
                        &[block.scales[group] as u8, block.minimums[group]][..entry.len()],
                    );
                }
            }
            let entry = if strips == 1 {
                index / 4 * 32 + 4 * row + index % 4
            } else {
                8 * index + row
            };
            let factors = [block.factor, block.minimum_factor].map(|factor| factor.to_le_bytes());
            band[self.factors_at() + entry * factor_bytes..][..factor_bytes]
                .copy_from_slice(&factors.as_flattened()[..factor_bytes]);
        }
    }
}

pub(crate) fn pack<'w>(
    matrix: &Matrix,
    row: &(dyn Fn(usize, usize) -> &'w [u8] + Sync),
    packed: &mut [u8],
) {
    let (bands, lanes) = (Bands::of(matrix), matrix.lanes.len());
    packed
        .par_chunks_mut(bands.band_bytes())
        .enumerate()
        .for_each(|(index, band)| {
            for at in 8 * index..(8 * index + 8).min(matrix.columns * lanes) {
                let weights = row(at / lanes, at % lanes);
                match matrix.dtype {
                    DType::Quantized(format) => bands.pack_codes(format, weights, at % 8, band),
                    _ => bands.pack_floats(weights, at % 8, band),
                }
            }
        });
}

/// Tells `weights.glsl` about each part's matrix and the argument that holds it.
pub(crate) fn describe<'j>(mut shader: Shader<'j>, parts: &[(usize, Bands)]) -> Shader<'j> {
    let table_of = |bands: Bands| match bands.coding()?.levels {
        Levels::Table(table) => Some(table),
        Levels::Offset(_) => None,
    };
    let offset = |coding: Coding| {
        if let Levels::Offset(offset) = coding.levels {
            offset.into()
        } else {
            128
        }
    };
    let facts: [(&str, &dyn Fn(Bands) -> usize); 14] = [
        ("BANDS", &|bands| bands.count),
        ("BAND_BYTES", &Bands::band_bytes),
        ("BITS", &Bands::bits),
        ("BRAIN", &|bands| bands.is_brain().into()),
        ("GAINS", &|bands| bands.has_gains().into()),
        ("SCALES_AT", &Bands::scales_at),
        ("SCALE_BYTES", &Bands::scale_bytes),
        ("FACTORS_AT", &Bands::factors_at),
        ("FACTOR_BYTES", &Bands::factor_bytes),
        ("BLOCK", &|bands| {
            bands.coding().map_or(32, |coding| coding.block)
        }),
        ("GROUPS", &|bands| {
            bands.coding().map_or(1, |coding| 32 / coding.group)
        }),
        ("MINIMUMS", &|bands| {
            bands.coding().is_some_and(|coding| coding.minimums).into()
        }),
        ("OFFSET", &|bands| bands.coding().map_or(0, offset)),
        ("TABLE", &|bands| table_of(bands).is_some().into()),
    ];
    for (name, fact) in facts {
        shader = shader.table(name, parts.iter().map(|&(_, bands)| fact(bands)));
    }
    if parts.iter().any(|&(_, bands)| table_of(bands).is_some()) {
        // With 128 added, levels are codes like any others.
        let levels = parts
            .iter()
            .flat_map(|&(_, bands)| table_of(bands).unwrap_or_default());
        let levels: Vec<u8> = levels.map(|level| level as u8 ^ 0x80).collect();
        let words = levels
            .as_chunks()
            .0
            .iter()
            .map(|&word| format!("{:#x}u", u32::from_le_bytes(word)));
        shader = shader
            .table("LEVEL_WORDS", words)
            .shared("uint", "levels", levels.len());
    }
    let vectors = parts
        .iter()
        .map(|(_, bands)| bands.bits() / 4)
        .fold(1, usize::max);
    shader
        .table("WEIGHTS", parts.iter().map(|&(slot, _)| slot))
        .define("MAX_VECTORS", vectors)
}
