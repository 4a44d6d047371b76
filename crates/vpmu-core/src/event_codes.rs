//! The codes that each kind of CPU has for perf's named events.

use x86::cpuid::CpuId;

const INSTRUCTIONS: u64 = 0x00c0;
const SLOTS: u64 = 0x01a4;
const INTEL_CYCLES: u64 = 0x003c;
const INTEL_REFERENCE_CYCLES: u64 = 0x013c;
/// How Linux spells the third fixed counter's event, which KVM also takes in a general counter.
const INTEL_FIXED_REFERENCE_CYCLES: u64 = 0x0300;

/// Stands for a named event that the CPU does not have. No event selector matches it.
const ABSENT: u64 = 1 << 16;

/// The codes that a Linux guest programs for each name, in the order of [`EventCodes`].
const NAMED_EVENTS: [(&str, [u64; 3]); 11] = [
    ("cycles", [INTEL_CYCLES, 0x0076, 0x0076]),
    ("cpu-cycles", [INTEL_CYCLES, 0x0076, 0x0076]),
    ("instructions", [INSTRUCTIONS; 3]),
    ("ref-cycles", [INTEL_REFERENCE_CYCLES, ABSENT, 0x1_0000_0120]),
    ("bus-cycles", [INTEL_REFERENCE_CYCLES, ABSENT, ABSENT]),
    ("cache-references", [0x4f2e, 0x077d, 0xff60]),
    ("cache-misses", [0x412e, 0x077e, 0x0964]),
    ("branches", [0x00c4, 0x00c2, 0x00c2]),
    ("branch-instructions", [0x00c4, 0x00c2, 0x00c2]),
    ("branch-misses", [0x00c5, 0x00c3, 0x00c3]),
    ("slots", [SLOTS, ABSENT, ABSENT]),
];

pub fn names() -> String {
    NAMED_EVENTS.map(|(name, _)| name).join(", ")
}

/// A kind of CPU, as far as the codes of its events go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventCodes {
    Intel,
    AmdBeforeZen,
    Zen,
}

impl EventCodes {
    pub fn of_this_cpu() -> Self {
        const FIRST_ZEN_FAMILY: u8 = 0x17;
        let cpuid = CpuId::new();
        let family = cpuid.get_feature_info().map_or(0, |features| features.family_id());
        match cpuid.get_vendor_info().as_ref().map(|vendor| vendor.as_str()) {
            Some("AuthenticAMD") if family < FIRST_ZEN_FAMILY => Self::AmdBeforeZen,
            Some("AuthenticAMD" | "HygonGenuine") => Self::Zen,
            _ => Self::Intel,
        }
    }

    pub fn named(self, word: &str) -> Option<u64> {
        let event = NAMED_EVENTS.iter().find(|(name, _)| name.eq_ignore_ascii_case(word));
        event.map(|(_, codes)| codes[self as usize])
    }

    /// Whether a code has only the bits of the unit mask and the event select. AMD's event select has
    /// four more, at bits 35:32.
    pub fn is_valid(self, code: u64) -> bool {
        let mask = if self == Self::Intel { 0xffff } else { 0xf_0000_ffff };
        code & !mask == 0
    }

    /// The event that has two codes: first the one that a filter keeps, and then the other.
    pub fn alias(self) -> Option<(u64, u64)> {
        (self == Self::Intel).then_some((INTEL_REFERENCE_CYCLES, INTEL_FIXED_REFERENCE_CYCLES))
    }

    /// The events that the fixed counters count, in their order.
    pub fn fixed_counters(self) -> &'static [u64] {
        match self {
            Self::Intel => &[INSTRUCTIONS, INTEL_CYCLES, INTEL_REFERENCE_CYCLES, SLOTS],
            Self::AmdBeforeZen | Self::Zen => &[],
        }
    }
}
