//! The C interface of tensorkiln. The comments on public items become those of the header.
//!
//! | file | job |
//! |---|---|
//! | `status` | error codes and messages, and the guard that keeps panics in |
//! | `model` | loading, and a model's ports |
//! | `context` | running a graph |
//! | `generate` | generating text |
#![allow(unsafe_code, reason = "C passes raw pointers")]
#![allow(
    clippy::missing_safety_doc,
    reason = "the header states the rules for all pointers once"
)]

mod context;
mod generate;
mod model;
mod status;
