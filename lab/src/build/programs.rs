//! This workspace's programs, as the lab runs them.

use std::env;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Mutex;

use anyhow::{Context, Result};
use serde_json::Value;

use super::cache;
use super::step::capture;
use super::toolchain::Toolchain;
use super::tree::Recipe;
use super::workspace;

/// This is apart from the toolchain, as the demo has no need of it.
const CPP_COMPILER: Recipe = Recipe {
    name: "cc1plus",
    title: "the C++ compiler",
    packages: &["g++-14-x86-64-linux-gnu"],
    without: &[],
};

/// `cargo`, in the root of the checkout.
pub fn cargo() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(workspace());
    // Build scripts watch these, which describe the running package, and would run again each time.
    let describes_package =
        |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
    for (name, _) in env::vars_os().filter(|(name, _)| name.to_str().is_some_and(describes_package))
    {
        cargo.env_remove(name);
    }
    cargo
}

/// Runs a subcommand that builds for release, and returns the products with these file names.
fn build<const N: usize>(
    subcommand: &str,
    arguments: &[&str],
    names: [&str; N],
) -> Result<[PathBuf; N]> {
    let mut cargo = cargo();
    cargo.args([subcommand, "--release", "--message-format=json-render-diagnostics"]);
    let messages = capture(cargo.args(arguments).stderr(Stdio::inherit()))?;
    let files: Vec<PathBuf> = messages
        .lines()
        .filter_map(|line| {
            serde_json::from_str::<Value>(line).ok()?["filenames"].as_array().cloned()
        })
        .flatten()
        .filter_map(|file| file.as_str().map(Into::into))
        .collect();
    let found: Vec<_> = names
        .iter()
        .filter_map(|name| files.iter().find(|file| file.ends_with(name)).cloned())
        .collect();
    found.try_into().ok().with_context(|| format!("cargo did not build all of {names:?}"))
}

fn build_binaries<const N: usize>(names: [&str; N]) -> Result<[PathBuf; N]> {
    // The packages decide the dependencies' features, so naming all of them avoids a second build.
    let packages = ["vmm-passthrough", "lab-agent", "scenarios", "benches", "branch-coverage"];
    let packages = packages.iter().flat_map(|package| ["-p", package]);
    let arguments: Vec<_> = packages.chain(names.iter().flat_map(|name| ["--bin", name])).collect();
    build("build", &arguments, names)
}

/// Makes a value at the first call in a process, and clones it at the others.
fn once<T: Clone>(made: &Mutex<Option<T>>, make: impl FnOnce() -> Result<T>) -> Result<T> {
    let mut made = made.lock().expect("building does not panic");
    if let Some(value) = &*made {
        return Ok(value.clone());
    }
    Ok(made.insert(make()?).clone())
}

/// Release builds of the Rust programs that every host has.
#[derive(Clone)]
pub struct HostPrograms {
    /// `vmm-passthrough`.
    pub vmm: PathBuf,
    pub(crate) agent: PathBuf,
}

impl HostPrograms {
    /// Builds them, once in a process.
    pub fn build() -> Result<Self> {
        static BUILT: Mutex<Option<HostPrograms>> = Mutex::new(None);
        once(&BUILT, || {
            let [vmm, agent] = build_binaries(["vmm-passthrough", "lab-agent"])?;
            Ok(Self { vmm, agent })
        })
    }
}

/// The library that is preloaded into Bochs, built once in a process.
pub fn pmu_model() -> Result<PathBuf> {
    static BUILT: Mutex<Option<PathBuf>> = Mutex::new(None);
    once(&BUILT, || {
        // It runs on Debian's C library, which may be older than this machine's.
        let linker = format!("-Clinker={}", Toolchain::fetch()?.compiler().display());
        let [library] = build("rustc", &["-p", "lab-pmu", "--", &linker], ["liblab_pmu.so"])?;
        Ok(library)
    })
}

/// Builds of the Rust programs for the scenarios and the benchmarks.
#[derive(Clone)]
pub struct Programs {
    /// `vmm-passthrough`.
    pub vmm: PathBuf,
    /// The scenarios' misbehaving guests.
    pub stress: PathBuf,
    /// The benchmarks' single operations.
    pub microbench: PathBuf,
    /// The example for fuzzers.
    pub branch_coverage: PathBuf,
    /// The example VMM, on its older rust-vmm crates.
    pub embed: PathBuf,
}

impl Programs {
    /// Builds them, once in a process.
    pub fn build() -> Result<Self> {
        static BUILT: Mutex<Option<Programs>> = Mutex::new(None);
        once(&BUILT, || {
            let [vmm, stress, microbench, branch_coverage] =
                build_binaries(["vmm-passthrough", "stress", "microbench", "branch-coverage"])?;
            Ok(Self { vmm, stress, microbench, branch_coverage, embed: embedding_example()? })
        })
    }
}

/// `cargo` with a subcommand, for the example VMM, which is outside the workspace.
pub fn cargo_for_embedding_example(subcommand: &str) -> Command {
    let mut cargo = cargo();
    cargo.args([subcommand, "--manifest-path", "examples/embed/Cargo.toml"]);
    cargo.env("CARGO_TARGET_DIR", workspace().join("target/embed"));
    cargo
}

fn embedding_example() -> Result<PathBuf> {
    capture(cargo_for_embedding_example("build").arg("--locked"))?;
    Ok(workspace().join("target/embed/debug/embed"))
}

/// The workloads of the benchmarks.
pub fn workloads() -> Result<Vec<PathBuf>> {
    make_programs("workloads", &["benches/guests"], &[])
}

/// The workloads of the benchmarks and the guests of the scenarios.
pub fn guest_programs() -> Result<Vec<PathBuf>> {
    let guests =
        make_programs("guests", &["tests/guests", "benches/guests", "kernel-shim/uapi"], &[])?;
    Ok([workloads()?, guests].concat())
}

/// Programs in C, C++ and Rust, and one with generated code, for the scenarios of `report`.
pub fn profiled_programs() -> Result<Vec<PathBuf>> {
    let cc1plus = CPP_COMPILER.fetch()?.join("usr/libexec/gcc/x86_64-linux-gnu/14");
    let sysroot =
        capture(Command::new("rustc").current_dir(workspace()).args(["--print", "sysroot"]))?;
    let variables =
        [format!("CC1PLUS={}", cc1plus.display()), format!("RUSTC={}/bin/rustc", sysroot.trim())];
    make_programs("profiled", &["tests/profiled"], &variables)
}

/// The first input is a folder of C programs and scripts, whose Makefile puts them in `$(OUT)`.
fn make_programs(name: &str, inputs: &[&str], variables: &[String]) -> Result<Vec<PathBuf>> {
    let toolchain = Toolchain::fetch()?;
    let key = inputs
        .iter()
        .try_fold(toolchain.key()?, |key, input| key.files(&workspace().join(input)))?;
    let folder = cache::product(name, &key, |product| {
        let mut make = toolchain.make(&workspace().join(inputs[0]));
        capture(make.args(variables).arg(format!("OUT={}", product.display()))).map(drop)
    })?;
    cache::children(&folder)
}
