//! `PERF_METRICS`: what became of the slots that fixed counter 3 has counted, in 255ths.

use super::event::PIPELINE_WIDTH;
use super::{CacheLevel, Tick};

const WHOLE: u64 = 0xff;

/// The bytes of the register. Each of the last four is a part of one of the first four.
const RETIRING: usize = 0;
const BAD_SPECULATION: usize = 1;
const FRONTEND_BOUND: usize = 2;
const BACKEND_BOUND: usize = 3;
const BRANCH_MISPREDICTS: usize = 5;
const FETCH_LATENCY: usize = 6;
const MEMORY_BOUND: usize = 7;

/// The slots of each kind, times [`WHOLE`]. No register shows them, so a read and a write back round them.
#[derive(Debug, Default)]
pub(super) struct Metrics([u64; 8]);

impl Metrics {
    /// One slot of a tick retires, and the rest go to the worst thing that happened in it.
    pub(super) fn count(&mut self, tick: &Tick) {
        let misses = |level| level != CacheLevel::Inner;
        let (kind, part) = if tick.mispredicted {
            (BAD_SPECULATION, Some(BRANCH_MISPREDICTS))
        } else if misses(tick.load_level) || misses(tick.store_level) {
            (BACKEND_BOUND, Some(MEMORY_BOUND))
        } else if misses(tick.fetch_level) {
            (FRONTEND_BOUND, Some(FETCH_LATENCY))
        } else if tick.near_taken {
            (FRONTEND_BOUND, None)
        } else if tick.load || tick.store {
            (BACKEND_BOUND, None)
        } else {
            (RETIRING, None)
        };
        self.0[RETIRING] += WHOLE;
        for byte in part.into_iter().chain([kind]) {
            self.0[byte] += WHOLE * u64::from(PIPELINE_WIDTH - 1);
        }
    }

    /// Ice Lake has four bytes, and Sapphire Rapids eight.
    pub(super) fn read(&self, slots: u64, bytes: usize) -> u64 {
        let share = |count: u64| (count + slots / 2).checked_div(slots).unwrap_or(0).min(WHOLE);
        self.0[..bytes].iter().rev().fold(0, |value, &count| value << 8 | share(count))
    }

    /// The shares are of the slots that the counter holds now, which is why that is restored first.
    pub(super) fn write(&mut self, value: u64, slots: u64) {
        self.0 = value.to_le_bytes().map(|share| u64::from(share) * slots);
    }
}
