//! Finds the lengths of a run from the shapes of its inputs.

use crate::ir::{Symbol, Type};
use crate::{Error, Result};

/// The lengths of a graph's symbols, as far as its inputs have shown them.
#[derive(Clone, Debug)]
pub struct Lengths<'g> {
    symbols: &'g [Symbol],
    found: Vec<Option<usize>>,
}

impl<'g> Lengths<'g> {
    /// None is known yet.
    pub fn new(symbols: &'g [Symbol]) -> Self {
        let found = vec![None; symbols.len()];
        Lengths { symbols, found }
    }

    /// Checks the `shape` given for the input `name` against its type and against earlier inputs.
    pub fn bind(&mut self, name: &str, ty: &Type, shape: &[usize]) -> Result<()> {
        let refuse = |reason: String| {
            let ty = ty.spelled(self.symbols);
            Err(Error::Request(format!(
                "the input `{name}` is {ty}, not {shape:?}{reason}"
            )))
        };
        if shape.len() != ty.shape.len() {
            return refuse(String::new());
        }
        for (dim, &length) in ty.shape.iter().zip(shape) {
            let Some(symbol) = dim.symbol else {
                if length != dim.bound {
                    return refuse(String::new());
                }
                continue;
            };
            let Symbol { name, bound } = &self.symbols[symbol];
            let known = *self.found[symbol].get_or_insert(length);
            if length > *bound {
                return refuse(format!(": {name} is at most {bound}"));
            } else if length != known {
                return refuse(format!(": {name} is {known} in another input"));
            }
        }
        Ok(())
    }

    /// Each symbol's length. One that no input has is at its bound.
    pub fn finish(self) -> Vec<usize> {
        let lengths = self.found.into_iter().zip(self.symbols);
        lengths
            .map(|(length, symbol)| length.unwrap_or(symbol.bound))
            .collect()
    }
}
