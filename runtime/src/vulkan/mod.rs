//! Runs segments of a plan on Vulkan devices. The loader is opened on first use.
//!
//! | file | job |
//! |---|---|
//! | `instance` | the loader, the instance and the validation layers |
//! | `probe` | what a physical device can do, as a [`Gpu`](tensorkiln_ir::Gpu) |
//! | `device` | a logical device, its queues, and the ownership of handles |
//! | `bfloat16` | an extension that ash lacks |
//! | `host` | a device that the host application made |
//! | `buffer`, `mover` | memory; copies to and from it outside a run |
//! | `resident` | what contexts share: weights and pipelines |
//! | `session` | a context's memory |
//! | `recorder`, `recording` | writes a schedule's command buffers; submits them |
//! | `chain` | which barriers can be left out |

mod bfloat16;
mod buffer;
mod chain;
mod device;
mod host;
mod instance;
mod mover;
mod probe;
mod recorder;
mod recording;
mod resident;
mod session;

pub use ash;
pub use host::{Features, HostDevice};
pub use probe::{DeviceInfo, Kind, devices};
pub(crate) use recording::Recording;
pub(crate) use resident::Resident;
pub(crate) use session::Session;
