//! The command line, spelt as Cloud Hypervisor's wherever that has the feature.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::error::{ContextKind, ErrorKind};
use clap::{CommandFactory, Parser};
use vmm_passthrough::{Command, Config, Disk, Energy, Net, Profile, Restore, Seccomp, Serial};
use vpmu_core::{EventFilter, Request};

use crate::cloud_hypervisor;
use crate::report::ReportArgs;
use crate::values::{self, Cpus, Pmu};

const EXAMPLES: &str = "\
Examples:
  vmm-passthrough doctor
  vmm-passthrough --pmu-passthrough --copy app --copy-out perf.data -- perf record ./app
  vmm-passthrough --profile app.profile -- ./app && vmm-passthrough report app.profile
  vmm-passthrough --kernel vmlinux --initramfs initrd.img --cpus boot=2 --memory size=1G";

/// A parser of a value that may not be UTF-8.
fn bytes<T: Clone + Send + Sync + 'static>(
    parse: fn(&OsStr) -> Result<T, String>,
) -> impl TypedValueParser<Value = T> {
    OsStringValueParser::new().try_map(move |text| parse(&text))
}

/// A microVM monitor that hands the real performance counters to its guest
#[derive(Parser)]
#[command(version, after_help = EXAMPLES, arg_required_else_help = true, args_conflicts_with_subcommands = true)]
#[command(
    override_usage = "vmm-passthrough [OPTIONS] [-- COMMAND [ARGS]...]\n       vmm-passthrough SUBCOMMAND [ARGS]..."
)]
#[command(subcommand_help_heading = "Subcommands")]
pub struct Args {
    #[command(subcommand)]
    pub subcommand: Option<Subcommand>,

    /// A bzImage, ELF or Multiboot kernel [default: the host's own, or the demo's]
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// An initramfs
    #[arg(long, value_name = "FILE")]
    initramfs: Option<PathBuf>,
    /// More arguments for the kernel
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    cmdline: Option<String>,
    #[arg(long, value_name = "boot=N", value_parser = bytes(values::cpus))]
    #[arg(
        help = "vCPUs, and the host CPUs for each: boot=2,affinity=[0@[2],1@[3-5]] [default: boot=1]"
    )]
    cpus: Option<Cpus>,
    /// Guest memory, such as size=512M or size=1GiB [default: size=512M]
    #[arg(long, value_name = "size=SIZE", value_parser = bytes(values::memory))]
    memory: Option<u64>,
    /// Disks on raw images, each as path=FILE[,readonly=on]
    #[arg(long, value_name = "path=FILE", num_args = 1.., value_parser = bytes(values::disk))]
    disk: Vec<Disk>,
    /// Network cards, each as tap=NAME[,mac=ADDRESS]
    #[arg(long, value_name = "tap=NAME", num_args = 1.., value_parser = bytes(values::net))]
    net: Vec<Net>,
    /// A random number generator
    #[arg(long, value_name = "src=FILE", num_args = 0..=1, default_missing_value = "/dev/urandom", value_parser = bytes(values::rng))]
    rng: Option<PathBuf>,
    /// The ports that kvm-unit-tests expects: fw_cfg, and an exit at 0xF4
    #[arg(long)]
    test_devices: bool,
    /// The console: tty, null, off, file=FILE or socket=FILE [default: tty, or null with a command]
    #[arg(long, value_name = "WHERE", value_parser = bytes(values::serial))]
    serial: Option<Serial>,
    #[arg(long, hide = true, value_name = "off", value_parser = cloud_hypervisor::console)]
    console: Option<()>,

    /// Give the guest the real counters: direct mode, or deferred where no more is permitted
    #[arg(long)]
    pmu_passthrough: bool,
    /// The guest's PMU: mode=off, emulated, mediated, deferred, direct, trusted or auto; lbr=on for
    /// branch records; scope=domain to count the host's work for it too; and the events that it
    /// may count: allow=EVENT,... and deny=EVENT,... [default: mode=off]
    #[arg(long, value_name = "mode=MODE", value_parser = bytes(values::pmu))]
    pmu: Vec<Pmu>,
    /// Write counts of exits, PMIs and PMU switches as JSON
    #[arg(long, value_name = "FILE")]
    stats: Option<PathBuf>,

    /// Profile the guest, KVM and the VMM together, for `report`. It takes period=CYCLES [default:
    /// 5000000], and delegation=full if the guest samples itself with perf record
    #[arg(long, value_name = "FOLDER", value_parser = bytes(values::profile))]
    profile: Option<Profile>,
    /// Measure the energy of each of the guest's processes: tracer=cr3, pt or auto; out=FILE for a log
    /// in JSON Lines, with interval=1s and vm=NAME; idle=WATTS; guest=on to let the guest read its total
    #[arg(long, value_name = "tracer=TRACER", num_args = 0..=1, default_missing_value = "auto", value_parser = bytes(values::energy))]
    energy: Option<Energy>,

    /// Serve the REST API. With nothing to boot, wait there for vm.create or vm.restore
    #[arg(long, value_name = "path=FILE", value_parser = bytes(values::api_socket))]
    api_socket: Option<PathBuf>,
    /// Start from a snapshot. With --api-socket it stays paused, unless resume=on follows
    #[arg(long, value_name = "source_url=file://FOLDER", value_parser = bytes(values::restore))]
    restore: Option<Restore>,
    /// Filter each thread's system calls: true, false or log
    #[arg(long, value_name = "HOW", default_value = "true", value_parser = values::seccomp)]
    seccomp: Seccomp,
    /// Log the steps of the VM's life; with -vv, each API request too
    #[arg(short, long, action = clap::ArgAction::Count)]
    pub verbose: u8,
    /// Add the log, with the VMM's notices and errors, to a file in place of standard error
    #[arg(long, value_name = "FILE")]
    pub log_file: Option<PathBuf>,

    /// Give the command a file or folder, at the same path
    #[arg(long, value_name = "PATH", requires = "command")]
    copy: Vec<PathBuf>,
    /// Bring a file or folder back when the command has ended
    #[arg(long, value_name = "PATH", requires = "command")]
    copy_out: Vec<PathBuf>,
    /// How long the command has to finish after SIGTERM or SIGHUP [default: 5s]
    #[arg(long, value_name = "TIME", value_parser = values::duration)]
    stop_timeout: Option<Duration>,
    /// A host program to run in the guest, and its arguments
    #[arg(last = true)]
    command: Vec<OsString>,
}

#[derive(clap::Subcommand)]
pub enum Subcommand {
    /// Show which PMU modes this host can give, and how to get the others
    Doctor {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Check counts, isolation and host NMIs on this host, and print a report to paste into a bug
    Selftest {
        /// Run only the checks whose names contain this
        #[arg(default_value = "", hide_default_value = true)]
        filter: String,
    },
    /// Show the profiles that --profile recorded
    Report(ReportArgs),
    /// Print the address spaces in an Intel PT recording, as they followed each other
    Trace {
        /// A perf.data in any form, or a raw stream; - for standard input
        file: PathBuf,
        /// Print the count of each kind of packet instead
        #[arg(long)]
        counts: bool,
    },
    /// In a guest, as root: give the host's profiles and energy logs the guest's processes
    Agent,
    /// In a guest, as root: print the joules that the host has charged to it
    Energy,
    /// Print the completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Print the manual page
    Man,
}

fn refuse(mistake: impl std::fmt::Display) -> ! {
    Args::command().error(ErrorKind::ArgumentConflict, mistake).exit()
}

impl Args {
    /// Reads the command line, and exits if it is wrong.
    pub fn read() -> Self {
        Self::try_parse().unwrap_or_else(|mut error| {
            if error.kind() == ErrorKind::UnknownArgument {
                let flag =
                    error.get(ContextKind::InvalidArg).map(ToString::to_string).unwrap_or_default();
                if let Some(instead) = cloud_hypervisor::instead_of(&flag) {
                    refuse(format!("Cloud Hypervisor's {flag} is not supported: use {instead}"));
                }
                // Clap would advise putting the option after `--`, where it would be a program.
                error.remove(ContextKind::Suggested);
            }
            error.exit()
        })
    }

    /// A mode may refine `--pmu-passthrough`, but not contradict it.
    fn pmu_request(&self, named: Option<Request>) -> Option<Request> {
        match (self.pmu_passthrough, named) {
            (true, None | Some(Request::Auto)) => Some(Request::Passthrough),
            (true, Some(Request::Exactly(mode))) if !mode.is_passthrough() => {
                refuse(format!("--pmu-passthrough contradicts --pmu mode={mode}: leave one out"))
            }
            _ => named,
        }
    }

    /// Exits if the options contradict each other.
    pub fn into_config(self) -> Config {
        let mut config = Config::default();
        let Pmu { request, scope, lbr, allow, deny } = self
            .pmu
            .iter()
            .cloned()
            .try_fold(Pmu::default(), Pmu::and)
            .unwrap_or_else(|mistake| refuse(mistake));
        (config.pmu, config.pmu_scope, config.pmu_lbr) = (self.pmu_request(request), scope, lbr);
        config.pmu_filter = (allow.is_some() || deny.is_some()).then(|| {
            EventFilter::new(allow.as_deref(), &deny.unwrap_or_default())
                .unwrap_or_else(|error| refuse(error))
        });
        config.restore = self.restore;
        config.kernel = self.kernel;
        config.initramfs = self.initramfs;
        config.cmdline = self.cmdline.unwrap_or_default();
        if let Some(cpus) = self.cpus {
            config.cpus = cpus.boot;
            config.affinity = cpus.affinity;
        }
        config.memory = self.memory;
        (config.disks, config.nets, config.rng) = (self.disk, self.net, self.rng);
        config.test_devices = self.test_devices;
        config.api_socket = self.api_socket;
        (config.seccomp, config.seccomp_on_caller) = (self.seccomp, true);
        config.serial = self.serial;
        (config.stats, config.stop_timeout) = (self.stats, self.stop_timeout);
        (config.profile, config.energy) = (self.profile, self.energy);
        config.command = self.command.split_first().map(|(program, args)| {
            let mut command = Command::new(program, args);
            command.copy = self.copy;
            command.copy_out = self.copy_out;
            command
        });
        config
    }
}
