//! What architectures are made of.

mod attention;
mod cache;
pub(crate) mod convolution;
pub(crate) mod experts;
pub(crate) mod recurrent;
pub(crate) mod rope;
mod scope;
mod step;

pub(crate) use attention::Heads;
pub(crate) use cache::Cache;
pub(crate) use rope::Rope;
pub(crate) use scope::Scope;
pub(crate) use step::Step;
