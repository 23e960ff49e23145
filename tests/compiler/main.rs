//! Compiles graphs for every kind of device that is here, and compares what they compute with the
//! interpreter. The binary reads no files, so it can be copied to another machine.
//!
//! Each check has a name such as `matmul/q4_k/gated@vulkan-no-dot`: a case, then a target.
//!
//! | variable | effect |
//! |---|---|
//! | `KILN_CASES` | only names that contain each of its words; `a,b` is a choice, `-a` excludes |
//! | `KILN_FULL` | every case on every target; without it, the smaller GPUs take turns |
//! | `KILN_REPEAT` | runs each check this many times, and demands the same bits |
//! | `KILN_VERBOSE` | runs a table's checks one by one and names each first; prints failing graphs |
//! | `KILN_GPU` | the Vulkan device, by its number in `kiln devices` |

// The machinery.
mod case;
mod harness;
mod plan;
mod spirv;
#[cfg(feature = "vulkan")]
mod subgroups;
mod targets;
mod tolerance;

// The tables.
mod attention;
mod devices;
mod matmul;
mod ops;
mod placement;
mod random;
mod recurrence;
mod support;
mod transformer;
