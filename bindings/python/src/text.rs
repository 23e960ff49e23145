//! Generates and embeds text.

use std::sync::Mutex;

use numpy::PyArray1;
use pyo3::prelude::*;
use tensorkiln::engine::{self, Chat, Request, Tokenizer};

use crate::source::{Loader, Source};
use crate::{error, lock};

fn tokenizer(source: &Source) -> PyResult<Tokenizer> {
    let (name, text) = (source.source.name(), source.source.text().map_err(error)?);
    Tokenizer::new(text.ok_or_else(|| error(format!("{name} has no tokenizer")))?).map_err(error)
}

#[pyclass(frozen, module = "tensorkiln._native")]
pub struct Engine(engine::Engine);

/// What Python may change of a request. `None` leaves the model's own choice.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Settings {
    max_tokens: Option<usize>,
    temperature: Option<f32>,
    top_k: Option<usize>,
    top_p: Option<f32>,
    seed: Option<u64>,
    stop: Vec<String>,
}

#[derive(FromPyObject)]
enum Prompt {
    Text(String),
    /// Roles with their texts.
    Chat(Vec<(String, String)>),
}

#[pymethods]
impl Engine {
    #[new]
    fn new(py: Python<'_>, source: &Source, loader: &Loader) -> PyResult<Self> {
        py.detach(|| {
            let tokenizer = tokenizer(source)?;
            let model = source
                .executable(loader)
                .map_err(error)?
                .context()
                .map_err(error)?;
            let engine = engine::Engine::new(model, tokenizer, source.limits.context);
            engine.map(Engine).map_err(error)
        })
    }

    fn submit(&self, py: Python<'_>, prompt: Prompt, settings: Settings) -> PyResult<Reply> {
        let reply = py.detach(|| {
            let mut request = match prompt {
                Prompt::Text(text) => Request::text(&text, self.0.tokenizer())?,
                Prompt::Chat(messages) => {
                    let mut chat = Chat::default();
                    messages
                        .iter()
                        .for_each(|(role, text)| chat.push(role, text));
                    chat.request(self.0.tokenizer())?
                }
            };
            let sampling = &mut request.sampling;
            sampling.temperature = settings.temperature.unwrap_or(sampling.temperature);
            sampling.top_k = settings.top_k.unwrap_or(sampling.top_k);
            sampling.top_p = settings.top_p.unwrap_or(sampling.top_p);
            request.max_tokens = settings.max_tokens.unwrap_or(request.max_tokens);
            request.seed = settings.seed;
            request.stop_strings.extend(settings.stop);
            self.0.submit(request)
        });
        Ok(Reply(Mutex::new(reply.map_err(error)?)))
    }
}

#[pyclass(frozen, module = "tensorkiln._native")]
pub struct Reply(Mutex<engine::Reply>);

#[pymethods]
impl Reply {
    /// The text of the next token, which may be empty, or `None` at the end.
    fn read(&self, py: Python<'_>) -> PyResult<Option<String>> {
        let chunk = py
            .detach(|| lock(&self.0).next())
            .transpose()
            .map_err(error)?;
        Ok(chunk.map(|chunk| chunk.text))
    }
}

#[pyclass(frozen, module = "tensorkiln._native")]
pub struct Embedder {
    embedder: Mutex<tensorkiln::Embedder>,
    tokenizer: Tokenizer,
    #[pyo3(get)]
    width: usize,
}

#[pymethods]
impl Embedder {
    #[new]
    fn new(py: Python<'_>, source: &Source, loader: &Loader) -> PyResult<Self> {
        py.detach(|| {
            let model = source.source.model();
            let model = model.ok_or_else(|| error("embedding needs a GGUF file or safetensors"))?;
            let embedder = tensorkiln::Embedder::load(&loader.0, model, source.limits.context);
            let embedder = embedder.map_err(error)?;
            Ok(Embedder {
                width: embedder.width(),
                embedder: Mutex::new(embedder),
                tokenizer: tokenizer(source)?,
            })
        })
    }

    /// The vectors, end to end.
    fn embed<'py>(
        &self,
        py: Python<'py>,
        texts: Vec<String>,
    ) -> PyResult<Bound<'py, PyArray1<f32>>> {
        let vectors = py.detach(|| {
            let texts = self.tokenizer.encode_all(&texts, true)?;
            lock(&self.embedder).embed(&texts)
        });
        Ok(PyArray1::from_vec(py, vectors.map_err(error)?.concat()))
    }
}
