//! Rebuilds a tokenizer from GGUF metadata.

use ahash::AHashSet;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tensorkiln_ir::language::{Merges, TextConfig};

use super::splits::FAMILIES;
use super::{
    CONTROL, NORMAL, UNKNOWN, UNUSED, USER_DEFINED, finish, frame, replace, resolve, rwkv, sampling,
};
use crate::gguf::{Field, Metadata};
use crate::{Error, Result};

/// No real piece is longer, and the time to find a piece's merges is the square of its length.
const LONGEST_PIECE: usize = 512;

/// The text settings in a GGUF's metadata, if it has a vocabulary.
pub fn from_gguf(metadata: &Metadata, context: usize) -> Result<Option<TextConfig>> {
    let kind: Option<String> = metadata.get("tokenizer.ggml.model")?;
    let Some(kind) = kind.filter(|kind| kind != "none" && kind != "no_vocab") else {
        return Ok(None);
    };
    let vocabulary = Vocabulary::new(metadata)?;
    let (mut tokenizer, merges) = match kind.as_str() {
        "gpt2" => (vocabulary.byte_level()?, Some(vocabulary.merges()?)),
        "llama" => (
            vocabulary.sentence_piece(true)?,
            Some(vocabulary.merges_by_score()?),
        ),
        "gemma4" => (
            vocabulary.sentence_piece(false)?,
            Some(vocabulary.merges()?),
        ),
        "rwkv" => vocabulary.longest_match()?,
        "bert" => (vocabulary.word_piece()?, None),
        "t5" => (vocabulary.unigram()?, None),
        _ => return Err(Error::Unsupported(format!("the tokenizer `{kind}`"))),
    };
    tokenizer["version"] = "2.0".into();
    tokenizer["added_tokens"] = vocabulary.added()?;

    let id = |role| vocabulary.id(role);
    let advice = |key| metadata.get(&format!("general.sampling.{key}"));
    let [temperature, top_k, top_p, min_p, penalty] =
        ["temp", "top_k", "top_p", "min_p", "penalty_repeat"].map(advice);
    let template: Option<String> = metadata.get("tokenizer.chat_template")?;
    let config = TextConfig {
        merges,
        template: template.map(|text| {
            if text == "rwkv-world" {
                rwkv::TEMPLATE.into()
            } else {
                text
            }
        }),
        tool_template: metadata.get("tokenizer.chat_template.tool_use")?,
        bos: id("bos")?,
        eos: id("eos")?,
        stops: id("eot")?.into_iter().chain(id("eom")?).collect(),
        context,
        sampling: sampling([temperature?, top_k?, top_p?, min_p?, penalty?]),
        ..TextConfig::default()
    };
    Ok(Some(finish(tokenizer, config)))
}

struct Vocabulary<'a> {
    metadata: &'a Metadata,
    tokens: Vec<String>,
    types: Vec<i32>,
}

impl<'a> Vocabulary<'a> {
    fn new(metadata: &'a Metadata) -> Result<Self> {
        let tokens = metadata.require("tokenizer.ggml.tokens")?;
        let mut vocabulary = Vocabulary {
            metadata,
            tokens,
            types: Vec::new(),
        };
        vocabulary.types = vocabulary.per_token("token_type", NORMAL)?;
        Ok(vocabulary)
    }

    fn get<T: Field>(&self, key: &str) -> Result<Option<T>> {
        self.metadata.get(&format!("tokenizer.ggml.{key}"))
    }

    fn per_token<T: Field + Clone>(&self, key: &str, default: T) -> Result<Vec<T>> {
        let count = self.tokens.len();
        let values = self.get(key)?.unwrap_or_else(|| vec![default; count]);
        if values.len() < count {
            let found = values.len();
            let reason = format!("the vocabulary has {count} tokens, but {found} of `{key}`");
            return Err(Error::Invalid(reason));
        }
        Ok(values)
    }

    /// The token with this role. Files say "none" with an id that is out of range.
    fn id(&self, role: &str) -> Result<Option<u32>> {
        let id: Option<i64> = self.get(&format!("{role}_token_id"))?;
        let known = 0..self.tokens.len() as i64;
        Ok(id.filter(|id| known.contains(id)).map(|id| id as u32))
    }

    fn unknown(&self, default: u32) -> Result<Option<&String>> {
        Ok(self
            .tokens
            .get(self.id("unknown")?.unwrap_or(default) as usize))
    }

    /// The post-processor, given whether this kind adds BOS and EOS where the file does not say.
    fn frame(&self, bos: bool, eos: bool) -> Result<Value> {
        let token = |role: &str, default: bool| -> Result<Option<u32>> {
            let wanted = self.get(&format!("add_{role}_token"))?.unwrap_or(default);
            Ok(self.id(role)?.filter(|_| wanted))
        };
        Ok(frame(token("bos", bos)?, token("eos", eos)?))
    }

    /// The tokens that are found in the text before it is cut into words.
    fn added(&self) -> Result<Value> {
        // GGUF has no place for it, but Phi-3's markers take the white space that follows them.
        let name: Option<String> = self.metadata.get("general.name")?;
        let phi3 = name.is_some_and(|name| name.to_lowercase().replace('-', "").contains("phi3"));
        let tokens = self.tokens.iter().zip(&self.types).enumerate();
        let added = tokens.filter(|(_, (_, kind))| [UNKNOWN, CONTROL, USER_DEFINED].contains(kind));
        let entries = added.map(|(id, (text, &kind))| {
            let strips = phi3 && !["<unk>", "<s>", "<|endoftext|>"].contains(&text.as_str());
            json!({
                "id": id, "content": text, "special": kind != USER_DEFINED, "rstrip": strips,
                "lstrip": false, "single_word": false, "normalized": false, "control": false,
            })
        });
        Ok(entries.collect())
    }

    fn merges(&self) -> Result<Merges> {
        let merges: Vec<String> = self.metadata.require("tokenizer.ggml.merges")?;
        let pairs = merges.iter().map(|merge| {
            // The first token may itself be a space.
            let gap = merge.bytes().skip(1).position(|byte| byte == b' ');
            gap.map_or([merge, ""], |at| [&merge[..=at], &merge[at + 2..]])
        });
        resolve(self.tokens.clone(), pairs)
    }

    /// SentencePiece joins the neighbours that make the piece with the best score. That is BPE,
    /// with a merge for each way to cut a piece in two.
    fn merges_by_score(&self) -> Result<Merges> {
        let scores = self.per_token("scores", 0f32)?;
        let entries = self.tokens.iter().zip(&self.types).zip(scores);
        let pieces: Vec<(&str, f32)> = entries
            .filter(|((text, kind), _)| **kind == NORMAL && text.len() <= LONGEST_PIECE)
            .map(|((text, _), score)| (text.as_str(), score))
            .collect();
        let known: AHashSet<&str> = pieces.iter().map(|&(piece, _)| piece).collect();
        let mut merges = Vec::new();
        for (piece, score) in pieces {
            let cuts = piece
                .char_indices()
                .skip(1)
                .map(|(at, _)| piece.split_at(at));
            let cuts = cuts.filter(|(a, b)| known.contains(a) && known.contains(b));
            merges.extend(cuts.map(|(left, right)| (score, left, right)));
        }
        // Runs of spaces share a score, and grow from the left.
        merges.sort_by(|a, b| b.0.total_cmp(&a.0).then(b.1.len().cmp(&a.1.len())));
        resolve(self.tokens.clone(), merges.iter().map(|&(_, a, b)| [a, b]))
    }

    fn byte_level(&self) -> Result<Value> {
        let name = self.get::<String>("pre")?.filter(|name| name != "default");
        let unnamed = "this GGUF does not name its pre-tokenizer: convert the model again";
        let name = name.ok_or_else(|| Error::Invalid(unnamed.into()))?;
        let mut families = FAMILIES.iter();
        let family = families
            .find(|family| family.names.split(' ').any(|known| known == name))
            .ok_or_else(|| Error::Unsupported(format!("the pre-tokenizer `{name}`")))?;
        let split = |pattern| {
            let pattern = json!({"Regex": {"pattern": pattern, "syntax": "fancy_regex"}});
            json!({"type": "Split", "pattern": pattern, "behavior": "Isolated"})
        };
        let splits: Value = family.patterns.iter().map(split).collect();
        let composed = self.get("normalizer.nfc")?.unwrap_or(family.composed);
        Ok(json!({
            "normalizer": composed.then(|| json!({"type": "NFC"})),
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": splits},
            "post_processor": self.frame(family.bos, false)?,
            "decoder": {"type": "ByteLevel"},
            "model": {"type": "BPE", "byte_level": true, "ignore_merges": family.whole_words},
        }))
    }

    fn longest_match(&self) -> Result<(Value, Option<Merges>)> {
        let respell = |(text, &kind): (&String, &i32)| {
            match kind {
                NORMAL if text.len() <= 4 * LONGEST_PIECE => rwkv::from_escaped(text),
                NORMAL => None,
                UNUSED => Some(String::new()),
                _ => Some(text.clone()),
            }
            .ok_or_else(|| Error::Invalid(format!("the token {text:?} is damaged")))
        };
        let tokens = self
            .tokens
            .iter()
            .zip(&self.types)
            .map(respell)
            .collect::<Result<_>>()?;
        let tokenizer = json!({
            "post_processor": self.frame(false, false)?,
            "decoder": {"type": "ByteLevel"},
            "model": {"type": "BPE", "byte_level": true, "longest_match": true},
        });
        Ok((
            tokenizer,
            Some(Merges {
                tokens,
                merges: Vec::new(),
            }),
        ))
    }

    fn sentence_piece(&self, space_prefix: bool) -> Result<Value> {
        let mut normalizers = vec![replace(" ", "▁")];
        if self.get("add_space_prefix")?.unwrap_or(space_prefix) {
            normalizers.push(json!({"type": "Prepend", "prepend": "▁"}));
        }
        Ok(json!({
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "post_processor": self.frame(true, false)?,
            "model": {
                "type": "BPE", "byte_fallback": true, "unk_token": self.unknown(0)?,
            },
        }))
    }

    fn word_piece(&self) -> Result<Value> {
        // GGUF marks the starts of words, where WordPiece marks their continuations.
        let respell = |text: &String| match text.strip_prefix('▁') {
            Some(start) => start.into(),
            None if text.starts_with('[') && text.ends_with(']') && text.len() > 2 => text.clone(),
            None => format!("##{text}"),
        };
        let lowercase = self.get("normalizer.lowercase")?.unwrap_or(true);
        let first = self.id("cls")?.or(self.id("bos")?).unwrap_or(101);
        let last = self.id("seperator")?.or(self.id("eos")?).unwrap_or(102);
        Ok(json!({
            "normalizer": {
                "type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true,
                "lowercase": lowercase,
                "strip_accents": self.get::<bool>("normalizer.strip_accents")?,
            },
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "post_processor": frame(Some(first), Some(last)),
            "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": true},
            "model": {
                "type": "WordPiece", "continuing_subword_prefix": "##",
                "max_input_chars_per_word": 100, "unk_token": self.unknown(100)?.map(respell),
                "vocab": Value::from_iter(self.tokens.iter().map(respell).zip(0..)),
            },
        }))
    }

    fn unigram(&self) -> Result<Value> {
        let table = self.get::<Vec<i32>>("precompiled_charsmap")?.map(|table| {
            let bytes: Vec<u8> = table.into_iter().map(|byte| byte as u8).collect();
            json!({"type": "Precompiled", "precompiled_charsmap": BASE64_STANDARD.encode(bytes)})
        });
        let prefix = self.get("add_space_prefix")?.unwrap_or(true);
        let collapse = self.get("remove_extra_whitespaces")?.unwrap_or(false);
        let scored = self.tokens.iter().zip(self.per_token("scores", 0f32)?);
        Ok(json!({
            "normalizer": table,
            "piece_normalizer": {
                "type": "Metaspace", "replacement": "▁",
                "prepend": if prefix { "always" } else { "never" },
                "whitespace_match": if collapse { "any_unicode" } else { "only_space" },
            },
            "pre_tokenizer": {
                "type": "Split", "pattern": {"String": "▁"}, "behavior": "MergedWithNext",
            },
            "post_processor": self.frame(false, true)?,
            "model": {
                "type": "Unigram", "unk_id": self.id("unknown")?.unwrap_or(2),
                "vocab": scored.collect::<Vec<_>>(),
            },
        }))
    }
}
