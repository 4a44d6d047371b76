//! Scenarios that stay beside their topic's helpers, but take too long for CI. None guards the shim.

macro_rules! lengthy {
    ($($module:ident::$scenario:ident,)*) => {$(
        #[test]
        #[ignore = "needs the lab"]
        fn $scenario() {
            crate::$module::$scenario();
        }
    )*};
}

lengthy! {
    clones::busy_guest_does_not_take_the_time_that_has_passed_for_a_lockup,
    lab_itself::host_that_hangs_fails_the_run,
    lab_itself::time_in_which_the_lab_did_not_listen_is_no_hang,
    profiles::timer_finds_the_disks_code_and_the_functions_of_a_kernel_with_kaslr,
    real_hosts::seeded_host_has_what_a_server_has_and_replays_tick_for_tick,
    reports::each_spelling_of_a_hardware_event_gives_perfs_shares,
    reports::guests_generated_code_is_named_by_either_method,
    results::full_disk_or_a_signal_at_any_step_loses_no_result_in_silence,
    results::names_are_bytes_on_the_way_in_and_out_and_in_a_profile,
    results::no_spelling_of_a_path_meets_the_seccomp_filter,
}
