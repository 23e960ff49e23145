//! A plan as stable text.

use std::collections::HashMap;

use super::rows::{Row, heading, rows};
use super::{Counts, Summary, size};
use crate::ir::Plan;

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
        let counts = Counts::new(plan, schedule);
        let steps = Vec::from_iter(rows(plan, schedule).into_iter().map(line));
        let steps = fold(&steps, 1);
        text += &format!("\n{}: {counts}\n{steps}", heading(plan, schedule));
    }
    text
}

fn line(row: Row) -> Line {
    let how = row.how.map(|how| format!("  ({how})")).unwrap_or_default();
    Line {
        text: format!("{:<8}  {:<9}  {}{how}", row.device, row.kind, row.work),
        names: row.names,
        barrier: row.barrier,
    }
}

/// One step. Two repeat each other if they differ only in the numbers in their names.
#[derive(Clone)]
pub(super) struct Line {
    pub text: String,
    pub names: String,
    /// Whether a barrier follows.
    pub barrier: bool,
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
        *known
            .entry((&line.text, line.barrier, shape))
            .or_insert(next)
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
                if lines[start].barrier {
                    text += &format!("{indent}{:<8}  barrier\n", "");
                }
                start += 1;
            }
        }
    }
    text
}
