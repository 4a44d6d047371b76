//! Whether one VM entry may let NMIs straight into the guest.

use crate::{Fact, Facts};

/// What the shim can see just before it enters a guest whose PMU state is loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EntryFact {
    /// An enabled counter will interrupt when it overflows, and LVTPC is unmasked.
    PmiArmed,
    /// The guest's LVTPC asks for an NMI.
    LvtpcInNmiMode,
    /// KVM is injecting an NMI, or waits to. On AMD it also holds while KVM knows the guest to be in
    /// its handler, as no entry can block real NMIs there.
    NmiPending,
    /// The vCPU is in system management mode.
    InSmm,
    /// This CPU's LINT1 pin is unmasked.
    Lint1Unmasked,
    /// The administrator accepts that NMIs from LINT1 may be lost.
    Lint1Waived,
}

impl Fact for EntryFact {
    const ALL: &'static [Self] = &[
        Self::PmiArmed,
        Self::LvtpcInNmiMode,
        Self::NmiPending,
        Self::InSmm,
        Self::Lint1Unmasked,
        Self::Lint1Waived,
    ];
}

/// Why an entry must trap NMIs, as stock KVM does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Veto {
    /// No PMI can come, so the guest could only swallow the host's NMIs.
    PmiNotArmed,
    /// The guest wants its PMI as an ordinary interrupt, which the host must inject.
    NotNmiMode,
    /// The platform's NMIs (SERR, IOCHK, a BMC's) arrive on this CPU and cannot be replayed.
    Lint1Unmasked,
    /// SMM holds NMIs back, and only KVM knows that the vCPU is in it.
    InSmm,
    /// Injection needs NMI-window exits, which need virtual NMIs, which need NMI exiting.
    NmiPending,
}

impl Veto {
    /// Every veto.
    pub const ALL: &'static [Self] =
        &[Self::PmiNotArmed, Self::NotNmiMode, Self::Lint1Unmasked, Self::InSmm, Self::NmiPending];

    /// The veto's name in the shim's statistics.
    pub fn name(self) -> &'static str {
        match self {
            Self::PmiNotArmed => "pmi_not_armed",
            Self::NotNmiMode => "not_nmi_mode",
            Self::Lint1Unmasked => "lint1_unmasked",
            Self::InSmm => "in_smm",
            Self::NmiPending => "nmi_pending",
        }
    }
}

/// Why this entry may not go direct, or `None` if it may.
///
/// Of several reasons it gives a lasting one before a passing one, since that is the one to report.
pub fn veto_direct(facts: Facts<EntryFact>) -> Option<Veto> {
    if !facts.has(EntryFact::PmiArmed) {
        Some(Veto::PmiNotArmed)
    } else if !facts.has(EntryFact::LvtpcInNmiMode) {
        Some(Veto::NotNmiMode)
    } else if facts.has(EntryFact::Lint1Unmasked) && !facts.has(EntryFact::Lint1Waived) {
        Some(Veto::Lint1Unmasked)
    } else if facts.has(EntryFact::InSmm) {
        Some(Veto::InSmm)
    } else if facts.has(EntryFact::NmiPending) {
        Some(Veto::NmiPending)
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::EntryFact::*;
    use super::*;

    fn sampling() -> Facts<EntryFact> {
        Facts::none().with(PmiArmed).with(LvtpcInNmiMode)
    }

    #[test]
    fn only_a_sampling_guest_with_nothing_in_the_way_goes_direct() {
        let waived = sampling().with(Lint1Waived);
        let direct = Facts::combinations().filter(|&facts| veto_direct(facts).is_none());
        assert!(direct.eq([sampling(), waived, waived.with(Lint1Unmasked)]));
    }

    #[test]
    fn each_obstacle_is_named() {
        assert_eq!(veto_direct(Facts::none().with(LvtpcInNmiMode)), Some(Veto::PmiNotArmed));
        assert_eq!(veto_direct(Facts::none().with(PmiArmed)), Some(Veto::NotNmiMode));
        assert_eq!(veto_direct(sampling().with(InSmm)), Some(Veto::InSmm));
        assert_eq!(veto_direct(sampling().with(NmiPending)), Some(Veto::NmiPending));
    }

    /// The shim gathers no other fact then.
    #[test]
    fn without_an_armed_pmi_nothing_else_matters() {
        let mut unarmed = Facts::combinations().filter(|facts| !facts.has(PmiArmed));
        assert!(unarmed.all(|facts| veto_direct(facts) == Some(Veto::PmiNotArmed)));
    }

    #[test]
    fn lasting_obstacle_is_named_before_a_passing_one() {
        assert_eq!(
            veto_direct(sampling().with(NmiPending).with(Lint1Unmasked)),
            Some(Veto::Lint1Unmasked)
        );
    }
}
