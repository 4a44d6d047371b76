//! The project's commands: `cargo xtask --help`.

mod bench;
mod comparison;
mod demo;
mod generate;
mod lab_command;
mod mutate;
mod package;
mod test;

use std::process::ExitCode;

use anyhow::{Error, Result};
use clap::Parser;

/// The status when a task itself fails, which `lab` must keep apart from its command's.
const FAILURE: u8 = 125;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "Builds, tests and demonstrates vmm-passthrough")]
enum Task {
    /// Profile a program in a guest without KVM, and then with passthrough beside stock KVM
    Demo,
    /// Run the unit tests and the lab scenarios
    Test(test::Args),
    /// Measure what each mode costs, as tables, JSON and charts
    Bench(bench::Args),
    /// Take each safeguard out of the shim, and expect its scenario to fail
    Mutate(mutate::Args),
    /// Run a shell command as root on an emulated host
    Lab(lab_command::Args),
    /// Build the shim as a Debian package for DKMS
    Package,
    /// Regenerate the shim's lookup tables from nmi-router
    Generate {
        /// Only fail if they are stale
        #[arg(long)]
        check: bool,
    },
}

fn run(task: Task) -> Result<ExitCode> {
    match task {
        Task::Demo => demo::run(),
        Task::Test(args) => test::run(&args),
        Task::Bench(args) => bench::run(&args),
        Task::Mutate(args) => mutate::run(&args),
        Task::Lab(args) => return lab_command::run(args),
        Task::Package => package::run(),
        Task::Generate { check: true } => generate::check(),
        Task::Generate { check: false } => generate::write(),
    }?;
    Ok(ExitCode::SUCCESS)
}

fn report(error: &Error) {
    eprintln!("error: {}", format!("{error:#}").trim_end());
}

fn main() -> ExitCode {
    run(Task::parse()).unwrap_or_else(|error| {
        report(&error);
        FAILURE.into()
    })
}
