//! What can go wrong in loading or running a program.

use ash::vk;

/// A failure of the runtime. The process can load and run again after any of them.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The machine lacks something that the program needs.
    #[error("{0}")]
    Unsupported(String),
    /// Memory ran out.
    #[error("out of memory: {0}")]
    Memory(String),
    /// The lengths, the data or the program that the caller gave do not fit together.
    #[error("{0}")]
    Argument(String),
    /// The driver failed, or the device was lost.
    #[error("Vulkan: {0}")]
    Vulkan(String),
    /// A [`Canceller`](crate::Canceller) stopped the run.
    #[error("the run was cancelled")]
    Cancelled,
    /// The validation layers, which `KILN_VALIDATE=1` turns on, reported this.
    #[error("Vulkan validation: {0}")]
    Validation(String),
}

impl From<vk::Result> for Error {
    fn from(result: vk::Result) -> Self {
        match result {
            vk::Result::ERROR_OUT_OF_DEVICE_MEMORY => Error::Memory("on the GPU".into()),
            vk::Result::ERROR_OUT_OF_HOST_MEMORY => Error::Memory("in the Vulkan driver".into()),
            other => Error::Vulkan(format!("{other} ({other:?})")),
        }
    }
}
