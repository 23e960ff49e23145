//! Writing a file so that nobody sees half of it.

use std::fs::File;
use std::io;
use std::path::Path;

/// A file that takes its name only when it is whole, and is removed if it is dropped before.
pub struct PendingFile(tempfile::NamedTempFile);

impl PendingFile {
    /// How its name ends until then.
    pub const SUFFIX: &str = ".kiln-partial";

    /// An empty file beside `path`.
    pub fn new(path: &Path) -> io::Result<Self> {
        if path.metadata().is_ok_and(|found| !found.is_file()) {
            return Err(io::Error::other("this is not a regular file"));
        }
        let folder = std::path::absolute(path)?;
        // What a killed process leaves is not hidden, and says what it was to become.
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let prefix = format!("{name:.48}.");
        let create = |path: &Path| File::create_new(path);
        let file = (tempfile::Builder::new()
            .prefix(&prefix)
            .suffix(Self::SUFFIX))
        .make_in(folder.parent().unwrap_or(&folder), create);
        Ok(PendingFile(file?))
    }

    /// What to write to.
    pub fn file(&self) -> &File {
        self.0.as_file()
    }

    /// Gives it the name `path`, in place of any file that has it.
    pub fn finish(self, path: &Path) -> io::Result<()> {
        self.0.persist(path)?;
        Ok(())
    }
}
