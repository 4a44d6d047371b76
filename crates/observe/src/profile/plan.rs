//! Decides how a profile is taken.

use vm_profile::format::Source;
use vpmu_core::{Mode, Scope};

use crate::config::Delegation;

#[derive(Debug, PartialEq, Eq)]
pub struct Plan {
    pub delegation: Delegation,
    /// A host without a PMU falls back from this to the timer.
    pub source: Source,
    /// The guest's mode for the length of the profile.
    pub mode: Mode,
    pub notice: Option<String>,
}

#[derive(Clone, Copy)]
pub struct HostsPmu {
    /// Host perf and guests with passthrough take turns on it.
    pub is_shared: bool,
    pub is_hybrid: bool,
}

/// The host's counters stand still while a guest's registers are loaded, and only `mediated` gives
/// them back at each exit. A timer sees everything but the moments with interrupts off.
pub fn plan(delegation: Delegation, mode: Mode, scope: Scope, pmu: HostsPmu) -> Plan {
    let by = |source, mode, notice: Option<String>| Plan { delegation, source, mode, notice };
    let host_can_count = delegation == Delegation::Full && pmu.is_shared && scope == Scope::Guest;
    if pmu.is_hybrid {
        // Perf binds an event to the PMU of one kind of core, and it counts nothing on the others.
        by(Source::Timer, mode, Some("this CPU is hybrid, so the host samples by timer".into()))
    } else if !mode.is_passthrough() || host_can_count && mode == Mode::Mediated {
        by(Source::Pmu, mode, None)
    } else if host_can_count {
        let notice = format!(
            "the PMU's mode is mediated for the length of the profile, as {mode} keeps the host blind"
        );
        by(Source::Pmu, Mode::Mediated, Some(notice))
    } else {
        by(
            Source::Timer,
            mode,
            Some("the guest holds the PMU, so the host samples by timer".into()),
        )
    }
}

#[cfg(test)]
mod tests {
    use Delegation::*;
    use Source::*;

    use super::*;

    #[test]
    fn host_is_never_left_to_count_while_it_is_blind() {
        for (delegation, mode, scope, is_shared, expected) in [
            (Interpretation, Mode::Emulated, Scope::Guest, false, (Pmu, Mode::Emulated)),
            (Interpretation, Mode::Mediated, Scope::Guest, true, (Timer, Mode::Mediated)),
            (Full, Mode::Direct, Scope::Guest, true, (Pmu, Mode::Mediated)),
            (Full, Mode::Direct, Scope::Guest, false, (Timer, Mode::Direct)),
            (Full, Mode::Direct, Scope::Domain, true, (Timer, Mode::Direct)),
        ] {
            let plan = plan(delegation, mode, scope, HostsPmu { is_shared, is_hybrid: false });
            assert_eq!((plan.source, plan.mode), expected);
            assert_eq!(plan.notice.is_some(), mode.is_passthrough());
        }
    }

    #[test]
    fn hybrid_cpu_is_sampled_by_timer_so_that_no_core_is_left_out() {
        for delegation in [Interpretation, Full] {
            let pmu = HostsPmu { is_shared: false, is_hybrid: true };
            let plan = plan(delegation, Mode::Off, Scope::Guest, pmu);
            assert_eq!(plan.source, Timer);
            assert!(plan.notice.unwrap().contains("hybrid"));
        }
    }
}
