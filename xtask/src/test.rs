//! `cargo xtask test`: the linters, the unit tests and the lab scenarios.

use std::env;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use lab::build::{
    self, Kernel, Series, Software, Toolchain, capture, cargo, cargo_for_embedding_example,
};
use lab::{ThisMachine, Vendor};

use crate::generate;

const SHIM_SCENARIOS: [&str; 14] = [
    "energy::cr3_ring",
    "features::",
    "hybrid::",
    "lbr::",
    "real_hosts::pmi_that_",
    "real_hosts::replay",
    "real_hosts::system_call",
    "safeguards::",
    "sampling::",
    "scope::",
    "sharing::",
    "snapshots::pmu",
    "unmodified::qemu_that",
    "zen_4::",
];

#[derive(clap::Args)]
pub struct Args {
    /// Run rustfmt, clippy, rustdoc and the shim's linters first, as CI does
    #[arg(long)]
    lint: bool,
    /// Also run the slow suites, and the shim's scenarios on a host of each series with lockdep
    #[arg(long)]
    full: bool,
    /// Run only the tests whose names contain one of these
    filters: Vec<String>,
}

fn check(command: &mut Command) -> Result<()> {
    let shown: Vec<_> =
        command.get_args().map(|argument| argument.to_string_lossy().into_owned()).collect();
    ensure!(command.status()?.success(), "`cargo {}` failed", shown.join(" "));
    Ok(())
}

/// Fails, naming them, unless Rust has its optional linters.
fn require_linters() -> Result<()> {
    let lacks = |subcommand| capture(cargo().args([subcommand, "--version"])).is_err();
    let linters = [("clippy", "clippy"), ("fmt", "rustfmt")];
    let missing: Vec<_> =
        linters.iter().filter(|linter| lacks(linter.0)).map(|linter| linter.1).collect();
    ensure!(
        missing.is_empty(),
        "--lint needs {}\n  try: rustup component add {}",
        missing.join(" and "),
        missing.join(" ")
    );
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
    check(cargo_for_embedding_example("fmt").arg("--check"))?;
    check(cargo_for_embedding_example("clippy").args(["--locked", "--", "--deny", "warnings"]))?;
    build::lint_shim(kernel)
}

pub fn run(args: &Args) -> Result<()> {
    if args.lint {
        require_linters()?;
    }
    if args.full {
        build::require_bootstrap_tools()?;
    }
    generate::check()?;
    // Here and not in the first scenario, so that progress shows and a failure is reported once.
    let kernel = Kernel::build(Series::Linux6_12)?;
    build::shim_modules(&kernel)?;
    build::cloud_kernel()?;
    build::guest_programs()?;
    build::profiled_programs()?;
    build::pprof()?;
    build::Programs::build()?;
    ThisMachine::prepare()?;
    for vendor in [Vendor::Intel, Vendor::Amd] {
        vendor.prepare()?;
    }
    for software in
        [Software::Perf, Software::Curl, Software::Qemu, Software::Virtiofsd, Software::Workstation]
    {
        software.overlay()?;
    }
    let libipt_compiler = Toolchain::fetch()?.compiler_for_this_machine();

    if args.lint {
        lint(&kernel)?;
    }
    let test = || {
        let mut test = cargo();
        test.args(["test", "--workspace", "--no-fail-fast"]).env("LIBIPT_CC", &libipt_compiler);
        test
    };
    let mut wanted = vec!["--", "--include-ignored"];
    if env::var_os("PT_RECORDINGS").is_none() {
        eprintln!("Skipping the tests on a real PT recording: docs/pt.md says how to get one.");
        wanted.extend(["--skip", "recorded::"]);
    }
    if !args.full {
        eprintln!("Skipping the slow suites and the host with lockdep: --full runs them.");
        return check(test().args(wanted).args(["--skip", "slow::"]).args(&args.filters));
    }
    build::kvm_selftests(&kernel)?;
    build::kvm_selftests(&Kernel::build(Series::Linux7)?)?;
    build::shim_modules(&Kernel::build(Series::Linux7)?)?;
    for series in [Series::Linux6_12, Series::Linux7] {
        build::shim_modules(&Kernel::build_checked(series)?)?;
    }

    let filters =
        if args.filters.is_empty() { &SHIM_SCENARIOS.map(String::from)[..] } else { &args.filters };
    let again = |host: &str, variables: &[&str]| {
        eprintln!("Running the shim's scenarios on {host} with lockdep.");
        check(
            test()
                .envs(variables.iter().map(|name| (name, "1")))
                .args(["--test", "scenarios", "--", "--ignored", "--skip", "slow::"])
                .args(filters),
        )
        .with_context(|| format!("the shim's scenarios failed on {host} with lockdep"))
    };
    // Each pass runs even after a failure, so that one long run shows them all.
    let passes = [
        check(test().args(wanted).args(&args.filters)),
        again("Linux 6.12", &["LAB_CHECKED"]),
        again("Linux 7", &["LAB_CHECKED", "LAB_LINUX_7"]),
    ];
    passes.into_iter().collect()
}
