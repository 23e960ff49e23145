//! How a model turns the hidden states of a text into one vector.
//!
//! The graph of [`Model::embedding_graph`](crate::Model::embedding_graph) has the symbols and the
//! inputs of a [language model](tensorkiln_ir::language), but for `wanted`. A step holds whole texts.

use std::str::FromStr;

use serde::Deserialize;

use crate::config::read_json;
use crate::folder::Import;
use crate::gguf::Metadata;
use crate::{Error, Result};

/// The input `i32[tokens]`: the last position of each token's text.
pub const LAST: &str = "last";
/// The output `f32[tokens, width]` of hidden states.
pub const HIDDEN: &str = "hidden";

/// Which hidden states make up a text's vector, in the order of GGUF's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooling {
    /// Each token keeps its own vector.
    None,
    /// The mean of all.
    Mean,
    /// The first token's.
    Cls,
    /// The last token's.
    Last,
}

/// Each pooling, with its name and with sentence-transformers' two names for it.
const POOLINGS: [(Pooling, [&str; 3]); 4] = [
    (Pooling::None, ["none", "none", "none"]),
    (Pooling::Mean, ["mean", "mean", "mean_tokens"]),
    (Pooling::Cls, ["cls", "cls", "cls_token"]),
    (Pooling::Last, ["last", "lasttoken", "lasttoken"]),
];

impl FromStr for Pooling {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let row = POOLINGS.iter().find(|(_, names)| names.contains(&name));
        let unknown = || Error::Unsupported(format!("the pooling `{name}`"));
        row.map(|row| row.0).ok_or_else(unknown)
    }
}

/// A model's own way to make vectors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Embedding {
    /// Which hidden states it uses.
    pub pooling: Pooling,
    /// Whether vectors are scaled to length 1.
    pub normalize: bool,
}

impl Embedding {
    /// A model that does not say gets `pooling`, and vectors of length 1.
    pub(crate) fn read(metadata: &Metadata, architecture: &str, pooling: Pooling) -> Result<Self> {
        let number = metadata.get(&format!("{architecture}.pooling_type"))?;
        let number = number.unwrap_or(pooling as usize);
        let unknown = || Error::Unsupported(format!("the pooling number {number}"));
        let normalize = metadata.get(&format!("{architecture}.pooling_normalize"))?;
        Ok(Embedding {
            pooling: POOLINGS.get(number).ok_or_else(unknown)?.0,
            normalize: normalize.unwrap_or(true),
        })
    }

    /// The vector of a text whose hidden states are rows of `width`, or its tokens' end to end.
    pub fn pool(&self, hidden: &[f32], width: usize) -> Vec<f32> {
        let count = (hidden.len() / width) as f32;
        let mut vectors = match self.pooling {
            Pooling::None => hidden.to_vec(),
            Pooling::Mean => {
                let mut sums = vec![0.0; width];
                for row in hidden.chunks(width) {
                    sums.iter_mut()
                        .zip(row)
                        .for_each(|(sum, value)| *sum += value);
                }
                sums.iter().map(|sum| sum / count).collect()
            }
            Pooling::Cls => hidden.chunks(width).next().unwrap_or_default().to_vec(),
            Pooling::Last => hidden.rchunks(width).next().unwrap_or_default().to_vec(),
        };
        for vector in vectors.chunks_mut(width).filter(|_| self.normalize) {
            let length = vector.iter().map(|v| v * v).sum::<f32>().sqrt().max(1e-12);
            vector.iter_mut().for_each(|value| *value /= length);
        }
        vectors
    }
}

/// Restates the modules of a sentence-transformers folder.
pub(crate) fn import(import: &mut Import) -> Result<()> {
    #[derive(Deserialize)]
    struct Module {
        path: String,
        r#type: String,
    }

    let path = import.config.folder().join("modules.json");
    if !path.exists() {
        return Ok(());
    }
    import.set("pooling_normalize", false);
    for module in read_json::<Vec<Module>>(&path)? {
        match module.r#type.rsplit('.').next().unwrap_or_default() {
            "Transformer" => {}
            "Normalize" => import.set("pooling_normalize", true),
            "Pooling" => {
                let file = format!("{}/config.json", module.path);
                let config = import.config.beside(&file)?;
                let mut name: Option<String> = config.get("pooling_mode")?;
                for (_, [.., flag]) in POOLINGS {
                    if config.get(&format!("pooling_mode_{flag}"))? == Some(true) {
                        name = Some(name.map_or(flag.into(), |name| format!("{name}+{flag}")));
                    }
                }
                let pooling: Pooling = name.as_deref().unwrap_or("other").parse()?;
                import.set("pooling_type", pooling as usize);
            }
            other => return Err(Error::Unsupported(format!("the module `{other}`"))),
        }
    }
    Ok(())
}
