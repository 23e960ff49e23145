//! `kiln serve`: OpenAI's HTTP interface over the engine.
//!
//! | file | job |
//! |---|---|
//! | `routes`, `guard` | the paths; who may call |
//! | `fields`, `failure` | a call's parameters; errors |
//! | `generate` | replies, whole or streamed |
//! | `completions`, `responses`, `embeddings` | each endpoint's own words |

mod completions;
mod embeddings;
mod failure;
mod fields;
mod generate;
mod guard;
mod responses;
mod routes;

use std::net::TcpListener;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, ensure};
use axum::body::Bytes;
use axum::extract::rejection::BytesRejection;
use axum::http::StatusCode;
use axum::serve::ListenerExt;
use tensorkiln::Embedder;
use tensorkiln::engine::{Engine, Tokenizer};
use tensorkiln::ir::language::{Limits, PAGE};
use tensorkiln::models::embedding::Pooling;
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore, oneshot};

use crate::arguments::{DeviceArgs, count};
use crate::{input, text};
use failure::{Failure, Result};
use fields::Fields;

const EXAMPLES: &str = "\
Examples:
  kiln serve HuggingFaceTB/SmolLM2-135M-Instruct
  kiln serve model.gguf --context 16384 --sequences 64 --cache-tokens 131072
  kiln serve sentence-transformers/all-MiniLM-L6-v2 --port 8081";

/// How long replies may go on after a signal to stop.
const GRACE: Duration = Duration::from_secs(30);

/// Serve a model to OpenAI's clients
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A GGUF file, a folder of safetensors, a Hugging Face name or a .kiln file
    model: String,
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 for any that is free
    #[arg(long, value_name = "N", default_value = "8080")]
    port: u16,
    /// What answers call the model [default: from MODEL]
    #[arg(long)]
    name: Option<String>,
    /// Serve /v1/embeddings with a model that could generate text
    #[arg(long)]
    embeddings: bool,
    /// The most requests in one step
    #[arg(long, value_name = "N", default_value = "32", value_parser = count(256))]
    sequences: usize,
    /// The size of the KV cache that all requests share [default: four contexts]
    #[arg(long, value_name = "N", value_parser = count(1 << 28))]
    cache_tokens: Option<usize>,
    /// The most tokens in one step. With fewer, a long prompt pauses other replies for less time
    #[arg(long, value_name = "N", default_value = "512", value_parser = count(8192))]
    step_tokens: usize,
    /// How many more requests may wait, before others get the status 429
    #[arg(long, value_name = "N", default_value = "256")]
    queue: u16,
    /// The largest body, in bytes, before the status 413
    #[arg(long, value_name = "N", default_value = "4194304")]
    max_body: usize,
    #[command(flatten)]
    guard: guard::Guard,
    #[command(flatten)]
    device: DeviceArgs,
}

enum Served {
    Text(Box<Engine>),
    Vectors(Box<Tokenizer>, Arc<Mutex<Embedder>>),
}

struct Server {
    name: String,
    model: Served,
    /// One for each request that may run or wait.
    places: Arc<Semaphore>,
    capacity: usize,
}

type Body = std::result::Result<Bytes, BytesRejection>;

pub fn run(mut args: Args) -> anyhow::Result<()> {
    let key = &mut args.guard.api_key;
    *key = key.take().or(std::env::var("KILN_API_KEY").ok());
    ensure!(key.as_deref() != Some(""), "the API key is empty");
    let listener = TcpListener::bind((args.host.as_str(), args.port))
        .with_context(|| format!("cannot listen on {}, port {}", args.host, args.port))?;
    if key.is_none() && !listener.local_addr()?.ip().is_loopback() {
        tracing::warn!("anyone who can reach this address can use the model (see --api-key)");
    }
    let file = Path::new(&args.model)
        .file_name()
        .filter(|_| Path::new(&args.model).exists());
    let name = file.map_or(args.model.clone(), |name| name.to_string_lossy().into());
    let capacity = args.sequences + usize::from(args.queue);
    let server = Server {
        model: args.load()?,
        name: args.name.unwrap_or(name),
        places: Arc::new(Semaphore::new(capacity)),
        capacity,
    };
    // The cores are the model's: one thread speaks HTTP, and a few parse and tokenize.
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_all().max_blocking_threads(4).build()?;
    runtime.block_on(listen(
        listener,
        routes::router(server, args.guard, args.max_body),
    ))
}

impl Args {
    fn load(&self) -> anyhow::Result<Served> {
        let source = self.device.open(&self.model)?;
        let context = self.device.context(&source)?;
        if self.embeddings || source.model().is_some_and(|model| !model.generates()) {
            let embedder = Embedder::load(&self.device.loader()?, input::model(&source)?, context)?;
            let pools = embedder.embedding.pooling != Pooling::None;
            ensure!(
                pools,
                "this model gives a vector for each token, not one for a text"
            );
            let tokenizer = Box::new(text::tokenizer(&source)?);
            return Ok(Served::Vectors(tokenizer, Arc::new(Mutex::new(embedder))));
        }
        let cache = self.cache_tokens.unwrap_or(context * self.sequences.min(4));
        ensure!(
            cache >= context,
            "a cache of {cache} tokens cannot hold a context of {context}"
        );
        let limits = Limits {
            tokens: self.step_tokens.max(self.sequences),
            pages: cache.div_ceil(PAGE),
            ..Limits::new(context, self.sequences)
        };
        if let Some(Limits { sequences, .. }) = source.limits() {
            tracing::info!("this file was compiled for {sequences} sequences at once");
        }
        let load = || {
            let executable = self.device.load(&source, &limits)?;
            // Otherwise every reply would pause whenever a step is the first of its size.
            executable.prepare()?;
            Ok(executable)
        };
        let engine = text::engine(context, load, || text::tokenizer(&source))?;
        Ok(Served::Text(Box::new(engine)))
    }
}

async fn listen(listener: TcpListener, router: axum::Router) -> anyhow::Result<()> {
    let mut signal = signals()?;
    tracing::info!("listening on http://{}", listener.local_addr()?);
    listener.set_nonblocking(true)?;
    // Without this, a token would wait for the last one to be acknowledged.
    let listener =
        tokio::net::TcpListener::from_std(listener)?.tap_io(|io| _ = io.set_nodelay(true));
    let (stop, stopped) = oneshot::channel::<()>();
    let serving = axum::serve(listener, router).with_graceful_shutdown(async { _ = stopped.await });
    let impatience = async {
        signal().await;
        tracing::info!("stopping after the replies in progress, or at another signal");
        drop(stop);
        _ = tokio::time::timeout(GRACE, signal()).await;
    };
    tokio::select! {
        result = serving => Ok(result?),
        () = impatience => Ok(()),
    }
}

/// A function that waits for the next signal to stop.
#[cfg(unix)]
fn signals() -> std::io::Result<impl AsyncFnMut()> {
    use tokio::signal::unix::{SignalKind, signal};
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move || tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} })
}

#[cfg(not(unix))]
fn signals() -> std::io::Result<impl AsyncFnMut()> {
    Ok(async || _ = tokio::signal::ctrl_c().await)
}

impl Server {
    fn engine(&self) -> Result<&Engine> {
        match &self.model {
            Served::Text(engine) => Ok(engine),
            Served::Vectors(..) => Err(self.cannot("generate text")),
        }
    }

    fn tokenizer(&self) -> &Tokenizer {
        match &self.model {
            Served::Text(engine) => engine.tokenizer(),
            Served::Vectors(tokenizer, _) => tokenizer,
        }
    }

    fn cannot(&self, task: &str) -> Failure {
        Failure::parameter(
            "model",
            format!("{} is not being served to {task}", self.name),
        )
    }

    /// Refuses a call for more replies than the server could ever hold.
    fn check_count(&self, parameter: &str, count: usize) -> Result<()> {
        let reason = || {
            format!(
                "a call asks for 1 to {} replies, not {count}",
                self.capacity
            )
        };
        let fits = (1..=self.capacity).contains(&count).then_some(());
        fits.ok_or_else(|| Failure::parameter(parameter, reason()))
    }

    fn admit(&self, count: usize) -> Result<OwnedSemaphorePermit> {
        let places = self.places.clone().try_acquire_many_owned(count as u32);
        places.map_err(|_| Failure::new(StatusCode::TOO_MANY_REQUESTS, "the queue is full"))
    }

    /// Takes a place in the queue, and runs `job` on the parameters where it may take its time.
    async fn work<T: Send + 'static>(
        self: &Arc<Self>,
        body: Body,
        job: impl FnOnce(&Arc<Self>, Fields) -> Result<T> + Send + 'static,
    ) -> Result<(T, OwnedSemaphorePermit)> {
        let body = body.map_err(|error| Failure::new(error.status(), error.body_text()))?;
        let (server, place) = (self.clone(), self.admit(1)?);
        blocking(move || Ok((job(&server, Fields::parse(&body)?)?, place))).await
    }
}

async fn blocking<T: Send + 'static>(
    job: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let done = tokio::task::spawn_blocking(job).await;
    done.map_err(|error| Failure::new(StatusCode::INTERNAL_SERVER_ERROR, error))?
}

/// Seconds since 1970.
fn now() -> u64 {
    UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}
