//! Architectural performance monitoring, versions 4 and 5.
//!
//! The model is strict, because a lenient one would hide a hypervisor's bugs: reserved bits,
//! read-only registers and absent counters all raise #GP. It has no PEBS, no LBR and no freeze
//! on PMI, and each CPU is alone on its core, so AnyThread changes nothing.

mod counter;
mod event;
mod microarchitecture;
mod shape;
#[cfg(test)]
mod tests;

use counter::{COUNTER_MASK, Counter, Program};
pub use event::Tick;
pub use microarchitecture::{BranchPredictor, Cache, CacheLevel};
use shape::FIXED_BASE;
pub use shape::Shape;
use x86::msr;

const MAX_GENERAL: usize = 8;
const MAX_FIXED: usize = 4;

// Perfmon v4 and v5 registers, which the x86 crate lacks.
const PERF_METRICS: u32 = 0x329;
const GLOBAL_STATUS_SET: u32 = 0x391;
const GLOBAL_INUSE: u32 = 0x392;

/// LBR_Frz, CTR_Frz, Ovf_Uncore and OvfBuf: status flags that software may set.
const SETTABLE_FLAGS: u64 = 1 << 58 | 1 << 59 | 1 << 61 | 1 << 62;
/// CondChgd, which software may only clear.
const CONDITION_CHANGED: u64 = 1 << 63;
const COUNTERS_FROZEN: u64 = 1 << 59;

/// The access raises #GP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GeneralProtection;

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
}

impl Register {
    /// The register with this MSR number, unless the number is none of the PMU's.
    pub fn from_msr(number: u32) -> Option<Self> {
        let within = |first: u32, count: usize| {
            number.checked_sub(first).map(|index| index as usize).filter(|&index| index < count)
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
            _ => (within(msr::IA32_PMC0, MAX_GENERAL).map(Self::Counter))
                .or_else(|| within(msr::IA32_A_PMC0, MAX_GENERAL).map(Self::FullWidthCounter))
                .or_else(|| within(msr::IA32_PERFEVTSEL0, MAX_GENERAL).map(Self::Selector))
                .or_else(|| within(msr::IA32_FIXED_CTR0, MAX_FIXED).map(Self::FixedCounter)),
        }
    }
}

/// One logical CPU's PMU.
#[derive(Debug)]
pub struct Pmu {
    shape: Shape,
    skid: u32,
    /// Indexed by each counter's bit in the global registers.
    counters: [Counter; FIXED_BASE + MAX_FIXED],
    selectors: [u64; MAX_GENERAL],
    fixed_ctrl: u64,
    global_ctrl: u64,
    global_status: u64,
    metrics: u64,
    /// The counters that their own control register enables.
    programmed: u64,
    /// Ticks until an overflow's PMI reaches the local APIC.
    pmi_in_flight: Option<u32>,
}

impl Pmu {
    /// A PMU just out of reset, whose PMIs trail their overflows by `skid` ticks.
    pub fn new(shape: Shape, skid: u32) -> Self {
        Self {
            shape,
            skid,
            counters: [Counter::default(); FIXED_BASE + MAX_FIXED],
            selectors: [0; MAX_GENERAL],
            fixed_ctrl: 0,
            global_ctrl: shape.general_bits(),
            global_status: 0,
            metrics: 0,
            programmed: 0,
            pmi_in_flight: None,
        }
    }

    /// Whether [`tick`](Self::tick) has anything to do.
    pub fn is_active(&self) -> bool {
        self.programmed & self.global_ctrl != 0 || self.pmi_in_flight.is_some()
    }

    /// Counts one tick, and says whether a PMI reaches the local APIC at its end.
    pub fn tick(&mut self, tick: &Tick) -> bool {
        let frozen = self.global_status & COUNTERS_FROZEN != 0;
        let mut running = if frozen { 0 } else { self.programmed & self.global_ctrl };
        while running != 0 {
            let bit = running.trailing_zeros() as usize;
            running &= running - 1;
            let counter = &mut self.counters[bit];
            if counter.count(tick) {
                self.global_status |= 1 << bit;
                if counter.program.is_some_and(|program| program.interrupts) {
                    self.pmi_in_flight.get_or_insert(self.skid);
                }
            }
        }
        let arrived = self.pmi_in_flight == Some(0);
        self.pmi_in_flight = self.pmi_in_flight.and_then(|left| left.checked_sub(1));
        arrived
    }

    /// Ends the skid early, for a CPU that stops ticking. Says whether a PMI was in flight.
    pub fn take_pmi_in_flight(&mut self) -> bool {
        self.pmi_in_flight.take().is_some()
    }

    /// RDPMC, once its privilege check has passed.
    pub fn rdpmc(&self, ecx: u32) -> Result<u64, GeneralProtection> {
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
            Register::Metrics => self.metrics,
        })
    }

    /// WRMSR.
    pub fn write(&mut self, register: Register, value: u64) -> Result<(), GeneralProtection> {
        self.require_present(register)?;
        let only =
            |valid: u64| if value & !valid == 0 { Ok(value) } else { Err(GeneralProtection) };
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
                self.selectors[index] = only(u32::MAX.into())?;
                self.program(index, Program::from_selector(value));
            }
            Register::FixedCtrl => {
                self.fixed_ctrl = only((1 << (4 * self.shape.fixed)) - 1)?;
                for index in 0..self.shape.fixed as usize {
                    self.program(FIXED_BASE + index, Program::from_fixed_ctrl(value, index));
                }
            }
            Register::GlobalCtrl => self.global_ctrl = only(enable_bits)?,
            Register::GlobalStatusReset => {
                self.global_status &= !only(enable_bits | SETTABLE_FLAGS | CONDITION_CHANGED)?;
            }
            Register::GlobalStatusSet => self.global_status |= only(enable_bits | SETTABLE_FLAGS)?,
            Register::Metrics => self.metrics = value,
            Register::GlobalStatus | Register::GlobalInUse | Register::Capabilities => {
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
            _ => true,
        };
        if present { Ok(()) } else { Err(GeneralProtection) }
    }

    fn program(&mut self, bit: usize, program: Option<Program>) {
        self.counters[bit].program = program;
        self.programmed = self.programmed & !(1 << bit) | u64::from(program.is_some()) << bit;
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
        in_use | if interrupts { PMI_IN_USE } else { 0 }
    }
}
