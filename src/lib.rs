//! A tensor graph compiler and runtime for Vulkan and the CPU.
//!
//! ```
//! use std::collections::HashMap;
//! use tensorkiln::ir::{Builder, DType, Type};
//!
//! let builder = Builder::default();
//! let x = builder.input("x", Type::new(DType::F32, [4]));
//! builder.output("y", x * x + 1.0);
//! let graph = builder.finish()?;
//!
//! let target = tensorkiln::target("cpu")?;
//! let artifact = tensorkiln::compile(&graph, &HashMap::new(), &target, &Default::default())?;
//! let mut context = artifact.load(&Default::default())?.context()?;
//! context.input_mut(0).copy_from_slice(&[0f32, 1.0, 2.0, 3.0]);
//! context.run(&[])?;
//! assert_eq!(context.output::<f32>(0), [1.0, 2.0, 5.0, 10.0]);
//! # Ok::<(), tensorkiln::Error>(())
//! ```
//!
//! | file | job |
//! |---|---|
//! | `compile` | a graph to a plan, to an [`Artifact`] in memory, or to a `.kiln` file |
//! | `target` | targets by name or from a file |
//! | `source` | a model, a graph as text or a `.kiln` file, behind one interface |
//! | `loader`, `cache` | from a source to an [`Executable`] on this machine, compiling only once |
//! | `embed`, `transcribe` | texts to vectors; speech to text |
//! | `tune` | times the configurations that fit each GPU kernel |
//! | `check` | compares each kernel of a run with the interpreter |
//! | `shapes` | the lengths of symbols, from the shapes of inputs |
//! | `report` | plans as text, as figures and as pictures |

mod cache;
mod check;
mod compile;
mod embed;
mod error;
mod loader;
mod report;
mod shapes;
mod source;
mod target;
mod transcribe;
mod tune;

pub use tensorkiln_engine as engine;
pub use tensorkiln_ir as ir;
pub use tensorkiln_media as media;
pub use tensorkiln_models as models;
pub use tensorkiln_runtime as runtime;

pub use cache::{Cache, CacheEntry};
pub use check::Deviation;
pub use compile::{Compiler, Progress, Stored, Task, compile, lower};
pub use embed::Embedder;
pub use error::{Error, Result};
pub use loader::Loader;
pub use report::{
    Counts, DeviceSummary, Dispatch, Stage, Summary, describe, dispatches, dot, html,
    keep_extremes, listing, size, snapshot,
};
pub use shapes::Lengths;
pub use source::Source;
pub use target::target;
pub use tensorkiln_passes::Options;
pub use tensorkiln_runtime::{Artifact, Choice, Context, Executable};
pub use transcribe::{Segment, Transcriber};
pub use tune::{Trial, Trials};
