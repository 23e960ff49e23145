//! Text generation on the tensorkiln runtime. It links no compiler.
//!
//! ```
//! use tensorkiln_engine::{Chat, Engine, Error, Tokenizer};
//! # use {tensorkiln_ir::language::TextConfig, tensorkiln_runtime::Executable};
//!
//! fn answer(model: &Executable, text: TextConfig) -> Result<String, Error> {
//!     let engine = Engine::new(model.context()?, Tokenizer::new(text)?, 4096)?;
//!     let mut request = Chat::user("What is the capital of France?").request(engine.tokenizer())?;
//!     request.max_tokens = 32;
//!     engine.submit(request)?.map(|chunk| Ok(chunk?.text)).collect()
//! }
//! ```
//!
//! | file | job |
//! |---|---|
//! | `tokenizer`, `bpe` | text to tokens, and tokens to bytes |
//! | `chat`, `template`, `tools` | a chat as a prompt, Jinja, tool calls |
//! | `request`, `engine` | what is asked and answered; the handle that threads share |
//! | `scheduler`, `pages`, `batch` | continuous batching, the KV cache, one step of the model |
//! | `sequence`, `writer`, `channels` | one request in progress; its text, with stop strings; gpt-oss's messages |
//! | `sampler`, `distribution`, `grammar` | penalties, drawing a token, JSON schemas |
#![forbid(unsafe_code)]

mod batch;
mod bpe;
mod channels;
mod chat;
mod distribution;
mod engine;
mod error;
mod grammar;
mod pages;
mod request;
mod sampler;
mod scheduler;
mod sequence;
mod template;
mod tokenizer;
mod tools;
mod writer;

pub use batch::{Batch, limits, logits};
pub use chat::Chat;
pub use distribution::Distribution;
pub use engine::{Engine, Reply};
pub use error::{Error, Result};
pub use grammar::Grammar;
pub use request::{Chunk, End, Logprobs, Reason, Request};
pub use scheduler::Metrics;
pub use tokenizer::Tokenizer;
pub use tools::{Call, CallFormat, ToolChoice};
pub use writer::Writer;
