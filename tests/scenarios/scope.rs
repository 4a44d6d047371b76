//! Domain scope: the host's work on a vCPU's thread counts for the guest.

use crate::harness::Host::{Shim, TwoCpus};

#[test]
#[ignore = "needs the lab"]
pub fn io_costs_far_more_in_domain_scope_and_computing_nearly_the_same() {
    let [guest, domain] = ["guest", "domain"].map(|scope| {
        Shim.succeed(&format!(
            "head -c 4194304 /dev/zero > /tmp/{scope}; vmm --pmu mode=direct,scope={scope} --disk /tmp/{scope} -- ./io_or_compute"
        ))
    });
    assert!(guest.figure("io") < 10_000 && domain.figure("io") > 100 * guest.figure("io"));
    // The host copies no more than 8 bytes in a tick.
    assert!(domain.figure("disk") > guest.figure("disk") + (4 << 20) / 8);
    let (alone, with_host) = (guest.figure("compute"), domain.figure("compute"));
    assert!(alone >= 2_000_000 && with_host.abs_diff(alone) < alone / 100);
}

#[test]
#[ignore = "needs the lab"]
pub fn counts_and_pmis_follow_the_vcpus_thread_and_no_other() {
    for mode in ["deferred", "direct", "trusted"] {
        let pmis = Shim.selftest(&format!("{mode}/domain/")).figure("reinjected");
        assert!(pmis >= 40, "too few overflows in the host to prove anything");
    }
    TwoCpus.selftest("direct/domain/handover");
}

#[test]
#[ignore = "needs the lab"]
fn mode_that_switches_at_exits_has_no_domain_scope() {
    for mode in ["emulated", "mediated"] {
        let command = format!("vmm --pmu mode={mode},scope=domain -- true");
        Shim.refuse(&command, "needs the mode deferred, direct or trusted", "scope=guest");
    }
}
