//! Describes a tokenizer in GGUF metadata.

use ahash::AHashMap;
use serde_json::Value;
use tensorkiln_ir::language::TextConfig;

use super::splits::{DIGIT, FAMILIES};
use super::{BYTE, CONTROL, NORMAL, UNUSED, USER_DEFINED};
use super::{added, frame_of, items, members, token_id};
use crate::gguf::{Field, Metadata};
use crate::{Error, Result};

/// Adds `text` to `metadata`, with the vocabulary padded to the `rows` of the model's embeddings.
pub fn to_gguf(text: &TextConfig, rows: usize, metadata: &mut Metadata) -> Result<()> {
    let tokenizer: Value = serde_json::from_str(&text.tokenizer)
        .map_err(|error| Error::Invalid(format!("the tokenizer is not JSON: {error}")))?;
    let model = &tokenizer["model"];
    let (texts, merges) = match &text.merges {
        Some(bpe) => (bpe.tokens.clone(), &bpe.merges[..]),
        None => (super::tokens(&tokenizer)?, &[][..]),
    };
    let (mut tokens, mut types) = typed(&tokenizer, &texts, rows);
    let normalizers = members(&tokenizer["normalizer"], "normalizers");
    let normalizer = |kind: &str| normalizers.iter().find(|step| step["type"] == kind);
    let [first, last] = frame_of(&tokenizer);
    let unknown = model["unk_token"].as_str();

    let kind = if model["longest_match"] == true {
        for (token, _) in tokens
            .iter_mut()
            .zip(&types)
            .filter(|(_, kind)| **kind == NORMAL)
        {
            *token = super::rwkv::to_escaped(token);
        }
        "rwkv"
    } else if text.merges.is_some() && model["byte_level"] == true {
        let text = |id: u32| texts.get(id as usize).map_or("", String::as_str);
        let merges = merges
            .iter()
            .map(|&[left, right, _]| [left, right].map(text));
        set(
            metadata,
            "pre",
            family(&tokenizer, normalizer("NFC").is_some())?,
        );
        set(
            metadata,
            "merges",
            merges.map(|pair| pair.join(" ")).collect::<Vec<_>>(),
        );
        "gpt2"
    } else if text.merges.is_some() {
        // A piece's score need only give its place in the order of merges.
        let ranks = merges.iter().enumerate().rev();
        let ranks: AHashMap<_, _> = ranks.map(|(rank, &[.., both])| (both, rank)).collect();
        let score = |id| ranks.get(&id).map_or(-1e9, |&rank| -(rank as f32));
        set(
            metadata,
            "scores",
            Vec::from_iter((0..rows as u32).map(score)),
        );
        let scheme = tokenizer["piece_normalizer"]["prepend"].as_str();
        let prefix = normalizer("Prepend").is_some() || matches!(scheme, Some("always" | "first"));
        set(metadata, "add_space_prefix", prefix);
        for (token, kind) in tokens.iter_mut().zip(&mut types) {
            if *kind == USER_DEFINED {
                *token = token.replace('▁', " ");
            } else if token.len() == 6 && token.starts_with("<0x") && token.ends_with('>') {
                *kind = BYTE;
            }
        }
        "llama"
    } else if let (Some("WordPiece"), Some(bert)) =
        (model["type"].as_str(), normalizer("BertNormalizer"))
    {
        let ordinary = tokens
            .iter_mut()
            .zip(&types)
            .filter(|(_, kind)| **kind == NORMAL);
        for (token, _) in ordinary {
            *token = token
                .strip_prefix("##")
                .map_or(format!("▁{token}"), String::from);
        }
        set(metadata, "normalizer.lowercase", bert["lowercase"] == true);
        if let Some(strip) = bert["strip_accents"].as_bool() {
            set(metadata, "normalizer.strip_accents", strip);
        }
        set(metadata, "token_type_count", 2u32);
        set(metadata, "seperator_token_id", last.unwrap_or_default());
        "bert"
    } else {
        let kind = &model["type"];
        return Err(Error::Unsupported(format!(
            "writing this {kind} tokenizer to a GGUF"
        )));
    };
    set(metadata, "model", kind.to_string());
    set(metadata, "tokens", tokens);
    set(metadata, "token_type", types);
    set(metadata, "add_bos_token", first.is_some());
    set(metadata, "add_eos_token", last.is_some() && kind != "bert");

    let mut stops = text
        .stops
        .iter()
        .copied()
        .filter(|&stop| Some(stop) != text.eos);
    let roles = [
        ("bos", first.or(text.bos)),
        ("eos", text.eos),
        ("eot", stops.next_back()),
        ("eom", stops.next_back()),
        (
            "unknown",
            unknown.and_then(|token| added(&tokenizer, token)),
        ),
    ];
    for (role, id) in roles {
        if let Some(id) = id {
            set(metadata, &format!("{role}_token_id"), id);
        }
    }
    for (key, template) in [("", &text.template), (".tool_use", &text.tool_template)] {
        if let Some(template) = template {
            metadata.set(&format!("tokenizer.chat_template{key}"), template.clone());
        }
    }
    if let Some(sampling) = text.sampling {
        metadata.set("general.sampling.temp", sampling.temperature);
        metadata.set("general.sampling.top_k", sampling.top_k as i32);
        metadata.set("general.sampling.top_p", sampling.top_p);
        metadata.set("general.sampling.min_p", sampling.min_p);
        metadata.set(
            "general.sampling.penalty_repeat",
            sampling.repetition_penalty,
        );
    }
    Ok(())
}

fn set<T: Field>(metadata: &mut Metadata, key: &str, value: T) {
    metadata.set(&format!("tokenizer.ggml.{key}"), value);
}

/// The text and the type of each id below `rows`.
fn typed(tokenizer: &Value, texts: &[String], rows: usize) -> (Vec<String>, Vec<i32>) {
    let entry = |id| match texts.get(id).filter(|text: &&String| !text.is_empty()) {
        Some(text) => (text.clone(), NORMAL),
        None => (format!("[PAD{id}]"), UNUSED),
    };
    let (tokens, mut types): (_, Vec<i32>) = (0..rows).map(entry).unzip();
    for token in items(&tokenizer["added_tokens"]) {
        if let Some(kind) = token_id(&token["id"]).and_then(|id| types.get_mut(id as usize)) {
            *kind = if token["special"] == true {
                CONTROL
            } else {
                USER_DEFINED
            };
        }
    }
    (tokens, types)
}

/// The name of the family that cuts text as `tokenizer` does.
fn family(tokenizer: &Value, composed: bool) -> Result<String> {
    let steps = members(&tokenizer["pre_tokenizer"], "pretokenizers").iter();
    let patterns = steps.map(|step| match step["individual_digits"] == true {
        true => DIGIT,
        false => step["pattern"]["Regex"]["pattern"]
            .as_str()
            .unwrap_or_default(),
    });
    let patterns: Vec<&str> = patterns.collect();
    let whole_words = tokenizer["model"]["ignore_merges"] == true;
    let plain = tokenizer["piece_normalizer"].is_null();
    let alike = FAMILIES
        .iter()
        .filter(|family| plain && family.patterns == patterns);
    alike
        .min_by_key(|family| {
            (
                family.composed != composed,
                family.whole_words != whole_words,
            )
        })
        .and_then(|family| family.names.split(' ').next().map(String::from))
        .ok_or_else(|| Error::Unsupported("writing this pre-tokenizer to a GGUF".into()))
}
