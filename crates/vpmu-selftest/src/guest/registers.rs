//! The PMU's registers and their bits, as a guest programs them.
//!
//! The functions are for this CPU's PMU. A register that is a constant is Intel's, unless it says so.

use std::sync::LazyLock;

use vpmu_core::{Cpu, Vendor};
use x86::msr::{
    IA32_A_PMC0, IA32_PERF_GLOBAL_CTRL, IA32_PERF_GLOBAL_OVF_CTRL, IA32_PERF_GLOBAL_STAUS,
    IA32_PERFEVTSEL0,
};
pub use x86::msr::{
    IA32_DEBUGCTL as DEBUGCTL, IA32_DS_AREA as DS_AREA, IA32_FIXED_CTR_CTRL as FIXED_CTRL,
    IA32_FIXED_CTR0 as FIXED_COUNTER, IA32_PEBS_ENABLE as PEBS_ENABLE,
    IA32_PERF_GLOBAL_CTRL as GLOBAL_CTRL, IA32_PERF_GLOBAL_OVF_CTRL as STATUS_RESET,
    IA32_PERF_GLOBAL_STAUS as GLOBAL_STATUS, IA32_PMC0 as LEGACY_COUNTER,
    IA32_X2APIC_LVT_PMI as LVTPC, MSR_LBR_SELECT as LBR_SELECT, MSR_OFFCORE_RSP_0 as OFFCORE,
};

/// The kinds of PMU that a guest must tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pmu {
    Intel,
    /// It has no global registers, like all before Zen 4.
    Zen2,
    Zen4,
}

pub fn pmu() -> Pmu {
    static PMU: LazyLock<Pmu> = LazyLock::new(|| match Cpu::probe() {
        Cpu { vendor: Vendor::Intel, .. } => Pmu::Intel,
        Cpu { perfmon_v2: false, .. } => Pmu::Zen2,
        _ => Pmu::Zen4,
    });
    *PMU
}

pub fn is_intel() -> bool {
    pmu() == Pmu::Intel
}

pub fn selector(index: u32) -> u32 {
    if is_intel() { IA32_PERFEVTSEL0 + index } else { AMD_SELECTOR + 2 * index }
}

/// A write sets all of its bits.
pub fn counter(index: u32) -> u32 {
    if is_intel() { IA32_A_PMC0 + index } else { selector(index) + 1 }
}

#[derive(Clone, Copy)]
pub struct Globals {
    pub control: u32,
    pub status: u32,
    pub status_reset: u32,
}

pub fn globals() -> Option<Globals> {
    let [control, status, status_reset] = match pmu() {
        Pmu::Intel => [IA32_PERF_GLOBAL_CTRL, IA32_PERF_GLOBAL_STAUS, IA32_PERF_GLOBAL_OVF_CTRL],
        Pmu::Zen2 => return None,
        Pmu::Zen4 => [AMD_GLOBAL_CTL, AMD_GLOBAL_STATUS, AMD_STATUS_CLEAR],
    };
    Some(Globals { control, status, status_reset })
}

pub fn cycles_event() -> u64 {
    if is_intel() { 0x3c } else { 0x76 }
}

pub fn branches_event() -> u64 {
    if is_intel() { 0xc4 } else { 0xc2 }
}

pub fn user_branches() -> u64 {
    ENABLED_IN_RING_3 | branches_event()
}

pub fn kernel_branches() -> u64 {
    ENABLED | 1 << 17 | branches_event()
}

/// RDPMC's number for fixed counter 0.
pub const RDPMC_FIXED: u32 = 1 << 30;
pub const RDPMC_METRICS: u32 = 1 << 29;
/// One more than a counter's highest value.
pub const WRAP: u64 = 1 << 48;

pub const ENABLED: u64 = 1 << 22;
pub const ENABLED_IN_RING_3: u64 = ENABLED | 1 << 16;
pub const USER_INSTRUCTIONS: u64 = ENABLED_IN_RING_3 | 0xc0;
pub const INTERRUPT: u64 = 1 << 20;
pub const ANY_THREAD: u64 = 1 << 21;
pub const ADAPTIVE: u64 = 1 << 34;

/// One counter's field of `FIXED_CTRL`.
pub const FIXED_IN_RING_3: u64 = 1 << 1;
pub const FIXED_ANY_THREAD: u64 = 1 << 2;
/// Fixed counter 0's bit in the global registers.
pub const FIRST_FIXED: u64 = 1 << 32;

/// The bits of `GLOBAL_STATUS` that are overflows. The hardware sets the others when it pleases.
pub const OVERFLOWS: u64 = (1 << 49) - 1;

/// Flags of `GLOBAL_STATUS`.
pub const LBR_FROZEN: u64 = 1 << 58;
pub const BUFFER_OVERFLOWED: u64 = 1 << 62;

/// The fixed counter that counts slots, and its shares.
pub const SLOTS: u32 = 3;
pub const METRICS: u32 = 0x329;
pub const METRICS_ENABLED: u64 = 1 << 48;

pub const FRONTEND: u32 = 0x3f7;
pub const PEBS_DATA_CFG: u32 = 0x3f2;
/// The groups that it adds to a record.
pub const MEMORY_GROUP: u64 = 1 << 0;
pub const REGISTER_GROUP: u64 = 1 << 1;
pub const ALL_BRANCH_RECORDS: u64 = 1 << 3 | (LBR_ENTRIES as u64 - 1) << 24;

/// Values of `LVTPC`.
pub const AS_NMI: u64 = 0x400;
pub const AS_VECTOR: u64 = 0x40;
pub const MASKED: u64 = 1 << 16;

pub const LBR_TOP: u32 = 0x1c9;
/// The first of [`LBR_ENTRIES`] registers each.
pub const LBR_FROM: u32 = 0x680;
pub const LBR_TO: u32 = 0x6c0;
pub const LBR_INFO: u32 = 0xdc0;
pub const LBR_ENTRIES: u32 = 32;

pub const ARCH_LBR_CTL: u32 = 0x14ce;
pub const ARCH_LBR_DEPTH: u32 = 0x14cf;
pub const ARCH_LBR_FROM: u32 = 0x1500;
pub const ARCH_LBR_TO: u32 = 0x1600;
pub const ARCH_LBR_INFO: u32 = 0x1200;

/// Bits of `DEBUGCTL`.
pub const RECORD_BRANCHES: u64 = 1 << 0;
pub const FREEZE_ON_PMI: u64 = 1 << 11;

/// Each is followed by its counter.
pub const AMD_SELECTOR: u32 = 0xc001_0200;
/// Other numbers for the first four of each.
pub const AMD_LEGACY_SELECTOR: u32 = 0xc001_0000;
pub const AMD_LEGACY_COUNTER: u32 = 0xc001_0004;
pub const AMD_GLOBAL_STATUS: u32 = 0xc000_0300;
pub const AMD_GLOBAL_CTL: u32 = 0xc000_0301;
pub const AMD_STATUS_CLEAR: u32 = 0xc000_0302;
/// Bits of a selector.
pub const AMD_HOST_ONLY: u64 = 1 << 41;
pub const AMD_MERGE: u64 = ENABLED | 0xf_0000_00ff;

pub const AMD_LBR_SELECT: u32 = 0xc000_010e;
pub const AMD_LBR_CTL: u32 = 0xc000_010f;
pub const AMD_RECORD_BRANCHES: u64 = 1 << 6;
/// Each source is followed by its target.
pub const AMD_LBR_STACK: u32 = 0xc001_0300;
pub const AMD_LBR_ENTRIES: u32 = 16;
