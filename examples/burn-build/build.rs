//! Converts `policy.onnx` to Rust, whenever it changes.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=policy.onnx");
    println!("cargo::rerun-if-env-changed=PYTHON");

    let python = env::var("PYTHON").unwrap_or_else(|_| "python3".into());
    let folder = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR")).join("policy");
    let status = Command::new(&python)
        .args(["-m", "tynx", "convert", "policy.onnx", "--to", "burn", "-o"])
        .arg(folder)
        .status()
        .unwrap_or_else(|error| panic!("cannot run {python}: {error}"));
    assert!(status.success(), "the conversion failed; set PYTHON to one that has tynx[onnx]");
}
