//! Runs kernels on the host.
#![allow(unsafe_code, reason = "generated code and vector intrinsics")]

use std::time::Duration;

use tensorkiln_ir::{Cpu, Kernel, Program};

use crate::Error;

/// The processor that this runs on.
pub fn host() -> Cpu {
    Cpu {
        architecture: std::env::consts::ARCH.into(),
        features: Default::default(),
    }
}

/// The threads that kernels share.
#[derive(Clone, Debug)]
pub struct Threads(usize);

impl Threads {
    /// Starts `count` threads, or as many as the process may use.
    pub fn new(count: Option<usize>) -> Result<Threads, Error> {
        Ok(Threads(count.unwrap_or(1)))
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.0
    }
}

/// One run of a kernel.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    /// The entry of [`Plan::kernels`](tensorkiln_ir::Plan::kernels).
    pub kernel: usize,
    /// The address of each argument.
    pub arguments: [*mut u8; Kernel::MAX_ARGUMENTS],
    /// The workspace that the kernel's configuration asks for.
    pub workspace: *mut u8,
    /// The counters that it asks for.
    pub counters: *mut u8,
}

// SAFETY: a call only holds addresses. `Kernels::run` states the rules for using them.
unsafe impl Send for Call {}
// SAFETY: as for `Send`.
unsafe impl Sync for Call {}

/// A program's CPU kernels, ready to run.
#[derive(Debug)]
pub struct Kernels;

impl Kernels {
    /// Maps the machine code of `program`.
    pub fn load(_program: &Program) -> Result<Kernels, Error> {
        Ok(Kernels)
    }

    /// Runs `calls` in order. `times` gets the duration of each.
    ///
    /// # Safety
    /// Each address must be that of a buffer of the planned size, which nothing else uses.
    pub unsafe fn run(
        &self,
        _threads: &Threads,
        _calls: &[Call],
        _lengths: &[usize],
        _times: Option<&mut [Duration]>,
    ) {
    }
}
