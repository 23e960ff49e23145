//! What the compiler made of a graph, for people, snapshots and tests.
//!
//! | file | job |
//! |---|---|
//! | `summary` | queries: memory, counts, and which dispatch touches which tensor |
//! | `describe` | a kernel and its configuration, in one line |
//! | `fused` | a kernel's expressions in full |
//! | `rows`, `listing` | a plan's steps in words; as text with repeated layers folded |
//! | `picture` | the same as a web page, and for Graphviz |

mod describe;
mod fused;
mod listing;
mod picture;
mod rows;
mod summary;

use std::collections::HashSet;

use crate::ir::{Bucket, Device, Graph, Plan, Target};
use crate::{Error, Options, Result};
pub use describe::describe;
pub use listing::listing;
pub use picture::{dot, html};
pub use summary::{Counts, DeviceSummary, Dispatch, Summary, dispatches};

/// How far a graph is lowered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Stage {
    /// The graph itself, in the text form that parses back
    Graph,
    /// The expressions of each kernel
    Fused,
    /// Every dispatch, transfer and barrier, with its device and configuration
    Plan,
    /// The shaders of the kernels on GPUs
    Glsl,
    /// Cranelift's IR for the kernels on the CPU
    Clif,
}

impl std::str::FromStr for Stage {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        clap::ValueEnum::from_str(name, false)
            .map_err(|_| format!("`{name}` is not graph, fused, plan, glsl or clif"))
    }
}

/// Drops all buckets but the smallest and the largest, which show enough of a language model.
pub fn keep_extremes(buckets: &mut Vec<Bucket>) {
    if buckets.len() > 2 {
        buckets.drain(1..buckets.len() - 1);
    }
}

/// A stage of lowering as text, for insta or any other snapshot test. It holds no addresses or
/// timings, folds repeated layers, and needs neither weights nor devices.
///
/// ```
/// use tensorkiln::ir::{Builder, DType, Type};
/// use tensorkiln::{Stage, snapshot, target};
///
/// let builder = Builder::default();
/// let x = builder.input("x", Type::new(DType::F32, [1, 256]));
/// let w = builder.weight("w", Type::new(DType::F16, [512, 256]));
/// builder.output("y", x.matmul(w).silu());
/// let plan = snapshot(&builder.finish()?, &target("h100")?, Stage::Plan, &Default::default())?;
/// assert!(plan.contains("f16[512 x 256] → silu"));
/// # Ok::<(), tensorkiln::Error>(())
/// ```
pub fn snapshot(graph: &Graph, target: &Target, stage: Stage, options: &Options) -> Result<String> {
    let plan = || crate::lower(graph, target, options);
    match stage {
        Stage::Graph => Ok(graph.to_string()),
        Stage::Fused => Ok(fused::text(&plan()?)),
        Stage::Plan => Ok(listing(&plan()?)),
        Stage::Glsl if target.gpus.is_empty() => Err(Error::Request(
            "this target has no GPU, and so no GLSL; try the target vulkan-min or h100".into(),
        )),
        Stage::Glsl => sources(&plan()?, "//", |device| device != Device::Cpu),
        Stage::Clif => sources(&plan()?, ";", |device| device == Device::Cpu),
    }
}

fn sources(plan: &Plan, comment: &str, wanted: fn(Device) -> bool) -> Result<String> {
    let (mut seen, mut texts) = (HashSet::new(), Vec::new());
    for selected in plan.kernels.iter().filter(|kernel| wanted(kernel.device)) {
        for source in tensorkiln_codegen::sources(selected, &plan.target)? {
            if seen.insert(source.clone()) {
                let (what, how) = (describe(selected), describe::configuration(selected));
                texts.push(format!(
                    "{comment} {what}  ({how})\n{}\n",
                    source.trim_end()
                ));
            }
        }
    }
    if texts.is_empty() {
        texts.push(format!(
            "{comment} No kernel runs on such a device under this target.\n"
        ));
    }
    Ok(texts.join("\n"))
}

/// A number of bytes for people, such as `4.5 KiB`.
pub fn size(bytes: usize) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(4);
    let number = format!("{:.1}", bytes as f64 / f64::powi(1024.0, power as i32));
    let unit = ["B", "KiB", "MiB", "GiB", "TiB"][power as usize];
    format!("{} {unit}", number.trim_end_matches(".0"))
}
