//! Energy for each guest process.

use serde_json::Value;

use crate::harness::Host::{Amd, Shim, Stock};
use crate::harness::{AS_NOBODY, Outcome, with_api};

fn log_lines(outcome: &Outcome) -> Vec<Value> {
    let lines = outcome.stdout.lines().filter(|line| line.starts_with("{\"format_version"));
    lines.map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn microjoules<'a>(rows: impl IntoIterator<Item = &'a Value>) -> u64 {
    rows.into_iter().map(|row| row["microjoules"].as_u64().unwrap()).sum()
}

/// Each adds up to what was measured, and the lab's machine draws from 10 to 45 W.
fn check_slots(lines: &[Value]) {
    assert!(!lines.is_empty(), "nothing was logged");
    for slot in
        lines.chunk_by(|one, next| (&one["vm"], &one["time"]) == (&next["vm"], &next["time"]))
    {
        assert_eq!(slot[0]["measured_microjoules"], microjoules(slot));
        let seconds = slot[0]["seconds"].as_f64().unwrap();
        assert!(
            seconds < 0.005 || (9.8..45.5).contains(&(microjoules(slot) as f64 / 1e6 / seconds)),
            "{slot:?}"
        );
    }
}

/// The wrap is a joule away. The VMM's start takes about half of that, and 20 ms take 0.9 J more.
#[test]
#[ignore = "needs the lab"]
fn counter_wraps_unnoticed_and_a_guest_with_no_agent_shows_by_address_space() {
    let host = Shim.succeed(
        r#"counter=/sys/class/powercap/intel-rapl:0/energy_uj; ./approach_wrap
           vmm-passthrough --kernel spin --serial null --energy out=/tmp/wrap,idle=10,interval=10ms &
           ./put_first $$ sh -c "until test -e /tmp/wrap; do usleep 1000; done
                                 echo counter=\$(cat $counter); usleep 20000; echo counter=\$(cat $counter); kill $!"
           wait $!; echo status=$?; cat /tmp/wrap && rm /tmp/wrap"#,
    );
    assert_eq!(host.figure("status"), 143);
    let lines = log_lines(&host);
    check_slots(&lines);
    let [before, after] = host.figures("counter")[..] else { panic!("not two readings") };
    assert!(after < before, "it did not wrap meanwhile");
    assert!(microjoules(lines.iter().filter(|line| line["kind"] == "address_space")) > 500_000);
}

/// Two VMs on the one CPU, each with two processes at 1:3. Returns each process's
/// energy as a multiple of the lab's truth.
pub fn against_the_truth(tracer: &str, options: &str, then: &str) -> (Vec<f64>, Outcome) {
    let host = Shim.succeed(&format!(
        "cd $(mktemp -d); PATH=$PATH:/lab/run; mkfifo a.go b.go ready; exec 7<> a.go 8<> b.go 9<> ready
         for vm in a b; do
             vmm {options} --energy tracer={tracer},out=log,vm=$vm,interval=50ms --copy /lab/run/split_time --copy /lab/run/branch_loop -- \
                 sh -c 'echo >&2; read -r _; split_time 10000000 30000000; {then}' < $vm.go > $vm 2> ready &
             vmms=\"$vmms $!\"; read -r _ < ready
         done
         usleep 200000; echo >&7; echo >&8; status=0
         for vmm in $vmms; do wait $vmm || status=$?; done
         exec 6< ready 9>&-; cat <&6 >&2; cat a b log && exit $status"
    ));
    let lines = log_lines(&host);
    let of = |vm, process| {
        lines.iter().filter(move |line| line["vm"] == vm && line["process"] == process)
    };
    let mut ratios = Vec::new();
    for process in ["worker1", "worker2"] {
        for (vm, nanojoules) in ["a", "b"].into_iter().zip(host.figures(process)) {
            ratios.push(1e3 * microjoules(of(vm, process)) as f64 / nanojoules as f64);
        }
    }
    assert!(
        ratios.len() == 4 && ratios.iter().all(|ratio| (ratio - 1.0).abs() < 0.02),
        "{ratios:?}"
    );

    check_slots(&lines);
    println!("{tracer}: {ratios:?}");
    (ratios, host)
}

#[test]
#[ignore = "needs the lab"]
fn each_process_of_two_vms_gets_its_true_energy_by_either_tracer() {
    let (by_cr3, beside_passthrough) = against_the_truth("cr3", "--pmu-passthrough", "branch_loop");
    assert_eq!(beside_passthrough.figures("count"), [100_001; 2]);
    assert_eq!(beside_passthrough.figures("at_loop"), [1000; 2]);
    let (by_pt, host) = against_the_truth("pt", "", "true");
    assert!(by_cr3.iter().zip(by_pt).all(|(one, other)| (one - other).abs() < 0.01));
    assert!(host.stderr.contains("joules") && host.stderr.contains("worker2 ("));
}

#[test]
#[ignore = "needs the lab"]
fn cr3_ring_has_every_switch_or_counts_it_as_dropped() {
    for (host, mode) in [(Shim, "off"), (Shim, "trusted"), (Amd, "off")] {
        let trace = host.succeed(&format!("./stress {mode} trace-cr3"));
        assert_eq!((trace.figures("switches"), trace.figure("kept")), (vec![200, 10], 32_768));
        // The first run is the one that the flood begins in. The host may preempt a few more.
        assert!(
            (233..300).contains(&trace.figure("dropped")) && trace.figure("dropped_cycles") > 0
        );
    }
}

#[test]
#[ignore = "needs the lab"]
fn what_cannot_be_measured_is_refused_and_never_reads_as_zero() {
    Amd.refuse("vmm --energy tracer=cr3 -- true", "no RAPL counters", "modprobe intel_rapl_msr");
    Stock.refuse("vmm --energy tracer=cr3 -- true", "does not have the shim", "install the shim");
    Shim.refuse("vmm --pmu-passthrough --energy tracer=pt -- true", "LVTPC", "tracer=cr3");
    Shim.refuse("vmm --energy interval=1ms -- true", "every 1ms", "10ms");
    let as_nobody = format!(
        "trap 'chmod 600 /dev/kvm' EXIT; chmod 666 /dev/kvm; {AS_NOBODY} /lab/bin/vmm-passthrough -- --kernel spin --serial null --energy"
    );
    Shim.refuse(&as_nobody, "Permission denied", "run as root");
    Amd.refuse(
        &with_made_up_rapl("kill $!; vmm --energy tracer=cr3 -- true"),
        "stands still",
        "not itself a VM",
    );
    Amd.refuse(&with_made_up_rapl("vmm --energy tracer=pt -- true"), "no Intel PT", "tracer=cr3");
}

/// The AMD machine has no RAPL, so this lays a counter of about 10 W over its powercap folder.
fn with_made_up_rapl(command: &str) -> String {
    format!(
        "zone=/sys/class/powercap/intel-rapl:0; mount -t tmpfs tmpfs ${{zone%/*}}; mkdir $zone
         echo package-0 > $zone/name; echo 1000000000000 > $zone/max_energy_range_uj
         /lab/run/count_energy $zone/energy_uj & counter=$!; /lab/run/wait_for test -s $zone/energy_uj
         ({command}); status=$?; kill $counter 2> /dev/null; wait; umount ${{zone%/*}}; exit $status"
    )
}

#[test]
#[ignore = "needs the lab"]
fn api_starts_reads_and_stops_the_meter_on_amd_and_the_guest_may_read_its_share() {
    let session = Amd.succeed(&with_made_up_rapl(&with_api(
        "",
        r#"api PUT vmm.shutdown; wait $vmm; mkfifo input; exec 8<> input
           vmm-passthrough --api-socket api.sock --kernel /lab/run/vmlinux --copy /lab/run/split_time -- \
               sh -c 'while echo && read -r command; do eval "$command" >&2; done' < input > output & vmm=$!
           in_guest() { echo "$1" >&8; read -r _ < output; }
           read -r _ < output; api GET vm.energy; in_guest '/lab/bin/vmm-passthrough energy'
           api PUT vm.energy-start '{"vm": "a\"b", "guest": true, "idle_watts": 1}'; api PUT vm.energy-start
           in_guest 'sleep 1; split_time 200000000; sleep 3; echo own=$(/lab/bin/vmm-passthrough energy)'
           api GET /metrics | grep energy; api GET vm.energy > /dev/null; api PUT vm.energy-stop; api PUT vm.energy-stop
           api PUT vm.energy-start '{"tracer": "cr3"}' > /dev/null; in_guest '/lab/bin/vmm-passthrough energy'
           echo 'exit 0' >&8; wait $vmm"#,
    )));
    assert_eq!(
        [
            session.figures("vm.energy"),
            session.figures("vm.energy-start"),
            session.figures("vm.energy-stop")
        ],
        [vec![409], vec![200, 409], vec![200, 409]]
    );
    assert_eq!(session.stderr.matches("the host does not tell it").count(), 2);
    assert!(
        session
            .stdout
            .contains(r#"vmm_energy_joules_total{vm="a\"b",kind="process",process="worker1"} "#)
    );

    let totals: Value = serde_json::from_str(
        session.stdout.lines().rfind(|line| line.contains("consumers")).unwrap(),
    )
    .unwrap();
    let consumers = totals["consumers"].as_array().unwrap();
    assert_eq!(
        (&totals["tracer"], &totals["microjoules"]),
        (&"cr3".into(), &microjoules(consumers).into())
    );
    let worker = consumers.iter().find(|row| row["process"] == "worker1").unwrap();
    let own: f64 =
        session.stderr.split("own=").nth(1).unwrap().lines().next().unwrap().parse().unwrap();
    let guests = microjoules(
        consumers.iter().filter(|row| row["kind"] == "process" || row["kind"] == "address_space"),
    );
    assert!((worker["joules"].as_f64().unwrap() - 0.001..=guests as f64 / 1e6).contains(&own));
}

pub fn trace_shows_a_guests_address_spaces_in_perfs_recordings_of_either_form() {
    let record = "perf record --quiet --no-buildid --no-bpf-event -e intel_pt/branch=0,cyc/";
    let host = Shim.succeed(&format!(
        "{record} -o /tmp/pt.data ./microbench off cr3_write > /dev/null && vmm-passthrough trace /tmp/pt.data > /tmp/runs &&
         echo first=$(grep -c ' 0x0*2000 ' /tmp/runs) second=$(grep -c ' 0x0*4000 ' /tmp/runs) &&
         {record} -o - sh -c './microbench off cr3_write > /dev/null' | vmm-passthrough trace --counts -"
    ));
    // It writes CR3 three times 2 times, and three times 202.
    assert!(
        (306..330).contains(&host.figure("first")) && (306..330).contains(&host.figure("second"))
    );
    assert!(host.figure("PIP") > 612 && host.figure("VMCS") > 0 && host.figure("TNT") == 0);
    Amd.refuse("vmm-passthrough trace vmlinux", "vmlinux", "perf record");
}

pub fn short_commands_energy_goes_to_names() {
    let host = Shim.succeed(
        "cd $(mktemp -d); vmm --energy tracer=cr3,out=log,idle=10 -- /lab/run/split_time 1000000 > /dev/null; cat log",
    );
    let lines = log_lines(&host);
    assert!(microjoules(lines.iter().filter(|line| line["process"] == "worker1")) > 0);
    assert_eq!(lines.iter().find(|line| line["kind"] == "address_space"), None);
}
