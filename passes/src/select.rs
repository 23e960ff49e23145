//! Asks the backends how to run each distinct kernel in each bucket, once.

use std::collections::HashMap;
use std::rc::Rc;

use indexmap::IndexSet;
use tensorkiln_ir::{Body, Bucket, Device, Expr, Kernel, Refusal, Selected};

use crate::Backends;

type Fitted = Result<Rc<[Selected]>, Refusal>;

pub(crate) struct Selector<'s> {
    pub(crate) backends: &'s Backends,
    buckets: &'s [Bucket],
    fitted: HashMap<(Kernel, Device), Fitted>,
    chosen: HashMap<(Kernel, Device), Rc<[usize]>>,
    kernels: IndexSet<Selected>,
}

impl<'s> Selector<'s> {
    pub(crate) fn new(backends: &'s Backends, buckets: &'s [Bucket]) -> Self {
        Selector {
            backends,
            buckets,
            fitted: HashMap::new(),
            chosen: HashMap::new(),
            kernels: IndexSet::new(),
        }
    }

    /// How `device` would run the kernel in each bucket.
    pub(crate) fn fit(&mut self, kernel: &Kernel, device: Device) -> Fitted {
        let fit = || {
            // Buckets that differ only in other symbols share their code.
            let used = symbols(kernel);
            let fit = |bucket: &Bucket| {
                let bounds = bucket.0.iter().enumerate();
                let bucket = Bucket(
                    bounds
                        .map(|(symbol, &bound)| bound * usize::from(used.contains(&symbol)))
                        .collect(),
                );
                let config = self.backends[&device].fit(kernel, &bucket)?;
                Ok(Selected {
                    kernel: kernel.clone(),
                    device,
                    bucket,
                    config,
                })
            };
            self.buckets.iter().map(fit).collect()
        };
        self.fitted
            .entry((kernel.clone(), device))
            .or_insert_with(fit)
            .clone()
    }

    /// Adds the kernel to the plan, and gives its position there for each bucket.
    pub(crate) fn select(
        &mut self,
        kernel: &Kernel,
        device: Device,
    ) -> Result<Rc<[usize]>, Refusal> {
        let fitted = self.fit(kernel, device)?;
        let add = || {
            fitted
                .iter()
                .map(|selected| self.kernels.insert_full(selected.clone()).0)
                .collect()
        };
        Ok(self
            .chosen
            .entry((kernel.clone(), device))
            .or_insert_with(add)
            .clone())
    }

    pub(crate) fn finish(self) -> Vec<Selected> {
        self.kernels.into_iter().collect()
    }
}

fn symbols(kernel: &Kernel) -> Vec<usize> {
    let extents = match &kernel.body {
        Body::Loops(nests) => nests.iter().map(|nest| nest.rows).collect(),
        Body::MatMul(matmul) => vec![matmul.rows],
        Body::Lookup(lookup) => vec![lookup.rows],
        Body::Recurrence(recurrence) => vec![recurrence.tokens],
        Body::Attention(attention) => vec![attention.tokens, attention.sequences],
    };
    let read = kernel.exprs.iter().filter_map(|expr| {
        if let Expr::Length(symbol) = expr {
            Some(*symbol)
        } else {
            None
        }
    });
    extents
        .into_iter()
        .filter_map(|extent| extent.symbol)
        .chain(read)
        .collect()
}
