//! `kiln perplexity`: how well a model predicts a text, and how far it is from another.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use indicatif::ProgressIterator;
use rayon::prelude::*;
use serde_json::json;
use tensorkiln::ir::Bucket;
use tensorkiln::ir::language::Limits;
use tensorkiln::{Context, Source, engine};

use crate::arguments::{DeviceArgs, count};
use crate::{input, text};

/// The tokens in a chunk, unless `--context` is given.
const CHUNK: usize = 512;

/// Measure how well a model predicts a text, and its KL divergence from a base model
#[derive(clap::Args)]
#[command(after_help = "\
As in llama.cpp, the text is cut into chunks of --context tokens (here 512 by default), and the second
half of each is scored. Tokens after the last whole chunk are not used; a shorter text is one chunk.

Examples:
  kiln perplexity model.gguf -f wiki.test.raw
  kiln perplexity model-q4_k_m.gguf --base model-f16.gguf -f book.txt --chunks 20 --json")]
pub struct Args {
    /// A GGUF file, a folder of safetensors, a Hugging Face name or a .kiln file
    model: String,
    /// The text [default: stdin]
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// A model with the same vocabulary to compare with, usually the unquantized one
    #[arg(long, value_name = "MODEL")]
    base: Option<String>,
    /// Score no more than this many chunks
    #[arg(long, value_name = "N", value_parser = count(1 << 32))]
    chunks: Option<usize>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: DeviceArgs,
}

pub fn run(args: Args) -> Result<()> {
    let source = args.device.open(&args.model)?;
    let tokenizer = text::tokenizer(&source)?;
    let text = input::text(args.file.as_deref())?;
    let tokens = tokenizer.encode(&text, true)?;
    let most = args.device.context(&source)?;
    let length = args.device.context.unwrap_or(most.min(CHUNK));
    let length = length.min(tokens.len());
    ensure!(length >= 3, "a chunk needs 3 tokens or more, not {length}");

    let mut contexts = vec![load(&args.device, &source, length)?];
    if let Some(name) = &args.base {
        let base = Source::open(name)?;
        let same = text::tokenizer(&base)?.encode(&text, true)? == tokens;
        ensure!(same, "{name} has another tokenizer than {}", args.model);
        contexts.push(load(&args.device, &base, length)?);
    }

    let (mut totals, mut scored) = ([0.0; 4], 0);
    let chunks = tokens.chunks_exact(length);
    for chunk in chunks.take(args.chunks.unwrap_or(usize::MAX)).progress() {
        let mut chunk = chunk.to_vec();
        if Some(tokens[0]) == tokenizer.config().bos {
            chunk[0] = tokens[0];
        }
        for scores in score(&mut contexts, &chunk)? {
            totals = std::array::from_fn(|index| totals[index] + scores[index]);
            scored += 1;
        }
    }
    let [loss, base_loss, divergence, same_top] = totals.map(|total| total / f64::from(scored));
    let mut report = vec![("tokens", json!(scored)), ("perplexity", json!(loss.exp()))];
    if args.base.is_some() {
        report.push(("base_perplexity", json!(base_loss.exp())));
        report.push(("kl_divergence", json!(divergence)));
        report.push(("same_top_token", json!(same_top)));
    }
    let mut out = std::io::stdout().lock();
    if args.json {
        return Ok(writeln!(out, "{}", serde_json::Value::from_iter(report))?);
    }
    for (name, value) in report {
        let value = value.as_f64().unwrap_or(f64::NAN) as f32;
        writeln!(out, "{:16} {value}", name.replace('_', " "))?;
    }
    Ok(())
}

fn load(device: &DeviceArgs, source: &Source, length: usize) -> Result<Context> {
    let mut limits = Limits::new(length, 1);
    limits.outputs = limits.tokens;
    let buckets = vec![Bucket(vec![limits.tokens, 1, limits.outputs])];
    Ok(device.load_with(source, &limits, buckets)?.context()?)
}

/// For each token of the second half of `chunk`: the loss of the first model and of the last, the
/// first's divergence from the last, and whether both find the same token most likely.
fn score(contexts: &mut [Context], chunk: &[u32]) -> Result<Vec<[f64; 4]>> {
    let first = chunk.len() / 2;
    let mut halves = Vec::new();
    for context in contexts {
        let width = engine::Batch::new(context)?.vocabulary();
        let (mut half, mut skipped) = (Vec::new(), first * width);
        engine::logits(context, chunk, usize::MAX, |rows| {
            half.extend_from_slice(rows.get(skipped..).unwrap_or_default());
            skipped = skipped.saturating_sub(rows.len());
        })?;
        halves.push((half, width));
    }
    let token = |(row, &next): (usize, &u32)| {
        let rows = halves
            .iter()
            .map(|(half, width)| &half[row * width..][..*width]);
        let rows: Vec<(usize, Vec<f32>)> = rows.map(log_softmax).collect();
        let ((top, own), (base_top, base)) = (&rows[0], &rows[rows.len() - 1]);
        let term = |(own, base): (&f32, &f32)| f64::from(base.exp() * (base - own));
        let divergence = own.iter().zip(base).map(term).sum();
        let [loss, base_loss] = [own, base].map(|row| -f64::from(row[next as usize]));
        [
            loss,
            base_loss,
            divergence,
            u8::from(top == base_top).into(),
        ]
    };
    Ok(chunk[first + 1..]
        .par_iter()
        .enumerate()
        .map(token)
        .collect())
}

/// The most likely token, and the logarithm of each token's probability.
fn log_softmax(logits: &[f32]) -> (usize, Vec<f32>) {
    let top = (0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b]));
    let top = top.unwrap_or(0);
    let relative = logits.iter().map(|logit| logit - logits[top]);
    let total: f64 = relative.clone().map(|logit| f64::from(logit.exp())).sum();
    let offset = total.ln() as f32;
    (top, relative.map(|logit| logit - offset).collect())
}
