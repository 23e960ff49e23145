//! `kiln devices`: what this machine offers, and what `auto` takes.

use std::io::Write;

use anyhow::Result;
use tensorkiln::runtime::{Machine, vulkan};
use tensorkiln::{Choice, Loader, size};

/// List this machine's devices, and which of them `--device auto` takes
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  kiln devices
  kiln devices --toml > laptop.toml    # then, elsewhere: kiln compile MODEL --target laptop.toml")]
pub struct Args {
    /// Print the machine as a target file
    #[arg(long)]
    toml: bool,
    /// The devices that the target file describes: auto, cpu, vulkan or vulkan:N
    #[arg(long, default_value = "auto", requires = "toml")]
    device: Choice,
}

pub fn run(args: Args) -> Result<()> {
    let mut out = std::io::stdout().lock();
    let loader = Loader {
        device: args.device,
        ..Loader::default()
    };
    let (target, chosen) = loader.resolve()?;
    if args.toml {
        return Ok(write!(out, "{}", toml::to_string(&target)?)?);
    }
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let features = Vec::from_iter(target.cpu.features).join(" ");
    writeln!(
        out,
        "cpu       {}, {threads} threads",
        target.cpu.architecture
    )?;
    writeln!(out, "          {features}")?;
    for (index, device) in vulkan::devices().unwrap_or_default().iter().enumerate() {
        let (gpu, kind) = (&device.gpu, format!("{:?}", device.kind).to_lowercase());
        writeln!(
            out,
            "vulkan:{index}  {} ({kind}; {})",
            gpu.name, device.driver
        )?;
        let mut facts = vec![
            format!("{} free", size(gpu.memory)),
            format!("{} shared", size(gpu.shared_memory)),
        ];
        facts.extend(gpu.subgroup.map(|size| format!("subgroups of {size}")));
        facts.extend(gpu.f16.then(|| "f16".into()));
        facts.extend(gpu.integer_dot.then(|| "integer dot".into()));
        facts.extend(
            gpu.coopmat
                .iter()
                .map(|[m, n, k]| format!("coopmat {m}x{n}x{k}")),
        );
        writeln!(out, "          {}", facts.join(", "))?;
    }
    let names = Vec::from_iter(chosen.iter().map(|index| format!("vulkan:{index}")));
    let verdict = match Machine::new(&Choice::Auto, None).gpus {
        Err(reason) => format!("the CPU, since {reason}"),
        Ok(_) if chosen.is_empty() => "the CPU, since this build cannot compile for Vulkan".into(),
        Ok(_) => names.join(" and "),
    };
    Ok(writeln!(out, "\n`--device auto` takes {verdict}")?)
}
