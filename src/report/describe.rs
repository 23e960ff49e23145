//! A kernel in one line. Kernels hold only primitives, so familiar ops are found again by shape.

use std::collections::HashSet;

use serde::Serialize;

use super::size;
use super::summary::distinct;
use crate::ir::{Body, Expr, ExprId, Exprs, Extent, Kernel, Reducer, Reduction, Selected, Store};

/// Ops as their definitions spell them, in prefix form. `_` is a literal, a capital is an operand,
/// and `?` is anything that need not be named.
const IDIOMS: &[(&str, &str)] = &[
    ("softmax", "mul exp sub X max highest X _ div _ max sum ? _"),
    (
        "layer_norm",
        "mul sub X div sum X _ div _ sqrt add div sum ? _ _",
    ),
    ("rms_norm", "mul X div _ sqrt add div sum mul X X _ _"),
    ("rms_norm", "div _ sqrt add div sum mul X X _ _"),
    ("gelu", "mul X select less X _ ? ?"),
    ("gelu_tanh", "mul X div _ add _ exp mul mul mul X ? _ _"),
    ("sigmoid", "div _ add _ exp mul X _"),
    ("silu", "div X add _ exp mul X _"),
    ("tanh", "sub _ div _ add exp mul X _ _"),
    ("rope", "sub mul lane ? mul lane ?"),
    ("rope", "add mul lane ? mul lane ?"),
];

/// A kernel's kind and what is fused into it, such as
/// `matvec  rms_norm → q4_k[28672 x 4096] → silu·mul`.
pub fn describe(selected: &Selected) -> String {
    let (kind, work) = parts(selected);
    format!("{kind}  {work}")
}

pub(super) fn parts(selected: &Selected) -> (&'static str, String) {
    let Kernel {
        arguments,
        exprs,
        body,
    } = &selected.kernel;
    let rows = |extent: Extent| extent.bound(&selected.bucket);
    let arrows = |stages: &[String]| {
        let stages = stages.iter().filter(|stage| !stage.is_empty());
        stages.cloned().collect::<Vec<_>>().join(" → ")
    };
    match body {
        Body::Loops(nests) => {
            let nests = nests.iter().map(|nest| {
                let width = nest
                    .reductions
                    .iter()
                    .fold(nest.columns, |most, r| most.max(r.length));
                let ops = stored(exprs, &nest.reductions, &nest.stores);
                let ops = if ops.is_empty() { "copy" } else { &ops };
                format!("{ops} [{} x {width}]", rows(nest.rows))
            });
            ("loops", distinct(nests).join(" | "))
        }
        Body::MatMul(matmul) => {
            let prologue = &matmul.prologue;
            let before = ops(
                exprs,
                &prologue.reductions,
                [prologue.scale, prologue.value],
                None,
            );
            let products = matmul.parts.iter().map(|part| {
                let (dtype, count) = (arguments[part.weights].dtype, part.columns * part.lanes);
                let matrix = format!("{dtype}[{count} x {}]", matmul.depth);
                arrows(&[matrix, stored(exprs, &[], &part.stores)])
            });
            let products = products.collect::<Vec<_>>().join(" | ");
            let kind = if rows(matmul.rows) == 1 {
                "matvec"
            } else {
                "matmul"
            };
            (kind, arrows(&[before, products]))
        }
        Body::Lookup(lookup) => {
            let dtype = arguments[0].dtype;
            (
                "lookup",
                format!("{dtype}[{} x {}]", lookup.entries, lookup.depth),
            )
        }
        Body::Recurrence(r) => {
            let (rule, heads, keys, values) = (r.rule, r.heads, r.key_size, r.value_size);
            (
                "scan",
                format!("{rule}, {heads} heads of {keys} x {values}"),
            )
        }
        Body::Attention(attention) => {
            let (heads, size, kv_heads) =
                (attention.heads, attention.keys.size, attention.kv_heads);
            let window = attention.settings.window.map(|n| format!(", window {n}"));
            let cap = attention
                .settings
                .soft_cap
                .map(|n| format!(", cap {}", n.0));
            let types = Some(attention.types()).filter(|&types| types != Default::default());
            let types = types.map(|types| format!(", cache {types}"));
            let rest: String = [window, cap, types].into_iter().flatten().collect();
            (
                "attention",
                format!("{heads} heads of {size} over {kv_heads}{rest}"),
            )
        }
    }
}

/// A kernel's tier and tile, such as `integer-dot, 8 rows, 4.5 KiB shared`.
pub(super) fn configuration(selected: &Selected) -> String {
    let (config, tile) = (&selected.config, selected.config.tile);
    let mut facts = vec![config.tier.to_string()];
    let mut add = |holds: bool, fact: String| facts.extend(holds.then_some(fact));
    add(
        tile.rows * tile.columns > 0,
        format!("tile {}x{}", tile.rows, tile.columns),
    );
    add(
        tile.rows > 0 && tile.columns == 0,
        format!("{} rows", tile.rows),
    );
    add(
        tile.columns > 0 && tile.rows == 0,
        format!("{} columns", tile.columns),
    );
    add(tile.threads > 0, format!("{} threads", tile.threads));
    add(tile.split > 1, format!("split {}", tile.split));
    add(tile.shares > 1, format!("shares {}", tile.shares));
    add(tile.reuse > 1, format!("reuse {}", tile.reuse));
    add(tile.staged, "staged".into());
    add(
        config.shared_bytes > 0,
        format!("{} shared", size(config.shared_bytes)),
    );
    facts.join(", ")
}

/// The name that serde gives to a variant without fields.
pub(super) fn spelling(variant: impl Serialize) -> String {
    let name = serde_json::to_value(variant).unwrap_or_default();
    name.as_str().unwrap_or_default().into()
}

fn is_indirect(exprs: &Exprs, index: ExprId) -> bool {
    exprs.reads(index, |expr| matches!(expr, Expr::Load { .. }))
}

fn stored(exprs: &Exprs, reductions: &[Reduction], stores: &[Store]) -> String {
    if stores.iter().any(|store| exprs.may_skip(store.index)) {
        return "top_k".into();
    }
    let scatters = stores.iter().any(|store| is_indirect(exprs, store.index));
    let values = stores.iter().map(|store| store.value);
    ops(exprs, reductions, values, scatters.then_some("scatter"))
}

/// The names of the ops that compute `roots`, each once, in the order in which they are computed.
fn ops(
    exprs: &Exprs,
    reductions: &[Reduction],
    roots: impl IntoIterator<Item = ExprId>,
    last: Option<&str>,
) -> String {
    let tree = Tree { exprs, reductions };
    let (mut seen, mut found) = (HashSet::new(), Vec::new());
    let mut pending: Vec<ExprId> = roots.into_iter().collect();
    while let Some(id) = pending.pop() {
        if !seen.insert(id) {
            continue;
        }
        let idiom = IDIOMS.iter().find_map(|&(name, pattern)| {
            let mut operand = None;
            let matches = tree.matches(id, &mut pattern.split(' '), &mut operand);
            matches.then(|| (name.to_string(), Vec::from_iter(operand)))
        });
        // A norm's scale is computed last, but belongs right after what it scales.
        let after = idiom
            .as_ref()
            .and_then(|(_, operand)| operand.first().copied());
        let (name, operands) = idiom.unwrap_or_else(|| tree.node(id));
        pending.extend(operands);
        if !["", "_", "lane"].contains(&&*name) {
            found.push(((after.unwrap_or(id), id), name.replace("highest", "max")));
        }
    }
    found.sort();
    let names = found.iter().map(|(_, name)| name.as_str());
    distinct(names.chain(last)).join("·")
}

/// Expressions as a tree of values: through reductions, and without the arithmetic of indices.
struct Tree<'k> {
    exprs: &'k Exprs,
    reductions: &'k [Reduction],
}

impl Tree<'_> {
    fn node(&self, id: ExprId) -> (String, Vec<ExprId>) {
        match &self.exprs[id] {
            Expr::Float(_) => ("_".into(), Vec::new()),
            Expr::Lane(_) => ("lane".into(), Vec::new()),
            Expr::Apply(function, operands) => (spelling(function), operands.clone()),
            Expr::Convert(_, operand) => ("cast".into(), vec![*operand]),
            Expr::Load { index, .. } if is_indirect(self.exprs, *index) => {
                ("gather".into(), Vec::new())
            }
            &Expr::Reduced(index) => {
                let Reduction { by, value, .. } = self.reductions[index];
                let name = if by == Reducer::Sum { "sum" } else { "highest" };
                (name.into(), vec![value])
            }
            _ => (String::new(), Vec::new()),
        }
    }

    fn matches<'p>(
        &self,
        id: ExprId,
        pattern: &mut impl Iterator<Item = &'p str>,
        operand: &mut Option<ExprId>,
    ) -> bool {
        match pattern.next() {
            Some("?") => true,
            Some("X") => *operand.get_or_insert(id) == id,
            token => {
                let (name, operands) = self.node(id);
                token == Some(&name) && operands.iter().all(|&o| self.matches(o, pattern, operand))
            }
        }
    }
}
