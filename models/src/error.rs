//! What can go wrong with a model.

use std::path::{Path, PathBuf};

use tensorkiln_ir::GraphError;

/// A model that cannot be found, read, built or written.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A file is missing, damaged, or cannot be written.
    #[error("{}: {reason}", path.display())]
    File {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// The Hugging Face hub did not supply the model.
    #[error("`{name}` is not a file or a folder, and cannot be downloaded: {reason}")]
    Download {
        /// The name that was asked for.
        name: String,
        /// Why not.
        reason: String,
    },
    /// The model needs the feature that this names.
    #[error("{0} is not supported")]
    Unsupported(String),
    /// A setting or a tensor is missing or makes no sense.
    #[error("{0}")]
    Invalid(String),
    /// The tensors do not fit the settings, or each other.
    #[error("the model's tensors do not fit together: {} (at {})", .0.reason, .0.place)]
    Graph(#[from] GraphError),
}

impl Error {
    /// A fault of the file at `path`.
    pub fn file(path: &Path, reason: impl ToString) -> Self {
        Error::File {
            path: path.into(),
            reason: reason.to_string(),
        }
    }
}

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;
