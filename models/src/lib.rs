//! Turns GGUF and safetensors files into tensorkiln graphs.

mod error;
pub mod gguf;
mod metadata;
mod model;
mod tensors;

pub use error::{Error, Result};
pub use model::Model;
pub use tensors::{Stored, Tensors};
