//! `kiln compile`: writes a `.kiln` file.

use std::path::PathBuf;

use anyhow::Result;
use tensorkiln::{Compiler, Stored, size};

use crate::arguments::GraphArgs;
use crate::{npy, terminal};

/// Compile ahead of time, into one .kiln file for any number of targets. Needs no GPU
#[derive(clap::Args)]
#[command(after_help = "\
A .kiln file holds native code: trust one as you would trust a program.

Examples:
  kiln compile model.gguf -o model.kiln
  kiln compile model.gguf -o model.kiln --target h100 --target avx512 --target avx2
  kiln compile model.gguf -o model.kiln --weightless
  kiln compile graph.txt --weight w=w.npy -o graph.kiln")]
pub struct Args {
    #[command(flatten)]
    graph: GraphArgs,
    /// The file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// A built-in name or a TOML file. Repeat it for several targets
    #[arg(long = "target", value_name = "T", default_value = "host")]
    targets: Vec<String>,
    /// Which weights the file holds
    #[arg(long, value_enum, default_value = "all")]
    store: Stored,
    /// The same as --store none
    #[arg(long, conflicts_with = "store")]
    weightless: bool,
    /// The model that has the weights of a weightless .kiln file, or of a graph as text
    #[arg(long, value_name = "MODEL")]
    weights: Option<String>,
    /// One weight of a graph as text
    #[arg(long, value_name = "NAME=FILE.npy", conflicts_with = "weights")]
    weight: Vec<npy::Named>,
}

pub fn run(args: Args) -> Result<()> {
    let mut targets = Vec::new();
    for name in &args.targets {
        let target = tensorkiln::target(name)?;
        if !targets.contains(&target) {
            targets.push(target);
        }
    }
    let (mut source, limits) = args.graph.open(args.weights.as_deref())?;
    let graph = source.graph(&limits)?;
    npy::set_weights(&mut source, &graph, &args.weight)?;
    let compiler = Compiler {
        targets,
        options: args.graph.options(&source, &graph, &limits),
        stored: if args.weightless {
            Stored::None
        } else {
            args.store
        },
        progress: terminal::progress(),
    };
    compiler.save_model(&source, &limits, &args.output)?;
    let bytes = args.output.metadata()?.len() as usize;
    tracing::info!("wrote {} ({})", args.output.display(), size(bytes));
    Ok(())
}
