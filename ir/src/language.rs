//! The inputs and outputs that all language models share: what `models` builds and `engine` drives.
//!
//! A step holds tokens of many sequences. A sequence's tokens are neighbours, in order.
//!
//! | name | type | holds |
//! |---|---|---|
//! | [`TOKENS`] | `i32[tokens]` | each token's id |
//! | [`POSITIONS`] | `i32[tokens]` | its position in its sequence |
//! | [`SEQUENCES`] | `i32[tokens]` | its sequence's row in the page table |
//! | [`PAGES`] | `i32[sequences, context / PAGE]` | each sequence's pages of the cache, in order |
//! | [`SLOTS`] | `i32[tokens]` | only for recurrent models: where its sequence's state is kept |
//! | [`WANTED`] | `i32[outputs]` | the tokens whose logits are wanted |
//! | [`LOGITS`] | `f32[outputs, vocabulary]` | their logits |
//! | [`BEST`] | `i32[outputs]` | the most likely next token of each |

use serde::{Deserialize, Serialize};

use crate::Bucket;

/// The positions in a page of the KV cache.
pub const PAGE: usize = 64;

/// The symbols, in the order of a run's lengths.
pub const SYMBOLS: [&str; 3] = ["tokens", "sequences", "outputs"];

/// The input of token ids.
pub const TOKENS: &str = "tokens";
/// The input of positions.
pub const POSITIONS: &str = "positions";
/// The input of rows in the page table.
pub const SEQUENCES: &str = "sequences";
/// The page table.
pub const PAGES: &str = "pages";
/// The input of slots. There is one for each of [`Limits::sequences`], and position 0 clears it.
pub const SLOTS: &str = "slots";
/// How the names of states begin that have slots. All others have pages.
pub const RECURRENT: &str = "recurrent.";
/// The input that picks the tokens with outputs.
pub const WANTED: &str = "wanted";
/// The output of logits.
pub const LOGITS: &str = "logits";
/// The output of most likely tokens.
pub const BEST: &str = "best";

/// The sizes that a language model's graph is built for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Limits {
    /// The most tokens in a step.
    pub tokens: usize,
    /// The most sequences in a step.
    pub sequences: usize,
    /// The most rows of logits from a step.
    pub outputs: usize,
    /// The most positions in a sequence.
    pub context: usize,
    /// The pages in the cache, for all sequences together.
    pub pages: usize,
}

impl Limits {
    /// Room for `sequences` of `context` positions each, with logits for the end of each.
    pub fn new(context: usize, sequences: usize) -> Self {
        let tokens = context.saturating_mul(sequences).min(512).max(sequences);
        let pages = context.div_ceil(PAGE).saturating_mul(sequences);
        Limits {
            tokens,
            sequences,
            outputs: sequences,
            context,
            pages,
        }
    }

    /// The buckets worth compiling, smallest first: one sequence's prompt, a token each of many
    /// sequences, and any mix.
    pub fn buckets(&self) -> Vec<Bucket> {
        let sizes = [1, 2, 4, 8, 16, 32, 64, 128, 256].into_iter();
        let mut buckets = Vec::new();
        for tokens in sizes
            .filter(|&size| size < self.tokens)
            .chain([self.tokens])
        {
            buckets.push(Bucket(vec![tokens, 1, 1]));
            if tokens < 2 * self.sequences || tokens == self.tokens {
                let (sequences, outputs) = (self.sequences.min(tokens), self.outputs.min(tokens));
                buckets.push(Bucket(vec![tokens, sequences, outputs]));
            }
        }
        buckets.dedup();
        buckets
    }
}

/// How a model's makers suggest that tokens be picked.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sampling {
    /// Divides the logits. At 0 the most likely token is taken.
    pub temperature: f32,
    /// Keeps this many of the most likely tokens, or all at 0.
    pub top_k: usize,
    /// Keeps the fewest most likely tokens that hold this much of the probability.
    pub top_p: f32,
    /// Keeps the tokens that are at least this likely, relative to the most likely.
    pub min_p: f32,
    /// Divides the positive logits of tokens already seen, and multiplies the negative ones.
    pub repetition_penalty: f32,
}

impl Default for Sampling {
    /// The model's own distribution, unchanged.
    fn default() -> Self {
        Sampling {
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
        }
    }
}

/// How byte-level BPE writes each byte: as in Latin-1 if that prints, else in order from U+0100.
pub const LETTERS: [char; 256] = {
    let (mut letters, mut byte, mut spare) = (['\0'; 256], 0, 0x100);
    while byte < 256 {
        let prints = matches!(byte, 0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff);
        letters[byte] = char::from_u32(if prints { byte as u32 } else { spare }).unwrap();
        spare += !prints as u32;
        byte += 1;
    }
    letters
};

/// The byte that one of [`LETTERS`] stands for.
pub fn byte_of(letter: char) -> u8 {
    let found = LETTERS.iter().position(|&known| known == letter);
    found.unwrap_or_default() as u8
}

/// The tables of byte-pair encoding.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Merges {
    /// How the vocabulary spells each token.
    pub tokens: Vec<String>,
    /// Two neighbours and the token that they become, in the order in which pairs are joined.
    pub merges: Vec<[u32; 3]>,
}

/// All that turns text into a model's tokens and back.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TextConfig {
    /// A `tokenizer.json` of version 2.0, whose normalizer removes [`TextConfig::BREAK`].
    pub tokenizer: String,
    /// The tables of its model, if they have been moved out of it.
    pub merges: Option<Merges>,
    /// The Jinja template that turns a chat into a prompt.
    pub template: Option<String>,
    /// The template for chats with tools, where that is another one.
    pub tool_template: Option<String>,
    /// The token that begins a sequence.
    pub bos: Option<u32>,
    /// The token that ends one.
    pub eos: Option<u32>,
    /// Every token that ends a reply.
    pub stops: Vec<u32>,
    /// The positions that the model was trained for.
    pub context: usize,
    /// The makers' advice on sampling, if they gave any.
    pub sampling: Option<Sampling>,
}

impl TextConfig {
    /// Put inside the text of a control token, this keeps it from being read as one. It is made of
    /// Unicode's noncharacters, and is removed after control tokens have been found.
    pub const BREAK: &str = "\u{fdd0}\u{fdef}";
}
