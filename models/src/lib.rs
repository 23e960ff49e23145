//! Turns GGUF and safetensors files into tensorkiln graphs. Start at [`Model`].
//!
//! A folder of safetensors is first restated in GGUF's names and layouts. So an architecture is
//! written once for both, and quantizing a folder is writing that statement down.
//!
//! | file | job |
//! |---|---|
//! | `model` | opens a model, and gives its graphs |
//! | [`gguf`], `metadata`, `tensors` | GGUF files, their settings, and mapped tensors |
//! | `hub`, `download` | Hugging Face names, and the requests for them |
//! | `folder`, `config` | safetensors folders, and their JSON files |
//! | `architectures/` | one file for each family of models |
//! | `blocks/` | what those share: weights by name, attention, RoPE, the KV cache |
//! | [`vocabulary`] | tokenizers and chat templates |
//! | [`embedding`], [`vision`], [`speech`] | what those tasks need beside a graph |
//! | `quantize/` | writes GGUF files with smaller weights |
//! | `pending` | files that appear whole or not at all |

mod architectures;
mod blocks;
mod config;
mod download;
pub mod embedding;
mod error;
mod folder;
pub mod gguf;
mod hub;
mod metadata;
mod model;
mod pending;
mod quantize;
pub mod speech;
mod tensors;
pub mod vision;
pub mod vocabulary;

use config::Config;
pub use error::{Error, Result};
pub use model::Model;
pub use pending::PendingFile;
pub use quantize::Mix;
pub use tensors::{Stored, Tensors};
