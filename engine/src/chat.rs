//! A chat, and the prompt that it becomes.

use serde_json::{Map, Value, json};

use crate::error::require;
use crate::tools::{self, CallFormat};
use crate::{Error, Grammar, Request, Result, Tokenizer, ToolChoice, template};

/// A conversation that waits for the assistant's next turn.
#[derive(Clone, Debug, Default)]
pub struct Chat {
    /// The messages, in the shape that OpenAI's chat completions take.
    pub messages: Vec<Value>,
    /// The functions that the model may call, in that shape too.
    pub tools: Vec<Value>,
    /// Whether it must call one.
    pub tool_choice: ToolChoice,
    /// Whether a turn has at most one call.
    pub single_call: bool,
    /// The JSON schema that a reply follows, unless it is a call.
    pub schema: Option<Value>,
    /// More variables for the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
}

impl Chat {
    /// A chat of one message from the user.
    pub fn user(text: &str) -> Self {
        let mut chat = Chat::default();
        chat.push("user", text);
        chat
    }

    /// Adds a message.
    pub fn push(&mut self, role: &str, text: &str) {
        self.messages.push(json!({"role": role, "content": text}));
    }

    /// The request for the next turn. Only the template can put control tokens into its prompt.
    pub fn request(&self, tokenizer: &Tokenizer) -> Result<Request> {
        require(!self.messages.is_empty(), "a chat needs a message")?;
        let mut chat = self.clone();
        chat.messages.iter_mut().try_for_each(tidy)?;
        let format = (!chat.tools.is_empty()).then(|| {
            CallFormat::of_template(self, tokenizer).unwrap_or_else(|| tools::spell_out(&mut chat))
        });
        let format = format.filter(|_| self.tool_choice != ToolChoice::None);
        // The template writes BOS if the model wants it.
        let prompt = tokenizer.encode(&chat.render(tokenizer, true)?, false)?;
        Ok(Request {
            grammar: match &format {
                Some(format) => Some(format.grammar(self)?),
                None => {
                    let free = matches!(self.tool_choice, ToolChoice::Auto | ToolChoice::None);
                    require(free, "a call is required, but there are no tools")?;
                    self.schema.as_ref().map(Grammar::json)
                }
            },
            calls: format,
            trim_space: tokenizer.adds_space(),
            ..Request::new(prompt, tokenizer)
        })
    }

    pub(crate) fn render(&self, tokenizer: &Tokenizer, open_turn: bool) -> Result<String> {
        let config = tokenizer.config();
        let for_tools = config
            .tool_template
            .as_ref()
            .filter(|_| !self.tools.is_empty());
        let template = for_tools.or(config.template.as_ref());
        let template = template.ok_or_else(|| Error::Template("this model has none".into()))?;
        let mut variables = Value::Object(self.variables.clone());
        variables["messages"] = json!(self.messages);
        variables["tools"] = json!((!self.tools.is_empty()).then_some(&self.tools));
        escape(&mut variables, tokenizer);
        let open = &mut variables["add_generation_prompt"];
        *open = (open_turn && *open != false).into();
        for (name, id) in [("bos_token", config.bos), ("eos_token", config.eos)] {
            variables[name] = id.map(|id| tokenizer.text(id)).unwrap_or_default().into();
        }
        template::render(template, &variables)
    }
}

/// Turns a message from OpenAI's shape into the one that templates expect.
fn tidy(message: &mut Value) -> Result<()> {
    let roles = ["system", "developer", "user", "assistant", "tool"];
    let known = roles.iter().any(|role| message["role"] == *role);
    require(
        known,
        &format!("a message's role must be one of {}", roles.join(", ")),
    )?;
    if message["role"] == "developer" {
        message["role"] = "system".into();
    }
    let text = match &message["content"] {
        Value::Null => Some(String::new()),
        Value::Array(parts) => parts.iter().map(|part| part["text"].as_str()).collect(),
        other => other.as_str().map(String::from),
    };
    require(text.is_some(), "a message's content must be text")?;
    message["content"] = text.into();
    if let Some(fields) = message.as_object_mut() {
        fields.retain(|_, value| !value.is_null() && *value != json!([]));
    }
    let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut);
    for call in calls.into_iter().flatten() {
        if let Some(arguments) = call.pointer_mut("/function/arguments")
            && let Some(Ok(parsed)) = arguments.as_str().map(serde_json::from_str)
        {
            *arguments = parsed;
        }
    }
    Ok(())
}

fn escape(value: &mut Value, tokenizer: &Tokenizer) {
    match value {
        Value::String(text) => *text = tokenizer.escape(text),
        Value::Array(items) => items.iter_mut().for_each(|item| escape(item, tokenizer)),
        Value::Object(fields) => {
            for (key, mut field) in std::mem::take(fields) {
                escape(&mut field, tokenizer);
                fields.insert(tokenizer.escape(&key), field);
            }
        }
        _ => {}
    }
}
