//! `kiln quantize`: writes a model as a smaller GGUF file.

use std::path::PathBuf;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use tensorkiln::models::{Mix, Model};

/// Write a model as a GGUF file with smaller weights
#[derive(clap::Args)]
#[command(after_help = "\
The files load in llama.cpp too. Start from floats: quantizing twice adds both errors.

Examples:
  kiln quantize HuggingFaceTB/SmolLM2-135M-Instruct q8_0 -o smol.gguf
  kiln quantize model-f16.gguf q4_k_m -o model-q4_k_m.gguf")]
pub struct Args {
    /// A GGUF file, a folder of safetensors or a Hugging Face name
    model: String,
    #[arg(help = format!("The formats: {}", Vec::from_iter(Mix::names()).join(", ")))]
    mix: Mix,
    /// The file to write
    #[arg(short, long, value_name = "FILE.gguf")]
    output: PathBuf,
}

pub fn run(args: Args) -> Result<()> {
    let model = Model::open(&args.model)?;
    let style = ProgressStyle::with_template("quantizing {bar:30} {percent}%, {eta} left")?;
    let bar = ProgressBar::no_length().with_style(style);
    model.quantize(args.mix, &args.output, |done, total| {
        bar.set_length(total as u64);
        bar.set_position(done as u64);
    })?;
    bar.finish_and_clear();
    let size = indicatif::HumanBytes(args.output.metadata()?.len());
    tracing::info!("wrote {}: {size}", args.output.display());
    Ok(())
}
