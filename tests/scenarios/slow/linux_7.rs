//! Linux 7: its own mediated vPMU, and what is particular to the shim there.
//!
//! The shim's other scenarios run on it with `LAB_LINUX_7` set.

use std::path::Path;

use lab::build::Series::{Linux6_12, Linux7};
use lab::{Config, Machine, Vendor};
use serde_json::json;

use crate::harness::Host::{self, Shim, ShimOnLinux7, Upstream};
use crate::harness::{run_on, with_api};
use crate::sampling::sample_in_guest;
use crate::snapshots::{QUIT, SAVE};

const HOST: Host = Upstream(Linux7);
const DOCTOR: &str = "vmm-passthrough doctor --json";

#[test]
#[ignore = "needs the lab"]
fn guests_of_both_series_get_the_bare_hosts_counts_and_nothing_says_emulated() {
    for (guest, option) in [(Linux7, "--pmu-passthrough"), (Linux6_12, "--pmu mode=auto")] {
        // Each PMI is also an external interrupt, whose exits the emulator's count leaves out.
        let outcome = sample_in_guest(Upstream(guest), option, 1, 0);
        assert!(outcome.stderr.contains("the PMU mode is mediated, by Linux's own vPMU"));
        let stats = outcome.json();
        assert_eq!(
            [&stats["mode"], &stats["provider"], &stats["pmis"]["emulated"]],
            [&json!("mediated"), &json!("upstream"), &json!(0)]
        );
        for count in [&stats["pmis"]["trapped"], &stats["exits"]["by_reason"]["external_interrupt"]]
        {
            assert!(count.as_u64().unwrap() >= 1000);
        }
    }
}

#[test]
#[ignore = "needs the lab"]
fn doctor_and_the_api_name_the_provider_and_the_mode_cannot_change() {
    let doctor = HOST.succeed(DOCTOR).json();
    let modes = doctor["modes"].as_object().unwrap().iter();
    let available = modes.filter(|(_, mode)| mode["available"] == true).map(|(name, _)| name);
    assert_eq!(available.collect::<Vec<_>>(), ["mediated", "off"]);
    assert_eq!([&doctor["upstream_pmu"], &doctor["shim"]], [&json!("on"), &json!(null)]);

    let session = HOST.succeed(&with_api(
        "--kernel /lab/run/spin --memory size=64M --serial null --pmu mode=mediated",
        r#"api GET vm.info; for mode in mediated emulated direct; do api PUT vm.pmu '{"mode": "'$mode'"}'; done"#,
    ));
    assert!(session.stdout.contains(r#""pmu_provider":"upstream""#));
    assert_eq!(session.figures("vm.pmu"), [204, 409, 409]);
}

#[test]
#[ignore = "needs the lab"]
fn what_only_the_shim_has_is_refused_and_emulation_is_said_to_be_mediated() {
    for keys in ["mode=direct", "mode=mediated,lbr=on", "mode=mediated,scope=domain"] {
        HOST.refuse(&format!("vmm --pmu {keys} -- true"), "it needs the shim", "mode=mediated");
    }
    let notice = &HOST.succeed("vmm --pmu mode=emulated -- true").stderr;
    assert!(notice.contains("mediated, not emulated: kvm_intel has enable_mediated_pmu=1"));
}

#[test]
#[ignore = "needs the lab"]
fn while_it_is_off_the_error_gives_the_parameter_and_emulation_works() {
    let off = "trap load-kvm EXIT; load-kvm enable_mediated_pmu=0";
    let remedy = "modprobe kvm_intel enable_mediated_pmu=1";
    HOST.refuse(&format!("{off}; vmm --pmu-passthrough -- true"), "vPMU is off", remedy);
    let auto = HOST.succeed(&format!("{off}; vmm --pmu mode=auto -- ./branch_loop"));
    assert!(auto.stderr.contains("the PMU mode is emulated, not mediated"));
    assert_eq!([auto.figure("count"), auto.figure("at_loop")], [100_001, 1000]);
}

#[test]
#[ignore = "needs the lab"]
fn host_events_that_make_it_busy_are_named_and_those_that_exclude_guests_are_no_obstacle() {
    let vmm = "vmm-passthrough --kernel vmlinux --pmu-passthrough -- ./branch_loop";
    let beside = |event| format!("perf stat -a -o /dev/null -e {event}");
    let busy = beside("cycles:GH");
    HOST.refuse(&format!("{busy} {vmm}"), "vPMU is busy, as a perf event on the host", ":H");
    assert!(HOST.run(&format!("{busy} ./embed")).stderr.contains("UpstreamIsBusy"));
    let holder = &HOST.succeed(&format!("{busy} {DOCTOR}")).json()["pmu_holder"];
    assert_eq!([&holder["kind"], &holder["processes"][0]["name"]], ["host_perf", "perf"]);

    let watchdog = "/proc/sys/kernel/nmi_watchdog";
    HOST.refuse(
        &format!("trap 'echo 0 > {watchdog}' EXIT; echo 1 > {watchdog}; {vmm}"),
        "NMI watchdog",
        "nmi_watchdog=0",
    );
    let guest = HOST.succeed(&format!("{} {vmm}", beside("cycles:H")));
    assert_eq!([guest.figure("count"), guest.figure("at_loop")], [100_001, 1000]);
}

#[test]
#[ignore = "needs the lab"]
fn embedder_gets_it_through_the_same_calls_and_is_told_what_kvm_does_not_say() {
    assert_eq!(HOST.succeed("./embed").stdout, "samples=100\nmode=mediated direct=0\n");
    let errors = HOST.succeed("./stress mediated miss-upstream");
    let [no_irqchip, busy] = errors.stdout.lines().collect::<Vec<_>>()[..] else { panic!() };
    assert!(no_irqchip.ends_with("no in-kernel irqchip") && busy.contains("vPMU is busy"));
}

/// With Ice Lake's fourth fixed counter hidden, KVM traps GLOBAL_CTRL and RDPMC.
#[test]
#[ignore = "needs the lab"]
fn selftest_is_exact_on_passthrough_that_others_wrote() {
    let config = Config { cpus: 2, pmu_shape: "icelake".into(), ..HOST.config() };
    let command = "echo 1 > /sys/kernel/rcu_expedited; vmm-passthrough selftest mediated/";
    let report = run_on(&mut Machine::boot(&config).unwrap(), command);
    assert!(!report.stdout.contains("\nnear "));
    assert!(report.stdout.ends_with("\n16 passed, 0 failed, 17 skipped\n"));
}

#[test]
#[ignore = "needs the lab"]
fn skylakes_counters_are_exact_but_for_the_one_that_tsx_spoils_of_which_the_user_is_told() {
    let (mut machine, counting) = (HOST.boot(), "vmm-passthrough selftest mediated/counting");
    let spoilt = run_on(&mut machine, &format!("vmm --pmu mode=mediated -- true; {counting}"));
    assert!(spoilt.stderr.contains("fourth counter can be wrong"));
    assert!(spoilt.stdout.ends_with("\n4 passed, 1 failed, 0 skipped\n"));
    let with_aborts = run_on(&mut machine, &format!("./pmu_registers {} 1 && {counting}", 0x10f));
    assert!(with_aborts.stdout.ends_with("\n5 passed, 0 failed, 0 skipped\n"));
}

#[test]
#[ignore = "needs the lab"]
fn guest_of_linux_7_samples_exactly_on_the_shim_of_either_series() {
    for host in [Shim, ShimOnLinux7] {
        let mut machine = Machine::boot(&Config { guest_linux: Linux7, ..host.config() }).unwrap();
        let command = "vmm --pmu mode=direct,lbr=on -- ./branch_loop 60000 100 lbr";
        let guest = run_on(&mut machine, command);
        let names = ["count", "at_loop", "depth", "foreign"];
        assert_eq!(names.map(|name| guest.figure(name)), [60_001, 600, 32, 0]);
    }
}

#[test]
#[ignore = "needs the lab"]
fn shim_stands_aside_for_upstream_and_the_administrators_filter_still_holds() {
    let on = "trap load-kvm EXIT; load-kvm enable_mediated_pmu=1 vpmu_deny=0xc0";
    let direct = format!("{on}; vmm --pmu mode=direct -- true");
    ShimOnLinux7.refuse(&direct, "stands aside", "enable_mediated_pmu=0");
    let guest = ShimOnLinux7.succeed(&format!(
        "{on}; vmm --pmu-passthrough --stats stats.json --copy branch_loop --copy read_counter \
         -- sh -c './branch_loop; ./read_counter' && cat stats.json"
    ));
    assert_eq!([guest.figure("count"), guest.figure("instructions")], [100_001, 0]);
    assert_eq!(guest.json()["provider"], "upstream");
}

#[test]
#[ignore = "needs the lab"]
fn profile_names_the_exits_of_both_vendors() {
    let amd = Config { vendor: Vendor::Amd, ..HOST.config() };
    for (config, mode, reason) in
        [(HOST.config(), "mediated", " io_instruction "), (amd, "off", " io ")]
    {
        let command = format!(
            "vmm --pmu mode={mode} --profile out -- ./poll_port 20000 && vmm-passthrough report out"
        );
        let report = run_on(&mut Machine::boot(&config).unwrap(), &command);
        let mut exits = report.stdout.lines().filter(|line| line.contains(reason));
        assert!(exits.any(|line| line.ends_with("poll_the_port")));
    }
}

/// This guest is mostly in its PMIs, so many a pause finds one that KVM has yet to deliver. It never
/// samples again if that is lost.
#[test]
#[ignore = "needs the lab"]
fn pmi_that_is_raised_in_the_moment_of_a_pause_comes_after_the_restore() {
    const ROUNDS: usize = 16;
    let session = HOST.succeed(&with_api(
        "--kernel /lab/run/sample_forever --memory size=48M --pmu-passthrough",
        &format!(
            "read -r _ < output
             for round in $(seq {ROUNDS}); do
                 {SAVE}; {QUIT}; start_vmm --restore source_url=file://saved --pmu-passthrough
                 api PUT vm.resume; wait_for_pmis 2 trapped; usleep $((37 * round))
                 api GET /metrics | sed -n 's/.*route=.trapped.. /pmis=/p'
             done"
        ),
    ));
    assert!(session.least::<ROUNDS>("pmis") > 1);
}

/// Saves a VM in the middle of its sampling, and brings the snapshot out.
fn save_on(machine: &mut Machine, start: &str, folder: &Path) {
    let session = with_api(
        start,
        r#"put_first $vmm sh -c 'read -r _ < output; wait_for_pmis 10; api PUT vm.pause'
           api PUT vm.snapshot '{"destination_url": "file://saved"}'; api PUT vmm.shutdown; wait $vmm
           gzip -1 < saved/vm.snapshot > /lab/run/moved"#,
    );
    let saved = run_on(machine, &session);
    assert!(saved.figure("vm.snapshot") == 204 && !saved.stdout.contains("count="));
    machine.copy_out("moved", folder).unwrap();
}

#[test]
#[ignore = "needs the lab"]
fn snapshot_in_mid_profile_moves_between_the_series_in_both_directions() {
    let guest = "--kernel /lab/run/vmlinux --memory size=128M --pmu-passthrough --copy /lab/run/branch_loop \
                 -- sh -c 'echo; exec /lab/run/branch_loop 6000000 10000'";
    for (from, others) in [(Shim, &[HOST, ShimOnLinux7][..]), (HOST, &[Shim])] {
        let folder = tempfile::tempdir().unwrap();
        save_on(&mut from.boot(), guest, folder.path());
        for to in others {
            let mut config = to.config();
            config.copy.push(folder.path().join("moved"));
            let restored = run_on(
                &mut Machine::boot(&config).unwrap(),
                "mkdir saved; zcat < moved > saved/vm.snapshot
             vmm-passthrough --restore source_url=file://saved --pmu-passthrough",
            );
            assert_eq!([restored.figure("count"), restored.figure("at_loop")], [6_000_001, 600]);
        }
    }
}
