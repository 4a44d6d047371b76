//! What a VM's PMU mode has cost and done so far.

use std::collections::BTreeMap;

use nmi_router::Veto;
use serde::{Deserialize, Serialize};

use crate::Mode;
use crate::binary_stats::Totals;
use crate::exit_reasons::{COUNTED_BY_KVM, vmx_name};

const FORMAT_VERSION: u32 = 1;

/// Totals over a VM's vCPUs, since each was created.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Statistics {
    /// The version of the serialized form. Fields may be added within a version.
    pub format_version: u32,
    /// The VM's mode.
    pub mode: Mode,
    /// VM exits.
    pub exits: Exits,
    /// PMIs, by how they reached the guest.
    pub pmis: Pmis,
    /// In direct mode, the entries with PMU state loaded that had to trap NMIs, by reason.
    pub entries_not_direct: BTreeMap<String, u64>,
    /// Moves of the guest's PMU state.
    pub pmu_switches: Switches,
    /// NMIs that the host sent itself, in case the guest had swallowed one.
    pub nmi_replays: u64,
}

/// VM exits.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Exits {
    /// All of them.
    pub total: u64,
    /// Those of each reason that occurred. Stock KVM tells few reasons apart, so without
    /// passthrough most are under `other`.
    pub by_reason: BTreeMap<String, u64>,
}

/// PMIs, by how they reached the guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Pmis {
    /// Straight from the hardware.
    pub direct: u64,
    /// By an NMI exit and an injection.
    pub trapped: u64,
    /// By an injection, after skidding past an exit into the host.
    pub reinjected: u64,
    /// Raised by KVM: with passthrough, for an emulated instruction that overflowed a counter; in
    /// emulated mode, every NMI that KVM injected.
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
}

impl Statistics {
    pub(crate) fn from_totals(mode: Mode, totals: &Totals) -> Self {
        let count =
            |name: &str| totals.get(name).and_then(|values| values.first().copied()).unwrap_or(0);
        let mut by_reason: BTreeMap<String, u64> = match totals.get("exit_reasons") {
            Some(histogram) => histogram
                .iter()
                .enumerate()
                .map(|(reason, &exits)| (vmx_name(reason), exits))
                .collect(),
            None => {
                let known =
                    COUNTED_BY_KVM.map(|(counter, reason)| (reason.to_owned(), count(counter)));
                let other =
                    count("exits").saturating_sub(known.iter().map(|(_, exits)| exits).sum());
                known.into_iter().chain([("other".to_owned(), other)]).collect()
            }
        };
        by_reason.retain(|_, exits| *exits != 0);
        let vetoes = Veto::ALL
            .iter()
            .map(|veto| (veto.name().to_owned(), count(&format!("veto_{}", veto.name()))));
        Self {
            format_version: FORMAT_VERSION,
            mode,
            exits: Exits { total: by_reason.values().sum(), by_reason },
            pmis: Pmis {
                direct: count("pmis_direct"),
                trapped: count("pmis_trapped"),
                reinjected: count("pmis_reinjected"),
                emulated: count(if mode == Mode::Emulated {
                    "nmi_injections"
                } else {
                    "pmis_emulated"
                }),
            },
            entries_not_direct: vetoes.collect(),
            pmu_switches: Switches { loads: count("loads"), saves: count("saves") },
            nmi_replays: count("nmi_replays"),
        }
    }

    /// A warning with its cause, if the mode is direct but most PMIs were trapped.
    pub fn warning(&self) -> Option<String> {
        if self.mode != Mode::Direct || self.pmis.trapped <= self.pmis.direct {
            return None;
        }
        // No PMI comes during an entry that has none armed, so that veto explains nothing.
        let candidates = Veto::ALL.iter().filter(|&&veto| veto != Veto::PmiNotArmed);
        let cause = match candidates.max_by_key(|veto| self.entries_not_direct.get(veto.name()))? {
            Veto::Lint1Unmasked => {
                "a vCPU ran on a host CPU that takes the platform's NMIs; keep it off CPU 0 with \
                 --cpus affinity=..., or set kvm_intel.vpmu_ignore_lint1=1"
            }
            Veto::NotNmiMode => "the guest takes its PMIs as ordinary interrupts",
            Veto::InSmm => "the guest was in SMM",
            _ => "other NMIs were waiting for the guest",
        };
        let (trapped, all) = (self.pmis.trapped, self.pmis.trapped + self.pmis.direct);
        Some(format!("{trapped} of {all} PMIs could not be delivered directly: {cause}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn statistics(mode: Mode, counters: &[(&str, u64)]) -> Statistics {
        Statistics::from_totals(
            mode,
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
}
