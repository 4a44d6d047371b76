//! The REST API, through curl, and the seccomp filters.

use serde_json::Value;

use crate::harness::Host::{Amd, Shim};
use crate::harness::{Outcome, with_api};

/// The body of the nth response whose line of status begins so.
pub fn body(outcome: &Outcome, status: &str, nth: usize) -> Value {
    let lines: Vec<_> = outcome.stdout.lines().collect();
    let mut responses = lines.windows(2).filter(|pair| pair[1].starts_with(status));
    serde_json::from_str(responses.nth(nth).unwrap()[0]).unwrap()
}

#[test]
#[ignore = "needs the lab"]
fn routes_take_a_vm_through_its_life_with_cloud_hypervisors_status_codes() {
    let session = Amd.succeed(&with_api(
        "--kernel /lab/run/vmlinux --cpus boot=2 --serial file=console --disk path=/lab/run/vmlinux,readonly=on -- sh -c 'echo; exec sleep 1000'",
        r#"read -r _ < output; stat -c mode=%a api.sock
           api GET vmm.ping; api GET vm.info; api GET vm.counters; api PUT vm.nmi
           wait_for grep 'NMI received' console
           api PUT vm.resume; api PUT vm.snapshot '{"destination_url": "file://saved"}'
           api PUT vm.pause; api PUT vm.pause; api GET vm.info
           api PUT vm.snapshot '{"destination_url": "ftp://saved"}'; api PUT vm.snapshot '{'
           api PUT vm.restore '{"source_url": "file://saved"}'
           api PUT vm.resume; api GET vm.pause; api GET vm.nothing
           api PUT vm.shutdown; api GET vm.info; api PUT vm.shutdown; api PUT vmm.shutdown
           wait $vmm && ! test -e api.sock"#,
    ));
    for (route, statuses) in [
        ("mode", &[600][..]),
        ("vmm.ping", &[200]),
        ("vm.info", &[200; 3]),
        ("vm.counters", &[200]),
        ("vm.nmi", &[204]),
        ("vm.pause", &[204, 405, 400]),
        ("vm.resume", &[405, 204]),
        ("vm.snapshot", &[405, 400, 400]),
        ("vm.restore", &[404]),
        ("vm.nothing", &[404]),
        ("vm.shutdown", &[204, 405]),
        ("vmm.shutdown", &[204]),
    ] {
        assert_eq!(session.figures(route), statuses, "{route}");
    }
    let states = [0, 1, 2].map(|nth| body(&session, "vm.info", nth)["state"].clone());
    assert_eq!(states, ["Running", "Paused", "Shutdown"]);
    assert_eq!(body(&session, "vm.info", 0)["config"]["cpus"]["boot_vcpus"], 2);
    assert_eq!(body(&session, "vmm.ping", 0)["version"], env!("CARGO_PKG_VERSION"));
    assert_eq!(body(&session, "vm.counters", 0)["_disk0"]["write_ops"], 0);
}

#[test]
#[ignore = "needs the lab"]
fn stalled_and_oversized_requests_are_refused_while_others_are_served() {
    let session = Amd.succeed(&with_api(
        "",
        "api PUT vm.pause x -H 'Content-Length: 9' & stalled=$!
         usleep 500000; api PUT vm.resume x -H 'Content-Length: 70000'; api GET vm.info; api GET vmm.ping
         wait $stalled; ! vmm-passthrough --api-socket api.sock",
    ));
    let statuses: Vec<_> = session.stdout.lines().filter(|line| line.starts_with("vm")).collect();
    assert_eq!(statuses, ["vm.resume=413", "vm.info=404", "vmm.ping=200", "vm.pause=408"]);
    assert!(session.stderr.contains("Address already in use"));
}

#[test]
#[ignore = "needs the lab"]
fn pmu_mode_of_a_running_vm_changes_and_the_metrics_show_it() {
    let session = Shim.succeed(&with_api(
        "--kernel /lab/run/sample_forever --memory size=64M --pmu mode=deferred",
        r#"read -r _ < output; api PUT vm.pmu '{"mode": "direct"}'; api PUT vm.pmu '{"mode": "off"}'
           api PUT vm.pmu '{"mode": "software"}'; wait_for_pmis 1 direct; api PUT vm.pause; api GET vm.pmu; api GET /metrics"#,
    ));
    assert_eq!(session.figures("vm.pmu"), [204, 409, 409, 200]);
    let pmu = body(&session, "vm.pmu=200", 0);
    assert_eq!(pmu["mode"], "direct");
    for route in ["trapped", "direct"] {
        let pmis = pmu["statistics"]["pmis"][route].as_u64().unwrap();
        assert!(
            pmis > 0
                && session
                    .stdout
                    .contains(&format!("\nvmm_pmis_total{{route=\"{route}\"}} {pmis}\n"))
        );
    }
    assert!(session.stdout.contains("\nvmm_pmu_mode{mode=\"direct\"} 1\n"));
}

#[test]
#[ignore = "needs the lab"]
fn every_thread_has_a_seccomp_filter_unless_that_is_turned_off() {
    for (option, mode) in [("", 2), ("--seccomp false", 0)] {
        let threads = Amd.succeed(&with_api(
            &format!("--kernel /lab/run/vmlinux --cpus boot=2 --rng {option} -- sh -c 'echo; exec sleep 1000'"),
            r"read -r _ < output
              for thread in /proc/$vmm/task/*; do
                  grep -q kvm- $thread/comm || sed -n 's/^Seccomp:\t/mode=/p' $thread/status
              done",
        ));
        assert_eq!(threads.figures("mode"), [mode; 4]);
    }
}
