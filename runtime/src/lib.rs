//! Loads and runs compiled tensorkiln programs.
