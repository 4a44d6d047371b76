//! One counter, and the two formats that program it.

use super::event::{Event, Qualifiers, Tick};
use super::shape::{COUNTER_BITS, Shape};

pub(super) const COUNTER_MASK: u64 = (1 << COUNTER_BITS) - 1;

/// What an enabled counter counts.
#[derive(Clone, Copy, Debug)]
pub(super) struct Program {
    event: Event,
    user: bool,
    kernel: bool,
    pub(super) interrupts: bool,
    pub(super) any_thread: bool,
    /// Its PEBS records have the groups that `MSR_PEBS_DATA_CFG` names.
    pub(super) adaptive: bool,
    /// When not zero, count ticks with at least this many events instead of the events.
    threshold: u8,
    invert: bool,
    edge: bool,
}

impl Program {
    pub(super) fn counts_every_tick(self) -> bool {
        self.event == Event::Cycles && self.user && self.kernel && self.threshold == 0 && !self.edge
    }

    pub(super) fn counts_cache_accesses(self) -> bool {
        use Event::*;
        matches!(
            self.event,
            CacheReferences | CacheMisses | Slots | SlowLoads | Offcore(_) | Frontend
        )
    }

    /// Decodes `IA32_PERFEVTSELx`, or AMD's `PerfEvtSel`.
    pub(super) fn from_selector(selector: u64, shape: Shape) -> Option<Self> {
        let bit = |index: u32| selector >> index & 1 == 1;
        bit(22).then(|| Self {
            event: match shape.zen {
                Some(zen) => Event::from_zen_selector(selector, zen),
                None => Event::from_code(selector & 0xffff, shape),
            },
            user: bit(16),
            kernel: bit(17),
            edge: bit(18),
            interrupts: bit(20),
            any_thread: bit(21),
            invert: bit(23),
            adaptive: shape.recent && bit(34),
            threshold: selector.to_le_bytes()[3],
        })
    }

    /// Decodes the field of `IA32_FIXED_CTR_CTRL` that belongs to fixed counter `index`.
    pub(super) fn from_fixed_ctrl(ctrl: u64, index: usize) -> Option<Self> {
        let bit = |offset: usize| ctrl >> (4 * index + offset) & 1 == 1;
        (bit(0) || bit(1)).then(|| Self {
            event: Event::FIXED[index],
            kernel: bit(0),
            user: bit(1),
            any_thread: bit(2),
            interrupts: bit(3),
            adaptive: bit(32),
            threshold: 0,
            invert: false,
            edge: false,
        })
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Counter {
    pub(super) value: u64,
    pub(super) program: Option<Program>,
    was_asserted: bool,
}

impl Counter {
    /// Counts one tick. If that adds to the counter, says whether it wrapped.
    pub(super) fn count(&mut self, tick: &Tick, qualifiers: &Qualifiers) -> Option<bool> {
        let program = self.program.filter(|it| if tick.user { it.user } else { it.kernel })?;
        let mut step = program.event.occurrences(tick, qualifiers);
        if program.threshold != 0 {
            step = u8::from((step >= program.threshold) != program.invert);
        }
        if program.edge {
            let asserted = step != 0;
            step = u8::from(asserted && !self.was_asserted);
            self.was_asserted = asserted;
        }
        let sum = self.value + u64::from(step);
        self.value = sum & COUNTER_MASK;
        (step != 0).then_some(sum > COUNTER_MASK)
    }
}
