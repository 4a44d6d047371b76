//! AMD's core PMU: how CPUID tells of it, and which registers it has.

use serde::{Deserialize, Serialize};
use x86::cpuid::cpuid;
use x86::msr::IA32_DEBUGCTL;

pub const FEATURES_LEAF: u32 = 0x8000_0001;
/// In that leaf's ECX.
pub const PERFCTR_CORE: u32 = 1 << 23;
pub const PERFMON_LEAF: u32 = 0x8000_0022;

/// In that leaf's EAX: LbrExtV2, and its freezing at a PMI.
const LBR_FEATURES: u32 = 0b110;
/// In its EBX.
const LBR_DEPTH: u32 = 0x3f0;

const CORE_COUNTERS: u8 = 6;
const LEGACY_COUNTERS: u8 = 4;

/// Each selector is followed by its counter.
const PERF_CTL: u32 = 0xc001_0200;
const LEGACY_SELECTORS: u32 = 0xc001_0000;
const LEGACY_VALUES: u32 = 0xc001_0004;
const GLOBAL_STATUS: u32 = 0xc000_0300;
const GLOBAL_CTL: u32 = 0xc000_0301;
const GLOBAL_STATUS_SET: u32 = 0xc000_0303;
const LBR_SELECT: u32 = 0xc000_010e;
const DEBUG_EXTN_CTL: u32 = 0xc000_010f;
/// Each source is followed by its target.
const LBR_STACK: u32 = 0xc001_0300;

/// The core counters of a CPU or a vCPU. Intel's have none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    pub count: u8,
    pub perfmon_v2: bool,
}

impl Counters {
    fn from_leaves([_, _, features, _]: [u32; 4], [eax, ebx, ..]: [u32; 4]) -> Self {
        let (perfmon_v2, [low_byte, ..]) = (eax & 1 != 0, ebx.to_le_bytes());
        let without_v2 = if features & PERFCTR_CORE != 0 { CORE_COUNTERS } else { 0 };
        Self { count: if perfmon_v2 { low_byte & 0xf } else { without_v2 }, perfmon_v2 }
    }

    pub fn of_this_cpu() -> Self {
        let leaf = |number: u32| {
            let leaf = (cpuid!(0x8000_0000_u32).eax >= number).then(|| cpuid!(number));
            leaf.map_or([0; 4], |it| [it.eax, it.ebx, it.ecx, it.edx])
        };
        Self::from_leaves(leaf(FEATURES_LEAF), leaf(PERFMON_LEAF))
    }

    /// What KVM gives a vCPU that has a PMU, and these leaves.
    pub fn of_vcpu(leaf: impl Fn(u32) -> [u32; 4]) -> Self {
        let shown = Self::from_leaves(leaf(FEATURES_LEAF), leaf(PERFMON_LEAF));
        let count = if shown.count == 0 { LEGACY_COUNTERS } else { shown.count };
        Self { count: count.min(CORE_COUNTERS), ..shown }
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// In the order of a restore, with those of a stack of `lbr_depth` branch records.
    pub fn registers(self, lbr_depth: u32) -> Vec<u32> {
        // Only a vCPU with more than the legacy counters has the newer numbers for them.
        let (values, selectors, stride) = match self.count {
            ..=LEGACY_COUNTERS => (LEGACY_VALUES, LEGACY_SELECTORS, 1),
            _ => (PERF_CTL + 1, PERF_CTL, 2),
        };
        let bank = |first: u32| (first..).step_by(stride).take(self.count.into());
        let mut registers = Vec::from_iter(bank(values).chain(bank(selectors)));
        if lbr_depth > 0 {
            registers.extend(LBR_STACK..LBR_STACK + 2 * lbr_depth);
            registers.extend([LBR_SELECT, DEBUG_EXTN_CTL]);
        }
        registers.push(IA32_DEBUGCTL);
        if self.perfmon_v2 {
            registers.extend([GLOBAL_STATUS, GLOBAL_CTL]);
        }
        registers
    }
}

/// Whether it is one of the counters' registers, by either of its numbers.
pub fn is_pmu_msr(number: u32) -> bool {
    (PERF_CTL..PERF_CTL + 2 * u32::from(CORE_COUNTERS)).contains(&number)
        || (LEGACY_SELECTORS..LEGACY_VALUES + u32::from(LEGACY_COUNTERS)).contains(&number)
        || (GLOBAL_STATUS..=GLOBAL_STATUS_SET).contains(&number)
}

pub fn lbr_depth([_, ebx, ..]: [u32; 4]) -> u32 {
    (ebx & LBR_DEPTH) >> LBR_DEPTH.trailing_zeros()
}

/// Adds the host's LbrExtV2 to KVM's [`PERFMON_LEAF`], which leaves it out.
pub fn show_lbr(of_host: [u32; 4], [eax, ebx, ecx, edx]: [u32; 4]) -> [u32; 4] {
    [eax | of_host[0] & LBR_FEATURES, ebx | of_host[1] & LBR_DEPTH, ecx, edx]
}

#[cfg(test)]
mod tests {
    use super::*;

    const GENOA: [u32; 4] = [0b111, 0x0020_4106, 0, 0];

    fn of_vcpu(features: u32, perfmon: [u32; 4]) -> Counters {
        Counters::of_vcpu(|leaf| if leaf == PERFMON_LEAF { perfmon } else { [0, 0, features, 0] })
    }

    #[test]
    fn vcpu_has_the_registers_that_its_cpuid_shows() {
        let legacy = of_vcpu(0, [0; 4]).registers(0);
        assert_eq!((legacy.len(), legacy[0], legacy[7]), (9, 0xc001_0004, 0xc001_0003));
        let zen_2 = of_vcpu(PERFCTR_CORE, [0; 4]).registers(0);
        assert_eq!((zen_2.len(), zen_2[0], zen_2[11]), (13, 0xc001_0201, 0xc001_020a));
        let zen_4 = of_vcpu(PERFCTR_CORE, GENOA).registers(lbr_depth(GENOA));
        assert_eq!((zen_4.len(), zen_4.last()), (13 + 34 + 2, Some(&0xc000_0301)));
    }

    #[test]
    fn lbr_is_shown_without_the_counters_of_the_fabric_and_the_memory_controllers() {
        assert_eq!(show_lbr(GENOA, [1, 6, 0, 0]), [0b111, 0x106, 0, 0]);
    }
}
