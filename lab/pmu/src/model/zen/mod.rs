//! The core counters of AMD's Zen, after chapter 13 of volume 2 of AMD's manual.
//!
//! They count as Intel's general counters do. But they ignore what is written to reserved bits,
//! tell a guest from its host by themselves, and can be joined in pairs.

mod lbr;
mod register;
#[cfg(test)]
mod tests;

pub(super) use self::lbr::Stack;
pub use self::lbr::{BranchRecords, ENTRIES as LBR_ENTRIES};
pub use self::register::ZenRegister;
use super::counter::{COUNTER_MASK, Program};
use super::shape::COUNTER_BITS;
use super::{
    COUNTERS_FROZEN, FREEZE_COUNTERS_ON_PMI, FREEZE_LBR_ON_PMI, GeneralProtection, LBR_FROZEN, Pmu,
    RECORD_BRANCHES, STEP_BY_BRANCHES, Tick, within_mask,
};

/// The data fabric's counters and the L3 cache's, in RDPMC's order.
pub(super) const SHARED_COUNTERS: usize = 4 + 6;

const SELECTOR_BITS: u64 = 0x30f_ffd7_ffff;
const GUEST_ONLY: u64 = 1 << 40;
const HOST_ONLY: u64 = 1 << 41;
/// The event select's 12 bits, and the enable bit.
const MERGE: u64 = 0xf_0040_00ff;
/// The part of an odd counter that extends the even one before it.
const EXTENSION: u64 = 0xffff;

/// A generation of Zen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Zen {
    /// Rome, which has only the six counters.
    Two,
    /// Genoa, which adds PerfMonV2, LbrExtV2 and virtual NMIs.
    Four,
}

impl Pmu {
    /// RDPMC, once its privilege check has passed.
    pub(super) fn rdpmc_on_zen(&self, ecx: u32) -> Result<u64, GeneralProtection> {
        match (ecx as usize).checked_sub(self.shape.general as usize) {
            None => self.read_on_zen(ZenRegister::Counter(ecx as usize)),
            Some(index) => self.shared_counters.get(index).copied().ok_or(GeneralProtection),
        }
    }

    /// RDMSR.
    pub fn read_on_zen(&self, register: ZenRegister) -> Result<u64, GeneralProtection> {
        self.require_on_zen(register)?;
        Ok(match register {
            ZenRegister::Counter(index) if self.merged >> index & 1 == 1 => {
                self.counters[index + 1].value << COUNTER_BITS | self.counters[index].value
            }
            ZenRegister::Counter(index) => self.counters[index].value,
            ZenRegister::Selector(index) => self.selectors[index],
            ZenRegister::SharedCounter(index) => self.shared_counters[index],
            ZenRegister::GlobalCtl => self.global_ctrl,
            ZenRegister::GlobalStatus => self.global_status,
            ZenRegister::GlobalStatusClr | ZenRegister::GlobalStatusSet => 0,
            ZenRegister::DebugCtl => self.debug_ctl,
            ZenRegister::DebugExtnCtl => self.zen_lbr.control,
            ZenRegister::LbrSelect => self.zen_lbr.records.select,
            ZenRegister::LbrStack(index) => self.zen_lbr.records.stack[index],
        })
    }

    /// WRMSR.
    pub fn write_on_zen(
        &mut self,
        register: ZenRegister,
        value: u64,
    ) -> Result<(), GeneralProtection> {
        self.require_on_zen(register)?;
        let status_bits = self.shape.general_bits() | LBR_FROZEN | COUNTERS_FROZEN;
        match register {
            ZenRegister::Counter(index) => self.counters[index].value = value & COUNTER_MASK,
            ZenRegister::Selector(index) => {
                self.selectors[index] = value & SELECTOR_BITS;
                self.program(index, Program::from_selector(self.selectors[index], self.shape));
                self.sort_counters();
            }
            ZenRegister::SharedCounter(index) => self.shared_counters[index] = value & COUNTER_MASK,
            ZenRegister::GlobalCtl => self.global_ctrl = value & self.shape.general_bits(),
            ZenRegister::GlobalStatus => {}
            ZenRegister::GlobalStatusClr => self.global_status &= !value,
            ZenRegister::GlobalStatusSet => self.global_status |= value & status_bits,
            ZenRegister::DebugCtl => {
                let has_freezes = self.shape.zen == Some(Zen::Four);
                let freezes = (FREEZE_LBR_ON_PMI | FREEZE_COUNTERS_ON_PMI) * u64::from(has_freezes);
                self.debug_ctl = within_mask(value, RECORD_BRANCHES | STEP_BY_BRANCHES | freezes)?;
            }
            ZenRegister::DebugExtnCtl => self.zen_lbr.control = within_mask(value, lbr::ENABLE)?,
            ZenRegister::LbrSelect => self.zen_lbr.records.select = value & lbr::SELECT_BITS,
            ZenRegister::LbrStack(index) => self.zen_lbr.records.stack[index] = value,
        }
        Ok(())
    }

    /// The registers of the LBR stack, which VMRUN and #VMEXIT move all at once.
    pub fn branch_records(&mut self) -> &mut BranchRecords {
        &mut self.zen_lbr.records
    }

    /// VMRUN or #VMEXIT. A real CPU takes VMRUN for a branch of the guest's kernel.
    pub fn change_sides(&mut self, to_guest: bool) {
        self.in_guest = to_guest;
        self.sort_counters();
        if to_guest && self.variation.is_some() {
            let vmrun = Tick { retired: true, branch: true, timeless: true, ..Tick::default() };
            self.count(&vmrun, self.programmed);
        }
    }

    fn require_on_zen(&self, register: ZenRegister) -> Result<(), GeneralProtection> {
        use ZenRegister::*;
        let is_old = matches!(register, Counter(_) | Selector(_) | SharedCounter(_) | DebugCtl);
        if is_old || self.shape.zen == Some(Zen::Four) { Ok(()) } else { Err(GeneralProtection) }
    }

    fn sort_counters(&mut self) {
        let other_side = if self.in_guest { HOST_ONLY } else { GUEST_ONLY };
        (self.on_this_side, self.merged) = (u64::MAX, 0);
        for (index, &selector) in self.selectors.iter().enumerate() {
            if selector & (GUEST_ONLY | HOST_ONLY) == other_side {
                self.on_this_side &= !(1 << index);
            }
            if index % 2 == 1 && selector & MERGE == MERGE {
                self.merged |= 1 << (index - 1);
            }
        }
    }

    /// A counter has wrapped. Says whether it has overflowed, which the first of a pair may not have.
    pub(super) fn carry(&mut self, index: usize) -> bool {
        if self.merged >> index & 1 == 0 {
            return true;
        }
        let extension = &mut self.counters[index + 1].value;
        *extension = (*extension + 1) & EXTENSION;
        *extension == 0
    }
}
