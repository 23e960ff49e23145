//! `kiln tune`: times the kernels of a language model on the GPU, and keeps the fastest tiles.

use std::io::{self, Write};

use anyhow::Result;
use tensorkiln::engine::Batch;
use tensorkiln::ir::language::{Limits, PAGE};
use tensorkiln::{Context, Trial};

use crate::arguments::{DeviceArgs, count};

const EXAMPLES: &str = "\
It prints this machine's target with the winners in it. Give that file to --target, here too, which
keeps what it has and adds to it.

Examples:
  kiln tune model.gguf > tuned.toml
  kiln run model.gguf --target tuned.toml";

/// Find the fastest configuration of each GPU kernel
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A GGUF file, a folder of safetensors or a Hugging Face name
    model: String,
    /// The tokens in a step of one sequence
    #[arg(long, value_name = "N,..", default_value = "1,512", value_delimiter = ',', value_parser = count(512))]
    tokens: Vec<usize>,
    /// Also tune steps of a token from each of this many sequences
    #[arg(long, value_name = "N,..", value_delimiter = ',', value_parser = count(512))]
    sequences: Vec<usize>,
    /// Tokens already in the cache
    #[arg(long, value_name = "N", default_value = "256")]
    depth: usize,
    /// The most configurations to try for a kernel
    #[arg(long, value_name = "N", default_value = "16", value_parser = count(1000))]
    rounds: usize,
    /// Print every trial to standard error, and not only the winners
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    device: DeviceArgs,
}

pub fn run(args: Args) -> Result<()> {
    let source = args.device.open(&args.model)?;
    let limits = Limits::new(
        args.device.context(&source)?,
        args.sequences.iter().copied().fold(1, usize::max),
    );
    let prompts = args
        .tokens
        .iter()
        .map(|&tokens| vec![tokens.min(limits.tokens), 1, 1]);
    let runs: Vec<Vec<usize>> = prompts
        .chain(args.sequences.iter().map(|&count| vec![count; 3]))
        .collect();
    let fill = |context: &mut Context, lengths: &[usize]| {
        let mut batch = Batch::new(context)?;
        let (each, width) = (lengths[0] / lengths[1], limits.context.div_ceil(PAGE));
        for sequence in 0..lengths[1] {
            let tokens: Vec<u32> = (0..each)
                .map(|at| ((sequence + 7 * at + 1) % batch.vocabulary()) as u32)
                .collect();
            let pages: Vec<u32> = (sequence * width..)
                .take(width)
                .map(|page| page as u32)
                .collect();
            batch.push(
                &tokens,
                args.depth.min(limits.context.saturating_sub(each)),
                &pages,
                sequence,
                1,
            );
        }
        Ok(batch.run(false)?)
    };
    let (loader, graph) = (args.device.loader()?, source.graph(&limits)?);
    let (mut target, _) = loader.resolve()?;
    for (key, mut trials) in
        source.with_weights(|weights| loader.tune(&graph, weights, &runs, args.rounds, &fill))?
    {
        let before = trials[0].time;
        trials.sort_by_key(|trial| trial.time);
        eprintln!("{key}: {before:.2?} before");
        for Trial { tier, tile, time } in &trials[..if args.all { trials.len() } else { 1 }] {
            eprintln!("{time:12.2?}  {tier} {}", serde_json::to_string(tile)?);
        }
        target.gpus[0]
            .tuned
            .insert(key, (trials[0].tier, trials[0].tile));
    }
    Ok(write!(io::stdout(), "{}", toml::to_string(&target)?)?)
}
