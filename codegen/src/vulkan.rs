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
    let compiler = COMPILER.as_ref()?;
    let launches: Result<_, _> = sources
        .iter()
        .map(|source| launch(compiler, source))
        .collect();
    launches
        .map(Code::Vulkan)
        .map_err(|error| error.to_string())
}

/// Drivers optimize for themselves, so shaderc's optimizer would only take time.
fn launch(compiler: &Compiler, source: &Source) -> Result<Launch, shaderc::Error> {
    let mut options = CompileOptions::new()?;
    options.set_target_env(TargetEnv::Vulkan, EnvVersion::Vulkan1_2 as u32);
    let compiled = compiler.compile_into_spirv(
        &source.glsl,
        ShaderKind::Compute,
        "kernel",
        "main",
        Some(&options),
    )?;
    Ok(Launch {
        spirv: compiled.as_binary().to_vec(),
        groups: source.groups,
        chained: source.chained,
    })
}
