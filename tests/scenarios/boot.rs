//! Kernels, CPUs and memory.

use crate::harness::Host::{Amd, Shim};

const TOPOLOGY: &str = "sh -c 'cd /sys/devices/system/cpu; cat cpu?/topology/core_id cpu0/topology/package_cpus_list; \
                        dmesg | grep -ciE \"x2apic enabled\"; ! dmesg | grep -E \"WARNING|Firmware Bug|ACPI.*Error\"'";

#[test]
#[ignore = "needs the lab"]
fn elf_kernel_boots_three_vcpus_as_three_cores_with_x2apic() {
    for host in [Amd, Shim] {
        assert_eq!(
            host.succeed(&format!("vmm --cpus boot=3 -- {TOPOLOGY}")).stdout,
            "0\n1\n2\n0-2\n1\n"
        );
    }
}

#[test]
#[ignore = "needs the lab"]
fn debians_cloud_kernel_boots_and_runs_a_command() {
    let guest = Amd
        .succeed("vmm-passthrough --kernel vmlinuz-cloud --cpus boot=2 -- sh -c 'uname -r; nproc'");
    assert!(guest.stdout.ends_with("-cloud-amd64\n2\n"));
}

#[test]
#[ignore = "needs the lab"]
fn without_a_kernel_the_hosts_own_bzimage_is_used_and_named() {
    let guest = Amd.succeed("vmm-passthrough -- echo booted");
    assert_eq!(guest.stdout, "booted\n");
    assert!(
        guest
            .stderr
            .starts_with("vmm-passthrough: using the host's own kernel, /boot/vmlinuz-6.12")
    );
}

#[test]
#[ignore = "needs the lab"]
fn without_the_hosts_kernel_the_demos_is_used_and_without_both_that_is_said() {
    let hide_boot =
        "mv /boot /away; trap 'mv /away /boot' EXIT; export XDG_CACHE_HOME=$(mktemp -d)";
    Amd.refuse(&format!("{hide_boot}; vmm-passthrough -- true"), "no usable kernel", "--kernel");
    let guest = Amd.succeed(&format!(
        "{hide_boot}; mkdir $XDG_CACHE_HOME/vmm-passthrough; ln -s $PWD/vmlinux $XDG_CACHE_HOME/vmm-passthrough; vmm-passthrough -- true"
    ));
    assert!(guest.stderr.contains("using the demo's kernel"));
}

pub fn memory_continues_above_the_device_gap() {
    let guest = Amd.succeed("vmm --memory size=4GiB -- grep 'System RAM' /proc/iomem");
    assert!(
        guest.stdout.contains("00100000-bfffffff") && guest.stdout.contains("100000000-13fffffff")
    );
}

pub fn least_memory_that_is_accepted_does_boot() {
    let refusal = Amd.refuse(
        "vmm --memory size=16M -- perf --version",
        "too little memory",
        "--memory size=",
    );
    let needed = refusal.stderr.split("needs ").nth(1).unwrap().split(' ').next().unwrap();
    assert!(
        Amd.succeed(&format!("vmm --memory size={needed}M -- perf --version"))
            .stdout
            .starts_with("perf version")
    );
}
