//! `cargo xtask mutate`: takes each safeguard out of a copy of the shim, and expects the scenario
//! that guards it to fail. The shim itself has no switch for any of them.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use lab::build::{SHIM_OVERRIDE, Step, capture, cargo, workspace};

struct Mutation {
    safeguard: &'static str,
    file: &'static str,
    original: &'static str,
    replacement: &'static str,
    scenario: &'static str,
    /// What the failure must show, so that a broken build does not pass for one.
    symptom: &'static str,
}

const ONLY_ON_LINUX_7: &str = "common/vpmu_reclaim.c";

const MUTATIONS: &[Mutation] = &[
    Mutation {
        safeguard: "state-switch",
        file: "vmx/vpmu_registers.c",
        original: "vpmu_wrmsr_untraced(MSR_IA32_PMC0 + i, pmu->gp_counters[i].counter);",
        replacement: "",
        scenario: "safeguards::vms_and_host_processes_on_one_cpu_are_isolated",
        symptom: "FAIL",
    },
    Mutation {
        safeguard: "scrubbing",
        file: "vmx/vpmu_registers.c",
        original: "vpmu_replace_msr(MSR_IA32_PMC0 + i, count, host->events.gp[i]);",
        replacement: "",
        scenario: "safeguards::host_finds_nothing_of_a_guests_in_the_pmu",
        symptom: "failed: counters",
    },
    Mutation {
        safeguard: "skid-reinjection",
        file: "common/vpmu_nmi.c",
        original: "if (route & VPMU_ROUTE_INJECT_PMI)",
        replacement: "if (route & VPMU_ROUTE_INJECT_PMI && kvm_handling_nmi_from_guest(vcpu))",
        scenario: "safeguards::pmis_that_skid_into_the_host_are_reinjected_once",
        symptom: "FAIL",
    },
    Mutation {
        safeguard: "skid-wait",
        file: "common/vpmu_lvtpc.c",
        original: "\tvpmu_await_skidding_pmi(vcpu);",
        replacement: "",
        scenario: "safeguards::pmis_that_skid_past_a_put_are_not_lost",
        symptom: "FAIL",
    },
    Mutation {
        safeguard: "late-pmi",
        file: "common/vpmu_nmi.c",
        original: "facts |= VPMU_NMI_GUEST_JUST_LEFT;",
        replacement: "barrier();",
        scenario: "safeguards::guest_that_acknowledges_a_skidding_pmi_cannot_pass_it_to_the_host_or_a_neighbour",
        symptom: "NMI received for unknown reason",
    },
    Mutation {
        safeguard: "lbr-switch",
        file: "vmx/vpmu_registers.c",
        original: "vcpu->arch.host_debugctl &= ~withheld;",
        replacement: "",
        scenario: "lbr::records_freeze_at_a_pmi_and_hold_nothing_of_the_host_or_another_vm",
        symptom: "FAIL",
    },
    Mutation {
        safeguard: "nmi-unblock",
        file: "common/vpmu_nmi.c",
        original: "\tiret_to_self();",
        replacement: "\tbarrier();",
        scenario: "safeguards::host_code_never_inherits_a_guests_nmi_blocking",
        symptom: "(not 20 or more)",
    },
    Mutation {
        safeguard: "pmi-unmask",
        file: "common/vpmu_lvtpc.c",
        original: "\t\trestore_host_lvtpc();",
        replacement: "\t\tbarrier();",
        scenario: "safeguards::guest_that_leaves_pmis_masked_costs_the_host_none",
        symptom: "right: [10000, ",
    },
    Mutation {
        safeguard: "replay",
        file: "common/vpmu_replay.c",
        original: "\tvpmu_send_replay();\n\tif (vcpu &&",
        replacement: "\tif (vcpu &&",
        scenario: "safeguards::host_backtrace_reaches_a_cpu_whatever_its_guest_does",
        // The sender spins for ten emulated seconds, as it waits for the lost NMI.
        symptom: "the lab's host hangs",
    },
    Mutation {
        safeguard: "filter",
        file: "vmx/vpmu_emulate.c",
        original: " && kvm_pmu_filter_allows(pmc)",
        replacement: "",
        scenario: "safeguards::counts_are_exact_and_filtered",
        symptom: "denied=4140",
    },
    Mutation {
        safeguard: "debugctl-write",
        file: "vmx/vpmu_lbr.c",
        original: "debugctl & ~DEBUGCTLMSR_FREEZE_IN_SMM : debugctl",
        replacement: "debugctl : debugctl",
        scenario: "lbr::records_freeze_at_a_pmi_and_hold_nothing_of_the_host_or_another_vm",
        symptom: "faulted",
    },
    Mutation {
        safeguard: "force-abort",
        file: "vmx/vpmu_registers.c",
        original: "if (!needs_force_abort ||",
        replacement: "if (needs_force_abort ||",
        scenario: "safeguards::counts_are_exact_and_filtered",
        symptom: "(not 100000)",
    },
    Mutation {
        safeguard: "smi",
        file: "vmx/vpmu_registers.c",
        original: "debugctl & (DEBUGCTLMSR_FREEZE_IN_SMM |",
        replacement: "debugctl & (0 |",
        scenario: "real_hosts::smi_in_the_host_does_not_start_a_guests_counters",
        symptom: "the host was counted",
    },
    Mutation {
        safeguard: "trailing-nmi",
        file: "common/vpmu_lvtpc.c",
        original: "if (unlikely(path != PMI_TO_GUEST)) {",
        replacement: "if (false) {",
        scenario: "real_hosts::pmi_whose_nmi_trails_the_mask_is_not_taken_for_a_direct_one",
        symptom: "NMI received for unknown reason",
    },
    Mutation {
        safeguard: "overtaken-replay",
        file: "common/vpmu_nmi.c",
        original: "if (this_cpu_read(vpmu_cpu.replaying))",
        replacement: "if (this_cpu_xchg(vpmu_cpu.replaying, false))",
        scenario: "real_hosts::replay_that_another_nmi_overtakes_is_still_claimed",
        symptom: "NMI received for unknown reason",
    },
    Mutation {
        safeguard: "held-back-nmi",
        file: "common/vpmu_nmi.c",
        original: "this_cpu_write(vpmu_cpu.unblocking, true);",
        replacement: "",
        scenario: "real_hosts::pmi_that_a_guest_holds_back_and_unmasks_is_its_own_and_no_unknown_nmi",
        symptom: "NMI received for unknown reason",
    },
    Mutation {
        safeguard: "status-wait",
        file: "vmx/vpmu_counters.c",
        original: "return status & interrupting;",
        replacement: "return status;",
        scenario: "real_hosts::status_bit_that_brings_no_pmi_does_not_make_a_put_wait",
        symptom: "the put waited",
    },
    Mutation {
        safeguard: "status-flags",
        file: "vmx/vpmu_vmx.c",
        original: "pmu->global_status_rsvd &= ~VPMU_STRAY_STATUS_FLAGS;",
        replacement: "barrier();",
        scenario: "real_hosts::guest_may_acknowledge_the_flags_that_the_hardware_showed_it",
        symptom: "faulted",
    },
    Mutation {
        safeguard: "hidden-counter",
        file: "vmx/vpmu_registers.c",
        original: "CTR0 + i, hidden,",
        replacement: "CTR0 + i, 0,",
        scenario: "real_hosts::trusted_guest_leaves_nothing_in_the_counter_that_it_is_not_shown",
        symptom: "its count was left",
    },
    Mutation {
        safeguard: "pebs-in-host",
        file: "vmx/vpmu_pebs.c",
        original: "VM_EXIT_MSR_LOAD_COUNT, lists->host.nr)",
        replacement: "VM_EXIT_MSR_LOAD_COUNT, 0)",
        scenario: "features::bad_ds_area_harms_only_its_guest",
        symptom: "page fault",
    },
    Mutation {
        safeguard: "pebs-off-at-exit",
        file: "vmx/vpmu_pebs.c",
        original: "set_msr_in_list(&lists->host, MSR_IA32_PEBS_ENABLE, 0);",
        replacement: "",
        scenario: "features::host_gets_its_registers_back_and_none_of_the_guests",
        symptom: "the host's pebs_enable changed",
    },
    Mutation {
        safeguard: "host-ds-area",
        file: "vmx/vpmu_pebs.c",
        original: "vpmu_rdmsr_untraced(MSR_IA32_DS_AREA)",
        replacement: "0",
        scenario: "features::pebs_records_are_whole_filtered_and_hold_nothing_of_the_host",
        symptom: "page fault",
    },
    Mutation {
        safeguard: "bad-ds-area",
        file: "vmx/vpmu_pebs.c",
        original: "if (!__is_canonical_address(value, boot_cpu_data.x86_virt_bits))",
        replacement: "if (false)",
        scenario: "features::bad_ds_area_harms_only_its_guest",
        symptom: "FailEntry",
    },
    Mutation {
        safeguard: "pebs-branches",
        file: "vmx/vpmu_pebs.c",
        original: "PEBS_DATACFG_LBRS ? VPMU_LBR : 0",
        replacement: "PEBS_DATACFG_LBRS ? 0 : 0",
        scenario: "features::pebs_records_are_whole_filtered_and_hold_nothing_of_the_host",
        symptom: "FAIL",
    },
    Mutation {
        safeguard: "pebs-filter",
        file: "vmx/vpmu_pebs.c",
        original: "pebs.may_see_memory = allowed;",
        replacement: "pebs.may_see_memory = true;",
        scenario: "features::pebs_records_are_whole_filtered_and_hold_nothing_of_the_host",
        symptom: "with_denied_memory=5",
    },
    Mutation {
        safeguard: "arch-lbr-exit",
        file: "vmx/vpmu_arch_lbr.c",
        original: "exposed ? VPMU_VM_EXIT_CLEAR_LBR_CTL : 0",
        replacement: "0",
        scenario: "features::branch_records_freeze_and_hold_nothing_of_the_host_or_another_vm",
        symptom: "FAIL",
    },
    Mutation {
        safeguard: "extra-regs",
        file: "vmx/vpmu_features.c",
        original: "vpmu_extra_regs_save(vcpu);",
        replacement: "barrier();",
        scenario: "features::host_gets_its_registers_back_and_none_of_the_guests",
        symptom: "the host's extra_regs changed",
    },
    Mutation {
        safeguard: "slots-filter",
        file: "vmx/vpmu_emulate.c",
        original: " && reaches_hardware(&intel->topdown.slots)",
        replacement: "",
        scenario: "features::slots_metrics_and_offcore_registers_are_each_guests_own",
        symptom: "seen=4",
    },
    Mutation {
        safeguard: "metrics-rounding",
        file: "vmx/vpmu_topdown.c",
        original: "topdown->was_switched = true;",
        replacement: "",
        scenario: "features::slots_metrics_and_offcore_registers_are_each_guests_own",
        symptom: "at_most=255",
    },
    Mutation {
        safeguard: "core-type",
        file: "common/vpmu_switch.c",
        original: "if (unlikely(vpmu->core.type) &&",
        replacement: "if (false &&",
        scenario: "hybrid::vcpu_that_strays_to_the_other_kind_counts_nothing_there_and_is_told_of",
        symptom: "unchecked MSR access",
    },
    Mutation {
        safeguard: "reclaim-at-call",
        file: ONLY_ON_LINUX_7,
        original: "\tvpmu_save(vcpu);\n\t*this_cpu_ptr(&interruption) =",
        replacement: "\treturn;\n\t*this_cpu_ptr(&interruption) =",
        scenario: "sharing::perf_does_not_start_a_guests_counters_as_it_changes_or_switches_its_events",
        symptom: "the host was counted",
    },
    Mutation {
        safeguard: "reclaim-at-switch",
        file: ONLY_ON_LINUX_7,
        original: "\t\tvpmu_save(vcpu);",
        replacement: "\t\tbarrier();",
        scenario: "sharing::perf_does_not_start_a_guests_counters_as_it_changes_or_switches_its_events",
        symptom: "the host was counted",
    },
    Mutation {
        safeguard: "resume-after-call",
        file: ONLY_ON_LINUX_7,
        original: "vpmu_domain_resume(this_cpu_read(interruption.vcpu));",
        replacement: "",
        scenario: "sharing::domain_scope_goes_on_counting_after_a_cross_call",
        symptom: "the counters stayed stopped",
    },
];

#[derive(clap::Args)]
pub struct Args {
    /// Take out only these safeguards
    safeguards: Vec<String>,
}

impl Mutation {
    fn apply(&self, shim: &Path) -> Result<()> {
        let path = shim.join("src").join(self.file);
        let source = fs::read_to_string(&path)?;
        ensure!(
            source.matches(self.original).count() == 1,
            "the mutation {} does not fit {}",
            self.safeguard,
            self.file
        );
        Ok(fs::write(path, source.replace(self.original, self.replacement))?)
    }

    /// The line of the scenario's failure that shows the symptom, unless it passed.
    fn symptom_shown(&self) -> Result<Option<String>> {
        let copy = tempfile::tempdir()?;
        capture(
            Command::new("cp").arg("-r").arg(workspace().join("kernel-shim/.")).arg(copy.path()),
        )?;
        self.apply(copy.path())?;

        let step = Step::begin(format!("Without {}: {}", self.safeguard, self.scenario));
        let mut test = cargo();
        test.args([
            "test",
            "--workspace",
            "--test",
            "scenarios",
            "--",
            "--ignored",
            "--exact",
            self.scenario,
        ]);
        if self.file == ONLY_ON_LINUX_7 {
            test.env("LAB_LINUX_7", "1");
        }
        let output = test.env(SHIM_OVERRIDE, copy.path()).output()?;
        step.finish();
        if output.status.success() {
            return Ok(None);
        }
        let log = String::from_utf8_lossy(&output.stdout);
        let line = log.lines().find(|line| {
            !line.starts_with("test ") && !line.starts_with('$') && line.contains(self.symptom)
        });
        let line = line.with_context(|| {
            format!(
                "it failed for another reason:\n{log}{}",
                String::from_utf8_lossy(&output.stderr)
            )
        })?;
        Ok(Some(line.trim().to_owned()))
    }
}

pub fn run(args: &Args) -> Result<()> {
    let names: Vec<_> = MUTATIONS.iter().map(|mutation| mutation.safeguard).collect();
    if let Some(unknown) = args.safeguards.iter().find(|name| !names.contains(&name.as_str())) {
        bail!("no safeguard is called {unknown:?}\n  try: {}", names.join(", "));
    }
    let chosen = |mutation: &&Mutation| {
        args.safeguards.is_empty() || args.safeguards.iter().any(|name| name == mutation.safeguard)
    };
    let mut unnoticed = Vec::new();
    for mutation in MUTATIONS.iter().filter(chosen) {
        match mutation.symptom_shown()? {
            Some(line) => println!("caught  {}: {line}", mutation.safeguard),
            None => unnoticed.push(mutation.safeguard),
        }
    }
    ensure!(unnoticed.is_empty(), "no scenario failed without: {}", unnoticed.join(", "));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_mutation_still_fits_the_shim() {
        for mutation in MUTATIONS {
            let source =
                fs::read_to_string(workspace().join("kernel-shim/src").join(mutation.file))
                    .unwrap();
            assert_eq!(source.matches(mutation.original).count(), 1, "{}", mutation.safeguard);
        }
    }
}
