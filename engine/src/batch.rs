//! One step of a language model: its inputs, its run and its outputs.

use std::time::Duration;

use tensorkiln_ir::language::{self, Limits, PAGE};
use tensorkiln_ir::{Plan, Port};
use tensorkiln_runtime::Context;

use crate::{Error, Result};

/// Gathers the tokens of several sequences into a step, and runs it.
#[derive(Debug)]
pub struct Batch<'a> {
    context: &'a mut Context,
    ports: Ports,
    limits: Limits,
    vocabulary: usize,
    // What the next step holds so far.
    tokens: usize,
    sequences: usize,
    outputs: usize,
}

#[derive(Debug)]
struct Ports {
    tokens: usize,
    positions: usize,
    sequences: usize,
    pages: usize,
    slots: Option<usize>,
    wanted: usize,
    logits: usize,
    best: usize,
}

impl<'a> Batch<'a> {
    /// An empty step, if `context` is that of a language model.
    pub fn new(context: &'a mut Context) -> Result<Self> {
        let plan = context.plan();
        let ports = Ports {
            tokens: port(&plan.inputs, language::TOKENS)?,
            positions: port(&plan.inputs, language::POSITIONS)?,
            sequences: port(&plan.inputs, language::SEQUENCES)?,
            pages: port(&plan.inputs, language::PAGES)?,
            slots: port(&plan.inputs, language::SLOTS).ok(),
            wanted: port(&plan.inputs, language::WANTED)?,
            logits: port(&plan.outputs, language::LOGITS)?,
            best: port(&plan.outputs, language::BEST)?,
        };
        Ok(Batch {
            limits: limits(plan)?,
            vocabulary: width(&plan.outputs[ports.logits]),
            ports,
            context,
            tokens: 0,
            sequences: 0,
            outputs: 0,
        })
    }

    /// The sizes that the model was compiled for.
    pub fn limits(&self) -> Limits {
        self.limits
    }

    /// The length of a row of logits.
    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// Whether the model has a state that each token changes, so that a sequence can only go on
    /// from where its slot has got to.
    pub fn is_recurrent(&self) -> bool {
        self.ports.slots.is_some()
    }

    /// How many more tokens fit, if they are of one more sequence.
    pub fn room(&self) -> usize {
        let open = self.sequences < self.limits.sequences && self.outputs < self.limits.outputs;
        usize::from(open) * (self.limits.tokens - self.tokens)
    }

    /// Adds `tokens`, from the position `start` of a sequence whose cache is in `pages`, and whose
    /// recurrent state, if any, is in `slot`. The last `outputs` of them get outputs.
    ///
    /// # Panics
    /// If that exceeds the [`limits`](Self::limits).
    pub fn push(
        &mut self,
        tokens: &[u32],
        start: usize,
        pages: &[u32],
        slot: usize,
        outputs: usize,
    ) {
        let end = self.tokens + tokens.len();
        let row = self.sequences * self.limits.context / PAGE;
        let mut write = |port: usize, at: usize, values: &mut dyn Iterator<Item = usize>| {
            let input = self.context.input_mut::<i32>(port);
            values
                .zip(at..)
                .for_each(|(value, at)| input[at] = value as i32);
        };
        let ports = &self.ports;
        write(
            ports.tokens,
            self.tokens,
            &mut tokens.iter().map(|&id| id as usize),
        );
        write(
            ports.positions,
            self.tokens,
            &mut (start..start + tokens.len()),
        );
        write(
            ports.sequences,
            self.tokens,
            &mut tokens.iter().map(|_| self.sequences),
        );
        write(
            ports.pages,
            row,
            &mut pages.iter().map(|&page| page as usize),
        );
        if let Some(slots) = ports.slots {
            write(slots, self.tokens, &mut tokens.iter().map(|_| slot));
        }
        write(ports.wanted, self.outputs, &mut (end - outputs..end));
        self.tokens = end;
        self.sequences += 1;
        self.outputs += outputs;
    }

    /// Runs the step and starts the next. Without `logits`, only [`best`](Self::best) is fetched.
    pub fn run(&mut self, logits: bool) -> Result<()> {
        let wanted = [self.ports.best, self.ports.logits];
        let lengths = self.close();
        Ok(self
            .context
            .run_for(&lengths, &wanted[..=usize::from(logits)])?)
    }

    /// Like [`run`](Self::run), and gives each dispatch's entry of [`Plan::kernels`] and its time.
    pub fn profile(&mut self) -> Result<Vec<(usize, Duration)>> {
        let lengths = self.close();
        Ok(self.context.profile(&lengths)?)
    }

    /// The most likely next token at each output of the last step.
    pub fn best(&self) -> &[u32] {
        self.context.output(self.ports.best)
    }

    /// A row of logits for each output of the last step.
    pub fn logits(&self) -> &[f32] {
        self.context.output(self.ports.logits)
    }

    fn close(&mut self) -> [usize; 3] {
        // The buckets of a prompt have exactly one output.
        if self.outputs == 0 {
            self.context.input_mut::<i32>(self.ports.wanted)[0] = 0;
            self.outputs = 1;
        }
        [&mut self.tokens, &mut self.sequences, &mut self.outputs].map(std::mem::take)
    }
}

/// The sizes that a language model's plan was compiled for. Its context is whole pages.
pub fn limits(plan: &Plan) -> Result<Limits> {
    let table = &plan.inputs[port(&plan.inputs, language::PAGES)?];
    let ([tokens, sequences, outputs], [_, ..]) = (&plan.symbols[..], &plan.states[..]) else {
        return Err(not_language("cache"));
    };
    let mut states = plan.states.iter();
    let cache = states.find(|state| !state.name.starts_with(language::RECURRENT));
    // Without attention, pages take no memory, so there are enough for all.
    let pages = cache.and_then(|cache| cache.ty.shape.first());
    Ok(Limits {
        tokens: tokens.bound,
        sequences: sequences.bound,
        outputs: outputs.bound,
        context: width(table) * PAGE,
        pages: pages.map_or(table.ty.count(), |pages| pages.bound),
    })
}

/// Runs one sequence from its start, at most `step` tokens at a time, and gives `each` the logits
/// of every token of each step.
pub fn logits(
    context: &mut Context,
    tokens: &[u32],
    step: usize,
    mut each: impl FnMut(&[f32]),
) -> Result<()> {
    let mut batch = Batch::new(context)?;
    let limits = batch.limits();
    check_prompt(
        tokens,
        limits.context.min(limits.pages * PAGE),
        batch.vocabulary(),
    )?;
    let step = step.min(limits.tokens).min(limits.outputs).max(1);
    let pages: Vec<u32> = (0..tokens.len().div_ceil(PAGE) as u32).collect();
    for (index, chunk) in tokens.chunks(step).enumerate() {
        batch.push(chunk, index * step, &pages, 0, chunk.len());
        batch.run(true)?;
        each(batch.logits());
    }
    Ok(())
}

pub(crate) fn check_prompt(tokens: &[u32], context: usize, vocabulary: usize) -> Result<()> {
    if tokens.len() > context {
        return Err(Error::TooLong {
            tokens: tokens.len(),
            context,
        });
    }
    check_ids(tokens.iter().copied(), vocabulary)
}

pub(crate) fn check_ids(mut ids: impl Iterator<Item = u32>, vocabulary: usize) -> Result<()> {
    let outside = |id| format!("the token {id} is outside the vocabulary of {vocabulary}");
    let found = ids.find(|&id| id as usize >= vocabulary);
    found.map_or(Ok(()), |id| Err(Error::Request(outside(id))))
}

fn port(ports: &[Port], name: &str) -> Result<usize> {
    let found = ports.iter().position(|port| port.name == name);
    found.ok_or_else(|| not_language(name))
}

fn width(port: &Port) -> usize {
    port.ty.shape.last().map_or(1, |dim| dim.bound)
}

fn not_language(missing: &str) -> Error {
    Error::Model(format!(
        "this model does not generate text: it has no `{missing}`"
    ))
}
