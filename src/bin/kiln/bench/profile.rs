//! Where the time of one step goes, as a table and as a trace.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::{Value, json};
use tensorkiln::describe;
use tensorkiln::ir::{Body, Kernel, Plan};

use super::{Step, median};

pub struct Profile<'a> {
    plan: &'a Plan,
    step: Step,
    /// Each call's kernel and its median time, in order.
    calls: Vec<(usize, Duration)>,
}

impl<'a> Profile<'a> {
    /// From one or more runs of `step`.
    pub(super) fn new(plan: &'a Plan, step: Step, runs: &[Vec<(usize, Duration)>]) -> Self {
        let time = |call: usize| median(runs.iter().map(|run| run[call].1).collect());
        let calls = runs[0].iter().enumerate();
        let calls = calls
            .map(|(call, &(kernel, _))| (kernel, time(call)))
            .collect();
        Profile { plan, step, calls }
    }

    fn title(&self) -> String {
        let Step {
            start,
            count,
            sequences,
        } = self.step;
        format!("{sequences} x {count} tokens from position {start}")
    }

    /// Prints the kernels, slowest first. `peaks` are the device's GB/s and GFLOP/s, or nothing.
    pub fn print(&self, peaks: &[f64]) {
        let mut kernels: BTreeMap<usize, (Duration, usize)> = BTreeMap::new();
        for &(kernel, time) in &self.calls {
            let (total, calls) = kernels.entry(kernel).or_default();
            (*total, *calls) = (*total + time, *calls + 1);
        }
        let mut rows = Vec::from_iter(kernels);
        rows.sort_by_key(|&(_, times)| std::cmp::Reverse(times));
        let total: Duration = self.calls.iter().map(|call| call.1).sum();
        eprintln!("\n{}: {total:.2?} in kernels", self.title());
        eprintln!("calls   mean µs   share     GB/s   GFLOP/s of peak  kernel");
        for (kernel, (time, calls)) in rows {
            let (mean, selected) = (
                time.as_secs_f64() / calls as f64,
                &self.plan.kernels[kernel],
            );
            let rates @ [bytes, flops] =
                work(&selected.kernel, self.step).map(|amount| amount as f64 / mean / 1e9);
            let used = rates
                .iter()
                .zip(peaks)
                .map(|(rate, peak)| 100.0 * rate / peak);
            let used = used
                .reduce(f64::max)
                .map_or("-".into(), |used| format!("{used:.0}%"));
            let (micros, share) = (mean * 1e6, 100.0 * time.div_duration_f64(total));
            let text = describe(selected);
            eprintln!("{calls:5}{micros:10.1}{share:7.1}%{bytes:9.1}{flops:10.1}{used:>8}  {text}");
        }
    }

    /// Events in the JSON that Perfetto reads, as the process `id`. The calls are laid end to end.
    pub fn events(&self, id: usize) -> Vec<Value> {
        let mut events = vec![
            json!({"ph": "M", "pid": id, "name": "process_name", "args": {"name": self.title()}}),
        ];
        let mut start = 0.0;
        for &(kernel, time) in &self.calls {
            let (selected, micros) = (&self.plan.kernels[kernel], time.as_secs_f64() * 1e6);
            let [bytes, flops] = work(&selected.kernel, self.step);
            events.push(json!({
                "ph": "X", "pid": id, "tid": id, "ts": start, "dur": micros,
                "name": describe(selected), "cat": selected.device.to_string(),
                "args": {"bytes": bytes, "flops": flops, "config": selected.config},
            }));
            start += micros;
        }
        events
    }
}

/// The bytes of weights or of cache that a kernel reads at most in `step`, and its multiplies and adds.
fn work(kernel: &Kernel, step: Step) -> [usize; 2] {
    match &kernel.body {
        Body::MatMul(product) => product.parts.iter().fold([0, 0], |[bytes, flops], part| {
            let weights = part.columns * part.lanes * product.depth;
            let rows = product.rows.length(&step.lengths());
            let matrices = product.experts.map_or(1, |experts| experts.count.min(rows));
            [
                bytes + matrices * kernel.arguments[part.weights].dtype.bytes(weights),
                flops + 2 * rows * weights,
            ]
        }),
        Body::Attention(attention) => {
            let size = (attention.keys.size + attention.values.size) * step.sequences;
            let seen = |end: usize| end.min(attention.settings.window.unwrap_or(usize::MAX));
            let pairs: usize = (step.start + 1..=step.start + step.count).map(seen).sum();
            let read = (seen(step.start + 1) + step.count - 1) * step.sequences;
            [
                read * attention.position_bytes(),
                2 * pairs * attention.heads * size,
            ]
        }
        _ => [0, 0],
    }
}
