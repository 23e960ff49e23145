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
//! | [`WANTED`] | `i32[outputs]` | the tokens whose logits are wanted |
//! | [`LOGITS`] | `f32[outputs, vocabulary]` | their logits |
//! | [`BEST`] | `i32[outputs]` | the most likely next token of each |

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
/// The input that picks the tokens with outputs.
pub const WANTED: &str = "wanted";
/// The output of logits.
pub const LOGITS: &str = "logits";
/// The output of most likely tokens.
pub const BEST: &str = "best";

/// The sizes that a language model's graph is built for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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
