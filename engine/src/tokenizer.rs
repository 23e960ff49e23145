//! Text to tokens, and tokens to bytes.

use ahash::AHashMap;
use rayon::prelude::*;
use serde_json::{Map, Value};
use tensorkiln_ir::language::{TextConfig, byte_of};
use tokenizers::EncodeOptions;
use tokenizers::decoders::Decoder;

use crate::bpe::Bpe;
use crate::{Error, Result};

/// A model's tokenizer, with the rest of its [`TextConfig`].
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    bpe: Option<Bpe>,
    config: TextConfig,
    spelling: Spelling,
    /// Whether each added token is a control token.
    added: AHashMap<u32, bool>,
    /// The ids of the added tokens, by those that `inner` has for them.
    renumbered: AHashMap<u32, u32>,
    /// The texts of the control tokens, sorted, but for those that begin with another.
    controls: Vec<String>,
}

/// How a vocabulary writes the bytes of its tokens.
#[derive(Clone, Copy, PartialEq)]
enum Spelling {
    ByteLevel,
    WordPiece,
    SentencePiece,
}

impl Tokenizer {
    /// Builds the tables, which is worth a thread of its own while a model loads.
    pub fn new(mut config: TextConfig) -> Result<Self> {
        let (mut json, mut bpe) = (std::mem::take(&mut config.tokenizer), None);
        let mut parts: Map<_, _> = serde_json::from_str(&json).map_err(broken)?;
        check_vocabulary(&parts, json.len())?;
        if let Some(merges) = config.merges.take() {
            bpe = Some(Bpe::new(
                merges,
                parts.entry("model").or_insert(Value::Null),
            ));
            json = Value::from(parts).to_string();
        }
        let inner = tokenizers::from_json(&json).map_err(broken)?;
        let decoders = match inner.get_decoder() {
            Some(Decoder::Sequence(decoders)) => decoders.first(),
            other => other,
        };
        let spelling = match decoders {
            Some(Decoder::ByteLevel(_)) => Spelling::ByteLevel,
            Some(Decoder::WordPiece(_)) => Spelling::WordPiece,
            _ => Spelling::SentencePiece,
        };
        let (mut added, mut renumbered, mut controls) = (AHashMap::new(), AHashMap::new(), vec![]);
        for (inner_id, token) in inner.get_added_vocabulary().get_added_tokens_decoder() {
            let id = bpe
                .as_ref()
                .map_or(Some(&inner_id), |bpe| bpe.ids.get(&token.content));
            let id = *id.ok_or_else(|| broken(format!("{:?} has no id", token.content)))?;
            added.insert(id, token.special);
            renumbered.insert(inner_id, id);
            controls.extend(token.special.then_some(token.content));
        }
        controls.sort_unstable();
        controls.dedup_by(|longer, shorter| longer.starts_with(shorter.as_str()));
        Ok(Tokenizer {
            inner,
            bpe,
            renumbered,
            config,
            spelling,
            added,
            controls,
        })
    }

    /// The settings that came with it. Their `tokenizer` and `merges` have been used up.
    pub fn config(&self) -> &TextConfig {
        &self.config
    }

    /// The tokens of `text`. With `special`, those that the model expects around it are added.
    pub fn encode(&self, text: &str, special: bool) -> Result<Vec<u32>> {
        let frame = self.inner.get_post_processor().single();
        let [before, after] = [&frame.prefix, &frame.suffix].map(|tokens| {
            tokens
                .iter()
                .filter(move |_| special)
                .map(|(token, _)| token.id())
        });
        let mut ids: Vec<u32> = before.collect();
        for encoding in self
            .inner
            .encode(text, &EncodeOptions::no_specials())
            .wait()
            .map_err(broken)?
        {
            match &self.bpe {
                Some(bpe) => bpe.encode(encoding.ids(), &self.renumbered, &mut ids),
                None => ids.extend(encoding.ids()),
            }
        }
        ids.extend(after);
        Ok(ids)
    }

    /// The same for each of many texts, on rayon's threads.
    pub fn encode_all(&self, texts: &[String], special: bool) -> Result<Vec<Vec<u32>>> {
        let encode = |text: &String| self.encode(text, special);
        texts.par_iter().map(encode).collect()
    }

    /// The text of `tokens`, without control tokens.
    pub fn decode(&self, tokens: &[u32]) -> String {
        let shown = tokens.iter().filter(|&&id| !self.is_control(id));
        let bytes: Vec<u8> = shown.flat_map(|&id| self.bytes(id)).collect();
        String::from_utf8_lossy(&bytes).into()
    }

    /// The token that the vocabulary spells like this.
    pub fn id(&self, token: &str) -> Option<u32> {
        match &self.bpe {
            Some(bpe) => bpe.ids.get(token).copied(),
            None => self.inner.token_to_id(token),
        }
    }

    /// A token's bytes, which need not be whole characters. An unknown id has none.
    pub fn bytes(&self, id: u32) -> Vec<u8> {
        let token = match &self.bpe {
            Some(bpe) => bpe.tokens.get(id as usize).cloned(),
            None => self.inner.id_to_token(id),
        };
        let Some(token) = token else {
            return Vec::new();
        };
        match (self.added.get(&id), self.spelling) {
            (Some(true), _) | (Some(_), Spelling::ByteLevel) => token.into(),
            (_, Spelling::ByteLevel) => token.chars().map(byte_of).collect(),
            (_, Spelling::WordPiece) => token
                .strip_prefix("##")
                .map_or(format!(" {token}"), String::from)
                .into(),
            (_, Spelling::SentencePiece) => {
                let digits = token
                    .strip_prefix("<0x")
                    .and_then(|rest| rest.strip_suffix('>'));
                let byte = digits.and_then(|digits| u8::from_str_radix(digits, 16).ok());
                byte.map_or_else(|| token.replace('▁', " ").into(), |byte| vec![byte])
            }
        }
    }

    /// Whether a token gives a prompt its structure, and is no part of its text.
    pub fn is_control(&self, id: u32) -> bool {
        self.added.get(&id) == Some(&true)
    }

    /// `text`, changed so that [`encode`](Self::encode) finds no control token in it.
    pub fn escape(&self, text: &str) -> String {
        let mut escaped = String::with_capacity(text.len());
        for (at, letter) in text.char_indices() {
            escaped.push(letter);
            let rest = &text[at..];
            let before = self
                .controls
                .partition_point(|control| control.as_str() <= rest);
            if self.controls[..before]
                .last()
                .is_some_and(|control| rest.starts_with(control))
            {
                escaped.push_str(TextConfig::BREAK);
            }
        }
        escaped
    }

    /// Whether the first word of a text has a space before it that was never written.
    pub(crate) fn adds_space(&self) -> bool {
        self.spelling != Spelling::ByteLevel
    }

    /// A token's bytes as text, with U+FFFD for part of a character.
    pub fn text(&self, id: u32) -> String {
        String::from_utf8_lossy(&self.bytes(id)).into()
    }
}

/// The library makes a table as long as the largest id. No vocabulary has more tokens than its text
/// has `bytes`.
fn check_vocabulary(parts: &Map<String, Value>, bytes: usize) -> Result<()> {
    let vocabulary = parts.get("model").and_then(|m| m["vocab"].as_object());
    let mut entries = vocabulary.into_iter().flatten();
    match entries.find(|(_, id)| id.as_u64() > Some(bytes as u64)) {
        Some((text, id)) => Err(broken(format!("the token {text:?} has the id {id}"))),
        None => Ok(()),
    }
}

fn broken(error: impl ToString) -> Error {
    Error::Tokenizer(error.to_string())
}
