//! `cargo xtask test`: the linters, the unit tests and the lab scenarios.

use std::process::Command;

use anyhow::{Result, ensure};
use lab::build::{self, Kernel, cargo};

use crate::generate;

#[derive(clap::Args)]
pub struct Args {
    /// Run rustfmt, clippy, rustdoc and the shim's linters first, as CI does
    #[arg(long)]
    lint: bool,
    /// Run only the tests whose names contain one of these
    filters: Vec<String>,
}

fn check(command: &mut Command) -> Result<()> {
    let shown: Vec<_> =
        command.get_args().map(|argument| argument.to_string_lossy().into_owned()).collect();
    ensure!(command.status()?.success(), "`cargo {}` failed", shown.join(" "));
    Ok(())
}

fn lint(kernel: &Kernel) -> Result<()> {
    check(cargo().args(["fmt", "--all", "--check"]))?;
    check(cargo().args([
        "clippy",
        "--workspace",
        "--all-targets",
        "--locked",
        "--",
        "--deny",
        "warnings",
    ]))?;
    check(
        cargo()
            .args(["doc", "--workspace", "--no-deps", "--lib"])
            .env("RUSTDOCFLAGS", "--deny warnings"),
    )?;
    build::lint_shim(kernel)
}

pub fn run(args: &Args) -> Result<()> {
    generate::check()?;
    // Here and not in the first scenario, so that progress shows and a failure is reported once.
    build::install_packages()?;
    let kernel = Kernel::build()?;
    build::shim_modules(&kernel)?;
    build::cloud_kernel()?;
    build::guest_programs()?;
    build::Programs::build()?;

    if args.lint {
        lint(&kernel)?;
    }
    check(
        cargo()
            .args(["test", "--workspace", "--no-fail-fast", "--", "--include-ignored"])
            .args(&args.filters),
    )
}
