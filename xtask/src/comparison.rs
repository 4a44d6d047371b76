//! Runs the same workloads on the bare host and in guests, in the lab or on a real host.

use std::collections::btree_map::{BTreeMap, Entry};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use lab::build::{self, Programs};
use lab::{Config, Machine};
use tempfile::TempDir;

/// Where measurements are taken.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Site {
    Lab,
    RealHost,
}

/// A shell command for the host, in a folder with the workloads.
#[derive(Clone)]
pub struct HostCommand {
    /// In the lab, it runs on KVM without the shim.
    pub stock: bool,
    pub text: String,
}

impl HostCommand {
    pub fn bare(text: impl Into<String>) -> Self {
        Self { stock: true, text: text.into() }
    }
}

/// The files of benches/guests that guests use.
const WORKLOADS: [&str; 10] = [
    "after_tick",
    "branch_loop",
    "call_tree",
    "count_samples",
    "io_or_compute",
    "lose_samples",
    "profile_call_graph",
    "profile_call_tree",
    "read_counter",
    "split_time",
];

/// Runs workloads, booting each lab machine when it is first needed.
pub struct Runner {
    pub site: Site,
    programs: Programs,
    /// Other people's programs, beside the workloads.
    tools: Vec<PathBuf>,
    /// By whether they have stock KVM.
    machines: BTreeMap<bool, Machine>,
    folder: TempDir,
}

impl Runner {
    /// Chooses the real host if it has the shim, and says which it chose.
    pub fn new(tools: impl FnOnce() -> Result<Vec<PathBuf>>) -> Result<Self> {
        let programs = Programs::build()?;
        let diagnosis = build::capture(Command::new(&programs.vmm).args(["doctor", "--json"]))?;
        let has_shim = !serde_json::from_str::<serde_json::Value>(&diagnosis)?["shim"].is_null();
        if has_shim {
            eprintln!("This host has the shim, so everything runs on the real hardware.");
            let missing = ["gcc", "make", "perf"]
                .into_iter()
                .any(|tool| guest_image::find_program(tool.as_ref()).is_none());
            if missing {
                build::install_packages()?;
            }
        } else {
            eprintln!(
                "This host does not have the shim, so everything runs in the lab, on an emulated Intel machine."
            );
            build::install_packages()?;
            build::Kernel::build()?.offer_to_vmm()?;
        }
        Self::at(if has_shim { Site::RealHost } else { Site::Lab }, programs, tools()?)
    }

    /// Another for the same site, with machines and files of its own.
    pub fn another(&self) -> Result<Self> {
        Self::at(self.site, self.programs.clone(), self.tools.clone())
    }

    fn at(site: Site, programs: Programs, tools: Vec<PathBuf>) -> Result<Self> {
        let folder = TempDir::new()?;
        if site == Site::RealHost {
            for program in workloads(&programs, &tools)? {
                fs::copy(&program, folder.path().join(program.file_name().unwrap_or_default()))?;
            }
        }
        Ok(Self { site, programs, tools, machines: BTreeMap::new(), folder })
    }

    /// Returns what the command prints.
    pub fn run(&mut self, command: &HostCommand) -> Result<String> {
        match self.site {
            Site::Lab => self.run_in_lab(command),
            Site::RealHost => self.run_here(&command.text),
        }
    }

    /// Does now the booting that [`run`](Self::run) would have to.
    pub fn prepare(&mut self, command: &HostCommand) -> Result<()> {
        if self.site == Site::Lab { self.machine(command.stock).map(drop) } else { Ok(()) }
    }

    fn machine(&mut self, stock: bool) -> Result<&mut Machine> {
        Ok(match self.machines.entry(stock) {
            Entry::Occupied(booted) => booted.into_mut(),
            Entry::Vacant(slot) => slot.insert(Machine::boot(&Config {
                stock,
                // The lab has a guest kernel of its own.
                copy: (workloads(&self.programs, &self.tools)?.into_iter())
                    .filter(|file| !file.ends_with("vmlinux"))
                    .collect(),
                timeout: Duration::from_secs(3600),
                ..Config::default()
            })?),
        })
    }

    fn run_in_lab(&mut self, HostCommand { stock, text: command }: &HostCommand) -> Result<String> {
        // Held back to the end, as the serial port's interrupts would disturb the measurement.
        let held_back =
            format!("({command}) > /tmp/output; status=$?; cat /tmp/output; exit $status");
        let output = self.machine(*stock)?.output(&held_back)?;
        ensure!(
            output.status == 0,
            "`{command}` failed in the lab:\n{}{}",
            output.stdout,
            output.stderr
        );
        Ok(output.stdout)
    }

    fn run_here(&self, command: &str) -> Result<String> {
        let inherited = env::var_os("PATH").unwrap_or_default();
        let path = env::join_paths(
            self.programs
                .vmm
                .parent()
                .map(Into::into)
                .into_iter()
                .chain(env::split_paths(&inherited)),
        )?;
        build::capture(
            Command::new("sh").args(["-c", command]).env("PATH", path).current_dir(&self.folder),
        )
    }
}

fn workloads(programs: &Programs, tools: &[PathBuf]) -> Result<Vec<PathBuf>> {
    Ok([build::guest_programs()?, vec![programs.microbench.clone()], tools.into()].concat())
}

/// The first value that a workload printed as `name=value`.
pub fn figure(output: &str, name: &str) -> Result<f64> {
    let value =
        output.split_whitespace().find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
    Ok(value.with_context(|| format!("no {name} in {output:?}"))?.parse()?)
}

impl Site {
    /// Runs a shell command with no single quotes in it, in a guest with these options.
    pub fn in_guest(self, options: &str, workload: &str) -> HostCommand {
        let kernel = if self == Self::Lab { "--kernel vmlinux" } else { "" };
        let files = WORKLOADS.map(|file| format!("--copy {file}")).join(" ");
        HostCommand {
            stock: options.contains("mode=emulated"),
            text: format!(
                "vmm-passthrough {kernel} {options} {files} --copy \"$(which perf)\" -- sh -c '{workload}'"
            ),
        }
    }

    /// Formats a count of exits, which only the lab's emulator provides.
    pub fn exits(self, value: f64, decimals: usize) -> String {
        if self == Self::Lab { format!("{value:.decimals$}") } else { "-".into() }
    }

    pub fn footnote(self) -> &'static str {
        match self {
            Self::Lab => {
                "Emulated: a tick, and a cycle, is one instruction. On hardware an exit costs far more."
            }
            Self::RealHost => {
                "Measured on this host: a tick is one cycle of the TSC. Only the lab counts exits."
            }
        }
    }
}

/// Prints rows under a header, with the first column to the left and the others to the right.
pub fn print_table(rows: &[Vec<String>]) {
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    for row in rows {
        let figures = row
            .iter()
            .enumerate()
            .skip(1)
            .map(|(column, cell)| format!("   {cell:>0$}", width(column)));
        println!("{:1$}{2}", row[0], width(0), figures.collect::<String>());
    }
}
