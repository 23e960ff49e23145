//! Lowers a graph for a GPU that need not be here, prints its plan, and asks the plan questions. In
//! a test, the text goes to `insta::assert_snapshot!`.
//!
//!     cargo run --release --example snapshot

use tensorkiln::ir::{Builder, DType, Type};
use tensorkiln::{Options, Stage, Summary};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let builder = Builder::default();
    let mut x = builder.input("x", Type::new(DType::F32, [1, 1024]));
    let quantized: DType = "q4_k".parse()?;
    for layer in 0..32 {
        let weight = |name, shape: [usize; 2]| {
            builder.weight(&format!("{layer}.{name}"), Type::new(quantized, shape))
        };
        let h = x.rms_norm(1e-5);
        let [gate, up] = ["gate", "up"].map(|name| h.matmul(weight(name, [4096, 1024])));
        x = x + (gate.silu() * up).matmul(weight("down", [1024, 4096]));
    }
    builder.output("y", x);
    let (graph, target) = (builder.finish()?, tensorkiln::target("h100")?);
    let options = Options::default();
    println!(
        "{}",
        tensorkiln::snapshot(&graph, &target, Stage::Plan, &options)?
    );

    let plan = tensorkiln::lower(&graph, &target, &options)?;
    let summary = Summary::new(&plan);
    println!(
        "peak memory: {}",
        tensorkiln::size(summary.devices[0].peak_bytes())
    );
    for dispatch in tensorkiln::dispatches(&plan, &plan.schedules[0]) {
        if dispatch.reads.contains(&"7.up") {
            println!("7.up is on {}", dispatch.selected.device);
        }
    }
    Ok(())
}
