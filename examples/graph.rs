//! Builds a graph with an op of its own, compiles it for this machine and runs it.
//!
//!     cargo run --release --example graph

use std::collections::HashMap;

use tensorkiln::ir::{Builder, DType, Tensor, Type};

/// An op is a function of tensors. It fuses like those that are built in.
fn mish(x: Tensor<'_>) -> Tensor<'_> {
    x * (x.exp() + 1.0).log().tanh()
}

fn main() -> tensorkiln::Result<()> {
    let builder = Builder::default();
    let rows = builder.symbol("rows", 64);
    let x = builder.input("x", Type::new(DType::F32, [rows, 3.into()]));
    let w = builder.weight("w", Type::new(DType::F32, [2, 3]));
    builder.output("y", mish(x.matmul(w)));
    let graph = builder.finish()?;

    let w = [1f32, 0.0, 0.0, 0.0, 1.0, -1.0].map(f32::to_le_bytes);
    let weights = HashMap::from([("w".to_string(), w.concat())]);
    let target = tensorkiln::target("host")?;
    let artifact = tensorkiln::compile(&graph, &weights, &target, &Default::default())?;
    let executable = artifact.load(&Default::default())?;

    let mut context = executable.context()?;
    let (x, y) = (executable.input("x")?, executable.output("y")?);
    context.input_mut(x)[..6].copy_from_slice(&[1f32, 2.0, 3.0, 4.0, 5.0, 5.0]);
    context.run(&[2])?;
    println!("{:.3?}", context.output::<f32>(y));
    Ok(())
}
