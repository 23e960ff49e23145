//! What commands read: text files, and models.

use std::path::Path;

use anyhow::{Context, Result};
use tensorkiln::Source;
use tensorkiln::models::Model;

/// The text in `file`, or else on stdin, without a byte order mark and with Unix line ends.
pub fn text(file: Option<&Path>) -> Result<String> {
    let text = match file {
        Some(file) => std::fs::read_to_string(file).with_context(|| file.display().to_string())?,
        None => std::io::read_to_string(std::io::stdin()).context("stdin")?,
    };
    let text = text.trim_start_matches('\u{feff}');
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// The model of a command that builds graphs of its own.
pub fn model(source: &Source) -> Result<&Model> {
    let refusal = || format!("{}: this command needs GGUF or safetensors", source.name());
    source.model().with_context(refusal)
}
