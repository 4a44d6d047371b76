//! The rate of the host's TSC, which is the guest's too. Without KVM, Linux does not tell it.

use std::arch::x86_64::_rdtsc;
use std::thread;
use std::time::{Duration, Instant};

/// Each end is known to some 50 ns, so this gives the rate to about ten parts in a million.
const SPAN: Duration = Duration::from_millis(5);

/// The TSC and the clock at one moment.
pub struct Reading(u64, Instant);

impl Reading {
    pub fn now() -> Self {
        // SAFETY: every x86-64 has the instruction.
        let tsc = || unsafe { _rdtsc() };
        // The quickest try is one that nothing interrupted.
        let tries = [(); 8].map(|()| (tsc(), Instant::now(), tsc()));
        let quickest =
            tries.into_iter().min_by_key(|(before, _, after)| after.wrapping_sub(*before));
        let (before, time, after) = quickest.expect("there are tries");
        Self(before.midpoint(after), time)
    }

    /// Waits, unless enough time has passed since this reading.
    pub fn khz_since(self) -> u32 {
        thread::sleep(SPAN.saturating_sub(self.1.elapsed()));
        let Self(tsc, time) = Self::now();
        let khz = u128::from(tsc.wrapping_sub(self.0)) * 1_000_000 / (time - self.1).as_nanos();
        khz.try_into().unwrap_or(u32::MAX).max(1)
    }
}
