//! `vmm-passthrough doctor`, and who holds the PMU.

use serde_json::{Value, json};

use crate::harness::Host::{Amd, Exclusive, Shim, Stock};

const MODES: [&str; 6] = ["off", "emulated", "mediated", "deferred", "direct", "trusted"];
const DOCTOR: &str = "vmm-passthrough doctor --json";

fn available_modes(report: &Value) -> Vec<&str> {
    MODES.into_iter().filter(|&mode| report["modes"][mode]["available"] == true).collect()
}

#[test]
#[ignore = "needs the lab"]
fn each_host_reports_its_modes_and_the_fix_for_the_rest() {
    let shim = Shim.succeed(DOCTOR).json();
    assert_eq!(available_modes(&shim), MODES);
    assert_eq!(shim["lbr"], true);
    assert_eq!(
        (&shim["cpu"]["perfmon_version"], &shim["shim"]["abi_version"]),
        (&json!(4), &json!(1))
    );
    assert_eq!(shim["pmu_holder"]["kind"], "shared");
    assert_eq!(Exclusive.succeed(DOCTOR).json()["pmu_holder"]["kind"], "nobody");

    let stock = Stock.succeed(DOCTOR).json();
    assert_eq!((available_modes(&stock), &stock["shim"]), (vec!["off", "emulated"], &Value::Null));
    assert!(stock["modes"]["direct"]["fix"].as_str().unwrap().contains("install the shim"));

    assert_eq!(available_modes(&Amd.succeed(DOCTOR).json()), ["off"]);
    assert!(
        Amd.succeed("vmm-passthrough doctor")
            .stdout
            .contains("direct    not available: KVM has no PMU to give")
    );
}

#[test]
#[ignore = "needs the lab"]
fn host_without_kvm_still_gets_a_report() {
    let report = Amd
        .succeed(&format!("mv /dev/kvm /dev/away; trap 'mv /dev/away /dev/kvm' EXIT; {DOCTOR}"))
        .json();
    assert!(available_modes(&report).is_empty());
    assert!(report["kvm"]["fix"].as_str().unwrap().contains("modprobe"));
}

#[test]
#[ignore = "needs the lab"]
fn host_process_that_holds_the_pmu_is_named() {
    let holder = &Exclusive.succeed(&format!("perf stat -o /dev/null -e cycles {DOCTOR}")).json()["pmu_holder"];
    assert_eq!(
        (&holder["kind"], &holder["processes"][0]["name"]),
        (&json!("host_perf"), &json!("perf"))
    );
}

#[test]
#[ignore = "needs the lab"]
fn without_sharing_a_passthrough_vm_holds_the_pmu_until_it_ends() {
    let outcome = Exclusive.succeed(&format!(
        "vmm --pmu-passthrough -- sleep 1000 & ./wait_for sh -c \"ls -l /proc/$!/fd | grep vpmu-stats\"
         ./branch_loop; vmm --pmu mode=emulated -- true; {DOCTOR} > held.json
         kill $!; wait; ./branch_loop; cat held.json"
    ));
    assert!(outcome.stderr.contains("perf_event_open: Device or resource busy"));
    assert!(outcome.stderr.contains("cannot emulate a PMU: VMs with passthrough hold the PMU"));
    assert_eq!(outcome.json()["pmu_holder"]["processes"][0]["name"], "vmm-passthrough");
    assert_eq!(outcome.figure("samples"), 1000);
}
