//! Finds a model by its Hugging Face name, in the cache that Python's clients use too.

use std::fs;
use std::path::{Path, PathBuf};

use crate::download::{self, Fallible};
use crate::folder::{INDEX, SETTINGS, WEIGHTS, read_config, weight_files};
use crate::{Error, Result, gguf};

/// The file that is taken from a repository of GGUFs, unless the name says otherwise.
const DEFAULT_TAG: &str = "q4_k_m";

/// A model on the hub: `owner/repository`, or `owner/repository:tag` for one of its GGUF files.
pub(crate) struct Name<'a> {
    repository: &'a str,
    tag: Option<&'a str>,
}

impl<'a> Name<'a> {
    /// `None` for text that can only be a path.
    pub fn parse(text: &'a str) -> Option<Self> {
        let (repository, tag) = match text.split_once(':') {
            Some((repository, tag)) => (repository, Some(tag)),
            None => (text, None),
        };
        let word = |part: &str| {
            let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
            part.starts_with(char::is_alphanumeric) && part.chars().all(allowed)
        };
        let (owner, model) = repository.split_once('/')?;
        let extension = model.rsplit_once('.').map_or("", |(_, end)| end);
        let file = ["gguf", "safetensors", "kiln", "bin", "txt"].contains(&extension);
        (word(owner) && word(model) && !file).then_some(Name { repository, tag })
    }

    /// The model's folder or GGUF file. The hub is asked only if the cache lacks something.
    pub fn fetch(&self) -> Result<PathBuf> {
        let cached = self.cached();
        if let Some(path) = cached.clone().filter(|path| self.settled(path)) {
            return Ok(path);
        }
        self.download().or_else(|error| {
            let (name, reason) = (self.repository.to_owned(), error.to_string());
            if cached.is_some() {
                tracing::warn!("using what the cache has of {name}: {reason}");
            }
            cached.ok_or(Error::Download { name, reason })
        })
    }

    /// Whether asking the hub could change nothing about the model at `path`.
    fn settled(&self, path: &Path) -> bool {
        if path.is_file() {
            // The only GGUF in the cache need not be the only one on the hub.
            let name = [path.display().to_string()];
            return self.tag.is_some() || tagged(&name, DEFAULT_TAG).is_some();
        }
        let absent = |name| absence_marker(path, name).is_some_and(|marker| marker.exists());
        (SETTINGS.iter()).all(|name| path.join(name).exists() || absent(name))
    }

    /// The commit that was downloaded last. It is kept to, so that nothing is fetched twice.
    fn commit(&self) -> Option<String> {
        let reference = download::cache(self.repository).join("refs/main");
        let text = fs::read_to_string(reference).ok()?;
        text.split_whitespace().next().map(String::from)
    }

    fn snapshot(&self, commit: &str) -> PathBuf {
        download::cache(self.repository)
            .join("snapshots")
            .join(commit)
    }

    /// The model's place in the cache, if all its weights are there.
    fn cached(&self) -> Option<PathBuf> {
        let folder = self.snapshot(&self.commit()?);
        let (path, weights) = match weight_files(&folder) {
            Ok(weights) if self.tag.is_none() => (folder, weights),
            _ => {
                // The parts of a large GGUF are usually in a folder of their own.
                let files = children(&folder).flat_map(|child| children(&child).chain([child]));
                let name = |file: PathBuf| Some(file.strip_prefix(&folder).ok()?.to_str()?.into());
                let names: Vec<String> = files.filter_map(name).collect();
                let path = folder.join(self.pick(&names)?);
                (path.clone(), gguf::parts(&path))
            }
        };
        weights.iter().all(|file| file.exists()).then_some(path)
    }

    /// The GGUF file that is meant, of those in `names`.
    fn pick<'n>(&self, names: &'n [String]) -> Option<&'n String> {
        let mut models = names.iter().filter(|name| is_model(name));
        let only = models
            .next()
            .filter(|_| models.next().is_none() && self.tag.is_none());
        tagged(names, self.tag.unwrap_or(DEFAULT_TAG)).or(only)
    }

    fn download(&self) -> Fallible<PathBuf> {
        let known = self.commit();
        let (commit, mut names) =
            download::list(self.repository, known.as_deref().unwrap_or("main"))?;
        if known.is_none() {
            write(&download::cache(self.repository).join("refs/main"), &commit)?;
        }
        let folder = self.snapshot(&commit);
        let save = |name: &str| {
            let source = format!("{}/resolve/{commit}/{name}", self.repository);
            download::save(&source, &folder.join(name))
        };
        if self.tag.is_none() && names.iter().any(|name| name == WEIGHTS || name == INDEX) {
            return download_folder(&folder, &names, save).map(|()| folder);
        }
        names.retain(|name| is_model(name));
        let Some(file) = self.pick(&names) else {
            return Err(match names[..] {
                [] => format!("it has no {WEIGHTS} and no GGUF file").into(),
                _ => format!("add `:` and one of {}", names.join(", ")).into(),
            });
        };
        for part in gguf::parts(Path::new(file)) {
            save(&part.to_string_lossy())?;
        }
        Ok(folder.join(file))
    }
}

fn download_folder(
    folder: &Path,
    names: &[String],
    save: impl Fn(&str) -> Fallible<()>,
) -> Fallible<()> {
    for name in SETTINGS.into_iter().chain([WEIGHTS]) {
        if names.iter().any(|listed| listed == name) {
            save(name)?;
        } else if let Some(marker) = absence_marker(folder, name) {
            write(&marker, "")?;
        }
        // A model that cannot run is refused before its weights are fetched.
        if name == SETTINGS[0] {
            read_config(folder)?;
        }
    }
    let weights = weight_files(folder)?;
    let shards = names
        .iter()
        .filter(|name| weights.contains(&folder.join(name)));
    shards.map(String::as_str).try_for_each(save)
}

fn write(path: &Path, text: &str) -> std::io::Result<()> {
    fs::create_dir_all(path.with_file_name(""))?;
    fs::write(path, text)
}

fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.path())
}

/// Where the cache notes that the hub has no file `name` for a snapshot.
fn absence_marker(snapshot: &Path, name: &str) -> Option<PathBuf> {
    let markers = snapshot.parent()?.with_file_name(".no_exist");
    Some(markers.join(snapshot.file_name()?).join(name))
}

fn is_model(name: &str) -> bool {
    name.ends_with(".gguf") && !name.contains("mmproj")
}

/// The shortest name of a GGUF file that has `tag` as a whole word.
fn tagged<'n>(names: &'n [String], tag: &str) -> Option<&'n String> {
    let words = |text: &str| format!("-{}-", text.to_lowercase().replace(['.', '/'], "-"));
    let matches = |name: &&String| is_model(name) && words(name).contains(&words(tag));
    names.iter().filter(matches).min_by_key(|name| name.len())
}
