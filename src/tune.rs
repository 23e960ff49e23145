//! Times the configurations that fit each kernel of a graph, on a GPU.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use tensorkiln_codegen as codegen;

use crate::check::distance;
use crate::ir::{Bucket, DType, Device, Graph, Plan, Step, Tier, Tile, Weights};
use crate::{Context, Error, Loader, Options, Result, lower};

/// How often a schedule is timed. A kernel's time is its shortest, since cards have slow spells.
const REPEATS: usize = 5;
/// An idle card takes this long to reach its full clock.
const WARM_UP: Duration = Duration::from_millis(700);
/// How far outputs may be from those of the rules, as a share of their root mean square. Tiers
/// round activations differently, and a deep model spreads that.
const TOLERANCE: f64 = 0.1;

/// One configuration of a kernel, with its mean time in a run.
#[derive(Clone, Copy, Debug)]
pub struct Trial {
    /// Its tier.
    pub tier: Tier,
    /// Its tile.
    pub tile: Tile,
    /// How long it took.
    pub time: Duration,
}

/// The trials of each kernel, by its key in [`Gpu::tuned`](crate::ir::Gpu). The target's own choice
/// comes first.
pub type Trials = BTreeMap<String, Vec<Trial>>;

impl Loader {
    /// Times up to `rounds` configurations of each kernel that the first GPU runs. Each entry of
    /// `runs` has a length for each symbol, and `fill` writes the inputs for it.
    pub fn tune(
        &self,
        graph: &Graph,
        weights: &dyn Weights,
        runs: &[Vec<usize>],
        rounds: usize,
        fill: &dyn Fn(&mut Context, &[usize]) -> Result<()>,
    ) -> Result<Trials> {
        let (target, gpus) = self.resolve()?;
        let gpu = target
            .gpus
            .first()
            .ok_or(Error::Request("there is no GPU to tune for".into()))?;
        let options = Options {
            buckets: runs.iter().cloned().map(Bucket).collect(),
            ..Options::default()
        };

        // In round n, every kernel has its nth candidate. All rounds are schedules of one plan, so
        // that they share the weights and compile together.
        let mut plan = lower(graph, &target, &options)?;
        let on_gpu = plan
            .kernels
            .iter()
            .filter(|selected| selected.device == Device::Vulkan(0));
        let candidates: Vec<_> = on_gpu
            .map(|s| {
                (
                    codegen::signature(&s.kernel, &s.bucket),
                    shortlist(codegen::candidates(s, gpu), rounds),
                )
            })
            .collect();
        for round in 1..rounds {
            let mut target = target.clone();
            let choices = candidates
                .iter()
                .filter_map(|(key, list)| Some((key.clone(), *list.get(round)?)));
            target.gpus[0].tuned.extend(choices);
            append(&mut plan, lower(graph, &target, &options)?);
        }
        let executable = self.load_plan(graph, weights, plan, gpus)?;
        executable.prepare()?;

        let (plan, mut context) = (executable.plan(), executable.context()?);
        let mut trials = Trials::new();
        for (run, lengths) in runs.iter().enumerate() {
            fill(&mut context, lengths)?;
            let start = Instant::now();
            while start.elapsed() < WARM_UP {
                context.run(lengths)?;
            }
            let mut expected = None;
            for schedule in (run..plan.schedules.len()).step_by(runs.len()) {
                let times = times(&mut context, schedule, lengths)?;
                let found = floats(&context);
                if expected.is_none() && found.iter().any(|value| value.is_nan()) {
                    let reason = "the model's results are not numbers, so trials cannot be checked";
                    return Err(Error::Request(reason.into()));
                }
                let error = distance(expected.get_or_insert(found.clone()), &found);
                if error.is_nan() || error > TOLERANCE {
                    tracing::warn!(
                        "round {} at {lengths:?} is {error:.3} off, and is left out",
                        schedule / runs.len()
                    );
                    continue;
                }
                for (kernel, time) in times {
                    let selected = &plan.kernels[kernel];
                    let (tier, tile) = (selected.config.tier, selected.config.tile);
                    let known = trials
                        .entry(codegen::signature(&selected.kernel, &selected.bucket))
                        .or_default();
                    if selected.device == Device::Vulkan(0)
                        && !known
                            .iter()
                            .any(|trial| (trial.tier, trial.tile) == (tier, tile))
                    {
                        known.push(Trial { tier, tile, time });
                    }
                }
            }
        }
        trials.retain(|_, trials| trials.len() > 1);
        Ok(trials)
    }
}

/// The most promising tiles of the best tier, and a few of the next.
fn shortlist(tiers: Vec<(Tier, Vec<Tile>)>, rounds: usize) -> Vec<(Tier, Tile)> {
    let shares = tiers
        .into_iter()
        .zip([rounds - rounds / 8, rounds / 16, rounds / 16]);
    shares
        .flat_map(|((tier, tiles), share)| {
            tiles.into_iter().take(share).map(move |tile| (tier, tile))
        })
        .collect()
}

fn append(plan: &mut Plan, other: Plan) {
    let mut position = |selected| {
        plan.kernels
            .iter()
            .position(|known| *known == selected)
            .unwrap_or_else(|| {
                plan.kernels.push(selected);
                plan.kernels.len() - 1
            })
    };
    let moved: Vec<usize> = other.kernels.into_iter().map(&mut position).collect();
    for mut schedule in other.schedules {
        for step in &mut schedule.steps {
            if let Step::Run { kernel, .. } = step {
                *kernel = moved[*kernel];
            }
        }
        plan.schedules.push(schedule);
    }
}

fn times(
    context: &mut Context,
    schedule: usize,
    lengths: &[usize],
) -> Result<BTreeMap<usize, Duration>> {
    let mut shortest = BTreeMap::new();
    for _ in 0..REPEATS {
        let mut calls: BTreeMap<usize, Vec<Duration>> = BTreeMap::new();
        for (kernel, time) in context.profile_schedule(schedule, lengths)? {
            calls.entry(kernel).or_default().push(time);
        }
        for (kernel, calls) in calls {
            let mean = calls.iter().sum::<Duration>() / calls.len() as u32;
            shortest
                .entry(kernel)
                .and_modify(|time: &mut Duration| *time = mean.min(*time))
                .or_insert(mean);
        }
    }
    Ok(shortest)
}

fn floats(context: &Context) -> Vec<f64> {
    let outputs = context.plan().outputs.iter().enumerate();
    outputs
        .filter(|(_, port)| port.ty.dtype == DType::F32)
        .flat_map(|(index, _)| context.output::<f32>(index))
        .map(|&value| value.into())
        .collect()
}
