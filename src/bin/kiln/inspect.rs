//! `kiln inspect`: what a model holds, where each part goes, and why.

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::Result;
use serde::Serialize;
use tensorkiln::ir::{Graph, Op, Plan, Port, Target};
use tensorkiln::{Counts, Source, Summary, size};

use crate::arguments::GraphArgs;

/// Show what a model holds, where each part goes on a target, and why. Needs no GPU
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  kiln inspect model.gguf
  kiln inspect model.gguf --target h100 --context 32768 --json
  kiln inspect model.gguf --target vulkan-min --html > plan.html
  kiln inspect graph.txt --dot | dot -Tsvg > graph.svg")]
pub struct Args {
    #[command(flatten)]
    graph: GraphArgs,
    /// A built-in name or a TOML file [default: a .kiln file's first, else this machine]
    #[arg(long, value_name = "T")]
    target: Option<String>,
    /// Print JSON
    #[arg(long, group = "format")]
    json: bool,
    /// Print a web page: the fused graph by device, buffers over time, and each kernel
    #[arg(long, group = "format")]
    html: bool,
    /// Print the fused graph for Graphviz
    #[arg(long, group = "format")]
    dot: bool,
}

#[derive(Serialize)]
struct Report {
    model: String,
    /// What a `.kiln` file has programs for.
    compiled_for: Vec<String>,
    parameters: usize,
    /// By element type.
    weights: BTreeMap<String, Share>,
    symbols: Vec<String>,
    inputs: Vec<String>,
    outputs: Vec<String>,
    #[serde(flatten)]
    summary: Summary,
    /// Why kernels did not get a better tier, with the number of kernels for each reason.
    refusals: BTreeMap<String, usize>,
}

#[derive(Default, Serialize)]
struct Share {
    tensors: usize,
    parameters: usize,
    bytes: usize,
}

pub fn run(args: Args) -> Result<()> {
    let (source, limits) = args.graph.open(None)?;
    let graph = source.graph(&limits)?;
    let programs = source.artifact().map(|artifact| artifact.programs());
    let programs = programs.and_then(|read| read.inspect_err(|why| tracing::warn!("{why}")).ok());
    let targets = Vec::from_iter(programs.into_iter().flatten().map(|(p, _)| p.plan.target));
    let target = match (&args.target, targets.first()) {
        (None, Some(first)) => first.clone(),
        (name, _) => tensorkiln::target(name.as_deref().unwrap_or("host"))?,
    };
    let plan = tensorkiln::lower(
        &graph,
        &target,
        &args.graph.options(&source, &graph, &limits),
    )?;
    let report = Report::new(&source, &graph, &plan, &targets);
    let mut out = std::io::stdout().lock();
    if args.json {
        return Ok(writeln!(out, "{}", serde_json::to_string_pretty(&report)?)?);
    } else if args.html {
        return Ok(write!(out, "{}", tensorkiln::html(&plan, source.name()))?);
    } else if args.dot {
        return Ok(write!(out, "{}", tensorkiln::dot(&plan))?);
    }
    Ok(report.print(&mut out)?)
}

/// A built-in target's name, or else what the target has.
fn name(target: &Target) -> String {
    let mut names = Target::NAMES.iter();
    if let Some(name) = names.find(|name| Target::built_in(name).as_ref() == Some(target)) {
        return name.to_string();
    }
    let features = Vec::from_iter(target.cpu.features.iter().cloned()).join(" ");
    let gpus = target.gpus.iter().map(|gpu| format!("{} + ", gpu.name));
    format!(
        "{}{} ({features})",
        gpus.collect::<String>(),
        target.cpu.architecture
    )
}

impl Report {
    fn new(source: &Source, graph: &Graph, plan: &Plan, targets: &[Target]) -> Self {
        let mut weights: BTreeMap<String, Share> = BTreeMap::new();
        for node in graph
            .nodes
            .iter()
            .filter(|node| matches!(node.op, Op::Weight { .. }))
        {
            let share = weights.entry(node.ty.dtype.to_string()).or_default();
            share.tensors += 1;
            share.parameters += node.ty.count();
            share.bytes += node.ty.bytes();
        }
        let mut refusals = BTreeMap::new();
        for refusal in plan
            .kernels
            .iter()
            .flat_map(|kernel| &kernel.config.refusals)
        {
            *refusals.entry(refusal.clone()).or_default() += 1;
        }
        let port = |port: &Port| format!("{} {}", port.name, port.ty.spelled(&plan.symbols));
        Report {
            model: source.name().into(),
            compiled_for: targets.iter().map(name).collect(),
            parameters: weights.values().map(|share| share.parameters).sum(),
            weights,
            symbols: Vec::from_iter(
                plan.symbols
                    .iter()
                    .map(|s| format!("{} <= {}", s.name, s.bound)),
            ),
            inputs: plan.inputs.iter().map(port).collect(),
            outputs: plan.outputs.iter().map(port).collect(),
            summary: Summary::new(plan),
            refusals,
        }
    }

    fn print(&self, out: &mut impl Write) -> std::io::Result<()> {
        let shares = self.weights.iter().map(|(dtype, share)| {
            format!("{dtype} {} in {} tensors", size(share.bytes), share.tensors)
        });
        let parameters = indicatif::HumanCount(self.parameters as u64).to_string();
        let facts = [
            ("model", vec![self.model.clone()]),
            ("compiled for", self.compiled_for.clone()),
            ("parameters", vec![parameters]),
            ("weights", shares.collect()),
            ("symbols", self.symbols.clone()),
            ("inputs", self.inputs.clone()),
            ("outputs", self.outputs.clone()),
        ];
        for (label, values) in facts.iter().filter(|(_, values)| !values.is_empty()) {
            writeln!(out, "{label:<13} {}", values.join(", "))?;
        }
        writeln!(
            out,
            "\n{:<9} {:>10} {:>10} {:>10}",
            "device", "weights", "state", "scratch"
        )?;
        for device in &self.summary.devices {
            let bytes = [
                device.weights_bytes,
                device.state_bytes,
                device.scratch_bytes,
            ];
            let ([weights, state, scratch], name) = (bytes.map(size), &device.name);
            writeln!(
                out,
                "{name:<9} {weights:>10} {state:>10} {scratch:>10}  {}",
                device.description
            )?;
        }
        writeln!(
            out,
            "\n{:<9} {:>10} {:>10} {:>10}",
            "bucket", "dispatches", "barriers", "transfers"
        )?;
        for (name, counts) in [
            ("smallest", self.summary.decode),
            ("largest", self.summary.prefill),
        ] {
            let Counts {
                dispatches,
                barriers,
                transfers,
            } = counts;
            writeln!(
                out,
                "{name:<9} {dispatches:>10} {barriers:>10} {transfers:>10}"
            )?;
        }
        let refusals = self
            .refusals
            .iter()
            .map(|(why, count)| format!("{why} ({count} kernels)"));
        for (index, reason) in self
            .summary
            .notes
            .iter()
            .cloned()
            .chain(refusals)
            .enumerate()
        {
            writeln!(
                out,
                "{}- {reason}",
                if index == 0 { "\nreasons\n" } else { "" }
            )?;
        }
        Ok(())
    }
}
