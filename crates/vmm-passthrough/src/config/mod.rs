//! What to run.

mod observing;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use vpmu_core::{EventFilter, Request, Scope};

pub use self::observing::{Delegation, Energy, Profile, Tracer};
use crate::error::Error;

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
    /// The source of a virtio random number generator.
    pub rng: Option<PathBuf>,
    /// Whether the guest has the ports that kvm-unit-tests expects.
    pub test_devices: bool,
    /// Where the console goes. The default is the terminal, or nowhere if there is a command.
    pub serial: Option<Serial>,
    /// The guest's PMU. The default is none.
    pub pmu: Option<Request>,
    /// Whose work its counters count.
    pub pmu_scope: Option<Scope>,
    /// Whether it has the last branch records.
    pub pmu_lbr: Option<bool>,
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
    /// A snapshot to start from. It decides the guest's memory, vCPUs and devices.
    pub restore: Option<Restore>,
    /// Where to serve the REST API. With nothing to boot, the VMM waits there for a restore.
    pub api_socket: Option<PathBuf>,
    /// What the VMM's own threads may ask of the kernel.
    pub seccomp: Seccomp,
    /// Whether the calling thread is filtered too. Nothing can undo that.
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
}

impl Net {
    /// A card whose address the guest makes up.
    pub fn new(tap: impl Into<String>) -> Self {
        Self { tap: tap.into(), mac: None }
    }
}

/// A snapshot to start from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Restore {
    /// The folder that it was saved to.
    pub folder: PathBuf,
    /// Whether the guest runs at once. Without an API it does so in any case.
    pub resume: bool,
}

impl Restore {
    /// One that begins paused.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into(), resume: false }
    }

    /// Likewise, from a `file://` URL.
    pub fn from_url(url: &str) -> Result<Self, Error> {
        crate::snapshot::folder_of_url(url).map(Self::new)
    }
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

/// Where the guest's serial console goes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Serial {
    /// Standard input and output. With a command, which has those, it is standard error alone.
    Tty,
    /// Nowhere.
    Null,
    /// The guest has no such port. With a command this is the same as `Null`.
    Off,
    /// A file.
    File(PathBuf),
    /// A socket, for one client at a time.
    Socket(PathBuf),
}

/// A host program to run in the guest, with this process's environment and working folder.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Command {
    /// Its path, or its name on `PATH`.
    pub program: OsString,
    /// Its arguments.
    pub args: Vec<OsString>,
    /// Files and folders that the guest gets, at the same paths.
    pub copy: Vec<PathBuf>,
    /// Files and folders to bring back when it has ended.
    pub copy_out: Vec<PathBuf>,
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
            || self.rng.is_some()
            || self.test_devices
    }

    /// Whether a profile may be recorded at some time.
    pub(crate) fn may_profile(&self) -> bool {
        self.profile.is_some() || self.api_socket.is_some()
    }

    /// Whether energy may be measured at some time.
    pub(crate) fn may_meter(&self) -> bool {
        self.energy.is_some() || self.api_socket.is_some()
    }

    pub(crate) fn console(&self, has_command: bool) -> &Serial {
        match (&self.serial, has_command) {
            (None, false) => &Serial::Tty,
            (None | Some(Serial::Off), true) => &Serial::Null,
            (Some(serial), _) => serial,
        }
    }
}
