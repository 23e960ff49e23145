//! `kiln embed`: turns texts into vectors.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use tensorkiln::Embedder;
use tensorkiln::models::embedding::Pooling;

use crate::arguments::DeviceArgs;
use crate::{input, text};

/// Print a vector for each text
#[derive(clap::Args)]
#[command(after_help = "\
Each text gives one line: a JSON array of numbers, or with `--pooling none` one of arrays, a token each.

Examples:
  kiln embed sentence-transformers/all-MiniLM-L6-v2 -p \"A kiln fires clay.\" -p \"An oven bakes bread.\"
  kiln embed bge-small.gguf -f sentences.txt > vectors.jsonl")]
pub struct Args {
    /// A GGUF file, a folder of safetensors or a Hugging Face name
    model: String,
    /// A text. Without any, each line of the file or of stdin is one
    #[arg(
        short,
        long = "prompt",
        value_name = "TEXT",
        allow_hyphen_values = true
    )]
    prompts: Vec<String>,
    /// A file with a text on each line
    #[arg(short, long, conflicts_with = "prompts")]
    file: Option<PathBuf>,
    /// none, mean, cls or last [default: the model's]
    #[arg(long)]
    pooling: Option<Pooling>,
    /// Whether to scale vectors to length 1 [default: as the model does]
    #[arg(long, value_name = "BOOL")]
    normalize: Option<bool>,
    #[command(flatten)]
    device: DeviceArgs,
}

pub fn run(args: Args) -> Result<()> {
    let source = args.device.open(&args.model)?;
    let tokenizer = text::tokenizer(&source)?;
    let mut texts = args.prompts;
    if texts.is_empty() {
        let text = input::text(args.file.as_deref())?;
        texts.extend(text.lines().map(String::from));
        // Editors leave blank lines at the end. Others stay, so that vectors match lines.
        while texts.pop_if(|line| line.trim().is_empty()).is_some() {}
    }
    let context = args.device.context(&source)?;
    let mut embedder = Embedder::load(&args.device.loader()?, input::model(&source)?, context)?;
    let embedding = &mut embedder.embedding;
    embedding.pooling = args.pooling.unwrap_or(embedding.pooling);
    embedding.normalize = args.normalize.unwrap_or(embedding.normalize);

    let texts = tokenizer.encode_all(&texts, true)?;
    for (index, text) in texts.iter().enumerate() {
        (embedder.check(text)).with_context(|| format!("text {}", index + 1))?;
    }
    let mut out = std::io::stdout().lock();
    for batch in texts.chunks(256) {
        for vector in embedder.embed(batch)? {
            let line = match embedder.embedding.pooling {
                Pooling::None => {
                    serde_json::to_string(&Vec::from_iter(vector.chunks(embedder.width())))
                }
                _ => serde_json::to_string(&vector),
            };
            writeln!(out, "{}", line?)?;
        }
    }
    Ok(())
}
