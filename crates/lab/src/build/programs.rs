//! This workspace's programs, as the lab runs them.

use std::env;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Mutex;

use anyhow::{Context, Result};
use serde_json::Value;

use super::cache::{self, Key};
use super::step::{capture, parallel_make};
use super::workspace;

/// `cargo`, in the root of the checkout.
pub fn cargo() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(workspace());
    cargo
}

/// Release builds of the Rust programs.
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
    pub(crate) agent: PathBuf,
    pub(crate) pmu_model: PathBuf,
}

impl Programs {
    /// Builds them, once in a process.
    pub fn build() -> Result<Self> {
        static BUILT: Mutex<Option<Programs>> = Mutex::new(None);
        let mut built = BUILT.lock().expect("building does not panic");
        if let Some(programs) = &*built {
            return Ok(programs.clone());
        }
        let messages = capture(
            cargo()
                .args(["build", "--release", "--message-format=json-render-diagnostics"])
                .args(["-p", "vmm-passthrough", "-p", "lab", "-p", "lab-pmu", "-p", "scenarios"])
                .args(["-p", "benches", "-p", "branch-coverage"])
                .stderr(Stdio::inherit()),
        )?;
        let files: Vec<PathBuf> = messages
            .lines()
            .filter_map(|line| {
                serde_json::from_str::<Value>(line).ok()?["filenames"].as_array().cloned()
            })
            .flatten()
            .filter_map(|file| file.as_str().map(Into::into))
            .collect();
        let find = |name: &str| {
            files
                .iter()
                .find(|file| file.ends_with(name))
                .cloned()
                .with_context(|| format!("cargo built no {name}"))
        };
        let programs = Self {
            vmm: find("vmm-passthrough")?,
            stress: find("stress")?,
            microbench: find("microbench")?,
            branch_coverage: find("branch-coverage")?,
            embed: embedding_example()?,
            agent: find("lab-agent")?,
            pmu_model: find("liblab_pmu.so")?,
        };
        Ok(built.insert(programs).clone())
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

/// Folders of C programs and scripts, each with a Makefile that puts its products in `$(OUT)`.
const GUEST_SOURCES: [&str; 2] = ["benches/guests", "tests/guests"];

/// The workloads of the benchmarks and the guests of the scenarios.
pub fn guest_programs() -> Result<Vec<PathBuf>> {
    let sources = GUEST_SOURCES.map(|folder| workspace().join(folder));
    let key = sources
        .iter()
        .try_fold(Key::default().files(&workspace().join("kernel-shim/uapi"))?, |key, folder| {
            key.files(folder)
        })?;
    let folder = cache::product("guests", &key, |product| {
        sources.iter().try_for_each(|folder| {
            capture(parallel_make(folder).arg(format!("OUT={}", product.display()))).map(drop)
        })
    })?;
    cache::children(&folder)
}
