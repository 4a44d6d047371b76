//! Architectural performance monitoring, versions 4 and 5, and beside it RAPL, Intel PT and Zen's PMU.
//!
//! The model is strict, because a lenient one would hide a hypervisor's bugs: reserved bits,
//! read-only registers and absent counters all raise #GP.

mod access;
mod arch_lbr;
pub mod clock;
mod coasting;
mod counter;
mod disturbances;
mod event;
mod feedback;
mod lbr;
mod ledger;
mod microarchitecture;
mod pebs;
mod rapl;
mod register;
#[cfg(test)]
mod server_tests;
mod shape;
#[cfg(test)]
mod tests;
mod topdown;
pub mod trace;
mod variation;
mod zen;

pub use arch_lbr::ArchLbrRegister;
use counter::{COUNTER_MASK, Counter};
use event::Qualifiers;
pub use event::Tick;
pub use feedback::FeedbackCounter;
pub use lbr::{Branch, BranchKind, LbrRegister};
pub use ledger::{AddressSpace, Ledger, Stay};
pub use microarchitecture::{BranchPredictor, Cache, CacheLevel};
pub use pebs::{Assist, LinearMemory, Retirement, Stored};
pub use rapl::{Activity, Rapl};
pub use register::Register;
pub use shape::{CoreType, Shape};
use shape::{FIXED_BASE, METRICS_ENABLED};
pub use variation::{Disturbance, Variation};
pub use zen::{BranchRecords, LBR_ENTRIES, Zen, ZenRegister};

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
/// The counter that the metrics are shares of.
const SLOTS: usize = FIXED_BASE + 3;

/// The access raises #GP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GeneralProtection;

fn within_mask(value: u64, valid: u64) -> Result<u64, GeneralProtection> {
    if value & !valid == 0 { Ok(value) } else { Err(GeneralProtection) }
}

fn canonical(address: u64) -> Result<u64, GeneralProtection> {
    if matches!(address.cast_signed() >> 47, 0 | -1) { Ok(address) } else { Err(GeneralProtection) }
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
    metrics: topdown::Metrics,
    qualifiers: Qualifiers,
    pebs: pebs::Pebs,
    debug_ctl: u64,
    lbr: lbr::Stack,
    arch_lbr: arch_lbr::Stack,
    zen_lbr: zen::Stack,
    ticks_since_branch_record: u64,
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
    /// The counters that are not for the other side alone, be that the guest or the host.
    on_this_side: u64,
    /// The even counters that the next one extends.
    merged: u64,
    /// Only Zen's PMU knows.
    in_guest: bool,
    shared_counters: [u64; zen::SHARED_COUNTERS],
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
            metrics: topdown::Metrics::default(),
            qualifiers: Qualifiers::default(),
            pebs: pebs::Pebs::default(),
            debug_ctl: 0,
            lbr: lbr::Stack::default(),
            arch_lbr: arch_lbr::Stack::default(),
            zen_lbr: zen::Stack::default(),
            ticks_since_branch_record: 0,
            programmed: 0,
            interrupting: 0,
            any_thread: 0,
            every_tick: 0,
            on_caches: 0,
            on_this_side: u64::MAX,
            merged: 0,
            in_guest: false,
            shared_counters: [0; zen::SHARED_COUNTERS],
            force_abort: false,
            smis: 0,
            variation: None,
            pmi_in_flight: None,
        }
    }

    /// Whether the cache accesses of a [`Tick`] matter.
    pub fn watches_caches(&self) -> bool {
        self.on_caches | self.pebs.enabled != 0
    }

    fn lbr_is_enabled(&self) -> bool {
        if self.shape.zen.is_some() {
            return self.zen_lbr.is_enabled();
        }
        self.debug_ctl & RECORD_BRANCHES != 0 || self.arch_lbr.is_enabled()
    }

    /// Whether [`take_branch`](Self::take_branch) has anything to do.
    pub fn records_branches(&self) -> bool {
        self.lbr_is_enabled() && self.global_status & LBR_FROZEN == 0
    }

    /// Offers a branch to the LBR stack. It comes before its tick, whose overflow may freeze that.
    pub fn take_branch(&mut self, branch: &Branch) {
        if !self.records_branches() {
            return;
        }
        if self.shape.zen.is_some() {
            self.zen_lbr.record(branch);
        } else if self.shape.recent {
            self.arch_lbr.record(branch, &mut self.ticks_since_branch_record);
        } else {
            self.lbr.record(branch, &mut self.ticks_since_branch_record);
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
        if self.debug_ctl & FREEZE_LBR_ON_PMI != 0 && self.lbr_is_enabled() {
            self.global_status |= LBR_FROZEN;
        }
        if self.debug_ctl & FREEZE_COUNTERS_ON_PMI != 0 {
            self.global_status |= COUNTERS_FROZEN;
        }
    }

    /// Counts one tick, and says whether a PMI reaches the local APIC at its end.
    pub fn tick(&mut self, tick: &Tick) -> bool {
        self.pebs.due = self.count(tick, self.programmed);
        self.ticks_since_branch_record += 1;
        let arrived = self.pmi_in_flight == Some(0);
        self.pmi_in_flight = self.pmi_in_flight.and_then(|left| left.checked_sub(1));
        arrived
    }

    /// The counters that are counting, laid out as in GLOBAL_CTRL.
    fn running(&self) -> u64 {
        let is_frozen = self.global_status & COUNTERS_FROZEN != 0;
        if is_frozen { 0 } else { self.programmed & self.global_ctrl & self.on_this_side }
    }

    /// Offers a tick to those of these counters that are running, and returns those for which it
    /// calls for a PEBS record.
    fn count(&mut self, tick: &Tick, counters: u64) -> u64 {
        let running = self.running() & counters;
        // Real microcode spoils it at each transaction, even a speculative one. Bochs has no TSX,
        // so this is a machine on which every instruction might have been one.
        if running >> TSX_COUNTER & 1 == 1 && self.shape.force_abort && !self.force_abort {
            self.counters[TSX_COUNTER].value = 0;
        }
        let mut due = 0;
        for bit in bits(running) {
            let Some(wrapped) = self.counters[bit].count(tick, &self.qualifiers) else { continue };
            due |= self.pebs.triggered(1 << bit, self.global_status >> bit & 1 == 1, wrapped);
            if bit == SLOTS && self.global_ctrl & METRICS_ENABLED != 0 {
                self.metrics.count(tick);
            }
            if wrapped && self.carry(bit) {
                self.global_status |= 1 << bit;
                if self.interrupting >> bit & 1 == 1 {
                    self.request_pmi();
                }
            }
        }
        due
    }

    /// Ends the skid early, for a CPU that stops ticking. Says whether a PMI was in flight.
    pub fn take_pmi_in_flight(&mut self) -> bool {
        self.pmi_in_flight.take().is_some()
    }
}
