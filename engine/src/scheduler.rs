//! Continuous batching: which tokens of which sequences make each step.

use std::collections::VecDeque;

use rayon::prelude::*;

use crate::pages::Pages;
use crate::sequence::Sequence;
use crate::{Batch, Result, Tokenizer};

/// What an engine is doing, and has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Metrics {
    /// The requests that hold pages.
    pub running: usize,
    /// The requests that wait for pages, or for a place in the batch.
    pub waiting: usize,
    /// The pages in the cache.
    pub pages: usize,
    /// Those that running requests hold.
    pub pages_in_use: usize,
    /// The steps run.
    pub steps: usize,
    /// The tokens that the model read.
    pub computed_tokens: usize,
    /// The tokens of prompts that were found in the cache.
    pub cached_tokens: usize,
    /// The tokens of replies.
    pub generated_tokens: usize,
    /// The times that a request gave its pages to an older one.
    pub preemptions: usize,
}

pub(crate) struct Scheduler<'a> {
    batch: Batch<'a>,
    tokenizer: &'a Tokenizer,
    context: usize,
    pages: Pages,
    /// Oldest first. A sequence joins only once all before it have read their prompts, so those
    /// that decode always come first in a step.
    running: Vec<Sequence>,
    pub waiting: VecDeque<Sequence>,
    /// How many tokens each of the first running sequences has in this step.
    counts: Vec<usize>,
    totals: Metrics,
}

impl<'a> Scheduler<'a> {
    pub fn new(batch: Batch<'a>, tokenizer: &'a Tokenizer, context: usize) -> Self {
        let slots = usize::from(batch.is_recurrent()) * batch.limits().sequences;
        Scheduler {
            pages: Pages::new(batch.limits().pages, slots),
            batch,
            tokenizer,
            context,
            running: Vec::new(),
            waiting: VecDeque::new(),
            counts: Vec::new(),
            totals: Metrics::default(),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    /// Runs one step, and shows `report` the metrics before any of its chunks is sent.
    pub fn step(&mut self, report: impl FnOnce(Metrics)) {
        self.waiting.retain(|sequence| !sequence.sender.is_closed());
        self.fill();
        if !self.counts.is_empty()
            && let Err(error) = self.run()
        {
            for sequence in &mut self.running[..self.counts.len()] {
                self.pages.spoil(&sequence.lease);
                sequence.outcome = Some(Err(error.clone()));
            }
        }
        let mut ended: Vec<Sequence> = self.running.extract_if(.., |s| s.has_ended()).collect();
        for sequence in &mut ended {
            self.pages.release(&mut sequence.lease);
        }
        report(Metrics {
            running: self.running.len(),
            waiting: self.waiting.len(),
            pages: self.batch.limits().pages,
            pages_in_use: self.pages.in_use(),
            ..self.totals
        });
        for sequence in self.running.iter_mut().chain(&mut ended) {
            if let Some(outcome) = sequence.outcome.take() {
                // A reader that has gone is noticed in the next step.
                sequence.sender.send(outcome).ok();
            }
        }
    }

    fn fill(&mut self) {
        self.counts.clear();
        while self.batch.room() > 0 && (self.counts.len() < self.running.len() || self.admit()) {
            let sequence = &mut self.running[self.counts.len()];
            if !self.pages.grow(&mut sequence.lease, sequence.tokens.len()) {
                self.preempt();
                continue;
            }
            let (start, slot) = (sequence.lease.length, sequence.lease.slot);
            let unread = &sequence.tokens[start..];
            let count = unread.len().min(self.batch.room());
            let outputs = usize::from(count == unread.len());
            self.batch.push(
                &unread[..count],
                start,
                &sequence.lease.pages,
                slot,
                outputs,
            );
            self.counts.push(count);
        }
    }

    /// Starts the request that has waited longest, if its tokens fit in the cache.
    fn admit(&mut self) -> bool {
        let lease = self
            .waiting
            .front()
            .and_then(|next| self.pages.lease(&next.tokens));
        let Some(lease) = lease else { return false };
        self.running
            .extend(self.waiting.pop_front().map(|mut sequence| {
                self.totals.cached_tokens += sequence.cached.map_or(lease.length, |_| 0);
                sequence.cached.get_or_insert(lease.length);
                sequence.lease = lease;
                sequence
            }));
        true
    }

    /// Sends the youngest request back to wait. The oldest always fits alone, so all get done.
    fn preempt(&mut self) {
        if let Some(mut youngest) = self.running.pop() {
            self.pages.release(&mut youngest.lease);
            self.waiting.push_front(youngest);
            self.totals.preemptions += 1;
        }
    }

    fn run(&mut self) -> Result<()> {
        let stepped = &mut self.running[..self.counts.len()];
        let sampled = stepped
            .iter()
            .filter(|sequence| sequence.needs_logits())
            .count();
        self.batch.run(sampled > 0)?;
        for (sequence, &count) in stepped.iter_mut().zip(&self.counts) {
            let read = &sequence.tokens[sequence.lease.length..][..count];
            self.pages.record(&mut sequence.lease, read);
            self.totals.computed_tokens += count;
        }
        // Only the last sequence can be in the middle of its prompt.
        let ready = stepped.partition_point(|s| s.lease.length == s.tokens.len());
        self.totals.generated_tokens += ready;
        self.totals.steps += 1;

        let (best, logits) = (self.batch.best(), self.batch.logits());
        let vocabulary = self.batch.vocabulary();
        let advance = |(row, sequence): (usize, &mut Sequence)| {
            let logits = &logits[row * vocabulary..][..vocabulary];
            sequence.outcome =
                Some(sequence.advance(best[row], logits, self.tokenizer, self.context));
        };
        // Waking other threads costs about as much as a few draws.
        match sampled > 4 {
            true => stepped[..ready]
                .par_iter_mut()
                .enumerate()
                .for_each(advance),
            false => stepped[..ready].iter_mut().enumerate().for_each(advance),
        }
        Ok(())
    }
}
