//! A GGUF file gives a graph and a tokenizer, or errors.
#![no_main]

use std::io::Write;

use tensorkiln_ir::language::Limits;
use tensorkiln_models::Model;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    // Zeros stand for the tensors' data, so that an input need only be a header.
    file.as_file().set_len(1 << 24).unwrap();
    if let Ok(model) = Model::open(file.path().to_str().unwrap()) {
        drop((model.graph(&Limits::new(64, 2)), model.text()));
    }
});
