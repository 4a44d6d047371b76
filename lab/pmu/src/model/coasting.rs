//! Counts many ticks at once while all that runs counts every tick alike, as the NMI watchdog does.

use super::{COUNTER_MASK, Pmu, TSX_COUNTER, bits};

impl Pmu {
    /// How many of the next ticks [`coast`](Self::coast) can stand in for.
    #[inline]
    pub fn ticks_to_coast(&self) -> u64 {
        let needs_each_tick = !self.every_tick | 1 << TSX_COUNTER;
        if self.programmed & self.global_ctrl & self.on_this_side & needs_each_tick != 0
            || self.pmi_in_flight.is_some()
            || self.records_branches()
            || self.global_status & self.pebs.enabled != 0
        {
            return 0;
        }
        let room = bits(self.running()).map(|bit| COUNTER_MASK - self.counters[bit].value);
        room.min().unwrap_or(u64::MAX)
    }

    /// Counts ticks that nobody looked at.
    pub fn coast(&mut self, ticks: u64) {
        for bit in bits(self.running()) {
            self.counters[bit].value = (self.counters[bit].value + ticks).min(COUNTER_MASK);
        }
    }
}
