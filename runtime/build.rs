//! Sets `FINGERPRINT` to a hash of the sources that compiled programs depend on, so that no version
//! number has to be raised by hand. The root package's `build.rs` is a link to this file.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let folders: &[&str] = match env!("CARGO_PKG_NAME") {
        // The layout of a program, and how its code is called.
        "tensorkiln-runtime" => &["../ir/src", "src"],
        // What else decides the code that a model compiles to.
        _ => &["models/src", "passes/src", "shaders", "codegen/src"],
    };
    let mut files = Vec::new();
    println!("cargo::rerun-if-changed=build.rs");
    // A published crate has no neighbours, and its version says all.
    for folder in folders.iter().filter(|folder| Path::new(folder).is_dir()) {
        println!("cargo::rerun-if-changed={folder}");
        collect(folder.into(), &mut files)?;
    }
    files.sort();
    // FNV-1a, since the standard hasher may differ between releases of Rust.
    let mut hash: u64 = 0xcbf2_9ce4_8422_2325;
    for file in files {
        for byte in fs::read(file)?.into_iter().filter(|&byte| byte != b'\r') {
            hash = (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        }
    }
    let version = env!("CARGO_PKG_VERSION");
    println!("cargo::rustc-env=FINGERPRINT={version}+{hash:016x}");
    Ok(())
}

fn collect(path: PathBuf, files: &mut Vec<PathBuf>) -> io::Result<()> {
    if path.is_dir() {
        for entry in fs::read_dir(path)? {
            collect(entry?.path(), files)?;
        }
    } else if path.extension().is_some_and(|e| e == "rs" || e == "glsl") {
        files.push(path);
    }
    Ok(())
}
