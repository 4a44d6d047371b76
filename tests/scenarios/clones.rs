//! A restored guest has random numbers of its own, and the right time.

use std::collections::BTreeSet;

use crate::harness::Host::Amd;
use crate::harness::{Outcome, run_on, with_api};

/// Waits for a line, and prints a random number and the time.
const GUEST: &str = "echo ready; read -r _; echo random=$(od -An -N8 -tu8 /dev/urandom | tr -d \" \") guest=$(date +%s)";
const SAVE: &str = r#"api PUT vm.pause; api PUT vm.snapshot '{"destination_url": "file://saved"}'; api PUT vmm.shutdown; wait $vmm"#;

/// The host's clock is put forward between restores, as if time had passed.
fn restore_twice(options: &str, until_ready: &str) -> Outcome {
    let commands = with_api(
        "",
        &format!(
            "api PUT vmm.shutdown; wait $vmm; mkfifo input; exec 8<> input; make_initramfs
             vmm-passthrough --api-socket api.sock --memory size=256M {options} < input > output & vmm=$!
             {until_ready}; {SAVE}
             for _ in 1 2; do
                 date -s @$(($(date +%s) + 86400)) > /dev/null; echo before=$(date +%s)
                 echo | vmm-passthrough --restore saved | tr -d '\\r'; echo after=$(date +%s)
             done"
        ),
    );
    // No other scenario may share a machine whose clock has been set.
    let outcome = run_on(&mut Amd.boot(), &commands);
    let [before, guest, after] = ["before", "guest", "after"].map(|name| outcome.figures(name));
    for restore in 0..2 {
        // The guest's clock lags by the moments that its boot and its restore took to set it.
        assert!((before[restore] - 2..=after[restore]).contains(&guest[restore]));
    }
    assert_eq!(BTreeSet::from_iter(outcome.figures("random")).len(), 2);
    outcome
}

#[test]
#[ignore = "needs the lab"]
fn agent_reseeds_a_commands_guest_whose_kernel_has_no_driver() {
    let host = restore_twice(
        &format!("--kernel /lab/run/vmlinux -- sh -c '{GUEST}'"),
        "read -r _ < output",
    );
    assert_eq!(host.stderr, "");
}

pub fn kernel_reseeds_at_a_new_generation_id_and_the_user_is_told_if_it_cannot() {
    let typed = format!("{GUEST}; dmesg | grep -o 'virtual machine for.'; poweroff -f");
    for (kernel, has_driver) in [("vmlinuz-cloud", true), ("vmlinux", false)] {
        let options = format!("--kernel /lab/run/{kernel} --cmdline quiet --initramfs shell.cpio");
        let until_ready = format!("cat >&8 <<'TYPED'\n{typed}\nTYPED\ngrep -q ^ready < output");
        let host = restore_twice(&options, &until_ready);
        assert_eq!(
            host.stdout.matches("virtual machine fork\n").count(),
            2 * usize::from(has_driver)
        );
        assert_eq!(host.stderr.contains("random numbers may repeat"), !has_driver);
    }
}

pub fn busy_guest_does_not_take_the_time_that_has_passed_for_a_lockup() {
    let command = format!(
        "(while :; do :; done) & {GUEST}; sleep 5; echo alarms=$(dmesg | grep -c -e \"soft lockup\" -e \"rcu.*stall\")"
    );
    let host = restore_twice(
        &format!("--kernel /lab/run/vmlinuz-cloud -- sh -c '{command}'"),
        "read -r _ < output",
    );
    assert_eq!(host.figures("alarms"), [0, 0]);
}
