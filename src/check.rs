//! Compares each kernel of one run with the interpreter.

use std::collections::HashMap;

use crate::ir::{Array, DType, Graph, Home, Interpreter, Op, Plan, Selected, Step, Weights};
use crate::{Context, Error, Loader, Options, Result, lower};

/// The interpreter keeps each weight as an `f64`.
const MAX_WEIGHTS: usize = 1 << 30;

/// How far one result of a kernel is from the interpreter's, on the same operands.
#[derive(Clone, Debug)]
pub struct Deviation {
    /// The kernel.
    pub kernel: Selected,
    /// The root mean square of the error, as a share of that of the exact result.
    pub error: f64,
}

impl Deviation {
    /// Whether rounding cannot explain it. With quantized weights, activations may be rounded to 8
    /// bits, which costs several percent where a trained model has outliers.
    pub fn is_wrong(&self) -> bool {
        let mut arguments = self.kernel.kernel.arguments.iter();
        let rounds = arguments.any(|argument| matches!(argument.dtype, DType::Quantized(_)));
        self.error.is_nan() || self.error > if rounds { 0.2 } else { 0.01 }
    }
}

impl Loader {
    /// Runs `graph` once with each stored value as an output, and gives their deviations in order.
    /// `run` fills and runs a new context, and gives the lengths that it used.
    pub fn check(
        &self,
        graph: &Graph,
        weights: &dyn Weights,
        options: &Options,
        run: &dyn Fn(&mut Context) -> Result<Vec<usize>>,
    ) -> Result<Vec<Deviation>> {
        let sizes = graph
            .nodes
            .iter()
            .filter(|node| matches!(node.op, Op::Weight { .. }));
        let count: usize = sizes.map(|node| node.ty.count()).sum();
        if count > MAX_WEIGHTS {
            let reason = format!("the model has {count} weights, and a check takes {MAX_WEIGHTS}");
            return Err(Error::Request(reason));
        }
        let graph = tensorkiln_passes::exposed(graph)?;
        let (target, gpus) = self.resolve()?;
        let plan = lower(&graph, &target, options)?;
        let executable = self.load_plan(&graph, weights, plan, gpus)?;
        let (plan, mut context) = (executable.plan(), executable.context()?);
        let lengths = run(&mut context)?;

        let mut inputs = HashMap::new();
        for (index, port) in plan.inputs.iter().enumerate() {
            let count = port
                .ty
                .shape
                .iter()
                .map(|dim| dim.length(&lengths))
                .product();
            let values = port.ty.dtype.numbers(context.input_mut(index), count);
            inputs.insert(port.name.clone(), values);
        }
        let mut interpreter = Interpreter::new(&graph, weights)?;
        let outputs = interpreter.graph().outputs.iter().enumerate();
        let outputs: HashMap<_, _> = outputs.map(|(index, &(_, value))| (value, index)).collect();
        let mut deviations = Vec::new();
        interpreter.trace_with(&lengths, &inputs, &mut |value, exact| {
            let index = *outputs.get(&value)?;
            let dtype = plan.outputs[index].ty.dtype;
            let data = dtype.numbers(context.output(index), exact.data.len());
            deviations.extend(writer(plan, &lengths, index).map(|kernel| Deviation {
                kernel: kernel.clone(),
                error: distance(&exact.data, &data),
            }));
            // Going on from the device's values keeps errors from adding up.
            let shape = exact.shape.clone();
            Some(Array { shape, data })
        })?;
        Ok(deviations)
    }
}

/// The kernel that computes an output, in a run with these lengths.
fn writer<'p>(plan: &'p Plan, lengths: &[usize], output: usize) -> Option<&'p Selected> {
    let schedule = plan
        .schedules
        .iter()
        .find(|one| one.bucket.holds(lengths))?;
    let mut place = schedule
        .buffers
        .iter()
        .position(|buffer| buffer.home == Home::Output(output))?;
    schedule.steps.iter().rev().find_map(|step| match step {
        &Step::Transfer { from, to } if to == place => {
            place = from;
            None
        }
        Step::Run {
            kernel, arguments, ..
        } => {
            let slot = arguments.iter().position(|&argument| argument == place)?;
            let selected = &plan.kernels[*kernel];
            selected.kernel.arguments[slot].written.then_some(selected)
        }
        _ => None,
    })
}

/// The root mean square of the differences, over that of the finite `expected` values.
pub(crate) fn distance(expected: &[f64], found: &[f64]) -> f64 {
    let pairs = expected.iter().zip(found);
    let differing = pairs.filter(|(a, b)| a != b && !(a.is_nan() && b.is_nan()));
    let error: f64 = differing.map(|(a, b)| (a - b).powi(2)).sum();
    let size: f64 = expected
        .iter()
        .filter(|a| a.is_finite())
        .map(|a| a * a)
        .sum();
    (error / size.max(f64::MIN_POSITIVE)).sqrt()
}
