//! Byte-pair encoding from tables of ids, which are ready at once. The tokenizers library needs
//! most of a second to prepare a large vocabulary, longer than the model takes to load.
//!
//! The library still finds the added tokens, normalizes, and cuts the text into words. For that it
//! gets a vocabulary with no merges: each byte inside a word, and each byte at the end of one.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use ahash::{AHashMap, AHashSet};
use serde_json::{Map, Value, json};
use tensorkiln_ir::language::{LETTERS, Merges};

const LAST: u32 = 256;
const GONE: u32 = u32::MAX;

pub(crate) struct Bpe {
    pub tokens: Vec<String>,
    pub ids: AHashMap<String, u32>,
    /// The rank and the result of joining each pair.
    merges: AHashMap<[u32; 2], [u32; 2]>,
    byte_level: bool,
    whole_words: bool,
    unknown: Option<u32>,
    /// Every start of a token, if the longest match is taken instead of merging, as RWKV does.
    starts: Option<AHashSet<String>>,
}

impl Bpe {
    /// Takes its settings from `model`, and puts there the model that only marks words.
    pub fn new(Merges { tokens, merges }: Merges, model: &mut Value) -> Self {
        let ids: AHashMap<String, u32> = tokens.iter().cloned().zip(0..).collect();
        let ranked = merges.iter().zip(0..);
        let starts = tokens.iter().flat_map(|token| {
            let ends = token
                .char_indices()
                .map(|(at, letter)| at + letter.len_utf8());
            ends.map(|end| token[..end].to_owned())
        });
        let bpe = Bpe {
            starts: (model["longest_match"] == true).then(|| starts.collect()),
            merges: ranked
                .map(|(&[a, b, both], rank)| ([a, b], [rank, both]))
                .collect(),
            byte_level: model["byte_level"] == true,
            whole_words: model["ignore_merges"] == true,
            unknown: model["unk_token"]
                .as_str()
                .and_then(|text| ids.get(text).copied()),
            tokens,
            ids,
        };
        let bytes = ["", "$"].map(|end| LETTERS.map(|letter| format!("{letter}{end}")));
        let numbered = bytes.concat().into_iter().zip((0..).map(Value::from));
        *model = json!({
            "type": "BPE", "byte_level": true, "end_of_word_suffix": "$",
            "vocab": Map::from_iter(numbered), "merges": [],
        });
        bpe
    }

    /// Adds to `out` the tokens for what that model made. `added` knows its other ids.
    pub fn encode(&self, marked: &[u32], added: &AHashMap<u32, u32>, out: &mut Vec<u32>) {
        let mut word = Vec::new();
        for mark in marked {
            if let Some(&id) = added.get(mark) {
                out.push(id);
                continue;
            }
            word.push(*mark as u8);
            if *mark >= LAST {
                self.encode_word(&word, out);
                word.clear();
            }
        }
    }

    fn encode_word(&self, bytes: &[u8], out: &mut Vec<u32>) {
        let word: String = match self.byte_level {
            true => bytes
                .iter()
                .map(|&byte| LETTERS[usize::from(byte)])
                .collect(),
            false => String::from_utf8_lossy(bytes).into(),
        };
        if let Some(starts) = &self.starts {
            return self.match_longest(&word, starts, out);
        }
        if let Some(&id) = self.whole_words.then(|| self.ids.get(&word)).flatten() {
            return out.push(id);
        }
        let mut ids = Vec::with_capacity(bytes.len());
        for letter in word.split_inclusive(|_| true) {
            let fallback = |byte| self.ids.get(&format!("<0x{byte:02X}>")).copied();
            if let Some(&id) = self.ids.get(letter) {
                ids.push(id);
            } else if let Some(bytes) = letter.bytes().map(fallback).collect::<Option<Vec<_>>>() {
                ids.extend(bytes);
            } else if self.byte_level || ids.last() != self.unknown.as_ref() {
                ids.extend(self.unknown);
            }
        }
        self.merge(&mut ids);
        out.extend(ids.into_iter().filter(|&id| id != GONE));
    }

    fn match_longest(&self, mut rest: &str, starts: &AHashSet<String>, out: &mut Vec<u32>) {
        while let Some(first) = rest.chars().next() {
            let pieces = rest
                .char_indices()
                .map(|(at, letter)| &rest[..at + letter.len_utf8()]);
            let pieces = pieces.take_while(|&piece| starts.contains(piece));
            let tokens =
                pieces.filter_map(|piece| Some((piece.len(), Some(*self.ids.get(piece)?))));
            let (length, id) = tokens.last().unwrap_or((first.len_utf8(), self.unknown));
            out.extend(id);
            rest = &rest[length..];
        }
    }

    /// Joins the pair with the best rank, leftmost first, until none is left.
    fn merge(&self, ids: &mut [u32]) {
        let pair = |ids: &[u32], left: u32, right: u32| {
            let pair = [*ids.get(left as usize)?, *ids.get(right as usize)?];
            self.merges.get(&pair)
        };
        let entry = |ids: &[u32], left, right| Some(Reverse((pair(ids, left, right)?[0], left)));
        let places = 0..ids.len() as u32;
        let mut links: Vec<_> = places
            .clone()
            .map(|at| (at.wrapping_sub(1), at + 1))
            .collect();
        // Sorting the first pairs keeps them out of the heap, which is slow once it is large.
        let mut first: Vec<_> = places.filter_map(|at| entry(ids, at, at + 1)).collect();
        first.sort_unstable();
        let mut later = BinaryHeap::new();
        while let Some(Reverse((rank, left))) = first
            .pop_if(|best| Some(&*best) > later.peek())
            .or_else(|| later.pop())
        {
            let (before, right) = links[left as usize];
            // An earlier merge may have taken either token.
            let Some(&[_, both]) = pair(ids, left, right).filter(|found| found[0] == rank) else {
                continue;
            };
            let after = links[right as usize].1;
            (ids[left as usize], ids[right as usize]) = (both, GONE);
            links[left as usize].1 = after;
            if let Some(link) = links.get_mut(after as usize) {
                link.0 = left;
            }
            later.extend(entry(ids, before, left));
            later.extend(entry(ids, left, after));
        }
    }
}
