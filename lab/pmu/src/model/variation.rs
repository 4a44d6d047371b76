//! What differs from one real machine to the next, and from moment to moment, drawn from a seed.

use fastrand::Rng;

/// One CPU's share of it. All CPUs of a machine have the same traits, and draw their own events.
#[derive(Debug)]
pub struct Variation {
    events: Rng,
    max_skid: u32,
    max_nmi_delay: u64,
    mean_gap: u64,
    raises_on_unmask: bool,
}

/// Something that befalls a CPU, whatever it is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disturbance {
    /// An SMI, whose handler runs for this many ticks.
    Smi(u32),
    /// The hardware sets this bit of `IA32_PERF_GLOBAL_STATUS`.
    StatusFlag(u32),
}

impl Variation {
    /// The variation of the CPU with this number.
    pub fn new(seed: u64, cpu: u64) -> Self {
        let mut traits = Rng::with_seed(seed);
        Self {
            max_skid: traits.u32(8..=160),
            // The SDM does not say whether the NMI or the mask of LVTPC comes first.
            max_nmi_delay: if traits.u8(..4) == 0 { 0 } else { traits.u64(8..=64) },
            // Thousands of times as often as on a real machine, so that short tests meet some.
            mean_gap: traits.u64(50_000..=250_000),
            raises_on_unmask: traits.bool(),
            events: Rng::with_seed(traits.u64(..) ^ cpu),
        }
    }

    /// The ticks by which one PMI trails its overflow.
    pub fn skid(&mut self) -> u32 {
        self.events.u32(..=self.max_skid)
    }

    /// The ticks for which LVTPC reads as masked before one PMI's NMI is taken.
    pub fn nmi_delay(&mut self) -> u64 {
        self.events.u64(..=self.max_nmi_delay)
    }

    /// What one interrupt or fault adds to the counts of instructions and branches: about one.
    pub fn overcount(&mut self) -> u8 {
        match self.events.u8(..16) {
            0 => 0,
            1 => 2,
            _ => 1,
        }
    }

    /// Whether unmasking LVTPC raises a PMI for an overflow that still stands. It is why Linux
    /// unmasks late, from Haswell on.
    pub fn raises_on_unmask(&self) -> bool {
        self.raises_on_unmask
    }

    /// The ticks until the next disturbance.
    pub fn gap(&mut self) -> u64 {
        self.events.u64(1..2 * self.mean_gap)
    }

    /// The next disturbance.
    pub fn disturbance(&mut self) -> Disturbance {
        const ENCLAVE_INTERFERED: u32 = 60;
        const UNCORE_OVERFLOWED: u32 = 61;
        const CONDITION_CHANGED: u32 = 63;
        match self.events.u8(..8) {
            0 => Disturbance::StatusFlag(ENCLAVE_INTERFERED),
            1 => Disturbance::StatusFlag(UNCORE_OVERFLOWED),
            2 => Disturbance::StatusFlag(CONDITION_CHANGED),
            _ => Disturbance::Smi(self.events.u32(200..2000)),
        }
    }
}
