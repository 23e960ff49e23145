//! Lends the pages of the KV cache, and remembers what is in them.
//!
//! A full page is shared by all sequences that begin with the tokens up to its end. A page that
//! nobody uses keeps its content until it is the one that has been idle longest.
//!
//! A recurrent state cannot go back or be shared. So with one, a sequence saves work only if it
//! begins with all the tokens that an idle slot has read, as the next turn of a chat does.

use std::collections::{BTreeSet, HashMap};

use tensorkiln_ir::language::PAGE;

/// The hash of all the tokens before a page.
type Prefix = [u8; 32];

/// The pages of one sequence.
#[derive(Default)]
pub(crate) struct Lease {
    pub pages: Vec<u32>,
    /// How many positions are written.
    pub length: usize,
    /// Where a recurrent model keeps its state.
    pub slot: usize,
}

#[derive(Clone, Default)]
struct Page {
    prefix: Prefix,
    tokens: Vec<u32>,
    users: usize,
    idle_since: u64,
}

impl Page {
    fn next_prefix(&self) -> Prefix {
        let bytes: Vec<u8> = self.tokens.iter().flat_map(|id| id.to_le_bytes()).collect();
        blake3::keyed_hash(&self.prefix, &bytes).into()
    }
}

pub(crate) struct Pages {
    pages: Vec<Page>,
    /// The pages that hold any tokens.
    by_prefix: HashMap<Prefix, Vec<u32>>,
    idle: BTreeSet<(u64, u32)>,
    clock: u64,
    /// Empty unless the model is recurrent.
    slots: Vec<Slot>,
}

/// The recurrent state of one sequence.
#[derive(Clone, Default)]
struct Slot {
    /// All that it has read.
    tokens: Vec<u32>,
    idle_since: u64,
    busy: bool,
}

impl Pages {
    pub fn new(count: usize, slots: usize) -> Self {
        Pages {
            pages: vec![Page::default(); count],
            by_prefix: HashMap::new(),
            idle: (0..count as u32).map(|page| (0, page)).collect(),
            clock: 0,
            slots: vec![Slot::default(); slots],
        }
    }

    pub fn in_use(&self) -> usize {
        self.pages.len() - self.idle.len()
    }

    /// Pages for all of `tokens`, if there are enough, with as many already written as can be. The
    /// last token never is, since its logits are needed.
    pub fn lease(&mut self, tokens: &[u32]) -> Option<Lease> {
        let known = &tokens[..tokens.len() - 1];
        let mut lease = match self.slots.is_empty() {
            true => self.written(known),
            false => self.resume(known)?,
        };
        let shared = lease
            .pages
            .iter()
            .filter(|&&id| self.pages[id as usize].users > 0);
        if tokens.len().div_ceil(PAGE) > self.idle.len() + shared.count() {
            return None;
        }
        for (index, &id) in lease.pages.iter().enumerate() {
            let page = &mut self.pages[id as usize];
            self.idle.remove(&(page.idle_since, id));
            page.tokens.truncate(lease.length - index * PAGE);
            page.users += 1;
        }
        if let Some(slot) = self.slots.get_mut(lease.slot) {
            slot.tokens.truncate(lease.length);
            slot.busy = true;
        }
        self.grow(&mut lease, tokens.len()).then_some(lease)
    }

    /// The pages that hold the longest start of `tokens`.
    fn written(&self, tokens: &[u32]) -> Lease {
        let mut lease = Lease::default();
        let mut prefix = Prefix::default();
        for chunk in tokens.chunks(PAGE) {
            let Some((length, id)) = self.longest_match(&prefix, chunk) else {
                break;
            };
            lease.pages.push(id);
            lease.length += length;
            if length < PAGE {
                break;
            }
            prefix = self.pages[id as usize].next_prefix();
        }
        lease
    }

    /// The idle slot that has read the longest start of `tokens` and still has its pages, or else
    /// the one that has been idle longest.
    fn resume(&self, tokens: &[u32]) -> Option<Lease> {
        let idle = self.slots.iter().enumerate().filter(|(_, slot)| !slot.busy);
        let resumed = idle
            .clone()
            .filter_map(|(slot, Slot { tokens: read, .. })| {
                let lease =
                    (!read.is_empty() && tokens.starts_with(read)).then(|| self.written(read))?;
                (lease.length == read.len()).then_some(Lease { slot, ..lease })
            });
        resumed.max_by_key(|lease| lease.length).or_else(|| {
            let (slot, _) = idle.min_by_key(|(_, slot)| slot.idle_since)?;
            Some(Lease {
                slot,
                ..Lease::default()
            })
        })
    }

    /// Notes that a step has failed, which leaves the state of `lease` unknown.
    pub fn spoil(&mut self, lease: &Lease) {
        if let Some(slot) = self.slots.get_mut(lease.slot) {
            slot.tokens.clear();
        }
    }

    /// The page after `prefix` that holds the most of `chunk`. Only the idle last page of a
    /// sequence may match in part, since the rest of it is then written over.
    fn longest_match(&self, prefix: &Prefix, chunk: &[u32]) -> Option<(usize, u32)> {
        let matched = |&id: &u32| {
            let page = &self.pages[id as usize];
            let length = page
                .tokens
                .iter()
                .zip(chunk)
                .take_while(|(a, b)| a == b)
                .count();
            let spare = page.users == 0 && page.tokens.len() < PAGE;
            (length == PAGE || (spare && length > 0)).then_some((length, id))
        };
        self.by_prefix.get(prefix)?.iter().filter_map(matched).max()
    }

    /// Adds pages until `lease` has room for `length` positions, and says whether it has.
    pub fn grow(&mut self, lease: &mut Lease, length: usize) -> bool {
        while lease.pages.len() * PAGE < length {
            let Some((_, id)) = self.idle.pop_first() else {
                return false;
            };
            let old = std::mem::take(&mut self.pages[id as usize]);
            if let Some(siblings) = self.by_prefix.get_mut(&old.prefix) {
                siblings.retain(|&sibling| sibling != id);
                if siblings.is_empty() {
                    self.by_prefix.remove(&old.prefix);
                }
            }
            self.pages[id as usize].users = 1;
            lease.pages.push(id);
        }
        true
    }

    /// Notes that `tokens` have been written at the end of `lease`.
    pub fn record(&mut self, lease: &mut Lease, tokens: &[u32]) {
        if let Some(slot) = self.slots.get_mut(lease.slot) {
            slot.tokens.extend(tokens);
        }
        for &token in tokens {
            let index = lease.length / PAGE;
            let id = lease.pages[index];
            if lease.length.is_multiple_of(PAGE) {
                let before = lease.pages[..index]
                    .last()
                    .map(|&id| &self.pages[id as usize]);
                let prefix = before.map(Page::next_prefix).unwrap_or_default();
                self.pages[id as usize].prefix = prefix;
                self.by_prefix.entry(prefix).or_default().push(id);
            }
            self.pages[id as usize].tokens.push(token);
            lease.length += 1;
        }
    }

    /// Takes back the pages of `lease`, and leaves it empty.
    pub fn release(&mut self, lease: &mut Lease) {
        if let Some(slot) = self.slots.get_mut(lease.slot) {
            self.clock += 1;
            (slot.busy, slot.idle_since) = (false, self.clock);
        }
        // The end of a sequence is of no use without its start, so it goes first.
        for id in std::mem::take(lease).pages.into_iter().rev() {
            let page = &mut self.pages[id as usize];
            page.users -= 1;
            if page.users == 0 {
                self.clock += 1;
                page.idle_since = if page.tokens.is_empty() {
                    0
                } else {
                    self.clock
                };
                self.idle.insert((page.idle_since, id));
            }
        }
    }
}
