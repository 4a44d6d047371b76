//! Compiles this crate a second time, as the shared object that QEMU loads.
//!
//! `cargo install` installs only programs, so the VMM must carry the plugin inside itself.

use std::env;
use std::path::Path;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rustc-check-cfg=cfg(in_qemu)");
    let variable = |name| env::var_os(name).expect("Cargo sets it");
    let mut rustc = Command::new(variable("RUSTC"));
    rustc.args(["src/lib.rs", "--crate-type=cdylib", "--edition=2024", "--cfg=in_qemu"]);
    rustc.args(["-Copt-level=3", "-Clto", "-Cpanic=abort", "-Cstrip=debuginfo"]);
    // It names no library, so it takes the C library of whichever QEMU loads it.
    rustc.args(["-Ctarget-feature=-crt-static", "-Clink-arg=-nostdlib"]);
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    rustc.arg("--target").arg(variable("TARGET"));
    rustc.arg("-o").arg(Path::new(&variable("OUT_DIR")).join("plugin.so"));
    assert!(rustc.status().expect("rustc runs").success(), "the plugin does not compile");
}
