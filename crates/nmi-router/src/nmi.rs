//! Who gets an NMI that has reached the host.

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
    /// The shim has sent this CPU an NMI, to replay any that a guest swallowed.
    ReplaySent,
}

impl Fact for NmiFact {
    const ALL: &'static [Self] = &[Self::GuestArmedLvtpc, Self::LvtpcMasked, Self::ReplaySent];
}

/// What the shim does with an NMI. The host's own handlers run in every case, because NMIs that
/// arrive together merge into one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Route {
    /// Raise a PMI in the guest whose state is loaded.
    pub inject_pmi: bool,
    /// Report the NMI as handled. One that nobody claims is unknown, which may panic the host.
    pub claim: bool,
}

/// Routes an NMI that arrived in the host.
///
/// An armed LVTPC that turns up masked has delivered a PMI. That may have gone straight into the
/// guest a moment ago, and this NMI be another; when unsure the guest is served too, because a lost
/// PMI leaves LVTPC masked for good, while a spare one costs the guest a line in its log.
///
/// The overflow bits of `IA32_PERF_GLOBAL_STATUS` are no evidence. A guest can clear them while its
/// PMI still skids, and would then be able to send the host an unknown NMI.
pub fn route(facts: Facts<NmiFact>) -> Route {
    let inject_pmi = facts.has(NmiFact::GuestArmedLvtpc) && facts.has(NmiFact::LvtpcMasked);
    Route { inject_pmi, claim: inject_pmi || facts.has(NmiFact::ReplaySent) }
}

#[cfg(test)]
mod tests {
    use super::NmiFact::*;
    use super::*;

    #[test]
    fn pmi_that_merges_with_a_replay_still_reaches_the_guest() {
        let pmi = Facts::none().with(GuestArmedLvtpc).with(LvtpcMasked);
        for facts in [pmi, pmi.with(ReplaySent)] {
            assert_eq!(route(facts), Route { inject_pmi: true, claim: true }, "{facts:?}");
        }
    }

    #[test]
    fn replay_is_claimed_and_kept_from_the_guest() {
        let replay = Facts::none().with(ReplaySent);
        for facts in [replay, replay.with(GuestArmedLvtpc), replay.with(LvtpcMasked)] {
            assert_eq!(route(facts), Route { inject_pmi: false, claim: true }, "{facts:?}");
        }
    }

    #[test]
    fn any_other_nmi_is_left_to_the_host() {
        for facts in
            [Facts::none(), Facts::none().with(GuestArmedLvtpc), Facts::none().with(LvtpcMasked)]
        {
            assert_eq!(route(facts), Route { inject_pmi: false, claim: false }, "{facts:?}");
        }
    }
}
