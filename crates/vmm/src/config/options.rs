//! The options of a VMM's process, as the command line and embedders give them.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use observe::{Energy, Profile};
use serde::{Deserialize, Serialize};
use vmm_error::{Error, Result};
use vpmu_core::{EventFilter, Request, Scope};

use super::forward::Forward;
use super::in_place::InPlace;
use super::pmu::PmuConfig;
use super::values::{LossyPath, MacAddress, Serial, Text, folder_of_url};
use super::vm::{
    CommandConfig, CpuAffinity, CpusConfig, DiskConfig, FsConfig, MemoryConfig, NetConfig,
    PayloadConfig, RngConfig, VmConfig,
};

const DEFAULT_MEMORY: u64 = 512 << 20;

/// A VM. What is `None` has its default, or at a restore what the snapshot had.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Config {
    /// A bzImage, an ELF or a Multiboot kernel. Without one, the host's own is taken, or else the demo's.
    pub kernel: Option<PathBuf>,
    /// An initramfs. With a command, the packed files are unpacked over it.
    pub initramfs: Option<PathBuf>,
    /// Kernel arguments, which follow the VMM's own and so override them.
    pub cmdline: String,
    /// What runs the guest's instructions.
    pub hypervisor: Hypervisor,
    /// The number of vCPUs, from 1 to 254. The default is one.
    pub cpus: Option<u32>,
    /// For some vCPUs, the host CPUs that they may run on.
    pub affinity: BTreeMap<u32, Vec<usize>>,
    /// Guest memory in bytes: whole pages, and at most 1 TiB. The default is 512 MiB.
    pub memory: Option<u64>,
    /// Disks, which Linux calls `vda`, `vdb` and so on.
    pub disks: Vec<Disk>,
    /// Network cards.
    pub nets: Vec<Net>,
    /// File systems that daemons serve.
    #[doc(hidden)]
    pub fs: Vec<Fs>,
    /// The source of a virtio random number generator.
    pub rng: Option<PathBuf>,
    /// Whether the guest has the ports that kvm-unit-tests expects.
    pub test_devices: bool,
    /// Where the console goes. The default is the terminal, or nowhere if there is a command.
    pub serial: Option<Serial>,
    /// The guest's PMU. The default is none.
    pub pmu: Option<Request>,
    /// Whose work the guest's counters count.
    pub pmu_scope: Option<Scope>,
    /// Whether the guest has the last branch records. By default, [`Request::Passthrough`] and
    /// [`Request::Auto`] give it architectural LBR where the host has that.
    pub pmu_lbr: Option<bool>,
    /// Whether it has PEBS. By default, those two requests give it where that is safe.
    pub pmu_pebs: Option<bool>,
    /// Whether it has top-down metrics. By default, passthrough gives them where the host has them.
    pub pmu_topdown: Option<bool>,
    /// Whether it has the offcore and frontend registers, with the same default.
    pub pmu_offcore: Option<bool>,
    /// The events that the guest may count.
    pub pmu_filter: Option<EventFilter>,
    /// A file for [`vpmu_core::Statistics`] as JSON, written however the guest ends.
    pub stats: Option<PathBuf>,
    /// A profile of the guest, KVM and the VMM, from the start of the command or else of the VM.
    pub profile: Option<Profile>,
    /// A measurement of the energy of the guest's processes.
    pub energy: Option<Energy>,
    /// A host program to run in the guest.
    pub command: Option<Command>,
    /// How long the command has to finish after SIGTERM or SIGHUP. The default is five seconds.
    pub stop_timeout: Option<Duration>,
    /// A snapshot to start from. It decides the guest's memory, vCPUs and devices.
    pub restore: Option<Restore>,
    /// Where to serve the REST API. With nothing to boot, the VMM waits there to be given a VM.
    pub api_socket: Option<PathBuf>,
    /// What the VMM's own threads may ask of the kernel.
    pub seccomp: Seccomp,
    /// Whether the calling thread is filtered too. Nothing can undo that. If the VM then fails, the
    /// thread's signals stay blocked, so that it can tell the user.
    pub seccomp_on_caller: bool,
}

/// A disk on a raw image.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Disk {
    /// A file or a block device.
    pub path: PathBuf,
    /// Whether writes fail.
    pub readonly: bool,
}

impl Disk {
    /// A disk that can be written.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), readonly: false }
    }
}

/// A network card.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Net {
    /// The host's tap interface.
    pub tap: String,
    /// The guest's address.
    pub mac: Option<[u8; 6]>,
    /// The card is on passt and no tap, and these ports lead to it.
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<Vec<Forward>>,
}

/// A virtio-fs device that a vhost-user daemon serves.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fs {
    /// The name by which the guest mounts it.
    pub tag: String,
    /// Where the daemon listens.
    pub socket: PathBuf,
}

impl Net {
    /// A card whose address the guest makes up.
    pub fn new(tap: impl Into<String>) -> Self {
        Self { tap: tap.into(), mac: None, user: None }
    }
}

/// A snapshot to start from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Restore {
    /// The folder that the snapshot was saved to.
    pub folder: PathBuf,
    /// Whether the guest runs at once. Without an API it does so in any case.
    pub resume: bool,
}

impl Restore {
    /// A restore that leaves the guest paused.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into(), resume: false }
    }

    /// Likewise, from a `file://` URL.
    pub fn from_url(url: &str) -> Result<Self, Error> {
        folder_of_url(url).map(Self::new)
    }
}

/// What runs a guest's instructions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Hypervisor {
    /// KVM, or QEMU with a notice where KVM cannot be used and no other option needs it.
    #[default]
    Auto,
    /// KVM.
    Kvm,
    /// QEMU's translator, which needs no privilege and no help from the CPU.
    Qemu,
}

/// What becomes of a system call that a thread has no need of.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Seccomp {
    /// It ends the process, with a message.
    #[default]
    On,
    /// The kernel logs it, and lets it pass.
    Log,
    /// There are no filters.
    Off,
}

/// A host program to run in the guest, with this process's environment and working folder.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Command {
    /// The program's path, or its name on `PATH`.
    pub program: OsString,
    /// The program's arguments.
    pub args: Vec<OsString>,
    /// Files and folders that the guest gets, at the same paths.
    pub copy: Vec<PathBuf>,
    /// Files and folders to bring back when it has ended.
    pub copy_out: Vec<PathBuf>,
    /// The guest sees the host's own files, and nothing is copied.
    #[doc(hidden)]
    pub in_place: Option<InPlace>,
}

impl Command {
    /// A command that copies nothing.
    pub fn new(
        program: impl Into<OsString>,
        args: impl IntoIterator<Item: Into<OsString>>,
    ) -> Self {
        Self {
            program: program.into(),
            args: args.into_iter().map(Into::into).collect(),
            copy: Vec::new(),
            copy_out: Vec::new(),
            in_place: None,
        }
    }
}

impl Config {
    /// Whether anything is given that only a guest that boots could use.
    pub(crate) fn describes_a_boot(&self) -> bool {
        self.kernel.is_some()
            || self.initramfs.is_some()
            || self.command.is_some()
            || !self.cmdline.is_empty()
            || !self.disks.is_empty()
            || !self.nets.is_empty()
            || !self.fs.is_empty()
            || self.rng.is_some()
            || self.test_devices
    }

    pub(crate) fn in_place(&self) -> Option<&InPlace> {
        self.command.as_ref()?.in_place.as_ref()
    }

    /// Whether a profile may be recorded at some time.
    pub(crate) fn may_profile(&self) -> bool {
        self.profile.is_some() || self.api_socket.is_some()
    }

    /// Whether energy may be measured at some time.
    pub(crate) fn may_meter(&self) -> bool {
        self.energy.is_some() || self.api_socket.is_some()
    }

    /// The VM that these options describe.
    pub(crate) fn vm_config(&self) -> VmConfig {
        let boot_vcpus = self.cpus.unwrap_or(1);
        let disk = |disk: &Disk| DiskConfig {
            path: LossyPath::absolute(&disk.path),
            readonly: disk.readonly,
            id: None,
        };
        let net = |net: &Net| NetConfig {
            tap: net.tap.clone(),
            mac: net.mac.map(MacAddress).map(Text),
            user: net.user.clone(),
            id: None,
        };
        let fs = |fs: &Fs| FsConfig {
            tag: fs.tag.clone(),
            socket: LossyPath::absolute(&fs.socket),
            id: None,
        };
        let mut config = VmConfig {
            cpus: CpusConfig { boot_vcpus, max_vcpus: Some(boot_vcpus), affinity: Vec::new() },
            memory: MemoryConfig { size: self.memory.unwrap_or(DEFAULT_MEMORY) },
            payload: PayloadConfig {
                kernel: self.kernel.clone().map(LossyPath),
                initramfs: self.initramfs.clone().map(LossyPath),
                cmdline: self.cmdline.clone(),
            },
            disks: self.disks.iter().map(disk).collect(),
            net: self.nets.iter().map(net).collect(),
            fs: self.fs.iter().map(fs).collect(),
            rng: self.rng.as_deref().map(LossyPath::absolute).map(|src| RngConfig { src }),
            serial: self.serial.clone().filter(|_| self.command.is_none()).unwrap_or(Serial::Null),
            pmu: PmuConfig::default(),
            test_devices: self.test_devices,
            command: (self.command.as_ref()).map(|command| CommandConfig {
                copy_out: command.copy_out.iter().map(|path| LossyPath::absolute(path)).collect(),
                in_place: None,
            }),
        };
        config.pmu.set_features(self.pmu_features());
        self.apply_host_side(&mut config);
        config
    }

    /// In the order of [`vpmu_core::Feature::ALL`].
    pub(crate) fn pmu_features(&self) -> [Option<bool>; 4] {
        [self.pmu_lbr, self.pmu_pebs, self.pmu_topdown, self.pmu_offcore]
    }

    /// The values of the fields that `vm.create` leaves out. Options that came with a VM to boot
    /// were for that VM alone.
    pub(crate) fn defaults_for_api(&self) -> VmConfig {
        if self.describes_a_boot() { Self::default().vm_config() } else { self.vm_config() }
    }

    /// Sets what a guest cannot tell was changed while it was saved.
    fn apply_host_side(&self, config: &mut VmConfig) {
        let affinity =
            |(&vcpu, host_cpus): (_, &Vec<_>)| CpuAffinity { vcpu, host_cpus: host_cpus.clone() };
        config.cpus.affinity = self.affinity.iter().map(affinity).collect();
        if config.serial != Serial::Off {
            config.serial = match (&self.serial, &config.command) {
                (None, None) => Serial::Tty,
                (None | Some(Serial::Off), _) => Serial::Null,
                (Some(serial), _) => serial.clone(),
            };
        }
        config.pmu.mode.0 = self.pmu.unwrap_or(config.pmu.mode.0);
        config.pmu.scope = self.pmu_scope.unwrap_or(config.pmu.scope);
        self.pmu_filter.iter().for_each(|filter| config.pmu.set_filter(filter));
    }

    /// Changes a snapshot's VM as far as these options ask and a restore allows.
    pub(crate) fn amend_saved(&self, config: &mut VmConfig) -> Result<()> {
        config.pmu.settle_as_saved();
        let mut features = self.pmu_features().into_iter().zip(config.pmu.features());
        if self.cpus.is_some_and(|cpus| cpus != config.cpus.boot_vcpus)
            || self.memory.is_some_and(|memory| memory != config.memory.size)
            || features.any(|(asked, saved)| asked.is_some() && asked != saved)
        {
            return Err(Error::new(
                "a restored guest keeps its vCPUs, its memory and the features of its PMU",
            )
            .try_this("leave out boot=, size=, lbr=, pebs=, topdown= and offcore=")
            .in_field("source_url"));
        }
        self.apply_host_side(config);
        config.validate()
    }
}
