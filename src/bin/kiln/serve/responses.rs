//! `/v1/responses`, which is a chat in other words. Nothing is stored between calls.

use std::sync::Arc;

use axum::response::sse::Event;
use serde_json::{Value, json};
use tensorkiln::engine::{Reason, Request};

use super::completions::call_identifier;
use super::failure::{Failure, Result};
use super::fields::Fields;
use super::generate::{Choice, Shape, identifier};
use super::{Server, now};

/// The parameters that an answer repeats.
const REPEATED: [&str; 8] = [
    "instructions",
    "max_output_tokens",
    "parallel_tool_calls",
    "temperature",
    "text",
    "tool_choice",
    "tools",
    "top_p",
];

pub struct Response {
    /// The answer before it has any output.
    object: Value,
    message_id: String,
    /// Whether the stream has announced the message.
    speaking: bool,
    events: usize,
}

pub fn create(server: &Arc<Server>, fields: &mut Fields) -> Result<(Vec<Request>, Response)> {
    let mut object = json!({
        "id": identifier("resp_"), "object": "response", "created_at": now(), "model": server.name,
        "status": "in_progress", "output": [], "error": null, "incomplete_details": null,
        "parallel_tool_calls": true, "tool_choice": "auto", "tools": [], "store": false,
    });
    for (name, value) in fields
        .0
        .iter()
        .filter(|(name, _)| REPEATED.contains(&name.as_str()))
    {
        object[name] = value.clone();
    }
    fields.flatten("text")?;
    fields.flatten("reasoning")?;
    for (name, in_chats) in [
        ("text.format", "response_format"),
        ("reasoning.effort", "reasoning_effort"),
    ] {
        let value = fields.0.remove(name);
        fields.0.extend(value.map(|value| (in_chats.into(), value)));
    }
    fields.neutral("truncation", json!("disabled"));
    fields.neutral("background", json!(false));
    fields.neutral("include", json!([]));
    let tools = fields.take::<Vec<Value>>("tools")?.into_iter().flatten();
    fields
        .0
        .insert("tools".into(), tools.map(chat_tool).collect::<Result<_>>()?);

    let instructions = fields.take::<String>("instructions")?;
    let mut messages =
        Vec::from_iter(instructions.map(|text| json!({"role": "system", "content": text})));
    match fields.require("input")? {
        Value::Array(items) => items
            .iter()
            .try_for_each(|item| add_item(&mut messages, item))?,
        text => messages.push(json!({"role": "user", "content": text})),
    }
    let request = fields.chat(messages, server.engine()?.tokenizer())?;
    let response = Response {
        object,
        message_id: identifier("msg_"),
        speaking: false,
        events: 0,
    };
    Ok((vec![request], response))
}

fn chat_tool(mut tool: Value) -> Result<Value> {
    match tool
        .as_object_mut()
        .and_then(|fields| fields.shift_remove("type"))
    {
        Some(kind) if kind == "function" => Ok(json!({"type": kind, "function": tool})),
        _ => Err(Failure::parameter("tools", "only functions are supported")),
    }
}

fn add_item(messages: &mut Vec<Value>, item: &Value) -> Result<()> {
    match item["type"].as_str().unwrap_or("message") {
        "message" => messages.push(json!({"role": item["role"], "content": item["content"]})),
        "function_call_output" => messages.push(
            json!({"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]}),
        ),
        "function_call" => {
            let function = json!({"name": item["name"], "arguments": item["arguments"]});
            let call = json!({"id": item["call_id"], "type": "function", "function": function});
            let turn = messages.pop_if(|last| last["role"] == "assistant");
            let mut turn = turn.unwrap_or(json!({"role": "assistant"}));
            match turn["tool_calls"].as_array_mut() {
                Some(calls) => calls.push(call),
                None => turn["tool_calls"] = json!([call]),
            }
            messages.push(turn);
        }
        other => {
            return Err(Failure::parameter(
                "input",
                format!("`{other}` is not supported"),
            ));
        }
    }
    Ok(())
}

fn part(text: &str) -> Value {
    json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []})
}

impl Response {
    fn message(&self, status: &str, parts: &[Value]) -> Value {
        let id = &self.message_id;
        json!({"id": id, "type": "message", "role": "assistant", "status": status, "content": parts})
    }

    fn event(&mut self, kind: &str, mut fields: Value) -> Event {
        let kind = format!("response.{kind}");
        fields["type"] = kind.clone().into();
        fields["sequence_number"] = self.events.into();
        self.events += 1;
        Event::default().event(kind).data(fields.to_string())
    }

    fn text_event(&mut self, kind: &str, name: &str, value: Value) -> Event {
        let id = &self.message_id;
        let fields = json!({
            "item_id": id, "output_index": 0, "content_index": 0, "logprobs": [], name: value,
        });
        self.event(kind, fields)
    }
}

impl Shape for Response {
    fn whole(&self, choices: &[Choice]) -> Value {
        let mut object = self.object.clone();
        let Choice {
            text,
            end: Some(end),
            ..
        } = &choices[0]
        else {
            return object;
        };
        let finished = end.reason == Reason::Stop || !end.calls.is_empty();
        let status = if finished { "completed" } else { "incomplete" };
        let message = (!text.is_empty()).then(|| self.message(status, &[part(text)]));
        let calls = end.calls.iter().map(|call| {
            json!({
                "id": identifier("fc_"), "type": "function_call", "status": "completed",
                "call_id": call_identifier(), "name": call.name, "arguments": call.arguments,
            })
        });
        object["status"] = status.into();
        object["incomplete_details"] = (!finished)
            .then(|| json!({"reason": "max_output_tokens"}))
            .into();
        object["output"] = message.into_iter().chain(calls).collect();
        object["usage"] = json!({
            "input_tokens": end.prompt_tokens, "output_tokens": end.reply_tokens,
            "total_tokens": end.prompt_tokens + end.reply_tokens,
            "input_tokens_details": {"cached_tokens": end.cached_tokens},
            "output_tokens_details": {"reasoning_tokens": 0},
        });
        object
    }

    fn open(&mut self, _: usize) -> Vec<Event> {
        let fields = json!({"response": self.object});
        ["created", "in_progress"]
            .map(|kind| self.event(kind, fields.clone()))
            .into()
    }

    fn next(&mut self, _: usize, stretch: &Choice) -> Vec<Event> {
        let mut events = Vec::new();
        if stretch.text.is_empty() {
            return events;
        }
        if !std::mem::replace(&mut self.speaking, true) {
            let fields = json!({"output_index": 0, "item": self.message("in_progress", &[])});
            events.push(self.event("output_item.added", fields));
            events.push(self.text_event("content_part.added", "part", part("")));
        }
        events.push(self.text_event("output_text.delta", "delta", json!(stretch.text)));
        events
    }

    fn close(&mut self, choices: &[Choice]) -> Vec<Event> {
        let (whole, mut events) = (self.whole(choices), Vec::new());
        for (index, item) in whole["output"].as_array().into_iter().flatten().enumerate() {
            if item["type"] == "message" {
                let text = &choices[0].text;
                events.push(self.text_event("output_text.done", "text", json!(text)));
                events.push(self.text_event("content_part.done", "part", part(text)));
            } else {
                let mut empty = item.clone();
                (empty["arguments"], empty["status"]) = ("".into(), "in_progress".into());
                events.push(self.event(
                    "output_item.added",
                    json!({"output_index": index, "item": empty}),
                ));
                for (kind, name) in [("delta", "delta"), ("done", "arguments")] {
                    let fields = json!({
                        "item_id": item["id"], "output_index": index, "name": item["name"],
                        name: item["arguments"],
                    });
                    events.push(self.event(&format!("function_call_arguments.{kind}"), fields));
                }
            }
            events.push(self.event(
                "output_item.done",
                json!({"output_index": index, "item": item}),
            ));
        }
        let status = whole["status"].as_str().unwrap_or_default();
        events.push(self.event(status, json!({"response": whole})));
        events
    }

    fn fail(&mut self, failure: &Failure) -> Event {
        let mut object = self.object.clone();
        object["status"] = "failed".into();
        object["error"] = json!({"code": "server_error", "message": failure.json()["message"]});
        self.event("failed", json!({"response": object}))
    }
}
