//! What an accountant is told. All times are ticks of one clock, such as the TSC.

use std::ops::Range;

/// Turns the readings of an energy counter into differences.
#[derive(Clone, Copy, Debug)]
pub struct WrappingCounter {
    last: u64,
    range: u64,
}

impl WrappingCounter {
    /// It begins again from zero at `range`, as RAPL's does at `max_energy_range_uj`.
    pub fn new(reading: u64, range: u64) -> Self {
        Self { last: reading, range }
    }

    /// The energy since the last reading, or `None` if the counter fell by less than half its range.
    /// That is a reset or a glitch: a wrap would mean tens of kilojoules in one slot.
    pub fn advance(&mut self, reading: u64) -> Option<u64> {
        let last = std::mem::replace(&mut self.last, reading);
        reading.checked_sub(last).or_else(|| {
            let fall = last - reading;
            (fall > self.range / 2).then(|| self.range.saturating_sub(fall))
        })
    }
}

/// What one CPU did in a slot.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct CpuUse {
    /// The ticks for which it was not idle, as MPERF counts them.
    pub busy: u64,
    /// Its own cycles in that time, as APERF counts them.
    pub cycles: u64,
}

impl CpuUse {
    /// With its cycles known.
    pub fn new(busy: u64, cycles: u64) -> Self {
        Self { busy, cycles }
    }

    /// With ticks in place of cycles.
    pub fn by_time(busy: u64) -> Self {
        Self::new(busy, busy)
    }
}

/// The end of a slot, and the differences since the end of the last.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Measurement {
    /// When.
    pub time: u64,
    /// By package.
    pub microjoules: Vec<u64>,
    /// By CPU.
    pub cpus: Vec<CpuUse>,
}

impl Measurement {
    /// From its fields.
    pub fn new(time: u64, microjoules: Vec<u64>, cpus: Vec<CpuUse>) -> Self {
        Self { time, microjoules, cpus }
    }
}

/// A consumer's turn on a CPU.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Run<K> {
    /// `None` where a tracer lost track.
    pub consumer: Option<K>,
    /// Where.
    pub cpu: usize,
    /// When.
    pub time: Range<u64>,
    /// Those of that time that were the consumer's, taken to be spread evenly.
    pub ticks: u64,
}

impl<K> Run<K> {
    /// From its fields.
    pub fn new(consumer: Option<K>, cpu: usize, time: Range<u64>, ticks: u64) -> Self {
        Self { consumer, cpu, time, ticks }
    }
}
