//! Virtio devices, and those for kvm-unit-tests.

use crate::harness::Host::Amd;

/// Runs a shell command in Debian's cloud kernel, with its virtio modules.
pub fn in_cloud_guest(options: &str, command: &str) -> String {
    format!(
        "vmm-passthrough --kernel vmlinuz-cloud {options} --copy cloud-modules --copy /bin -- ./load_virtio sh -c '{command}'"
    )
}

#[test]
#[ignore = "needs the lab"]
fn debians_kernel_finds_disks_and_random_numbers() {
    let guest = in_cloud_guest(
        "--disk path=/tmp/source,readonly=on path=/tmp/copy --rng src=/dev/zero",
        "cat /sys/block/vd?/ro /sys/block/vdb/queue/write_cache /sys/block/vdb/serial; echo
         dd if=/dev/vda of=/dev/vdb bs=1M conv=fsync && ! dd if=/dev/zero of=/dev/vda count=1 conv=fsync &&
         head -c 4 /dev/hwrng | od -An -tx1",
    );
    let host = Amd.succeed(&format!(
        "head -c 5000192 /dev/urandom > /tmp/source; truncate -s 5000192 /tmp/copy; {guest} && cmp /tmp/source /tmp/copy && rm /tmp/source /tmp/copy"
    ));
    assert_eq!(host.stdout, "1\n0\nwrite back\n_disk1\n 00 00 00 00\n");
    assert!(!host.stderr.contains("has not set up"));
}

#[test]
#[ignore = "needs the lab"]
fn device_that_the_guest_has_no_driver_for_is_reported() {
    for (left_out, driver) in
        [("virtio_mmio_init", "virtio_mmio"), ("virtio_blk_init", "virtio_blk")]
    {
        let guest = Amd.succeed(&format!(
            "vmm --cmdline initcall_blacklist={left_out} --disk path=vmlinux,readonly=on -- test ! -e /dev/vda"
        ));
        assert!(
            guest.stderr.contains(&format!("has not set up _disk0: its kernel needs {driver},"))
        );
    }
}

#[test]
#[ignore = "needs the lab"]
fn debians_kernel_sends_and_receives_through_a_tap() {
    let guest = in_cloud_guest(
        "--net tap=tap0,mac=02:00:00:00:00:07 --copy /tmp/www --copy /lab/run/wait_for",
        "cat /sys/class/net/eth0/address; ip addr add 10.0.0.2/24 dev eth0; ip link set eth0 up
         wget -q -O - http://10.0.0.1/data | cmp - /tmp/www/data && nc 10.0.0.1 81 -e cat /tmp/www/data &&
         /lab/run/wait_for wget -O - http://10.0.0.1/ended",
    );
    let host = Amd.succeed(&format!(
        "tunctl -t tap0 > /dev/null; ip addr add 10.0.0.1/24 dev tap0; ip link set tap0 up
         mkdir /tmp/www; head -c 1000000 /dev/urandom > /tmp/www/data
         httpd -f -h /tmp/www & server=$!
         trap 'kill $server; tunctl -d tap0 > /dev/null; rm -r /tmp/www' EXIT
         (trap 'touch /tmp/www/ended' EXIT; nc -l -p 81 -e dd of=/tmp/www/sent status=none) & receiver=$!
         {guest} && wait $receiver && cmp /tmp/www/data /tmp/www/sent"
    ));
    assert_eq!(host.stdout, "02:00:00:00:00:07\n");
}

#[test]
#[ignore = "needs the lab"]
fn device_that_cannot_be_had_is_refused_before_the_boot() {
    for (options, cause, next_step) in [
        ("--disk path=absent", "No such file", "a raw image"),
        ("--disk path=/dev/null", "neither a file nor a block device", "a raw image"),
        ("--disk path=/tmp/qcow", "qcow2", "qemu-img convert"),
        ("--disk path=/tmp/raw path=/tmp/raw,readonly=on", "another VM has it", "readonly=on"),
        ("--net tap=lo", "cannot use the tap", "ip tuntap add"),
        ("--rng src=absent", "No such file", "/dev/urandom"),
        ("$(seq 20 | sed 's/.*/--disk raw/')", "more than 19 virtio devices", "fewer --disk"),
    ] {
        Amd.refuse(
            &format!(r"printf 'QFI\373' > /tmp/qcow; touch /tmp/raw; vmm {options} -- true"),
            cause,
            next_step,
        );
    }
}

#[test]
#[ignore = "needs the lab"]
fn multiboot_kernel_gets_its_information_and_sets_the_status() {
    let boot = "vmm-passthrough --kernel multiboot --cmdline 'a b' --cpus boot=2 --memory size=64M";
    let guest = Amd.run(&format!("{boot} --test-devices"));
    let lines = [
        "multiboot a b",
        "2badb002",
        "00020000",
        "0000fc00",
        "04000000",
        "00000002",
        "00000000",
        "ffffffff",
    ];
    assert_eq!((guest.stdout.as_str(), guest.status), (lines.join("\n").as_str(), 21 << 1 | 1));

    let without = Amd.refuse(boot, "halted with interrupts off", "poweroff");
    assert!(without.stdout.ends_with(&"\nffffffff".repeat(4)));
}
