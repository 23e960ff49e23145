//! `kiln tokenize`: text to token ids.

use std::io::{self, Write};

use anyhow::{Context, Result};
use tensorkiln::Source;

/// Print the token ids of standard input, as a JSON array
#[derive(clap::Args)]
#[command(after_help = "Example:\n  printf 'Hello, world' | kiln tokenize model.gguf")]
pub struct Args {
    /// A GGUF file, even of a vocabulary alone, a folder, a Hugging Face name or a .kiln file
    model: String,
    /// Add no BOS or other special tokens around the text
    #[arg(long)]
    no_special: bool,
}

pub fn run(args: Args) -> Result<()> {
    let tokenizer = crate::text::tokenizer(&Source::open(&args.model)?)?;
    let text = io::read_to_string(io::stdin()).context("standard input")?;
    let ids = tokenizer.encode(&text, !args.no_special)?;
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string(&ids)?)?)
}
