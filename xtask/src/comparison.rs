//! Runs the same workloads on the bare host and in guests, in the lab or on a real host.

use std::collections::btree_map::{BTreeMap, Entry};
use std::process::Command;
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

/// What a workload runs on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Platform {
    BareHost,
    StockKvm,
    /// A guest with these PMU options, on KVM with the shim.
    Shim(&'static str),
}

/// Runs workloads, booting each lab machine when it is first needed.
pub struct Runner {
    pub site: Site,
    programs: Programs,
    /// By whether they have stock KVM.
    machines: BTreeMap<bool, Machine>,
    folder: TempDir,
}

impl Runner {
    /// Chooses the real host if it has the shim, and says which it chose.
    pub fn new() -> Result<Self> {
        let programs = Programs::build()?;
        let diagnosis = build::capture(Command::new(&programs.vmm).args(["doctor", "--json"]))?;
        let has_shim = !serde_json::from_str::<serde_json::Value>(&diagnosis)?["shim"].is_null();
        let folder = TempDir::new()?;
        if has_shim {
            eprintln!("This host has the shim, so everything runs on the real hardware.");
            let missing = ["gcc", "make", "perf"]
                .into_iter()
                .any(|tool| guest_image::find_program(tool.as_ref()).is_none());
            if missing {
                build::install_packages()?;
            }
            for program in build::guest_programs()? {
                fs::copy(&program, folder.path().join(program.file_name().unwrap_or_default()))?;
            }
        } else {
            eprintln!(
                "This host does not have the shim, so everything runs in the lab, on an emulated Intel machine."
            );
            build::install_packages()?;
            build::Kernel::build()?.offer_to_vmm()?;
        }
        Ok(Self {
            site: if has_shim { Site::RealHost } else { Site::Lab },
            programs,
            machines: BTreeMap::new(),
            folder,
        })
    }

    /// Runs a shell command with no single quotes in it, and returns what it prints.
    pub fn run(&mut self, platform: Platform, workload: &str) -> Result<String> {
        let in_guest = |pmu: &str| {
            let kernel = if self.site == Site::Lab { "--kernel vmlinux" } else { "" };
            let files =
                "--copy branch_loop --copy read_counter --copy call_tree --copy profile_call_tree";
            format!(
                "vmm-passthrough {kernel} {pmu} {files} --copy \"$(which perf)\" -- sh -c '{workload}'"
            )
        };
        let command = match platform {
            Platform::BareHost => workload.to_owned(),
            Platform::StockKvm => in_guest("--pmu mode=emulated"),
            Platform::Shim(pmu) => in_guest(pmu),
        };
        match self.site {
            Site::Lab => self.run_in_lab(platform, &command),
            Site::RealHost => self.run_here(&command),
        }
    }

    /// Does now the booting that [`run`](Self::run) would have to.
    pub fn prepare(&mut self, platform: Platform) -> Result<()> {
        if self.site == Site::Lab { self.machine_for(platform).map(drop) } else { Ok(()) }
    }

    fn machine_for(&mut self, platform: Platform) -> Result<&mut Machine> {
        let stock = !matches!(platform, Platform::Shim(_));
        Ok(match self.machines.entry(stock) {
            Entry::Occupied(booted) => booted.into_mut(),
            Entry::Vacant(slot) => slot.insert(Machine::boot(&Config {
                stock,
                copy: build::guest_programs()?,
                ..Config::default()
            })?),
        })
    }

    fn run_in_lab(&mut self, platform: Platform, command: &str) -> Result<String> {
        // Held back to the end, as the serial port's interrupts would disturb the measurement.
        let held_back =
            format!("({command}) > /tmp/output; status=$?; cat /tmp/output; exit $status");
        let output = self.machine_for(platform)?.output(&held_back)?;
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

/// The first value that a workload printed as `name=value`.
pub fn figure(output: &str, name: &str) -> Result<f64> {
    let value =
        output.split_whitespace().find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
    Ok(value.with_context(|| format!("no {name} in {output:?}"))?.parse()?)
}

/// What `branch_loop` found: 100,000 user branches, sampled every 100.
pub struct Sampling {
    pub samples: f64,
    pub ticks: f64,
    exits: f64,
}

impl Sampling {
    pub fn parse(output: &str) -> Result<Self> {
        Ok(Self {
            samples: figure(output, "samples")?,
            ticks: figure(output, "ticks")?,
            exits: figure(output, "exits")?,
        })
    }

    pub fn exits_per_pmi(&self) -> f64 {
        self.exits / self.samples
    }
}

impl Site {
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
