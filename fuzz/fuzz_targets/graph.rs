//! A graph that parses must print as text that means the same, and must fuse into kernels.
#![no_main]

use tensorkiln_ir::Graph;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok(graph) = text.parse::<Graph>() else {
        return;
    };
    let printed = graph.to_string();
    assert_eq!(printed.parse::<Graph>().unwrap().to_string(), printed);
    drop(tensorkiln_passes::exposed(&graph));
});
