//! The C interface of tensorkiln.
