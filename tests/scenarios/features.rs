//! The PMU of a current server: PEBS, top-down metrics, architectural LBR and offcore events.

use std::collections::BTreeSet;

use lab::Machine;
use serde_json::json;

use crate::harness::Host::{Sapphire, Shim};
use crate::harness::{Outcome, PASSTHROUGH_MODES, run_on, with_api};
use crate::snapshots::{QUIT, SAVE};

/// What perf has found out about `walk_memory`.
struct Findings(Outcome);

impl Findings {
    fn of(machine: &mut Machine, prefix: &str) -> Self {
        let outcome = run_on(machine, &format!("{prefix} ./use_features && ./summarize_features"));
        assert_eq!(outcome.status, 0);
        Self(outcome)
    }

    fn instructions(&self) -> BTreeSet<&str> {
        self.0.stdout.lines().filter(|line| line.starts_with("instruction=")).collect()
    }

    /// The samples of memory must be of this instruction, and a period of its accesses apart.
    fn accesses(&self, instruction: &str) -> usize {
        let hex = |word: &str| u64::from_str_radix(word, 16).unwrap();
        let all =
            self.0.stdout.lines().filter_map(|line| line.strip_prefix("access ")?.split_once(' '));
        let [table, end, ip] = ["table", "table_end", instruction].map(|name| self.0.figure(name));
        let addresses = Vec::from_iter(all.filter(|it| hex(it.1) == ip).map(|it| hex(it.0)));
        assert!(addresses.iter().all(|address| (table..end).contains(address)));
        let line = |address: u64| (address - table) / 64;
        // The walk goes down. A counter without precise distribution records the event after its overflow.
        let is_a_period = |pair: &[u64]| {
            (1009..=1010).contains(&((line(pair[0]) + line(end) - line(pair[1])) % line(end)))
        };
        assert!(addresses.windows(2).all(is_a_period), "{addresses:x?}");
        addresses.len()
    }
}

/// Requires that perf finds the same in a guest with each of these options as on the bare host.
pub fn check_against_bare_host(machine: &mut Machine, options: &[&str]) {
    let bare = Findings::of(machine, "");
    assert!(bare.instructions().len() > 30 && bare.0.figures("tenths").len() == 4);
    for options in options {
        let guest = Findings::of(
            machine,
            &format!(
                "vmm {options} --copy walk_memory --copy use_features --copy /usr/bin/perf --copy /bin/mkdir --copy-out seen --"
            ),
        );
        assert_eq!(guest.instructions(), bare.instructions());
        for instruction in ["the_load", "the_store"] {
            assert_eq!(guest.0.figure(instruction), bare.0.figure(instruction));
            // 24,576 accesses make 24 periods and a part.
            let samples = [&guest, &bare].map(|findings| findings.accesses(instruction));
            assert!(samples.iter().all(|count| (24..=25).contains(count)), "{samples:?}");
        }
        let shares = guest.0.figures("tenths").into_iter().zip(bare.0.figures("tenths"));
        assert_eq!(shares.filter(|(guest, bare)| guest.abs_diff(*bare) <= 10).count(), 4);
        // Each of 81,920 loads misses the inner caches, and so do some of the C library's.
        assert!((81_920..90_000).contains(&guest.0.figure("offcore")));
    }
}

#[test]
#[ignore = "needs the lab"]
fn perf_finds_the_bare_hosts_addresses_shares_and_counts() {
    check_against_bare_host(&mut Sapphire.boot(), &["--pmu-passthrough"]);
}

#[test]
#[ignore = "needs the lab"]
fn branch_records_freeze_and_hold_nothing_of_the_host_or_another_vm() {
    Sapphire.selftest("lbr/");
}

#[test]
#[ignore = "needs the lab"]
fn pebs_records_are_whole_filtered_and_hold_nothing_of_the_host() {
    Sapphire.selftest("pebs/");
}

#[test]
#[ignore = "needs the lab"]
fn slots_metrics_and_offcore_registers_are_each_guests_own() {
    Sapphire.selftest("topdown/");
    Sapphire.selftest("offcore/");
}

#[test]
#[ignore = "needs the lab"]
fn bad_ds_area_harms_only_its_guest() {
    for mode in PASSTHROUGH_MODES {
        let outcome = Sapphire.succeed(&format!("./stress {mode} misplace-pebs"));
        let figures = ["refused", "guests_lost", "words_in_host", "neighbours_records"];
        assert_eq!(figures.map(|name| outcome.figure(name)), [1, 2, 0, 4]);
        assert!(outcome.figure("host_samples") >= 8);
    }
}

#[test]
#[ignore = "needs the lab"]
fn host_gets_its_registers_back_and_none_of_the_guests() {
    let outcome = run_on(
        &mut Sapphire.boot(),
        "set -e; for msr in 0x1a6 0x3f2 0x3f6 0x3f7 0x600; do ./pmu_registers $msr 4; done
         for check in pebs/records lbr/other_vm topdown/other_vm offcore/; do
             vmm-passthrough selftest $check > /dev/null; ./pmu_registers
         done",
    );
    for (name, value) in [
        ("pebs_enable", 0),
        ("ds_area", 4),
        ("data_cfg", 4),
        ("extra_regs", 12),
        ("counters", 0),
        ("metrics", 0),
        ("arch_lbr", 0),
    ] {
        assert_eq!(outcome.figures(name), [value; 4], "the host's {name} changed");
    }
}

/// 10,000 records of 32 bytes fill the buffer four times.
///
/// The guest's tick adds exits to a run that it falls in, as it sets the timer again and may switch
/// tasks. So does the host, if it preempts the vCPU and the PMU must be loaded again. The longest run
/// takes a quarter of a tick, so a run's own cost is the least of several in a row.
#[test]
#[ignore = "needs the lab"]
fn pebs_record_costs_no_exit_a_full_buffer_one_and_a_branch_stack_no_more() {
    const RUNS: usize = 5;
    // The output is held back, as the agent and the VMM would preempt a run to pass it on.
    let guest = Sapphire.succeed(&format!(
        r#"vmm --pmu-passthrough --copy branch_loop -- sh -c '
           for arguments in "1000 2000 pebs" "100000 100 pebs" "1000000 100 pebs" "1000 2000 lbr" "20000 100 lbr"; do
               for _ in $(seq {RUNS}); do ./branch_loop $arguments; done
           done > figures; cat figures'"#
    ));
    for (name, values) in
        [("at_loop", [0, 1000, 10_000, 0, 200]), ("depth", [0, 0, 0, 0, 32]), ("foreign", [0; 5])]
    {
        assert_eq!(guest.figures(name), values.map(|value| [value; RUNS]).concat(), "{name}");
    }
    let runs = guest.figures("exits");
    let exits: Vec<_> = runs.chunks(RUNS).map(|runs| runs.iter().min().unwrap()).collect();
    assert_eq!([exits[1] - exits[0], exits[2] - exits[0], exits[4] - exits[3]], [0, 4, 200]);
}

#[test]
#[ignore = "needs the lab"]
fn features_are_kept_by_changes_of_mode_and_by_a_snapshot() {
    let session = Sapphire.succeed(&with_api(
        "--kernel /lab/run/vmlinux --memory size=256M --pmu-passthrough --copy /lab/run/branch_loop --copy /usr/bin/perf \
         -- perf stat --log-fd 1 -x = -e '{slots,topdown-retiring}:u' sh -c 'echo; exec /lab/run/branch_loop 24000000 40000 pebs-lbr'",
        &format!(
            r#"pmis() {{ api GET /metrics | awk '/pmis_total.route/ {{ sum += $2 }} END {{ print sum }}'; }}
               put_first $vmm sh -c 'read -r _ < output; wait_for_pmis 1
                   for mode in mediated trusted deferred; do
                       usleep 400; api PUT vm.pause; api PUT vm.pmu "{{\"mode\": \"$mode\"}}"; api PUT vm.resume
                   done
                   usleep 400; api PUT vm.pause'
               echo before=$(pmis); {SAVE}; {QUIT}
               for mode in direct mediated; do
                   vmm-passthrough --restore source_url=file://saved --pmu mode=$mode |
                       sed -E 's/^([0-9]+)==(slots|topdown-retiring).*/\2=\1/' || exit
               done
               ! vmm-passthrough --restore source_url=file://saved --pmu pebs=off"#
        ),
    ));
    // The buffer holds some 70 records with their stacks.
    assert!((1..8).contains(&session.figure("before")), "it was not in the middle");
    for (name, expected) in [("at_loop", 600), ("depth", 32), ("foreign", 0)] {
        assert_eq!(session.figures(name), [expected; 2], "{name}");
    }
    // In the lab, five of the eight slots of each turn retire.
    let (slots, retiring) = (session.figures("slots"), session.figures("topdown-retiring"));
    assert!(slots.len() == 2 && slots.iter().all(|&slots| slots > 8 * 24_000_000));
    assert!(
        slots
            .iter()
            .zip(retiring)
            .all(|(slots, retiring)| (1000 * retiring / slots).abs_diff(625) <= 10)
    );
    assert!(session.stderr.contains("keeps its vCPUs, its memory and the features of its PMU"));
}

#[test]
#[ignore = "needs the lab"]
fn each_request_gets_its_features_and_emulation_says_that_they_stand_still() {
    let session = Sapphire.succeed(&with_api(
        "",
        r#"for pmu in '"mode": "passthrough"' '"mode": "deferred"' '"mode": "auto", "scope": "domain", "offcore": false' '"mode": "emulated"'; do
               api PUT vm.create "{\"payload\": {\"kernel\": \"/lab/run/spin\"}, \"pmu\": {$pmu}}" > /dev/null
               api PUT vm.boot | grep -v =204
               echo "has" $(api GET vm.pmu | grep -Eo '"[a-z]+": ?true' | grep -Eo '[a-z]+"' | tr -d '"' | sort)
               case $pmu in *passthrough*) api PUT vm.pmu '{"mode": "emulated"}'; api PUT vm.reboot; api PUT vm.pmu '{"mode": "direct"}'; esac
               api PUT vm.delete > /dev/null
           done"#,
    ));
    assert_eq!(
        session.stdout,
        "has lbr offcore pebs topdown\nvm.pmu=204\nvm.reboot=204\nvm.pmu=204\nhas offcore topdown\nhas lbr topdown\nhas\n"
    );
    assert!(session.stderr.contains("give the guest nothing, until it has passthrough again"));
}

#[test]
#[ignore = "needs the lab"]
fn feature_that_cannot_be_had_is_refused_with_the_reason_and_doctor_lists_it() {
    Shim.refuse("vmm --pmu mode=direct,pebs=on -- true", "an Ice Lake server or later", "pebs=off");
    Shim.refuse("vmm --pmu mode=direct,topdown=on -- true", "PERF_METRICS", "topdown=off");
    Sapphire.refuse(
        "vmm --pmu mode=emulated,lbr=on -- true",
        "needs passthrough",
        "--pmu-passthrough",
    );
    Sapphire.refuse(
        "vmm --pmu mode=direct,pebs=on,scope=domain -- true",
        "land in the host",
        "scope=guest",
    );

    for (host, expected) in [(Shim, [true, false, false, false]), (Sapphire, [true; 4])] {
        let report = host.succeed("vmm-passthrough doctor --json").json();
        let available = ["lbr", "pebs", "topdown", "offcore"]
            .map(|name| &report["features"][name]["available"]);
        assert_eq!(json!(available), json!(expected));
    }
}
