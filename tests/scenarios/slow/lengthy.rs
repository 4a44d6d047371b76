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
    advice::emulated_counters_that_the_host_has_pinned_are_told_of,
    boot::least_memory_that_is_accepted_does_boot,
    boot::memory_continues_above_the_device_gap,
    clones::busy_guest_does_not_take_the_time_that_has_passed_for_a_lockup,
    clones::kernel_reseeds_at_a_new_generation_id_and_the_user_is_told_if_it_cannot,
    command::perf_record_writes_its_file_and_not_its_output_as_on_the_host,
    console::terminal_is_restored_however_the_vm_ends,
    energy::short_commands_energy_goes_to_names,
    energy::trace_shows_a_guests_address_spaces_in_perfs_recordings_of_either_form,
    lab_itself::copy_out_names_each_path_that_fails_and_brings_the_rest_even_after_a_failed_command,
    lab_itself::host_that_hangs_fails_the_run,
    lab_itself::time_in_which_the_lab_did_not_listen_is_no_hang,
    life_cycle::power_button_reaches_debians_kernel_and_a_reboot_runs_the_command_again,
    profiles::guests_own_recordings_merge_with_the_hosts_and_nothing_counts_twice,
    profiles::timer_finds_the_disks_code_and_the_functions_of_a_kernel_with_kaslr,
    real_hosts::seeded_host_has_what_a_server_has_and_replays_tick_for_tick,
    reports::each_form_of_recording_gives_perfs_shares,
    reports::each_spelling_of_a_hardware_event_gives_perfs_shares,
    reports::guests_generated_code_is_named_by_either_method,
    reports::perf_on_the_host_names_the_kernel_of_a_guests_recording,
    results::full_disk_or_a_signal_at_any_step_loses_no_result_in_silence,
    results::names_are_bytes_on_the_way_in_and_out_and_in_a_profile,
    results::no_spelling_of_a_path_meets_the_seccomp_filter,
    results::output_that_does_not_fit_and_a_limit_on_file_size_cost_no_other_result,
    results::start_that_failed_does_not_block_the_next_and_a_profile_does,
    run::unpacked_kernel_of_another_release_gets_its_modules_and_ubuntus_perf_works_under_it,
}
