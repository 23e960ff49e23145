//! `/v1/embeddings`.

use std::sync::Arc;

use axum::Json;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::{Value, json};

use super::failure::{Failure, Result};
use super::fields::{Fields, Input};
use super::{Body, Served, Server, blocking};

/// OpenAI's limit.
const MOST_INPUTS: usize = 2048;
/// After this many texts, other calls get their turn and a client that has gone is noticed.
const TURN: usize = 64;

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    Float,
    Base64,
}

pub async fn create(server: Arc<Server>, body: Body) -> Result<Json<Value>> {
    let Served::Vectors(_, embedder) = &server.model else {
        return Err(server.cannot("embed"));
    };
    let prepare = |server: &Arc<Server>, mut fields: Fields| {
        let encoding = fields.take("encoding_format")?.unwrap_or(Encoding::Float);
        let (width, inputs) = (fields.take::<usize>("dimensions")?, fields.inputs("input")?);
        fields.finish()?;
        if inputs.len() > MOST_INPUTS {
            return Err(Failure::parameter(
                "input",
                format!("it has over {MOST_INPUTS} texts"),
            ));
        }
        let texts = inputs.iter().filter_map(|input| match input {
            Input::Text(text) => Some(text.clone()),
            Input::Tokens(_) => None,
        });
        let encoded = server.tokenizer().encode_all(&Vec::from_iter(texts), true);
        let mut encoded = encoded?.into_iter();
        let tokens = inputs.into_iter().filter_map(|input| match input {
            Input::Text(_) => encoded.next(),
            Input::Tokens(tokens) => Some(tokens),
        });
        Ok((Vec::from_iter(tokens), encoding, width))
    };
    let ((texts, encoding, width), _place) = server.work(body, prepare).await?;
    {
        let embedder = embedder.lock().await;
        texts.iter().try_for_each(|text| embedder.check(text))?;
        if width.is_some_and(|width| width != embedder.width()) {
            let reason = format!("this model's vectors have {}", embedder.width());
            return Err(Failure::parameter("dimensions", reason));
        }
    }
    let mut data = Vec::new();
    for turn in texts.chunks(TURN) {
        let (mut embedder, turn) = (embedder.clone().lock_owned().await, turn.to_vec());
        for vector in blocking(move || Ok(embedder.embed(&turn)?)).await? {
            let vector = match encoding {
                Encoding::Float => json!(vector),
                Encoding::Base64 => BASE64_STANDARD.encode(bytemuck::cast_slice(&vector)).into(),
            };
            data.push(json!({"object": "embedding", "index": data.len(), "embedding": vector}));
        }
    }
    let tokens: usize = texts.iter().map(Vec::len).sum();
    let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
    let mut answer = json!({"object": "list", "model": server.name, "usage": usage});
    answer["data"] = data.into();
    Ok(Json(answer))
}
