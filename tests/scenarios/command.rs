//! Running a host program in the guest.

use crate::harness::Host::Amd;

pub fn perf_record_writes_its_file_and_not_its_output_as_on_the_host() {
    let record = "perf record --quiet -e cpu-clock perf --version";
    let guest = Amd.succeed(&format!(
        "cd $(mktemp -d); vmm --copy-out perf.data -- {record} && head -c 8 perf.data"
    ));
    assert!(guest.stdout.starts_with("perf version") && guest.stdout.ends_with("PERFILE2"));
    let piped = Amd.succeed("vmm -- perf record --quiet -e cpu-clock perf --version | head -c 8");
    assert_eq!(piped.stdout, "PERFILE2");
}

#[test]
#[ignore = "needs the lab"]
fn program_gets_its_folder_arguments_and_environment_and_gives_its_streams_and_status() {
    let guest = Amd.run(r#"mkdir -p 'a b'; cd 'a b'; GREETING=hello vmm -- sh -c 'pwd; echo "$GREETING:$1:$2"; echo oops >&2; exit 7' sh '' '"x y"'"#);
    assert_eq!(
        (guest.stdout.as_str(), guest.stderr.as_str(), guest.status),
        ("/lab/run/a b\nhello::\"x y\"\n", "oops\n", 7)
    );
}

#[test]
#[ignore = "needs the lab"]
fn program_finds_its_user_its_home_localhost_and_a_shell() {
    let guest = Amd.succeed(
        r#"USER=ada HOME=/home/ada vmm -- sh -c 'id -un; cd ~ada; pwd; cd /var/tmp; test -x /bin/sh && ping -c 1 -q $(hostname) | head -n 1'"#,
    );
    assert!(guest.stdout.starts_with("root\n/home/ada\n") && guest.stdout.contains("(127.0.0.1)"));
}

#[test]
#[ignore = "needs the lab"]
fn program_killed_by_a_signal_gives_128_plus_its_number() {
    assert_eq!(Amd.run("vmm -- sh -c 'kill -SEGV $$'").status, 139);
}

#[test]
#[ignore = "needs the lab"]
fn program_does_not_inherit_the_agents_port() {
    assert_eq!(Amd.run("vmm -- ./read_agents_port").status, 128 + 11);
}

#[test]
#[ignore = "needs the lab"]
fn binary_data_passes_through_standard_input_and_output_unchanged() {
    Amd.succeed(
        "head -c 1000000 /dev/urandom > data && vmm -- cat < data > echoed && cmp data echoed",
    );
}

#[test]
#[ignore = "needs the lab"]
fn program_whose_reader_has_gone_ends_as_on_the_host() {
    let guest = Amd.succeed("(vmm -- yes; echo status=$? > status) | head -n 1; cat status");
    assert_eq!(guest.figure("status"), 141);
}

#[test]
#[ignore = "needs the lab"]
fn background_job_does_not_keep_the_vm_alive() {
    assert_eq!(Amd.succeed("vmm -- sh -c 'sleep 100000 & echo done'").stdout, "done\n");
}

#[test]
#[ignore = "needs the lab"]
fn copied_files_go_in_and_results_come_out() {
    let guest = Amd.succeed(
        "cd $(mktemp -d); mkdir -p in/deep; head -c 300000 /dev/urandom > in/deep/data; echo old > note
         vmm --copy in --copy-out note --copy-out out -- sh -c 'cp -r in out; echo new > note; echo stays > other' &&
         cmp in/deep/data out/deep/data && cat note && ls",
    );
    assert_eq!(guest.stdout, "new\nin\nnote\nout\n");
}

#[test]
#[ignore = "needs the lab"]
fn result_that_was_never_made_is_an_error_but_the_others_still_come() {
    let guest = Amd.refuse(
        "cd $(mktemp -d); vmm --copy-out absent --copy-out made -- touch made; status=$?; ls; exit $status",
        "absent",
        "makes that file",
    );
    assert_eq!(guest.stdout, "made\n");
}

#[test]
#[ignore = "needs the lab"]
fn interrupt_goes_to_the_program_so_that_it_can_finish_its_results() {
    let guest = Amd.succeed(
        r#"cd $(mktemp -d); /lab/run/on_terminal expect=ready signal=2 -- vmm-passthrough --copy-out result -- \
           sh -c 'trap "echo saved=1 > result; exit 3" INT; sh -c "echo ready; exec sleep 1000"'; cat result"#,
    );
    assert_eq!([guest.figure("status"), guest.figure("saved")], [3, 1]);
}

#[test]
#[ignore = "needs the lab"]
fn termination_is_prompt_even_when_nobody_reads_the_output() {
    let guest = Amd.succeed(
        "cd $(mktemp -d); mkfifo pipe; exec 3<> pipe; vmm -- yes > pipe & head -n 1 <&3; sleep 1; kill $!; wait $!; echo status=$?",
    );
    assert_eq!(guest.figure("status"), 143);
}
