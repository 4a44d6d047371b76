//! RDMSR, WRMSR and RDPMC.

use super::counter::{COUNTER_MASK, Program};
use super::shape::FIXED_BASE;
use super::{
    CONDITION_CHANGED, FREEZE_COUNTERS_ON_PMI, FREEZE_IN_SMM, FREEZE_LBR_ON_PMI, GeneralProtection,
    Pmu, RECORD_BRANCHES, Register, SETTABLE_FLAGS, SLOTS, STEP_BY_BRANCHES, canonical, pebs,
    within_mask,
};

/// What Golden Cove takes in the registers of these names.
const OFFCORE_BITS: u64 = 0x3f_ffff_ffff;
const FRONTEND_BITS: u64 = 0x7f_ff1f;
const THRESHOLD_BITS: u64 = 0xffff;

impl Pmu {
    /// RDPMC, once its privilege check has passed.
    pub fn rdpmc(&self, ecx: u32) -> Result<u64, GeneralProtection> {
        if self.shape.zen.is_some() {
            return self.rdpmc_on_zen(ecx);
        }
        let index = (ecx & 0xffff) as usize;
        self.read(match ecx >> 16 {
            0 => Register::Counter(index),
            0x4000 => Register::FixedCounter(index),
            0x2000 if index == 0 => Register::Metrics,
            _ => return Err(GeneralProtection),
        })
    }

    /// RDMSR.
    pub fn read(&self, register: Register) -> Result<u64, GeneralProtection> {
        self.require_present(register)?;
        Ok(match register {
            Register::Counter(index) | Register::FullWidthCounter(index) => {
                self.counters[index].value
            }
            Register::FixedCounter(index) => self.counters[FIXED_BASE + index].value,
            Register::Selector(index) => self.selectors[index],
            Register::FixedCtrl => self.fixed_ctrl,
            Register::GlobalCtrl => self.global_ctrl,
            Register::GlobalStatus => self.global_status,
            Register::GlobalStatusReset | Register::GlobalStatusSet => 0,
            Register::GlobalInUse => self.in_use(),
            Register::Capabilities => self.shape.perf_capabilities(),
            Register::Metrics => {
                let bytes = if self.shape.recent { 8 } else { 4 };
                self.metrics.read(self.counters[SLOTS].value, bytes)
            }
            Register::DebugCtl => self.debug_ctl,
            Register::ForceAbort => self.force_abort.into(),
            Register::SmiCount => self.smis,
            Register::Lbr(register) => self.lbr.read(register),
            Register::ArchLbr(register) => self.arch_lbr.read(register)?,
            Register::PebsEnable => self.pebs.enabled,
            Register::DsArea => self.pebs.ds_area,
            Register::PebsDataCfg => self.pebs.data_cfg,
            Register::LatencyThreshold => self.qualifiers.latency_threshold,
            Register::Frontend => self.qualifiers.frontend,
            Register::Offcore(index) => self.qualifiers.offcore[index],
        })
    }

    /// WRMSR.
    pub fn write(&mut self, register: Register, value: u64) -> Result<(), GeneralProtection> {
        self.require_present(register)?;
        let only = |valid: u64| within_mask(value, valid);
        let enable_bits = self.shape.enable_bits();
        match register {
            Register::Counter(index) => {
                let sign_extended = (value << 32).cast_signed() >> 32;
                self.counters[index].value = sign_extended.cast_unsigned() & COUNTER_MASK;
            }
            Register::FullWidthCounter(index) => self.counters[index].value = only(COUNTER_MASK)?,
            Register::FixedCounter(index) => {
                self.counters[FIXED_BASE + index].value = only(COUNTER_MASK)?
            }
            Register::Selector(index) => {
                self.selectors[index] = only(self.shape.selector_bits())?;
                self.program(index, Program::from_selector(value, self.shape));
            }
            Register::FixedCtrl => {
                self.fixed_ctrl = only(self.shape.fixed_ctrl_bits())?;
                for index in 0..self.shape.fixed as usize {
                    self.program(FIXED_BASE + index, Program::from_fixed_ctrl(value, index));
                }
            }
            Register::GlobalCtrl => self.global_ctrl = only(enable_bits)?,
            Register::GlobalStatusReset => {
                self.global_status &= !only(enable_bits | SETTABLE_FLAGS | CONDITION_CHANGED)?;
            }
            Register::GlobalStatusSet => self.global_status |= only(enable_bits | SETTABLE_FLAGS)?,
            Register::Metrics => self.metrics.write(value, self.counters[SLOTS].value),
            Register::DebugCtl => {
                let freezes = FREEZE_LBR_ON_PMI | FREEZE_COUNTERS_ON_PMI | FREEZE_IN_SMM;
                self.debug_ctl = only(RECORD_BRANCHES | STEP_BY_BRANCHES | freezes)?;
                // With architectural LBR the bit can be written, and means nothing.
                self.debug_ctl &= !(RECORD_BRANCHES * u64::from(self.shape.recent));
            }
            Register::ForceAbort => self.force_abort = only(1)? == 1,
            Register::Lbr(register) => self.lbr.write(register, value)?,
            Register::ArchLbr(register) => self.arch_lbr.write(register, value)?,
            Register::PebsEnable => self.pebs.enabled = only(self.shape.counter_bits())?,
            Register::DsArea => self.pebs.ds_area = canonical(value)?,
            Register::PebsDataCfg => self.pebs.data_cfg = only(pebs::DATA_CFG_BITS)?,
            Register::LatencyThreshold => self.qualifiers.latency_threshold = only(THRESHOLD_BITS)?,
            Register::Frontend => self.qualifiers.frontend = only(FRONTEND_BITS)?,
            Register::Offcore(index) => self.qualifiers.offcore[index] = only(OFFCORE_BITS)?,
            Register::GlobalStatus
            | Register::GlobalInUse
            | Register::Capabilities
            | Register::SmiCount => {
                return Err(GeneralProtection);
            }
        }
        Ok(())
    }

    fn require_present(&self, register: Register) -> Result<(), GeneralProtection> {
        let present = match register {
            Register::Counter(index)
            | Register::FullWidthCounter(index)
            | Register::Selector(index) => index < self.shape.general as usize,
            Register::FixedCounter(index) => index < self.shape.fixed as usize,
            Register::Metrics => self.shape.metrics,
            Register::ForceAbort => self.shape.force_abort,
            Register::Frontend => self.shape.is_golden_cove(),
            Register::Lbr(_) => !self.shape.recent,
            Register::ArchLbr(_)
            | Register::PebsEnable
            | Register::DsArea
            | Register::PebsDataCfg
            | Register::LatencyThreshold
            | Register::Offcore(_) => self.shape.recent,
            _ => true,
        };
        if present { Ok(()) } else { Err(GeneralProtection) }
    }

    pub(super) fn program(&mut self, bit: usize, program: Option<Program>) {
        self.counters[bit].program = program;
        for (set, is_member) in [
            (&mut self.programmed, program.is_some()),
            (&mut self.interrupting, program.is_some_and(|program| program.interrupts)),
            (&mut self.any_thread, program.is_some_and(|program| program.any_thread)),
            (&mut self.every_tick, program.is_some_and(Program::counts_every_tick)),
            (&mut self.on_caches, program.is_some_and(Program::counts_cache_accesses)),
        ] {
            *set = *set & !(1 << bit) | u64::from(is_member) << bit;
        }
    }

    fn in_use(&self) -> u64 {
        const SELECTOR_INTERRUPT: u64 = 1 << 20;
        const FIXED_INTERRUPTS: u64 = 0x8888;
        const PMI_IN_USE: u64 = 1 << 63;
        let mut in_use = self.programmed >> FIXED_BASE << FIXED_BASE;
        for (index, selector) in self.selectors.iter().enumerate() {
            in_use |= u64::from(selector & 0xff != 0) << index;
        }
        let interrupts = self.fixed_ctrl & FIXED_INTERRUPTS != 0
            || self.selectors.iter().any(|selector| selector & SELECTOR_INTERRUPT != 0);
        in_use | if interrupts || self.pebs.enabled != 0 { PMI_IN_USE } else { 0 }
    }
}
