//! Which MSR is which register.

use x86::msr;

use super::arch_lbr::{self, ArchLbrRegister};
use super::lbr::{self, LbrRegister};
use super::{MAX_FIXED, MAX_GENERAL};

// Registers that the x86 crate lacks, or has only for older CPUs.
const FORCE_ABORT: u32 = 0x10f;
const PERF_METRICS: u32 = 0x329;
const GLOBAL_STATUS_SET: u32 = 0x391;
const GLOBAL_INUSE: u32 = 0x392;
const LBR_TOP: u32 = 0x1c9;
const LBR_FROM: u32 = 0x680;
const LBR_INFO: u32 = 0xdc0;
const PEBS_DATA_CFG: u32 = 0x3f2;
const PEBS_FRONTEND: u32 = 0x3f7;
const ARCH_LBR_INFO: u32 = 0x1200;
const ARCH_LBR_CTL: u32 = 0x14ce;
const ARCH_LBR_DEPTH: u32 = 0x14cf;
const ARCH_LBR_FROM: u32 = 0x1500;
const ARCH_LBR_TO: u32 = 0x1600;

/// A model-specific register of the PMU, which a given shape may lack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Register {
    /// `IA32_PMCx`, whose writes are sign-extended from 32 bits.
    Counter(usize),
    /// `IA32_A_PMCx`.
    FullWidthCounter(usize),
    /// `IA32_PERFEVTSELx`.
    Selector(usize),
    /// `IA32_FIXED_CTRx`.
    FixedCounter(usize),
    /// `IA32_FIXED_CTR_CTRL`.
    FixedCtrl,
    /// `IA32_PERF_GLOBAL_CTRL`.
    GlobalCtrl,
    /// `IA32_PERF_GLOBAL_STATUS`.
    GlobalStatus,
    /// `IA32_PERF_GLOBAL_STATUS_RESET`.
    GlobalStatusReset,
    /// `IA32_PERF_GLOBAL_STATUS_SET`.
    GlobalStatusSet,
    /// `IA32_PERF_GLOBAL_INUSE`.
    GlobalInUse,
    /// `IA32_PERF_CAPABILITIES`.
    Capabilities,
    /// `PERF_METRICS`.
    Metrics,
    /// `IA32_DEBUGCTL`.
    DebugCtl,
    /// `MSR_TSX_FORCE_ABORT`.
    ForceAbort,
    /// `MSR_SMI_COUNT`.
    SmiCount,
    /// A register of the LBR stack.
    Lbr(LbrRegister),
    /// A register of the architectural one.
    ArchLbr(ArchLbrRegister),
    /// `IA32_PEBS_ENABLE`.
    PebsEnable,
    /// `IA32_DS_AREA`.
    DsArea,
    /// `MSR_PEBS_DATA_CFG`.
    PebsDataCfg,
    /// `MSR_PEBS_LD_LAT`.
    LatencyThreshold,
    /// `MSR_PEBS_FRONTEND`.
    Frontend,
    /// `MSR_OFFCORE_RSP_x`.
    Offcore(usize),
}

impl Register {
    /// The register with this MSR number, unless the number is none of the PMU's.
    pub fn from_msr(number: u32) -> Option<Self> {
        let within = |first: u32, count: usize| {
            number.checked_sub(first).map(|index| index as usize).filter(|&index| index < count)
        };
        let lbr_entry = |first: u32, register: fn(usize) -> LbrRegister| {
            within(first, lbr::ENTRIES).map(register).map(Self::Lbr)
        };
        let arch_lbr_entry = |first: u32, register: fn(usize) -> ArchLbrRegister| {
            within(first, arch_lbr::MAX_DEPTH).map(register).map(Self::ArchLbr)
        };
        match number {
            msr::IA32_FIXED_CTR_CTRL => Some(Self::FixedCtrl),
            msr::IA32_PERF_GLOBAL_CTRL => Some(Self::GlobalCtrl),
            msr::IA32_PERF_GLOBAL_STAUS => Some(Self::GlobalStatus),
            msr::IA32_PERF_GLOBAL_OVF_CTRL => Some(Self::GlobalStatusReset),
            msr::IA32_PERF_CAPABILITIES => Some(Self::Capabilities),
            GLOBAL_STATUS_SET => Some(Self::GlobalStatusSet),
            GLOBAL_INUSE => Some(Self::GlobalInUse),
            PERF_METRICS => Some(Self::Metrics),
            msr::IA32_DEBUGCTL => Some(Self::DebugCtl),
            FORCE_ABORT => Some(Self::ForceAbort),
            msr::MSR_SMI_COUNT => Some(Self::SmiCount),
            msr::MSR_LBR_SELECT => Some(Self::Lbr(LbrRegister::Select)),
            LBR_TOP => Some(Self::Lbr(LbrRegister::Top)),
            ARCH_LBR_CTL => Some(Self::ArchLbr(ArchLbrRegister::Control)),
            ARCH_LBR_DEPTH => Some(Self::ArchLbr(ArchLbrRegister::Depth)),
            msr::IA32_PEBS_ENABLE => Some(Self::PebsEnable),
            msr::IA32_DS_AREA => Some(Self::DsArea),
            PEBS_DATA_CFG => Some(Self::PebsDataCfg),
            msr::MSR_PEBS_LD_LAT => Some(Self::LatencyThreshold),
            PEBS_FRONTEND => Some(Self::Frontend),
            msr::MSR_OFFCORE_RSP_0 => Some(Self::Offcore(0)),
            msr::MSR_OFFCORE_RSP_1 => Some(Self::Offcore(1)),
            _ => (within(msr::IA32_PMC0, MAX_GENERAL).map(Self::Counter))
                .or_else(|| within(msr::IA32_A_PMC0, MAX_GENERAL).map(Self::FullWidthCounter))
                .or_else(|| within(msr::IA32_PERFEVTSEL0, MAX_GENERAL).map(Self::Selector))
                .or_else(|| within(msr::IA32_FIXED_CTR0, MAX_FIXED).map(Self::FixedCounter))
                .or_else(|| lbr_entry(LBR_FROM, LbrRegister::From))
                .or_else(|| lbr_entry(msr::MSR_LASTBRANCH_0_TO_IP, LbrRegister::To))
                .or_else(|| lbr_entry(LBR_INFO, LbrRegister::Info))
                .or_else(|| arch_lbr_entry(ARCH_LBR_FROM, ArchLbrRegister::From))
                .or_else(|| arch_lbr_entry(ARCH_LBR_TO, ArchLbrRegister::To))
                .or_else(|| arch_lbr_entry(ARCH_LBR_INFO, ArchLbrRegister::Info)),
        }
    }
}
