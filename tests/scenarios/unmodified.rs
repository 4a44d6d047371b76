//! Programs that others wrote, and that know nothing of the shim.

use lab::Machine;

use crate::harness::Host::{Exclusive, Shim};
use crate::harness::{STRAY_EXITS, exits_per_pmi, run_on};

#[test]
#[ignore = "needs the lab"]
pub fn qemu_gets_passthrough_from_the_hosts_default_mode_and_our_emulated_mode_does_not() {
    let mut config = Shim.config();
    config.software.push(lab::build::Software::Qemu);
    let mut machine = Machine::boot(&config).unwrap();

    let qemu = run_on(&mut machine, "load-kvm vpmu_default_mode=direct && ./run_qemu");
    assert_eq!(qemu.status, 0);
    assert_eq!((qemu.figure("count"), qemu.samples_at_loop()), (100_001, vec![1000]));
    let least = 1000 * exits_per_pmi("direct");
    assert!((least..least + STRAY_EXITS).contains(&qemu.figure("exits")));
    let ours = run_on(&mut machine, "vmm --pmu mode=emulated -- ./branch_loop");
    assert!(ours.status == 0 && ours.figure("exits") >= 1000 * exits_per_pmi("emulated"));
}

/// Passthrough has no nested guests, and emulation needs host perf, which an exclusive shim locks out.
#[test]
#[ignore = "needs the lab"]
pub fn qemu_that_shows_nested_virtualization_leaves_the_pmu_to_perf_and_so_still_counts() {
    let mut config = Exclusive.config();
    config.software.push(lab::build::Software::Qemu);
    let qemu = run_on(
        &mut Machine::boot(&config).unwrap(),
        "load-kvm vpmu_default_mode=direct && ./run_qemu host && dmesg | grep 'with nested'",
    );
    assert_eq!(
        (qemu.status, qemu.figure("count"), qemu.samples_at_loop()),
        (0, 100_001, vec![1000])
    );
}
