//! Kernels as the expressions that they compute.

use std::collections::HashMap;

use super::describe::spelling;
use super::listing::{Line, fold};
use super::rows::{heading, rows};
use crate::ir::{
    Body, DType, Expr, ExprId, Exprs, Extent, Function, Kernel, Plan, ROW, Reduction, Store, Symbol,
};

/// The order of kernels in each bucket, then each distinct kernel in full.
pub(super) fn text(plan: &Plan) -> String {
    let (mut text, mut bodies) = (String::new(), Vec::new());
    for schedule in &plan.schedules {
        let mut numbers = HashMap::new();
        let lines = rows(plan, schedule).into_iter().filter_map(|row| {
            let kernel = row.kernel?;
            let number = *numbers.entry(kernel).or_insert_with(|| {
                let body = body(&plan.kernels[kernel].kernel, &plan.symbols);
                let known = bodies.iter().position(|known| *known == body);
                known.unwrap_or_else(|| {
                    bodies.push(body);
                    bodies.len() - 1
                })
            });
            let (text, names) = (format!("kernel {number}  {}", row.work), row.names);
            Some(Line {
                text,
                names,
                barrier: false,
            })
        });
        let lines = fold(&lines.collect::<Vec<_>>(), 1);
        text += &format!("{}\n{lines}\n", heading(plan, schedule));
    }
    let bodies = bodies.iter().enumerate();
    text + &Vec::from_iter(bodies.map(|(n, body)| format!("kernel {n}{body}"))).join("\n")
}

/// A kernel's arguments, which are `a0`, `a1` and so on, then its statements.
pub(super) fn body(kernel: &Kernel, symbols: &[Symbol]) -> String {
    let extent = |Extent { symbol, factor }| match symbol {
        None => factor.to_string(),
        Some(symbol) if factor == 1 => symbols[symbol].name.clone(),
        Some(symbol) => format!("{factor} * {}", symbols[symbol].name),
    };
    let arguments = kernel.arguments.iter().enumerate().map(|(slot, argument)| {
        let written = if argument.written { "mut " } else { "" };
        format!("a{slot}: {written}{}", argument.dtype)
    });
    let mut printer = Printer {
        exprs: &kernel.exprs,
        symbols,
        text: format!("({})\n", arguments.collect::<Vec<_>>().join(", ")),
    };
    match &kernel.body {
        Body::Loops(nests) => {
            for nest in nests {
                printer.line(1, &format!("for row in {}", extent(nest.rows)));
                printer.reductions(&nest.reductions);
                printer.stores(&format!("for column in {}", nest.columns), &nest.stores);
            }
        }
        Body::MatMul(matmul) => {
            let prologue = &matmul.prologue;
            printer.line(1, &format!("for row in {}", extent(matmul.rows)));
            printer.reductions(&prologue.reductions);
            let header = format!("input = for column in {}", matmul.depth);
            let [value, scale] = &printer.block(&header, &[prologue.value, prologue.scale])[..]
            else {
                unreachable!("a block gives a text for each root")
            };
            printer.line(3, &format!("{} * {}", enclosed(value), enclosed(scale)));
            for part in &matmul.parts {
                let lanes = Vec::from_iter((0..part.lanes).map(|lane| format!("lane{lane}")));
                let (columns, lanes, slot) = (part.columns, lanes.join(", "), part.weights);
                let header =
                    format!("for column in {columns} with {lanes} = input · a{slot}[column]");
                printer.stores(&header, &part.stores);
            }
        }
        Body::Lookup(lookup) => {
            printer.line(1, &format!("for row in {}", extent(lookup.rows)));
            printer.line(
                2,
                &format!("a2[row] = a0[clamp(a1[row], {})]", lookup.entries),
            );
        }
        Body::Recurrence(r) => {
            let (rule, result) = (r.rule, r.operands());
            printer.line(1, &format!("for row in {}", extent(r.tokens)));
            printer.line(
                2,
                &format!("a{result}[row] = {rule}(a0[a1[row]], a3[row], ..)"),
            );
        }
        Body::Attention(attention) => {
            printer.line(1, &format!("for row in {}", extent(attention.tokens)));
            let scale = attention.settings.scale.0 as f32;
            printer.line(
                2,
                &format!("a6[row] = softmax({scale:?} * a0[row] · a1) · a2"),
            );
            printer.line(3, "over positions 0..=a5[row] in the pages a3[a4[row]]");
        }
    }
    printer.text
}

struct Printer<'k> {
    exprs: &'k Exprs,
    symbols: &'k [Symbol],
    text: String,
}

impl Printer<'_> {
    fn line(&mut self, depth: usize, line: &str) {
        self.text += &format!("{}{line}\n", "  ".repeat(depth));
    }

    fn reductions(&mut self, reductions: &[Reduction]) {
        for (index, Reduction { by, length, value }) in reductions.iter().enumerate() {
            let header = format!("r{index} = {} for column in {length}", spelling(by));
            let value = self.block(&header, &[*value]).concat();
            self.line(3, &value);
        }
    }

    fn stores(&mut self, header: &str, stores: &[Store]) {
        let roots = Vec::from_iter(stores.iter().flat_map(|store| [store.index, store.value]));
        for (store, texts) in stores.iter().zip(self.block(header, &roots).chunks(2)) {
            self.line(3, &format!("a{}[{}] = {}", store.slot, texts[0], texts[1]));
        }
    }

    /// Prints `header` and a line for each long or shared expression, and spells `roots` with those.
    fn block(&mut self, header: &str, roots: &[ExprId]) -> Vec<String> {
        self.line(2, header);
        let order = self.exprs.reachable(roots.iter().copied());
        let mut uses: HashMap<ExprId, usize> = HashMap::new();
        let operands = order.iter().flat_map(|&id| self.exprs[id].operands());
        for id in operands.chain(roots.iter().copied()) {
            *uses.entry(id).or_default() += 1;
        }
        let (mut texts, mut named) = (HashMap::new(), 0);
        for id in order {
            let mut text = self.spell(&self.exprs[id], &texts);
            if text.len() > if uses[&id] > 1 { 12 } else { 64 } {
                self.line(3, &format!("t{named} = {text}"));
                (text, named) = (format!("t{named}"), named + 1);
            }
            texts.insert(id, text);
        }
        roots.iter().map(|root| texts[root].clone()).collect()
    }

    fn spell(&self, expr: &Expr, texts: &HashMap<ExprId, String>) -> String {
        let operand = |id: &ExprId| enclosed(&texts[id]);
        match expr {
            Expr::Float(number) => format!("{:?}", number.0 as f32),
            Expr::Variable { id: ROW, .. } => "row".into(),
            Expr::Variable { .. } => "column".into(),
            Expr::Length(symbol) => self.symbols[*symbol].name.clone(),
            Expr::Lane(lane) => format!("lane{lane}"),
            Expr::Reduced(index) => format!("r{index}"),
            Expr::Load { slot, index, .. } => format!("a{slot}[{}]", texts[index]),
            Expr::Sum { terms, offset } => {
                let mut terms = terms.clone();
                terms.sort_by_key(|&(_, coefficient)| -coefficient);
                let spelled = terms.iter().map(|(term, coefficient)| match coefficient {
                    1 => operand(term),
                    _ => format!("{coefficient} * {}", operand(term)),
                });
                let offset = (*offset != 0 || terms.is_empty()).then(|| offset.to_string());
                spelled.chain(offset).collect::<Vec<_>>().join(" + ")
            }
            Expr::Quotient(value, divisor) => format!("{} / {divisor}", operand(value)),
            Expr::Remainder(value, divisor) => format!("{} % {divisor}", operand(value)),
            Expr::Clamp { value, length } => format!("clamp({}, {length})", texts[value]),
            Expr::Convert(dtype, value) => format!("{}({})", DType::to_string(dtype), texts[value]),
            Expr::Apply(function, operands) => match infix(*function) {
                Some(sign) => format!("{} {sign} {}", operand(&operands[0]), operand(&operands[1])),
                None => {
                    let operands = Vec::from_iter(operands.iter().map(|id| texts[id].as_str()));
                    format!("{}({})", spelling(function), operands.join(", "))
                }
            },
        }
    }
}

fn infix(function: Function) -> Option<&'static str> {
    Some(match function {
        Function::Add => "+",
        Function::Sub => "-",
        Function::Mul => "*",
        Function::Div => "/",
        Function::Less => "<",
        Function::LessEqual => "<=",
        Function::Equal => "==",
        _ => return None,
    })
}

/// `text`, in parentheses if it has an operator outside all brackets.
fn enclosed(text: &str) -> String {
    let mut depth = 0;
    let open = text.chars().any(|c| {
        depth += i32::from("([".contains(c)) - i32::from(")]".contains(c));
        c == ' ' && depth == 0
    });
    if open {
        format!("({text})")
    } else {
        text.into()
    }
}
