//! Targets by name, or from a file.

use std::path::Path;

use crate::ir::{Gpu, Target};
use crate::{Choice, Error, Loader, Result};

/// A target: one of [`Target::NAMES`], `host` for this machine, `cpu` for its processor alone, or
/// the path of a TOML file such as `kiln devices --toml` prints.
pub fn target(name: &str) -> Result<Target> {
    let host = |device| {
        let loader = Loader {
            device,
            ..Loader::default()
        };
        Ok(loader.resolve()?.0)
    };
    match (name, Target::built_in(name)) {
        (_, Some(target)) => Ok(target),
        ("host", _) => host(Choice::Auto),
        ("cpu", _) => host(Choice::Cpu),
        _ if Path::new(name).exists() => read(name).map_err(|reason| Error::file(name, reason)),
        _ => Err(Error::Request(format!(
            "the target `{name}` is neither a file nor one of host, cpu, {}",
            Target::NAMES.join(", ")
        ))),
    }
}

fn read(path: &str) -> Result<Target, String> {
    let text = std::fs::read_to_string(path).map_err(|error| error.to_string())?;
    let target: Target = toml::from_str(&text).map_err(|error| {
        let before = error.span().and_then(|span| text.get(..span.start));
        let line = before.unwrap_or_default().split('\n').count();
        format!("line {line}: {}", error.message())
    })?;
    target.gpus.iter().try_for_each(check)?;
    Ok(target)
}

/// Refuses figures that no device has, since the passes divide and multiply by them.
fn check(gpu: &Gpu) -> Result<(), String> {
    let sizes = gpu.coopmat.iter().flatten();
    let figures = [
        ("max_buffer", gpu.max_buffer, 1 << 8..=1 << 48),
        ("shared_memory", gpu.shared_memory, 0..=1 << 30),
        ("max_threads", gpu.max_threads, 1..=1 << 20),
        ("max_groups", gpu.max_groups, 1..=1 << 32),
        ("units", gpu.units, 1..=1 << 20),
        ("bandwidth", gpu.bandwidth, 1..=1 << 32),
        ("gigaflops", gpu.gigaflops, 1..=1 << 40),
    ];
    let shapes = sizes.map(|&size| ("coopmat", size, 1..=1 << 10));
    for (name, value, range) in figures.into_iter().chain(shapes) {
        if !range.contains(&(value as u64)) {
            let (low, high) = range.into_inner();
            return Err(format!("{name} is {value}, outside {low} to {high}"));
        }
    }
    match gpu.subgroup {
        Some(size) if !size.is_power_of_two() || size > 128 => {
            Err(format!("subgroup is {size}, not a power of two up to 128"))
        }
        _ => Ok(()),
    }
}
