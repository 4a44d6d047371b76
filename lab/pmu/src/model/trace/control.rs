//! `IA32_RTIT_CTL`, and the CPUID leaf that says what it accepts.

use crate::model::{GeneralProtection, within_mask};

pub(super) const TRACE: u64 = 1 << 0;
pub(super) const CYC: u64 = 1 << 1;
pub(super) const OS: u64 = 1 << 2;
pub(super) const USER: u64 = 1 << 3;
pub(super) const TOPA: u64 = 1 << 8;
pub(super) const MTC: u64 = 1 << 9;
pub(super) const TSC: u64 = 1 << 10;
/// DisRETC and BranchEn, which are accepted and change nothing.
const CONTROL_FLOW: u64 = 1 << 11 | 1 << 13;

/// A field of four bits, and a bitmap of the values that it may hold.
pub(super) struct Field {
    pub(super) shift: u32,
    supported: u32,
}

pub(super) const MTC_PERIOD: Field = Field { shift: 14, supported: 0x249 };
pub(super) const CYC_THRESHOLD: Field = Field { shift: 19, supported: 0x3fff };
pub(super) const PSB_PERIOD: Field = Field { shift: 24, supported: 0x3f };

/// EAX, EBX, ECX and EDX of a subleaf of CPUID leaf 0x14.
pub fn cpuid_leaf(subleaf: u32) -> [u32; 4] {
    const PSB_AND_CYC: u32 = 1 << 1;
    const MTC_PACKETS: u32 = 1 << 3;
    const TOPA_OF_MANY_ENTRIES: u32 = 1 << 0 | 1 << 1;
    match subleaf {
        0 => [1, PSB_AND_CYC | MTC_PACKETS, TOPA_OF_MANY_ENTRIES, 0],
        1 => {
            [MTC_PERIOD.supported << 16, CYC_THRESHOLD.supported | PSB_PERIOD.supported << 16, 0, 0]
        }
        _ => [0; 4],
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Control(pub(super) u64);

impl Control {
    pub(super) fn new(value: u64) -> Result<Self, GeneralProtection> {
        let control = Self(value);
        let mut valid = TRACE | CYC | OS | USER | TOPA | MTC | TSC | CONTROL_FLOW;
        for field in [MTC_PERIOD, CYC_THRESHOLD, PSB_PERIOD] {
            within_mask(1 << control.get(&field), field.supported.into())?;
            valid |= 0xf << field.shift;
        }
        // There is no single-range output.
        if control.has(TRACE) && !control.has(TOPA) {
            return Err(GeneralProtection);
        }
        within_mask(value, valid).map(Self)
    }

    pub(super) fn has(self, flags: u64) -> bool {
        self.0 & flags == flags
    }

    fn get(self, field: &Field) -> u64 {
        self.0 >> field.shift & 0xf
    }

    pub(super) fn crystal_cycles_per_mtc(self) -> u64 {
        1 << self.get(&MTC_PERIOD)
    }

    /// Even with no threshold, a cycle has at most one CYC.
    pub(super) fn least_cycles_per_cyc(self) -> u64 {
        1 << self.get(&CYC_THRESHOLD).saturating_sub(1)
    }

    pub(super) fn bytes_per_psb(self) -> u64 {
        2048 << self.get(&PSB_PERIOD)
    }
}
