//! Text to tokens, and tokens to bytes.

use std::collections::HashMap;

use tensorkiln_ir::language::TextConfig;
use tokenizers::EncodeOptions;
use tokenizers::decoders::Decoder;

use crate::{Error, Result};

/// A model's tokenizer, with the rest of its [`TextConfig`].
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    config: TextConfig,
    spelling: Spelling,
    /// The text of each added token, and whether it is a control token.
    added: HashMap<u32, (String, bool)>,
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
    /// Builds the tables, which takes long enough to be worth a thread while a model loads.
    pub fn new(mut config: TextConfig) -> Result<Self> {
        let inner =
            tokenizers::from_json(&std::mem::take(&mut config.tokenizer)).map_err(broken)?;
        let decoders = match inner.get_decoder() {
            Some(Decoder::Sequence(decoders)) => decoders.first(),
            other => other,
        };
        let spelling = match decoders {
            Some(Decoder::ByteLevel(_)) => Spelling::ByteLevel,
            Some(Decoder::WordPiece(_)) => Spelling::WordPiece,
            _ => Spelling::SentencePiece,
        };
        let added = inner.get_added_vocabulary().get_added_tokens_decoder();
        let added: HashMap<_, _> = added
            .map(|(id, token)| (id, (token.content, token.special)))
            .collect();
        let controls = added.values().filter(|(_, control)| *control);
        let mut controls: Vec<String> = controls.map(|(text, _)| text.clone()).collect();
        controls.sort_unstable();
        controls.dedup_by(|longer, shorter| longer.starts_with(shorter.as_str()));
        Ok(Tokenizer {
            inner,
            config,
            spelling,
            added,
            controls,
        })
    }

    /// The settings that came with it. Their `tokenizer` has been used up.
    pub fn config(&self) -> &TextConfig {
        &self.config
    }

    /// The tokens of `text`. With `special`, those that the model expects around it are added.
    pub fn encode(&self, text: &str, special: bool) -> Result<Vec<u32>> {
        let options = EncodeOptions::default().with_add_special_tokens(special);
        let encodings = self.inner.encode(text, &options).wait().map_err(broken)?;
        Ok(encodings
            .iter()
            .flat_map(|encoding| encoding.ids())
            .copied()
            .collect())
    }

    /// The text of `tokens`, without control tokens.
    pub fn decode(&self, tokens: &[u32]) -> String {
        let shown = tokens.iter().filter(|&&id| !self.is_control(id));
        let bytes: Vec<u8> = shown.flat_map(|&id| self.bytes(id)).collect();
        String::from_utf8_lossy(&bytes).into()
    }

    /// The token that the vocabulary spells like this.
    pub fn id(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    /// A token's bytes, which need not be whole characters. An unknown id has none.
    pub fn bytes(&self, id: u32) -> Vec<u8> {
        let token = self.inner.id_to_token(id).unwrap_or_default();
        match (self.added.get(&id), self.spelling) {
            (Some((text, true)), _) | (Some((text, _)), Spelling::ByteLevel) => text.clone().into(),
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
        self.added.get(&id).is_some_and(|&(_, control)| control)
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

/// Byte-level BPE writes the bytes that Latin-1 does not print, in order, from U+0100.
fn byte_of(letter: char) -> u8 {
    match letter as u32 {
        code @ 0x100..=0x120 => (code - 0x100) as u8,
        code @ 0x121..=0x142 => (code - 0x121 + 0x7f) as u8,
        0x143 => 0xad,
        code => code as u8,
    }
}

fn broken(error: tokenizers::Error) -> Error {
    Error::Tokenizer(error.to_string())
}
