//! A model's [`TextConfig`], from a Hugging Face folder or from GGUF metadata, and back.
//!
//! Every kind of vocabulary becomes a `tokenizer.json`, with the tables of BPE kept beside it.

mod read;
pub(crate) mod rwkv;
mod splits;
mod write;

use std::io::ErrorKind;
use std::path::Path;

use ahash::AHashMap;
use serde_json::{Value, json};
use tensorkiln_ir::language::{Merges, Sampling, TextConfig};

use crate::{Error, Result};
pub use read::from_gguf;
pub use write::to_gguf;

// GGUF's types of token.
const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const UNUSED: i32 = 5;
const BYTE: i32 = 6;

/// Ids from here on are taken for damage. The largest vocabularies have a quarter of a million.
const MOST_TOKENS: u32 = 1 << 22;

/// Tokens that end a turn wherever they occur. Many files declare only the end of a document.
const ENDS: [&str; 13] = [
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<end_of_turn>",
    "<turn|>",
    "<eos>",
    "<|END_OF_TURN_TOKEN|>",
];

/// The text settings in a Hugging Face folder, if it has a `tokenizer.json` or RWKV's vocabulary.
pub fn from_folder(folder: &Path, context: usize) -> Result<Option<TextConfig>> {
    let mut tokenizer = read_json(folder, "tokenizer.json")?;
    if tokenizer.is_null() {
        let Some(file) = read_text(folder, rwkv::FILE)? else {
            return Ok(None);
        };
        let damaged =
            |line| Error::file(&folder.join(rwkv::FILE), format!("line {line} is damaged"));
        return from_gguf(&rwkv::metadata(&file).map_err(damaged)?, context);
    }
    tk_convert::canonicalize_value(&mut tokenizer)
        .map_err(|error| Error::file(&folder.join("tokenizer.json"), error))?;
    let merges = take_merges(&mut tokenizer)?;
    let settings = read_json(folder, "tokenizer_config.json")?;
    let roles = read_json(folder, "special_tokens_map.json")?;
    let generation = read_json(folder, "generation_config.json")?;
    let model = read_json(folder, "config.json")?;

    let declared = |role: &str| {
        let values = [&generation, &model].map(|file| &file[format!("{role}_id")]);
        let ids = values.map(|value| value.as_array().cloned().unwrap_or(vec![value.clone()]));
        ids.into_iter().flatten().filter_map(|id| token_id(&id))
    };
    let named = |role: &str| {
        let [first, second] = [&settings[role], &roles[role]]
            .map(|token| token.as_str().or(token["content"].as_str()));
        let id = first.or(second).and_then(|text| added(&tokenizer, text));
        id.or(declared(role).next())
    };
    let template = |name: &str| {
        let mut listed = items(&settings["chat_template"]).iter();
        let entry = listed.find(|entry| entry["name"] == name)?;
        entry["template"].as_str().map(String::from)
    };
    let number = |key: &str| generation[key].as_f64();
    let config = TextConfig {
        merges,
        template: read_text(folder, "chat_template.jinja")?
            .or(settings["chat_template"].as_str().map(String::from))
            .or(template("default")),
        tool_template: template("tool_use"),
        bos: named("bos_token"),
        eos: named("eos_token"),
        stops: declared("eos_token").collect(),
        context,
        sampling: sampling(
            [
                "temperature",
                "top_k",
                "top_p",
                "min_p",
                "repetition_penalty",
            ]
            .map(number),
        ),
        ..TextConfig::default()
    };
    if settings["add_bos_token"] == true && frame_of(&tokenizer) == [None; 2] {
        tokenizer["post_processor"] = frame(config.bos, None);
    }
    Ok(Some(finish(tokenizer, config)))
}

/// Moves the tables out of a BPE model that spells words by their bytes, or falls back to them.
fn take_merges(tokenizer: &mut Value) -> Result<Option<Merges>> {
    let model = &tokenizer["model"];
    let affix = |key: &str| model[key].as_str().is_some_and(|text| !text.is_empty());
    let bytes = model["byte_level"] == true || model["byte_fallback"] == true;
    if model["type"] != "BPE"
        || !bytes
        || affix("continuing_subword_prefix")
        || affix("end_of_word_suffix")
    {
        return Ok(None);
    }
    let pairs = items(&model["merges"]).iter();
    let pairs = pairs.map(|pair| [0, 1].map(|side| pair[side].as_str().unwrap_or_default()));
    let merges = resolve(tokens(tokenizer)?, pairs)?;
    (tokenizer["model"]["vocab"], tokenizer["model"]["merges"]) = (Value::Null, Value::Null);
    Ok(Some(merges))
}

/// The text of each id in a `tokenizer.json`, which is empty where there is a gap.
fn tokens(tokenizer: &Value) -> Result<Vec<String>> {
    let ordinary = tokenizer["model"]["vocab"]
        .as_object()
        .into_iter()
        .flatten();
    let added = items(&tokenizer["added_tokens"]).iter();
    let added = added.map(|token| (token["content"].as_str().unwrap_or_default(), &token["id"]));
    let mut tokens = Vec::new();
    for (text, id) in ordinary.map(|(text, id)| (text.as_str(), id)).chain(added) {
        let wrong = || Error::Invalid(format!("the token {text:?} has the id {id}"));
        let id = token_id(id)
            .filter(|&id| id < MOST_TOKENS)
            .ok_or_else(wrong)? as usize;
        tokens.resize(tokens.len().max(id + 1), String::new());
        tokens[id] = text.into();
    }
    Ok(tokens)
}

/// The tables of BPE, given the texts of its tokens and of the pairs that it joins.
fn resolve<'a>(tokens: Vec<String>, pairs: impl Iterator<Item = [&'a str; 2]>) -> Result<Merges> {
    let ids: AHashMap<&str, u32> = tokens.iter().map(String::as_str).zip(0..).collect();
    let merge = |pair @ [left, right]: [&str; 2]| match [left, right, &pair.concat()]
        .map(|text| ids.get(text))
    {
        [Some(&left), Some(&right), Some(&both)] => Ok([left, right, both]),
        _ => Err(Error::Invalid(format!(
            "the merge {pair:?} is not in the vocabulary"
        ))),
    };
    let merges = pairs.map(merge).collect::<Result<_>>()?;
    Ok(Merges { tokens, merges })
}

/// Puts `tokenizer` into `config`, with the changes that every tokenizer needs.
fn finish(mut tokenizer: Value, mut config: TextConfig) -> TextConfig {
    // In gpt-oss, `<|end|>` closes one message of several in a turn.
    let many_messages = added(&tokenizer, "<|return|>").is_some();
    let ends = ENDS
        .iter()
        .filter(|&&end| end != "<|end|>" || !many_messages);
    let ends = ends.filter_map(|end| added(&tokenizer, end));
    config.stops.extend(ends.chain(config.eos));
    config.stops.sort_unstable();
    config.stops.dedup();

    // A break must still be there when control tokens are looked for.
    let tokens = tokenizer["added_tokens"]
        .as_array_mut()
        .into_iter()
        .flatten();
    for token in tokens.filter(|token| token["special"] == true) {
        token["normalized"] = false.into();
    }
    let mut normalizers = vec![replace(TextConfig::BREAK, "")];
    normalizers.extend_from_slice(members(&tokenizer["normalizer"], "normalizers"));
    tokenizer["normalizer"] = json!({"type": "Sequence", "normalizers": normalizers});
    // Text that is too long is refused, never cut.
    tokenizer["truncation"] = Value::Null;
    tokenizer["padding"] = Value::Null;
    config.tokenizer = tokenizer.to_string();
    config
}

/// The advice on sampling, given in the order of its fields, if there is any.
fn sampling(values: [Option<f64>; 5]) -> Option<Sampling> {
    let [temperature, top_k, top_p, min_p, penalty] = values.map(|value| Some(value? as f32));
    let plain = Sampling::default();
    (values != [None; 5]).then_some(Sampling {
        temperature: temperature.unwrap_or(plain.temperature),
        top_k: top_k.map_or(plain.top_k, |count| count as usize),
        top_p: top_p.unwrap_or(plain.top_p),
        min_p: min_p.unwrap_or(plain.min_p),
        repetition_penalty: penalty.unwrap_or(plain.repetition_penalty),
    })
}

/// A post-processor that puts these tokens around the text.
fn frame(before: Option<u32>, after: Option<u32>) -> Value {
    let token = |id: Option<u32>| id.map(|id| json!({"ids": [id]}));
    let pieces = [token(before), Some(json!({"seq": "A"})), token(after)];
    let single: Vec<Value> = pieces.into_iter().flatten().collect();
    let pair = [&single[..], &[json!({"seq": "B"})]].concat();
    json!({"type": "TemplateProcessing", "single": single, "pair": pair})
}

/// The tokens that `tokenizer` puts before and after the text.
fn frame_of(tokenizer: &Value) -> [Option<u32>; 2] {
    let pieces = items(&tokenizer["post_processor"]["single"]);
    [pieces.first(), pieces.last()].map(|piece| token_id(&piece?["ids"][0]))
}

fn replace(text: &str, with: &str) -> Value {
    json!({"type": "Replace", "pattern": {"String": text}, "content": with})
}

/// The id of the added token with this text.
fn added(tokenizer: &Value, text: &str) -> Option<u32> {
    let mut tokens = items(&tokenizer["added_tokens"]).iter();
    token_id(&tokens.find(|token| token["content"] == text)?["id"])
}

fn token_id(value: &Value) -> Option<u32> {
    value.as_u64()?.try_into().ok()
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The steps of a component, which is absent, one step, or a sequence that lists them under `key`.
fn members<'a>(component: &'a Value, key: &str) -> &'a [Value] {
    match component["type"].as_str() {
        Some("Sequence") | None => items(&component[key]),
        Some(_) => std::slice::from_ref(component),
    }
}

fn read_text(folder: &Path, name: &str) -> Result<Option<String>> {
    let path = folder.join(name);
    match std::fs::read_to_string(&path) {
        Ok(text) => Ok(Some(text.trim_start_matches('\u{feff}').into())),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(Error::file(&path, error)),
    }
}

/// The content of a file, or null if there is no such file.
fn read_json(folder: &Path, name: &str) -> Result<Value> {
    let Some(text) = read_text(folder, name)? else {
        return Ok(Value::Null);
    };
    serde_json::from_str(&text).map_err(|error| Error::file(&folder.join(name), error))
}
