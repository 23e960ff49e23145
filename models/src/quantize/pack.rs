//! The inverse of a format's `unpack`, learned from it, so that each layout is written down once.
//!
//! In the formats that are written, each bit of a block's bytes sets one bit of one field. Unpacking
//! a block with a single bit set shows which.

use tensorkiln_ir::{Block, Format};

/// Where the scales start in [`flatten`]'s bytes.
const SCALES: usize = 256;
const FLAT: usize = SCALES + 16 + 16 + 4;

/// Neighbouring bits of a field that are neighbours in the file too. Positions count bits.
struct Run {
    from: usize,
    to: usize,
    width: usize,
}

/// Lays out the blocks of one format.
pub(super) struct Packer {
    pub format: Format,
    /// The fields of a block whose bytes are all 0.
    zero: [u8; FLAT],
    runs: Vec<Run>,
}

fn flatten(block: &Block) -> [u8; FLAT] {
    let mut flat = [0; FLAT];
    flat[..SCALES].copy_from_slice(&block.codes);
    flat[SCALES..][..16].copy_from_slice(bytemuck::cast_slice(&block.scales));
    flat[SCALES + 16..][..16].copy_from_slice(&block.minimums);
    flat[FLAT - 4..][..2].copy_from_slice(&block.factor.to_le_bytes());
    flat[FLAT - 2..].copy_from_slice(&block.minimum_factor.to_le_bytes());
    flat
}

impl Packer {
    pub fn new(format: Format) -> Self {
        let unpack = |bytes: &[u8]| {
            let mut block = Block::default();
            format.unpack(bytes, 0, &mut block);
            flatten(&block)
        };
        let zero = unpack(&vec![0; format.block_bytes()]);
        let mut runs: Vec<Run> = Vec::new();
        for to in 0..8 * format.block_bytes() {
            let mut bytes = vec![0; format.block_bytes()];
            bytes[to / 8] = 1 << (to % 8);
            let flat = unpack(&bytes);
            let changed = |bit: &usize| (flat[bit / 8] ^ zero[bit / 8]) >> (bit % 8) & 1 == 1;
            let from = (0..8 * FLAT).find(changed).expect("each bit has a field");
            match runs.last_mut() {
                Some(run) if run.from + run.width == from && from % 8 > 0 && to % 8 > 0 => {
                    run.width += 1;
                }
                _ => runs.push(Run { from, to, width: 1 }),
            }
        }
        Packer { format, zero, runs }
    }

    /// The width of a group's scale, which is that of its minimum too.
    pub fn scale_bits(&self) -> usize {
        let runs = self.runs.iter().filter(|run| run.from / 8 == SCALES);
        runs.map(|run| run.width).sum()
    }

    /// Writes `block` into `bytes`, which are 0.
    pub fn pack(&self, block: &Block, bytes: &mut [u8]) {
        let flat = flatten(block);
        for &Run { from, to, width } in &self.runs {
            let field = (flat[from / 8] ^ self.zero[from / 8]) >> (from % 8);
            bytes[to / 8] |= (field & (u8::MAX >> (8 - width))) << (to % 8);
        }
    }
}
