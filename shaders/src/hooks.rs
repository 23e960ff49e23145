//! The generated functions that `functions.glsl` declares, for loop nests and for matmuls.

use tensorkiln_ir::{Body, DType, ExprId, Reducer, Reduction, Store};

use crate::Job;
use crate::expression::Statements;
use crate::shader::{Shader, table};

/// The reductions of each nest, and the stores of each part.
fn pieces<'j>(job: Job<'j>) -> (Vec<&'j [Reduction]>, Vec<&'j [Store]>) {
    match &job.kernel.body {
        Body::Loops(nests) => nests
            .iter()
            .map(|nest| (&nest.reductions[..], &nest.stores[..]))
            .unzip(),
        Body::MatMul(matmul) => (
            vec![&matmul.prologue.reductions],
            matmul.parts.iter().map(|part| &part.stores[..]).collect(),
        ),
        Body::Lookup(_) | Body::Attention(_) | Body::Recurrence(_) => Default::default(),
    }
}

/// Adds the sizes that `functions.glsl` needs before the hooks.
pub(crate) fn sized<'j>(shader: Shader<'j>, job: Job<'j>) -> Shader<'j> {
    let (reductions, stores) = pieces(job);
    let most_reductions = reductions.iter().map(|nest| nest.len()).fold(1, usize::max);
    let most_stores = stores.iter().map(|part| part.len()).fold(1, usize::max);
    shader.numbers(&[
        ("PARTS", stores.len()),
        ("MAX_REDUCTIONS", most_reductions),
        ("MAX_STORES", most_stores),
    ])
}

pub(crate) fn hooks(job: Job<'_>) -> String {
    let (nests, parts) = pieces(job);
    let reductions = nests.concat();
    let mut text = table(
        "FIRST_REDUCTION",
        (0..=nests.len()).map(|nest| nests[..nest].concat().len()),
    );
    text += &table(
        "REDUCTION_LENGTH",
        reductions.iter().map(|reduction| reduction.length),
    );
    text += &table(
        "LARGEST",
        reductions
            .iter()
            .map(|reduction| u8::from(reduction.by == Reducer::Max)),
    );

    let terms = reductions
        .iter()
        .map(|reduction| quad(job, reduction.value, reduction.length));
    text += &switch(
        "vec4 reduction_values(const uint part, int row, int column)",
        terms,
        "return vec4(0);",
    );
    let computed = parts.iter().map(|stores| results(job, stores));
    text += &switch(
        "Results results(const uint part, int row, int column, vec2 lanes)",
        computed,
        "Results none; return none;",
    );
    let stored = parts.iter().map(|stores| {
        stores
            .iter()
            .enumerate()
            .map(|(at, one)| store(job, at, one))
            .collect()
    });
    text += &switch("void store(const uint part, Results done)", stored, "");

    if let Body::MatMul(matmul) = &job.kernel.body {
        let (value, scale) = (matmul.prologue.value, matmul.prologue.scale);
        text += &format!(
            "vec4 input_values(int row, int column) {{\n{}}}\n",
            quad(job, value, matmul.depth)
        );
        let body = Statements::new(job, [scale], None);
        text += &format!(
            "float input_scale(int row) {{\n{}    return {};\n}}\n",
            body.text,
            body.name(scale, 0)
        );
    }
    text
}

fn switch(head: &str, cases: impl Iterator<Item = String>, otherwise: &str) -> String {
    let cases: String = cases
        .enumerate()
        .map(|(part, body)| format!("  if (part == {part}) {{\n{body}  }}\n"))
        .collect();
    format!("{head} {{\n{cases}  {otherwise}\n}}\n")
}

fn quad(job: Job<'_>, value: ExprId, length: usize) -> String {
    let body = Statements::new(job, [value], Some(length));
    format!(
        "{}    return vec4({});\n",
        body.text,
        [0, 1, 2, 3].map(|lane| body.name(value, lane)).join(", ")
    )
}

fn results(job: Job<'_>, stores: &[Store]) -> String {
    let body = Statements::new(
        job,
        stores.iter().flat_map(|store| [store.index, store.value]),
        None,
    );
    let fields = stores.iter().enumerate().map(|(at, store)| {
        let (index, value) = (body.name(store.index, 0), body.name(store.value, 0));
        let bits = if job.kernel.exprs.dtype(store.value) == DType::I32 {
            "uint"
        } else {
            "floatBitsToUint"
        };
        format!("    done.index[{at}] = {index};\n    done.bits[{at}] = {bits}({value});\n")
    });
    format!(
        "{}    Results done;\n{}    return done;\n",
        body.text,
        fields.collect::<String>()
    )
}

fn store(job: Job<'_>, at: usize, store: &Store) -> String {
    let value = format!("uintBitsToFloat(done.bits[{at}])");
    let (view, value) = match job.kernel.arguments[store.slot].dtype {
        DType::F16 => ("OutHalves", format!("float16_t({value})")),
        DType::BF16 => (
            "OutShorts",
            format!("uint16_t(floatBitsToUint(to_bf16({value})) >> 16)"),
        ),
        _ => ("OutWords", format!("done.bits[{at}]")),
    };
    let guard = match job.kernel.exprs.may_skip(store.index) {
        true => format!("if (done.index[{at}] >= 0) "),
        false => String::new(),
    };
    format!(
        "    {guard}{view}(arguments[{}]).at[uint(done.index[{at}])] = {value};\n",
        store.slot
    )
}
