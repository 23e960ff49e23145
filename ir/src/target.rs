//! What a machine can do, as plain data. Compiling never touches a device.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Plan, Tier, Tile, gpus};

/// One of a target's devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Device {
    /// The host.
    Cpu,
    /// The entry of [`Target::gpus`].
    Vulkan(usize),
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Device::Cpu => f.pad("cpu"),
            Device::Vulkan(index) => f.pad(&format!("vulkan:{index}")),
        }
    }
}

/// A host processor.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cpu {
    /// `x86_64` or `aarch64`.
    pub architecture: String,
    /// The extensions that code may use, by their names in Rust, such as `avx512vnni`.
    pub features: BTreeSet<String>,
}

impl Cpu {
    /// What [`Tier::Avx2`] needs.
    pub const AVX2: &[&str] = &["avx", "avx2", "f16c", "fma", "sse4.2"];
    /// What [`Tier::Avx512`] needs beside that.
    pub const AVX512: &[&str] = &["avx512bw", "avx512dq", "avx512f", "avx512vl", "avx512vnni"];
    /// What [`Tier::AvxVnni`] needs beside [`AVX2`](Self::AVX2).
    pub const AVX_VNNI: &[&str] = &["avxvnni"];
    /// What [`Tier::Avx512Bf16`] needs beside [`AVX512`](Self::AVX512).
    pub const BF16: &[&str] = &["avx512bf16"];
    /// What [`Tier::Amx`] needs beside [`AVX512`](Self::AVX512).
    pub const AMX: &[&str] = &["amx-bf16", "amx-int8", "amx-tile", "avx512bf16"];

    /// Whether it has all of `features`.
    pub fn has(&self, features: &[&str]) -> bool {
        features
            .iter()
            .all(|&feature| self.features.contains(feature))
    }

    fn arm() -> Cpu {
        Cpu {
            architecture: "aarch64".into(),
            features: BTreeSet::new(),
        }
    }

    fn x86(features: &[&[&str]]) -> Cpu {
        let features = features.concat().into_iter().map(String::from).collect();
        Cpu {
            architecture: "x86_64".into(),
            features,
        }
    }
}

/// A Vulkan device. A field that a target file leaves out has the value of `vulkan-min`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Gpu {
    /// For people.
    pub name: String,
    /// The bytes of device memory that a program may use.
    pub memory: usize,
    /// The size of the largest buffer.
    pub max_buffer: usize,
    /// The bytes of shared memory that a workgroup may use.
    pub shared_memory: usize,
    /// The most threads in a workgroup.
    pub max_threads: usize,
    /// The most workgroups along one axis of a dispatch.
    pub max_groups: usize,
    /// The subgroup size to which pipelines are pinned. Without one, shaders use no subgroups.
    pub subgroup: Option<usize>,
    /// Whether packed 8-bit dot products are there.
    pub integer_dot: bool,
    /// Whether shaders can compute in `f16`.
    pub f16: bool,
    /// The `[m, n, k]` of cooperative matrices that multiply `f16` and sum in `f32`.
    pub coopmat: Vec<[usize; 3]>,
    /// Whether a 16x8x16 cooperative matrix is spread over a subgroup as in NVIDIA's `mma`
    /// instruction. Vulkan leaves this open; where it is known, operands skip shared memory.
    pub fragments: bool,
    /// Whether such matrices also multiply `bf16`.
    pub bf16: bool,
    /// Whether all workgroups of a dispatch start before any of the next. Vulkan does not promise
    /// it; where it is known, short dispatches wait for each other with no barrier between them.
    pub in_order: bool,
    /// Whether it shares the host's memory, so that kernels use inputs, outputs and the values
    /// that cross to other devices where they are. Only a target's first GPU does.
    pub unified: bool,
    /// How many multiprocessors there are to fill.
    pub units: usize,
    /// How fast memory is read, in GB/s.
    pub bandwidth: usize,
    /// The peak of matrix arithmetic, in GFLOP/s.
    pub gigaflops: usize,
    /// The cost of a dispatch with its barrier.
    pub barrier_nanoseconds: u64,
    /// Regular expressions. A kernel goes to a later device if one is found in a weight's name.
    pub without: Vec<String>,
    /// Measured choices, by a description of the kernel. They override the rules.
    pub tuned: BTreeMap<String, (Tier, Tile)>,
}

impl Gpu {
    /// Whether it has cooperative matrices, and is not so slow that it must be emulating them.
    pub fn has_matrix_cores(&self) -> bool {
        !self.coopmat.is_empty() && (self.fragments || self.gigaflops >= 1000)
    }

    /// Its scratch memory is buffers of this size, and nothing lies across two of them.
    pub fn span(&self) -> usize {
        (self.max_buffer / Plan::ALIGNMENT).max(1) * Plan::ALIGNMENT
    }
}

impl Default for Gpu {
    /// The least that Vulkan 1.2 guarantees, on a slow device.
    fn default() -> Self {
        Gpu {
            name: "minimal Vulkan device".into(),
            memory: 4 << 30,
            max_buffer: 1 << 30,
            shared_memory: 16 << 10,
            max_threads: 128,
            max_groups: 65_535,
            subgroup: None,
            integer_dot: false,
            f16: false,
            coopmat: Vec::new(),
            fragments: false,
            bf16: false,
            in_order: false,
            unified: false,
            units: 16,
            bandwidth: 40,
            gigaflops: 400,
            barrier_nanoseconds: 5_000,
            without: Vec::new(),
            tuned: BTreeMap::new(),
        }
    }
}

/// The machine that a graph is compiled for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Target {
    /// The host, which takes whatever the GPUs cannot.
    pub cpu: Cpu,
    /// The GPUs, in the order in which they are filled.
    #[serde(default)]
    pub gpus: Vec<Gpu>,
}

impl Target {
    /// The names that [`built_in`](Self::built_in) knows.
    pub const NAMES: &[&str] = &[
        "x86-64",
        "avx2",
        "avx-vnni",
        "avx512",
        "avx512-bf16",
        "amx",
        "vulkan-min",
        "h100",
        "geforce",
        "rdna3",
        "gcn",
        "arc",
        "apple",
        "mali",
        "adreno",
    ];

    /// A target by its name.
    pub fn built_in(name: &str) -> Option<Target> {
        let (cpu, gpus) = match name {
            "x86-64" => (Cpu::x86(&[]), vec![]),
            "avx2" => (Cpu::x86(&[Cpu::AVX2]), vec![]),
            "avx-vnni" => (Cpu::x86(&[Cpu::AVX2, Cpu::AVX_VNNI]), vec![]),
            "avx512" => (Cpu::x86(&[Cpu::AVX2, Cpu::AVX512]), vec![]),
            "avx512-bf16" => (Cpu::x86(&[Cpu::AVX2, Cpu::AVX512, Cpu::BF16]), vec![]),
            "amx" => (Cpu::x86(&[Cpu::AVX2, Cpu::AVX512, Cpu::AMX]), vec![]),
            "vulkan-min" => (Cpu::x86(&[]), vec![Gpu::default()]),
            "h100" => (Cpu::x86(&[Cpu::AVX2]), vec![gpus::h100()]),
            "geforce" => (Cpu::x86(&[Cpu::AVX2]), vec![gpus::geforce()]),
            "rdna3" => (Cpu::x86(&[Cpu::AVX2]), vec![gpus::rdna3()]),
            "gcn" => (Cpu::x86(&[Cpu::AVX2]), vec![gpus::gcn()]),
            "arc" => (Cpu::x86(&[Cpu::AVX2]), vec![gpus::arc()]),
            "apple" => (Cpu::arm(), vec![gpus::apple()]),
            "mali" => (Cpu::arm(), vec![gpus::mali()]),
            "adreno" => (Cpu::arm(), vec![gpus::adreno()]),
            _ => return None,
        };
        Some(Target { cpu, gpus })
    }

    /// Its devices, in the order in which they are filled.
    pub fn devices(&self) -> impl Iterator<Item = Device> + use<> {
        (0..self.gpus.len())
            .map(Device::Vulkan)
            .chain([Device::Cpu])
    }
}
