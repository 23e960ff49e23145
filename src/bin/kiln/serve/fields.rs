//! The parameters of a request. Each is taken out as it is honoured, and any left over is refused.

use std::collections::BTreeMap;

use axum::http::StatusCode;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use tensorkiln::engine::{Chat, Request, Tokenizer, ToolChoice};

use super::failure::{Failure, Result};

/// These cannot change a result. One model is served, whatever a client calls it.
const HARMLESS: [&str; 9] = [
    "model",
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prediction",
];

pub struct Fields(pub Map<String, Value>);

/// A parameter that takes one item or a list.
#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "expected one item or a list, of the documented type"
)]
pub enum Several<T> {
    Many(Vec<T>),
    One(T),
}

impl<T> From<Several<T>> for Vec<T> {
    fn from(several: Several<T>) -> Self {
        match several {
            Several::Many(items) => items,
            Several::One(item) => vec![item],
        }
    }
}

#[derive(Deserialize)]
#[serde(untagged)]
pub enum Input {
    Text(String),
    Tokens(Vec<u32>),
}

impl Fields {
    pub fn parse(body: &[u8]) -> Result<Self> {
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        let mut fields: Map<String, Value> = serde_json::from_slice(body).map_err(|error| {
            Failure::new(
                StatusCode::BAD_REQUEST,
                format!("the body is not a JSON object: {error}"),
            )
        })?;
        fields.retain(|name, value| !value.is_null() && !HARMLESS.contains(&name.as_str()));
        Ok(Fields(fields))
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let parsed = self.0.remove(name).map(serde_json::from_value).transpose();
        Ok(parsed
            .map_err(|error| Failure::parameter(name, error))?
            .flatten())
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.take(name)?
            .ok_or_else(|| Failure::parameter(name, "it is required"))
    }

    /// One or more texts, or lists of tokens.
    pub fn inputs(&mut self, name: &str) -> Result<Vec<Input>> {
        let inputs: Vec<Input> = self.require::<Several<Input>>(name)?.into();
        Some(inputs)
            .filter(|all| !all.is_empty())
            .ok_or_else(|| Failure::parameter(name, "it is empty"))
    }

    /// Accepts `name` only with the value that asks for nothing.
    pub fn neutral(&mut self, name: &str, value: Value) {
        if self.0.get(name) == Some(&value) {
            self.0.remove(name);
        }
    }

    /// Lifts the fields of the object `name` to the top, as `name.field`.
    pub fn flatten(&mut self, name: &str) -> Result<()> {
        let inner = self.take::<Map<String, Value>>(name)?.into_iter().flatten();
        let given = inner.filter(|(_, value)| !value.is_null());
        self.0
            .extend(given.map(|(field, value)| (format!("{name}.{field}"), value)));
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        let left = self.0.keys().next();
        left.map_or(Ok(()), |name| {
            Err(Failure::parameter(name, "it is not supported"))
        })
    }

    fn update<T: DeserializeOwned>(&mut self, name: &str, place: &mut T) -> Result<()> {
        if let Some(value) = self.take(name)? {
            *place = value;
        }
        Ok(())
    }

    /// Applies the parameters that all kinds of generation share.
    pub fn sampling(&mut self, request: &mut Request) -> Result<()> {
        let sampling = &mut request.sampling;
        self.update("temperature", &mut sampling.temperature)?;
        self.update("top_p", &mut sampling.top_p)?;
        self.update("min_p", &mut sampling.min_p)?;
        self.update("repeat_penalty", &mut sampling.repetition_penalty)?;
        self.update("repetition_penalty", &mut sampling.repetition_penalty)?;
        // Other servers spell "all tokens" as -1.
        sampling.top_k = self
            .take::<i32>("top_k")?
            .map_or(sampling.top_k, |k| k.max(0) as usize);
        self.update("presence_penalty", &mut request.presence_penalty)?;
        self.update("frequency_penalty", &mut request.frequency_penalty)?;
        for name in ["max_tokens", "max_completion_tokens", "max_output_tokens"] {
            self.update(name, &mut request.max_tokens)?;
        }
        request.seed = self.take::<i128>("seed")?.map(|seed| seed as u64);
        request.stop_strings = self
            .take::<Several<_>>("stop")?
            .map(Vec::from)
            .unwrap_or_default();
        request.bias.extend(
            self.take::<BTreeMap<u32, f32>>("logit_bias")?
                .unwrap_or_default(),
        );
        if self.take("ignore_eos")? == Some(true) {
            request.stop_tokens.clear();
        }
        Ok(())
    }

    /// The request for the turn after `messages`, from the parameters of a chat completion.
    pub fn chat(&mut self, messages: Vec<Value>, tokenizer: &Tokenizer) -> Result<Request> {
        let mut variables: Map<_, _> = self.take("chat_template_kwargs")?.unwrap_or_default();
        let effort = "reasoning_effort";
        if tokenizer
            .config()
            .template
            .as_ref()
            .is_some_and(|text| text.contains(effort))
        {
            variables.extend(self.0.remove_entry(effort));
        }
        let chat = Chat {
            messages,
            tools: self.take("tools")?.unwrap_or_default(),
            tool_choice: self.tool_choice()?,
            single_call: self.take("parallel_tool_calls")? == Some(false),
            schema: self.schema()?,
            variables,
        };
        let mut request = chat.request(tokenizer)?;
        self.sampling(&mut request)?;
        Ok(request)
    }

    fn tool_choice(&mut self) -> Result<ToolChoice> {
        let choice = self.take("tool_choice")?.unwrap_or(json!("auto"));
        let name = choice["function"]["name"]
            .as_str()
            .or(choice["name"].as_str());
        match (choice.as_str(), name) {
            (Some("auto"), _) => Ok(ToolChoice::Auto),
            (Some("none"), _) => Ok(ToolChoice::None),
            (Some("required"), _) => Ok(ToolChoice::Required),
            (_, Some(name)) => Ok(ToolChoice::Named(name.into())),
            _ => Err(Failure::parameter(
                "tool_choice",
                "expected auto, none, required or a function",
            )),
        }
    }

    /// The JSON schema that `response_format` asks for.
    pub fn schema(&mut self) -> Result<Option<Value>> {
        let format = self
            .take("response_format")?
            .unwrap_or(json!({"type": "text"}));
        let schema = format["json_schema"].get("schema").or(format.get("schema"));
        match (format["type"].as_str(), schema) {
            (Some("text"), _) => Ok(None),
            (Some("json_schema" | "json_object"), Some(schema)) => Ok(Some(schema.clone())),
            (Some("json_object"), None) => Ok(Some(json!({"type": "object"}))),
            _ => Err(Failure::parameter(
                "response_format",
                "expected text, json_object, or json_schema with a schema",
            )),
        }
    }
}
