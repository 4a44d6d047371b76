//! The kernel's own tests of KVM's PMU.

use std::time::Duration;

use lab::build::Series::Linux7;
use lab::{Machine, build};

use crate::harness::Host::{self, Shim, ShimOnLinux7, Stock, Upstream};
use crate::harness::{PMU, Pmu, by_vendor, run_on};

/// Runs a selftest, on the shim if there is a `mode`, and returns the lines that tell of skips.
fn kvm_selftest(name: &str, mode: Option<&str>) -> Vec<String> {
    kvm_selftest_on(if mode.is_some() { Shim } else { Stock }, name, mode)
}

fn kvm_selftest_on(host: Host, name: &str, mode: Option<&str>) -> Vec<String> {
    let mut config = host.config();
    config.copy.extend(build::kvm_selftests(&build::Kernel::build(config.linux).unwrap()).unwrap());
    config.timeout = Duration::from_secs(7200);
    let mut machine = Machine::boot(&config).unwrap();
    if matches!(host, Upstream(_)) && by_vendor(true, false) {
        // KVM leaves Skylake's counter 3 to the microcode for TSX, unless transactions abort.
        assert_eq!(run_on(&mut machine, &format!("./pmu_registers {} 1", 0x10f)).status, 0);
    }

    // The tests show their guests all that KVM has, and with VMX the shim would leave them emulated.
    let parameter = mode.map(|mode| format!("vpmu_default_mode={mode}")).unwrap_or_default();
    let test = run_on(&mut machine, &format!("load-kvm nested=0 {parameter} && ./{name}"));
    assert_eq!(test.status, 0);
    let fallbacks = run_on(
        &mut machine,
        "dmesg > log && test -s log && ! grep -E 'no PMU passthrough|stays emulated' log | grep -v 'perfmon v1'",
    );
    assert_eq!((fallbacks.status, fallbacks.stdout.as_str()), (0, ""));
    test.stdout
        .lines()
        .filter(|line| line.contains("SKIP") || line.contains("skipping"))
        .map(str::to_owned)
        .collect()
}

#[test]
#[ignore = "needs the lab"]
fn pmu_counters_test_passes_on_stock_kvm() {
    assert_eq!(kvm_selftest("pmu_counters_test", None), [""; 0]);
}

#[test]
#[ignore = "needs the lab"]
fn pmu_counters_test_passes_on_the_shim() {
    assert_eq!(kvm_selftest("pmu_counters_test", Some("direct")), [""; 0]);
}

#[test]
#[ignore = "needs the lab"]
fn pmu_event_filter_test_passes() {
    for mode in [None, Some("deferred"), Some("direct")] {
        assert_eq!(kvm_selftest("pmu_event_filter_test", mode), [""; 0]);
    }
}

/// The others are for Intel alone.
#[test]
#[ignore = "needs the lab"]
fn pmu_event_filter_test_passes_on_zen() {
    const NAME: &str = "pmu_event_filter_test";
    for pmu in [Pmu::Zen2, Pmu::Zen4] {
        PMU.set(pmu);
        for mode in [None, Some("direct")] {
            assert_eq!(kvm_selftest(NAME, mode), [""; 0]);
        }
    }
    assert_eq!(kvm_selftest_on(Upstream(Linux7), NAME, None), [""; 0]);
    assert_eq!(kvm_selftest_on(ShimOnLinux7, NAME, Some("direct")), [""; 0]);
}

#[test]
#[ignore = "needs the lab"]
fn vmx_pmu_caps_test_passes() {
    for mode in [None, Some("direct")] {
        assert_eq!(kvm_selftest("vmx_pmu_caps_test", mode), [""; 0]);
    }
}

#[test]
#[ignore = "needs the lab"]
fn all_three_of_linux_7_pass_on_its_own_mediated_pmu() {
    for name in ["vmx_pmu_caps_test", "pmu_event_filter_test", "pmu_counters_test"] {
        assert_eq!(kvm_selftest_on(Upstream(Linux7), name, None), [""; 0]);
    }
}

#[test]
#[ignore = "needs the lab"]
fn two_shorter_ones_of_linux_7_pass_on_the_shim() {
    for name in ["vmx_pmu_caps_test", "pmu_event_filter_test"] {
        assert_eq!(kvm_selftest_on(ShimOnLinux7, name, Some("direct")), [""; 0]);
    }
}
