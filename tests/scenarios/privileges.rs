//! Who may have trusted mode and domain scope.

use crate::harness::Host::Shim;
use crate::harness::{AS_NOBODY, parameter_file, with_parameter};

/// Runs a program as a user who may open `/dev/kvm`, and keeps its status.
fn unprivileged(program: &str, arguments: &str) -> String {
    format!(
        "chmod 666 /dev/kvm; {AS_NOBODY} {program} -- {arguments}; status=$?; chmod 600 /dev/kvm; exit $status"
    )
}

#[test]
#[ignore = "needs the lab"]
pub fn trusted_mode_and_domain_scope_need_cap_sys_rawio() {
    for options in ["mode=trusted", "mode=direct,scope=domain"] {
        let arguments = format!("--kernel sample_forever --pmu {options}");
        Shim.refuse(
            &unprivileged("/lab/bin/vmm-passthrough", &arguments),
            "CAP_SYS_RAWIO",
            "run as root",
        );
    }
    let changes = Shim.succeed(&unprivileged("/lab/run/stress", "deferred change-mode"));
    assert!(changes.stdout.contains("direct: there and back"));
    assert!(changes.stdout.contains("trusted: cannot pass the PMU through: trusted mode and"));
}

#[test]
#[ignore = "needs the lab"]
pub fn trusted_mode_needs_the_administrators_leave_even_for_root() {
    let limited =
        format!("{}; vmm --pmu mode=trusted -- true", with_parameter("max_mode", "direct"));
    Shim.refuse(
        &limited,
        "does not permit",
        &format!("echo trusted > {}", parameter_file("max_mode")),
    );
}

#[test]
#[ignore = "needs the lab"]
fn default_mode_is_trusted_only_for_the_privileged() {
    let with_default = |command: &str| {
        let default = with_parameter("default_mode", "trusted");
        Shim.succeed(&format!("{default}; {command}")).figure("any_thread_accepted")
    };
    assert_eq!(with_default("./ask_for_nothing"), 1);
    assert_eq!(with_default(&unprivileged("/lab/run/ask_for_nothing", "")), 0);
}

#[test]
#[ignore = "needs the lab"]
fn auto_stops_short_of_trusted() {
    let guest = Shim.succeed("vmm --pmu mode=auto -- true");
    assert_eq!(guest.stderr, "vmm-passthrough: the PMU mode is direct\n");
}
