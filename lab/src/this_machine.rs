//! Runs the VMM directly on this machine, for guests that QEMU translates.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::build::{self, HostPrograms};
use crate::machine::Output;

/// No command is given longer, so that a hang is a failure.
const TIMEOUT: &str = "20m";

/// A folder outside the checkout, with a copy of the VMM, Debian's perf, and some more files.
pub struct ThisMachine {
    folder: TempDir,
    qemu: PathBuf,
}

impl ThisMachine {
    /// Fetches what a translated guest needs, and puts its kernel and QEMU where the VMM looks.
    pub fn prepare() -> Result<()> {
        build::perf()?;
        build::offer_translator_to_vmm()?;
        build::offer_kernel_to_vmm()
    }

    /// Call this after [`prepare`](Self::prepare).
    pub fn with_files(files: &[PathBuf]) -> Result<Self> {
        let folder = TempDir::new()?;
        for file in files.iter().chain(&[HostPrograms::build()?.vmm]) {
            fs::copy(file, folder.path().join(file.file_name().unwrap_or_default()))?;
        }
        std::os::unix::fs::symlink(build::perf()?, folder.path().join("perf"))?;
        Ok(Self { folder, qemu: build::translator()? })
    }

    /// Runs a shell command in the folder, which is first on its `PATH`. `$KERNEL` is Debian's cloud kernel.
    pub fn output(&self, command: &str) -> Result<Output> {
        let (folder, inherited) = (self.folder.path(), env::var_os("PATH").unwrap_or_default());
        let mut shell = Command::new("timeout");
        shell.args([TIMEOUT, "sh", "-c", command]).current_dir(folder).stdin(Stdio::null());
        shell.env(
            "PATH",
            env::join_paths([folder.into()].into_iter().chain(env::split_paths(&inherited)))?,
        );
        shell.env("KERNEL", build::cache_folder()?.join("vmlinux")).env("LC_ALL", "C");
        shell
            .env("VMM_PASSTHROUGH_QEMU", &self.qemu)
            .env("PERF_BUILDID_DIR", folder.join(".debug"));
        let output = shell.output().context("cannot run `timeout sh`")?;
        let text = |bytes| String::from_utf8_lossy(bytes).into();
        let status = output.status.code().and_then(|code| code.try_into().ok());
        let status = status.with_context(|| format!("`{command}` ended with {}", output.status))?;
        Ok(Output { stdout: text(&output.stdout), stderr: text(&output.stderr), status })
    }
}
