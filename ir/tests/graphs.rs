//! The text form, the verifier, and the simplification of index expressions.

use std::collections::HashMap;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use tensorkiln_ir::{
    Builder, DType, Expr, ExprId, Exprs, Function, Graph, Interpreter, Type, Value, expand,
};

/// Every op, with every kind of attribute.
const EVERY_OP: &str = include_str!("every_op.txt");

#[test]
fn printing_and_parsing_are_inverses() {
    let graph: Graph = EVERY_OP.parse().unwrap();
    for graph in [expand(&graph, |_, _| false).unwrap(), graph] {
        assert_eq!(graph.to_string().parse(), Ok(graph));
    }
}

#[test]
fn text_may_be_saved_by_any_editor() {
    let saved = format!(
        "\u{feff}{}",
        EVERY_OP.replace('\n', " \t# a remark\r\n\r\n\t")
    );
    assert_eq!(saved.parse(), Ok(EVERY_OP.parse::<Graph>().unwrap()));
}

#[test]
fn damaged_text_is_refused_or_expands() {
    let mut random = StdRng::seed_from_u64(0);
    let numbers = [
        "0",
        "1",
        "2",
        "3",
        "64",
        "65537",
        "4294967296",
        "18446744073709551615",
        "-1",
    ];
    let (mut refused, mut accepted) = (0, 0);
    for _ in 0..3000 {
        let mut lines: Vec<String> = EVERY_OP.lines().map(String::from).collect();
        lines.truncate(random.random_range(2..=lines.len()));
        let line = lines.last_mut().unwrap();
        let digits: Vec<usize> = line.match_indices(char::is_numeric).map(|m| m.0).collect();
        let operand = line.rfind(" %").map(|at| at + 2);
        match (
            digits.choose(&mut random),
            operand,
            random.random_range(0..3),
        ) {
            (Some(&at), _, 0) => line.replace_range(at..=at, numbers.choose(&mut random).unwrap()),
            (_, Some(at), 1) => {
                let end = line[at..]
                    .find(' ')
                    .map_or(line.len(), |length| at + length);
                let others = ["x", "ids", "w", "cache", "c", "count", "p", "r"];
                line.replace_range(at..end, others.choose(&mut random).unwrap());
            }
            _ => line.truncate(line.floor_char_boundary(random.random_range(0..line.len()))),
        }
        match lines.join("\n").parse::<Graph>() {
            Ok(graph) => {
                let expanded = expand(&graph, |_, _| false);
                assert!(expanded.is_ok(), "{:?}: {expanded:?}", lines.last());
                accepted += 1;
            }
            Err(error) => {
                assert_eq!(error.place, format!("line {}", lines.len()));
                refused += 1;
            }
        }
    }
    assert!(refused > 1000 && accepted > 100, "{refused} and {accepted}");
}

#[test]
fn each_broken_rule_is_named_with_its_line() {
    let start = "symbol n <= 4\n%x = input name=\"x\" : f32[n, 6]\n%i = input name=\"i\" : i32[n]\n\
        %s = state name=\"s\" : f32[4, 6]\n%view = reshape %s : f32[24]\n%t = scatter %s %i %x\n";
    for (line, reason) in [
        ("%y = add %x %z", "%z is not defined"),
        ("%x = abs %x", "%x is defined twice"),
        ("%y = frobnicate %x", "`frobnicate` is not an op"),
        ("%y = abs %x %x", "does not take 2 operands"),
        ("%y = abs %x : f32[n, 7]", "gives f32[n, 6], not f32[n, 7]"),
        ("%y = exp %i", "needs floats"),
        ("%y = add %x %t", "needs operands of one shape"),
        (
            "%y = reshape %x : f32[24]",
            "must keep the elements and symbolic axes",
        ),
        (
            "%y = slice %x axis=1 start=5 step=1 : f32[n, 2]",
            "reaches outside axis 1",
        ),
        (
            "%y = permute %x axes=[0, 0]",
            "needs each axis exactly once",
        ),
        (
            "%y = input name=\"x\" : f32[1]",
            "the name `x` is used twice",
        ),
        (
            "%y = input name=\"y\" : f32[65536, 65536]",
            "has more than 2147483647 elements",
        ),
        (
            "%y = weight name=\"y\" : q4_k[2, 100]",
            "whole q4_k blocks of 256",
        ),
        ("%y = abs %s", "a scatter has replaced"),
        ("%y = abs %view", "a scatter has replaced"),
        ("%y = scatter %x %i %x", "writes to a state only"),
        (
            "%y = top_k %x k=7",
            "needs a k from 1 to the length of a row",
        ),
        (
            "%y = max_pool %x size=[7]",
            "a window that is larger than its input",
        ),
        (
            "%y = pad %x axis=0 before=1 after=0",
            "needs an axis 0 of fixed length",
        ),
        ("output \"y\" = %s", "a scatter has replaced"),
    ] {
        let error = format!("{start}{line}").parse::<Graph>().unwrap_err();
        assert_eq!(error.place, "line 7");
        assert!(error.reason.contains(reason), "{line}: {error}");
    }
}

#[test]
fn a_recurrence_has_its_state_to_itself() {
    let start = "%s = state name=\"s\" : f32[2, 1, 4, 6]\n%i = iota : i32[3]\n\
        %v = input name=\"v\" : f32[3, 1, 6]\n%f = weight name=\"f\" : f16[1, 6, 4]";
    let scan = "%y = recurrence %s %i %i %v %f rule=\"convolution\"";
    let parse = |lines: [&str; 2]| [start, lines[0], lines[1]].join("\n").parse::<Graph>();
    let graph = parse([scan, ""]).unwrap();
    assert_eq!(graph.to_string().parse(), Ok(graph));
    for (lines, reason) in [
        (["%z = abs %s", scan], "needs a state of its own"),
        ([scan, "%z = abs %s"], "reads the state of a recurrence"),
        (
            [&scan.replace("%f", "%v"), ""],
            "needs f32[1, 6, 4] as its operand 4",
        ),
        (
            [&scan.replace("convolution", "delta"), ""],
            "takes 8 operands",
        ),
    ] {
        let error = parse(lines).unwrap_err();
        assert!(error.reason.contains(reason), "{lines:?}: {error}");
    }
}

#[test]
fn a_graph_made_by_hand_is_verified_before_it_runs() {
    let mut graph: Graph = "%x = iota : i32[2]\n%y = add %x %x".parse().unwrap();
    graph.nodes[1].operands[0] = Value(1);
    let error = Interpreter::new(&graph, &HashMap::new()).unwrap_err();
    assert_eq!(error.to_string(), "%1: %1 is read before it is defined");
}

#[test]
fn a_builder_names_the_line_and_the_tensor_of_the_first_mistake() {
    let builder = Builder::default();
    let x = builder.input("x", Type::new(DType::F32, [2, 8]));
    let w = builder.weight("ffn_up", Type::new(DType::F16, [4, 9]));
    let (y, line) = (x.matmul(w), line!());
    builder.output("y", y.softmax() + x);
    let error = builder.finish().unwrap_err();
    assert!(
        error.place.contains(&format!("graphs.rs:{line}:")),
        "{error}"
    );
    assert!(error.reason.contains("`ffn_up` f16[4, 9]"), "{error}");
}

/// One step of integer arithmetic, given the values of its operands.
fn calculate(expr: &Expr, variables: [i64; 3], of: impl Fn(ExprId) -> i64) -> i64 {
    match *expr {
        Expr::Variable { id, .. } => variables[id],
        Expr::Sum { ref terms, offset } => {
            offset + terms.iter().map(|&(t, c)| of(t) * c).sum::<i64>()
        }
        Expr::Quotient(value, _) | Expr::Remainder(value, _) if of(value) < 0 => {
            panic!("{expr:?} has a negative operand")
        }
        Expr::Quotient(value, divisor) => of(value) / divisor as i64,
        Expr::Remainder(value, divisor) => of(value) % divisor as i64,
        Expr::Clamp { value, length } => of(value).clamp(0, length as i64 - 1),
        Expr::Apply(function, ref operands) => {
            let operands: Vec<f64> = operands.iter().map(|&id| of(id) as f64).collect();
            function.evaluate(&operands, true) as i64
        }
        _ => unreachable!("the test makes no {expr:?}"),
    }
}

fn value(exprs: &Exprs, id: ExprId, variables: [i64; 3]) -> i64 {
    let mut values = HashMap::new();
    for id in exprs.reachable([id]) {
        values.insert(
            id,
            calculate(&exprs[id], variables, |operand| values[&operand]),
        );
    }
    values[&id]
}

/// Expressions as views, concatenations and gathers make them, against their plain meaning.
#[test]
fn simplification_keeps_every_value() {
    for seed in 0..1500 {
        let (mut random, mut exprs) = (StdRng::seed_from_u64(seed), Exprs::default());
        let bounds = [13, 6, 3].map(|most| random.random_range(1..=most));
        let point = |i: usize| {
            [
                i % bounds[0],
                i / bounds[0] % bounds[1],
                i / bounds[0] / bounds[1],
            ]
        };
        let points: Vec<_> = (0..bounds.iter().product())
            .map(|i| point(i).map(|v| v as i64))
            .collect();
        let variable = |id| {
            exprs.add(Expr::Variable {
                id,
                bound: bounds[id],
            })
        };
        let mut pool: Vec<ExprId> = (0..3).map(variable).collect();
        for _ in 0..10 {
            let [a, b, c] = [2, 4, 99]
                .map(|reach| pool[pool.len() - 1 - random.random_range(0..reach.min(pool.len()))]);
            let [m, n] = [(); 2].map(|()| *[1, 2, 3, 4, 6, 8, 12].choose(&mut random).unwrap());
            let sum = |terms: &[(ExprId, usize)], offset| Expr::Sum {
                terms: terms.iter().map(|&(term, by)| (term, by as i64)).collect(),
                offset,
            };
            let expr = match random.random_range(0..8) {
                0 | 1 => sum(&[(a, m), (c, 1)], random.random_range(0..3) * n as i64),
                2 => Expr::Quotient(b, m),
                3 => Expr::Remainder(b, m),
                4 | 5 => {
                    let [high, low] = [Expr::Quotient, Expr::Remainder].map(|f| exprs.add(f(a, m)));
                    let high =
                        [high, exprs.add(Expr::Remainder(high, n))][random.random_range(0..2)];
                    sum(
                        &[(high, m * n), (low, n), (c, random.random_range(0..2))],
                        0,
                    )
                }
                6 => Expr::Clamp {
                    value: exprs.add(sum(&[(a, 1)], -(n as i64))),
                    length: m,
                },
                _ => {
                    let limit = exprs.int(m as i64);
                    let less = Expr::Apply(Function::Less, vec![a, limit]);
                    let folded = checked(&mut exprs, less, &points, seed);
                    let value = checked(
                        &mut exprs,
                        Expr::Apply(Function::Select, vec![folded, b, c]),
                        &points,
                        seed,
                    );
                    Expr::Clamp { value, length: 50 }
                }
            };
            pool.push(checked(&mut exprs, expr, &points, seed));
        }
    }
}

/// Adds `expr`, and compares what it became with what it says, at every point.
fn checked(exprs: &mut Exprs, expr: Expr, points: &[[i64; 3]], seed: u64) -> ExprId {
    let id = exprs.add(expr.clone());
    for &point in points {
        let expected = calculate(&expr, point, |operand| value(exprs, operand, point));
        let found = value(exprs, id, point);
        assert_eq!(
            found, expected,
            "seed {seed}: {expr:?} at {point:?} in {exprs:?}"
        );
    }
    id
}
