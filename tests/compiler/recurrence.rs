//! Linear recurrences, over several runs of several sequences.

use tensorkiln_ir::{Bucket, DType, Derived, Number, Op, Rule, Type};

use crate::case::{Case, input};
use crate::harness::{check, full};

/// Each use of a rule, and whether it has a decay for each row.
pub const RULES: [(&str, Rule, bool); 8] = [
    ("ssm-convolution", Rule::Convolution, false),
    ("mamba", Rule::Selective, false),
    ("mamba-2", Rule::Linear, false),
    ("gla", Rule::Linear, true),
    ("wkv6", Rule::Lagged, true),
    ("wkv7", Rule::LowRank, true),
    ("gated-delta-net", Rule::Delta, false),
    ("kda", Rule::Delta, true),
];

/// For each stretch of a run: its slot, its first position, and how many tokens it has.
const RUNS: &[&[(i32, usize, usize)]] = &[
    &[(2, 0, 1)],
    &[(2, 1, 1)],
    &[(0, 0, 2), (2, 2, 35), (4, 0, 1)],
    &[],
    // Fewer tokens than slots, one of them twice, and slots that are clamped.
    &[(9, 1, 1), (-1, 2, 1), (4, 2, 1)],
    // A slot is taken by a new sequence, and two take turns.
    &[(2, 37, 2), (2, 0, 3), (0, 3, 1), (4, 3, 2), (0, 4, 18)],
    &[(2, 3, 1)],
];
const SLOTS: usize = 5;

/// The sizes are the heads, their groups, and the rows and the columns of a state.
pub fn case((name, rule, by_row): (&str, Rule, bool), sizes: [usize; 4]) -> Case {
    let [heads, groups, rows, columns] = sizes;
    let name = format!("recurrence/{name}/{heads}-{groups}x{rows}x{columns}");
    let counts = Vec::from_iter(
        RUNS.iter()
            .map(|run| run.iter().map(|stretch| stretch.2).sum()),
    );
    let most = counts.iter().copied().max().unwrap();
    let mut case = Case::new(name, |builder| {
        let tokens = builder.symbol("tokens", most);
        let floats = |name, heads, size| input(builder, name, DType::F32, tokens, &[heads, size]);
        let epsilon = Number(1e-6);
        let unit = |name, heads| floats(name, heads, rows).apply(Derived::L2Norm { epsilon });
        let table = || builder.weight("table", Type::new(DType::F16, [heads, columns, rows]));
        let mut operands = vec![builder.state(
            "state",
            Type::new(DType::F32, [SLOTS, heads, rows, columns]),
        )];
        operands.extend(
            ["slots", "positions"].map(|name| input(builder, name, DType::I32, tokens, &[])),
        );
        operands.push(floats("values", heads, columns));
        if rule != Rule::Convolution {
            let queries = input(builder, "queries", DType::F16, tokens, &[groups, rows]);
            operands.extend([queries, unit("keys", groups)]);
        }
        let decays = || (floats("decays", heads, if by_row { rows } else { 1 }) + 1.0).sigmoid();
        operands.extend(match rule {
            Rule::Linear | Rule::Delta => vec![decays(), floats("strengths", heads, 1).sigmoid()],
            Rule::Lagged => vec![decays()],
            Rule::LowRank => vec![decays(), unit("a", heads), unit("b", heads) * 0.5],
            Rule::Selective => vec![floats("steps", heads, columns).abs(), table().abs() * -20.0],
            Rule::Convolution => vec![table()],
        });
        builder.output("y", builder.apply(Op::Recurrence { rule }, &operands, None));
    })
    .runs(counts.iter().map(|&count| vec![count]));
    case.options.buckets = [1, 4, most].map(|tokens| Bucket(vec![tokens])).into();
    for (step, run) in case.steps.iter_mut().zip(RUNS) {
        let tokens = run.iter().flat_map(|&(slot, start, count)| {
            (start..start + count).map(move |position| (f64::from(slot), position as f64))
        });
        let (slots, positions) = tokens.unzip();
        step.inputs
            .extend([("slots".into(), slots), ("positions".into(), positions)]);
    }
    case
}

#[test]
fn every_rule() {
    let sizes = [
        [2, 1, 64, 64],
        [6, 2, 13, 85],
        [1, 1, 128, 128],
        [1, 1, 4, 300],
        [3, 3, 1, 1],
        [1, 1, 256, 16],
    ];
    let sizes = &sizes[..if full() { 6 } else { 2 }];
    check(
        RULES
            .into_iter()
            .flat_map(|rule| sizes.iter().map(move |&sizes| case(rule, sizes))),
    );
}
