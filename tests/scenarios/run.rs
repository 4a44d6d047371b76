//! `vmm-passthrough run`: a command where it stands, as an ordinary user.

use crate::harness::Host::{Shim, Workstation};
use crate::harness::as_ada;

#[test]
#[ignore = "needs the lab"]
fn command_has_the_callers_user_environment_folder_streams_and_status() {
    let ada = Workstation.succeed(&as_ada(
        "",
        r#"umask 027; ulimit -Sn 999; export KEPT=kept CHANGED=old
           echo input | run --env CHANGED=a=b -- sh -c 'id -u; pwd; echo $KEPT $CHANGED; umask; ulimit -n; cat; echo error > /dev/stderr; touch made; exit 7' || echo $?
           run --user root sh -c 'id -u; stat -c %u made; touch by-root'
           stat -c '%u %a' made by-root"#,
    ));
    assert_eq!(
        ada.stdout,
        "1000\n/home/ada/work\nkept a=b\n0027\n999\ninput\n7\n0\n0\n1000 640\n1000 640\n"
    );
    let lines: Vec<_> = ada.stderr.lines().collect();
    assert!(lines.len() == 3 && lines[0].contains("the PMU mode is ") && lines[1] == "error");
}

#[test]
#[ignore = "needs the lab"]
fn perf_records_python_and_make_and_the_host_names_the_guests_kernel() {
    let ada = Workstation.succeed(&as_ada(
        "",
        r#"echo 'import os, re; print(len(re.findall("a", "a" * 9)), os.getuid())' > app.py
           printf 'all: one two\n\tcat $^ > $@\none two:\n\techo $@ > $@\n' > Makefile
           vmm-passthrough run -- perf record python3.13 app.py > printed; cat printed
           perf report -i perf.data --stdio --sort dso,sym > python.txt
           run -- perf record -o make.data make -s
           cat all; stat -c %u perf.data make.data all
           echo in_python=$(grep -c 'python3.13 .*\[\.\] _Py' python.txt) in_kernel=$(grep -c '\[k\] [a-z_]' python.txt) nameless=$(grep -c '\[k\] 0x' python.txt)"#,
    ));
    assert!(ada.stdout.starts_with("9 1000\none\ntwo\n1000\n1000\n1000\n"));
    assert!(ada.figure("in_python") > 0 && ada.figure("in_kernel") > 10);
    assert_eq!(ada.figure("nameless"), 0);
}

pub fn unpacked_kernel_of_another_release_gets_its_modules_and_ubuntus_perf_works_under_it() {
    let host = Workstation.succeed(
        r#"cd $(mktemp -d); cp /lab/run/pick_by_kernel perf; tools=/usr/lib/linux-tools; trap 'rm -r $tools $PWD' EXIT
           mkdir -p $tools/$(uname -r); ln -s ../../../bin/perf $tools/$(uname -r)
           vmm-passthrough run --kernel /lab/run/unpacked/boot/vmlinuz-* --rng --profile observed -- sh -c '
               uname -r; cut -d" " -f1 /proc/modules | sort; ./perf --version' && vmm-passthrough report observed"#,
    );
    assert!(host.stdout.contains("-cloud-amd64\nvirtio_mmio\nvirtio_rng\nperf version"));
}

#[test]
#[ignore = "needs the lab"]
fn ordinary_user_samples_with_the_real_counters() {
    let ada = Shim.succeed(&as_ada("", "run -- branch_loop"));
    assert!(ada.stderr.contains("the PMU mode is direct"));
    assert_eq!(ada.figure("samples"), 1000);
}

#[test]
#[ignore = "needs the lab"]
fn command_has_a_terminal_that_follows_the_callers() {
    let ada = Workstation.succeed(&as_ada(
        "",
        r#"cat > session <<'END'
trap 'stty size' WINCH; trap 'echo interrupted; done=1' INT
tty; echo ready > /dev/tty; read -r line; echo "got $line"
until test "$done"; do usleep 10000; done; exit 3
END
           on_terminal expect=ready send=$'text\r' 'expect=got text' rows=33 'expect=33 80' send=$'\3' expect=interrupted -- \
               vmm-passthrough run --kernel /lab/run/vmlinux -- sh session"#,
    ));
    assert!(ada.stdout.contains("/dev/pts/0\r"));
    assert!(ada.stdout.contains("got text\r\n"));
    assert_eq!((ada.figure("status"), ada.figure("restored")), (3, 1));
}

#[test]
#[ignore = "needs the lab"]
fn signals_a_timeout_and_a_closed_pipe_lose_nothing_and_leave_no_process() {
    let ada = Workstation.succeed(&as_ada(
        "",
        r#"run -- sh -c 'trap "echo USR1 >> log" USR1; trap "echo TERM >> log; exit 9" TERM; touch log; while :; do usleep 10000; done' & vmm=$!
           until test -e log; do kill -0 $vmm; usleep 10000; done; kill -USR1 $vmm
           until test -s log; do kill -0 $vmm; usleep 10000; done; kill $vmm; wait $vmm || echo $?
           run --timeout 500ms -- sh -c 'echo timed >> log; sleep 1000' || echo $?
           { run -- sh -c 'echo piped >> log; exec yes' || echo $? >> log; } | head -1
           cat log; ! pidof vmm-passthrough"#,
    ));
    assert_eq!(ada.stdout, "9\n124\ny\nUSR1\nTERM\ntimed\npiped\n141\n");
    assert!(
        ada.stderr
            .contains("error: the command was stopped after 0.5 s\n  try: a longer --timeout")
    );
}

#[test]
#[ignore = "needs the lab"]
fn what_cannot_run_is_refused_with_the_next_step() {
    let run = "vmm-passthrough run --kernel vmlinux --pmu mode=off";
    for (options, cause, next_step) in [
        ("absent", "no such executable", "PATH"),
        ("--share absent true", "No such file", "a folder that exists"),
        ("--share vmlinux true", "not a folder", "the folder that holds"),
        ("--share /proc/sys true", "kernel's own file systems", "ordinary files"),
        ("--user absent true", "no user \"absent\"", "UID:GID"),
        ("/tmp/hidden", "its own \"/tmp\"", "--share \"/tmp\",ro"),
        (
            "--cmdline initcall_blacklist=virtio_mmio_init true",
            "has no virtio_mmio",
            "a kernel with",
        ),
        ("--cmdline initcall_blacklist=virtio_fs_init true", "has no virtiofs", "a kernel with"),
    ] {
        let command =
            format!("trap 'rm /tmp/hidden' EXIT; cp branch_loop /tmp/hidden; {run} {options}");
        Workstation.refuse(&command, cause, next_step);
    }
}
