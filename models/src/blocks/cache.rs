//! The paged KV cache, and attention over it.

use std::cell::RefCell;
use std::collections::HashMap;

use tensorkiln_ir::language::PAGE;
use tensorkiln_ir::{Attention, Builder, DType, Dim, Function, Op, Reducer, Tensor, Type};

use super::Scope;

/// Where some rows' keys and values are kept, and which of those each query sees.
pub(crate) struct Cache<'g> {
    pages: usize,
    /// The page table, and for each query its sequence and the last position that it sees.
    pub view: [Tensor<'g>; 3],
    /// Where each key and value goes.
    slots: Tensor<'g>,
    /// If nothing is kept between runs, layers take turns in the same states. These are their
    /// latest versions.
    reused: Option<RefCell<HashMap<String, Tensor<'g>>>>,
}

impl<'g> Cache<'g> {
    /// A cache of `pages`, for tokens at `positions` of `sequences`, whose pages `table` lists. Each
    /// sees the positions up to its own. Unless it is `kept`, a run must hold whole sequences.
    pub fn paged(pages: usize, [table, sequences, positions]: [Tensor<'g>; 3], kept: bool) -> Self {
        // A gather indexes one axis, so the page is picked from its row by a masked sum.
        let index = positions / PAGE as f64;
        let columns = table.builder().iota(table.width());
        let here = columns.map(Function::Equal, &[index.unsqueeze(1)]);
        let page = (table.gather(sequences) * here).cast(DType::F32);
        let page = page.reduce(Reducer::Sum).reshape_last(1, &[]);
        Cache {
            pages,
            view: [table, sequences, positions],
            slots: (page.cast(DType::I32) - index) * PAGE as f64 + positions,
            reused: (!kept).then(RefCell::default),
        }
    }

    /// A cache for one sequence of `rows`, all of which each of the `queries` sees.
    pub fn whole(builder: &'g Builder, rows: Dim, queries: Dim, kept: bool) -> Self {
        let pages = rows.bound.div_ceil(PAGE);
        let table = builder.iota(pages).unsqueeze(0);
        let each = |value| builder.constant([value as f64], Type::new(DType::I32, [queries]));
        Cache {
            pages,
            view: [table, each(0), each(rows.bound - 1)],
            slots: builder.iota(rows),
            reused: (!kept).then(RefCell::default),
        }
    }

    /// Adds the keys and values to the cache of the layer `w`, and attends to it and to the
    /// layer's sinks, if it has any.
    pub fn attend(
        &self,
        w: &Scope<'_, 'g>,
        [queries, keys, values]: [Tensor<'g>; 3],
        settings: Attention,
    ) -> Tensor<'g> {
        let [keys, values] = [("keys", keys), ("values", values)].map(|(name, rows)| {
            let (heads, size) = (rows.dim(1).bound, rows.dim(2).bound);
            let ty = Type::new(DType::F16, [self.pages, PAGE, heads, size]);
            let Some(reused) = &self.reused else {
                let state = w.builder.state(&format!("{}{name}", w.prefix), ty);
                return state.scatter(self.slots, rows);
            };
            let mut reused = reused.borrow_mut();
            let entry = reused.entry(format!("{name}.{heads}x{size}"));
            let state = entry.or_insert_with_key(|name| w.builder.state(name, ty));
            *state = state.scatter(self.slots, rows);
            *state
        });
        let [table, sequences, last] = self.view;
        let mut operands = vec![queries, keys, values, table, sequences, last];
        operands.extend(w.optional("attn_sinks.weight"));
        w.builder
            .apply(Op::Attention(settings), &operands, None)
            .join_heads()
    }
}
