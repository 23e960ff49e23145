//! The native half of the tensorkiln Python package.
