//! Which hypervisor a guest gets, and what is refused.

use crate::harness::Host::Amd;
use crate::harness::without_kvm;

#[test]
#[ignore = "needs the lab"]
fn options_that_need_kvm_are_refused_by_name_and_never_fall_back() {
    for option in [
        "--pmu-passthrough",
        "--pmu mode=emulated",
        "--pmu lbr=on",
        "--pmu scope=domain",
        "--api-socket api",
        "--restore source_url=file:///saved",
        "--stats stats",
        "--energy",
        "--test-devices",
    ] {
        let name =
            if option.starts_with("--pmu ") { option } else { option.split(' ').next().unwrap() };
        without_kvm(&format!("vmm --hypervisor QEMU {option}"))
            .refusal(&format!("{name} needs KVM"), "leave");
    }
    without_kvm("vmm --pmu mode=software,deny=branches").refusal("deny= needs KVM", "leave");
    without_kvm("vmm --pmu mode=software --hypervisor kvm")
        .refusal("--hypervisor kvm needs", "leave");
    without_kvm("vmm --hypervisor qemu --profile p,delegation=full")
        .refusal("delegation=full", "leave");
    without_kvm("vmm-passthrough --hypervisor qemu --kernel multiboot")
        .refusal("Multiboot", "bzImage");
    for option in ["--hypervisor kvm", "--pmu-passthrough", "--stats stats"] {
        let refused = without_kvm(&format!("vmm {option} -- true"));
        assert!(refused.status == 125 && !refused.stderr.contains("QEMU"));
    }
}

#[test]
#[ignore = "needs the lab"]
fn qemu_that_is_old_absent_or_broken_is_named_with_the_way_to_get_one() {
    let with = |version: &str, command: &str| {
        without_kvm(&format!(
            r#"printf '#!/bin/sh\ntest "$1" = --version && echo QEMU emulator version {version} && exit\necho no plugins >&2; exit 1' > other
               chmod +x other; export VMM_PASSTHROUGH_QEMU=./other; {command}"#
        ))
    };
    with("10.0.13", "run -- true").refusal("is version 10.0.13", "trixie-backports");
    with("11.1.0", "rm other; run -- true").refusal("No such file", "cargo xtask demo");
    with("11.1.0", "vmm --hypervisor qemu -- true").refusal("no plugins", "built with plugins");

    let old = with("10.0.13", "as_in_container vmm-passthrough doctor --json").json();
    assert!(old["modes"]["software"]["fix"].as_str().unwrap().contains("apt install"));
    let good = without_kvm("as_in_container vmm-passthrough doctor --json").json();
    assert!(good["kvm"]["available"] == false && good["qemu"]["version"].is_string());
    for mode in ["off", "software"] {
        assert!(
            good["modes"][mode]["available"] == true && old["modes"][mode]["available"] == false
        );
    }
}

#[test]
#[ignore = "needs the lab"]
fn where_kvm_has_no_pmu_stat_turns_to_qemu_and_run_does_not() {
    Amd.refuse(
        "vmm-passthrough stat --kernel vmlinux true",
        "no PMU for the guest; and found no qemu",
        "apt install",
    );
    let run = Amd.succeed("vmm-passthrough run --kernel vmlinux --memory size=128M true");
    assert!(run.stderr.contains("the PMU mode is off") && !run.stderr.contains("QEMU"));
}
