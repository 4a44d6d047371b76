//! Who gets an NMI that has reached an Intel host.

use crate::{Fact, Facts};

/// What the shim's NMI handler can see.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum NmiFact {
    /// A guest's PMU state is on this CPU, and the shim has unmasked LVTPC for it and has not seen
    /// a PMI since.
    GuestArmedLvtpc,
    /// The hardware's LVTPC is masked, as the local APIC leaves it when it delivers a PMI.
    LvtpcMasked,
    /// The shim is sending this CPU an NMI, to replay any that a guest swallowed. Another NMI may
    /// overtake that one, so this holds until both have had the time to arrive.
    ReplaySent,
    /// A moment ago a guest gave the PMU back with LVTPC armed, and no PMI has come since.
    GuestJustLeft,
    /// The NMI waited behind a direct guest's NMI blocking, which the shim is now ending.
    HeldBackByGuest,
    /// A counter of that guest's has overflowed, and the guest has not acknowledged that.
    OverflowPending,
}

impl Fact for NmiFact {
    const ALL: &'static [Self] = &[
        Self::GuestArmedLvtpc,
        Self::LvtpcMasked,
        Self::ReplaySent,
        Self::GuestJustLeft,
        Self::HeldBackByGuest,
        Self::OverflowPending,
    ];
}

/// What the shim does with an NMI. The host's own handlers run in every case, because NMIs that
/// arrive together merge into one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Route {
    /// Raise a PMI in the guest whose state is loaded.
    pub inject_pmi: bool,
    /// Give that guest an NMI and leave its LVTPC alone, since it has unmasked that already.
    pub inject_nmi: bool,
    /// Report the NMI as handled. One that nobody claims is unknown, which may panic the host.
    pub claim: bool,
    /// Give LVTPC the host's value again, since a guest's late PMI has masked it.
    pub restore_lvtpc: bool,
}

/// Routes an NMI that arrived in the host.
///
/// An armed LVTPC that turns up masked has delivered a PMI. That may have gone straight into the
/// guest a moment ago, and this NMI be another; when unsure the guest is served too, because a lost
/// PMI leaves LVTPC masked for good, while a spare one costs the guest a line in its log.
///
/// The overflow bits of `IA32_PERF_GLOBAL_STATUS` are no evidence. A guest can clear them while its
/// PMI still skids, and would then be able to send the host an unknown NMI. For the same reason
/// a PMI can trail a guest that has left. The guest has no use for that one, so it is only claimed.
///
/// A guest that holds a PMI's NMI back can unmask LVTPC meanwhile, which leaves no evidence at all.
/// So every NMI that was held back is claimed, and the guest gets it if it has an overflow to serve.
pub fn route(facts: Facts<NmiFact>) -> Route {
    let inject_pmi = facts.has(NmiFact::GuestArmedLvtpc) && facts.has(NmiFact::LvtpcMasked);
    let trails_a_guest =
        !inject_pmi && facts.has(NmiFact::GuestJustLeft) && facts.has(NmiFact::LvtpcMasked);
    let held_back = facts.has(NmiFact::HeldBackByGuest);
    let has_use_for_it = facts.has(NmiFact::GuestArmedLvtpc) && facts.has(NmiFact::OverflowPending);
    Route {
        inject_pmi,
        inject_nmi: held_back && has_use_for_it && !inject_pmi,
        claim: inject_pmi || trails_a_guest || held_back || facts.has(NmiFact::ReplaySent),
        restore_lvtpc: trails_a_guest,
    }
}

#[cfg(test)]
mod tests {
    use super::NmiFact::*;
    use super::*;

    const CLAIMED: Route =
        Route { inject_pmi: false, inject_nmi: false, claim: true, restore_lvtpc: false };

    #[test]
    fn pmi_that_merges_with_a_replay_still_reaches_the_guest() {
        let pmi = Facts::none().with(GuestArmedLvtpc).with(LvtpcMasked);
        for facts in [pmi, pmi.with(ReplaySent)] {
            assert_eq!(route(facts), Route { inject_pmi: true, ..CLAIMED }, "{facts:?}");
        }
    }

    #[test]
    fn replay_is_claimed_and_kept_from_the_guest() {
        let replay = Facts::none().with(ReplaySent);
        for facts in [replay, replay.with(GuestArmedLvtpc), replay.with(LvtpcMasked)] {
            assert_eq!(route(facts), CLAIMED, "{facts:?}");
        }
    }

    #[test]
    fn nmi_just_after_a_guest_is_claimed_only_if_it_was_a_pmi() {
        let just_left = Facts::none().with(GuestJustLeft);
        assert_eq!(route(just_left.with(LvtpcMasked)), Route { restore_lvtpc: true, ..CLAIMED });
        assert_eq!(route(just_left), Route { claim: false, ..CLAIMED });
    }

    #[test]
    fn nmi_that_was_held_back_is_claimed_and_reaches_a_guest_with_an_overflow_once() {
        let held_back = Facts::none().with(HeldBackByGuest).with(GuestArmedLvtpc);
        assert_eq!(route(held_back), CLAIMED);
        let overflowed = held_back.with(OverflowPending);
        assert_eq!(route(overflowed), Route { inject_nmi: true, ..CLAIMED });
        assert_eq!(route(overflowed.with(LvtpcMasked)), Route { inject_pmi: true, ..CLAIMED });
    }

    #[test]
    fn any_other_nmi_is_left_to_the_host() {
        for facts in
            [Facts::none(), Facts::none().with(GuestArmedLvtpc), Facts::none().with(LvtpcMasked)]
        {
            assert_eq!(route(facts), Route { claim: false, ..CLAIMED }, "{facts:?}");
        }
    }
}
