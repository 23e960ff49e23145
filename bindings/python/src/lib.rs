//! The native half of the tensorkiln Python package. `tensorkiln/_native.pyi` has its types, and the
//! Python files beside that make it pleasant.
//!
//! | file | job |
//! |---|---|
//! | `builder` | collects a graph |
//! | `source` | a graph or a model: lowers it, saves it and loads it |
//! | `program` | runs a graph on numpy arrays |
//! | `text` | generates and embeds text |
#![allow(unsafe_code, reason = "it reads and writes the memory of numpy arrays")]

mod builder;
mod program;
mod source;
mod text;

use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;

pyo3::create_exception!(
    tensorkiln,
    Error,
    pyo3::exceptions::PyException,
    "A graph, a model, an input or a device that does not do for what was asked."
);

/// Raises any error as [`Error`].
fn error(reason: impl ToString) -> PyErr {
    Error::new_err(reason.to_string())
}

/// A panic has been raised as an exception already, and need not spoil later calls.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("Error", module.py().get_type::<Error>())?;
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<builder::Builder>()?;
    module.add_class::<source::Loader>()?;
    module.add_class::<source::Source>()?;
    module.add_class::<program::Program>()?;
    module.add_class::<text::Engine>()?;
    module.add_class::<text::Reply>()?;
    module.add_class::<text::Embedder>()
}
