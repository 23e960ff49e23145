//! Replies that follow a grammar, through llguidance.

use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};

use crate::{Error, Result, Tokenizer};

/// A grammar in llguidance's dialect of Lark.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Grammar(pub String);

impl Grammar {
    /// JSON that follows `schema`. A keyword that cannot be enforced gets the request refused.
    pub fn json(schema: &Value) -> Self {
        Grammar(format!("start: {}", json_rule(schema, true)))
    }

    pub(crate) fn matcher(&self, factory: &ParserFactory) -> Result<Matcher> {
        let parser = factory.create_parser(TopLevelGrammar::from_lark(self.0.clone()));
        let mut matcher = Matcher::new(Ok(parser.map_err(refused)?));
        matcher.compute_mask_or_eos().map_err(refused)?;
        Ok(matcher)
    }
}

/// The Lark for JSON that follows `schema`. Unless `strict`, unsupported keywords are skipped.
pub(crate) fn json_rule(schema: &Value, strict: bool) -> String {
    let mut schema = match schema {
        Value::Object(_) => schema.clone(),
        other => json!({"allOf": [other]}),
    };
    // Given free white space, a model that is at a loss writes it until the context is full.
    schema["x-guidance"] = json!({
        "whitespace_flexible": false, "item_separator": ", ", "key_separator": ": ",
        "lenient": !strict, "coerce_one_of": !strict,
    });
    format!("%json {schema}")
}

/// What compiles grammars for this tokenizer and this many logits.
pub(crate) fn factory(tokenizer: &Tokenizer, vocabulary: usize) -> Result<ParserFactory> {
    let stops = tokenizer.config().stops.iter().copied();
    let stops: Vec<u32> = stops.filter(|&stop| (stop as usize) < vocabulary).collect();
    let none = || Error::Request("a grammar needs a model that has an end token".into());
    let info = TokRxInfo::new(vocabulary as u32, *stops.first().ok_or_else(none)?);
    // Other control tokens count as their text, since some models open a tool call with one.
    let word = |id| {
        let marker = stops.contains(&id).then_some(TokTrie::SPECIAL_TOKEN_MARKER);
        marker.into_iter().chain(tokenizer.bytes(id)).collect()
    };
    let words: Vec<Vec<u8>> = (0..vocabulary as u32).map(word).collect();
    let trie = TokTrie::from(&info, &words).with_eos_tokens(&stops);
    let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
    let mut factory = ParserFactory::new_simple(&environment).map_err(refused)?;
    factory.quiet();
    Ok(factory)
}

pub(crate) fn refused(error: impl ToString) -> Error {
    // The lines after the first repeat the grammar.
    let reason = error.to_string();
    let reason = reason.lines().next().unwrap_or_default();
    Error::Request(format!(
        "the schema or grammar cannot be followed: {reason}"
    ))
}
