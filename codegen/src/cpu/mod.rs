//! The CPU backend.

use tensorkiln_ir::{
    Backend, Bucket, CacheRole, Code, Config, Cpu, Kernel, Matrix, Refusal, Selected,
};

/// A processor, as the passes see it.
#[derive(Clone, Debug)]
pub struct CpuBackend;

impl CpuBackend {
    /// The backend for `cpu`.
    pub fn new(_cpu: Cpu) -> Self {
        CpuBackend
    }
}

impl Backend for CpuBackend {
    fn fit(&self, _: &Kernel, _: &Bucket) -> Result<Config, Refusal> {
        Ok(Config::default())
    }

    fn cache_order(&self, role: CacheRole) -> [usize; 4] {
        match role {
            CacheRole::Keys => [0, 2, 3, 1],
            CacheRole::Values => [0, 2, 1, 3],
        }
    }

    fn packed_bytes(&self, matrix: &Matrix) -> usize {
        matrix.columns * matrix.lanes.len() * matrix.dtype.bytes(matrix.depth)
    }

    fn pack<'w>(&self, _: &Matrix, _: &(dyn Fn(usize, usize) -> &'w [u8] + Sync), _: &mut [u8]) {}
}

/// The machine code of a kernel's loops, prologue and epilogues.
pub fn compile(_selected: &Selected, _cpu: &Cpu) -> Result<Code, String> {
    Ok(Code::Cpu(Default::default()))
}

/// The same functions in Cranelift's text form.
pub fn clif(_selected: &Selected, _cpu: &Cpu) -> Result<String, String> {
    Ok(String::new())
}
