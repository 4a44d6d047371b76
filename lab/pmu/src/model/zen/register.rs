//! Which of AMD's MSRs is which register.

use x86::msr;

use super::lbr;

/// A model-specific register of Zen's PMU, which a given generation may lack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ZenRegister {
    /// `PerfCtr`.
    Counter(usize),
    /// `PerfEvtSel`.
    Selector(usize),
    /// A counter of the data fabric or the L3 cache, which only holds what is written to it.
    SharedCounter(usize),
    /// `PerfCntGlobalCtl`.
    GlobalCtl,
    /// `PerfCntGlobalStatus`.
    GlobalStatus,
    /// `PerfCntGlobalStatusClr`.
    GlobalStatusClr,
    /// `PerfCntGlobalStatusSet`.
    GlobalStatusSet,
    /// `DebugCtl`.
    DebugCtl,
    /// `DebugExtnCtl`.
    DebugExtnCtl,
    /// `LastBranchStackSelect`.
    LbrSelect,
    /// `LastBranchStackFromIp` if it is even, and else `LastBranchStackToIp`.
    LbrStack(usize),
}

impl ZenRegister {
    /// The register with this MSR number, unless the number is none of the PMU's.
    pub fn from_msr(number: u32) -> Option<Self> {
        let from = |first: u32| (number - first) as usize;
        let is_odd = number % 2 == 1;
        Some(match number {
            msr::IA32_DEBUGCTL => Self::DebugCtl,
            0xc000_010e => Self::LbrSelect,
            0xc000_010f => Self::DebugExtnCtl,
            0xc000_0300 => Self::GlobalStatus,
            0xc000_0301 => Self::GlobalCtl,
            0xc000_0302 => Self::GlobalStatusClr,
            0xc000_0303 => Self::GlobalStatusSet,
            0xc001_0000..=0xc001_0003 => Self::Selector(from(0xc001_0000)),
            0xc001_0004..=0xc001_0007 => Self::Counter(from(0xc001_0004)),
            0xc001_0200..=0xc001_020b if is_odd => Self::Counter(from(0xc001_0200) / 2),
            0xc001_0200..=0xc001_020b => Self::Selector(from(0xc001_0200) / 2),
            0xc001_0230..=0xc001_023b if is_odd => Self::SharedCounter(4 + from(0xc001_0230) / 2),
            0xc001_0240..=0xc001_0247 if is_odd => Self::SharedCounter(from(0xc001_0240) / 2),
            0xc001_0300.. if from(0xc001_0300) < 2 * lbr::ENTRIES => {
                Self::LbrStack(from(0xc001_0300))
            }
            _ => return None,
        })
    }
}
