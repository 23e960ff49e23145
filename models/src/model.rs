//! A model, from wherever it comes.

use std::path::{Path, PathBuf};

use tensorkiln_ir::language::{Limits, TextConfig};
use tensorkiln_ir::{Graph, Weights};

use crate::gguf::Gguf;
use crate::{Error, Result};

/// A model whose files are mapped. No weight is read until it is asked for.
pub struct Model {
    gguf: Gguf,
}

impl Model {
    /// Opens a GGUF file, a folder of safetensors, or a Hugging Face name.
    pub fn open(name_or_path: &str) -> Result<Model> {
        Gguf::open(Path::new(name_or_path)).map(|gguf| Model { gguf })
    }

    /// Its graph.
    pub fn graph(&self, _limits: &Limits) -> Result<Graph> {
        Err(Error::Unsupported("this architecture".into()))
    }

    /// The data of the graph's weights.
    pub fn weights(&self) -> &dyn Weights {
        &self.gguf.tensors
    }

    /// Its tokenizer and chat template, if it has them.
    pub fn text(&self) -> Result<Option<TextConfig>> {
        Ok(None)
    }

    /// The number of positions that it was trained for.
    pub fn context(&self) -> usize {
        0
    }

    /// The files that it was read from.
    pub fn files(&self) -> &[PathBuf] {
        &self.gguf.files
    }
}
