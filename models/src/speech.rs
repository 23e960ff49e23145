//! Whisper's two graphs, and the rules by which its tokens are picked.

use std::collections::BTreeMap;

use serde::Deserialize;
use tensorkiln_ir::Graph;
use tensorkiln_ir::language::Limits;

use crate::architectures::{Body, whisper};
use crate::blocks::Scope;
use crate::config::read_json;
use crate::{Error, Model, Result};

/// The encoder's input, `f32[2 * frames, bands]`.
pub const MEL: &str = "mel";
/// The encoder's output and the decoder's last input, `f32[frames, width]`.
pub const ENCODED: &str = "encoded";

/// Whisper's special tokens, from `generation_config.json`.
#[derive(Clone, Debug, Deserialize)]
pub struct Rules {
    /// Begins a transcript.
    #[serde(rename = "decoder_start_token_id")]
    pub start: u32,
    /// Ends one. Text tokens are below it.
    #[serde(rename = "eos_token_id")]
    pub end: u32,
    /// The token of each language, such as `<|en|>`. A model of English alone has none.
    #[serde(rename = "lang_to_id", default)]
    pub languages: BTreeMap<String, u32>,
    /// The tokens of `transcribe` and `translate`.
    #[serde(rename = "task_to_id", default)]
    pub tasks: BTreeMap<String, u32>,
    no_timestamps_token_id: u32,
    max_initial_timestamp_index: Option<u32>,
    suppress_tokens: Option<Vec<u32>>,
    begin_suppress_tokens: Option<Vec<u32>>,
}

impl Rules {
    /// The frame that `token` names, if it is a timestamp.
    pub fn frame(&self, token: u32) -> Option<usize> {
        let frame = token
            .checked_sub(self.no_timestamps_token_id)?
            .checked_sub(1);
        frame.map(|frame| frame as usize)
    }

    /// The probability of silence, from the logits that follow [`start`](Self::start).
    pub fn silence(&self, logits: &[f32]) -> f32 {
        let silence = logits[self.no_timestamps_token_id as usize - 1];
        (silence - log_sum(logits)).exp()
    }

    /// The best token after `said`, with its log probability. Each segment of a transcript is text
    /// between two timestamps, and time never runs backward.
    pub fn pick(&self, said: &[u32], logits: &[f32]) -> (u32, f32) {
        let (mut logits, times) = (logits.to_vec(), self.no_timestamps_token_id + 1);
        let mut forbid = |from: u32, to: u32| {
            let range = logits.iter_mut().take(to as usize).skip(from as usize);
            range.for_each(|logit| *logit = f32::NEG_INFINITY);
        };
        let at_first = self
            .begin_suppress_tokens
            .iter()
            .filter(|_| said.is_empty());
        for &token in self.suppress_tokens.iter().chain(at_first).flatten() {
            forbid(token, token.saturating_add(1));
        }
        forbid(times - 1, times);
        let latest = said.iter().copied().rfind(|&token| token >= times);
        match *said {
            [] => {
                forbid(0, times);
                let most = self.max_initial_timestamp_index.unwrap_or(50);
                forbid(most.saturating_add(times + 1), u32::MAX);
            }
            [.., text, closing] if text < times && closing >= times => {
                forbid(0, self.end);
                forbid(times, closing);
            }
            [.., opening] if opening >= times => forbid(times, u32::MAX),
            _ => forbid(times, latest.map_or(0, |latest| latest + 1)),
        }
        // The timestamps compete with the best word together, since many are nearly equal.
        let (words, timestamps) = logits.split_at_mut(times as usize);
        if log_sum(timestamps) > words[best(words)] {
            words.fill(f32::NEG_INFINITY);
        }
        let token = best(&logits);
        (token as u32, logits[token] - log_sum(&logits))
    }
}

fn best(logits: &[f32]) -> usize {
    let best = (0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b]));
    best.unwrap_or(0)
}

fn log_sum(logits: &[f32]) -> f32 {
    let top = logits.iter().copied().fold(f32::MIN, f32::max);
    let weights = logits.iter().map(|logit| (logit - top).exp());
    top + weights.sum::<f32>().ln()
}

impl Model {
    /// The rules of a speech model's decoder.
    pub fn speech_rules(&self) -> Result<Rules> {
        let (Body::Transcriber, Some(config)) = (self.body()?, &self.config) else {
            return Err(self.cannot("transcribe speech"));
        };
        let path = config.folder().join("generation_config.json");
        let rules: Rules = read_json(&path)?;
        let named = [rules.start, rules.end, rules.no_timestamps_token_id];
        let mut tokens = (named.iter().chain(rules.languages.values())).chain(rules.tasks.values());
        match tokens.find(|&&token| !(1..self.vocabulary()).contains(&(token as usize))) {
            Some(token) => Err(Error::file(&path, format!("there is no token {token}"))),
            None => Ok(rules),
        }
    }

    /// The graph of a step of a speech model's decoder, whose encoder is [`graph`](Self::graph). It
    /// is a [language model](tensorkiln_ir::language) with a fourth symbol, `frames`: a step with all
    /// the frames of [`ENCODED`] caches them for the steps with none that follow.
    pub fn speech_decoder(&self, limits: &Limits) -> Result<Graph> {
        let needed = |name: &str| !name.starts_with("encoder.");
        Scope::graph(&self.gguf, needed, |w| whisper::decoder(w, limits))
    }
}
