//! AMD's Zen: Intel's scenarios again, and what is particular to it. `slow::zen` has more.

use crate::energy::against_the_truth;
use crate::harness::Host::Shim;
use crate::harness::{PASSTHROUGH_MODES, by_pmu, with_parameter};

/// Makes tests of scenarios, in a module for each generation.
macro_rules! on_zen {
    (both: [$($both:tt)*], zen_4: [$($zen_4:tt)*] $(,)?) => {
        $crate::zen::on_zen!(zen_2, Zen2, $($both)*);
        $crate::zen::on_zen!(zen_4, Zen4, $($both)* $($zen_4)*);
    };
    ($generation:ident, $pmu:ident, $($module:ident::$scenario:ident,)*) => {
        mod $generation {$(
            #[test]
            #[ignore = "needs the lab"]
            fn $scenario() {
                $crate::harness::PMU.set($crate::harness::Pmu::$pmu);
                $crate::$module::$scenario();
            }
        )*}
    };
}
pub(crate) use on_zen;

on_zen! {
    both: [
        real_hosts::pmi_that_a_guest_holds_back_and_unmasks_is_its_own_and_no_unknown_nmi,
        real_hosts::pmi_that_comes_in_a_handler_waits_for_its_end_across_exits,
        real_hosts::pmi_that_is_being_served_is_not_raised_again_by_a_change_of_mode_or_a_snapshot,
        real_hosts::replay_that_another_nmi_overtakes_is_still_claimed,
        safeguards::counts_are_exact_and_filtered,
        safeguards::each_overflow_gives_one_pmi_by_the_route_of_its_mode,
        safeguards::host_finds_nothing_of_a_guests_in_the_pmu,
        safeguards::vms_and_host_processes_on_one_cpu_are_isolated,
        sampling::deferred_traps_each_pmi_and_no_rdpmc,
        sampling::direct_traps_no_pmi_and_no_rdpmc,
        zen::doctor_offers_every_mode_and_only_the_features_that_the_cpu_has,
        zen::host_counters_that_rdpmc_reaches_are_hidden_from_all_but_a_trusted_guest,
        zen::merged_pair_carries_across_a_put_and_needs_no_place_in_a_filter,
    ],
    zen_4: [
        lbr::records_freeze_at_a_pmi_and_hold_nothing_of_the_host_or_another_vm,
        zen::host_finds_no_branch_of_a_guests_in_the_registers,
    ],
}

pub fn doctor_offers_every_mode_and_only_the_features_that_the_cpu_has() {
    let report = Shim.succeed("vmm-passthrough doctor --json").json();
    let is_zen_4 = by_pmu(false, false, true);
    assert!(PASSTHROUGH_MODES.iter().all(|mode| report["modes"][mode]["available"] == true));
    assert_eq!([&report["cpu"]["perfmon_v2"], &report["lbr"]], [is_zen_4; 2]);
    assert_eq!(report["cpu"]["general_counters"], 6);
    Shim.refuse("vmm --pmu mode=direct,pebs=on -- true", "no guest gets AMD's IBS", "pebs=off");
    Shim.refuse(
        &format!("{}; vmm --pmu mode=direct -- true", with_parameter("max_mode", "deferred")),
        "kvm_amd.vpmu_max_mode",
        "/sys/module/kvm_amd/",
    );
}

pub fn merged_pair_carries_across_a_put_and_needs_no_place_in_a_filter() {
    for mode in PASSTHROUGH_MODES {
        let guest = Shim.succeed(&format!("./stress {mode} merge-pair"));
        assert_eq!([guest.figure("low"), guest.figure("high")], [500, 7], "{mode}");
    }
}

pub fn host_counters_that_rdpmc_reaches_are_hidden_from_all_but_a_trusted_guest() {
    // The first of the data fabric's, and the last of the L3 cache's.
    for (msr, number) in [(0xc001_0241_u32, 6), (0xc001_023b, 15)] {
        let runs = PASSTHROUGH_MODES.map(|mode| format!("./stress {mode} read-counter {number}"));
        let seen = Shim.succeed(&format!(
            "./pmu_registers {msr} 12345; usleep 10000; {}; ./pmu_registers {msr} 0",
            runs.join(" && ")
        ));
        assert_eq!(seen.figures("value"), [0, 0, 0, 12345], "the host's counter was read");
    }
}

pub fn each_process_of_two_vms_gets_its_true_energy_beside_passthrough() {
    let (_, guests) = against_the_truth("cr3", "--pmu-passthrough", "branch_loop");
    assert_eq!(guests.samples_at_loop(), [1000; 2]);
}

/// So AMD needs no demotion for it.
/// Host perf clears the stack before it records, so only the registers themselves show this.
pub fn host_finds_no_branch_of_a_guests_in_the_registers() {
    let host = Shim.succeed(
        "set -e; for i in $(seq 0 31); do ./pmu_registers $((0xc0010300 + i)) 0; done
         ./pmu_registers 0xc000010e 0; ./pmu_registers
         vmm-passthrough selftest direct/lbr/other_vm; ./pmu_registers",
    );
    assert!(host.stdout.contains("\n1 passed"));
    assert_eq!(host.figures("arch_lbr"), [0, 0], "the guest's branches were left");
}

pub fn guest_that_stays_in_its_handler_has_its_nmis_trapped_from_the_first_replay() {
    let guest = Shim
        .succeed(&format!("{}; ./stress direct outstay-replays", with_parameter("replay_ms", "1")));
    assert!(guest.figure("vetoes") > 0);
    assert_eq!(guest.figure("replays_since"), 0, "it went direct again");
}
