//! What a VM's PMU mode has cost and done so far.

use std::collections::BTreeMap;

use nmi_router::Veto;
use serde::{Deserialize, Serialize};

use crate::binary_stats::Totals;
use crate::exit_reasons::{COUNTED_BY_KVM, vmx_name};
use crate::{Mode, Provider, Vendor};

const FORMAT_VERSION: u32 = 1;

/// Totals over a VM's vCPUs, since each was created.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Statistics {
    /// The version of the serialized form. Fields may be added within a version.
    pub format_version: u32,
    /// The VM's mode.
    pub mode: Mode,
    /// Who gives the guest the real counters, if it has them.
    pub provider: Option<Provider>,
    /// VM exits.
    pub exits: Exits,
    /// PMIs, by how they reached the guest.
    pub pmis: Pmis,
    /// Whether [`Pmis::direct`] stays zero however many there are, as on AMD, where they leave no trace.
    #[serde(default)]
    pub direct_pmis_uncounted: bool,
    /// In direct and trusted mode, the entries with PMU state loaded that had to trap NMIs, by reason.
    pub entries_not_direct: BTreeMap<String, u64>,
    /// Moves of the guest's PMU state. Only the shim counts them.
    pub pmu_switches: Switches,
    /// NMIs that the host sent itself, in case the guest had swallowed one.
    pub nmi_replays: u64,
    /// Replays that the guest asked for, not counting those over its rate limit.
    pub replay_requests: u64,
    /// vCPUs that were moved from direct to deferred.
    pub demotions: Demotions,
}

/// VM exits.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Exits {
    /// All of them.
    pub total: u64,
    /// Those of each reason that occurred. Stock KVM tells few reasons apart, so without
    /// the shim most are under `other`.
    pub by_reason: BTreeMap<String, u64>,
}

/// PMIs, by how they reached the guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Pmis {
    /// Straight from the hardware. Of a trusted guest's, the host sees only those that an exit
    /// catches in their handler.
    pub direct: u64,
    /// By an exit and an injection. With upstream's vPMU it is KVM's `nmi_injections`, an upper bound.
    pub trapped: u64,
    /// By an injection, after skidding past an exit into the host.
    pub reinjected: u64,
    /// Raised by KVM: with passthrough, for an emulated instruction that overflowed a counter; in
    /// emulated mode, KVM's `nmi_injections`. That counts NMIs of any source, and counts one again
    /// if its entry is cancelled or its delivery causes an exit, so it is an upper bound.
    pub emulated: u64,
}

/// Moves of a guest's PMU state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Switches {
    /// Into the hardware.
    pub loads: u64,
    /// Out of it.
    pub saves: u64,
    /// Loads that did not happen because the host was tracing or the vCPU was on another kind of core, so that the guest counted nothing.
    pub refused: u64,
}

/// Moves of a vCPU from direct to deferred, by what it did to the host's NMIs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Demotions {
    /// It stayed in its NMI handler.
    pub blocking: u64,
    /// It took one PMI after another.
    pub flooding: u64,
}

impl Statistics {
    pub(crate) fn from_totals(
        mode: Mode,
        provider: Option<Provider>,
        has_been_emulated: bool,
        totals: &Totals,
    ) -> Self {
        let count =
            |name: &str| totals.get(name).and_then(|values| values.first().copied()).unwrap_or(0);
        let histogram =
            totals.get("exit_reasons").filter(|exits| exits.iter().any(|&exits| exits != 0));
        let mut by_reason: BTreeMap<String, u64> = match histogram {
            Some(exits) => {
                exits.iter().enumerate().map(|(reason, &exits)| (vmx_name(reason), exits)).collect()
            }
            None => {
                COUNTED_BY_KVM.map(|(counter, reason)| (reason.to_owned(), count(counter))).into()
            }
        };
        by_reason.insert("other".into(), count("exits").saturating_sub(by_reason.values().sum()));
        by_reason.retain(|_, exits| *exits != 0);
        let vetoes = Veto::ALL
            .iter()
            .map(|veto| (veto.name().to_owned(), count(&format!("veto_{}", veto.name()))));
        let is_upstreams = provider == Some(Provider::Upstream);
        let trapped = count(if is_upstreams { "nmi_injections" } else { "pmis_trapped" });
        let reinjected = count("pmis_reinjected");
        let emulated = if has_been_emulated {
            count("nmi_injections").saturating_sub(trapped + reinjected)
        } else {
            count("pmis_emulated")
        };
        Self {
            format_version: FORMAT_VERSION,
            mode,
            provider,
            exits: Exits { total: by_reason.values().sum(), by_reason },
            pmis: Pmis { direct: count("pmis_direct"), trapped, reinjected, emulated },
            direct_pmis_uncounted: false,
            entries_not_direct: vetoes.collect(),
            pmu_switches: Switches {
                loads: count("loads"),
                saves: count("saves"),
                refused: count("loads_refused"),
            },
            nmi_replays: count("nmi_replays"),
            replay_requests: count("replay_requests"),
            demotions: Demotions {
                blocking: count("demotions_for_blocking"),
                flooding: count("demotions_for_flooding"),
            },
        }
    }

    /// What the user must be told because the guest got less than its mode promises: one line with
    /// the cause, for the gravest such thing.
    pub fn warning(&self) -> Option<String> {
        let demoted =
            |conduct| format!("a vCPU {conduct}, and was demoted from direct to deferred");
        if self.pmu_switches.refused > 0 {
            Some("the guest's counts are too low: it cannot have the PMU while the host traces with PT or BTS, or on another kind of core than it began on".into())
        } else if self.demotions.blocking > 0 {
            Some(demoted("kept NMIs blocked"))
        } else if self.demotions.flooding > 0 {
            Some(demoted("took more than 250,000 PMIs a second"))
        } else {
            self.warning_of_trapping()
        }
    }

    fn warning_of_trapping(&self) -> Option<String> {
        if !matches!(self.mode, Mode::Direct | Mode::Trusted)
            || self.pmis.trapped <= self.pmis.direct
        {
            return None;
        }
        // No PMI comes during an entry that has none armed, so that veto explains nothing.
        let vetoed = |veto: &&Veto| self.entries_not_direct.get(veto.name()).copied().unwrap_or(0);
        let candidates =
            Veto::ALL.iter().filter(|veto| **veto != Veto::PmiNotArmed && vetoed(veto) > 0);
        let cause = match candidates.max_by_key(vetoed)? {
            Veto::Lint1Unmasked => &format!(
                "a vCPU ran on a host CPU that takes the platform's NMIs; keep it off CPU 0 with \
                 --cpus affinity=..., or set {}.vpmu_ignore_lint1=1",
                Vendor::of_this_cpu().kvm_module()
            ),
            Veto::NotNmiMode => "the guest takes its PMIs as ordinary interrupts",
            Veto::InSmm => "the guest was in SMM",
            // Its direct PMIs go uncounted, so a passing cause proves nothing.
            _ if self.mode == Mode::Trusted || self.direct_pmis_uncounted => return None,
            _ => "other NMIs were waiting for the guest",
        };
        let (trapped, all) = (self.pmis.trapped, self.pmis.trapped + self.pmis.direct);
        let of_all = if self.direct_pmis_uncounted { String::new() } else { format!(" of {all}") };
        Some(format!("{trapped}{of_all} PMIs could not be delivered directly: {cause}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn statistics(mode: Mode, counters: &[(&str, u64)]) -> Statistics {
        Statistics::from_totals(
            mode,
            mode.is_passthrough().then_some(Provider::Shim),
            mode == Mode::Emulated,
            &counters.iter().map(|&(name, value)| (name.to_owned(), vec![value])).collect(),
        )
    }

    #[test]
    fn exits_that_stock_kvm_does_not_explain_are_other() {
        let stock =
            statistics(Mode::Emulated, &[("exits", 100), ("io_exits", 30), ("nmi_injections", 7)]);
        assert_eq!(
            stock.exits.by_reason,
            [("io_instruction".into(), 30), ("other".into(), 70)].into()
        );
        assert_eq!((stock.exits.total, stock.pmis.emulated), (100, 7));
    }

    #[test]
    fn json_from_before_there_was_a_provider_is_read() {
        let mut json = serde_json::to_value(statistics(Mode::Direct, &[])).unwrap();
        assert_eq!(json.as_object_mut().unwrap().remove("provider").unwrap(), "shim");
        assert_eq!(serde_json::from_value::<Statistics>(json).unwrap().provider, None);
    }

    #[test]
    fn warning_comes_only_when_trapping_is_the_rule_and_names_its_cause() {
        let counters = |direct| {
            [
                ("pmis_direct", direct),
                ("pmis_trapped", 10),
                ("veto_pmi_not_armed", 99),
                ("veto_lint1_unmasked", 10),
            ]
        };
        assert!(
            statistics(Mode::Direct, &counters(2)).warning().unwrap().contains("10 of 12 PMIs")
        );
        assert!(
            statistics(Mode::Direct, &counters(2)).warning().unwrap().contains("vpmu_ignore_lint1")
        );
        assert_eq!(statistics(Mode::Direct, &counters(10)).warning(), None);
        assert_eq!(statistics(Mode::Deferred, &counters(0)).warning(), None);
    }

    #[test]
    fn where_direct_pmis_are_uncounted_only_a_lasting_cause_is_warned_of() {
        let warning = |veto| {
            let counted = statistics(Mode::Direct, &[("pmis_trapped", 3), (veto, 3)]);
            Statistics { direct_pmis_uncounted: true, ..counted }.warning()
        };
        assert_eq!(warning("veto_nmi_pending"), None);
        assert!(warning("veto_lint1_unmasked").unwrap().starts_with("3 PMIs could not"));
    }
}
