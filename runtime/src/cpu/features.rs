//! What the processor can do.

use tensorkiln_ir::Cpu;

use crate::Error;

/// The processor that this runs on.
pub fn host() -> Cpu {
    Cpu {
        architecture: std::env::consts::ARCH.into(),
        features: features().into_iter().map(String::from).collect(),
    }
}

/// Refuses code that was compiled for `cpu`, if the host cannot run it.
pub fn require(cpu: &Cpu) -> Result<(), Error> {
    let host = host();
    let missing = cpu.features.difference(&host.features);
    let missing: Vec<&str> = missing.map(String::as_str).collect();
    let (wanted, found) = (&cpu.architecture, &host.architecture);
    let reason = if wanted != found {
        format!("the program was compiled for {wanted}, and this processor is {found}")
    } else if !missing.is_empty() {
        format!(
            "the program needs {}, which this processor lacks",
            missing.join(", ")
        )
    } else {
        return Ok(());
    };
    Err(Error::Unsupported(reason))
}

#[cfg(target_arch = "x86_64")]
fn features() -> Vec<&'static str> {
    macro_rules! detected {
        ($($name:tt),*) => { [$(is_x86_feature_detected!($name).then_some($name)),*] };
    }
    let detected = detected!(
        "avx",
        "avx2",
        "f16c",
        "fma",
        "sse4.2",
        "avxvnni",
        "avx512bf16",
        "avx512bw",
        "avx512dq",
        "avx512f",
        "avx512vl",
        "avx512vnni"
    );
    let amx = Cpu::AMX.iter().copied().filter(|_| has_amx());
    detected.into_iter().flatten().chain(amx).collect()
}

#[cfg(not(target_arch = "x86_64"))]
fn features() -> Vec<&'static str> {
    Vec::new()
}

/// Whether a core reads faster if it prefetches into its first cache. AMD's do, by about a tenth.
#[inline]
pub fn prefers_near_prefetches() -> bool {
    static AMD: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
        #[cfg(target_arch = "x86_64")]
        return std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Auth";
        #[cfg(not(target_arch = "x86_64"))]
        false
    });
    *AMD
}

/// Whether the processor has AMX, and this process may use it.
#[cfg(target_arch = "x86_64")]
fn has_amx() -> bool {
    const BF16_TILE_AND_INT8: u32 = 1 << 22 | 1 << 24 | 1 << 25;
    static GRANTED: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
        is_x86_feature_detected!("avx512bf16")
            && std::arch::x86_64::__cpuid_count(7, 0).edx & BF16_TILE_AND_INT8 == BF16_TILE_AND_INT8
            && crate::system::grants_tiles()
    });
    *GRANTED
}
