//! Tool calls. A model's way to write one is learnt from its chat template, enforced by a grammar,
//! and so parsed without guessing.

use serde_json::{Value, json};

use crate::error::require;
use crate::grammar::json_rule;
use crate::{Chat, Grammar, Result, Tokenizer};

/// Whether a turn calls a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// It is not read as a call.
    None,
    /// It calls some tool.
    Required,
    /// It calls the tool with this name.
    Named(String),
}

/// A call that a model made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Call {
    /// The function.
    pub name: String,
    /// Its arguments, as a JSON object.
    pub arguments: String,
}

/// How a model writes calls: `open name middle arguments (between name middle arguments)* close`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CallFormat {
    open: String,
    middle: String,
    between: Option<String>,
    close: String,
}

impl CallFormat {
    /// Has the template write known calls, and reads what it puts around them. There is no format
    /// if it ignores tools, or does not write arguments as JSON.
    pub(crate) fn of_template(chat: &Chat, tokenizer: &Tokenizer) -> Option<Self> {
        const NAME: &str = "probed_function";
        const ARGUMENTS: &str = r#"{"probed": 1}"#;
        let render = |content: &str, count: usize| {
            let mut probe = Chat::user("?");
            probe.push("assistant", content);
            let function = json!({"name": NAME, "arguments": {"probed": 1}});
            let call = json!({"id": "call00000", "type": "function", "function": function});
            if count > 0 {
                probe.messages[1]["tool_calls"] = vec![call; count].into();
            }
            (probe.tools, probe.variables) = (chat.tools.clone(), chat.variables.clone());
            probe.render(tokenizer, false).ok()
        };
        let (plain, single) = (render("@", 0)?, render("", 1)?);
        let name = chat.tools[0]["function"]["name"].as_str()?;
        let mut letters = single.char_indices().zip(plain.chars());
        let ((fork, _), _) = letters.find(|((_, a), b)| a != b)?;
        // The two may part in the middle of a tag.
        let tag = single[..fork].rfind(['<', '>', '\n']);
        let turn = &single[tag
            .filter(|&at| single[at..].starts_with('<'))
            .unwrap_or(fork)..];
        let (open, rest) = turn.split_once(NAME).filter(|_| plain.contains(name))?;
        let (middle, rest) = rest.split_once(ARGUMENTS)?;
        let stops = tokenizer.config().stops.iter();
        let end = stops
            .filter_map(|&stop| rest.find(&tokenizer.text(stop)))
            .min();
        let between = render("", 2).and_then(|double| {
            Some(
                double
                    .split_once(ARGUMENTS)?
                    .1
                    .split_once(NAME)?
                    .0
                    .to_string(),
            )
        });
        let format = CallFormat {
            open: open.trim_start().into(),
            middle: middle.into(),
            between,
            close: rest[..end.unwrap_or(rest.len())].trim_end().into(),
        };
        (!format.open.is_empty() && !middle.is_empty() && !middle.contains(NAME)).then_some(format)
    }

    /// The text that turns a reply into calls: the first tag, if there is one.
    pub(crate) fn trigger(&self) -> &str {
        let tag = self
            .open
            .find(['>', ']'])
            .filter(|_| self.open.starts_with(['<', '[']));
        tag.map_or(&self.open, |end| &self.open[..=end])
    }

    /// Allows the replies that `chat` may get.
    pub(crate) fn grammar(&self, chat: &Chat) -> Result<Grammar> {
        let quote = |text: &str| {
            if text.is_empty() {
                String::new()
            } else {
                json!(text).to_string()
            }
        };
        let mut calls = Vec::new();
        for function in chat.tools.iter().map(|tool| &tool["function"]) {
            let name = function["name"].as_str().unwrap_or_default();
            require(!name.is_empty(), "each tool must be a function with a name")?;
            if matches!(&chat.tool_choice, ToolChoice::Named(chosen) if chosen != name) {
                continue;
            }
            let none = json!({"type": "object", "additionalProperties": false});
            let schema = Some(&function["parameters"]).filter(|schema| schema.is_object());
            let arguments = json_rule(schema.unwrap_or(&none), function["strict"] == true);
            calls.push(format!(
                "{} {arguments}",
                quote(&format!("{name}{}", self.middle))
            ));
        }
        require(!calls.is_empty(), "the chosen tool is not among the tools")?;
        let (open, trigger) = (quote(&self.open), quote(self.trigger()));
        let start = match (&chat.tool_choice, &chat.schema) {
            (ToolChoice::Auto, Some(schema)) => {
                format!("{} | {open} calls", json_rule(schema, true))
            }
            (ToolChoice::Auto, None) => {
                let rest = quote(&self.open[self.trigger().len()..]);
                format!("TEXT | head {rest} calls\nhead[lazy]: TEXT {trigger}\nTEXT: /(.|\\n)*/")
            }
            _ => format!("{open} calls"),
        };
        let single = chat.single_call || matches!(chat.tool_choice, ToolChoice::Named(_));
        let between = self.between.as_ref().filter(|_| !single);
        let more = between.map_or(String::new(), |text| format!("({} call)*", quote(text)));
        let (close, calls) = (quote(&self.close), calls.join(" | "));
        Ok(Grammar(format!(
            "start: {start}\ncalls: call {more} {close}\ncall: {calls}"
        )))
    }

    /// The calls in `text`, if it is nothing but whole calls.
    pub(crate) fn parse(&self, text: &str) -> Option<Vec<Call>> {
        let mut rest = text.strip_prefix(&self.open)?;
        let mut calls = Vec::new();
        loop {
            let (name, after) = rest.split_once(&self.middle)?;
            let mut values = serde_json::Deserializer::from_str(after).into_iter::<Value>();
            values.next()?.ok()?;
            let (arguments, after) = after.split_at(values.byte_offset());
            calls.push(Call {
                name: name.into(),
                arguments: arguments.into(),
            });
            if after == self.close {
                return Some(calls);
            }
            rest = after.strip_prefix(self.between.as_ref()?)?;
        }
    }
}

/// For a template without a [`CallFormat`]: rewrites tools, calls and results as plain messages,
/// in the format that most models have seen in training.
pub(crate) fn spell_out(chat: &mut Chat) -> CallFormat {
    let (open, middle, close) = (
        "<tool_call>\n{\"name\": \"",
        "\", \"arguments\": ",
        "}\n</tool_call>",
    );
    let text = |value: &Value| value.as_str().unwrap_or_default().to_string();
    for message in &mut chat.messages {
        let mut content = text(&message["content"]);
        let calls = message
            .as_object_mut()
            .and_then(|fields| fields.remove("tool_calls"));
        for call in calls.iter().filter_map(Value::as_array).flatten() {
            let (name, arguments) = (
                text(&call["function"]["name"]),
                &call["function"]["arguments"],
            );
            content += &format!("\n{open}{name}{middle}{arguments}{close}");
        }
        if message["role"] == "tool" {
            message["role"] = "user".into();
            content = format!("<tool_response>\n{content}\n</tool_response>");
        }
        message["content"] = content.trim_start_matches('\n').into();
    }
    let tools: Vec<String> = chat
        .tools
        .drain(..)
        .map(|tool| tool["function"].to_string())
        .collect();
    let guide = format!(
        "You can call these functions:\n{}\nTo call one, write:\n{open}NAME{middle}{{...}}{close}",
        tools.join("\n")
    );
    // Some templates refuse a system message, so none is made up.
    let first = &mut chat.messages[0]["content"];
    *first = format!("{guide}\n\n{}", text(first)).into();
    CallFormat {
        open: open.into(),
        middle: middle.into(),
        between: Some(format!("{close}\n{open}")),
        close: close.into(),
    }
}
