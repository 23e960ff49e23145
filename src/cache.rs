//! Compiled programs and packed weights, kept between runs as `.kiln` files.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{env, io};

use crate::models::PendingFile;
use crate::runtime::artifact::{self, Contents};
use crate::{Artifact, Error, Progress, Result, size};

/// Only files that end so are ever removed, since the folder may hold others.
const SUFFIX: &str = ".cached.kiln";

/// A folder of compiled models. Any number of processes may share it.
#[derive(Clone, Debug)]
pub struct Cache {
    /// Where it is. It is made when needed.
    pub folder: PathBuf,
    /// The most bytes that it holds. The entries that were used longest ago make room.
    pub limit: usize,
}

/// One file of a [`Cache`].
#[derive(Clone, Debug)]
pub struct CacheEntry {
    /// The file.
    pub path: PathBuf,
    /// Its size.
    pub bytes: usize,
    /// When it was last used.
    pub used: SystemTime,
}

impl Cache {
    /// The user's cache. `KILN_CACHE` names another folder, or is `off`; `KILN_CACHE_LIMIT` is its
    /// size in GiB, 20 by default.
    pub fn from_environment() -> Result<Option<Cache>> {
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
        let folder = match variable("KILN_CACHE") {
            Some(value) => (value != "off").then(|| value.into()),
            None => dirs::cache_dir().map(|folder| folder.join("tensorkiln")),
        };
        let limit = variable("KILN_CACHE_LIMIT").unwrap_or("20".into());
        let gibibytes = limit.to_str().and_then(|text| text.parse::<f64>().ok());
        let gibibytes = gibibytes.filter(|&number| number >= 0.0).ok_or_else(|| {
            Error::Request(format!(
                "KILN_CACHE_LIMIT is {limit:?}, not a number of GiB"
            ))
        })?;
        let limit = (gibibytes * f64::from(1 << 30)) as usize;
        Ok(folder.map(|folder| Cache { folder, limit }))
    }

    /// Its files, the most recently used first. Those that a killed process left are among them.
    pub fn entries(&self) -> Vec<CacheEntry> {
        let describe = |file: fs::DirEntry| {
            let name = file.file_name().into_string().ok()?;
            let metadata = file.metadata().ok()?;
            (name.ends_with(SUFFIX) || name.ends_with(PendingFile::SUFFIX)).then_some(CacheEntry {
                path: file.path(),
                bytes: metadata.len() as usize,
                used: metadata.modified().ok()?,
            })
        };
        let files = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let mut entries: Vec<CacheEntry> = files.filter_map(describe).collect();
        entries.sort_by_key(|entry| std::cmp::Reverse(entry.used));
        entries
    }

    /// Removes the entries used longest ago, until at most `bytes` are left.
    pub fn shrink(&self, bytes: usize) -> io::Result<()> {
        let mut total = 0;
        for entry in self.entries() {
            total += entry.bytes.max(1);
            if total > bytes {
                // Another process may have been first.
                fs::remove_file(entry.path).or_else(|error| match error.kind() {
                    io::ErrorKind::NotFound => Ok(()),
                    _ => Err(error),
                })?;
            }
        }
        Ok(())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.join(format!("{name}{SUFFIX}"))
    }

    /// The entry of this name, if it is there and whole.
    pub(crate) fn get(&self, name: &str) -> Option<Artifact> {
        let path = self.path(name);
        let artifact = Artifact::open(&path).ok()?;
        // In a cache that cannot be written, the order of use does not matter.
        let _ = File::open(path).and_then(|file| file.set_modified(SystemTime::now()));
        Some(artifact)
    }

    /// Stores `contents`. If there is no room or no right to, it says so and gives nothing.
    pub(crate) fn put(
        &self,
        name: &str,
        contents: Contents<'_>,
        progress: &Progress,
    ) -> Result<Option<Artifact>> {
        match self.write(&self.path(name), contents, progress) {
            Err(artifact::Error::Io(error)) => {
                tracing::warn!(
                    "cannot keep this model in {}: {error}",
                    self.folder.display()
                );
                Ok(None)
            }
            written => Ok(Some(written?)),
        }
    }

    fn write(
        &self,
        path: &Path,
        contents: Contents<'_>,
        progress: &Progress,
    ) -> Result<Artifact, artifact::Error> {
        let bytes = contents.bytes()?;
        let room = self.limit.checked_sub(bytes).ok_or_else(|| {
            io::Error::other(format!("{} is more than KILN_CACHE_LIMIT", size(bytes)))
        })?;
        fs::create_dir_all(&self.folder)?;
        self.shrink(room)?;
        // It is not synced: after a crash, the checksum tells whether it reached the disk.
        let file = PendingFile::new(path)?;
        contents.write(file.file(), &progress.packing())?;
        file.finish(path)?;
        Artifact::open(path)
    }
}
