//! The options that describe a VM, which launching one, `run` and `stat` have in common.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::error::ErrorKind;
use vmm::Fs;
use vmm_passthrough::{Config, Disk, Energy, Hypervisor, Net, Profile, Seccomp, Serial};
use vpmu_core::{EventFilter, Request};

use crate::cloud_hypervisor;
use crate::values::{self, Cpus, Pmu};

/// A parser of a value that may not be UTF-8.
pub fn bytes<T: Clone + Send + Sync + 'static>(
    parse: fn(&OsStr) -> Result<T, String>,
) -> impl TypedValueParser<Value = T> {
    OsStringValueParser::new().try_map(move |text| parse(&text))
}

pub fn refuse(mistake: impl std::fmt::Display) -> ! {
    clap::Error::raw(ErrorKind::ArgumentConflict, format!("{mistake}\n")).exit()
}

#[derive(clap::Args)]
pub struct VmArgs {
    /// A bzImage, ELF or Multiboot kernel [default: the host's own, or the demo's]
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// An initramfs
    #[arg(long, value_name = "FILE")]
    initramfs: Option<PathBuf>,
    /// More arguments for the kernel
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    cmdline: Option<String>,
    /// What runs the guest: kvm; qemu, whose translator needs no /dev/kvm; or auto, which takes QEMU
    /// where KVM cannot be used
    #[arg(long, value_name = "WHICH", default_value = "auto", value_parser = values::hypervisor)]
    hypervisor: Hypervisor,
    #[arg(long, value_name = "boot=N", value_parser = bytes(values::cpus))]
    #[arg(
        help = "vCPUs, and the host CPUs for each: boot=2,affinity=[0@[2],1@[3-5]] [default: boot=1]"
    )]
    cpus: Option<Cpus>,
    /// Guest memory, such as size=512M or size=1GiB [default: size=512M; 2G with run and stat]
    #[arg(long, value_name = "size=SIZE", value_parser = bytes(values::memory))]
    memory: Option<u64>,
    /// Disks on raw images, each as path=FILE[,readonly=on]
    #[arg(long, value_name = "path=FILE", num_args = 1.., value_parser = bytes(values::disk))]
    disk: Vec<Disk>,
    /// Network cards, each as tap=NAME[,mac=ADDRESS]; or as user[,tcp=HOST_PORT:GUEST_PORT,...][,udp=...],
    /// which needs passt and no root
    #[arg(long, value_name = "user|tap=NAME", num_args = 1.., value_parser = bytes(values::net))]
    net: Vec<Net>,
    /// Folders that virtiofsd serves, each as tag=NAME,socket=FILE
    #[arg(long, value_name = "tag=NAME,socket=FILE", num_args = 1.., value_parser = bytes(values::fs))]
    fs: Vec<Fs>,
    /// A random number generator
    #[arg(long, value_name = "src=FILE", num_args = 0..=1, default_missing_value = "/dev/urandom", value_parser = bytes(values::rng))]
    rng: Option<PathBuf>,
    /// The console: tty, null, off, file=FILE or socket=FILE [default: tty, or null with a command]
    #[arg(long, value_name = "WHERE", value_parser = bytes(values::serial))]
    serial: Option<Serial>,
    #[arg(long, hide = true, value_name = "off", value_parser = cloud_hypervisor::console)]
    console: Option<()>,

    /// Give the guest the real counters: direct mode, or deferred where no more is permitted, with PEBS
    /// and architectural LBR where the host has them
    #[arg(long)]
    pmu_passthrough: bool,
    /// The guest's PMU: mode=off, emulated, mediated, deferred, direct, trusted, software or auto; lbr=
    /// for branch records, pebs= for precise samples, topdown= and offcore=, each on or off;
    /// scope=domain to count the host's work for it too; and the events that it
    /// may count: allow=EVENT,... and deny=EVENT,... [default: mode=off; auto with run and stat]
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

    /// Filter each thread's system calls: true, false or log
    #[arg(long, value_name = "HOW", default_value = "true", value_parser = values::seccomp)]
    seccomp: Seccomp,
    /// Log the steps of the VM's life; with -vv, each API request too
    #[arg(short, long, action = clap::ArgAction::Count)]
    pub verbose: u8,
    /// Add the log, with the VMM's notices and errors, to a file in place of standard error
    #[arg(long, value_name = "FILE")]
    pub log_file: Option<PathBuf>,

    /// How long the command has to finish after SIGTERM or SIGHUP [default: 5s]
    #[arg(long, value_name = "TIME", value_parser = values::duration)]
    stop_timeout: Option<Duration>,
}

impl VmArgs {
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
        let Pmu { request, scope, lbr, pebs, topdown, offcore, allow, deny } = self
            .pmu
            .iter()
            .cloned()
            .try_fold(Pmu::default(), Pmu::and)
            .unwrap_or_else(|mistake| refuse(mistake));
        (config.pmu, config.pmu_scope, config.pmu_lbr) = (self.pmu_request(request), scope, lbr);
        (config.pmu_pebs, config.pmu_topdown, config.pmu_offcore) = (pebs, topdown, offcore);
        config.pmu_filter = (allow.is_some() || deny.is_some()).then(|| {
            EventFilter::new(allow.as_deref(), &deny.unwrap_or_default())
                .unwrap_or_else(|error| refuse(error))
        });
        config.hypervisor = self.hypervisor;
        config.kernel = self.kernel;
        config.initramfs = self.initramfs;
        config.cmdline = self.cmdline.unwrap_or_default();
        if let Some(cpus) = self.cpus {
            config.cpus = cpus.boot;
            config.affinity = cpus.affinity;
        }
        config.memory = self.memory;
        (config.disks, config.nets, config.rng) = (self.disk, self.net, self.rng);
        config.fs = self.fs;
        (config.seccomp, config.seccomp_on_caller) = (self.seccomp, true);
        config.serial = self.serial;
        (config.stats, config.stop_timeout) = (self.stats, self.stop_timeout);
        (config.profile, config.energy) = (self.profile, self.energy);
        config
    }
}
