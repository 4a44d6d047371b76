//! One profile of guest, KVM and VMM.

use crate::devices::in_cloud_guest;
use crate::harness::Host::{Amd, Shim, Stock};
use crate::harness::{Outcome, by_vendor, with_api};

/// The cycles of the folded stacks that contain all of these. A part that ends in a space is the
/// innermost frame.
fn cycles(report: &Outcome, parts: &[&str]) -> f64 {
    let stacks = report.stdout.lines().filter(|line| line.contains(';'));
    let chosen = stacks.filter(|line| parts.iter().all(|part| line.contains(part)));
    chosen.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
}

/// Two VMs at once: in one, two processes compute and exit; the other polls a port.
fn two_vms(options: &str, wrapper: &str) -> String {
    let vm = |name: &str, program: &str, arguments: &str| {
        let options = options.replace("NAME", name);
        let wrapper = wrapper.replace("NAME", name);
        format!(
            "vmm {options} --profile {name},period=200003 --copy /lab/run/{program} -- {wrapper} /lab/run/{program} {arguments}"
        )
    };
    format!(
        "cd $(mktemp -d); {} & {} && wait $! && vmm-passthrough report --folded busy polling > folded &&
         grep -E 'worker|poll_the_port' folded && awk '/^busy/ {{ all += $NF }} END {{ print \"all=\" all }}' folded &&
         vmm-passthrough report --top 3 polling > table && tr ';' , < table",
        vm("busy", "split_time", "15000000 15000000"),
        // The port's emulation is a fiftieth of an exit, and must not slip between the samples.
        vm("polling", "poll_port", "40000"),
    )
}

fn check_two_vms(report: &Outcome) {
    // The rest is their start and the agent's, which weigh more in so short a run.
    let of_workers = cycles(report, &["busy;worker"]);
    assert!(of_workers > 0.9 * report.figure("all") as f64);
    for worker in [";worker1-", ";worker2-"] {
        for (function, truth) in [(";most ", 40.0), (";rest ", 10.0)] {
            let share = 100.0 * cycles(report, &["busy;", worker, function]) / of_workers;
            assert!((share - truth).abs() <= 2.0, "{worker}{function}: {share}");
        }
    }
    // By whole names: any guest's kernel has a `worker_thread`, and functions that poll.
    for (vm, stranger) in [
        ("polling;", ";worker1-"),
        ("polling;", ";worker2-"),
        ("busy;", ";poll_port-"),
        ("busy;", ";poll_the_port"),
    ] {
        assert_eq!(cycles(report, &[vm, stranger]), 0.0, "{stranger} in {vm}");
    }

    let behind_port = |part| cycles(report, &["polling;poll_port-", ";poll_the_port;", part]);
    // These two have some twenty samples, and the bus's own few instructions may have none.
    assert!(behind_port("devices::") + behind_port("vm_device::") > 0.0);
    assert!(behind_port("kvm_arch_vcpu_ioctl_run_[k]") > 0.0);
    let exits = report
        .stdout
        .lines()
        .find(|line| line.contains(by_vendor(" io_instruction ", " io ")))
        .unwrap();
    let count: u64 = exits.split_whitespace().next().unwrap().parse().unwrap();
    assert!(exits.ends_with("poll_the_port") && count.abs_diff(40_000) < 1000, "{exits}");
}

#[test]
#[ignore = "needs the lab"]
pub fn host_samples_two_vms_with_the_pmu_and_names_what_ran_in_them() {
    let report = Stock.succeed(&two_vms("", ""));
    check_two_vms(&report);
    assert!(report.stdout.contains("the PMU, every 200003 cycles"));
}

pub fn guests_own_recordings_merge_with_the_hosts_and_nothing_counts_twice() {
    // At another period than the host's.
    let perf =
        "perf record -o NAME.data --quiet --no-buildid --no-bpf-event -g -e cycles -c 300007";
    let report = Shim.succeed(&two_vms("--pmu-passthrough --copy-out NAME.data", perf));
    check_two_vms(&report);
    // The lab's own account, at 10 nJ for each cycle.
    let truth = (report.figure("worker1") + report.figure("worker2")) as f64 / 10.0;
    assert!((cycles(&report, &[";most "]) / (0.8 * truth) - 1.0).abs() < 0.03);
    assert!(
        report.stderr.contains("mediated for the length of the profile")
            && !report.stderr.contains("clock")
    );
}

pub fn timer_finds_the_disks_code_and_the_functions_of_a_kernel_with_kaslr() {
    let guest = in_cloud_guest(
        "--disk /tmp/disk --profile /tmp/disk.profile",
        "grep -w _text /proc/kallsyms; dd if=/dev/vda of=/dev/null bs=4k iflag=direct status=none",
    );
    let report = Amd.succeed(&format!(
        "trap 'rm -r /tmp/disk*' EXIT; truncate -s 8M /tmp/disk; {guest} && vmm-passthrough report --folded /tmp/disk.profile | grep -E '_disk0|;dd-' &&
         vmm-passthrough report /tmp/disk.profile > /tmp/disk.report && tr ';' , < /tmp/disk.report"
    ));
    let text = report.stdout.lines().next().and_then(|line| line.strip_suffix(" T _text"));
    assert_ne!(text.expect("no address of _text"), "ffffffff81000000", "the kernel was not moved");
    assert!(report.stdout.contains("a timer, every"));
    assert!(cycles(&report, &["[thread _disk0]", "virtio"]) > 0.0);
    // A function of a module that was loaded after the profile began.
    assert!(cycles(&report, &[";dd-", ";vm_notify_[g]", "_[k]"]) > 0.0);
    assert!(
        report.stdout.lines().any(|line| line.contains(" npf ") && line.ends_with("vm_notify"))
    );
}

#[test]
#[ignore = "needs the lab"]
fn without_an_agent_vms_with_the_same_cr3_stay_apart() {
    let report = Amd.succeed(
        r#"cd $(mktemp -d); for vm in a b; do
               vmm-passthrough --kernel /lab/run/spin --profile $vm --serial null & vmms="$vmms $!"
           done
           for vm in a b; do
               /lab/run/wait_for sh -c "vmm-passthrough report --folded $vm | grep ';0x100'"
           done
           kill $vmms; for vmm in $vmms; do wait $vmm; echo status=$?; done
           vmm-passthrough report --folded a b"#,
    );
    assert_eq!(report.figures("status"), [143; 2]);
    let space = report.stdout.split(';').nth(1).unwrap();
    assert!(space.starts_with("[address space 0x"));
    for vm in ["a", "b"] {
        assert!(cycles(&report, &[&format!("{vm};{space};0x100")]) > 0.0);
    }
    assert!(report.stderr.contains("--guest-kernel") && !report.stderr.contains("truncated"));
}

#[test]
#[ignore = "needs the lab"]
fn api_starts_and_stops_profiles_of_a_guest_without_and_then_with_the_agent() {
    let session = Amd.succeed(&format!(
        "./make_initramfs /lab/bin/vmm-passthrough /lab/run/split_time; {}",
        with_api(
            "",
            r#"api PUT vmm.shutdown; wait $vmm; mkfifo input; exec 8<> input
               vmm-passthrough --api-socket api.sock --kernel /lab/run/vmlinux --initramfs /lab/run/shell.cpio --cmdline quiet < input > console & vmm=$!
               step() { echo "$2; echo done \$((0 + $1))" >&8; wait_for grep "done $1" console; }
               profile() {
                   api PUT vm.profile-start "{\"destination_url\": \"file://$1\"}"
                   api PUT vm.profile-start '{"destination_url": "file://other"}'
               }
               step 1 true; api PUT vm.profile-stop; api PUT vm.profile-start '{"destination_url": "file://x", "period": 1}'
               profile blind; step 2 '/lab/run/split_time 100000000'; api PUT vm.profile-stop
               profile named; step 3 '/lab/bin/vmm-passthrough agent & :'; wait_for grep vmm-passthrough named/guest.processes
               step 4 '/lab/run/split_time 100000000'; wait_for grep worker1 named/guest.processes; api PUT vm.profile-stop
               api PUT vm.profile-start '{"destination_url": "file://named"}'
               vmm-passthrough report --folded blind named | grep -v '_.v.' | grep -E 'worker|;0x40|do_syscall_64'"#,
        )
    ));
    assert_eq!(session.figures("vm.profile-start"), [400, 200, 409, 200, 409, 400]);
    assert_eq!(session.figures("vm.profile-stop"), [409, 204, 204]);
    assert!(cycles(&session, &["blind;[address space 0x", ";0x40"]) > 0.0);
    assert!(cycles(&session, &["blind;", "do_syscall_64_[g]"]) > 0.0);
    assert!(
        cycles(&session, &["named;worker1-", ";most "])
            > cycles(&session, &["named;worker1-", ";rest "])
    );
    assert!(session.stderr.contains("blind: processes show by address space"));
}
