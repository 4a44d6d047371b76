//! Lets the hooks that run at every tick return at once while nothing is interested in a CPU.
//!
//! That is most of the time, and they would otherwise take a third of the emulator's.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

const MAX_CPUS: usize = u32::BITS as usize;

/// A bit for each CPU whose hooks must look at its state.
static WANTED: AtomicU32 = AtomicU32::new(u32::MAX);
/// The tick at which each of the other CPUs wants attention again.
static ALARMS: [AtomicU64; MAX_CPUS] = [const { AtomicU64::new(0) }; MAX_CPUS];

/// Any state may have changed.
#[inline]
pub fn call_to_all() {
    WANTED.store(u32::MAX, Relaxed);
}

pub fn release_until(id: u32, tick: u64) {
    ALARMS[id as usize % MAX_CPUS].store(tick, Relaxed);
    WANTED.store(WANTED.load(Relaxed) & !1_u32.wrapping_shl(id), Relaxed);
}

#[inline]
pub fn is_wanted(id: u32) -> bool {
    WANTED.load(Relaxed).wrapping_shr(id) & 1 == 1
}

#[inline]
pub fn is_wanted_at(id: u32, tick: u64) -> bool {
    is_wanted(id) || tick >= ALARMS[id as usize % MAX_CPUS].load(Relaxed)
}
