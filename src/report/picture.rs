//! A plan as a web page, and as a graph for Graphviz.

use std::collections::{BTreeMap, BTreeSet};

use super::describe::{configuration, describe};
use super::rows::{Row, heading, rows};
use super::{Counts, Summary, fused, size};
use crate::ir::{Device, Home, Plan, Schedule};

/// The height of a row in the page, in pixels, as `page.html` has it.
const ROW: usize = 26;
/// The CPU's colour, then those that GPUs take in turn.
const COLOURS: [&str; 5] = ["#e9a13b", "#4c9be8", "#4db58a", "#b07fe0", "#e2738f"];

fn colour(device: Device) -> &'static str {
    match device {
        Device::Cpu => COLOURS[0],
        Device::Vulkan(gpu) => COLOURS[1 + gpu % (COLOURS.len() - 1)],
    }
}

/// Each pair of rows of which the second reads what the first wrote.
fn edges(rows: &[Row]) -> BTreeSet<(usize, usize)> {
    let (mut writers, mut edges) = (BTreeMap::<_, Vec<usize>>::new(), BTreeSet::new());
    for (reader, row) in rows.iter().enumerate() {
        let sources = row.reads.iter().filter_map(|place| writers.get(place));
        edges.extend(sources.flatten().map(|&writer| (writer, reader)));
        for &place in &row.writes {
            writers.entry(place).or_default().push(reader);
        }
    }
    edges
}

/// The fused graph of a plan's first bucket in Graphviz's language, coloured by device.
pub fn dot(plan: &Plan) -> String {
    let rows = plan
        .schedules
        .first()
        .map(|first| rows(plan, first))
        .unwrap_or_default();
    let mut text = "digraph plan {\n  node [shape=box, style=\"filled,rounded\"]\n".to_string();
    for (index, row) in rows
        .iter()
        .enumerate()
        .filter(|(_, row)| row.kind != "wait")
    {
        let label = format!("{} {}\n{}\n{}", row.device, row.kind, row.work, row.names);
        let label = label
            .trim()
            .replace('\\', "\\\\")
            .replace('"', "\\\"")
            .replace('\n', "\\n");
        text += &format!(
            "  {index} [label=\"{label}\", fillcolor=\"{}60\"]\n",
            colour(row.device)
        );
    }
    text.extend(
        edges(&rows)
            .iter()
            .map(|(from, to)| format!("  {from} -> {to}\n")),
    );
    text + "}\n"
}

fn escaped(text: &str) -> String {
    text.replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('"', "&quot;")
}

fn list(reasons: &[String]) -> String {
    let items = reasons
        .iter()
        .map(|reason| format!("<li>{}</li>", escaped(reason)));
    format!("<ul>{}</ul>", items.collect::<String>())
}

/// One page that needs no other file: for the smallest and the largest bucket, the fused graph
/// coloured by device, scratch buffers over time, and each kernel's configuration and reasons.
pub fn html(plan: &Plan, title: &str) -> String {
    let mut body = format!("<h1>{}</h1>\n<table>", escaped(title));
    body += "<tr><th>device<th><th>weights<th>state<th>scratch\n";
    for (device, summary) in plan.target.devices().zip(Summary::new(plan).devices) {
        let bytes = [
            summary.weights_bytes,
            summary.state_bytes,
            summary.scratch_bytes,
        ];
        let ([weights, state, scratch], name) = (bytes.map(size), escaped(&summary.description));
        let label = format!(
            "<b class=device style='--device:{}'>{device}</b>",
            colour(device)
        );
        body += &format!("<tr><td>{label}<td>{name}<td>{weights}<td>{state}<td>{scratch}\n");
    }
    body += &format!("</table>\n{}\n", list(&plan.notes));
    let mut kernels = BTreeSet::new();
    for index in BTreeSet::from([0, plan.schedules.len().saturating_sub(1)]) {
        let Some(schedule) = plan.schedules.get(index) else {
            break;
        };
        let rows = rows(plan, schedule);
        kernels.extend(rows.iter().filter_map(|row| row.kernel));
        let counts = Counts::new(plan, schedule);
        body += &format!(
            "<details name=bucket {}><summary>{}: {counts}</summary>\n\
             <div class=steps><i>data</i><i>steps; a dashed line is a barrier</i>\
             <i>scratch by address</i>\n{}<div>{}</div><div class=memory>{}</div></div></details>\n",
            if index == 0 { "open" } else { "" },
            escaped(&heading(plan, schedule)),
            arcs(&rows),
            rows.iter().map(step).collect::<String>(),
            String::from_iter(
                plan.target
                    .devices()
                    .map(|device| memory(schedule, &rows, device))
            ),
        );
    }
    body += "<aside><section>Click a step to see its kernel.</section>\n";
    body.extend(kernels.into_iter().map(|kernel| panel(plan, kernel)));
    let page = include_str!("page.html");
    format!("{page}<title>{}</title>\n{body}</aside>\n", escaped(title))
}

fn step(row: &Row) -> String {
    let (work, names) = (escaped(&row.work), escaped(&row.names));
    let link = row
        .kernel
        .map(|kernel| format!("href=#kernel{kernel}"))
        .unwrap_or_default();
    format!(
        "<a {link} class='{}' style='--device:{}' title=\"{}: {work}\n{names}\"><b>{}</b>{work}<small>{names}</small></a>\n",
        if row.barrier { "barrier" } else { "" },
        colour(row.device),
        row.device,
        row.kind,
    )
}

fn arcs(rows: &[Row]) -> String {
    let arc = |(from, to): (usize, usize)| {
        let reach = 72 - (12 * (1 + (to - from).ilog2())).min(84) as i32;
        let (top, bottom) = (from * ROW + ROW / 2 + 2, to * ROW + ROW / 2 - 4);
        // What every layer reads would hide the rest.
        let class = if to - from > 8 { "far" } else { "near" };
        let stroke = colour(rows[from].device);
        format!(
            "<path class={class} stroke='{stroke}' d='M72 {top}C{reach} {top} {reach} {bottom} 72 {bottom}'/>"
        )
    };
    let arcs: String = edges(rows).into_iter().map(arc).collect();
    format!("<svg width=72 height={}>{arcs}</svg>\n", rows.len() * ROW)
}

/// A box for each of a device's scratch buffers: across its addresses, and down the rows it lives.
fn memory(schedule: &Schedule, rows: &[Row], device: Device) -> String {
    let mut lives = BTreeMap::new();
    for (index, row) in rows.iter().enumerate() {
        for &place in row.reads.iter().chain(&row.writes) {
            let buffer = schedule.buffers[place];
            if let (Home::Scratch(offset), true) = (buffer.home, buffer.device == device) {
                let bytes = buffer.bytes.bound(&schedule.bucket);
                lives
                    .entry(place)
                    .or_insert((offset, bytes, index, index))
                    .3 = index;
            }
        }
    }
    let Some(total) = lives
        .values()
        .map(|(offset, bytes, ..)| offset + bytes)
        .max()
    else {
        return String::new();
    };
    let boxes = lives.into_values().map(|(offset, bytes, first, last)| {
        let [left, width] = [offset, bytes].map(|n| 100.0 * n as f64 / total.max(1) as f64);
        let (top, height) = (first * ROW + 3, (last + 1 - first) * ROW - 8);
        format!(
            "<rect x='{left:.2}%' width='{width:.2}%' y='{top}' height='{height}'>\
             <title>{device}: {} at {offset:#x}, of {}</title></rect>",
            size(bytes),
            size(total)
        )
    });
    let (height, boxes) = (rows.len() * ROW, boxes.collect::<String>());
    format!(
        "<svg height={height} style='--device:{}'>{boxes}</svg>\n",
        colour(device)
    )
}

fn panel(plan: &Plan, kernel: usize) -> String {
    let selected = &plan.kernels[kernel];
    let (config, device) = (&selected.config, selected.device);
    let reasons = match &config.refusals[..] {
        [] => String::new(),
        refusals => format!("<h3>Why no better tier</h3>{}", list(refusals)),
    };
    format!(
        "<section id=kernel{kernel}><h2>{}</h2>\n<p><b class=device style='--device:{}'>{device}</b> {}\
         <p>Workspace {}; estimated {:.1} µs.{reasons}<h3>Expressions</h3><pre>{}</pre></section>\n",
        escaped(&describe(selected)),
        colour(device),
        configuration(selected),
        size(config.workspace_bytes),
        config.nanoseconds as f64 / 1e3,
        escaped(&fused::body(&selected.kernel, &plan.symbols)),
    )
}
