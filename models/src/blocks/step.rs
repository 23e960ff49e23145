//! The inputs of a step of a language model.

use std::cell::OnceCell;

use tensorkiln_ir::language::{self, Limits, PAGE};
use tensorkiln_ir::{Builder, DType, Dim, Op, Rule, Tensor, Type};

use super::{Cache, Scope};
use crate::{Error, Result};

/// The tokens of one step, as [`language`] lays them out.
pub(crate) struct Step<'g> {
    pub limits: Limits,
    pub tokens: Tensor<'g>,
    pub positions: Tensor<'g>,
    pub cache: Cache<'g>,
    /// The tokens that have outputs, if not all do.
    wanted: Option<Tensor<'g>>,
    /// Each token's slot, which only recurrent models ask for.
    slots: OnceCell<Tensor<'g>>,
}

impl<'g> Step<'g> {
    /// Declares the symbols and the inputs. A step of `whole` texts has outputs for all tokens.
    pub fn new(builder: &'g Builder, limits: &Limits, whole: bool) -> Self {
        let bounds = [limits.tokens, limits.sequences, limits.outputs];
        let [count, rows, outputs] =
            [0, 1, 2].map(|index| builder.symbol(language::SYMBOLS[index], bounds[index]));
        let input =
            |name, shape: &[Dim]| builder.input(name, Type::new(DType::I32, shape.to_vec()));
        let [tokens, positions, sequences] =
            [language::TOKENS, language::POSITIONS, language::SEQUENCES]
                .map(|name| input(name, &[count]));
        let pages = input(
            language::PAGES,
            &[rows, limits.context.div_ceil(PAGE).into()],
        );
        let wanted = (!whole).then(|| input(language::WANTED, &[outputs]));
        Step {
            limits: *limits,
            tokens,
            positions,
            cache: Cache::paged(limits.pages, [pages, sequences, positions], !whole),
            wanted,
            slots: if whole {
                sequences.into()
            } else {
                OnceCell::new()
            },
        }
    }

    /// A recurrence on a new state of the layer `w`, with `size` rows a head. The operands are the
    /// values and those of the rule.
    #[track_caller]
    pub fn recur(
        &self,
        w: &Scope<'_, 'g>,
        name: &str,
        rule: Rule,
        size: impl Into<Dim>,
        operands: &[Tensor<'g>],
    ) -> Tensor<'g> {
        let shape = [
            self.limits.sequences.into(),
            operands[0].dim(1),
            size.into(),
            operands[0].width(),
        ];
        let name = format!("{}{}{name}", language::RECURRENT, w.prefix);
        let state = w.builder.state(&name, Type::new(DType::F32, shape));
        let slots = self
            .slots
            .get_or_init(|| w.builder.input(language::SLOTS, self.tokens.ty()));
        let operands = [&[state, *slots, self.positions], operands].concat();
        w.builder.apply(Op::Recurrence { rule }, &operands, None)
    }

    /// Each token's row of a table of learned positions, which must cover the context.
    pub fn place(&self, table: Tensor<'g>) -> Result<Tensor<'g>> {
        let (context, known) = (self.limits.context, table.dim(0).bound);
        if context > known && table.shape().len() == 2 {
            let reason =
                format!("a context of {context} is more than the model's {known} positions");
            return Err(Error::Invalid(reason));
        }
        Ok(table.gather(self.positions))
    }

    /// In the last layer, the rows of `x` that have outputs: the others' work is done once their
    /// keys and values are cached. In other layers, `x`.
    pub fn narrow(&self, w: &Scope<'_, 'g>, x: Tensor<'g>) -> Tensor<'g> {
        let last = matches!(w.depth(), Ok(count) if count == w.layer + 1);
        let wanted = self.wanted.filter(|_| last);
        wanted.map_or(x, |wanted| x.gather(wanted))
    }
}
