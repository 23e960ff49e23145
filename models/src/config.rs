//! The JSON files of a Hugging Face folder.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{Error, Result};

/// An object in a JSON file, such as `config.json`.
#[derive(Clone, Debug, Default)]
pub struct Config {
    path: PathBuf,
    entries: Map<String, Value>,
}

/// The contents of a JSON file, which may start with a byte order mark.
pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let file = crate::tensors::map(path)?;
    let bytes = file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&file);
    // Python writes this word, which JSON lacks.
    let lenient =
        || serde_json::from_str(&str::from_utf8(bytes).ok()?.replace(" Infinity", " null")).ok();
    serde_json::from_slice(bytes).or_else(|error| lenient().ok_or_else(|| Error::file(path, error)))
}

impl Config {
    /// Reads a file.
    pub fn read(path: &Path) -> Result<Self> {
        let (entries, path) = (read_json(path)?, path.into());
        Ok(Config { path, entries })
    }

    /// Reads another file of the same folder.
    pub fn beside(&self, name: &str) -> Result<Self> {
        Config::read(&self.path.with_file_name(name))
    }

    /// The folder that the file is in.
    pub fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    /// The value of `key`, unless it is missing or null.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.entries.get(key).unwrap_or(&Value::Null);
        serde::Deserialize::deserialize(value)
            .map_err(|error| Error::file(&self.path, format!("`{key}`: {error}")))
    }

    /// The value of `key`, which must have one.
    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?
            .ok_or_else(|| Error::file(&self.path, format!("`{key}` is missing")))
    }

    /// Refuses any value of `key` but the `known` ones.
    pub fn expect(&self, key: &str, known: &[&str]) -> Result<()> {
        match self.get::<String>(key)? {
            Some(value) if !known.contains(&value.as_str()) => {
                Err(Error::Unsupported(format!("the `{key}` `{value}`")))
            }
            _ => Ok(()),
        }
    }

    /// The object under `key`, if there is one.
    pub fn section(&self, key: &str) -> Result<Option<Config>> {
        let path = self.path.clone();
        Ok(self.get(key)?.map(|entries| Config { path, entries }))
    }

    /// Lets the entries of `other` replace its own.
    pub(crate) fn overlay(&mut self, other: Config) {
        self.entries.extend(other.entries);
    }

    /// Fills in the keys that it lacks. transformers leaves defaults out of nested configurations.
    pub(crate) fn default_to(&mut self, defaults: Value) {
        for (key, value) in defaults.as_object().into_iter().flatten() {
            self.entries.entry(key).or_insert_with(|| value.clone());
        }
    }
}
