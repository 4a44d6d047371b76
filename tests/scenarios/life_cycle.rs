//! VMs that the API creates, boots, reboots and deletes.

use serde_json::{Value, json};

use crate::api::body;
use crate::harness::Host::{Amd, Exclusive};
use crate::harness::{Outcome, with_api};

/// A VM of the lab's kernel that runs a shell command. `make_initramfs` must have run.
fn linux_vm(command: &str) -> Value {
    let mounts = "/bin/busybox --install -s /bin; mount -t devtmpfs dev /dev";
    let cmdline = format!(r#"quiet rdinit=/bin/busybox -- sh -c "{mounts}; {command}""#);
    json!({
        "cpus": {"boot_vcpus": 2, "max_vcpus": 2},
        "memory": {"size": 128 << 20},
        "payload": {"kernel": "/lab/run/vmlinux", "initramfs": "shell.cpio", "cmdline": cmdline},
        "disks": [{"path": "disk", "id": "marks", "direct": false}],
        "rng": {"src": "/dev/urandom"},
        "serial": {"mode": "Tty"},
        "console": {"mode": "Off"},
    })
}

const PREPARE: &str = "make_initramfs; truncate -s 1M disk; booted() { while read -r l; do case $l in up*) return; esac; done < output; }";

#[test]
#[ignore = "needs the lab"]
fn vm_goes_through_each_state_and_a_request_in_the_wrong_one_names_it() {
    let config = linux_vm("echo up; sleep 1000");
    let session = Amd.succeed(&with_api(
        "-vv --log-file log",
        &format!(
            r#"{PREPARE}; others() {{ for route in reboot shutdown power-button; do api PUT vm.$route; done; }}
               api PUT vm.boot; others; api PUT vm.delete
               api PUT vm.create '{config}'; api PUT vm.create '{config}'; api GET vm.info; others
               api PUT vm.boot; booted; api PUT vm.boot; api GET vm.info; api GET vm.counters
               api PUT vm.pause; api PUT vm.snapshot '{{"destination_url": "file://saved"}}'; api PUT vm.reboot; booted
               api PUT vm.shutdown; api GET vm.info; others; api PUT vm.boot; booted
               api PUT vm.delete; api GET vm.info
               api PUT vm.restore '{{"source_url": "file://saved"}}'; api PUT vm.reboot; booted
               api PUT vmm.shutdown; wait $vmm && cat log"#
        ),
    ));
    for (route, statuses) in [
        ("vm.create", &[204, 409][..]),
        ("vm.boot", &[404, 204, 405, 204]),
        ("vm.reboot", &[404, 405, 204, 405, 204]),
        ("vm.shutdown", &[404, 405, 204, 405]),
        ("vm.power-button", &[404, 405, 405]),
        ("vm.delete", &[204, 204]),
        ("vm.info", &[200, 200, 200, 404]),
        ("vm.restore", &[204]),
    ] {
        assert_eq!(session.figures(route), statuses, "{route}");
    }
    let states = [0, 1, 2].map(|nth| body(&session, "vm.info", nth)["state"].clone());
    assert_eq!(states, ["Created", "Running", "Shutdown"]);
    assert_eq!(body(&session, "vm.boot=405", 0)[0], "the VM is running");
    assert_eq!(body(&session, "vm.reboot=405", 1)[0], "the VM has been shut down");
    assert_eq!(body(&session, "vm.counters", 0)["marks"]["write_ops"], 0);
    assert_eq!(session.stdout.matches("INFO: the VM is running").count(), 4);
    assert!(session.stdout.contains(r#"DEBUG: PUT "/api/v1/vm.create": Conflict"#));
    // The lab's kernel has no driver for the generation ID.
    assert!(session.stderr.lines().count() == 1 && session.stderr.contains("VMGENID"));
}

#[test]
#[ignore = "needs the lab"]
fn created_guest_may_reboot_itself_and_its_power_off_ends_the_vmm() {
    let config = linux_vm(
        "echo up; grep -q mark /dev/vda && poweroff -f; echo mark > /dev/vda; sync; reboot -f",
    );
    let session = Amd.succeed(&with_api(
        "-v",
        &format!("{PREPARE}; api PUT vm.create '{config}'; api PUT vm.boot; wait $vmm"),
    ));
    let endings = session.stderr.lines().filter_map(|line| line.split_once("shut down: "));
    assert_eq!(Vec::from_iter(endings.map(|(_, ending)| ending)), ["Rebooted", "PoweredOff"]);
}

#[test]
#[ignore = "needs the lab"]
fn boot_that_fails_names_the_field_and_leaves_the_vm_created() {
    let mistakes = [
        ("payload.kernel", json!({"payload": {"kernel": "absent"}})),
        ("payload.initramfs", json!({"payload": {"kernel": "/lab/run/spin", "initramfs": "."}})),
        ("memory.size", json!({"memory": {"size": 1 << 20}})),
        ("disks[1].path", json!({"disks": [{"path": "disk"}, {"path": "disk"}]})),
        ("net[0].tap", json!({"net": [{"tap": "lo"}]})),
        ("rng.src", json!({"rng": {"src": "absent"}})),
        ("serial.file", json!({"serial": {"mode": "File", "file": "absent/log"}})),
        ("serial.socket", json!({"serial": {"mode": "Socket", "socket": "api.sock"}})),
        (
            "cpus.affinity",
            json!({"cpus": {"boot_vcpus": 1, "affinity": [{"vcpu": 0, "host_cpus": [99]}]}}),
        ),
        ("pmu.mode", json!({"pmu": {"mode": "direct"}})),
    ];
    let every_device = json!({
        "disks": [{"path": "disk"}], "net": [{"tap": "spare"}], "serial": {"mode": "Socket", "socket": "console"},
    });
    let mut commands = String::from("touch disk\n");
    for mut config in mistakes.iter().map(|(_, config)| config.clone()).chain([every_device]) {
        config
            .as_object_mut()
            .unwrap()
            .entry("payload")
            .or_insert(json!({"kernel": "/lab/run/spin"}));
        commands += &format!(
            "api PUT vm.create '{config}'; api PUT vm.boot; api GET vm.info; api PUT vm.delete\n"
        );
    }
    let session = Amd.succeed(&with_api("--memory size=64M", &commands));
    for (nth, (field, _)) in mistakes.iter().enumerate() {
        let cause = body(&session, "vm.boot=400", nth)[0].clone();
        assert!(cause.as_str().unwrap().starts_with(&format!("{field}: ")), "{cause}");
        assert_eq!(body(&session, "vm.info", nth)["state"], "Created");
    }
    let last = body(&session, "vm.info", mistakes.len());
    assert_eq!(
        (&last["state"], &last["memory_actual_size"]),
        (&json!("Running"), &json!(64 << 20))
    );
}

pub fn power_button_reaches_debians_kernel_and_a_reboot_runs_the_command_again() {
    let guest = "cd /lab/run/cloud-modules; insmod button.ko; insmod evdev.ko; exec < /dev/input/event0; echo; dd bs=24 count=1 status=none > /tmp/event; od -An -j16 -tu2 /tmp/event";
    let session = Amd.succeed(&with_api(
        &format!("--kernel /lab/run/vmlinuz-cloud --copy /lab/run/cloud-modules --copy /bin -- sh -c '{guest}'"),
        "read -r _ < output; api PUT vm.reboot; read -r _ < output; api PUT vm.power-button
         read -r kind key value _ < output; echo kind=$kind key=$key value=$value; wait $vmm",
    ));
    // These are EV_KEY, KEY_POWER and a press.
    assert_eq!(["kind", "key", "value"].map(|name| session.figure(name)), [1, 116, 1]);
}

#[test]
#[ignore = "needs the lab"]
fn created_guest_gets_the_terminal_which_is_restored_afterwards() {
    let config =
        json!({"payload": {"kernel": "vmlinux", "initramfs": "shell.cpio", "cmdline": "quiet"}});
    let session = Amd.succeed(&format!(
        r"./make_initramfs; (./wait_for test -S api.sock; ./api PUT vm.create '{config}'; ./api PUT vm.boot) > /dev/null &
          ./on_terminal 'expect=guest> ' $'send=\001x' -- vmm-passthrough --api-socket api.sock"
    ));
    assert_eq!(["raw", "restored", "status"].map(|name| session.figure(name)), [1, 1, 0]);
}

#[test]
#[ignore = "needs the lab"]
fn rounds_leave_nothing_behind_and_hand_the_pmu_back_each_time() {
    check_rounds::<3>();
}

/// Creates, boots, shuts down and deletes a VM with passthrough, again and again in one VMM.
pub fn check_rounds<const ROUNDS: usize>() -> Outcome {
    const OWNER_NONE: u64 = 0;
    const OWNER_GUESTS: u64 = 2;
    let config = json!({
        "memory": {"size": 48 << 20},
        "payload": {"kernel": "/lab/run/sample_forever"},
        "disks": [{"path": "/lab/run/spin", "readonly": true}],
        "pmu": {"mode": "direct"},
    });
    // Freed blocks in malloc's caches keep their neighbours apart, so that the heap spreads for
    // hundreds of rounds, as a leak would.
    let uncached = "export GLIBC_TUNABLES=glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0";
    // Otherwise the guest may spin through whole time slices before a request is sent or served.
    let cycle = format!("put_first $vmm cycle_vms $vmm {ROUNDS} '{config}' < output");
    let rounds = with_api("", &cycle);
    let session = Exclusive.succeed(&format!("{uncached}; {rounds}"));
    assert_eq!(session.figures("owner_in_run"), [OWNER_GUESTS; ROUNDS]);
    assert_eq!(session.figures("owner_after"), [OWNER_NONE; ROUNDS]);
    assert_eq!(session.figures("threads"), [1; ROUNDS]);
    let descriptors = session.figures("descriptors");
    assert_eq!(descriptors, [descriptors[0]; ROUNDS]);
    session
}
