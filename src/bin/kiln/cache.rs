//! `kiln cache`: lists or clears the compile cache.

use std::io::Write;

use anyhow::{Context, Result};
use tensorkiln::{Cache, size};

/// List or clear the compiled models that are kept between runs
#[derive(clap::Args)]
#[command(after_help = "\
KILN_CACHE moves the cache to another folder, or turns it off with the value `off`.
KILN_CACHE_LIMIT is its size in GiB [default: 20].

Examples:
  kiln cache
  kiln cache clear")]
pub struct Args {
    /// What to do
    #[arg(value_enum, default_value = "list")]
    action: Action,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Action {
    List,
    Clear,
}

pub fn run(args: Args) -> Result<()> {
    let mut out = std::io::stdout().lock();
    let Some(cache) = Cache::from_environment()? else {
        return Ok(writeln!(out, "The cache is off.")?);
    };
    let folder = cache.folder.display();
    if args.action == Action::Clear {
        cache.shrink(0).with_context(|| folder.to_string())?;
    }
    let entries = cache.entries();
    for entry in &entries {
        let name = entry.path.file_name().unwrap_or_default().display();
        let age = indicatif::HumanDuration(entry.used.elapsed().unwrap_or_default());
        writeln!(out, "{:>10}  {name}  used {age} ago", size(entry.bytes))?;
    }
    let total = size(entries.iter().map(|entry| entry.bytes).sum());
    Ok(writeln!(
        out,
        "{total:>10}  in {folder}, of at most {}",
        size(cache.limit)
    )?)
}
