//! A model, from wherever it comes.

use std::path::{Path, PathBuf};

use tensorkiln_ir::language::{BEST, LOGITS, Limits, TextConfig};
use tensorkiln_ir::{CacheTypes, DType, Graph, Type, Weights};

use crate::architectures::{Architecture, Body, Layers, whisper};
use crate::blocks::{Scope, Step, rope};
use crate::embedding::{self, Embedding, Pooling};
use crate::gguf::Gguf;
use crate::vision::PIXELS;
use crate::{Config, Error, Result, folder, hub, vocabulary};

/// A model whose files are mapped. No weight is read until it is asked for.
///
/// ```no_run
/// use tensorkiln_ir::language::Limits;
///
/// let model = tensorkiln_models::Model::open("HuggingFaceTB/SmolLM2-135M-Instruct")?;
/// println!("{}", model.graph(&Limits::new(2048, 1))?);
/// # Ok::<(), tensorkiln_models::Error>(())
/// ```
pub struct Model {
    pub(crate) gguf: Gguf,
    /// The `config.json` of a model that is a folder.
    pub(crate) config: Option<Config>,
    architecture: String,
    context: usize,
    cache: CacheTypes,
}

impl Model {
    /// Opens a GGUF file, a folder of safetensors, or a Hugging Face name, which is downloaded if
    /// the cache lacks it. `owner/repository:q8_0` picks one GGUF file of a repository.
    pub fn open(name_or_path: &str) -> Result<Model> {
        let mut path = PathBuf::from(name_or_path);
        if let Some(name) = hub::Name::parse(name_or_path).filter(|_| !path.exists()) {
            path = name.fetch()?;
        }
        if path.is_file() && path.extension().is_some_and(|end| end == "safetensors") {
            path = Path::new(".").join(path).with_file_name("");
        }
        let (gguf, config) = match path.is_dir() {
            true => folder::open(&path).map(|(gguf, config)| (gguf, Some(config)))?,
            false => (Gguf::open(&path)?, None),
        };
        let architecture: String = gguf.metadata.require("general.architecture")?;
        let context = (gguf.metadata).get(&format!("{architecture}.context_length"))?;
        Ok(Model {
            context: context.unwrap_or(usize::from(u16::MAX)),
            gguf,
            config,
            architecture,
            cache: CacheTypes::default(),
        })
    }

    /// Its architecture, by GGUF's name for it.
    pub fn architecture(&self) -> &str {
        &self.architecture
    }

    /// Has its graphs keep keys and values in these types, in place of `f16`.
    pub fn set_kv_cache(&mut self, types: CacheTypes) -> Result<()> {
        match self.body()? {
            Body::Decoder(_) | Body::Encoder(_) => self.cache = types,
            _ => return Err(self.cannot("change the type of its KV cache")),
        }
        Ok(())
    }

    fn step<'g>(&self, w: &Scope<'_, 'g>, limits: &Limits, whole: bool) -> Step<'g> {
        let mut step = Step::new(w.builder, limits, whole);
        step.cache.types = self.cache;
        step
    }

    pub(crate) fn body(&self) -> Result<Body> {
        Ok(Architecture::named(&self.architecture)?.body)
    }

    /// Refuses a task that is not this model's.
    pub(crate) fn cannot(&self, task: &str) -> Error {
        Error::Invalid(format!("a {} model cannot {task}", self.architecture))
    }

    /// Its graph: a step of a [language model](tensorkiln_ir::language), a text encoder's
    /// [`embedding_graph`](Self::embedding_graph), an image [classifier](crate::vision), or the
    /// encoder of a [speech](crate::speech) model. The last two ignore `limits`.
    pub fn graph(&self, limits: &Limits) -> Result<Graph> {
        match self.body()? {
            Body::Decoder(layers) => self.language_graph(layers, limits),
            Body::Encoder(_) => self.embedding_graph(limits),
            Body::Classifier(logits) => Scope::graph(
                &self.gguf,
                |_| true,
                |w| {
                    let [width, height] = self.framing()?.size.map(|side| side as usize);
                    let pixels = w
                        .builder
                        .input(PIXELS, Type::new(DType::F32, [height, width, 3]));
                    w.builder.output(LOGITS, logits(w, pixels)?);
                    Ok(())
                },
            ),
            Body::Transcriber => Scope::graph(
                &self.gguf,
                |name| name.starts_with("encoder."),
                whisper::encoder,
            ),
        }
    }

    fn language_graph(&self, layers: Layers, limits: &Limits) -> Result<Graph> {
        let needed = |name: &str| !rope::FACTORS.contains(&name);
        Scope::graph(&self.gguf, needed, |w| {
            let hidden = layers(w, &self.step(w, limits, false))?;
            let tied = w.setting("tied")?.unwrap_or(!w.has("output"));
            let mut logits = match tied {
                true => w.biased("output", hidden.matmul(w.get("token_embd"))),
                false => w.linear("output", hidden),
            };
            if let Some(cap) = w
                .setting("final_logit_softcapping")?
                .filter(|&cap: &f64| cap > 0.0)
            {
                logits = (logits / cap).tanh() * cap;
            }
            w.builder.output(LOGITS, logits);
            w.builder.output(BEST, logits.argmax());
            Ok(())
        })
    }

    /// The graph of a step that gives the hidden states of whole texts: see [`embedding`].
    pub fn embedding_graph(&self, limits: &Limits) -> Result<Graph> {
        let (layers, causal) = match self.body()? {
            Body::Decoder(layers) => (layers, true),
            Body::Encoder(layers) => (layers, false),
            _ => return Err(self.cannot("embed text")),
        };
        let head = |name: &str| name.starts_with("output.") || name.starts_with("cls");
        let needed = |name: &str| !rope::FACTORS.contains(&name) && !head(name);
        Scope::graph(&self.gguf, needed, |w| {
            let mut step = self.step(w, limits, true);
            if !w.setting("attention.causal")?.unwrap_or(causal) {
                step.cache.view[2] = w.builder.input(embedding::LAST, step.positions.ty());
            }
            w.builder.output(embedding::HIDDEN, layers(w, &step)?);
            Ok(())
        })
    }

    /// Its own way to make a text's vector. One that names none gets the mean if it is an encoder,
    /// and else the last token, which alone has seen the whole text.
    pub fn embedding(&self) -> Result<Embedding> {
        let pooling = match self.body()? {
            Body::Encoder(_) => Pooling::Mean,
            _ => Pooling::Last,
        };
        Embedding::read(&self.gguf.metadata, &self.architecture, pooling)
    }

    /// The data of the graph's weights.
    pub fn weights(&self) -> &dyn Weights {
        &self.gguf.tensors
    }

    /// Its tokenizer and chat template, if it has them.
    pub fn text(&self) -> Result<Option<TextConfig>> {
        match &self.config {
            Some(config) => vocabulary::from_folder(config.folder(), self.context),
            None => vocabulary::from_gguf(&self.gguf.metadata, self.context),
        }
    }

    /// The number of positions that it was trained for.
    pub fn context(&self) -> usize {
        self.context
    }

    /// The number of tokens that it has embeddings for.
    pub fn vocabulary(&self) -> usize {
        let table = self.gguf.tensors.0.get("token_embd.weight");
        let rows = table.and_then(|table| table.ty.shape.first());
        rows.map_or(0, |rows| rows.bound)
    }

    /// Whether it is a language model that predicts the next token.
    pub fn generates(&self) -> bool {
        matches!(self.body(), Ok(Body::Decoder(_)))
    }

    /// The files that it was read from.
    pub fn files(&self) -> &[PathBuf] {
        &self.gguf.files
    }
}
