//! Snapshots, and the PMU in them.

use crate::harness::Host::{Amd, IceLake, Shim, Skidding};
use crate::harness::{by_pmu, by_vendor, lbr_depth, with_api};

pub const SAVE: &str =
    r#"api PUT vm.pause; api PUT vm.snapshot '{"destination_url": "file://saved"}'"#;
pub const QUIT: &str = "api PUT vmm.shutdown; wait $vmm";
const RESTORE: &str = "vmm-passthrough --restore source_url=file://saved";

#[test]
#[ignore = "needs the lab"]
fn guest_goes_on_with_its_input_its_disk_and_its_results_in_another_vmm() {
    let guest = "echo before > /dev/vda; echo; read -r word; taskset 2 head -n 1 /dev/vda; \
                 dd if=/dev/vda count=1 iflag=direct status=none | head -n 1; sleep 1; echo $word > result; exit 7";
    let session = Amd.succeed(&with_api(
        "",
        &format!(
            r#"{QUIT}; truncate -s 1M disk; mkfifo input; exec 8<> input
               vmm-passthrough --api-socket api.sock --kernel /lab/run/vmlinuz-cloud --cpus boot=2 --memory size=384M --disk disk \
                   --copy /lab/run/cloud-modules --copy /bin --copy-out result -- load_virtio sh -c '{guest}' < input > output & vmm=$!
               read -r _ < output; {SAVE}; {QUIT}
               echo after | {RESTORE}; echo status=$?; cat result
               start_vmm; api PUT vm.restore '{{"source_url": "file://absent"}}'; api PUT vm.restore '{{"source_url": "file://saved"}}'
               api GET vm.info | grep -o Paused && api PUT vm.resume && wait $vmm; echo status=$?"#
        ),
    ));
    assert!(session.stdout.contains("\nbefore\nbefore\nstatus=7\nafter\n"));
    assert!(session.stdout.ends_with("\nPaused\nvm.resume=204\nstatus=7\n"));
    assert_eq!(session.figures("vm.restore"), [400, 204]);
}

#[test]
#[ignore = "needs the lab"]
fn full_disk_loses_no_earlier_snapshot_and_a_damaged_one_is_refused() {
    let session = Amd.succeed(&with_api(
        "",
        &format!(
            r#"{QUIT}; mkfifo input; exec 8<> input
               vmm-passthrough --api-socket api.sock --kernel /lab/run/vmlinux --memory size=128M \
                   -- sh -c 'echo; read -r _; echo whole' < input > output & vmm=$!
               mkdir saved; mount -t tmpfs tmpfs saved; read -r _ < output; {SAVE}
               mount -o remount,size=$(($(stat -c %s saved/vm.snapshot) + 1000000)) saved
               api PUT vm.snapshot '{{"destination_url": "file://saved"}}'; {QUIT}; ls -A saved; {RESTORE}; echo status=$?
               {RESTORE} --memory size=512M; echo status=$?
               printf '\252\125' | dd of=saved/vm.snapshot bs=1 seek=3000000 conv=notrunc status=none; {RESTORE}; echo status=$?
               truncate -s 100 saved/vm.snapshot; {RESTORE}; echo status=$?; umount saved"#
        ),
    ));
    assert_eq!(
        (session.figures("vm.snapshot"), session.figures("status")),
        (vec![204, 500], vec![0, 125, 125, 125])
    );
    assert!(
        session.stdout.contains("No space left on device")
            && session.stdout.contains("=204\nvm.snapshot\nwhole\n")
    );
    assert!(session.stderr.contains("keeps its vCPUs"));
    assert!(
        session.stderr.contains("the checksum of its memory is wrong")
            && session.stderr.contains("it ends early")
    );
}

/// The TSCs must be over a second old, or KVM would take them all for a new vCPU's.
#[test]
#[ignore = "needs the lab"]
fn restored_vcpus_have_the_same_tsc() {
    let session = Amd.succeed(&with_api(
        "--kernel /lab/run/spin --memory size=64M --cpus boot=3 --serial null",
        &format!(
            "api GET vm.info > /dev/null; sleep 1.2; {SAVE}; {QUIT}
             start_vmm --restore source_url=file://saved; api GET vm.info > /dev/null
             cat /sys/kernel/debug/kvm/$vmm-*/vcpu*/tsc-offset > offsets
             echo vcpus=$(wc -l < offsets) offsets=$(sort -u offsets | wc -l)"
        ),
    ));
    assert_eq!([session.figure("vcpus"), session.figure("offsets")], [3, 1]);
}

/// The guest spends half of its time in its PMI handler.
///
/// KVM's emulation drops a frozen branch stack if the vCPU is preempted, in `intel_pmu_cleanup()`,
/// so that VMM runs at real-time priority.
#[test]
#[ignore = "needs the lab"]
pub fn pmu_in_mid_profile_resumes_with_exact_counts_and_whole_branch_stacks_in_any_mode() {
    // AMD's direct PMIs cannot be watched for.
    let (route, first_mode) = by_vendor(("direct", "direct"), ("trapped", "deferred"));
    let with_lbr = ("on", "lbr", lbr_depth());
    let (key, argument, depth) = by_pmu(with_lbr, ("off", "", 0), with_lbr);
    let session = Shim.succeed(&with_api(
        &format!("--kernel /lab/run/vmlinux --memory size=128M --pmu mode={first_mode},lbr={key} --copy /lab/run/branch_loop \
         -- sh -c 'echo; exec /lab/run/branch_loop 6000000 10000 {argument}'"),
        &format!(
            "put_first $vmm sh -c 'read -r _ < output; wait_for_pmis 10 {route}; api PUT vm.pause'
             {SAVE}; api GET /metrics | sed -n 's/.*route=.{route}.. /before=/p'; {QUIT}
             for mode in direct deferred; do {RESTORE} --pmu mode=$mode || exit; done
             put_first $$ {RESTORE} --pmu mode=emulated || exit
             ! {RESTORE} --pmu mode=off"
        ),
    ));
    assert!((10..590).contains(&session.figure("before")), "it was not in the middle");
    assert_eq!(session.samples_at_loop(), [600; 3]);
    for (name, expected) in [("count", 6_000_001), ("foreign", 0)] {
        assert_eq!(session.figures(name), [expected; 3], "{name}");
    }
    // AMD's records stand still under emulation.
    let restores_with_records = by_vendor(3, 2);
    assert_eq!(
        session.figures("depth")[..restores_with_records],
        vec![depth; restores_with_records]
    );
    assert!(session.stderr.contains(if key == "on" {
        "its PMU is off"
    } else {
        "cannot gain or lose its PMU"
    }));
}

#[test]
#[ignore = "needs the lab"]
pub fn pmu_interrupt_that_is_on_its_way_or_in_service_shows_in_kvms_own_state() {
    for mode in ["deferred", "direct"] {
        let seen = Skidding(2500).succeed(&format!("./stress {mode} show-pmi"));
        let masked = by_vendor(1, 0);
        assert_eq!(
            seen.stdout,
            format!(
                "on its way: masked={masked} pending=1 blocked=0\nin service: masked={masked} pending=0 blocked=1\n"
            )
        );
    }
}

/// It is of the kernel `hold_counter`, saved on the Ice Lake machine. It must never be made anew.
#[test]
#[ignore = "needs the lab"]
fn stored_snapshot_of_version_1_resumes_but_not_with_fewer_counters() {
    let restore = format!(
        "cd $(mktemp -d); mkdir saved; cp /lab/run/version-1 saved/vm.snapshot; echo | {RESTORE}"
    );
    assert_eq!(IceLake.run(&restore).status, 21 << 1 | 1);
    Shim.refuse(&restore, "the guest has 8 general and 3 fixed counters, and would get 4", "host");
}
