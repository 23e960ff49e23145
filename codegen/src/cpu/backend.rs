//! What the passes ask of a processor.

use rayon::prelude::*;
use tensorkiln_ir::panels::{self, PANEL, Packing};
use tensorkiln_ir::{
    Backend, Body, Bucket, CacheRole, Config, Cpu, Kernel, Layout, Matrix, Nest, Refusal, Tier,
};

/// The bytes that a typical host reads in a nanosecond.
const BANDWIDTH: f64 = 40.0;
/// The elements of a loop nest that it computes in one.
const ELEMENTS: f64 = 4.0;
/// What starting a kernel costs it.
const START_NANOSECONDS: f64 = 300.0;

/// A processor, as the passes see it. It is the last resort of placement, so it refuses nothing.
#[derive(Clone, Debug)]
pub struct CpuBackend {
    tier: Tier,
}

impl CpuBackend {
    /// The backend for `cpu`.
    pub fn new(cpu: Cpu) -> Self {
        let tier = if !cpu.has(Cpu::AVX2) {
            Tier::Portable
        } else if cpu.has(Cpu::AVX512) && cpu.has(Cpu::AMX) {
            Tier::Amx
        } else if cpu.has(Cpu::AVX512) && cpu.has(Cpu::BF16) {
            Tier::Avx512Bf16
        } else if cpu.has(Cpu::AVX512) {
            Tier::Avx512
        } else if cpu.has(Cpu::AVX_VNNI) {
            Tier::AvxVnni
        } else {
            Tier::Avx2
        };
        CpuBackend { tier }
    }

    /// The `f32` products that a typical host of this tier sums in a nanosecond.
    fn products(&self) -> f64 {
        match self.tier {
            Tier::Avx512 | Tier::Avx512Bf16 | Tier::Amx => 250.0,
            Tier::Avx2 | Tier::AvxVnni => 120.0,
            _ => 20.0,
        }
    }

    fn packing(&self, matrix: &Matrix) -> Packing {
        Packing::new(matrix.dtype.into(), matrix.depth, self.tier)
    }

    fn nanoseconds(&self, body: &Body, bucket: &Bucket) -> f64 {
        match body {
            Body::Loops(nests) => {
                let elements = |nest: &Nest| {
                    let reduced: usize = nest.reductions.iter().map(|r| r.length).sum();
                    nest.rows.bound(bucket) as f64 * (nest.columns + reduced) as f64
                };
                nests.iter().map(elements).sum::<f64>() / ELEMENTS
            }
            Body::MatMul(matmul) => {
                let rows = matmul.rows.bound(bucket);
                let matrices = matmul.experts.map_or(1, |experts| experts.count.min(rows));
                let inputs = rows as f64 * matmul.depth as f64;
                let parts = matmul.parts.iter().map(|part| {
                    let packing = Packing::new(part.layout, matmul.depth, self.tier);
                    let columns = (part.columns * part.lanes) as f64;
                    let strips = matrices as f64 * columns / (packing.strip() * PANEL) as f64;
                    let speed = match part.layout {
                        Layout::Codes(_) => 3.0 * self.products(),
                        Layout::Float(_) => self.products(),
                    };
                    let reading = strips * packing.bytes(matmul.depth) as f64 / BANDWIDTH;
                    reading.max(inputs * columns / speed)
                });
                parts.sum()
            }
            Body::Lookup(lookup) => lookup.rows.bound(bucket) as f64 * lookup.depth as f64,
            Body::Recurrence(r) => {
                let elements = r.heads * r.key_size * r.value_size;
                4.0 * r.tokens.bound(bucket) as f64 * elements as f64 / self.products()
            }
            Body::Attention(attention) => {
                let context = attention.table_width * attention.page;
                let seen = attention
                    .settings
                    .window
                    .unwrap_or(context)
                    .min(context / 2);
                let products = attention.heads * (attention.keys.size + attention.values.size);
                let positions = attention.tokens.bound(bucket) as f64 * seen as f64;
                positions * products as f64 / self.products()
            }
        }
    }
}

impl Backend for CpuBackend {
    fn fit(&self, kernel: &Kernel, bucket: &Bucket) -> Result<Config, Refusal> {
        let workspace_bytes = match &kernel.body {
            Body::MatMul(matmul) => panels::stages(matmul, bucket, self.tier).1,
            Body::Attention(attention) => panels::segments_bytes(attention, bucket),
            Body::Loops(_) | Body::Lookup(_) | Body::Recurrence(_) => 0,
        };
        // A plan names the tier that rounds only where it does.
        let paired = |layout, depth| Packing::new(layout, depth, self.tier).paired;
        let rounds = match &kernel.body {
            Body::MatMul(matmul) => matmul.parts.iter().any(|p| paired(p.layout, matmul.depth)),
            Body::Lookup(lookup) => paired(lookup.layout, lookup.depth),
            _ => false,
        };
        let tier = match self.tier {
            Tier::Avx512Bf16 if !rounds => Tier::Avx512,
            tier => tier,
        };
        Ok(Config {
            tier,
            workspace_bytes,
            nanoseconds: (START_NANOSECONDS + self.nanoseconds(&kernel.body, bucket)) as u64,
            ..Config::default()
        })
    }

    /// Scores run along the positions of the keys, and results along the elements of the values.
    fn cache_order(&self, role: CacheRole) -> [usize; 4] {
        match role {
            CacheRole::Keys => [0, 2, 3, 1],
            CacheRole::Values => [0, 2, 1, 3],
        }
    }

    fn packed_bytes(&self, matrix: &Matrix) -> usize {
        let packing = self.packing(matrix);
        let strips = packing.panels(matrix.columns, matrix.lanes.len()) / packing.strip();
        strips * packing.bytes(matrix.depth)
    }

    fn pack<'w>(
        &self,
        matrix: &Matrix,
        row: &(dyn Fn(usize, usize) -> &'w [u8] + Sync),
        packed: &mut [u8],
    ) {
        let (packing, lanes) = (self.packing(matrix), matrix.lanes.len());
        let strips = packed.par_chunks_mut(packing.bytes(matrix.depth).max(1));
        strips.enumerate().for_each(|(index, strip)| {
            for place in 0..packing.strip() * PANEL {
                let panel = index * packing.strip() + place / PANEL;
                let column = panel / lanes * PANEL + place % PANEL;
                if column < matrix.columns {
                    packing.pack(matrix.dtype, row(column, panel % lanes), place, strip);
                }
            }
        });
    }
}
