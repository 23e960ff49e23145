//! `kiln lower`: prints one stage of compiling.

use std::io::Write;

use anyhow::Result;
use tensorkiln::Stage;

use crate::arguments::GraphArgs;

/// Print a stage of compiling, for any target. Needs no GPU
#[derive(clap::Args)]
#[command(after_help = "\
Of a language model's buckets, the smallest and the largest are shown unless --bucket names others.

Examples:
  kiln lower model.gguf --target h100 --stage plan
  kiln lower model.gguf --target vulkan-min --stage glsl --bucket 1,1,1
  kiln lower graph.txt --stage fused")]
pub struct Args {
    #[command(flatten)]
    graph: GraphArgs,
    /// A built-in name or a TOML file
    #[arg(long, value_name = "T", default_value = "host")]
    target: String,
    /// What to print
    #[arg(long, value_enum, default_value = "plan")]
    stage: Stage,
}

pub fn run(args: Args) -> Result<()> {
    let target = tensorkiln::target(&args.target)?;
    let (source, limits) = args.graph.open(None)?;
    let graph = source.graph(&limits)?;
    let mut options = args.graph.options(&source, &graph, &limits);
    if args.graph.buckets.is_empty() {
        tensorkiln::keep_extremes(&mut options.buckets);
    }
    let text = tensorkiln::snapshot(&graph, &target, args.stage, &options)?;
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}
