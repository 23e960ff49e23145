//! Compiles cases, runs them, and reports every one that fails.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::env;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Mutex;
use std::time::Instant;

use tensorkiln_ir::{
    self as ir, Array, DType, Device, Graph, Interpreter, Plan, Program, Schedule,
};
use tensorkiln_runtime::{self as runtime, Context, Executable};

use crate::case::{Case, Step, encode, hash};
use crate::targets::{GPU, MACHINES, Machine};
use crate::tolerance::{Arithmetic, Variance, compare, too_loose, variances};
use crate::{plan, spirv};

/// The number in an environment variable.
pub fn number(variable: &str) -> Option<usize> {
    let parse = |text: String| text.parse().unwrap_or_else(|e| panic!("{variable}: {e}"));
    env::var(variable).ok().map(parse)
}

/// Whether to take the time to check everything.
pub fn full() -> bool {
    env::var_os("KILN_FULL").is_some()
}

fn wanted(name: &str) -> bool {
    let filter = env::var("KILN_CASES").unwrap_or_default();
    let any = |choices: &str| choices.split(',').any(|choice| name.contains(choice));
    let matches = |word: &str| word.strip_prefix('-').map_or(any(word), |word| !any(word));
    filter.split_whitespace().all(matches)
}

/// Checks each case on the CPU's tiers, on the GPU, and on smaller GPUs.
pub fn check(cases: impl IntoIterator<Item = Case>) {
    let (smaller, always): (Vec<_>, Vec<_>) = MACHINES.iter().partition(|m| m.takes_turns);
    check_on(cases.into_iter().map(|case| {
        let turn = smaller.get(hash(&case.name) as usize % smaller.len().max(1));
        let smaller = if full() {
            smaller.clone()
        } else {
            Vec::from_iter(turn.copied())
        };
        (
            case,
            always.iter().copied().chain(smaller).cloned().collect(),
        )
    }));
}

/// Checks each case on its own list of targets.
pub fn check_on(cases: impl IntoIterator<Item = (Case, Vec<Machine>)>) {
    let queue = Mutex::new(Vec::from_iter(cases).into_iter());
    let outcomes = Mutex::new(Vec::new());
    let verbose = env::var_os("KILN_VERBOSE").is_some();
    let say = |text: &str| verbose.then(|| writeln!(std::io::stderr(), "{text}"));
    let next = || queue.lock().unwrap().next();
    let work = || {
        while let Some((case, machines)) = next() {
            let mut checker = Checker::new(&case);
            for machine in &machines {
                let name = format!("{}@{}", case.name, machine.name);
                if wanted(&name) {
                    say(&name);
                    let start = Instant::now();
                    let outcome = catch_unwind(AssertUnwindSafe(|| checker.check(machine)));
                    let outcome = outcome.unwrap_or(Err("panicked: see above".into()));
                    let (Ok(text) | Err(text)) = &outcome;
                    say(&format!("    {text} ({:.0?})", start.elapsed()));
                    if outcome.is_err() {
                        say(&case.graph.to_string());
                    }
                    outcomes.lock().unwrap().push((name, outcome));
                }
            }
        }
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| {
        for _ in 0..if verbose { 1 } else { cores.min(4) } {
            scope.spawn(work);
        }
    });
    let mut outcomes = outcomes.into_inner().unwrap();
    outcomes.sort();
    let failure = |(name, outcome): &(String, Result<String, String>)| {
        Some(format!("FAILED {name}\n    {}", outcome.as_ref().err()?))
    };
    let failures: Vec<String> = outcomes.iter().filter_map(failure).collect();
    let (failed, all) = (failures.len(), outcomes.len());
    assert!(
        failed == 0,
        "{failed} of {all} failed\n{}",
        failures.join("\n")
    );
}

/// Each output's elements, in each run.
type Results = Vec<Vec<Vec<f64>>>;

/// The interpreter's graph, and the value of each of its nodes in each run.
type Reference = (Graph, Vec<Vec<Rc<Array>>>);

pub struct Compiled {
    pub program: Program,
    weights: runtime::Weights,
}

/// Checks one case on many targets, which share the interpreter's work.
pub struct Checker<'c> {
    case: &'c Case,
    weights: OnceCell<HashMap<String, Vec<u8>>>,
    reference: OnceCell<Reference>,
    variances: HashMap<Vec<Arithmetic>, Vec<Vec<Variance>>>,
}

impl<'c> Checker<'c> {
    pub fn new(case: &'c Case) -> Self {
        Checker {
            case,
            weights: OnceCell::new(),
            reference: OnceCell::new(),
            variances: HashMap::new(),
        }
    }

    fn weights(&self) -> &HashMap<String, Vec<u8>> {
        self.weights.get_or_init(|| self.case.weights())
    }

    pub fn compile(&self, machine: &Machine) -> Result<Compiled, String> {
        let Case { graph, options, .. } = self.case;
        let artifact = tensorkiln::compile(graph, self.weights(), &machine.target, options)
            .map_err(|error| format!("compiling: {error}"))?;
        let (program, weights) = artifact.programs().unwrap().remove(0);
        Ok(Compiled {
            program,
            weights: weights.unwrap(),
        })
    }

    /// Makes every run of the case in a new context.
    pub fn run(&self, compiled: &Compiled, threads: usize) -> Result<Results, runtime::Error> {
        self.run_in(&mut Self::context(compiled, threads)?, compiled)
    }

    pub fn context(
        compiled: &Compiled,
        threads: usize,
    ) -> Result<runtime::Context, runtime::Error> {
        let plan = &compiled.program.plan;
        let device = |_| GPU.as_ref().expect("the target has a GPU").0;
        let options = runtime::Options {
            threads: Some(threads),
            gpus: plan.target.gpus.iter().map(device).collect(),
            ..Default::default()
        };
        let (program, weights) = (compiled.program.clone(), compiled.weights.clone());
        Executable::load(program, weights, &options)?.context()
    }

    pub fn run_in(
        &self,
        context: &mut runtime::Context,
        compiled: &Compiled,
    ) -> Result<Results, runtime::Error> {
        let steps = self.case.steps.iter();
        steps
            .map(|step| run_step(context, &compiled.program.plan, step))
            .collect()
    }

    /// A summary if all is well, or else everything that is wrong.
    fn check(&mut self, machine: &Machine) -> Result<String, String> {
        let mut compiled = self.compile(machine)?;
        let mut faults = plan::faults(&compiled.program.plan);
        faults.extend(spirv::faults(&compiled.program));
        (machine.emulate)(&mut compiled.program);
        let program = &compiled.program;
        let on_cpu = (program.plan.kernels.iter()).any(|kernel| kernel.device == Device::Cpu);
        if on_cpu && !machine.target.gpus.is_empty() && !machine.spills {
            faults.push(format!("work went to the CPU: {:?}", program.plan.notes));
        }
        let mut summary = String::new();
        match self.run(&compiled, 2) {
            Err(error) => faults.push(format!("running: {error}")),
            Ok(results) => {
                let judged = self.judge(&program.plan, &results);
                summary = judged.unwrap_or_else(|fault| {
                    faults.push(fault);
                    String::new()
                });
                for repeat in 1..number("KILN_REPEAT").unwrap_or(1) {
                    let again = self.run(&compiled, 1 + repeat % 4);
                    if !again.is_ok_and(|again| bits(&again).eq(bits(&results))) {
                        faults.push(format!("repeat {repeat} gave other bits"));
                    }
                }
            }
        }
        faults.truncate(6);
        if faults.is_empty() {
            Ok(summary)
        } else {
            Err(faults.join("\n    "))
        }
    }

    /// Compares `results` with the interpreter's, under the arithmetic that `plan` chose.
    pub fn judge(&mut self, plan: &Plan, results: &Results) -> Result<String, String> {
        let steps = &self.case.steps;
        let (graph, traces) = self.reference.get_or_init(|| {
            let mut interpreter = Interpreter::new(&self.case.graph, self.weights()).unwrap();
            let trace = |step: &Step| interpreter.trace(&step.lengths, &step.inputs).unwrap();
            let traces = steps.iter().map(trace).collect();
            (interpreter.graph().clone(), traces)
        });
        let schedule = |step: &Step| {
            let mut schedules = plan.schedules.iter();
            schedules.find(|s| s.bucket.holds(&step.lengths)).unwrap()
        };
        let arithmetic = steps.iter().map(|s| Arithmetic::of(plan, schedule(s)));
        let variances = (self.variances.entry(arithmetic.collect()))
            .or_insert_with_key(|arithmetic| variances(graph, traces, arithmetic));
        let (mut worst, mut faults) = (0f64, Vec::new());
        for (run, step) in steps.iter().enumerate() {
            let mut wrong = Vec::new();
            for (index, (name, value)) in graph.outputs.iter().enumerate() {
                let (expected, variance) = (&traces[run][value.0], &variances[run][index]);
                match compare(&results[run][index], expected, variance) {
                    Err(fault) => wrong.push(format!("\n        `{name}` {fault}")),
                    Ok(_) if !self.case.chaotic && too_loose(expected, variance) => {
                        wrong.push(format!("\n        `{name}` is too sensitive to test"));
                    }
                    Ok(error) => worst = worst.max(error),
                }
            }
            if !wrong.is_empty() {
                let (schedule, lengths) = (schedule(step), &step.lengths);
                let (bucket, kernels) = (&schedule.bucket.0, kernels(plan, schedule));
                let wrong = wrong[..wrong.len().min(4)].concat();
                faults.push(format!(
                    "run {run} at {lengths:?} in bucket {bucket:?}: {kernels}{wrong}"
                ));
            }
        }
        match faults.is_empty() {
            true => Ok(format!("at most {worst:.1} standard deviations off")),
            false => Err(faults.join("\n    ")),
        }
    }
}

/// The bits of every element.
pub fn bits(results: &Results) -> impl Iterator<Item = u64> {
    results.iter().flatten().flatten().map(|x| x.to_bits())
}

/// The device, the tier and the tile of a schedule's kernels.
fn kernels(plan: &Plan, schedule: &Schedule) -> String {
    let mut kernels = Vec::new();
    for step in &schedule.steps {
        if let &ir::Step::Run { kernel, .. } = step {
            let ir::Selected { device, config, .. } = &plan.kernels[kernel];
            let text = format!("{device} {:?} {:?}", config.tier, config.tile);
            if !kernels.contains(&text) {
                kernels.push(text);
            }
        }
    }
    kernels.join("; ")
}

fn run_step(
    context: &mut Context,
    plan: &Plan,
    step: &Step,
) -> Result<Vec<Vec<f64>>, runtime::Error> {
    for (index, port) in plan.inputs.iter().enumerate() {
        let bytes = encode(port.ty.dtype, &step.inputs[&port.name]);
        let buffer = context.input_mut::<u8>(index);
        // Rows past the length are NaN in every float type, and must have no effect.
        buffer.fill(0xff);
        buffer[..bytes.len()].copy_from_slice(&bytes);
    }
    context.run(&step.lengths)?;
    let output = |(index, port): (usize, &ir::Port)| match port.ty.dtype {
        DType::I32 => (context.output::<i32>(index).iter().map(|&x| x.into())).collect(),
        float => {
            let bytes = context.output::<u8>(index);
            let mut values = vec![0.0; bytes.len() / float.bytes(1)];
            float.decode(bytes, &mut values);
            values.into_iter().map(f64::from).collect()
        }
    };
    Ok(plan.outputs.iter().enumerate().map(output).collect())
}
