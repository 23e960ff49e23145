//! `kiln`, the command line of tensorkiln. Each command is one file, with its `Args` and its `run`.

mod arguments;
mod bench;
mod cache;
mod classify;
mod compile;
mod devices;
mod embed;
mod eval;
mod input;
mod inspect;
mod lower;
mod npy;
mod perplexity;
mod quantize;
mod run;
#[cfg(feature = "serve")]
mod serve;
mod terminal;
mod text;
mod tokenize;
mod transcribe;
mod tune;

use std::io::ErrorKind;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

const EXAMPLES: &str = "\
MODEL is a GGUF file, a folder of safetensors, a Hugging Face name, a graph as text or a .kiln file.

Examples:
  kiln run HuggingFaceTB/SmolLM2-135M-Instruct -p \"What is the capital of France?\"
  kiln inspect model.gguf --target h100
  kiln compile model.gguf -o model.kiln --target h100 --target avx2
  kiln eval graph.txt --input x=x.npy -o results

`kiln COMMAND --help` has each command's options and examples.";

/// Compiles tensor graphs and language models, and runs them on Vulkan GPUs and the CPU
#[derive(Parser)]
#[command(name = "kiln", version, long_version = tensorkiln::runtime::artifact::BUILD, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Run(run::Args),
    #[cfg(feature = "serve")]
    Serve(serve::Args),
    Bench(bench::Args),
    Tune(tune::Args),
    Tokenize(tokenize::Args),
    Embed(embed::Args),
    Classify(classify::Args),
    Transcribe(transcribe::Args),
    Quantize(quantize::Args),
    Perplexity(perplexity::Args),
    Eval(eval::Args),
    Compile(compile::Args),
    Lower(lower::Args),
    Inspect(inspect::Args),
    Devices(devices::Args),
    Cache(cache::Args),
}

fn run(command: Command) -> anyhow::Result<()> {
    terminal::start_logging()?;
    match command {
        Command::Run(args) => run::run(args),
        #[cfg(feature = "serve")]
        Command::Serve(args) => serve::run(args),
        Command::Bench(args) => bench::run(args),
        Command::Tune(args) => tune::run(args),
        Command::Tokenize(args) => tokenize::run(args),
        Command::Embed(args) => embed::run(args),
        Command::Classify(args) => classify::run(args),
        Command::Transcribe(args) => transcribe::run(args),
        Command::Quantize(args) => quantize::run(args),
        Command::Perplexity(args) => perplexity::run(args),
        Command::Eval(args) => eval::run(args),
        Command::Compile(args) => compile::run(args),
        Command::Lower(args) => lower::run(args),
        Command::Inspect(args) => inspect::run(args),
        Command::Devices(args) => devices::run(args),
        Command::Cache(args) => cache::run(args),
    }
}

fn main() -> ExitCode {
    let Err(error) = run(Cli::parse().command) else {
        return ExitCode::SUCCESS;
    };
    // A reader such as `head` has all that it wants.
    if error.downcast_ref().map(std::io::Error::kind) == Some(ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    // The libraries' errors spell out their own causes.
    let mut reasons = Vec::new();
    for cause in error.chain() {
        reasons.push(cause.to_string());
        if cause.is::<tensorkiln::Error>() || cause.is::<tensorkiln::models::Error>() {
            break;
        }
    }
    eprintln!("error: {}", reasons.join(": "));
    ExitCode::FAILURE
}
