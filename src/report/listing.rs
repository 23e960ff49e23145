//! A plan as stable text.

use std::collections::HashMap;

use super::describe::{configuration, parts};
use super::size;
use super::summary::{Counts, Dispatch, Summary, dispatches, names};
use crate::ir::{Plan, Schedule, Step};

/// The longest run of lines that is tried as a repeating layer.
const LONGEST_PERIOD: usize = 1024;

/// A plan as [`snapshot`](crate::snapshot) prints it: memory for each device, then each bucket's steps.
pub fn listing(plan: &Plan) -> String {
    let mut text = String::new();
    for device in Summary::new(plan).devices {
        let bytes = [
            device.weights_bytes,
            device.state_bytes,
            device.scratch_bytes,
        ];
        let [weights, state, scratch] = bytes.map(size);
        let (name, description) = (device.name, device.description);
        text += &format!(
            "{name}  {description}: weights {weights}, state {state}, scratch {scratch}\n"
        );
    }
    for note in &plan.notes {
        text += &format!("note: {note}\n");
    }
    for schedule in &plan.schedules {
        let Counts {
            dispatches,
            barriers,
            transfers,
        } = Counts::new(plan, schedule);
        let counts = format!("{dispatches} dispatches, {barriers} barriers, {transfers} transfers");
        let steps = fold(&lines(plan, schedule), 1);
        text += &format!("\n{}: {counts}\n{steps}", heading(plan, schedule));
    }
    text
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

fn lines(plan: &Plan, schedule: &Schedule) -> Vec<Line> {
    let mut runs = dispatches(plan, schedule).into_iter();
    let line = |step: &Step| {
        let (text, names) = match *step {
            Step::Run { .. } => {
                let dispatch = runs.next()?;
                let selected = dispatch.selected;
                let ((kind, work), how) = (parts(selected), configuration(selected));
                let text = format!("{:<8}  {kind:<9}  {work}  ({how})", selected.device);
                return Some(Line::new(text, &dispatch));
            }
            Step::Transfer { from, to } => {
                let names = [from, to]
                    .map(|place| names(plan, schedule, place))
                    .concat();
                let [from, to] = [from, to].map(|place| schedule.buffers[place]);
                let bytes = size(from.bytes.bound(&schedule.bucket));
                let text = format!(
                    "{:<8}  {:<9}  {bytes} from {}",
                    to.device, "transfer", from.device
                );
                (text, names.join(" "))
            }
            Step::Barrier => (format!("{:<8}  barrier", ""), String::new()),
        };
        Some(Line { text, names })
    };
    schedule.steps.iter().filter_map(line).collect()
}

/// One step. Two repeat each other if they differ only in the numbers in their names.
#[derive(Clone)]
pub(super) struct Line {
    text: String,
    names: String,
}

impl Line {
    pub(super) fn new(text: String, dispatch: &Dispatch<'_>) -> Self {
        let mut names = abbreviated(&dispatch.reads);
        if !dispatch.writes.is_empty() {
            names = format!("{names} → {}", abbreviated(&dispatch.writes));
        }
        let names = names.trim().into();
        Line { text, names }
    }
}

/// Names with what their neighbours share taken out, as in `blk.0.{attn_q,attn_k}.weight`.
pub(super) fn abbreviated(names: &[&str]) -> String {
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

/// `names` cut where numbers begin and end, each piece with whether it is a number or a `*`.
fn pieces(names: &str) -> impl Iterator<Item = (&[u8], bool)> {
    let numeric = |byte: &u8| byte.is_ascii_digit() || *byte == b'*';
    let pieces = names
        .as_bytes()
        .chunk_by(move |a, b| numeric(a) == numeric(b));
    pieces.map(move |piece| (piece, numeric(&piece[0])))
}

/// The first of `repeats`, with a `*` for each number that differs among them.
fn merged<'l>(repeats: impl Iterator<Item = &'l Line>) -> Option<Line> {
    repeats.cloned().reduce(|first, next| {
        let pairs = pieces(&first.names).zip(pieces(&next.names));
        let bytes = pairs.flat_map(|((a, _), (b, _))| if a == b { a } else { b"*" });
        Line {
            names: String::from_utf8_lossy(&bytes.copied().collect::<Vec<_>>()).into(),
            ..first
        }
    })
}

/// The lines, indented by `depth`, with each run of repeats written once.
pub(super) fn fold(lines: &[Line], depth: usize) -> String {
    let mut known = HashMap::new();
    let keys = Vec::from_iter(lines.iter().map(|line| {
        let shape = Vec::from_iter(pieces(&line.names).map(|(p, number)| (!number).then_some(p)));
        let next = known.len();
        *known.entry((&line.text, shape)).or_insert(next)
    }));
    let (mut text, mut start, indent) = (String::new(), 0, "  ".repeat(depth));
    while start < lines.len() {
        let rest = &keys[start..];
        let repeats = |period| {
            let same = rest
                .chunks_exact(period)
                .take_while(|chunk| *chunk == &rest[..period]);
            (period, same.count())
        };
        let saved = |&(period, count): &(usize, usize)| period * (count - 1);
        let periods = (1..=LONGEST_PERIOD.min(rest.len() / 2)).filter(|&p| rest[p] == rest[0]);
        match periods
            .rev()
            .map(repeats)
            .max_by_key(saved)
            .filter(|best| saved(best) > 1)
        {
            Some((period, count)) => {
                let run = &lines[start..start + period * count];
                let layer = (0..period).filter_map(|at| merged(run[at..].iter().step_by(period)));
                text += &format!("{indent}repeat {count}\n");
                text += &fold(&layer.collect::<Vec<_>>(), depth + 1);
                start += run.len();
            }
            None => {
                let line = format!("{indent}{}  {}", lines[start].text, lines[start].names);
                text += &format!("{}\n", line.trim_end());
                start += 1;
            }
        }
    }
    text
}
