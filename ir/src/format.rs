//! Quantized weight formats: what kernels know of them. The formats themselves are in `table`.

mod grid;
mod table;

use std::fmt;

use half::f16;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use table::{Description, FORMATS};

/// The integer that a code stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Levels {
    /// The code minus this offset.
    Offset(u8),
    /// The entry of this table. Codes have 4 bits.
    Table([i8; 16]),
}

/// What kernels know of a format. A weight is
/// `factor * scale * level(code) - minimum_factor * minimum`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Coding {
    /// The width of a code: 2, 3, 4, 5, 6 or 8.
    pub bits: usize,
    /// What a code stands for.
    pub levels: Levels,
    /// How many weights share a scale and a minimum: 16 or 32.
    pub group: usize,
    /// How many weights share the two factors: 32 or 256.
    pub block: usize,
    /// Whether there is a term to subtract.
    pub minimums: bool,
}

impl Coding {
    /// Whether groups have their own scales. If not, a block's scale and minimum are 1.
    pub const fn nested(&self) -> bool {
        self.block > 32
    }

    /// Whether a block is two groups that each have a factor of their own. The second's is then in
    /// the place of the minimums' factor.
    pub fn paired(&self) -> bool {
        !self.nested() && self.group < self.block
    }

    /// How many factors a block has.
    pub fn factors(&self) -> usize {
        1 + usize::from(self.minimums || self.paired())
    }

    /// The integer that `code` stands for.
    pub const fn level(&self, code: u8) -> i32 {
        match self.levels {
            Levels::Offset(offset) => code as i32 - offset as i32,
            Levels::Table(table) => table[code as usize] as i32,
        }
    }
}

/// One block with a byte for each code, in the weights' order. A short block fills the front.
#[derive(Clone, Debug)]
pub struct Block {
    /// A code per weight.
    pub codes: [u8; 256],
    /// A scale per group.
    pub scales: [i8; 16],
    /// A minimum per group.
    pub minimums: [u8; 16],
    /// Multiplies the scales.
    pub factor: f16,
    /// Multiplies the minimums, or the second group of a [pair](Coding::paired).
    pub minimum_factor: f16,
}

impl Default for Block {
    fn default() -> Self {
        Block {
            codes: [0; 256],
            scales: [1; 16],
            minimums: [1; 16],
            factor: f16::ZERO,
            minimum_factor: f16::ZERO,
        }
    }
}

/// One of GGML's block formats, such as Q4_K.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Format(u8);

impl Format {
    /// Every format.
    pub fn all() -> impl Iterator<Item = Format> {
        (0..FORMATS.len() as u8).map(Format)
    }

    /// One of [`all`](Self::all), for constants.
    pub const fn nth(index: usize) -> Option<Format> {
        match index < FORMATS.len() {
            true => Some(Format(index as u8)),
            false => None,
        }
    }

    const fn description(self) -> &'static Description {
        &FORMATS[self.0 as usize]
    }

    /// Its name, in lower case.
    pub fn name(self) -> &'static str {
        self.description().name
    }

    /// Its type number in a GGUF file.
    pub fn gguf_id(self) -> u32 {
        self.description().gguf_id
    }

    /// What kernels know of it.
    pub const fn coding(self) -> Coding {
        self.description().coding
    }

    /// A power of two by which its weights are smaller than its [`coding`](Self::coding) says. An
    /// `f16` factor could not hold it without loss, so the compiler scales a kernel's results.
    pub fn unit(self) -> f32 {
        self.description().unit
    }

    /// Weights in a block of a file, which is one or two of the [`coding`](Self::coding)'s.
    pub fn block(self) -> usize {
        self.coding().block * self.parts()
    }

    fn parts(self) -> usize {
        1 + usize::from(self.description().second.is_some())
    }

    /// A block's size in a file.
    pub fn block_bytes(self) -> usize {
        self.description().block_bytes
    }

    /// Reads the coding's block number `index` of `bytes`. `block` may be reused for one format only.
    pub fn unpack(self, bytes: &[u8], index: usize, block: &mut Block) {
        let Description {
            unpack,
            second,
            block_bytes,
            ..
        } = *self.description();
        let unpack = second.filter(|_| index % 2 == 1).unwrap_or(unpack);
        unpack(
            &bytes[(index >> (self.parts() - 1)) * block_bytes..][..block_bytes],
            block,
        );
    }

    /// How many of the coding's blocks `bytes` hold.
    pub fn count(self, bytes: &[u8]) -> usize {
        bytes.len() / self.block_bytes() * self.parts()
    }

    pub(crate) fn decode(self, bytes: &[u8], values: &mut [f32]) {
        let coding = self.coding();
        let mut block = Block::default();
        for (index, values) in (0..self.count(bytes)).zip(values.chunks_exact_mut(coding.block)) {
            self.unpack(bytes, index, &mut block);
            let [first, second] = [block.factor, block.minimum_factor].map(f16::to_f32);
            for (group, values) in values.chunks_exact_mut(coding.group).enumerate() {
                let factor = if coding.paired() && group == 1 {
                    second
                } else {
                    first
                };
                let scale = self.unit() * factor * f32::from(block.scales[group]);
                let minimum = if coding.minimums {
                    second * f32::from(block.minimums[group])
                } else {
                    0.0
                };
                for (value, &code) in values.iter_mut().zip(&block.codes[group * coding.group..]) {
                    *value = scale * coding.level(code) as f32 - minimum;
                }
            }
        }
    }
}

impl fmt::Debug for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

// Stored by GGUF number, so that files outlive a reordering of the table.
impl Serialize for Format {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.gguf_id().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Format {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let id = u32::deserialize(deserializer)?;
        Format::all()
            .find(|format| format.gguf_id() == id)
            .ok_or_else(|| de::Error::custom(format!("unknown weight format {id}")))
    }
}
