//! Which counters a PMU has, and how it announces them.

use std::str::FromStr;

use super::{Zen, arch_lbr, lbr, pebs};

/// The width of every counter, in bits.
pub const COUNTER_BITS: u32 = 48;

/// The bit of fixed counter 0 in the global registers.
pub(super) const FIXED_BASE: usize = 32;
/// The bit of `PERF_METRICS` there.
pub(super) const METRICS_ENABLED: u64 = 1 << 48;

/// The counters and features of one CPU generation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub(super) version: u32,
    pub(super) general: u32,
    pub(super) fixed: u32,
    /// Whether the top-down metrics register and the slots event exist.
    pub(super) metrics: bool,
    /// Whether the microcode for TSX takes general counter 3, unless transactions are made to abort.
    pub(super) force_abort: bool,
    /// Whether it has PEBS, architectural LBR and the offcore registers.
    pub recent: bool,
    /// Its kind, if it is a core of a hybrid CPU.
    pub hybrid: Option<CoreType>,
    /// Its generation, if it is AMD's.
    pub zen: Option<Zen>,
}

/// A kind of core, by its number in CPUID leaf 0x1A.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CoreType {
    /// Gracemont.
    Efficient = 0x20,
    /// Golden Cove.
    Performance = 0x40,
}

impl Shape {
    /// Perfmon v4, with four general and three fixed counters.
    pub const SKYLAKE: Self = Self {
        version: 4,
        general: 4,
        fixed: 3,
        metrics: false,
        force_abort: true,
        recent: false,
        hybrid: None,
        zen: None,
    };

    /// Perfmon v5, with eight general and four fixed counters, and `PERF_METRICS`.
    pub const ICELAKE: Self = Self {
        version: 5,
        general: 8,
        fixed: 4,
        metrics: true,
        force_abort: false,
        recent: false,
        hybrid: None,
        zen: None,
    };

    /// The whole PMU of Sapphire Rapids.
    pub const SAPPHIRE: Self = Self { recent: true, ..Self::ICELAKE };

    /// Alder Lake's performance core, whose PMU is that of Sapphire Rapids.
    pub const ALDER_LAKE: Self = Self { hybrid: Some(CoreType::Performance), ..Self::SAPPHIRE };

    /// Six counters, and nothing else.
    pub const ZEN_2: Self = Self {
        version: 0,
        general: 6,
        fixed: 0,
        force_abort: false,
        zen: Some(Zen::Two),
        ..Self::SKYLAKE
    };

    /// Six counters with global registers, and branch records.
    pub const ZEN_4: Self = Self { zen: Some(Zen::Four), ..Self::ZEN_2 };

    const GRACEMONT: Self = Self {
        general: 6,
        fixed: 3,
        metrics: false,
        hybrid: Some(CoreType::Efficient),
        ..Self::SAPPHIRE
    };

    /// That of one CPU of a machine. On a hybrid one, the upper half are efficient cores.
    #[must_use]
    pub fn of_cpu(self, id: usize, count: usize) -> Self {
        if self.hybrid.is_some() && 2 * id >= count { Self::GRACEMONT } else { self }
    }

    /// Whether it has that core's second level of the metrics, its frontend register and its codes for events.
    pub(super) fn is_golden_cove(self) -> bool {
        self.recent && self.metrics
    }

    /// Every core of a hybrid CPU announces only what all have.
    fn announced(self) -> Self {
        if self.hybrid.is_some() { Self::GRACEMONT } else { self }
    }

    /// EAX, EBX, ECX and EDX of CPUID leaf 0xA.
    pub fn cpuid_leaf(self) -> [u32; 4] {
        self.announced().own_cpuid_leaf()
    }

    fn own_cpuid_leaf(self) -> [u32; 4] {
        const ANY_THREAD_DEPRECATED: u32 = 1 << 15;
        let architectural_events = if self.metrics { 8 } else { 7 };
        let eax =
            self.version | self.general << 8 | COUNTER_BITS << 16 | architectural_events << 24;
        let edx = self.fixed | COUNTER_BITS << 5;
        if self.version >= 5 {
            [eax, 0, (1 << self.fixed) - 1, edx | ANY_THREAD_DEPRECATED]
        } else {
            [eax, 0, 0, edx]
        }
    }

    /// What it adds to EDX of CPUID leaf 7.
    pub fn extended_features(self) -> u32 {
        u32::from(self.force_abort) << 13
            | u32::from(self.hybrid.is_some()) << 15
            | u32::from(self.recent) << 19
    }

    /// CPUID leaf 0x1C, if it has architectural LBR.
    pub fn lbr_leaf(self) -> Option<[u32; 4]> {
        self.recent.then_some(arch_lbr::CPUID_LEAF)
    }

    pub(super) fn perf_capabilities(self) -> u64 {
        const SMM_FREEZE: u64 = 1 << 12;
        const FULL_WIDTH_WRITES: u64 = 1 << 13;
        const METRICS_AVAILABLE: u64 = 1 << 15;
        const PEBS: u64 = 1 << 6 | 1 << 7 | pebs::FORMAT << 8 | 1 << 14;
        let metrics = if self.announced().metrics { METRICS_AVAILABLE } else { 0 };
        let records = if self.recent { arch_lbr::FORMAT | PEBS } else { lbr::FORMAT };
        records | SMM_FREEZE | FULL_WIDTH_WRITES | metrics
    }

    pub(super) fn general_bits(self) -> u64 {
        (1 << self.general) - 1
    }

    pub(super) fn counter_bits(self) -> u64 {
        self.general_bits() | ((1 << self.fixed) - 1) << FIXED_BASE
    }

    /// The bits that `IA32_PERF_GLOBAL_CTRL` accepts.
    pub(super) fn enable_bits(self) -> u64 {
        self.counter_bits() | if self.metrics { METRICS_ENABLED } else { 0 }
    }

    /// The bits that `IA32_PERFEVTSELx` accepts.
    pub(super) fn selector_bits(self) -> u64 {
        u64::from(u32::MAX) | u64::from(self.recent) << 34
    }

    /// The bits that `IA32_FIXED_CTR_CTRL` accepts.
    pub(super) fn fixed_ctrl_bits(self) -> u64 {
        let fields = (1 << (4 * self.fixed)) - 1;
        fields | if self.recent { (fields & 0x1111) << 32 } else { 0 }
    }
}

impl FromStr for Shape {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "skylake" => Ok(Self::SKYLAKE),
            "icelake" => Ok(Self::ICELAKE),
            "sapphire" => Ok(Self::SAPPHIRE),
            "alderlake" => Ok(Self::ALDER_LAKE),
            "zen2" => Ok(Self::ZEN_2),
            "zen4" => Ok(Self::ZEN_4),
            _ => Err(format!(
                "{name:?} is not a PMU shape: use skylake, icelake, sapphire, alderlake, zen2 or zen4"
            )),
        }
    }
}
