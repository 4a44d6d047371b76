//! Energy, shared out.

use std::collections::BTreeMap;

/// Microjoules. Those of the consumers, the host, idling and the unknown add up to what was measured.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Slot<K> {
    /// In ticks.
    pub start: u64,
    /// In ticks.
    pub end: u64,
    /// Of all packages.
    pub measured: u64,
    /// The baseline.
    pub idle: u64,
    /// For the cycles that no run claimed.
    pub host: u64,
    /// For runs whose consumer was lost, and what exceeded the baseline while nothing ran.
    pub unknown: u64,
    /// By consumer.
    pub consumers: BTreeMap<K, u64>,
}

impl<K: Ord> Slot<K> {
    /// One of no length.
    pub fn empty(time: u64) -> Self {
        Self {
            start: time,
            end: time,
            measured: 0,
            idle: 0,
            host: 0,
            unknown: 0,
            consumers: BTreeMap::new(),
        }
    }

    /// Takes in the next slot. Longer slots that are made this way have the same totals as short ones.
    pub fn absorb(&mut self, next: Self) {
        self.end = next.end;
        for (total, more) in [
            (&mut self.measured, next.measured),
            (&mut self.idle, next.idle),
            (&mut self.host, next.host),
            (&mut self.unknown, next.unknown),
        ] {
            *total = total.saturating_add(more);
        }
        for (consumer, more) in next.consumers {
            let total = self.consumers.entry(consumer).or_default();
            *total = total.saturating_add(more);
        }
    }
}
