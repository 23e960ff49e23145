//! `kiln bench`: times real steps of a model, on random tokens.

mod profile;

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::builder::RangedU64ValueParser;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use serde::Serialize;
use tensorkiln::engine::Batch;
use tensorkiln::ir::language::{Limits, PAGE};
use tensorkiln::ir::{Bucket, Plan};

use crate::arguments::{DeviceArgs, count};
use profile::Profile;

const EXAMPLES: &str = "\
Every step ends with its most likely tokens on the host. A figure is the median of the repeats,
after a warm-up. Lists are swept with one compile and one load.

Examples:
  kiln bench model.gguf -p 512 -n 128
  kiln bench model.gguf -p 0 --depth 0,4096 --sequences 1,16 --json
  kiln bench model.gguf -p 0 --profile";

/// An idle GPU takes this long to reach its full clock.
const WARM_UP: Duration = Duration::from_millis(700);

/// Time prefill and decoding, in tokens per second
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A GGUF file, a folder of safetensors, a Hugging Face name or a .kiln file
    model: String,
    /// Prompt lengths; 0 for none
    #[arg(short, value_name = "N,..", default_value = "512", value_delimiter = ',', value_parser = length())]
    prefill: Vec<usize>,
    /// Tokens to decode; 0 for none
    #[arg(short = 'n', value_name = "N,..", default_value = "128", value_delimiter = ',', value_parser = length())]
    decode: Vec<usize>,
    /// Tokens already in the cache
    #[arg(long, value_name = "N,..", default_value = "0", value_delimiter = ',', value_parser = length())]
    depth: Vec<usize>,
    /// Sequences decoded together
    #[arg(long, value_name = "N,..", default_value = "1", value_delimiter = ',', value_parser = count(4096))]
    sequences: Vec<usize>,
    /// How often each test is timed
    #[arg(long, value_name = "N", default_value = "3", value_parser = count(1000))]
    repeats: usize,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
    /// Also print where the time of a step goes, to standard error
    #[arg(long)]
    profile: bool,
    /// The device's read bandwidth and arithmetic peak, of which the profile gives each kernel's share
    #[arg(long, value_names = ["GB/S", "GFLOP/S"], num_args = 2, requires = "profile")]
    peaks: Vec<f64>,
    /// Write the same times as a JSON trace, for Perfetto
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    #[command(flatten)]
    device: DeviceArgs,
}

fn length() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(0..=1 << 23)
}

#[derive(Clone, Copy, Serialize)]
struct Case {
    test: &'static str,
    tokens: usize,
    depth: usize,
    sequences: usize,
    tokens_per_s: f64,
}

/// A step in which each sequence has `count` tokens from the position `start`.
#[derive(Clone, Copy)]
struct Step {
    start: usize,
    count: usize,
    sequences: usize,
}

impl Step {
    fn lengths(self) -> [usize; 3] {
        [self.count * self.sequences, self.sequences, self.sequences]
    }
}

impl Case {
    fn steps(self, limits: &Limits) -> impl Iterator<Item = Step> + use<> {
        let size = if self.test == "decode" {
            1
        } else {
            limits.tokens
        };
        steps(self.depth, self.depth + self.tokens, size, self.sequences)
    }
}

fn steps(start: usize, end: usize, size: usize, sequences: usize) -> impl Iterator<Item = Step> {
    (start..end).step_by(size).map(move |start| Step {
        start,
        count: size.min(end - start),
        sequences,
    })
}

pub fn run(args: Args) -> Result<()> {
    let mut cases = args.cases();
    ensure!(
        !cases.is_empty(),
        "there is nothing to time: -p and -n are both 0"
    );
    let most = |size: fn(&Case) -> usize| cases.iter().map(size).max().unwrap_or(1);
    let (longest, sequences) = (
        most(|case| case.depth + case.tokens),
        most(|case| case.sequences),
    );
    let source = args.device.open(&args.model)?;
    let wanted = Limits::new(args.device.context.unwrap_or(longest), sequences);
    let limits = source.limits().unwrap_or(wanted);
    let Limits { context, pages, .. } = limits;
    ensure!(
        longest <= context,
        "a test has {longest} tokens, but the context holds {context}"
    );
    let width = longest.div_ceil(PAGE);
    let room = limits.sequences.min(pages / width);
    ensure!(
        sequences <= room,
        "a test has {sequences} sequences, but there is room for {room}"
    );

    let buckets = if source.limits().is_some() {
        Vec::new()
    } else {
        buckets(&cases, &limits)
    };
    let executable = args.device.load_with(&source, &limits, buckets)?;
    let mut context = executable.context()?;
    let mut bench = Bench {
        batch: Batch::new(&mut context)?,
        pages: (0..(sequences * width) as u32).collect(),
        width,
        random: SmallRng::seed_from_u64(0),
    };
    let mut out = io::stdout();
    if !args.json {
        writeln!(out, "test      tokens   depth  sequences    tokens/s")?;
    }
    let (mut filled, mut events) = (vec![0; sequences], Vec::new());
    for case in &mut cases {
        for (sequence, filled) in filled[..case.sequences].iter_mut().enumerate() {
            for step in steps(*filled, case.depth, limits.tokens, 1) {
                bench.push(step, sequence).run(false)?;
            }
            *filled = case.depth.max(*filled);
        }
        case.tokens_per_s = bench.measure(
            *case,
            args.repeats,
            !executable.plan().target.gpus.is_empty(),
        )?;
        let Case {
            test,
            tokens,
            depth,
            sequences,
            tokens_per_s,
        } = *case;
        if !args.json {
            writeln!(
                out,
                "{test:8}{tokens:8}{depth:8}{sequences:11}{tokens_per_s:12.2}"
            )?;
        }
        if args.profile || args.trace.is_some() {
            let profile = bench.profile(*case, args.repeats, executable.plan())?;
            events.extend(profile.events(events.len() + 1));
            if args.profile {
                profile.print(&args.peaks);
            }
        }
    }
    if let Some(path) = &args.trace {
        std::fs::write(path, serde_json::to_vec(&events)?)
            .with_context(|| path.display().to_string())?;
    }
    if args.json {
        writeln!(out, "{}", serde_json::to_string(&cases)?)?;
    }
    Ok(())
}

impl Args {
    fn cases(&self) -> Vec<Case> {
        let tests = [
            ("prefill", &self.prefill, &vec![1]),
            ("decode", &self.decode, &self.sequences),
        ];
        let mut cases = Vec::new();
        for (test, lengths, batches) in tests {
            for &tokens in lengths.iter().filter(|&&tokens| tokens > 0) {
                for &depth in &self.depth {
                    let case = |&sequences| Case {
                        test,
                        tokens,
                        depth,
                        sequences,
                        tokens_per_s: 0.0,
                    };
                    cases.extend(batches.iter().map(case));
                }
            }
        }
        cases
    }
}

/// Those of the usual buckets that `cases` run in.
fn buckets(cases: &[Case], limits: &Limits) -> Vec<Bucket> {
    let mut buckets = limits.buckets();
    let fill = cases
        .iter()
        .any(|case| case.depth > 0)
        .then_some([limits.tokens, 1, 1]);
    let lengths = cases
        .iter()
        .flat_map(|case| case.steps(limits))
        .map(Step::lengths);
    let first = |lengths: [usize; 3]| {
        buckets
            .iter()
            .find(|bucket| bucket.holds(&lengths))
            .cloned()
    };
    let used: std::collections::HashSet<_> = lengths.chain(fill).filter_map(first).collect();
    buckets.retain(|bucket| used.contains(bucket));
    buckets
}

struct Bench<'a> {
    batch: Batch<'a>,
    /// `width` for each sequence.
    pages: Vec<u32>,
    width: usize,
    random: SmallRng,
}

impl<'a> Bench<'a> {
    /// Gives the batch `step`, for the sequences from `first`.
    fn push(&mut self, step: Step, first: usize) -> &mut Batch<'a> {
        let ids = 0..self.batch.vocabulary() as u32;
        for (slot, pages) in self
            .pages
            .chunks(self.width)
            .enumerate()
            .skip(first)
            .take(step.sequences)
        {
            let tokens = (0..step.count).map(|_| self.random.random_range(ids.clone()));
            self.batch
                .push(&tokens.collect::<Vec<_>>(), step.start, pages, slot, 1);
        }
        &mut self.batch
    }

    fn measure(&mut self, case: Case, repeats: usize, on_gpu: bool) -> Result<f64> {
        let mut time = || {
            let start = Instant::now();
            for step in case.steps(&self.batch.limits()) {
                self.push(step, 0).run(false)?;
            }
            anyhow::Ok(start.elapsed())
        };
        let mut warm = time()?.min(WARM_UP / 2);
        while warm < WARM_UP && on_gpu {
            warm += time()?;
        }
        let seconds = median((0..repeats).map(|_| time()).collect::<Result<_>>()?).as_secs_f64();
        Ok((case.tokens * case.sequences) as f64 / seconds)
    }

    /// Times the kernels of the middle step of `case`.
    fn profile<'p>(&mut self, case: Case, repeats: usize, plan: &'p Plan) -> Result<Profile<'p>> {
        let steps: Vec<Step> = case.steps(&self.batch.limits()).collect();
        let step = steps[(steps.len() - 1) / 2];
        let runs = (0..repeats).map(|_| self.push(step, 0).profile());
        Ok(Profile::new(
            plan,
            step,
            &runs.collect::<Result<Vec<_>, _>>()?,
        ))
    }
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    (times[(times.len() - 1) / 2] + times[times.len() / 2]) / 2
}
