//! Every part of a .kiln file can be read, or gives an error.
#![no_main]

use tensorkiln_ir::Weights;
use tensorkiln_runtime::artifact::Artifact;

/// Where the header has the file's length.
const LENGTH: std::ops::Range<usize> = 16..24;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    drop(Artifact::from_bytes(bytes));

    // With its length and its checksum made right, damage gets past them.
    let mut file = bytes.to_vec();
    if let Some(length) = file.get_mut(LENGTH) {
        length.copy_from_slice(&(bytes.len() as u64 + 4).to_le_bytes());
    }
    file.extend(crc32fast::hash(&file).to_le_bytes());
    let Ok(artifact) = Artifact::from_bytes(&file) else {
        return;
    };
    drop((artifact.text(), artifact.programs(), artifact.packed(0)));
    for node in artifact.graph().unwrap_or_default().nodes {
        drop(artifact.typed(node.op.name().unwrap_or_default(), &node.ty));
    }
});
