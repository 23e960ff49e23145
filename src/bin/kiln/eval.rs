//! `kiln eval`: runs any graph on arrays from numpy's files.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use tensorkiln::ir::language::{LOGITS, Limits, PAGES, TOKENS};
use tensorkiln::ir::{Bucket, DType, Graph, Op, Type};
use tensorkiln::{Context, Deviation, Lengths, Options, Source, engine};

use crate::arguments::{DeviceArgs, count};
use crate::npy::{self, Array, Named, Writer};

/// Run any graph on .npy files, and write one for each output
#[derive(clap::Args)]
#[command(after_help = "\
A language model takes `tokens` and gives `logits`, a row for each token. Arrays are converted to the
graph's types, and the lengths of its symbols follow from their shapes.

Examples:
  kiln eval model.gguf --input tokens=tokens.npy -o results
  kiln eval model.gguf --input tokens=tokens.npy -o results --step 1
  kiln eval graph.txt --input x=x.npy --weight w=w.npy -o results")]
pub struct Args {
    /// A GGUF file, a folder of safetensors, a Hugging Face name, a graph as text or a .kiln file
    model: String,
    /// One of the graph's inputs
    #[arg(long, value_name = "NAME=FILE.npy")]
    input: Vec<Named>,
    /// One weight of a graph as text
    #[arg(long, value_name = "NAME=FILE.npy")]
    weight: Vec<Named>,
    /// The folder for the outputs
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// The tokens that a language model takes at a time: 1 decodes them one by one
    #[arg(long, value_name = "N", default_value = "512", value_parser = count(8192))]
    step: usize,
    /// First compare each kernel with the interpreter, in one step, and fail at the first that differs
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    device: DeviceArgs,
}

pub fn run(args: Args) -> Result<()> {
    let mut source = args.device.open(&args.model)?;
    let limits = Limits::new(args.device.context(&source)?, 1);
    let graph = source.graph(&limits)?;
    // A weight may be given as an input, too.
    let is_weight = |file: &Named| {
        let name = file.name.clone();
        let weight = Op::Weight { name };
        graph.nodes.iter().any(|node| node.op == weight)
    };
    let (weights, files): (Vec<Named>, Vec<Named>) =
        args.input.iter().cloned().partition(is_weight);
    npy::set_weights(&mut source, &graph, &[&weights[..], &args.weight].concat())?;
    let paged = inputs(&graph).any(|(name, _)| name == PAGES);
    let generates = paged && graph.outputs.iter().any(|(name, _)| name == LOGITS);
    match &files[..] {
        [file] if generates && file.name == TOKENS => language(&args, &source, &file.path),
        [] | [_] if generates => bail!("a language model takes --input {TOKENS}=FILE.npy"),
        _ => general(&args, &source, &graph, &limits, &files),
    }
}

fn inputs(graph: &Graph) -> impl Iterator<Item = (&str, &Type)> {
    graph.nodes.iter().filter_map(|node| match &node.op {
        Op::Input { name } => Some((name.as_str(), &node.ty)),
        _ => None,
    })
}

fn language(args: &Args, source: &Source, path: &Path) -> Result<()> {
    let (array, file) = (Array::read(path)?, path.display());
    let ([count] | [1, count]) = array.shape[..] else {
        bail!(
            "{file}: tokens are one sequence, not an array of shape {:?}",
            array.shape
        );
    };
    let ids = array.encode(DType::I32).with_context(|| file.to_string())?;
    let ids: Vec<i32> = bytemuck::pod_collect_to_vec(&ids);
    let id = |&id| {
        u32::try_from(id)
            .ok()
            .with_context(|| format!("{file}: {id} is not a token"))
    };
    let tokens: Vec<u32> = ids.iter().map(id).collect::<Result<_>>()?;
    // Unless told otherwise, the context grows to hold the tokens, up to the model's own.
    let grown = source
        .context()
        .map(|most| most.min(count.max(1).next_power_of_two()));
    let context = source.context_for(args.device.context.or(grown))?;
    ensure!(
        count <= context,
        "{file}: {count} tokens do not fit in a context of {context}"
    );

    let step = args.step.min(context);
    let limits = Limits {
        tokens: step,
        outputs: step,
        ..Limits::new(context, 1)
    };
    let buckets = if source.model().is_some() {
        vec![Bucket(vec![step, 1, step])]
    } else {
        Vec::new()
    };
    check(args, source, &limits, &buckets, &|context| {
        let first = &tokens[..step.min(count)];
        engine::logits(context, first, step, |_| {})?;
        Ok(vec![first.len(), 1, first.len()])
    })?;
    let executable = args.device.load_with(source, &limits, buckets)?;
    let plan = executable.plan();
    let logits = plan.outputs.iter().find(|port| port.name == LOGITS);
    let width = logits
        .and_then(|port| port.ty.shape.last())
        .map_or(0, |dim| dim.bound);
    let mut writer = Writer::new(&args.output, LOGITS, DType::F32, &[count, width])?;
    let mut failure = None;
    engine::logits(&mut executable.context()?, &tokens, step, |rows| {
        failure = failure
            .take()
            .or_else(|| writer.write(bytemuck::cast_slice(rows)).err());
    })?;
    failure.map_or_else(|| writer.finish(), Err)
}

fn general(
    args: &Args,
    source: &Source,
    graph: &Graph,
    limits: &Limits,
    files: &[Named],
) -> Result<()> {
    for (position, Named { name, .. }) in files.iter().enumerate() {
        let known = Vec::from_iter(inputs(graph).map(|(name, _)| name));
        ensure!(
            known.contains(&&**name),
            "the graph has no input `{name}`, only {known:?}"
        );
        let repeated = files[..position].iter().any(|file| file.name == *name);
        ensure!(!repeated, "the input `{name}` is given twice");
    }
    let mut lengths = Lengths::new(&graph.symbols);
    let mut data = Vec::new();
    for (name, ty) in inputs(graph) {
        let spelled = ty.spelled(&graph.symbols);
        let file = files.iter().find(|file| file.name == name);
        let file = file.with_context(|| format!("the input `{name}` is missing: {spelled}"))?;
        let array = Array::read(&file.path)?;
        let read = lengths.bind(name, ty, &array.shape).map_err(Into::into);
        let bytes = read.and_then(|()| array.encode(ty.dtype));
        data.push(bytes.with_context(|| file.path.display().to_string())?);
    }
    let lengths = lengths.finish();

    let run = |context: &mut Context| {
        for (index, bytes) in data.iter().enumerate() {
            context.input_mut(index)[..bytes.len()].copy_from_slice(bytes);
        }
        context.run(&lengths)?;
        Ok(lengths.clone())
    };
    check(args, source, limits, &[], &run)?;
    let mut context = args.device.load(source, limits)?.context()?;
    run(&mut context)?;
    for (index, port) in context.plan().outputs.iter().enumerate() {
        let shape = Vec::from_iter(port.ty.shape.iter().map(|dim| dim.length(&lengths)));
        let mut writer = Writer::new(&args.output, &port.name, port.ty.dtype, &shape)?;
        writer.write(context.output(index))?;
        writer.finish()?;
    }
    Ok(())
}

fn check(
    args: &Args,
    source: &Source,
    limits: &Limits,
    buckets: &[Bucket],
    run: &dyn Fn(&mut Context) -> tensorkiln::Result<Vec<usize>>,
) -> Result<()> {
    if !args.check {
        return Ok(());
    }
    let (loader, graph) = (args.device.loader()?, source.graph(limits)?);
    let options = Options {
        buckets: source.buckets(&graph, limits, buckets),
        ..Options::default()
    };
    let deviations = source.with_weights(|weights| loader.check(&graph, weights, &options, run))?;
    let count = deviations.len();
    if let Some(at) = deviations.iter().position(Deviation::is_wrong) {
        let Deviation { kernel, error } = &deviations[at];
        let (device, tier, text) = (
            kernel.device,
            kernel.config.tier,
            tensorkiln::describe(kernel),
        );
        bail!(
            "result {} of {count} is {:.1}% from the interpreter's: {text} ({device}, {tier})",
            at + 1,
            100.0 * error
        );
    }
    let worst = deviations.iter().map(|one| one.error).fold(0.0, f64::max);
    eprintln!(
        "{count} results agree with the interpreter, within {:.2}%",
        100.0 * worst
    );
    Ok(())
}
