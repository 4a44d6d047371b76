//! Each kind of bad input gets one message, with the cause and the next step.

use crate::harness::AS_NOBODY;
use crate::harness::Host::{Amd, Exclusive, Shim, Stock};

#[test]
#[ignore = "needs the lab"]
fn kvm_that_is_absent_or_forbidden() {
    Amd.refuse(
        "mv /dev/kvm /dev/away; trap 'mv /dev/away /dev/kvm' EXIT; vmm -- true",
        "/dev/kvm: No such file",
        "modprobe",
    );
    Amd.refuse(
        &format!("{AS_NOBODY} /lab/bin/vmm-passthrough -- -- true"),
        "/dev/kvm: Permission denied",
        "usermod",
    );
}

#[test]
#[ignore = "needs the lab"]
fn passthrough_on_amd() {
    Amd.refuse("vmm --pmu-passthrough -- true", "KVM has no PMU to give", "--pmu mode=off");
}

#[test]
#[ignore = "needs the lab"]
fn passthrough_without_the_shim() {
    Stock.refuse("vmm --pmu-passthrough -- true", "does not have the shim", "docs/shim.md");
}

#[test]
#[ignore = "needs the lab"]
fn passthrough_while_the_nmi_watchdog_holds_a_counter() {
    let watchdog = "sysctl -qw kernel.nmi_watchdog=1; trap 'sysctl -qw kernel.nmi_watchdog=0' EXIT";
    Exclusive.refuse(
        &format!("{watchdog}; vmm --pmu-passthrough -- true"),
        "NMI watchdog",
        "sysctl kernel.nmi_watchdog=0",
    );
}

#[test]
#[ignore = "needs the lab"]
fn passthrough_while_host_perf_holds_the_pmu() {
    Exclusive.refuse("perf stat -o /dev/null -e cycles vmm-passthrough --kernel vmlinux --pmu-passthrough -- true", "perf event on the host", "doctor");
}

#[test]
#[ignore = "needs the lab"]
fn truncated_kernel() {
    for (kernel, size) in [
        ("vmlinux", 30),
        ("vmlinux", 100),
        ("vmlinux", 3_000_000),
        ("/boot/vmlinuz-*", 1000),
        ("/boot/vmlinuz-*", 1_000_000),
    ] {
        Amd.refuse(
            &format!("head -c {size} {kernel} > cut; vmm-passthrough --kernel cut -- true"),
            "is truncated",
            "again",
        );
    }
}

#[test]
#[ignore = "needs the lab"]
fn wrong_kernel() {
    Amd.succeed("touch empty; [ -p fifo ] || mkfifo fifo");
    for (kernel, cause) in [
        ("/init", "neither a bzImage nor an ELF"),
        ("empty", "neither a bzImage nor an ELF"),
        ("/usr/bin/perf", "ordinary program"),
        ("/bin/busybox", "ordinary program"),
        ("/tmp", "not a regular file"),
        ("fifo", "not a regular file"),
        ("absent", "No such file"),
    ] {
        Amd.refuse(&format!("vmm-passthrough --kernel {kernel} -- true"), cause, "--kernel");
    }
}

#[test]
#[ignore = "needs the lab"]
fn options_that_cannot_be_met() {
    for (options, cause, next_step) in [
        ("--memory size=8M -- true", "too little memory", "--memory size="),
        ("--memory size=512 -- true", "512 bytes", "size=512M"),
        ("--memory size=2T -- true", "more than 1 TiB", "smaller"),
        ("--cpus boot=0 -- true", "0 vCPUs", "1 to 254"),
        ("--cpus 'affinity=[1@[0]]' -- true", "names vCPU 1", "from 0"),
        ("--cpus 'affinity=[0@[99]]' -- true", "cannot pin", "taskset"),
        ("--cmdline $(printf %03000d 0) -- true", "command line takes", "shorter"),
        ("--pmu deny=cycles -- true", "has no PMU", "--pmu-passthrough"),
        ("--initramfs absent", "the initramfs", "cpio"),
        ("--copy absent -- true", "absent", "--copy"),
        ("--copy-out absent/result -- true", "absent", "write to"),
        ("--stats absent/stats.json -- true", "absent", "--stats"),
    ] {
        assert_eq!(Amd.refuse(&format!("vmm {options}"), cause, next_step).status, 125);
    }
    assert_eq!(Amd.refuse("vmm -- absent", "no such executable", "PATH").status, 127);
    Amd.refuse("vmm -- echo lost > /dev/full", "No space left", "make room");
}

#[test]
#[ignore = "needs the lab"]
fn misspelt_option_or_value() {
    for (options, hint) in [
        ("--pmu-passthru", "--pmu-passthrough"),
        ("--pmu mode=drect", "trusted, software or auto"),
        ("--pmu deny=cycels", "cache-misses"),
        ("--pmu lbr=maybe", "use on or off"),
        ("--pmu scope=host", "use guest or domain"),
        ("--pmu mod=direct", "use mode="),
        ("--pmu-passthrough --pmu mode=off", "contradicts"),
        ("--memory size=lots", "512M"),
    ] {
        let refusal = Amd.run(&format!("vmm {options} -- true"));
        assert!(
            refusal.status == 2
                && refusal.stderr.starts_with("error: ")
                && refusal.stderr.contains(hint)
        );
    }
}

#[test]
#[ignore = "needs the lab"]
fn guest_that_panics() {
    Amd.refuse(
        "vmm -- sh -c 'echo c > /proc/sysrq-trigger'",
        "panicked: sysrq triggered crash",
        "--serial tty",
    );
    Amd.refuse("vmm --serial null", "panicked", "--initramfs FILE, a --disk");
    Amd.refuse("vmm --serial off --cmdline reboot=k", "panicked", "--serial tty");
}

#[test]
#[ignore = "needs the lab"]
fn guest_that_triple_faults() {
    Shim.refuse("vmm-passthrough --kernel triple_fault", "triple-faulted", "--kernel");
}

#[test]
#[ignore = "needs the lab"]
fn guest_that_halts_or_powers_off_under_its_command() {
    Amd.refuse("vmm --cpus boot=2 -- halt -f", "halted with interrupts off", "poweroff");
    Amd.refuse("vmm -- poweroff -f", "before the command had ended", "exit by itself");
}
