//! What is asked of the engine, and what comes back.

use tensorkiln_ir::language::Sampling;

use crate::batch::{check_ids, check_prompt};
use crate::error::require;
use crate::{Call, CallFormat, Grammar, Result, Tokenizer};

/// A prompt, and how to continue it.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// The tokens so far.
    pub prompt: Vec<u32>,
    /// The most tokens in the reply. It also ends when the context is full.
    pub max_tokens: usize,
    /// How tokens are picked.
    pub sampling: Sampling,
    /// Makes the picks repeatable.
    pub seed: Option<u64>,
    /// Taken from the logit of each token that is already in the reply.
    pub presence_penalty: f32,
    /// Taken from a token's logit for each time that it is in the reply.
    pub frequency_penalty: f32,
    /// Added to the logits of these tokens.
    pub bias: Vec<(u32, f32)>,
    /// The tokens that end the reply.
    pub stop_tokens: Vec<u32>,
    /// The reply ends before any of these.
    pub stop_strings: Vec<String>,
    /// Asks for each token's log probability, and those of this many of the most likely tokens.
    pub logprobs: Option<usize>,
    /// What the reply must follow.
    pub grammar: Option<Grammar>,
    /// How tool calls in the reply are written.
    pub calls: Option<CallFormat>,
    /// Whether a space at the start of the reply is dropped.
    pub trim_space: bool,
}

impl Request {
    /// Continues `prompt` until the model ends it, sampling as its makers advise.
    pub fn new(prompt: Vec<u32>, tokenizer: &Tokenizer) -> Self {
        Request {
            prompt,
            max_tokens: usize::MAX,
            sampling: tokenizer.config().sampling.unwrap_or_default(),
            stop_tokens: tokenizer.config().stops.clone(),
            ..Request::default()
        }
    }

    /// Continues `text`, with no chat template. Control tokens in it are read as such.
    pub fn text(text: &str, tokenizer: &Tokenizer) -> Result<Self> {
        let mut prompt = tokenizer.encode(text, true)?;
        if let Some(bos) = tokenizer.config().bos {
            let added = !tokenizer.encode("", true)?.is_empty();
            if prompt.is_empty() {
                prompt.push(bos);
            } else if added && prompt.starts_with(&[bos, bos]) {
                prompt.remove(0);
            }
        }
        Ok(Request::new(prompt, tokenizer))
    }

    pub(crate) fn check(&self, context: usize, vocabulary: usize) -> Result<()> {
        check_prompt(&self.prompt, context, vocabulary)?;
        check_ids(self.bias.iter().map(|&(id, _)| id), vocabulary)?;
        let Sampling {
            temperature,
            top_p,
            min_p,
            repetition_penalty,
            ..
        } = self.sampling;
        let shifts = self.bias.iter().map(|&(_, bias)| bias);
        let mut shifts = shifts.chain([self.presence_penalty, self.frequency_penalty]);
        let stop_bytes: usize = self.stop_strings.iter().map(String::len).sum();
        require(!self.prompt.is_empty(), "the prompt is empty")?;
        require(self.max_tokens > 0, "a reply needs at least one token")?;
        require(
            (0.0..=100.0).contains(&temperature),
            "the temperature must be from 0 to 100",
        )?;
        require((0.0..=1.0).contains(&top_p), "top_p must be from 0 to 1")?;
        require((0.0..=1.0).contains(&min_p), "min_p must be from 0 to 1")?;
        let penalty = (0.01..=100.0).contains(&repetition_penalty);
        require(penalty, "the repetition penalty must be from 0.01 to 100")?;
        let small = shifts.all(|shift| shift.abs() <= 100.0);
        require(small, "penalties and biases must be from -100 to 100")?;
        require(
            self.logprobs <= Some(20),
            "logprobs are given for at most 20 tokens",
        )?;
        require(
            !self.stop_strings.contains(&String::new()),
            "a stop string is empty",
        )?;
        require(
            stop_bytes <= 4096,
            "the stop strings are longer than 4096 bytes in all",
        )
    }
}

/// One token of a reply.
#[derive(Clone, Debug, PartialEq)]
pub struct Chunk {
    /// The token.
    pub token: u32,
    /// The text that is now certain. Part of a character or of a stop string is held back.
    pub text: String,
    /// Its log probabilities, if they were asked for.
    pub logprobs: Option<Logprobs>,
    /// How the reply ended, if this is its last token.
    pub end: Option<End>,
}

/// Log probabilities under the model's own distribution, before any sampler.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    /// That of the token that was picked.
    pub picked: f32,
    /// The most likely tokens, best first.
    pub top: Vec<(u32, f32)>,
}

/// How a reply ended.
#[derive(Clone, Debug, PartialEq)]
pub struct End {
    /// Why.
    pub reason: Reason,
    /// The tools that it called.
    pub calls: Vec<Call>,
    /// The tokens in its prompt.
    pub prompt_tokens: usize,
    /// Those of them that were already in the cache.
    pub cached_tokens: usize,
    /// The tokens in the reply.
    pub reply_tokens: usize,
}

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// It came to a stop token or a stop string.
    Stop,
    /// It reached [`Request::max_tokens`].
    Length,
    /// The context is full.
    Context,
}
