//! The VMM's devices under translation, and the ways in which such a VM ends.

use super::QUIETLY;
use crate::harness::without_kvm;

#[test]
#[ignore = "needs the lab"]
fn guest_has_its_devices_high_memory_input_and_the_hosts_time() {
    let guest = without_kvm(&format!(
        r#"head -c 1000000 "$KERNEL" > disk; truncate -s 1M disk; cp disk before
           echo typed | as_in_container vmm-passthrough run --kernel "$KERNEL" {QUIETLY} --user root \
               --memory size=4G --disk path=disk --rng -- sh -ec '
               cat; cmp /dev/vda before; echo written | dd of=/dev/vda conv=fsync status=none
               head -c 64 /dev/hwrng | wc -c; grep -c "^100000000-13fffffff : System RAM" /proc/iomem
               read_agents_port || echo denied=$?; dmesg | grep -E "WARNING|Call Trace|unchecked MSR" || :
               echo > first; echo now=$(date +%s%3N); echo > last; exit 7'
           echo status=$?; head -n 1 disk; for file in first last; do echo $file=$(date -r $file +%s%3N); done"#
    ));
    assert!(
        guest.stdout.starts_with("typed\n64\n1\ndenied=139\nnow=")
            && guest.stdout.contains("status=7\nwritten\n")
    );
    // The host stamps the files. The clock that QEMU has, of whole seconds, would be behind by up to one,
    // and a loaded host can delay the agent's setting of the clock by some of its time slices.
    assert!(
        (guest.figure("first") - 200..guest.figure("last") + 200).contains(&guest.figure("now"))
    );
}

/// QEMU stops every vCPU at the start of the 129th, by when the first is at its port.
#[test]
#[ignore = "needs the lab"]
fn first_vcpu_does_not_hold_up_the_start_of_the_last() {
    assert_eq!(
        without_kvm("vmm-passthrough --hypervisor qemu --kernel power_off --cpus boot=129").status,
        0
    );
}

#[test]
#[ignore = "needs the lab"]
fn each_bad_end_of_the_guest_is_told_apart() {
    let vmm = format!("vmm {QUIETLY} --serial null");
    without_kvm("vmm-passthrough --hypervisor qemu --kernel triple_fault")
        .refusal("triple-faulted", "--kernel");
    without_kvm(&vmm).refusal("panicked", "");
    without_kvm(&format!("{vmm} --cpus boot=2 -- busybox halt -f"))
        .refusal("halted with interrupts off", "poweroff");
}

#[test]
#[ignore = "needs the lab"]
fn qemu_and_the_vmm_end_together_however_either_is_killed() {
    let kill = |killing: &str| {
        without_kvm(&format!(
            r#"vmm-passthrough {QUIETLY} --kernel spin --serial null -v --log-file log & vmm=$!
               until grep -qs 'is running' log; do kill -0 $vmm || exit; sleep 0.1; done
               qemu=$(grep -ls "^PPid:.$vmm$" /proc/[0-9]*/status | cut -d / -f 3); test -n "$qemu" || exit
               {killing}; wait $vmm; status=$?
               while grep -qs '^State:.[RSD]' /proc/$qemu/status; do sleep 0.1; done; exit $status"#
        ))
    };
    kill("kill -9 $qemu").refusal("QEMU has ended (signal: 9", "let nothing kill it");
    assert_eq!(kill("kill -9 $vmm").status, 137);
    // The pause would let a QEMU that took the signal end the VM first.
    assert_eq!(kill("kill $qemu; sleep 0.5; kill $vmm").status, 143);
}

#[test]
#[ignore = "needs the lab"]
fn code_that_a_device_has_written_is_translated_afresh() {
    assert_eq!(without_kvm(&format!("run {QUIETLY} -- run_reread_code file")).figure("stale"), 0);
}

#[test]
#[ignore = "needs the lab"]
fn command_whose_output_nobody_reads_is_still_stopped_at_its_timeout() {
    let stopped = without_kvm("mkfifo full; run --timeout 1s -- busybox yes 1<> full");
    assert_eq!(stopped.status, 124);
}
