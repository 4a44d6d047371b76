//! Architectural performance monitoring, versions 4 and 5, and beside it RAPL and Intel PT.
//!
//! The model is strict, because a lenient one would hide a hypervisor's bugs: reserved bits,
//! read-only registers and absent counters all raise #GP. It has no PEBS.

pub mod clock;
mod coasting;
mod counter;
mod disturbances;
mod event;
mod feedback;
mod lbr;
mod ledger;
mod microarchitecture;
mod rapl;
mod register;
mod shape;
#[cfg(test)]
mod tests;
pub mod trace;
mod variation;

use counter::{COUNTER_MASK, Counter, Program};
pub use event::Tick;
pub use feedback::FeedbackCounter;
pub use lbr::{Branch, BranchKind, LbrRegister};
pub use ledger::{AddressSpace, Ledger, Stay};
pub use microarchitecture::{BranchPredictor, Cache, CacheLevel};
pub use rapl::{Activity, Rapl};
pub use register::Register;
use shape::FIXED_BASE;
pub use shape::Shape;
pub use variation::{Disturbance, Variation};

const MAX_GENERAL: usize = 8;
const MAX_FIXED: usize = 4;

/// Trace_ToPA_PMI, LBR_Frz, CTR_Frz, ASCI, Ovf_Uncore and OvfBuf: flags that software may set.
const SETTABLE_FLAGS: u64 = TRACE_REGION_FULL | LBR_FROZEN | COUNTERS_FROZEN | 0b111 << 60;
/// CondChgd, which software may only clear.
const CONDITION_CHANGED: u64 = 1 << 63;
const TRACE_REGION_FULL: u64 = 1 << 55;
const LBR_FROZEN: u64 = 1 << 58;
const COUNTERS_FROZEN: u64 = 1 << 59;

/// The bits of `IA32_DEBUGCTL`. Stepping by branches is accepted, and not modelled.
const RECORD_BRANCHES: u64 = 1 << 0;
const STEP_BY_BRANCHES: u64 = 1 << 1;
const FREEZE_LBR_ON_PMI: u64 = 1 << 11;
const FREEZE_COUNTERS_ON_PMI: u64 = 1 << 12;
const FREEZE_IN_SMM: u64 = 1 << 14;

/// The counter that Skylake's microcode for TSX uses for itself.
const TSX_COUNTER: usize = 3;

/// The access raises #GP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GeneralProtection;

fn within_mask(value: u64, valid: u64) -> Result<u64, GeneralProtection> {
    if value & !valid == 0 { Ok(value) } else { Err(GeneralProtection) }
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
    debug_ctl: u64,
    lbr: lbr::Stack,
    /// The counters that their own control register enables.
    programmed: u64,
    /// Those of them that interrupt when they overflow.
    interrupting: u64,
    /// Those of them that count the other thread of the core too.
    any_thread: u64,
    /// Those of them that count each tick once, whatever it does.
    every_tick: u64,
    /// Those of them that count what happens in the caches.
    on_caches: u64,
    force_abort: bool,
    smis: u64,
    variation: Option<Variation>,
    /// Ticks until an overflow's PMI reaches the local APIC.
    pmi_in_flight: Option<u32>,
}

/// The positions of the bits that are set.
fn bits(mut set: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let bit = (set != 0).then(|| set.trailing_zeros() as usize);
        set &= set.wrapping_sub(1);
        bit
    })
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
            debug_ctl: 0,
            lbr: lbr::Stack::default(),
            programmed: 0,
            interrupting: 0,
            any_thread: 0,
            every_tick: 0,
            on_caches: 0,
            force_abort: false,
            smis: 0,
            variation: None,
            pmi_in_flight: None,
        }
    }

    /// Whether the cache accesses of a [`Tick`] matter.
    pub fn watches_caches(&self) -> bool {
        self.on_caches != 0
    }

    /// Whether [`take_branch`](Self::take_branch) has anything to do.
    pub fn records_branches(&self) -> bool {
        self.debug_ctl & RECORD_BRANCHES != 0 && self.global_status & LBR_FROZEN == 0
    }

    /// Offers a branch to the LBR stack. It comes before its tick, whose overflow may freeze that.
    pub fn take_branch(&mut self, branch: &Branch) {
        if self.records_branches() {
            self.lbr.record(branch);
        }
    }

    /// Starts the PMI of a ToPA region, which skids and freezes as that of a counter does.
    pub fn request_trace_pmi(&mut self) {
        self.global_status |= TRACE_REGION_FULL;
        self.request_pmi();
    }

    /// From version 4 on, a freeze is a bit of the status, and leaves the controls as they are.
    fn request_pmi(&mut self) {
        let skid = self.skid.saturating_add(self.variation().map_or(0, Variation::skid));
        self.pmi_in_flight.get_or_insert(skid);
        for (control, frozen) in [
            (FREEZE_LBR_ON_PMI | RECORD_BRANCHES, LBR_FROZEN),
            (FREEZE_COUNTERS_ON_PMI, COUNTERS_FROZEN),
        ] {
            if self.debug_ctl & control == control {
                self.global_status |= frozen;
            }
        }
    }

    /// Counts one tick, and says whether a PMI reaches the local APIC at its end.
    pub fn tick(&mut self, tick: &Tick) -> bool {
        self.count(tick, self.programmed);
        self.lbr.ticks_since_record += 1;
        let arrived = self.pmi_in_flight == Some(0);
        self.pmi_in_flight = self.pmi_in_flight.and_then(|left| left.checked_sub(1));
        arrived
    }

    /// The counters that are counting, laid out as in GLOBAL_CTRL.
    fn running(&self) -> u64 {
        let is_frozen = self.global_status & COUNTERS_FROZEN != 0;
        if is_frozen { 0 } else { self.programmed & self.global_ctrl }
    }

    /// Offers a tick to those of these counters that are running.
    fn count(&mut self, tick: &Tick, counters: u64) {
        let running = self.running() & counters;
        // Real microcode spoils it at each transaction, even a speculative one. Bochs has no TSX,
        // so this is a machine on which every instruction might have been one.
        if running >> TSX_COUNTER & 1 == 1 && self.shape.force_abort && !self.force_abort {
            self.counters[TSX_COUNTER].value = 0;
        }
        for bit in bits(running) {
            if self.counters[bit].count(tick) {
                self.global_status |= 1 << bit;
                if self.interrupting >> bit & 1 == 1 {
                    self.request_pmi();
                }
            }
        }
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
            Register::DebugCtl => self.debug_ctl,
            Register::ForceAbort => self.force_abort.into(),
            Register::SmiCount => self.smis,
            Register::Lbr(register) => self.lbr.read(register),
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
            Register::DebugCtl => {
                let freezes = FREEZE_LBR_ON_PMI | FREEZE_COUNTERS_ON_PMI | FREEZE_IN_SMM;
                self.debug_ctl = only(RECORD_BRANCHES | STEP_BY_BRANCHES | freezes)?;
            }
            Register::ForceAbort => self.force_abort = only(1)? == 1,
            Register::Lbr(register) => self.lbr.write(register, value)?,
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
            _ => true,
        };
        if present { Ok(()) } else { Err(GeneralProtection) }
    }

    fn program(&mut self, bit: usize, program: Option<Program>) {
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
        in_use | if interrupts { PMI_IN_USE } else { 0 }
    }
}
