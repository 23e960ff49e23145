//! The GPUs of the built-in targets. Those marked untested stand for a class of device: they have
//! the nominal figures of one member, and no program has been run on it.

use crate::Gpu;

/// Measured.
pub(crate) fn h100() -> Gpu {
    Gpu {
        name: "NVIDIA H100".into(),
        memory: 72 << 30,
        max_buffer: (4 << 30) - (2 << 20),
        shared_memory: 48 << 10,
        max_threads: 1024,
        subgroup: Some(32),
        integer_dot: true,
        f16: true,
        coopmat: vec![[16, 16, 16], [16, 8, 16], [16, 8, 8]],
        fragments: true,
        bf16: true,
        in_order: true,
        units: 132,
        bandwidth: 3_050,
        gigaflops: 620_000,
        barrier_nanoseconds: 2_600,
        ..Gpu::default()
    }
}

/// An RTX 3060.
pub(crate) fn geforce() -> Gpu {
    Gpu {
        name: "NVIDIA GeForce (untested)".into(),
        memory: 10 << 30,
        bf16: false,
        in_order: false,
        units: 28,
        bandwidth: 360,
        gigaflops: 25_000,
        ..h100()
    }
}

/// A Radeon RX 7600, with the shared memory of AMD's Windows driver, which is the smaller.
pub(crate) fn rdna3() -> Gpu {
    Gpu {
        name: "AMD RDNA 3 (untested)".into(),
        memory: 6 << 30,
        integer_dot: true,
        coopmat: vec![[16, 16, 16]],
        units: 32,
        bandwidth: 288,
        gigaflops: 43_000,
        ..common()
    }
}

/// A Radeon RX 580.
pub(crate) fn gcn() -> Gpu {
    Gpu {
        name: "AMD GCN (untested)".into(),
        memory: 6 << 30,
        subgroup: Some(64),
        f16: false,
        units: 36,
        bandwidth: 256,
        gigaflops: 6_000,
        ..common()
    }
}

/// An Arc A750, without cooperative matrices, whose shapes depend on the driver.
pub(crate) fn arc() -> Gpu {
    Gpu {
        name: "Intel Arc (untested)".into(),
        memory: 6 << 30,
        max_threads: 512,
        subgroup: Some(8),
        integer_dot: true,
        units: 28,
        bandwidth: 512,
        gigaflops: 14_000,
        ..common()
    }
}

/// An M1, through MoltenVK.
pub(crate) fn apple() -> Gpu {
    Gpu {
        name: "Apple M series (untested)".into(),
        unified: true,
        units: 8,
        bandwidth: 68,
        gigaflops: 2_600,
        ..common()
    }
}

/// A Mali-G710 with ten cores.
pub(crate) fn mali() -> Gpu {
    Gpu {
        name: "Arm Mali (untested)".into(),
        subgroup: Some(16),
        integer_dot: true,
        units: 10,
        ..phone()
    }
}

/// An Adreno 740.
pub(crate) fn adreno() -> Gpu {
    Gpu {
        name: "Qualcomm Adreno (untested)".into(),
        subgroup: Some(64),
        units: 6,
        ..phone()
    }
}

fn common() -> Gpu {
    Gpu {
        shared_memory: 32 << 10,
        max_threads: 1024,
        subgroup: Some(32),
        f16: true,
        ..Gpu::default()
    }
}

fn phone() -> Gpu {
    Gpu {
        memory: 2 << 30,
        max_threads: 512,
        unified: true,
        bandwidth: 50,
        gigaflops: 1_000,
        ..common()
    }
}
