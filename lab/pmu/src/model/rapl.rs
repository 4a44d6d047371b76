//! The package's RAPL energy counter, and the power model behind it.

use super::clock::TICKS_PER_SECOND;

/// What the package draws whether or not a CPU runs.
const STATIC_WATTS: u128 = 10;
/// What each executed tick adds.
pub(super) const NANOJOULES_PER_TICK: u64 = 10;
const NANOJOULES_PER_JOULE: u128 = 1_000_000_000;

// Each unit is one over this power of two, in watts, joules and seconds.
const POWER_UNIT: u64 = 3;
const ENERGY_UNIT: u64 = 14;
const TIME_UNIT: u64 = 10;

/// What the package has done since power-on, in ticks.
#[derive(Clone, Copy, Debug)]
pub struct Activity {
    /// The time that has passed.
    pub elapsed: u64,
    /// The sum of what its CPUs have executed.
    pub executed: u64,
}

impl Activity {
    fn energy_units(self) -> u64 {
        let static_nanojoules = u128::from(self.elapsed) * STATIC_WATTS * NANOJOULES_PER_JOULE
            / u128::from(TICKS_PER_SECOND);
        let dynamic_nanojoules = u128::from(self.executed) * u128::from(NANOJOULES_PER_TICK);
        let units =
            ((static_nanojoules + dynamic_nanojoules) << ENERGY_UNIT) / NANOJOULES_PER_JOULE;
        units.try_into().expect("a tick takes less than a unit")
    }
}

/// The package domain, which is the only one. Both of its registers are read-only.
#[derive(Debug)]
pub struct Rapl {
    offset: u64,
}

impl Rapl {
    /// The state at power-on.
    pub const RESET: Self = Self { offset: 0 };

    /// `MSR_RAPL_POWER_UNIT`.
    pub const UNITS: u64 = POWER_UNIT | ENERGY_UNIT << 8 | TIME_UNIT << 16;

    /// `MSR_PKG_ENERGY_STATUS`.
    pub fn energy_status(&self, activity: Activity) -> u64 {
        activity.energy_units().wrapping_add(self.offset) & u64::from(u32::MAX)
    }

    /// Moves the counter to a joule before its wrap, which is otherwise hours away.
    pub fn approach_wrap(&mut self, activity: Activity) {
        const JOULE: u64 = 1 << ENERGY_UNIT;
        self.offset = (activity.energy_units() + JOULE).wrapping_neg();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 3_500_000_000;
    const JOULE: u64 = 16_384;

    #[test]
    fn package_draws_10_watts_and_35_more_for_each_busy_cpu() {
        for (busy_cpus, watts) in [(0, 10), (1, 45), (2, 80)] {
            let activity = Activity { elapsed: SECOND, executed: busy_cpus * SECOND };
            assert_eq!(Rapl::RESET.energy_status(activity), watts * JOULE);
        }
        assert_eq!(Rapl::UNITS, 0xa_0e03);
    }

    #[test]
    fn counter_wraps_at_32_bits() {
        let activity = Activity { elapsed: 26_215 * SECOND, executed: 0 };
        assert_eq!(Rapl::RESET.energy_status(activity), 262_150 * JOULE - (1 << 32));
    }

    #[test]
    fn counter_wraps_a_joule_after_the_approach() {
        let mut rapl = Rapl::RESET;
        let after = |executed| Activity { elapsed: 7 * SECOND, executed };
        rapl.approach_wrap(after(0));
        assert_eq!(rapl.energy_status(after(0)), (1 << 32) - JOULE);
        assert_eq!(rapl.energy_status(after(99_999_999)), (1 << 32) - 1);
        assert_eq!(rapl.energy_status(after(100_000_000)), 0);
    }
}
