//! Lowers a tensorkiln graph to a plan.
