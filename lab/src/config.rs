//! What to boot.

use std::path::PathBuf;
use std::time::Duration;

use crate::build::{Lending, Series, Software};

/// The most CPUs that any machine is given.
pub const MAX_CPUS: u8 = 8;

/// Which emulator runs the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vendor {
    /// Bochs, with VMX and the PMU model.
    Intel,
    /// Bochs, with SVM and the model of Zen's PMU.
    Zen,
    /// QEMU, with SVM and no PMU. Several times faster.
    Amd,
}

impl Vendor {
    /// The PMUs that it can have, of which the first is the default.
    pub fn pmu_shapes(self) -> &'static [&'static str] {
        match self {
            Self::Intel => &["skylake", "icelake", "sapphire", "alderlake"],
            Self::Zen => &["zen4", "zen2"],
            Self::Amd => &[],
        }
    }

    pub(crate) fn is_bochs(self) -> bool {
        self != Self::Amd
    }
}

/// A lab machine and the files on it.
#[derive(Clone, Debug)]
pub struct Config {
    /// Which emulator.
    pub vendor: Vendor,
    /// From 1 to [`MAX_CPUS`].
    pub cpus: u8,
    /// The host's Linux.
    pub linux: Series,
    /// The Linux of the kernels that the host has for guests.
    pub guest_linux: Series,
    /// Load KVM without the shim. On Linux 7 its own mediated vPMU is then on.
    pub stock: bool,
    /// Leave out the patch that lets the shim share the PMU with 6.12's perf. Stock KVM implies it.
    pub exclusive: bool,
    /// Build the host's kernel with lockdep, atomic-sleep and user-copy checks, and full preemption.
    pub checked: bool,
    /// Boot this folder's `vmlinuz` in place of the lab's kernel, with the arguments in its `cmdline`,
    /// and with its `root` over the lab's files. KVM is loaded only if that has `lab/modules`.
    pub distribution: Option<PathBuf>,
    /// Files and folders to put, by their last name, in the folder where commands run.
    pub copy: Vec<PathBuf>,
    /// Debian's programs to add, beyond perf and busybox.
    pub software: Vec<Software>,
    /// The PMU's counters: one of the vendor's [shapes](Vendor::pmu_shapes).
    pub pmu_shape: String,
    /// Ticks from an overflow to its PMI.
    pub pmu_skid: u32,
    /// Let KVM use APICv and posted interrupts on the Intel machine, as it does on any server.
    pub apicv: bool,
    /// The seed of a machine that does all that real ones do, and varies as they do.
    pub like_hardware: Option<u64>,
    /// Count instructions by address, for [`Machine::profile`](crate::Machine::profile).
    pub profile: bool,
    /// The wall-clock time that one command may take.
    pub timeout: Duration,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            vendor: Vendor::Intel,
            cpus: 1,
            linux: Series::Linux6_12,
            guest_linux: Series::Linux6_12,
            stock: false,
            exclusive: false,
            checked: false,
            distribution: None,
            copy: Vec::new(),
            software: Vec::new(),
            pmu_shape: "skylake".into(),
            pmu_skid: 0,
            apicv: true,
            like_hardware: None,
            profile: false,
            timeout: Duration::from_secs(900),
        }
    }
}

pub(crate) fn replay_hint(seed: u64) -> String {
    format!("to replay this run: --like-hardware={seed}")
}

impl Config {
    /// How many CPUs share each core.
    pub(crate) fn threads(&self) -> u8 {
        // Two threads of one core could not be of two kinds.
        let has_smt = self.like_hardware.is_some() && self.pmu_shape != "alderlake";
        if has_smt && self.cpus.is_multiple_of(2) { 2 } else { 1 }
    }

    /// The end of a message about a failure, which tells how to see it again.
    pub fn replay_hint(&self) -> Option<String> {
        self.like_hardware.map(replay_hint)
    }

    pub(crate) fn has_upstream_pmu(&self) -> bool {
        self.linux == Series::Linux7 && self.stock
    }

    /// Whether the NMI watchdog can run beside guests. Linux 7's perf steps aside only from Zen 4 on.
    pub(crate) fn shares_pmu(&self) -> bool {
        let is_too_old = self.linux == Series::Linux7 && self.pmu_shape == "zen2";
        !self.exclusive && !self.has_upstream_pmu() && !is_too_old
    }

    pub(crate) fn lending(&self) -> Lending {
        let needs_patch = self.linux == Series::Linux6_12 && !self.stock && !self.exclusive;
        if needs_patch { Lending::With } else { Lending::Without }
    }
}
