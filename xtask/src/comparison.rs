//! Runs the same workloads on the bare host and in guests, in the lab or on a real host.

use std::collections::btree_map::{BTreeMap, Entry};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use lab::build::{self, HostPrograms, Kernel, Lending, Programs, Series, Software};
use lab::{Config, Machine, Vendor};
use tempfile::TempDir;

/// Where measurements are taken.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Site {
    Lab,
    RealHost,
}

/// The KVM that a command needs in the lab. Guests are of Linux 6.12, unless the name has Linux 7.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum LabHost {
    Shim,
    Stock,
    /// Linux 7 with its own mediated vPMU.
    Upstream,
    ShimOnLinux7,
    UpstreamOnLinux7,
    /// The shim, on the PMU of Sapphire Rapids.
    Sapphire,
    /// Stock KVM, and a whole Debian system that has virtme-ng.
    WithVirtmeNg,
    /// These have the Zen machine, with a PMU of this shape.
    ShimOnZen(&'static str),
    StockOnZen(&'static str),
    UpstreamOnZen(&'static str),
}

impl LabHost {
    fn config(self) -> Config {
        let (linux, guest_linux) = match self {
            Self::Upstream | Self::UpstreamOnZen(_) => (Series::Linux7, Series::Linux6_12),
            Self::ShimOnLinux7 | Self::UpstreamOnLinux7 => (Series::Linux7, Series::Linux7),
            _ => (Series::Linux6_12, Series::Linux6_12),
        };
        let stock =
            !matches!(self, Self::Shim | Self::ShimOnLinux7 | Self::Sapphire | Self::ShimOnZen(_));
        let config = Config { linux, guest_linux, stock, ..Config::default() };
        match self {
            Self::Sapphire => Config { pmu_shape: "sapphire".into(), ..config },
            Self::ShimOnZen(shape) | Self::StockOnZen(shape) | Self::UpstreamOnZen(shape) => {
                Config { vendor: Vendor::Zen, pmu_shape: shape.into(), ..config }
            }
            _ => config,
        }
    }

    fn system(self) -> Result<Option<PathBuf>> {
        (self == Self::WithVirtmeNg).then(system_with_virtme_ng).transpose()
    }
}

/// A Debian system for the script `in_system`.
pub fn system_with_virtme_ng() -> Result<PathBuf> {
    build::debian_system(&["busybox-static", "qemu-system-x86", "virtiofsd", "virtme-ng"])
}

/// A shell command for the host, in a folder with the workloads.
#[derive(Clone)]
pub struct HostCommand {
    pub host: LabHost,
    pub text: String,
}

impl HostCommand {
    pub fn bare(text: impl Into<String>) -> Self {
        Self { host: LabHost::Stock, text: text.into() }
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
    /// The workloads.
    files: Vec<PathBuf>,
    /// Other people's programs, beside the workloads.
    software: Vec<Software>,
    /// In the lab, boot Debian's kernel and not the lab's own, which takes long to build.
    prebuilt: bool,
    machines: BTreeMap<LabHost, Machine>,
    folder: TempDir,
}

impl Runner {
    /// One for the benchmarks, which uses the lab's own kernel.
    pub fn new(site: Site, software: Vec<Software>) -> Result<Self> {
        let files = [build::guest_programs()?, vec![Programs::build()?.microbench]].concat();
        Self::with_files(site, files, software)
    }

    /// One for the demo, which builds as little as it can.
    pub fn prebuilt(site: Site) -> Result<Self> {
        Ok(Self { prebuilt: true, ..Self::with_files(site, build::workloads()?, Vec::new())? })
    }

    fn with_files(site: Site, files: Vec<PathBuf>, software: Vec<Software>) -> Result<Self> {
        let folder = TempDir::new()?;
        if site == Site::RealHost {
            for file in files.iter().chain(&files_on_real_host(&software)?) {
                fs::copy(file, folder.path().join(file.file_name().unwrap_or_default()))?;
            }
        }
        Ok(Self { site, files, software, prebuilt: false, machines: BTreeMap::new(), folder })
    }

    /// Another for the same site, with machines and files of its own.
    pub fn another(&self) -> Result<Self> {
        let another = Self::with_files(self.site, self.files.clone(), self.software.clone())?;
        Ok(Self { prebuilt: self.prebuilt, ..another })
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
        if self.site == Site::Lab { self.machine(command.host).map(drop) } else { Ok(()) }
    }

    fn machine(&mut self, host: LabHost) -> Result<&mut Machine> {
        let config = host.config();
        Ok(match self.machines.entry(host) {
            Entry::Occupied(booted) => booted.into_mut(),
            Entry::Vacant(slot) => slot.insert(Machine::boot(&Config {
                distribution: self
                    .prebuilt
                    .then(|| build::prebuilt_host(config.stock))
                    .transpose()?,
                copy: self.files.iter().cloned().chain(host.system()?).collect(),
                software: self.software.clone(),
                timeout: Duration::from_secs(3600),
                ..config
            })?),
        })
    }

    fn run_in_lab(&mut self, HostCommand { host, text: command }: &HostCommand) -> Result<String> {
        // Held back to the end, as the serial port's interrupts would disturb the measurement.
        let held_back =
            format!("({command}) > /tmp/output; status=$?; cat /tmp/output; exit $status");
        let output = self.machine(*host)?.output(&held_back)?;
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
            HostPrograms::build()?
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

/// A real host uses its own programs, as the VMM gives guests the libraries of no others.
fn files_on_real_host(software: &[Software]) -> Result<Vec<PathBuf>> {
    let missing = |file: &Path, software: Software| {
        let packages = software.packages().join(" ");
        format!("this host has no {}\n  try: sudo apt-get install {packages}", file.display())
    };
    let has_perf = guest_image::find_program("perf".as_ref()).is_some();
    ensure!(has_perf, missing("perf".as_ref(), Software::Perf));
    let mut files = Vec::new();
    for &software in software {
        for file in software.files().iter().map(|file| Path::new("/").join(file)) {
            ensure!(file.exists(), missing(&file, software));
            files.push(file);
        }
    }
    if !software.is_empty() {
        // Their guests need the lab's kernel, which has its virtio drivers built in.
        files.push(Kernel::build(Series::Linux6_12)?.vmlinux(Lending::Without));
    }
    Ok(files)
}

/// The first value that a workload printed as `name=value`.
pub fn figure(output: &str, name: &str) -> Result<f64> {
    let value =
        output.split_whitespace().find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
    Ok(value.with_context(|| format!("no {name} in {output:?}"))?.parse()?)
}

/// Each function of `call_tree`, and the percentage of the time that it takes itself.
pub const CALL_TREE: [(&str, f64); 6] =
    [("a", 20.0), ("aa", 10.0), ("b", 10.0), ("bb", 20.0), ("bbb", 10.0), ("c", 30.0)];

/// In percentage points, given a function's share as a percentage.
pub fn worst_share_error(share: impl Fn(&str) -> f64) -> f64 {
    CALL_TREE.iter().map(|(function, truth)| (share(function) - truth).abs()).fold(0.0, f64::max)
}

/// A function's share in a report whose lines begin with one, such as `30.01%`, and end with a name.
pub fn share_in(report: &str, function: &str) -> f64 {
    let is_its =
        |line: &&str| line.trim_end_matches([' ', '-']).rsplit(' ').next() == Some(function);
    let mut shares = report
        .lines()
        .filter(is_its)
        .filter_map(|line| line.split_once('%')?.0.trim().parse().ok());
    shares.next().unwrap_or(0.0)
}

impl Site {
    /// Chooses the real host if it has the shim, and says which it chose.
    pub fn choose() -> Result<Self> {
        // Every build of the shim has this parameter. Asking the VMM would have to wait for its build.
        let has_shim =
            |module| Path::new(&format!("/sys/module/{module}/parameters/vpmu_max_mode")).exists();
        if has_shim("kvm_intel") || has_shim("kvm_amd") {
            eprintln!("This host has the shim, so everything runs on the real hardware.");
            return Ok(Self::RealHost);
        }
        eprintln!(
            "This host does not have the shim, so everything runs in the lab, on an emulated machine."
        );
        Ok(Self::Lab)
    }

    /// Runs a shell command with no single quotes in it, in a guest with these options.
    pub fn in_guest(self, options: &str, workload: &str) -> HostCommand {
        let kernel = if self == Self::Lab { "--kernel vmlinux" } else { "" };
        let files = WORKLOADS.map(|file| format!("--copy {file}")).join(" ");
        HostCommand {
            host: if options.contains("mode=emulated") { LabHost::Stock } else { LabHost::Shim },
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
