//! Whatever a command takes as its MODEL, behind one interface.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::ir::language::{Limits, SYMBOLS, TextConfig};
use crate::ir::{Bucket, CacheTypes, Graph, Weights};
use crate::models::Model;
use crate::runtime::artifact::MAGIC;
use crate::{Artifact, Error, Result, compile};

/// A GGUF file, a folder of safetensors, a Hugging Face name, a graph as text or a `.kiln` file.
pub struct Source {
    name: String,
    kind: Kind,
    files: Vec<PathBuf>,
    /// The model that supplies the weights in its place.
    donor: Option<Box<Source>>,
}

enum Kind {
    Model(Box<Model>),
    Graph(Graph, Box<dyn Weights + Send>),
    Compiled(Artifact),
}

impl Source {
    /// The context that a model gets unless another is asked for, if it was trained for as much.
    pub const CONTEXT: usize = 4096;

    /// Opens a path or a Hugging Face name. Files are told apart by what they hold.
    pub fn open(name: &str) -> Result<Source> {
        let path = Path::new(name);
        let mut head = Vec::new();
        if path.is_file() {
            let read = File::open(path).and_then(|file| file.take(4096).read_to_end(&mut head));
            read.map_err(|error| Error::file(path, error))?;
        }
        let kind = if head.starts_with(&MAGIC) || path.extension().is_some_and(|e| e == "kiln") {
            Kind::Compiled(Artifact::open(path).map_err(|error| Error::file(path, error))?)
        } else if is_graph(&head) {
            let text = std::fs::read_to_string(path).map_err(|error| Error::file(path, error))?;
            let graph: Graph = text.parse().map_err(|error| Error::file(path, error))?;
            if graph.outputs.is_empty() {
                return Err(Error::file(path, "the graph has no output"));
            }
            Kind::Graph(graph, Box::new(HashMap::new()))
        } else {
            Kind::Model(Box::new(Model::open(name)?))
        };
        let files = match &kind {
            Kind::Model(model) => model.files().to_vec(),
            _ => vec![path.into()],
        };
        Ok(Source {
            name: name.into(),
            kind,
            files,
            donor: None,
        })
    }

    /// Takes the weights of a graph as text, or of a `.kiln` file that lacks them, from `donor`.
    pub fn take_weights_from(&mut self, donor: Source) -> Result<()> {
        if self.model().is_some() || self.artifact().is_some_and(|a| a.origin().is_none()) {
            return Err(Error::file(&self.name, "it has weights of its own"));
        }
        self.files.extend_from_slice(&donor.files);
        self.donor = Some(Box::new(donor));
        Ok(())
    }

    /// A graph in memory, with its weights.
    pub fn from_graph(name: &str, graph: Graph, weights: impl Weights + Send + 'static) -> Source {
        Source {
            name: name.into(),
            kind: Kind::Graph(graph, Box::new(weights)),
            files: Vec::new(),
            donor: None,
        }
    }

    /// Gives a graph as text its weights.
    pub fn set_weights(&mut self, given: impl Weights + Send + 'static) -> Result<()> {
        match (&mut self.kind, &self.donor) {
            (Kind::Graph(_, weights), None) => *weights = Box::new(given),
            _ => return Err(Error::file(&self.name, "it has weights of its own")),
        };
        Ok(())
    }

    /// Has a model keep keys and values in these types, in place of `f16`.
    pub fn set_kv_cache(&mut self, types: CacheTypes) -> Result<()> {
        let Kind::Model(model) = &mut self.kind else {
            let reason = "the type of its KV cache is fixed; use the original model for another";
            return Err(Error::file(&self.name, reason));
        };
        Ok(model.set_kv_cache(types)?)
    }

    /// Its path or name, as it was given.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The files that it was read from.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    /// The model, if it is a GGUF file or safetensors.
    pub fn model(&self) -> Option<&Model> {
        match &self.kind {
            Kind::Model(model) => Some(model),
            _ => None,
        }
    }

    /// The `.kiln` file, if it is one.
    pub fn artifact(&self) -> Option<&Artifact> {
        match &self.kind {
            Kind::Compiled(artifact) => Some(artifact),
            _ => None,
        }
    }

    /// Its tokenizer and chat template, if it has them.
    pub fn text(&self) -> Result<Option<TextConfig>> {
        match &self.kind {
            Kind::Model(model) => Ok(model.text()?),
            Kind::Graph(..) => Ok(None),
            Kind::Compiled(artifact) => Ok(artifact.text()?),
        }
    }

    /// The positions that a model was trained for, or that a `.kiln` file was compiled for.
    pub fn context(&self) -> Option<usize> {
        (self.model().map(Model::context)).or(self.limits().map(|limits| limits.context))
    }

    /// The context to run with: `wanted`, or else what a `.kiln` file has, or else the trained
    /// context up to [`CONTEXT`](Self::CONTEXT).
    pub fn context_for(&self, wanted: Option<usize>) -> Result<usize> {
        match (wanted, self.limits()) {
            (Some(wanted), Some(Limits { context, .. })) if wanted > context => {
                let reason = format!("it was compiled for a context of {context}, not {wanted}");
                Err(Error::file(&self.name, reason))
            }
            (Some(wanted), _) => Ok(wanted),
            (None, Some(limits)) => Ok(limits.context),
            (None, None) => Ok(self.context().unwrap_or(usize::MAX).clamp(1, Self::CONTEXT)),
        }
    }

    /// The sizes that a `.kiln` file has fixed.
    pub fn limits(&self) -> Option<Limits> {
        self.artifact()?.limits()
    }

    /// Its graph. Only a model's depends on `limits`.
    pub fn graph(&self, limits: &Limits) -> Result<Graph> {
        match &self.kind {
            Kind::Model(model) => Ok(model.graph(limits)?),
            Kind::Graph(graph, _) => Ok(graph.clone()),
            Kind::Compiled(artifact) => Ok(artifact.graph()?),
        }
    }

    /// The buckets to compile its `graph` for: `wanted`, unless there are none.
    pub fn buckets(&self, graph: &Graph, limits: &Limits, wanted: &[Bucket]) -> Vec<Bucket> {
        let language = graph.symbols.iter().map(|symbol| &symbol.name).eq(SYMBOLS);
        match &self.kind {
            Kind::Model(_) if wanted.is_empty() && language => limits.buckets(),
            Kind::Compiled(artifact) if wanted.is_empty() => artifact.buckets(),
            _ => wanted.to_vec(),
        }
    }

    /// Whether the same files always give it the same weights.
    pub(crate) fn is_all_in_files(&self) -> bool {
        !matches!(self.kind, Kind::Graph(..)) || self.donor.is_some()
    }

    /// The name of the model that has its weights.
    pub(crate) fn origin(&self) -> &str {
        let stored = self.artifact().and_then(Artifact::origin);
        (self.donor.as_ref().map(|donor| &donor.name))
            .or(stored.map(|origin| &origin.name))
            .unwrap_or(&self.name)
    }

    fn own_weights(&self) -> &dyn Weights {
        match &self.kind {
            Kind::Model(model) => model.weights(),
            Kind::Graph(_, weights) => &**weights,
            Kind::Compiled(artifact) => artifact,
        }
    }

    /// Runs `then` on its weights. For a `.kiln` file without them, this opens the original model
    /// and checks its hash.
    pub fn with_weights<R>(&self, then: impl FnOnce(&dyn Weights) -> Result<R>) -> Result<R> {
        let Some((artifact, origin)) = self.artifact().and_then(|a| Some((a, a.origin()?))) else {
            return then(self.donor.as_deref().unwrap_or(self).own_weights());
        };
        let found;
        let donor = match &self.donor {
            Some(donor) => donor,
            None => {
                found = self.find(&origin.name)?;
                &found
            }
        };
        if compile::hash(&artifact.graph()?, donor.own_weights()).ok()
            != Some(origin.blake3.clone())
        {
            let reason = format!(
                "it was compiled from other weights than those of {}",
                donor.name
            );
            return Err(Error::file(&self.name, reason));
        }
        then(donor.own_weights())
    }

    /// The original model: beside this file, or else under the name that it had.
    fn find(&self, name: &str) -> Result<Source> {
        let beside = Path::new(name)
            .file_name()
            .map(|file| self.files[0].with_file_name(file));
        let beside = beside.as_deref().filter(|path| path.exists());
        Source::open(beside.and_then(Path::to_str).unwrap_or(name)).map_err(|error| {
            let reason = format!("its weights are in another model (see --weights): {error}");
            Error::file(&self.name, reason)
        })
    }
}

fn is_graph(head: &[u8]) -> bool {
    let text = String::from_utf8_lossy(head);
    let mut lines = text.trim_start_matches('\u{feff}').lines();
    let starts = |line: &str| {
        ["%", "#", "symbol ", "output "]
            .iter()
            .any(|s| line.trim().starts_with(s))
    };
    !head.contains(&0) && lines.any(starts)
}
