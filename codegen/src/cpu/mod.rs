//! The CPU backend. Cranelift compiles every loop nest, prologue and epilogue, and the runtime's
//! microkernels call them.
//!
//! | file | job |
//! |---|---|
//! | `backend` | fits kernels and packs matrices |
//! | `nest` | a function's loops over rows and columns |
//! | `digits` | splits a prologue's columns into several loops |
//! | `softmax` | the nests whose exponentials the runtime computes |
//! | `values` | expressions, four columns at a time |
//! | `math` | `exp`, `log`, `sin` and the 16-bit floats, from plain arithmetic |

mod backend;
mod digits;
mod math;
mod nest;
mod softmax;
mod values;

use cranelift_codegen::Context;
use cranelift_codegen::control::ControlPlane;
use cranelift_codegen::ir::Function;
use cranelift_codegen::isa::{self, OwnedTargetIsa};
use cranelift_codegen::settings::{self, Configurable};
use tensorkiln_ir::{Code, Cpu, MachineCode, Selected};

pub use backend::CpuBackend;

/// Cranelift's flags for each feature that helps it.
const FLAGS: &[(&str, &[&str])] = &[
    (
        "sse4.2",
        &["has_sse3", "has_ssse3", "has_sse41", "has_sse42"],
    ),
    ("avx", &["has_avx"]),
    ("avx2", &["has_avx2"]),
    ("fma", &["has_fma"]),
];

fn instruction_set(cpu: &Cpu) -> Result<OwnedTargetIsa, String> {
    let unknown = || format!("no code can be generated for `{}`", cpu.architecture);
    if !["x86_64", "aarch64"].contains(&cpu.architecture.as_str()) {
        return Err(unknown());
    }
    let triple = format!("{}-unknown-linux-gnu", cpu.architecture);
    let mut builder = isa::lookup_by_name(&triple).map_err(|_| unknown())?;
    for (_, flags) in FLAGS.iter().filter(|(feature, _)| cpu.has(&[feature])) {
        for flag in *flags {
            builder.enable(flag).map_err(|error| error.to_string())?;
        }
    }
    let mut shared = settings::builder();
    shared
        .set("opt_level", "speed")
        .map_err(|error| error.to_string())?;
    builder
        .finish(settings::Flags::new(shared))
        .map_err(|error| error.to_string())
}

/// The machine code of a kernel: a function per nest, a matmul's prologue and then an epilogue per
/// part, or the scores and then the stores of a softmax.
pub fn compile(selected: &Selected, cpu: &Cpu) -> Result<Code, String> {
    let isa = instruction_set(cpu)?;
    let mut code = MachineCode::default();
    for function in nest::functions(&selected.kernel, cpu, &*isa) {
        let mut context = Context::for_function(function);
        let compiled = context
            .compile(&*isa, &mut ControlPlane::default())
            .map_err(|error| format!("Cranelift failed: {:?}", error.inner))?;
        if !compiled.buffer.relocs().is_empty() {
            return Err("Cranelift generated a call to a library".into());
        }
        code.bytes.resize(code.bytes.len().next_multiple_of(64), 0);
        code.entries.push(code.bytes.len());
        code.bytes.extend(compiled.code_buffer());
    }
    Ok(Code::Cpu(code))
}

/// The same functions in Cranelift's text form.
pub fn clif(selected: &Selected, cpu: &Cpu) -> Result<String, String> {
    let functions = nest::functions(&selected.kernel, cpu, &*instruction_set(cpu)?);
    Ok(functions.iter().map(Function::to_string).collect())
}
