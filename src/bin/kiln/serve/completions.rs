//! `/v1/chat/completions` and `/v1/completions`.

use std::sync::Arc;

use axum::response::sse::Event;
use serde_json::{Value, json};
use tensorkiln::engine::{End, Grammar, Logprobs, Reason, Request};

use super::failure::{Failure, Result};
use super::fields::{Fields, Input};
use super::generate::{Choice, Shape, data, identifier};
use super::{Server, now};

/// OpenAI's default for completions that are not chats.
const TEXT_TOKENS: usize = 16;

pub struct Completion {
    server: Arc<Server>,
    id: String,
    created: u64,
    chat: bool,
    /// How many choices each prompt has.
    copies: usize,
    /// The text of each prompt, if it is to be sent back.
    echoes: Vec<String>,
    usage: bool,
}

pub fn chat(server: &Arc<Server>, fields: &mut Fields) -> Result<(Vec<Request>, Completion)> {
    let messages = fields.require("messages")?;
    let mut request = fields.chat(messages, server.engine()?.tokenizer())?;
    fields.neutral("modalities", json!(["text"]));
    fields.neutral("top_logprobs", json!(0));
    if fields.take("logprobs")? == Some(true) {
        request.logprobs = Some(fields.take("top_logprobs")?.unwrap_or(0));
    }
    server.engine()?.check(&request)?;
    Completion::of(server, fields, vec![request], true)
}

pub fn text(server: &Arc<Server>, fields: &mut Fields) -> Result<(Vec<Request>, Completion)> {
    let tokenizer = server.engine()?.tokenizer();
    let mut settings = Request {
        max_tokens: TEXT_TOKENS,
        ..Request::new(Vec::new(), tokenizer)
    };
    fields.sampling(&mut settings)?;
    fields.neutral("best_of", json!(1));
    settings.logprobs = fields.take("logprobs")?;
    settings.grammar = fields.schema()?.as_ref().map(Grammar::json);
    let echo = fields.take("echo")? == Some(true);
    if echo && settings.logprobs.is_some() {
        return Err(Failure::parameter(
            "echo",
            "the logprobs of a prompt are not supported",
        ));
    }
    let inputs = fields.inputs("prompt")?;
    server.check_count("prompt", inputs.len())?;
    let (mut requests, mut echoes) = (Vec::new(), Vec::new());
    for input in inputs {
        let (prompt, text) = match input {
            Input::Text(text) => (Request::text(&text, tokenizer)?.prompt, Some(text)),
            Input::Tokens(tokens) => (tokens, None),
        };
        echoes.extend(echo.then(|| text.unwrap_or_else(|| tokenizer.decode(&prompt))));
        let request = Request {
            prompt,
            ..settings.clone()
        };
        server.engine()?.check(&request)?;
        requests.push(request);
    }
    let (requests, completion) = Completion::of(server, fields, requests, false)?;
    Ok((
        requests,
        Completion {
            echoes,
            ..completion
        },
    ))
}

impl Completion {
    fn of(
        server: &Arc<Server>,
        fields: &mut Fields,
        requests: Vec<Request>,
        chat: bool,
    ) -> Result<(Vec<Request>, Self)> {
        let copies: usize = fields.take("n")?.unwrap_or(1);
        server.check_count("n", copies.saturating_mul(requests.len()))?;
        let mut all = Vec::new();
        for request in requests {
            // Each copy draws differently, and the first as it would alone.
            let seeds = (0..copies as u64).map(|copy| request.seed.map(|seed| seed ^ (copy << 48)));
            all.extend(seeds.map(|seed| Request {
                seed,
                ..request.clone()
            }));
        }
        let completion = Completion {
            server: server.clone(),
            id: identifier(if chat { "chatcmpl-" } else { "cmpl-" }),
            created: now(),
            chat,
            copies,
            echoes: Vec::new(),
            usage: fields.take("stream_options.include_usage")? == Some(true),
        };
        Ok((all, completion))
    }

    fn object(&self, choices: Vec<Value>, streamed: bool) -> Value {
        let kind = match (self.chat, streamed) {
            (true, true) => "chat.completion.chunk",
            (true, false) => "chat.completion",
            (false, _) => "text_completion",
        };
        let mut object = json!({
            "id": self.id, "object": kind, "created": self.created, "model": self.server.name,
        });
        object["choices"] = choices.into();
        object
    }

    fn echo(&self, index: usize) -> &str {
        self.echoes
            .get(index / self.copies)
            .map_or("", String::as_str)
    }

    fn choice(&self, index: usize, choice: &Choice, streamed: bool) -> Value {
        let reason = choice.end.as_ref().map(|end| match end.reason {
            _ if !end.calls.is_empty() => "tool_calls",
            Reason::Stop => "stop",
            Reason::Length | Reason::Context => "length",
        });
        let logprobs = (!choice.tokens.is_empty()).then(|| self.logprobs(choice));
        let mut value = json!({"index": index, "logprobs": logprobs, "finish_reason": reason});
        if !self.chat {
            let echo = if streamed { "" } else { self.echo(index) };
            value["text"] = format!("{echo}{}", choice.text).into();
            return value;
        }
        let mut message = json!({"content": choice.text});
        let calls = choice.end.iter().flat_map(|end| &end.calls).enumerate();
        let calls = calls.map(|(index, call)| {
            let function = json!({"name": call.name, "arguments": call.arguments});
            json!({"index": index, "id": call_identifier(), "type": "function", "function": function})
        });
        if reason == Some("tool_calls") {
            message["content"] = Some(choice.text.as_str())
                .filter(|text| !text.is_empty())
                .into();
            message["tool_calls"] = calls.collect();
        }
        if !streamed {
            message["role"] = "assistant".into();
        }
        value[if streamed { "delta" } else { "message" }] = message;
        value
    }

    fn logprobs(&self, choice: &Choice) -> Value {
        let tokenizer = self.server.tokenizer();
        let tokens = || choice.tokens.iter();
        if self.chat {
            let entry = |&(id, logprob): &(u32, f32)| json!({"token": tokenizer.text(id), "logprob": logprob, "bytes": tokenizer.bytes(id)});
            let entries = tokens().map(|(id, logprobs, _)| {
                let mut picked = entry(&(*id, logprobs.picked));
                picked["top_logprobs"] = logprobs.top.iter().map(entry).collect();
                picked
            });
            return json!({"content": Value::from_iter(entries), "refusal": null});
        }
        let top = |logprobs: &Logprobs| -> Value {
            logprobs
                .top
                .iter()
                .map(|&(id, logprob)| (tokenizer.text(id), logprob))
                .collect()
        };
        json!({
            "tokens": Value::from_iter(tokens().map(|(id, ..)| tokenizer.text(*id))),
            "token_logprobs": Value::from_iter(tokens().map(|(_, logprobs, _)| logprobs.picked)),
            "top_logprobs": Value::from_iter(tokens().map(|(_, logprobs, _)| top(logprobs))),
            "text_offset": Value::from_iter(tokens().map(|&(.., offset)| offset)),
        })
    }

    fn with_usage(&self, mut object: Value, choices: &[Choice]) -> Value {
        let sum = |step, count: fn(&End) -> usize| -> usize {
            choices
                .iter()
                .step_by(step)
                .flat_map(|choice| &choice.end)
                .map(count)
                .sum()
        };
        let (prompt, reply) = (
            sum(self.copies, |end| end.prompt_tokens),
            sum(1, |end| end.reply_tokens),
        );
        object["usage"] = json!({
            "prompt_tokens": prompt, "completion_tokens": reply, "total_tokens": prompt + reply,
            "prompt_tokens_details": {"cached_tokens": sum(self.copies, |end| end.cached_tokens)},
        });
        object
    }
}

/// Mistral's templates accept a call back only if its id is nine letters or digits.
pub fn call_identifier() -> String {
    identifier("")[..9].into()
}

impl Shape for Completion {
    fn whole(&self, choices: &[Choice]) -> Value {
        let values = choices
            .iter()
            .enumerate()
            .map(|(at, choice)| self.choice(at, choice, false));
        self.with_usage(self.object(values.collect(), false), choices)
    }

    fn open(&mut self, count: usize) -> Vec<Event> {
        let first = |index| {
            let mut value = json!({"index": index, "logprobs": null, "finish_reason": null});
            match self.chat {
                true => value["delta"] = json!({"role": "assistant", "content": ""}),
                false => value["text"] = self.echo(index).into(),
            }
            data(&self.object(vec![value], true))
        };
        (0..count)
            .filter(|_| self.chat || !self.echoes.is_empty())
            .map(first)
            .collect()
    }

    fn next(&mut self, index: usize, stretch: &Choice) -> Vec<Event> {
        let news = !stretch.text.is_empty() || !stretch.tokens.is_empty() || stretch.end.is_some();
        Vec::from_iter(
            news.then(|| data(&self.object(vec![self.choice(index, stretch, true)], true))),
        )
    }

    fn close(&mut self, choices: &[Choice]) -> Vec<Event> {
        let usage = self
            .usage
            .then(|| self.with_usage(self.object(Vec::new(), true), choices));
        usage
            .iter()
            .map(data)
            .chain([Event::default().data("[DONE]")])
            .collect()
    }
}
