//! One request in progress.

use llguidance::Matcher;
use tokio::sync::mpsc::UnboundedSender;

use crate::channels::Channels;
use crate::pages::Lease;
use crate::sampler::Sampler;
use crate::{Chunk, End, Reason, Request, Result, Tokenizer, Writer};

pub(crate) struct Sequence {
    /// The prompt, then the reply.
    pub tokens: Vec<u32>,
    pub lease: Lease,
    /// How much of the prompt was in the cache when it first ran.
    pub cached: Option<usize>,
    /// The chunk that was made and not yet sent.
    pub outcome: Option<Result<Chunk>>,
    pub sender: UnboundedSender<Result<Chunk>>,
    request: Request,
    sampler: Sampler,
    writer: Writer,
    channels: Channels,
    /// The stop strings, then the start of a tool call.
    markers: Vec<String>,
    calling: bool,
}

impl Sequence {
    pub fn new(
        request: Request,
        matcher: Option<Matcher>,
        sender: UnboundedSender<Result<Chunk>>,
    ) -> Self {
        let trigger = request.calls.as_ref().map(|format| format.trigger().into());
        Sequence {
            tokens: request.prompt.clone(),
            lease: Lease::default(),
            cached: None,
            outcome: None,
            sender,
            sampler: Sampler::new(&request, matcher),
            writer: Writer::default(),
            channels: Channels::default(),
            markers: request
                .stop_strings
                .iter()
                .cloned()
                .chain(trigger)
                .collect(),
            calling: false,
            request,
        }
    }

    pub fn has_ended(&self) -> bool {
        self.sender.is_closed() || self.outcome.as_ref().is_some_and(is_last)
    }

    pub fn needs_logits(&self) -> bool {
        self.sampler.needs_logits(&self.request)
    }

    /// Adds the next token, given the model's outputs at the last one.
    pub fn advance(
        &mut self,
        best: u32,
        logits: &[f32],
        tokenizer: &Tokenizer,
        context: usize,
    ) -> Result<Chunk> {
        let (token, logprobs) = match self.needs_logits() {
            true => self.sampler.pick(&self.request, logits)?,
            false => (best, None),
        };
        self.tokens.push(token);
        let reply_tokens = self.tokens.len() - self.request.prompt.len();
        let stop_token = self.request.stop_tokens.contains(&token);
        let hidden = stop_token || (tokenizer.is_control(token) && self.request.grammar.is_none());
        let plain = self.request.grammar.is_none() && self.request.calls.is_none();
        let bytes = if plain && !stop_token && Channels::are_used_by(tokenizer) {
            self.channels.show(tokenizer.bytes(token), hidden)
        } else if hidden {
            Vec::new()
        } else {
            tokenizer.bytes(token)
        };
        let trimmed = bytes
            .strip_prefix(b" ")
            .filter(|_| reply_tokens == 1 && self.request.trim_space);
        let (mut text, stop_string) = self.write(trimmed.unwrap_or(&bytes));

        let reasons = [
            (stop_token || stop_string, Reason::Stop),
            (reply_tokens == self.request.max_tokens, Reason::Length),
            (self.tokens.len() >= context, Reason::Context),
        ];
        let end = reasons
            .into_iter()
            .find(|&(ended, _)| ended)
            .map(|(_, reason)| {
                let rest = self.writer.finish();
                let calls = self
                    .request
                    .calls
                    .as_ref()
                    .and_then(|format| format.parse(&rest));
                if calls.is_none() && !stop_string {
                    text += &rest;
                }
                End {
                    reason,
                    calls: calls.unwrap_or_default(),
                    prompt_tokens: self.request.prompt.len(),
                    cached_tokens: self.cached.unwrap_or_default(),
                    reply_tokens,
                }
            });
        Ok(Chunk {
            token,
            text,
            logprobs,
            end,
        })
    }

    /// The text that is now certain, and whether a stop string follows it.
    fn write(&mut self, bytes: &[u8]) -> (String, bool) {
        if self.calling {
            self.writer.hold(bytes);
            return (String::new(), false);
        }
        let (text, marker) = self.writer.write(bytes, &self.markers);
        self.calling = marker == Some(self.request.stop_strings.len());
        (text, marker.is_some() && !self.calling)
    }
}

pub(crate) fn is_last(outcome: &Result<Chunk>) -> bool {
    !outcome.as_ref().is_ok_and(|chunk| chunk.end.is_none())
}
