//! Hosts that are set up otherwise than the lab's.

use crate::harness::Host::{Amd, Stock};
use crate::harness::{AS_NOBODY, with_api};

#[test]
#[ignore = "needs the lab"]
fn ubuntus_perf_wrapper_gives_the_guest_the_perf_of_the_hosts_kernel() {
    let wrapper = "cd $(mktemp -d); cp /lab/run/pick_by_kernel perf";
    Amd.refuse(
        &format!("{wrapper}; vmm -- ./perf"),
        "install the package linux-tools-6.",
        "runs on this host",
    );
    let guest = Amd.succeed(&format!(
        "{wrapper}; tools=/usr/lib/linux-tools; trap 'rm -r $tools' EXIT
         mkdir -p $tools/$(uname -r); ln -s /usr/bin/perf $tools/$(uname -r)
         vmm -- ./perf --version && vmm --copy . -- sh -c './perf --version'"
    ));
    assert_eq!(guest.stdout.matches("perf version").count(), 2);
}

#[test]
#[ignore = "needs the lab"]
fn kernel_or_initramfs_that_only_root_can_read_is_explained() {
    for (closed, options, cause, next_step) in [
        ("/boot/vmlinuz-*", "", "has mode 0600", "--kernel kernel"),
        ("/boot", "", "a folder on the way", "sudo install"),
        ("spin", "--initramfs spin", "has mode 0600", "--initramfs initramfs"),
    ] {
        let command = format!(
            "trap \"chmod 600 /dev/kvm; chmod $(stat -c %a {closed}) {closed}\" EXIT
             chmod 666 /dev/kvm; chmod 600 {closed}; export XDG_CACHE_HOME=/absent
             {AS_NOBODY} /lab/bin/vmm-passthrough -- {options} -- true"
        );
        Amd.refuse(&command, cause, next_step);
    }
}

/// Sixteen vCPUs are to this limit as 254 are to the usual 1,024.
#[test]
#[ignore = "needs the lab"]
fn profile_of_many_vcpus_is_not_held_to_the_soft_limit_on_open_files() {
    let profile = "cd $(mktemp -d); vmm-passthrough --kernel /lab/run/multiboot --test-devices --cpus boot=16 --profile profile";
    let guest = Amd.run(&format!("ulimit -Sn 64; {profile}"));
    assert_eq!((guest.status, guest.stderr.as_str()), (21 << 1 | 1, ""));
    Amd.refuse(&format!("ulimit -n 64; {profile}"), "open files", "ulimit");
}

#[test]
#[ignore = "needs the lab"]
fn kvm_of_linux_5_14_emulates_a_pmu_and_saves_and_restores_it() {
    let session = Stock.succeed(&with_api(
        "",
        r#"api PUT vmm.shutdown; wait $vmm; mkfifo input; exec 8<> input
           as_old_kvm vmm-passthrough --api-socket api.sock --kernel /lab/run/hold_counter --memory size=64M \
               --test-devices --pmu mode=emulated < input > output & vmm=$!
           read -r _ < output; api PUT vm.pause; api PUT vm.snapshot '{"destination_url": "file://saved"}'
           api PUT vmm.shutdown; wait $vmm
           echo | as_old_kvm vmm-passthrough --restore source_url=file://saved; echo status=$?"#,
    ));
    assert_eq!(session.figure("status"), 21 << 1 | 1);
}
