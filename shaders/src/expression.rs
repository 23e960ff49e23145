//! Writes expressions as GLSL statements, for one column or for four neighbours at once.

use std::collections::HashSet;

use tensorkiln_ir::{COLUMN, DType, Expr, ExprId, Extent, Function};

use crate::Job;
use crate::shader::length;

/// The body of a function of `row`, `column` and `lanes`.
pub(crate) struct Statements<'j> {
    job: Job<'j>,
    /// The expressions that have a variable for each of four columns.
    fourfold: HashSet<ExprId>,
    pub(crate) text: String,
}

impl<'j> Statements<'j> {
    /// Computes `roots`. With `quad_of`, it does so for the four columns from `column`, which is a
    /// multiple of 4, in a row of that length; columns past its end repeat the last.
    pub(crate) fn new(
        job: Job<'j>,
        roots: impl IntoIterator<Item = ExprId>,
        quad_of: Option<usize>,
    ) -> Self {
        let exprs = &job.kernel.exprs;
        let mut body = Statements {
            job,
            fourfold: HashSet::new(),
            text: String::new(),
        };
        for id in exprs.reachable(roots) {
            let is_column = matches!(exprs[id], Expr::Variable { id: COLUMN, .. });
            let varies = is_column
                || exprs[id]
                    .operands()
                    .iter()
                    .any(|operand| body.fourfold.contains(operand));
            let ty = if exprs.dtype(id) == DType::I32 {
                "int"
            } else {
                "float"
            };
            let Some(length) = quad_of.filter(|_| varies) else {
                body.text += &format!("    {ty} e{} = {};\n", id.0, body.spell(id, 0));
                continue;
            };
            body.fourfold.insert(id);
            let vector = body.vector_load(id).filter(|_| length.is_multiple_of(4));
            if let Some(load) = &vector {
                body.text += &format!("    vec4 v{} = {load};\n", id.0);
            }
            for lane in 0..4 {
                let value = match (is_column, &vector) {
                    (true, _) if length.is_multiple_of(4) => format!("column + {lane}"),
                    (true, _) => format!("min(column + {lane}, {})", length - 1),
                    (_, Some(_)) => format!("v{}[{lane}]", id.0),
                    _ => body.spell(id, lane),
                };
                body.text += &format!("    {ty} {} = {value};\n", body.name(id, lane));
            }
        }
        body
    }

    pub(crate) fn name(&self, id: ExprId, lane: usize) -> String {
        if self.fourfold.contains(&id) {
            format!("e{}_{lane}", id.0)
        } else {
            format!("e{}", id.0)
        }
    }

    /// One load of all four values, if they are neighbouring floats that start at a multiple of 4.
    fn vector_load(&self, id: ExprId) -> Option<String> {
        let exprs = &self.job.kernel.exprs;
        let Expr::Load {
            slot,
            dtype: DType::F32,
            index,
        } = exprs[id]
        else {
            return None;
        };
        let (terms, offset) = exprs.linear(index);
        let suits = |&(term, coefficient): &(ExprId, i64)| match exprs[term] {
            Expr::Variable { id: COLUMN, .. } => coefficient == 1,
            _ => coefficient % 4 == 0 && !self.fourfold.contains(&term),
        };
        (offset % 4 == 0 && terms.iter().all(suits)).then(|| {
            format!(
                "Floats4(arguments[{slot}]).at[uint({}) / 4]",
                self.name(index, 0)
            )
        })
    }

    fn spell(&self, id: ExprId, lane: usize) -> String {
        let exprs = &self.job.kernel.exprs;
        let name = |id: ExprId| self.name(id, lane);
        match exprs[id] {
            Expr::Float(number) => float(number.0),
            Expr::Variable { id: COLUMN, .. } => "column".into(),
            Expr::Variable { .. } => "row".into(),
            Expr::Length(symbol) => format!(
                "int({})",
                length(
                    self.job,
                    Extent {
                        symbol: Some(symbol),
                        factor: 1
                    }
                )
            ),
            Expr::Lane(lane) => format!("lanes[{lane}]"),
            Expr::Reduced(reduction) => format!("reduced[{reduction}]"),
            Expr::Load { slot, dtype, index } => {
                let element = format!("(arguments[{slot}]).at[uint({})]", name(index));
                match dtype {
                    DType::I32 => format!("Ints{element}"),
                    DType::F16 => format!("float(Halves{element})"),
                    DType::BF16 => format!("uintBitsToFloat(uint(Shorts{element}) << 16)"),
                    _ => format!("Floats{element}"),
                }
            }
            Expr::Sum { ref terms, offset } => {
                let terms = terms.iter().map(|&(term, coefficient)| match coefficient {
                    1 => name(term),
                    _ => format!("{coefficient} * {}", name(term)),
                });
                let terms: Vec<String> = terms.collect();
                let offset = (offset != 0 || terms.is_empty()).then(|| offset.to_string());
                terms
                    .into_iter()
                    .chain(offset)
                    .collect::<Vec<_>>()
                    .join(" + ")
            }
            Expr::Quotient(value, divisor) => format!("int(uint({}) / {divisor}u)", name(value)),
            Expr::Remainder(value, divisor) => format!("int(uint({}) % {divisor}u)", name(value)),
            Expr::Clamp { value, length } => format!("clamp({}, 0, {})", name(value), length - 1),
            Expr::Convert(DType::F32, value) => format!("float({})", name(value)),
            Expr::Convert(dtype, value) => format!("to_{dtype}({})", name(value)),
            Expr::Apply(function, ref operands) => {
                let [a, b, c] = [0, 1, 2].map(|at| {
                    operands
                        .get(at)
                        .map_or(String::new(), |&operand| name(operand))
                });
                match function {
                    Function::Add => format!("{a} + {b}"),
                    Function::Sub => format!("{a} - {b}"),
                    Function::Mul => format!("{a} * {b}"),
                    Function::Div if exprs.dtype(id) == DType::I32 => {
                        format!("{b} > 0 ? {a} / max({b}, 1) : 0")
                    }
                    Function::Div => format!("{a} / {b}"),
                    Function::Min => format!("min({a}, {b})"),
                    Function::Max => format!("max({a}, {b})"),
                    Function::Less => format!("int({a} < {b})"),
                    Function::LessEqual => format!("int({a} <= {b})"),
                    Function::Equal => format!("int({a} == {b})"),
                    Function::Select => format!("{a} != 0 ? {b} : {c}"),
                    Function::Abs => format!("abs({a})"),
                    Function::Floor => format!("floor({a})"),
                    Function::Sqrt => format!("sqrt({a})"),
                    Function::Exp => format!("exp({a})"),
                    Function::Log => format!("log({a})"),
                    Function::Sin => format!("sin(wrapped({a}))"),
                    Function::Cos => format!("cos(wrapped({a}))"),
                }
            }
        }
    }
}

pub(crate) fn float(value: f64) -> String {
    match value as f32 {
        value if value.is_normal() || value == 0.0 => format!("{value:e}"),
        value => format!("uintBitsToFloat({:#x}u)", value.to_bits()),
    }
}
