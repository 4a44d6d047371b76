//! Who gets an NMI that has reached an AMD host, where a PMI leaves no mark on LVTPC.

use crate::{Fact, Facts};

/// What the shim's NMI handlers can see on AMD.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SvmFact {
    /// A guest's PMU state is on this CPU, and the shim has unmasked LVTPC for it.
    GuestArmedLvtpc,
    /// A counter of that guest's has overflowed, and the guest has not acknowledged that. It does
    /// not hold for an overflow that had its time to interrupt before the shim sent its own NMI.
    OverflowPending,
    /// The shim is sending this CPU an NMI: a replay, or a probe of the guest's NMI blocking.
    OwnNmiSent,
    /// It did so a moment ago, and the NMI that it waited for may have been another.
    OwnNmiMayTrail,
    /// A moment ago a guest gave the PMU back with LVTPC armed.
    GuestJustLeft,
    /// The NMI waited behind a direct guest's NMI blocking, which the shim is now ending.
    HeldBackByGuest,
}

impl Fact for SvmFact {
    const ALL: &'static [Self] = &[
        Self::GuestArmedLvtpc,
        Self::OverflowPending,
        Self::OwnNmiSent,
        Self::OwnNmiMayTrail,
        Self::GuestJustLeft,
        Self::HeldBackByGuest,
    ];
}

/// What the shim does with an NMI on AMD. The host's own handlers run in every case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SvmRoute {
    /// Raise a PMI in the guest whose state is loaded.
    pub inject_pmi: bool,
    /// Raise one when that guest has left its handler, if it has an overflow to serve then.
    pub defer_pmi: bool,
    /// Report the NMI as handled.
    pub claim: bool,
    /// Leave it to the host's handlers and the platform's, and claim it only if none of them does.
    pub excuse: bool,
}

/// Routes an NMI that arrived in an AMD host.
///
/// An overflow is the only evidence of a PMI, and a guest can clear it while the PMI skids. So any
/// NMI that comes while a guest could have caused it is kept from passing for an unknown one.
///
/// An overflow beside an NMI that was held back may be the one that the guest's handler is serving.
/// Only what that handler leaves behind tells.
pub fn route_on_svm(facts: Facts<SvmFact>) -> SvmRoute {
    let armed = facts.has(SvmFact::GuestArmedLvtpc);
    let held_back = facts.has(SvmFact::HeldBackByGuest);
    let inject_pmi = armed && facts.has(SvmFact::OverflowPending) && !held_back;
    SvmRoute {
        inject_pmi,
        defer_pmi: armed && held_back,
        claim: inject_pmi || held_back || facts.has(SvmFact::OwnNmiSent),
        excuse: armed || facts.has(SvmFact::GuestJustLeft) || facts.has(SvmFact::OwnNmiMayTrail),
    }
}

#[cfg(test)]
mod tests {
    use super::SvmFact::*;
    use super::*;

    const LEFT_ALONE: SvmRoute =
        SvmRoute { inject_pmi: false, defer_pmi: false, claim: false, excuse: false };

    #[test]
    fn nmi_without_an_overflow_is_the_hosts_but_never_unknown_near_a_guest() {
        assert_eq!(route_on_svm(Facts::none()), LEFT_ALONE);
        for fact in [GuestArmedLvtpc, GuestJustLeft, OwnNmiMayTrail] {
            let route = route_on_svm(Facts::none().with(fact));
            assert_eq!(route, SvmRoute { excuse: true, ..LEFT_ALONE }, "{fact:?}");
        }
    }

    #[test]
    fn overflow_reaches_the_guest_at_once_unless_its_nmi_was_held_back() {
        let pmi = Facts::none().with(GuestArmedLvtpc).with(OverflowPending);
        let claimed = SvmRoute { claim: true, excuse: true, ..LEFT_ALONE };
        assert_eq!(route_on_svm(pmi), SvmRoute { inject_pmi: true, ..claimed });
        assert_eq!(
            route_on_svm(pmi.with(HeldBackByGuest)),
            SvmRoute { defer_pmi: true, ..claimed }
        );
    }
}
