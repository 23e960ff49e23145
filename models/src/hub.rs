//! Finds a model by its Hugging Face name, in the cache that Python's clients use too.

use std::error::Error as StdError;
use std::fs;
use std::path::{Path, PathBuf};

use hf_hub::api::sync::{ApiBuilder, ApiError, ApiRepo};
use hf_hub::{Cache, Repo};

use crate::folder::{SETTINGS, WEIGHTS, weight_files};
use crate::{Error, Result, gguf};

/// The file that is taken from a repository of GGUFs, unless the name says otherwise.
const DEFAULT_TAG: &str = "q4_k_m";

type Fallible<T> = Result<T, Box<dyn StdError>>;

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
        if let Some(path) = cached.clone().filter(|path| settled(path)) {
            return Ok(path);
        }
        self.download().or_else(|error| {
            let (name, reason) = (self.repository.to_owned(), explain(&*error));
            cached.ok_or(Error::Download { name, reason })
        })
    }

    /// The cache's folder for the revision that was downloaded last.
    fn snapshot(&self) -> Option<PathBuf> {
        let name = Repo::model(self.repository.into()).folder_name();
        let root = Cache::from_env().path().join(name);
        let commit = fs::read_to_string(root.join("refs/main")).ok()?;
        Some(root.join("snapshots").join(commit.trim()))
    }

    /// The model's place in the cache, if all its weights are there.
    fn cached(&self) -> Option<PathBuf> {
        let folder = self.snapshot()?;
        let (path, weights) = match weight_files(&folder) {
            Ok(weights) if self.tag.is_none() => (folder, weights),
            _ => {
                let entries = fs::read_dir(&folder).ok()?.flatten();
                let names = entries.flat_map(|entry| entry.file_name().into_string());
                let names: Vec<String> = names.collect();
                let path = folder.join(tagged(&names, self.tag.unwrap_or(DEFAULT_TAG))?);
                (path.clone(), gguf::parts(&path))
            }
        };
        weights.iter().all(|file| file.exists()).then_some(path)
    }

    fn download(&self) -> Fallible<PathBuf> {
        let api = ApiBuilder::from_env().with_retries(3).build()?;
        let repository = api.model(self.repository.into());
        let listed = repository.info()?.siblings.into_iter();
        let mut names: Vec<String> = listed.map(|file| file.rfilename).collect();
        names.retain(|name| !name.contains("..") && !name.starts_with('/'));
        if self.tag.is_none() && names.iter().any(|name| name.starts_with(WEIGHTS)) {
            return download_folder(&repository, &names);
        }
        names.retain(|name| is_model(name));
        let only = names.first().filter(|_| names.len() == 1);
        let file = tagged(&names, self.tag.unwrap_or(DEFAULT_TAG));
        let Some(file) = file.or(only.filter(|_| self.tag.is_none())) else {
            return Err(match names[..] {
                [] => format!("it has no {WEIGHTS} and no GGUF file").into(),
                _ => format!("add `:` and one of {}", names.join(", ")).into(),
            });
        };
        for part in gguf::parts(Path::new(file)) {
            repository.get(&part.to_string_lossy())?;
        }
        Ok(repository.get(file)?)
    }
}

fn download_folder(repository: &ApiRepo, names: &[String]) -> Fallible<PathBuf> {
    let mut folder = repository.download("config.json")?;
    folder.pop();
    for name in SETTINGS {
        if names.iter().any(|listed| listed == name) {
            repository.get(name)?;
        } else if let Some(marker) = absence_marker(&folder, name) {
            fs::create_dir_all(marker.parent().unwrap_or(&marker))?;
            fs::write(marker, "")?;
        }
    }
    if names.iter().any(|name| name == WEIGHTS) {
        repository.get(WEIGHTS)?;
    }
    let weights = weight_files(&folder)?;
    for name in names {
        if weights.contains(&folder.join(name)) {
            repository.get(name)?;
        }
    }
    Ok(folder)
}

/// Where the cache notes that the hub has no file `name` for a snapshot.
fn absence_marker(snapshot: &Path, name: &str) -> Option<PathBuf> {
    let markers = snapshot.parent()?.with_file_name(".no_exist");
    Some(markers.join(snapshot.file_name()?).join(name))
}

/// Whether the hub has no settings for this model beyond those in the cache.
fn settled(path: &Path) -> bool {
    let absent = |name| absence_marker(path, name).is_some_and(|marker| marker.exists());
    path.is_file() || (SETTINGS.iter()).all(|name| path.join(name).exists() || absent(name))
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

fn explain(error: &(dyn StdError + 'static)) -> String {
    match error.downcast_ref() {
        Some(ApiError::RequestError(request)) => match **request {
            ureq::Error::Status(status @ (401 | 403 | 404), _) => format!(
                "the hub answered {status}; check the name, and run `hf auth login` if the model \
                 is gated or private"
            ),
            _ => request.to_string(),
        },
        _ => error.to_string(),
    }
}
