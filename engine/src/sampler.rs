//! Picks the tokens of one reply: penalties, bias and grammar, then a draw.

use std::collections::HashMap;

use llguidance::Matcher;
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;

use crate::grammar::refused;
use crate::{Distribution, Error, Logprobs, Request, Result};

pub(crate) struct Sampler {
    random: Xoshiro256PlusPlus,
    matcher: Option<Matcher>,
    /// With a penalty, each token so far and how often it is in the reply.
    counts: Option<HashMap<u32, u32>>,
    adjusted: Vec<f32>,
}

impl Sampler {
    pub fn new(request: &Request, matcher: Option<Matcher>) -> Self {
        let penalized = request.sampling.repetition_penalty != 1.0
            || request.presence_penalty != 0.0
            || request.frequency_penalty != 0.0;
        Sampler {
            random: SeedableRng::seed_from_u64(request.seed.unwrap_or_else(rand::random)),
            matcher,
            counts: penalized.then(|| request.prompt.iter().map(|&id| (id, 0)).collect()),
            adjusted: Vec::new(),
        }
    }

    /// Whether the model's own best token is not enough.
    pub fn needs_logits(&self, request: &Request) -> bool {
        self.adjusts(request) || request.sampling.temperature > 0.0 || request.logprobs.is_some()
    }

    fn adjusts(&self, request: &Request) -> bool {
        self.matcher.is_some() || self.counts.is_some() || !request.bias.is_empty()
    }

    pub fn pick(&mut self, request: &Request, logits: &[f32]) -> Result<(u32, Option<Logprobs>)> {
        let broken = || Error::Model("the model's logits are not finite".into());
        let mut allowed = logits;
        if self.adjusts(request) {
            self.adjust(request, logits)?;
            allowed = &self.adjusted;
        }
        let distribution = Distribution::new(allowed).ok_or_else(broken)?;
        let token = distribution.draw(&request.sampling, &mut self.random);
        if let Some(counts) = &mut self.counts {
            *counts.entry(token).or_default() += 1;
        }
        if let Some(matcher) = self
            .matcher
            .as_mut()
            .filter(|matcher| !matcher.is_stopped())
        {
            matcher.consume_token(token).map_err(refused)?;
        }
        let logprobs = request.logprobs.and_then(|count| {
            let distribution = Distribution::new(logits)?;
            let normalizer = distribution.normalizer();
            let top = distribution.best(count).into_iter();
            Some(Logprobs {
                picked: logits[token as usize] - normalizer,
                top: top.map(|(id, logit)| (id, logit - normalizer)).collect(),
            })
        });
        Ok((token, logprobs))
    }

    fn adjust(&mut self, request: &Request, logits: &[f32]) -> Result<()> {
        logits.clone_into(&mut self.adjusted);
        let penalty = request.sampling.repetition_penalty;
        for (&id, &count) in self.counts.iter().flatten() {
            let logit = &mut self.adjusted[id as usize];
            *logit = if *logit > 0.0 {
                *logit / penalty
            } else {
                *logit * penalty
            };
            *logit -= count as f32 * request.frequency_penalty;
            *logit -= count.min(1) as f32 * request.presence_penalty;
        }
        for &(id, bias) in &request.bias {
            self.adjusted[id as usize] += bias;
        }
        if let Some(matcher) = &mut self.matcher {
            let mask = matcher.compute_mask_or_eos().map_err(refused)?;
            for (logits, &word) in self.adjusted.chunks_mut(32).zip(mask.as_slice()) {
                for (bit, logit) in logits.iter_mut().enumerate() {
                    *logit = if word >> bit & 1 == 1 {
                        *logit
                    } else {
                        f32::NEG_INFINITY
                    };
                }
            }
        }
        Ok(())
    }
}
