//! What to run, and the limits on it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

use vpmu_core::{EventFilter, Mode, Request, Scope};

use crate::error::{Error, Result};

/// The MADT's 8-bit entries must hold every APIC ID, and 0xFF is the broadcast.
const MAX_CPUS: u32 = 254;
const MAX_MEMORY: u64 = 1 << 40;
const PAGE_SIZE: u64 = 4096;

/// A VM.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// A bzImage or an ELF kernel. Without one, the host's own is taken, or else the demo's.
    pub kernel: Option<PathBuf>,
    /// An initramfs. With a command, the packed files are unpacked over it.
    pub initramfs: Option<PathBuf>,
    /// Kernel arguments, which follow the VMM's own and so override them.
    pub cmdline: String,
    /// The number of vCPUs, from 1 to 254.
    pub cpus: u32,
    /// For some vCPUs, the host CPUs that they may run on.
    pub affinity: BTreeMap<u32, Vec<usize>>,
    /// Guest memory in bytes: whole pages, and at most 1 TiB.
    pub memory: u64,
    /// Where the console goes. The default is the terminal, or nowhere if there is a command.
    pub serial: Option<Serial>,
    /// The guest's PMU.
    pub pmu: Request,
    /// Whose work its counters count.
    pub pmu_scope: Scope,
    /// Whether it has the last branch records.
    pub pmu_lbr: bool,
    /// The events that the guest may count.
    pub pmu_filter: Option<EventFilter>,
    /// A file for [`vpmu_core::Statistics`] as JSON, written however the guest ends.
    pub stats: Option<PathBuf>,
    /// A host program to run in the guest.
    pub command: Option<Command>,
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

impl Default for Config {
    /// One vCPU, 512 MiB and no PMU.
    fn default() -> Self {
        Self {
            kernel: None,
            initramfs: None,
            cmdline: String::new(),
            cpus: 1,
            affinity: BTreeMap::new(),
            memory: 512 << 20,
            serial: None,
            pmu: Request::Exactly(Mode::Off),
            pmu_scope: Scope::Guest,
            pmu_lbr: false,
            pmu_filter: None,
            stats: None,
            command: None,
        }
    }
}

impl Config {
    pub(crate) fn validate(&self) -> Result<()> {
        if !(1..=MAX_CPUS).contains(&self.cpus) {
            return Err(Error::new(format!("a guest cannot have {} vCPUs", self.cpus))
                .try_this(format!("--cpus boot=N, with N from 1 to {MAX_CPUS}")));
        }
        if let Some(vcpu) = self.affinity.keys().find(|&&vcpu| vcpu >= self.cpus) {
            return Err(Error::new(format!(
                "the affinity names vCPU {vcpu}, and the last is {}",
                self.cpus - 1
            ))
            .try_this("count vCPUs from 0, or raise boot="));
        }
        if self.pmu_filter.is_some() && self.pmu == Request::Exactly(Mode::Off) {
            return Err(Error::new("there are no events to filter, as the guest has no PMU")
                .try_this("add --pmu-passthrough, or a mode="));
        }
        if self.memory > MAX_MEMORY {
            return Err(Error::new("a guest cannot have more than 1 TiB of memory")
                .try_this("a smaller --memory size="));
        }
        if self.memory == 0 || !self.memory.is_multiple_of(PAGE_SIZE) {
            return Err(Error::new(format!(
                "{} bytes of memory are not a whole number of 4 KiB pages",
                self.memory
            ))
            .try_this("a size with a unit, such as --memory size=512M"));
        }
        Ok(())
    }

    pub(crate) fn console(&self) -> &Serial {
        match (&self.serial, &self.command) {
            (None, None) => &Serial::Tty,
            (None | Some(Serial::Off), Some(_)) => &Serial::Null,
            (Some(serial), _) => serial,
        }
    }
}
