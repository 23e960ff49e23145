//! Loads and runs compiled tensorkiln programs. It links no compiler.
//!
//! | file | job |
//! |---|---|
//! | [`artifact`] | the `.kiln` file |
//! | `machine` | the choice of devices, and whether they can run a program |
//! | `executable` | a program with its weights on their devices |
//! | `context` | one user's memory, and the scheduler that runs a plan's steps in it |
//! | `memory` | host memory |
//! | `system` | the calls that only Linux or Unix has |
//! | [`cpu`] | threads, machine code and microkernels |
//! | [`vulkan`] | devices, pipelines and command buffers |
#![allow(unsafe_code, reason = "it runs generated code and drives Vulkan")]

pub mod artifact;
mod context;
pub mod cpu;
mod error;
mod executable;
mod machine;
mod memory;
mod system;
pub mod vulkan;

pub use artifact::Artifact;
pub use context::{Canceller, Context};
pub use error::Error;
pub use executable::{Executable, Options};
pub use machine::{Choice, Machine};
pub use memory::Weights;
