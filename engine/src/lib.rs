//! Text generation on the tensorkiln runtime.
