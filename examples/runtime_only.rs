//! Runs a `.kiln` file with the runtime alone: this links neither shaderc nor Cranelift. It fills
//! the first input with 0, 1, 2, … and prints the first output.
//!
//!     cargo run --release --example runtime_only -- softmax.kiln [auto|cpu|vulkan]

use tensorkiln_runtime::{Artifact, Options};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let path = arguments.next().ok_or("which .kiln file?")?;
    let device = arguments.next().unwrap_or("auto".into()).parse()?;
    let executable = Artifact::open(path)?.load_on(&device, &Options::default())?;

    let mut context = executable.context()?;
    for (index, value) in context.input_mut::<f32>(0).iter_mut().enumerate() {
        *value = index as f32;
    }
    let bounds = executable.plan().symbols.iter().map(|symbol| symbol.bound);
    context.run(&bounds.collect::<Vec<_>>())?;
    println!("{:?}", context.output::<f32>(0));
    Ok(())
}
