//! What can go wrong between a model and its results.

use std::path::{Path, PathBuf};

use crate::{engine, ir, media, models, runtime};

/// Any failure of this library or of the crates that it joins.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each wraps the error of one stage")]
pub enum Error {
    /// A file cannot be read, understood or written.
    #[error("{}: {reason}", path.display())]
    File { path: PathBuf, reason: String },
    /// What was asked for cannot be done, for this reason.
    #[error("{0}")]
    Request(String),
    #[error(transparent)]
    Model(#[from] models::Error),
    #[error(transparent)]
    Media(#[from] media::Error),
    #[error(transparent)]
    Graph(#[from] ir::GraphError),
    #[error(transparent)]
    Lower(#[from] tensorkiln_passes::LowerError),
    #[error(transparent)]
    Codegen(#[from] tensorkiln_codegen::Error),
    #[error(transparent)]
    Artifact(#[from] runtime::artifact::Error),
    #[error(transparent)]
    Runtime(#[from] runtime::Error),
    #[error(transparent)]
    Engine(#[from] engine::Error),
}

impl Error {
    pub(crate) fn file(path: impl AsRef<Path>, reason: impl ToString) -> Self {
        Error::File {
            path: path.as_ref().into(),
            reason: reason.to_string(),
        }
    }
}

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;
