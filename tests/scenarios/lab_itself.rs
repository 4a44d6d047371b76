//! The lab must fail when its host does, or the other scenarios would prove little.

use std::time::Duration;

use lab::{Config, Machine, Vendor};

use crate::harness::Host::{Amd, Intel};

fn failure_of(command: &str, timeout: Duration) -> String {
    let mut machine =
        Machine::boot(&Config { vendor: Vendor::Amd, timeout, ..Config::default() }).unwrap();
    format!("{:#}", machine.output(command).unwrap_err())
}

#[test]
#[ignore = "needs the lab"]
fn streams_and_status_come_back_unchanged() {
    for host in [Amd, Intel] {
        let outcome = host.run(r"seq 5000; printf '\r\003\021'; echo oops >&2; exit 42");
        let expected: String = (1..=5000).map(|number| format!("{number}\n")).collect();
        assert_eq!(
            (&outcome.stdout, outcome.stderr.as_str(), outcome.status),
            (&(expected + "\r\x03\x11"), "oops\n", 42)
        );
    }
}

#[test]
#[ignore = "needs the lab"]
fn host_that_panics_warns_or_goes_away_fails_the_run_with_its_log() {
    for (command, cause) in [
        ("echo c > /proc/sysrq-trigger", "sysrq triggered crash"),
        ("echo '<4>WARNING: CPU: 0 PID: 1 at a.c:1' > /dev/kmsg", "WARNING: CPU: 0"),
        ("poweroff -f", "the emulator stopped"),
    ] {
        let failure = failure_of(command, Config::default().timeout);
        assert!(failure.contains(cause) && failure.contains("the host's log ends"), "{failure}");
    }
}

#[test]
#[ignore = "needs the lab"]
fn host_that_hangs_fails_the_run() {
    assert!(failure_of("halt -f", Config::default().timeout).contains("the lab's host hangs"));
    assert!(failure_of("sleep 1000", Duration::from_secs(2)).contains("still runs after 2 s"));
}

#[test]
#[ignore = "needs the lab"]
fn vector_registers_survive_context_switches_and_signals_on_the_host_and_in_a_guest() {
    let both = Intel.succeed("./keep_vectors && vmm -- ./keep_vectors");
    assert_eq!(both.figures("changed"), [0; 4]);
}
