//! A kernel with its buffers named, and the order that hazards force on such things.

use std::collections::HashMap;

use tensorkiln_ir::{Kernel, Recipe, Value};

/// What an argument holds.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Operand {
    /// An input, a root, or a state, whose versions all go by its `State` node.
    Value(Value),
    Constant(Recipe),
}

#[derive(Clone, Debug)]
pub(crate) struct Task {
    pub(crate) kernel: Kernel,
    pub(crate) operands: Vec<Operand>,
}

impl Task {
    /// The values that it uses, each with whether it writes it.
    pub(crate) fn values(&self) -> impl Iterator<Item = (Value, bool)> + Clone {
        self.operands
            .iter()
            .zip(&self.kernel.arguments)
            .filter_map(|pair| match pair {
                (Operand::Value(value), argument) => Some((*value, argument.written)),
                _ => None,
            })
    }
}

/// Gives steps, in program order, the earliest level that their hazards allow. Steps of one level
/// are independent.
#[derive(Default)]
pub(crate) struct Hazards {
    /// For each buffer, the first level that may read it and the first that may write it.
    free: HashMap<Value, [usize; 2]>,
}

impl Hazards {
    /// The level of a step that uses these buffers, each with whether it writes it.
    pub(crate) fn level(&mut self, uses: impl Iterator<Item = (Value, bool)> + Clone) -> usize {
        let earliest = |(buffer, written)| {
            self.free
                .get(&buffer)
                .map_or(0, |free| free[usize::from(written)])
        };
        let level = uses.clone().map(earliest).max().unwrap_or(0);
        for (buffer, written) in uses {
            let [read, write] = self.free.entry(buffer).or_default();
            *write = (level + 1).max(*write);
            if written {
                *read = level + 1;
            }
        }
        level
    }
}
