//! This workspace's programs, as the lab runs them.

use std::env;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Mutex;

use anyhow::{Context, Result};
use serde_json::Value;

use super::cache::{self, Key};
use super::step::capture;
use super::workspace;

/// Static, so that a guest needs nothing else; with frame pointers, so that `perf record -g` works.
const WORKLOAD_FLAGS: [&str; 8] = [
    "-O1",
    "-static",
    "-fno-omit-frame-pointer",
    "-fno-inline",
    "-fanalyzer",
    "-Wall",
    "-Wextra",
    "-Werror",
];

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
                .args(["-p", "vmm-passthrough", "-p", "lab", "-p", "lab-pmu"])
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
            agent: find("lab-agent")?,
            pmu_model: find("liblab_pmu.so")?,
        };
        Ok(built.insert(programs).clone())
    }
}

/// The C workloads of `benches/guests`, compiled.
pub fn workloads() -> Result<Vec<PathBuf>> {
    let sources = workspace().join("benches/guests");
    let key = Key::default().text(WORKLOAD_FLAGS.join(" ")).files(&sources)?;
    let folder = cache::product("workloads", &key, |product| {
        for source in cache::children(&sources)?
            .iter()
            .filter(|source| source.extension() == Some("c".as_ref()))
        {
            let program = product.join(source.file_stem().unwrap_or_default());
            capture(Command::new("gcc").args(WORKLOAD_FLAGS).arg(source).arg("-o").arg(program))?;
        }
        Ok(())
    })?;
    cache::children(&folder)
}
