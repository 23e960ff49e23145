//! Turns image and audio files into the inputs of models.
//!
//! | file | job |
//! |---|---|
//! | `picture` | an image file as normalised pixels |
//! | `sound` | an audio file as a stream of samples |
//! | `mel` | samples as Whisper's spectrogram |
#![forbid(unsafe_code)]

mod mel;
mod picture;
mod sound;

use std::path::{Path, PathBuf};

pub use mel::{HOP, RATE, log_mel};
pub use picture::Framing;
pub use sound::Sound;

/// A file that cannot be read or decoded.
#[derive(Debug, thiserror::Error)]
#[error("{}: {reason}", path.display())]
pub struct Error {
    /// The file.
    pub path: PathBuf,
    /// What is wrong with it.
    pub reason: String,
}

/// Any decoder's error.
type Fallible<T> = Result<T, Box<dyn std::error::Error>>;

fn located<T>(path: &Path, result: Fallible<T>) -> Result<T, Error> {
    result.map_err(|error| Error {
        path: path.into(),
        reason: error.to_string(),
    })
}
