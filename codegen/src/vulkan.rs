//! SPIR-V from generated GLSL, by shaderc.

use std::sync::LazyLock;

use shaderc::{CompileOptions, Compiler, EnvVersion, ShaderKind, TargetEnv};
use tensorkiln_ir::{Code, Gpu, Launch, Selected};
use tensorkiln_shaders::Source;

/// Without one that lives on, glslang would parse its built-in functions again for each shader.
static COMPILER: LazyLock<Result<Compiler, String>> =
    LazyLock::new(|| Compiler::new().map_err(|error| error.to_string()));

pub(crate) fn compile(selected: &Selected, gpu: &Gpu) -> Result<Code, String> {
    let sources = tensorkiln_shaders::sources(selected, gpu).map_err(|refusal| refusal.0)?;
    let launch = |source: &Source| {
        Ok(Launch {
            spirv: spirv(&source.glsl)?,
            groups: source.groups,
            chained: source.chained,
        })
    };
    let launches: Result<_, _> = sources.iter().map(launch).collect();
    launches.map(Code::Vulkan)
}

/// A compute shader's SPIR-V, or what the compiler said of it.
pub fn spirv(glsl: &str) -> Result<Vec<u32>, String> {
    let compiler = COMPILER.as_ref()?;
    // Drivers optimize for themselves, so shaderc's optimizer would only take time.
    let compiled = CompileOptions::new().and_then(|mut options| {
        options.set_target_env(TargetEnv::Vulkan, EnvVersion::Vulkan1_2 as u32);
        compiler.compile_into_spirv(glsl, ShaderKind::Compute, "kernel", "main", Some(&options))
    });
    let compiled = compiled.map_err(|error| error.to_string())?;
    Ok(compiled.as_binary().to_vec())
}
