//! A plan with the code of its kernels.

use serde::{Deserialize, Serialize};

use crate::Plan;

/// One Vulkan dispatch. Its push constants are addresses: of the lengths, the workspace and the
/// counters, then of each argument.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Launch {
    /// The compute shader.
    pub spirv: Vec<u32>,
    /// The workgroups along each axis.
    pub groups: [u32; 3],
    /// Whether it waits for earlier chained dispatches by itself, with no barrier. Then two more
    /// addresses and a count follow the arguments: see `chain.glsl`.
    #[serde(default)]
    pub chained: bool,
}

/// The generated functions of one CPU kernel.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MachineCode {
    /// Position-independent code that calls nothing.
    pub bytes: Vec<u8>,
    /// Where each function starts.
    pub entries: Vec<usize>,
}

/// The code of one kernel.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Code {
    /// Dispatches that run in order, with a barrier between them.
    Vulkan(Vec<Launch>),
    /// Functions that the runtime's microkernels call.
    Cpu(MachineCode),
}

/// All that the runtime needs, but for the bytes of the constants.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Program {
    /// What runs, where and in which order.
    pub plan: Plan,
    /// The code of each entry of [`Plan::kernels`].
    pub code: Vec<Code>,
}
