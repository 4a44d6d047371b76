//! Which counters a PMU has, and how it announces them.

use std::str::FromStr;

/// The width of every counter, in bits.
pub const COUNTER_BITS: u32 = 48;

/// The bit of fixed counter 0 in the global registers.
pub(super) const FIXED_BASE: usize = 32;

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
}

impl Shape {
    /// Perfmon v4, with four general and three fixed counters.
    pub const SKYLAKE: Self =
        Self { version: 4, general: 4, fixed: 3, metrics: false, force_abort: true };

    /// Perfmon v5, with eight general and four fixed counters, and `PERF_METRICS`.
    pub const ICELAKE: Self =
        Self { version: 5, general: 8, fixed: 4, metrics: true, force_abort: false };

    /// EAX, EBX, ECX and EDX of CPUID leaf 0xA.
    pub fn cpuid_leaf(self) -> [u32; 4] {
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
    }

    pub(super) fn perf_capabilities(self) -> u64 {
        const SMM_FREEZE: u64 = 1 << 12;
        const FULL_WIDTH_WRITES: u64 = 1 << 13;
        const METRICS_AVAILABLE: u64 = 1 << 15;
        let metrics = if self.metrics { METRICS_AVAILABLE } else { 0 };
        super::lbr::FORMAT | SMM_FREEZE | FULL_WIDTH_WRITES | metrics
    }

    pub(super) fn general_bits(self) -> u64 {
        (1 << self.general) - 1
    }

    /// The bits that `IA32_PERF_GLOBAL_CTRL` accepts.
    pub(super) fn enable_bits(self) -> u64 {
        const METRICS: u64 = 1 << 48;
        let fixed = ((1 << self.fixed) - 1) << FIXED_BASE;
        self.general_bits() | fixed | if self.metrics { METRICS } else { 0 }
    }
}

impl FromStr for Shape {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "skylake" => Ok(Self::SKYLAKE),
            "icelake" => Ok(Self::ICELAKE),
            _ => Err(format!("{name:?} is not a PMU shape: use skylake or icelake")),
        }
    }
}
