//! The rest of the scenarios that hold on either vendor, on AMD's Zen, and Linux 7 there.

use lab::build::Series::Linux7;

use crate::harness::Host::{ShimOnLinux7, Upstream};
use crate::harness::{PMU, Pmu, exits_per_pmi};
use crate::sampling::sample_in_guest;

crate::zen::on_zen! {
    both: [
        embedding::example_vmm_on_older_crates_gets_direct_pmis,
        energy::short_commands_energy_goes_to_names,
        privileges::trusted_mode_and_domain_scope_need_cap_sys_rawio,
        privileges::trusted_mode_needs_the_administrators_leave_even_for_root,
        profiles::guests_own_recordings_merge_with_the_hosts_and_nothing_counts_twice,
        profiles::host_samples_two_vms_with_the_pmu_and_names_what_ran_in_them,
        real_hosts::selftest_samples_and_branch_stacks_are_right_on_a_host_like_hardware,
        real_hosts::status_bit_that_brings_no_pmi_does_not_make_a_put_wait,
        safeguards::changes_of_mode_lose_no_count,
        safeguards::changes_of_mode_that_cannot_work_are_refused,
        safeguards::guest_that_acknowledges_a_skidding_pmi_cannot_pass_it_to_the_host_or_a_neighbour,
        safeguards::guest_that_leaves_pmis_masked_costs_the_host_none,
        safeguards::host_backtrace_reaches_a_cpu_whatever_its_guest_does,
        safeguards::host_code_never_inherits_a_guests_nmi_blocking,
        safeguards::host_panic_stops_the_cpu_of_a_guest_that_ignores_or_blocks_nmis,
        safeguards::hypercall_is_limited_to_one_in_a_millisecond,
        safeguards::killing_the_vmm_in_mid_sample_leaves_the_host_right_and_the_module_reloadable,
        safeguards::pmi_that_emulation_still_owes_comes_after_a_change_of_mode,
        safeguards::pmis_that_skid_into_the_host_are_reinjected_once,
        safeguards::pmis_that_skid_past_a_put_are_not_lost,
        safeguards::random_abi_structs_do_not_hurt_the_host,
        safeguards::random_register_values_do_not_hurt_the_host,
        safeguards::users_filter_applies_and_cannot_widen_the_administrators,
        safeguards::vcpu_moved_between_cpus_keeps_its_counts,
        safeguards::vms_are_isolated_without_sharing_too_and_the_rest_is_skipped_with_a_reason,
        sampling::bare_host_takes_1000_samples_at_the_loop,
        sampling::direct_works_alike_without_the_lending_patch,
        sampling::emulated_is_unchanged_by_the_shim,
        sampling::emulated_traps_every_access_on_stock_kvm,
        sampling::exit_that_emulates_nothing_costs_at_most_one_msr_access_and_none_without_a_counter,
        sampling::guest_that_enables_no_counter_is_never_switched,
        sampling::mediated_traps_each_pmi_and_switches_for_it,
        sampling::trusted_costs_no_exit_per_pmi,
        sampling::unmodified_perf_counts_samples_and_reports_in_the_guest,
        sampling::vcpu_on_the_cpu_that_takes_platform_nmis_is_trapped_and_the_user_is_told,
        scope::counts_and_pmis_follow_the_vcpus_thread_and_no_other,
        scope::io_costs_far_more_in_domain_scope_and_computing_nearly_the_same,
        sharing::cpu_wide_event_is_blind_to_the_guest_and_its_running_time_shows_the_gap,
        sharing::domain_scope_goes_on_counting_after_a_cross_call,
        sharing::everyone_on_one_cpu_gets_their_own_counts,
        sharing::perf_does_not_start_a_guests_counters_as_it_changes_or_switches_its_events,
        snapshots::pmu_in_mid_profile_resumes_with_exact_counts_and_whole_branch_stacks_in_any_mode,
        snapshots::pmu_interrupt_that_is_on_its_way_or_in_service_shows_in_kvms_own_state,
        unmodified::qemu_gets_passthrough_from_the_hosts_default_mode_and_our_emulated_mode_does_not,
        unmodified::qemu_that_shows_nested_virtualization_leaves_the_pmu_to_perf_and_so_still_counts,
        zen::each_process_of_two_vms_gets_its_true_energy_beside_passthrough,
        zen::guest_that_stays_in_its_handler_has_its_nmis_trapped_from_the_first_replay,
    ],
    zen_4: [
        lbr::branch_stacks_are_whole_and_cost_few_exits,
        lbr::perf_records_branches_in_the_guest_while_the_host_records_its_own,
    ],
}

#[test]
#[ignore = "needs the lab"]
fn selftest_and_linux_are_exact_on_passthrough_that_others_wrote() {
    PMU.set(Pmu::Zen4);
    let report = Upstream(Linux7).succeed("vmm-passthrough selftest mediated/");
    assert!(!report.stdout.contains("\nnear "));
    assert!(report.stdout.ends_with("\n13 passed, 0 failed, 20 skipped\n"));
    let guest = Upstream(Linux7).succeed("vmm --pmu-passthrough -- ./branch_loop");
    assert!(guest.stderr.contains("by Linux's own vPMU"));
    assert_eq!((guest.figure("count"), guest.samples_at_loop()), (100_001, vec![1000]));
}

#[test]
#[ignore = "needs the lab"]
fn shim_on_linux_7_is_exact_and_shares_the_pmu_from_zen_4_on() {
    for (pmu, holder) in [(Pmu::Zen2, "nobody"), (Pmu::Zen4, "shared")] {
        PMU.set(pmu);
        let doctor = ShimOnLinux7.succeed("vmm-passthrough doctor --json").json();
        assert_eq!(doctor["pmu_holder"]["kind"], holder);
        assert!(!ShimOnLinux7.succeed("vmm-passthrough selftest").stdout.contains("\nnear "));
        for mode in ["deferred", "direct"] {
            sample_in_guest(ShimOnLinux7, &format!("--pmu mode={mode}"), exits_per_pmi(mode), 0);
        }
    }
}
