//! A schedule's steps in words, with the buffers that join them.

use super::describe::{configuration, parts};
use super::size;
use super::summary::{dispatches, names};
use crate::ir::{Device, Place, Plan, Schedule, Step};

/// A dispatch, a transfer or a wait.
pub(super) struct Row {
    /// Where it runs, or where a transfer ends.
    pub device: Device,
    /// Its entry of [`Plan::kernels`], if it is a dispatch.
    pub kernel: Option<usize>,
    pub kind: &'static str,
    pub work: String,
    /// A kernel's configuration.
    pub how: Option<String>,
    /// The graph's names for what it reads and writes.
    pub names: String,
    pub reads: Vec<Place>,
    pub writes: Vec<Place>,
    /// Whether a barrier follows.
    pub barrier: bool,
}

pub(super) fn rows(plan: &Plan, schedule: &Schedule) -> Vec<Row> {
    let mut rows: Vec<Row> = Vec::new();
    let mut dispatches = dispatches(plan, schedule).into_iter();
    for (index, step) in schedule.steps.iter().enumerate() {
        match *step {
            Step::Run {
                kernel,
                ref arguments,
                workspace,
                ..
            } => {
                let Some(dispatch) = dispatches.next() else {
                    break;
                };
                let selected = dispatch.selected;
                let places = |written| {
                    let all = arguments.iter().zip(&selected.kernel.arguments);
                    all.filter(move |(_, a)| a.written == written)
                        .map(|(&place, _)| place)
                };
                let (kind, work) = parts(selected);
                let [reads, writes] = [&dispatch.reads, &dispatch.writes].map(|n| abbreviated(n));
                let names = if writes.is_empty() {
                    reads
                } else {
                    format!("{reads} → {writes}")
                };
                rows.push(Row {
                    device: selected.device,
                    kernel: Some(kernel),
                    kind,
                    work,
                    how: Some(configuration(selected)),
                    names: names.trim().into(),
                    reads: places(false).collect(),
                    writes: places(true).chain(workspace).collect(),
                    barrier: false,
                });
            }
            Step::Transfer { from, to } => {
                let source = schedule.buffers[from];
                let bytes = size(source.bytes.bound(&schedule.bucket));
                rows.push(Row {
                    device: schedule.buffers[to].device,
                    kernel: None,
                    kind: "transfer",
                    work: format!("{bytes} from {}", source.device),
                    how: None,
                    names: [from, to]
                        .map(|place| names(plan, schedule, place))
                        .concat()
                        .join(" "),
                    reads: vec![from],
                    writes: vec![to],
                    barrier: false,
                });
            }
            Step::Wait { step } => {
                let gpu = plan.device(schedule, &schedule.steps[step]);
                let later = schedule.steps[step + 1..index].iter();
                let later = later.filter(|later| plan.device(schedule, later) == gpu);
                let gpu = gpu.unwrap_or(Device::Cpu);
                rows.push(Row {
                    device: Device::Cpu,
                    kernel: None,
                    kind: "wait",
                    work: match later.count() {
                        0 => format!("for {gpu}"),
                        count => format!("for {gpu}, but for its last {count}"),
                    },
                    how: None,
                    names: String::new(),
                    reads: Vec::new(),
                    writes: Vec::new(),
                    barrier: false,
                });
            }
            Step::Barrier => rows
                .iter_mut()
                .rev()
                .take(1)
                .for_each(|row| row.barrier = true),
        }
    }
    rows
}

/// The lengths that a schedule serves.
pub(super) fn heading(plan: &Plan, schedule: &Schedule) -> String {
    let bounds = plan
        .symbols
        .iter()
        .zip(&schedule.bucket.0)
        .map(|(symbol, &bound)| {
            format!(
                " {} {} {bound}",
                symbol.name,
                if bound == 1 { "=" } else { "<=" }
            )
        });
    format!("bucket{}", bounds.collect::<Vec<_>>().join(","))
}

/// Names with what their neighbours share taken out, as in `blk.0.{attn_q,attn_k}.weight`.
fn abbreviated(names: &[&str]) -> String {
    fn split(name: &str) -> (&str, &str, &str) {
        let (stem, suffix) = name.split_at(name.strip_suffix(".weight").unwrap_or(name).len());
        let (prefix, middle) = stem.split_at(stem.rfind('.').map_or(0, |dot| dot + 1));
        (prefix, middle, suffix)
    }
    let names: Vec<_> = names.iter().map(|name| split(name)).collect();
    let groups = names.chunk_by(|a, b| (a.0, a.2) == (b.0, b.2) && !a.0.is_empty());
    let group = |group: &[(&str, &str, &str)]| {
        let (prefix, _, suffix) = group[0];
        match &Vec::from_iter(group.iter().map(|name| name.1))[..] {
            [middle] => format!("{prefix}{middle}{suffix}"),
            middles => format!("{prefix}{{{}}}{suffix}", middles.join(",")),
        }
    };
    groups.map(group).collect::<Vec<_>>().join(" ")
}
