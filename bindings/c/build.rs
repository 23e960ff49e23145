//! Keeps `include/tensorkiln.h` equal to the sources, so that a change of the interface shows in a diff.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rerun-if-changed=cbindgen.toml");
    if std::env::var("CARGO_CFG_TARGET_OS")? == "linux" {
        println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libtensorkiln.so");
    }
    let config = cbindgen::Config::from_file("cbindgen.toml")?;
    let builder = cbindgen::Builder::new().with_config(config);
    let header = builder.with_src("src/lib.rs").generate()?;
    header.write_to_file("include/tensorkiln.h");
    Ok(())
}
