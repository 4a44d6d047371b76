//! `cargo xtask lab`: one shell command on an emulated host.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{ValueEnum, value_parser};
use lab::build::{Series, Software};
use lab::{Config, MAX_COPY_OUT_MIB, MAX_CPUS, Machine, Vendor, copy_out_name};

use crate::{FAILURE, report};

#[derive(Clone, Copy, ValueEnum)]
enum MachineName {
    /// Bochs, with VMX and a PMU
    Intel,
    /// Bochs, with SVM and a PMU
    Zen,
    /// QEMU, with SVM and no PMU; several times faster
    Amd,
}

#[derive(Clone, Copy, ValueEnum)]
enum SeriesName {
    /// Debian 13's own
    #[value(name = "6.12")]
    Linux6_12,
    /// The newest of Debian 13's backports
    #[value(name = "7", alias = "7.x")]
    Linux7,
}

impl From<SeriesName> for Series {
    fn from(name: SeriesName) -> Self {
        match name {
            SeriesName::Linux6_12 => Self::Linux6_12,
            SeriesName::Linux7 => Self::Linux7,
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum SoftwareName {
    /// ./curl
    Curl,
    /// ./nginx and ./wrk
    Nginx,
    /// python3.13, make and passt, on PATH
    Workstation,
    /// ./virtiofsd
    Virtiofsd,
    /// ./qemu-system-x86_64, and the firmware of its microvm machine
    Qemu,
    /// ./usr/bin/rr
    Rr,
}

impl From<SoftwareName> for Software {
    fn from(name: SoftwareName) -> Self {
        match name {
            SoftwareName::Curl => Self::Curl,
            SoftwareName::Nginx => Self::WebServer,
            SoftwareName::Workstation => Self::Workstation,
            SoftwareName::Virtiofsd => Self::Virtiofsd,
            SoftwareName::Qemu => Self::Qemu,
            SoftwareName::Rr => Self::Rr,
        }
    }
}

#[derive(clap::Args)]
pub struct Args {
    /// Which emulated machine
    #[arg(long, value_enum, default_value_t = MachineName::Intel)]
    machine: MachineName,
    /// How many CPUs it has [default: 1, or 2 with --like-hardware]
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=i64::from(MAX_CPUS)))]
    cpus: Option<u8>,
    /// Add skid, overcounts, SMIs, SMT, mitigations and the NMI watchdog, varied by a seed [default: a random one]
    #[arg(long, value_name = "SEED", require_equals = true)]
    like_hardware: Option<Option<u64>>,
    /// Load KVM with APICv and posted interrupts off
    #[arg(long)]
    no_apicv: bool,
    /// The host's Linux
    #[arg(long, value_enum, value_name = "SERIES", default_value_t = SeriesName::Linux6_12)]
    linux: SeriesName,
    /// The guests' Linux [default: the host's]
    #[arg(long, value_enum, value_name = "SERIES")]
    guest_linux: Option<SeriesName>,
    /// Load KVM without the shim; on Linux 7, with its own mediated vPMU on
    #[arg(long)]
    stock: bool,
    /// Leave out the patch that shares the PMU with host perf
    #[arg(long)]
    exclusive: bool,
    /// Boot a host with lockdep, atomic-sleep and user-copy checks, and full preemption
    #[arg(long)]
    checked: bool,
    /// Put a file or folder in the folder where the command runs
    #[arg(long, value_name = "PATH")]
    copy: Vec<PathBuf>,
    /// Put one of Debian's programs there
    #[arg(long, value_enum, value_name = "PROGRAM")]
    with: Vec<SoftwareName>,
    #[arg(long, value_name = "PATH", help = format!(
        "Afterwards, bring a file or folder of up to {MAX_COPY_OUT_MIB} MiB into the current folder"
    ))]
    copy_out: Vec<String>,
    /// The PMU's counters [default: skylake, or zen4 with --machine zen]
    #[arg(long, value_parser = [Vendor::Intel.pmu_shapes(), Vendor::Zen.pmu_shapes()].concat())]
    pmu_shape: Option<String>,
    /// Delay each PMI by this many instructions
    #[arg(long, value_name = "TICKS", default_value_t = 0)]
    pmu_skid: u32,
    /// Count the instructions of each symbol, and print the largest counts on stderr
    #[arg(long)]
    profile: bool,
    /// Fail if the command takes longer
    #[arg(long, value_name = "SECONDS", default_value_t = Config::default().timeout.as_secs(), value_parser = value_parser!(u64).range(1..))]
    timeout: u64,
    /// The shell command; several words are joined by spaces
    #[arg(last = true, required = true)]
    command: Vec<String>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    check_names(&args.copy_out)?;
    let like_hardware =
        args.like_hardware.map(|seed| seed.unwrap_or_else(|| fastrand::u32(..).into()));
    if let Some(seed) = like_hardware {
        eprintln!("The lab's seed is {seed}");
    }
    let vendor = match args.machine {
        MachineName::Intel => Vendor::Intel,
        MachineName::Zen => Vendor::Zen,
        MachineName::Amd => Vendor::Amd,
    };
    let usual_shape = vendor.pmu_shapes().first().copied().unwrap_or_default();
    let config = Config {
        vendor,
        cpus: args.cpus.unwrap_or(if like_hardware.is_some() { 2 } else { 1 }),
        apicv: !args.no_apicv,
        like_hardware,
        linux: args.linux.into(),
        guest_linux: args.guest_linux.unwrap_or(args.linux).into(),
        stock: args.stock,
        exclusive: args.exclusive,
        checked: args.checked,
        distribution: None,
        copy: args.copy,
        software: args.with.into_iter().map(Software::from).collect(),
        pmu_shape: args.pmu_shape.unwrap_or_else(|| usual_shape.into()),
        pmu_skid: args.pmu_skid,
        profile: args.profile,
        timeout: Duration::from_secs(args.timeout),
    };
    let (mut machine, command) = (Machine::boot(&config)?, args.command.join(" "));
    let status = if args.profile {
        let (status, profile) = machine.profile(&command, io::stdout(), io::stderr())?;
        eprint!("{profile}");
        status
    } else {
        machine.run(&command, io::stdout(), io::stderr())?
    };
    if let Some(hint) = config.replay_hint().filter(|_| status != 0) {
        eprintln!("The command ended with status {status}; {hint}");
    }
    let all_arrived = copy_out(&mut machine, &args.copy_out);
    Ok(if status == 0 && !all_arrived { FAILURE } else { status }.into())
}

/// Finds, before the command has run, the paths that could not arrive.
fn check_names(paths: &[String]) -> Result<()> {
    let mut names = BTreeSet::new();
    for path in paths {
        let name = copy_out_name(path)?;
        ensure!(
            names.insert(name),
            "cannot copy out {path:?}: another path would arrive as {name:?} too\n  try: rename one in the lab"
        );
    }
    Ok(())
}

/// Reports each path that fails, and says whether all arrived.
fn copy_out(machine: &mut Machine, paths: &[String]) -> bool {
    let failures = paths.iter().filter_map(|path| machine.copy_out(path, Path::new(".")).err());
    failures.inspect(report).count() == 0
}
