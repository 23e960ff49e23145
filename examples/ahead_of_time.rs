//! Compiles a graph into a file for several machines, as a `build.rs` would. It needs no GPU.
//!
//!     cargo run --release --example ahead_of_time -- softmax.kiln

use std::collections::HashMap;

use tensorkiln::ir::{Builder, DType, Type};
use tensorkiln::{Compiler, Result, target};

fn main() -> Result<()> {
    let path = std::env::args().nth(1).unwrap_or("softmax.kiln".into());
    let builder = Builder::default();
    let x = builder.input("x", Type::new(DType::F32, [4]));
    builder.output("y", x.softmax());

    let targets = ["h100", "vulkan-min", "avx2", "x86-64"].map(target);
    let compiler = Compiler::new(targets.into_iter().collect::<Result<_>>()?);
    compiler.save(&builder.finish()?, &HashMap::new(), path)
}
