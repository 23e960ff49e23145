//! The paged KV cache, and attention over it.

use std::cell::RefCell;
use std::collections::HashMap;

use tensorkiln_ir::language::PAGE;
use tensorkiln_ir::{
    Attention, Builder, CacheType, CacheTypes, DType, Derived, Dim, Function, Op, Reducer, Tensor,
    Type,
};

use super::Scope;

/// Where some rows' keys and values are kept, and which of those each query sees.
pub(crate) struct Cache<'g> {
    pages: usize,
    pub types: CacheTypes,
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
            types: CacheTypes::default(),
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
            types: CacheTypes::default(),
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
        let ([key_type, value_type], size) = (self.types.0, values.width());
        let [queries, keys] = [queries, keys].map(|heads| mixed(heads, key_type));
        let (keys, key_scales) = self.add(w, "keys", key_type, keys);
        let (values, value_scales) = self.add(w, "values", value_type, values);
        let [table, sequences, last] = self.view;
        let mut operands = vec![queries, keys, values, table, sequences, last];
        let sinks = w.optional("attn_sinks.weight");
        operands.extend([sinks, key_scales, value_scales].into_iter().flatten());
        let attended = w.builder.apply(Op::Attention(settings), &operands, None);
        attended.slice(2, 0, size).join_heads()
    }

    /// The cache `name` with these rows in it, and its scales if it is quantized.
    fn add(
        &self,
        w: &Scope<'_, 'g>,
        name: &str,
        ty: CacheType,
        rows: Tensor<'g>,
    ) -> (Tensor<'g>, Option<Tensor<'g>>) {
        if !ty.is_quantized() {
            return (self.write(w, name, ty.dtype(), rows), None);
        }
        let [words, scales] = ty.quantize(padded(rows, ty));
        (
            self.write(w, name, ty.dtype(), words),
            Some(self.write(w, &format!("{name}.scales"), DType::F16, scales)),
        )
    }

    fn write(&self, w: &Scope<'_, 'g>, name: &str, dtype: DType, rows: Tensor<'g>) -> Tensor<'g> {
        let (heads, size) = (rows.dim(1).bound, rows.dim(2).bound);
        let ty = Type::new(dtype, [self.pages, PAGE, heads, size]);
        let Some(reused) = &self.reused else {
            let state = w.builder.state(&format!("{}{name}", w.prefix), ty);
            return state.scatter(self.slots, rows);
        };
        let mut reused = reused.borrow_mut();
        let entry = reused.entry(format!("{name}.{heads}x{size}"));
        let state = entry.or_insert_with_key(|name| w.builder.state(name, ty));
        *state = state.scatter(self.slots, rows);
        *state
    }
}

/// Queries or keys, for a cache of this type. Trained keys have a few large elements, which would
/// set their blocks' scales. A Hadamard matrix spreads them, and changes no product.
fn mixed(heads: Tensor<'_>, ty: CacheType) -> Tensor<'_> {
    const SIZE: usize = CacheType::BLOCK;
    if !ty.is_quantized() {
        return heads;
    }
    let sign = |at: usize| (-1f64).powi(((at / SIZE) & (at % SIZE)).count_ones() as i32);
    let entries = (0..SIZE * SIZE).map(|at| sign(at) / (SIZE as f64).sqrt());
    let matrix = (heads.builder()).constant(entries, Type::new(DType::F32, [SIZE, SIZE]));
    // The large ones are at RoPE's low frequencies, so each block takes from all over the head.
    let heads = padded(heads, ty);
    let blocks = heads
        .heads(heads.width().bound / SIZE)
        .permute(&[0, 1, 3, 2]);
    blocks.matmul(matrix).join_heads()
}

/// Heads with zeros at their ends, if a cache of this type needs them for whole blocks.
fn padded(heads: Tensor<'_>, ty: CacheType) -> Tensor<'_> {
    let size = heads.width().bound;
    match size.next_multiple_of(CacheType::BLOCK) - size {
        after @ 1.. if ty.is_quantized() => heads.apply(Derived::Pad {
            axis: 2,
            before: 0,
            after,
        }),
        _ => heads,
    }
}
