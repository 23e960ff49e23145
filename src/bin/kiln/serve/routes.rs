//! Which path does what, and the endpoints that run no model.

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::routing::{MethodRouter, get, post};
use axum::{Json, Router, middleware};
use serde_json::{Value, json};

use super::failure::{Failure, Result};
use super::fields::Fields;
use super::generate::{self, Endpoint, Shape};
use super::guard::{self, Guard};
use super::{Body, Server, completions, embeddings, responses};

type Shared = State<Arc<Server>>;

pub fn router(server: Server, guard: Guard, body_limit: usize) -> Router {
    let card = json!({
        "id": server.name, "object": "model", "created": super::now(), "owned_by": "tensorkiln",
    });
    let cards = json!({"object": "list", "data": [card]});
    let refuse = |status, reason| async move || Failure::new(status, reason);
    Router::new()
        .route("/v1/chat/completions", generator(completions::chat))
        .route("/v1/completions", generator(completions::text))
        .route("/v1/responses", generator(responses::create))
        .route(
            "/v1/embeddings",
            post(|State(server), body| embeddings::create(server, body)),
        )
        .route("/v1/models", get(Json(cards)))
        .route("/v1/models/{*name}", get(Json(card)))
        .route("/tokenize", post(tokenize))
        .route("/health", get(Json(json!({"status": "ok"}))))
        .route("/metrics", get(metrics))
        .fallback(refuse(StatusCode::NOT_FOUND, "there is no such path"))
        .method_not_allowed_fallback(refuse(StatusCode::METHOD_NOT_ALLOWED, "wrong method"))
        .layer(DefaultBodyLimit::max(body_limit))
        .layer(middleware::from_fn_with_state(
            Arc::new(guard),
            guard::check,
        ))
        .with_state(Arc::new(server))
}

fn generator<S: Shape>(endpoint: Endpoint<S>) -> MethodRouter<Arc<Server>> {
    post(move |State(server), body| generate::answer(server, body, endpoint))
}

async fn tokenize(State(server): Shared, body: Body) -> Result<Json<Value>> {
    let encode = |server: &Arc<Server>, mut fields: Fields| {
        let tokens = if let Some(messages) = fields.take("messages")? {
            fields.chat(messages, server.tokenizer())?.prompt
        } else {
            // llama.cpp's server and vLLM differ in their names, and in what they add.
            let (text, special) = match fields.take::<String>("content")? {
                Some(text) => (text, fields.take("add_special")?.unwrap_or(false)),
                None => (
                    fields.require("prompt")?,
                    fields.take("add_special_tokens")?.unwrap_or(true),
                ),
            };
            server.tokenizer().encode(&text, special)?
        };
        fields.finish()?;
        Ok(Json(json!({"tokens": tokens, "count": tokens.len()})))
    };
    Ok(server.work(body, encode).await?.0)
}

async fn metrics(State(server): Shared) -> String {
    let now = server
        .engine()
        .map(|engine| engine.metrics())
        .unwrap_or_default();
    let admitted = server.capacity - server.places.available_permits();
    let rows = [
        (
            "requests_admitted",
            admitted,
            "Requests that count against the queue's limit",
        ),
        ("requests_running", now.running, "Requests that hold pages"),
        ("requests_waiting", now.waiting, "Requests that wait to run"),
        ("cache_pages", now.pages, "Pages in the KV cache"),
        (
            "cache_pages_in_use",
            now.pages_in_use,
            "Pages that running requests hold",
        ),
        ("steps_total", now.steps, "Steps of the model"),
        (
            "computed_tokens_total",
            now.computed_tokens,
            "Tokens that the model read",
        ),
        (
            "cached_tokens_total",
            now.cached_tokens,
            "Prompt tokens found in the cache",
        ),
        (
            "generated_tokens_total",
            now.generated_tokens,
            "Tokens of replies",
        ),
        (
            "preemptions_total",
            now.preemptions,
            "Times that a request gave up its pages",
        ),
    ];
    let text = rows.map(|(name, value, help)| {
        let kind = if name.ends_with("_total") {
            "counter"
        } else {
            "gauge"
        };
        format!("# HELP kiln_{name} {help}.\n# TYPE kiln_{name} {kind}\nkiln_{name} {value}\n")
    });
    text.concat()
}
