//! Runs the requests of one HTTP call, and sends their replies whole or as a stream.

use std::convert::Infallible;
use std::future::ready;
use std::sync::Arc;

use axum::Json;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, StreamExt};
use serde_json::{Value, json};
use tensorkiln::engine::{Chunk, End, Logprobs, Request};

use super::Server;
use super::failure::{Failure, Result};
use super::fields::Fields;

/// A reply, or a stretch of one.
#[derive(Clone, Default)]
pub struct Choice {
    pub text: String,
    /// Each token with its log probabilities, if they were asked for, and where its text starts.
    pub tokens: Vec<(u32, Logprobs, usize)>,
    pub end: Option<End>,
    characters: usize,
}

impl Choice {
    /// Adds `chunk`, and gives it as a stretch of its own.
    fn add(&mut self, chunk: Chunk) -> Choice {
        let Chunk {
            token,
            text,
            logprobs,
            end,
        } = chunk;
        let tokens = Vec::from_iter(logprobs.map(|logprobs| (token, logprobs, self.characters)));
        self.characters += text.chars().count();
        self.text += &text;
        self.tokens.extend_from_slice(&tokens);
        self.end.clone_from(&end);
        Choice {
            text,
            tokens,
            end,
            characters: 0,
        }
    }
}

/// What an endpoint's answers look like.
pub trait Shape: Send + 'static {
    /// The answer, when it is not streamed.
    fn whole(&self, choices: &[Choice]) -> Value;
    /// The events that open a stream of `count` choices.
    fn open(&mut self, count: usize) -> Vec<Event>;
    /// The events for the next stretch of a choice.
    fn next(&mut self, index: usize, stretch: &Choice) -> Vec<Event>;
    /// The events after all choices have ended.
    fn close(&mut self, choices: &[Choice]) -> Vec<Event>;
    /// The event that ends a stream that has failed.
    fn fail(&mut self, failure: &Failure) -> Event {
        data(&json!({"error": failure.json()}))
    }
}

pub fn data(value: &Value) -> Event {
    Event::default().data(value.to_string())
}

/// A random name for an answer or a part of one.
pub fn identifier(prefix: &str) -> String {
    format!("{prefix}{:032x}", rand::random::<u128>())
}

/// Turns parameters into the requests to run, and the shape of the answer.
pub type Endpoint<S> = fn(&Arc<Server>, &mut Fields) -> Result<(Vec<Request>, S)>;

pub async fn answer<S: Shape>(
    server: Arc<Server>,
    body: super::Body,
    endpoint: Endpoint<S>,
) -> Result<Response> {
    let prepare = move |server: &Arc<Server>, mut fields: Fields| {
        let streamed = fields.take("stream")? == Some(true);
        fields.flatten("stream_options")?;
        fields.take::<bool>("stream_options.include_obfuscation")?;
        let (requests, shape) = endpoint(server, &mut fields)?;
        fields.finish()?;
        let more = server.admit(requests.len() - 1)?;
        let engine = server.engine()?;
        let replies = requests
            .into_iter()
            .map(|request| Ok(engine.submit(request)?));
        Ok((replies.collect::<Result<Vec<_>>>()?, shape, streamed, more))
    };
    let ((replies, mut shape, streamed, more), place) = server.work(body, prepare).await?;

    let mut choices = vec![Choice::default(); replies.len()];
    // A client that goes away drops this stream, and so the replies and their places.
    let mut chunks =
        stream::select_all(replies.into_iter().enumerate().map(|(index, mut reply)| {
            stream::poll_fn(move |task| reply.poll_next(task)).map(move |chunk| (index, chunk))
        }));
    if !streamed {
        while let Some((index, chunk)) = chunks.next().await {
            choices[index].add(chunk?);
        }
        return Ok(Json(shape.whole(&choices)).into_response());
    }
    let opening = shape.open(choices.len());
    let events = chunks.scan(Some((place, more)), move |places, (index, chunk)| {
        ready(places.is_some().then(|| match chunk {
            Ok(chunk) => {
                let mut events = shape.next(index, &choices[index].add(chunk));
                if choices.iter().all(|choice| choice.end.is_some()) {
                    events.extend(shape.close(&choices));
                }
                events
            }
            Err(error) => {
                *places = None;
                vec![shape.fail(&error.into())]
            }
        }))
    });
    let events = stream::iter(opening).chain(events.flat_map(stream::iter));
    Ok(Sse::new(events.map(Ok::<_, Infallible>)).into_response())
}
