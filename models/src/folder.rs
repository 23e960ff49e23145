//! Reads a folder of safetensors, and restates it in GGUF's terms.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use safetensors::{Dtype, SafeTensorError, SafeTensors};
use serde::de::DeserializeOwned;
use tensorkiln_ir::{DType, Type};

use crate::architectures::Architecture;
use crate::gguf::{Field, Gguf};
use crate::{Config, Error, Result, Stored, Tensors};

pub(crate) const WEIGHTS: &str = "model.safetensors";
pub(crate) const INDEX: &str = "model.safetensors.index.json";
/// The files, other than weights, that are read where a model has them.
pub(crate) const SETTINGS: [&str; 11] = [
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    crate::vocabulary::rwkv::FILE,
    "modules.json",
    "1_Pooling/config.json",
    INDEX,
];

/// What task heads and multimodal models put before the names of the model that they wrap.
const WRAPPERS: [&str; 8] = [
    "model",
    "language_model",
    "transformer",
    "backbone",
    "rwkv",
    "bert",
    "vit",
    "resnet",
];
/// Tensors whose names hold one of these are no part of the graph.
const IGNORED: [&str; 7] = [
    "vision_tower.",
    "visual.",
    "mtp.",
    "multi_modal_projector.",
    "rotary_emb.inv_freq",
    "position_ids",
    "num_batches_tracked",
];

/// A folder's `config.json`, and the architecture that it names.
pub(crate) fn read_config(folder: &Path) -> Result<(Config, &'static Architecture)> {
    let mut config = Config::read(&folder.join("config.json"))?;
    if let Some(quantization) = config.section("quantization_config")? {
        let method: String = quantization.require("quant_method")?;
        if method != "mxfp4" {
            let what = format!("a safetensors model that is quantized with {method}");
            return Err(Error::Unsupported(what));
        }
    }
    if let Some(text) = config.section("text_config")? {
        config.overlay(text);
    }
    let architecture = Architecture::of_model_type(&config.require::<String>("model_type")?)?;
    Ok((config, architecture))
}

/// Opens the model in `folder`.
pub(crate) fn open(folder: &Path) -> Result<(Gguf, Config)> {
    let (config, architecture) = read_config(folder)?;
    let mut gguf = Gguf::default();
    for file in weight_files(folder)? {
        read_safetensors(&file, &mut gguf.tensors)?;
        gguf.files.push(file);
    }
    let settings = SETTINGS.iter().map(|name| folder.join(name));
    gguf.files.extend(settings.filter(|file| file.exists()));
    let name = architecture.name;
    gguf.metadata.set("general.architecture", name.to_owned());
    let mut import = Import { name, config, gguf };
    (architecture.import)(&mut import)?;
    crate::embedding::import(&mut import)?;
    Ok((import.gguf, import.config))
}

/// The files that hold a folder's weights.
pub(crate) fn weight_files(folder: &Path) -> Result<Vec<PathBuf>> {
    if folder.join(WEIGHTS).exists() {
        return Ok(vec![folder.join(WEIGHTS)]);
    }
    if !folder.join(INDEX).exists() {
        let reason = format!("the folder has no {WEIGHTS} and no {INDEX}");
        return Err(Error::file(folder, reason));
    }
    let index: BTreeMap<String, String> =
        Config::read(&folder.join(INDEX))?.require("weight_map")?;
    let names: BTreeSet<String> = index.into_values().collect();
    Ok(names.iter().map(|name| folder.join(name)).collect())
}

fn read_safetensors(path: &Path, tensors: &mut Tensors) -> Result<()> {
    let map = crate::tensors::map(path)?;
    let (header, entries) = SafeTensors::read_metadata(&map).map_err(|error| match error {
        SafeTensorError::MetadataIncompleteBuffer | SafeTensorError::InvalidHeaderLength => {
            Error::file(path, "the file is truncated or damaged; download it again")
        }
        _ => Error::file(path, format!("this is not a safetensors file: {error}")),
    })?;
    let mut entries: Vec<_> = entries.tensors().into_iter().collect();
    entries.retain(|(name, _)| !IGNORED.iter().any(|part| name.contains(part)));
    entries.sort_by_key(|(_, entry)| entry.data_offsets);
    for (name, entry) in entries {
        let fault = |reason| Error::file(path, format!("the tensor `{name}` {reason}"));
        let mut shape = entry.shape.clone();
        let dtype = match entry.dtype {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            // The causal masks that old checkpoints hold.
            Dtype::BOOL | Dtype::U8 if name.ends_with("attn.bias") => continue,
            // The bytes of MXFP4, four at a time, until the architecture joins them.
            Dtype::U8 if name.ends_with("_blocks") || name.ends_with("_scales") => {
                let joined =
                    shape
                        .len()
                        .saturating_sub(if name.ends_with("_blocks") { 1 } else { 3 });
                let bytes: usize = shape.drain(joined..).product();
                shape.push(bytes / 4);
                DType::I32
            }
            other => return Err(fault(format!("is {other}, which is not supported"))),
        };
        let ty = Type::new(dtype, shape);
        let stored = Stored::mapped(ty, &map, 8 + header + entry.data_offsets.0).map_err(fault)?;
        let parts = name.split('.').skip_while(|part| WRAPPERS.contains(part));
        let name = parts.collect::<Vec<_>>().join(".");
        tensors.0.insert(name, stored);
    }
    Ok(())
}

/// Pairs of a name in a folder and the name in GGUF.
pub(crate) type Names = &'static [(&'static str, &'static str)];

/// A folder on its way into GGUF's terms.
pub(crate) struct Import {
    /// The architecture's name in GGUF.
    pub name: &'static str,
    pub config: Config,
    pub gguf: Gguf,
}

impl Import {
    /// Sets one of the architecture's settings.
    pub fn set<T: Field>(&mut self, key: &str, value: T) {
        let key = format!("{}.{key}", self.name);
        self.gguf.metadata.set(&key, value);
    }

    /// Sets each setting from an entry of the configuration, if it has that entry.
    pub fn copy<T: Field + DeserializeOwned>(&mut self, pairs: &[(&str, &str)]) -> Result<()> {
        for (entry, key) in pairs {
            if let Some(value) = self.config.get::<T>(entry)? {
                self.set(key, value);
            }
        }
        Ok(())
    }

    /// Renames modules and tensors by `names`, in which `#` stands for a layer's number, and drops those whose
    /// new name is empty.
    pub fn rename(&mut self, names: &[(&str, &str)]) {
        let renamed = |name: &str| {
            let (module, kind) = name.rsplit_once('.')?;
            let layer = module.split('.').find(|part| part.parse::<u32>().is_ok());
            let layer = layer.unwrap_or("#");
            let find = |name: &str| {
                let pattern = name.replacen(layer, "#", 1);
                let (_, new) = names.iter().find(|(old, _)| *old == pattern)?;
                Some(new.replace('#', layer))
            };
            let kind = kind.replace("gamma", "weight").replace("beta", "bias");
            find(name).or_else(|| Some(format!("{}.{kind}", find(module)?)))
        };
        for (name, stored) in std::mem::take(&mut self.gguf.tensors.0) {
            let name = renamed(&name).unwrap_or(name);
            if !name.starts_with('.') {
                self.gguf.tensors.0.insert(name, stored);
            }
        }
    }

    /// Replaces each tensor whose name, with a dot after it, holds one of `parts`.
    pub fn change(&mut self, parts: &[&str], change: impl Fn(Stored) -> Stored) {
        for (name, stored) in &mut self.gguf.tensors.0 {
            if parts.iter().any(|part| format!("{name}.").contains(part)) {
                *stored = change(stored.clone());
            }
        }
    }

    /// Drops the output matrix if it is a copy of the embedding. In GGUF, a model without one is
    /// tied, so one that is not tied and lacks it is marked.
    pub fn tie(&mut self) -> Result<()> {
        let (tensors, output) = (&mut self.gguf.tensors.0, "output.weight");
        match self.config.get("tie_word_embeddings")? {
            Some(true) => drop(tensors.shift_remove(output)),
            Some(false) if !tensors.contains_key(output) => self.set("tied", false),
            _ => {}
        }
        Ok(())
    }
}
