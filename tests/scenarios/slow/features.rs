//! The PMU of a current server in every mode, on both series, and on machines that vary as real ones do.

use lab::build::Series;
use lab::{Config, Machine};

use crate::features::check_against_bare_host;
use crate::harness::Host::{LikeHardware, Sapphire};
use crate::harness::run_on;

const IN_EACH_MODE: [&str; 4] = [
    "--pmu mode=mediated,pebs=on",
    "--pmu mode=deferred,pebs=on",
    "--pmu mode=direct,pebs=on",
    "--pmu mode=trusted,pebs=on",
];

#[test]
#[ignore = "needs the lab"]
fn perf_finds_the_same_in_every_mode() {
    check_against_bare_host(&mut Sapphire.boot(), &IN_EACH_MODE);
}

#[test]
#[ignore = "needs the lab"]
fn perf_finds_the_same_on_linux_7() {
    let config = Config { linux: Series::Linux7, guest_linux: Series::Linux7, ..Sapphire.config() };
    check_against_bare_host(&mut Machine::boot(&config).unwrap(), &IN_EACH_MODE[..3]);
}

/// This checks the model's PEBS under EPT with a hypervisor that others wrote.
#[test]
#[ignore = "needs the lab"]
fn stock_kvm_gives_its_own_pebs() {
    let mut machine = Machine::boot(&Config { stock: true, ..Sapphire.config() }).unwrap();
    // KVM hides adaptive records, and Linux then allows PEBS for only a few events, such as stores.
    let guest = run_on(
        &mut machine,
        "vmm --pmu mode=emulated --copy walk_memory --copy /usr/bin/perf --copy-out stores.data -- \
         perf record -q -o stores.data --no-buildid --no-bpf-event -e r82d0:upp -c 1009 ./walk_memory &&
         perf script -i stores.data -F ip,sym | grep -c the_store | sed s/^/samples=/",
    );
    assert!((24..=25).contains(&guest.figure("samples")));
}

#[test]
#[ignore = "needs the lab"]
fn selftest_passes_on_hosts_like_hardware() {
    for seed in [1, 10] {
        let config = Config { pmu_shape: "sapphire".into(), ..LikeHardware(seed).config() };
        let command = "echo 1 > /sys/kernel/rcu_expedited; vmm-passthrough selftest";
        let report = run_on(&mut Machine::boot(&config).unwrap(), command);
        assert!(
            report.stdout.ends_with(" 0 failed, 3 skipped\n"),
            "mediated alone lacks domain scope"
        );
    }
}
