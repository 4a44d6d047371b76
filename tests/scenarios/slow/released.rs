//! The VMM of the first release, built from the repository's history, beside today's.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use lab::Machine;
use lab::build::{capture, cargo, workspace};

use crate::harness::{Host, run_on, with_api};

const RELEASE: &str = "5188d01";

static RELEASED_VMM: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = workspace().join("target").join(RELEASE);
    fs::create_dir_all(&folder).unwrap();
    let mut unpack = Command::new("sh");
    unpack.args([
        "-ec",
        r#"git archive -o "$1/source.tar" $0; tar -xf "$1/source.tar" -C "$1""#,
        RELEASE,
    ]);
    capture(unpack.arg(&folder).current_dir(workspace()))
        .expect("this needs a clone with its history");
    let build =
        ["build", "--release", "--locked", "-p", "vmm-passthrough", "--target-dir", "target"];
    capture(cargo().current_dir(&folder).args(build)).unwrap();
    let program = folder.join("released-vmm");
    fs::copy(folder.join("target/release/vmm-passthrough"), &program).unwrap();
    program
});

fn boot(host: Host) -> Machine {
    let mut config = host.config();
    config.copy.push(RELEASED_VMM.clone());
    Machine::boot(&config).unwrap()
}

#[test]
#[ignore = "needs the lab"]
fn its_snapshot_of_a_command_restores_is_profiled_is_saved_again_and_finishes() {
    let guest = "echo before > /dev/vda; echo; read -r word; /lab/run/split_time 100000000; head -n 1 /dev/vda; echo $word > result; test $word = saved || echo guest=$(date +%s) >> result; exit 7";
    let save = r#"api PUT vm.pause; api PUT vm.snapshot '{"destination_url": "file://saved"}'; api PUT vmm.shutdown; wait $vmm"#;
    let session = run_on(
        &mut boot(Host::Amd),
        &with_api(
            "",
            &format!(
                r#"api PUT vmm.shutdown; wait $vmm; truncate -s 1M disk; mkfifo input; exec 8<> input
                   released-vmm --api-socket api.sock --kernel /lab/run/vmlinux --cpus boot=2 --memory size=384M --disk disk --rng \
                       --copy /lab/run/split_time --copy /bin --copy-out result -- sh -c '{guest}' < input > output & vmm=$!
                   read -r _ < output; {save}; cp -r saved first
                   vmm-passthrough --api-socket api.sock --restore source_url=file://saved,resume=on < input & vmm=$!
                   wait_for api GET vmm.ping; api PUT vm.power-button; api PUT vm.reboot; {save}
                   date -s @$(($(date +%s) + 86400)) > /dev/null; echo host=$(date +%s)
                   for snapshot in first saved; do
                       echo $snapshot | vmm-passthrough --restore source_url=file://$snapshot --profile $snapshot.profile
                       echo status=$?; cat result
                       echo named=$(vmm-passthrough report --folded $snapshot.profile | grep -c 'split_time.*;')
                   done"#
            ),
        ),
    );
    assert_eq!([session.figure("vm.power-button"), session.figure("vm.reboot")], [409; 2]);
    for snapshot in ["first", "saved"] {
        assert!(session.stdout.contains(&format!("\nbefore\nstatus=7\n{snapshot}\n")));
    }
    assert!(session.least::<2>("named") > 0);
    assert_eq!(session.stderr.matches("random numbers may repeat").count(), 3);
    // The guest's clock lags by the moments that its boot and its restores took to set it.
    assert!(session.figure("guest") + 2 >= session.figure("host"));
}

/// Functions of the guest's program and of both kernels that have but one name.
const WITHOUT_ALIASES: [&str; 4] = ["most", "rest", "do_syscall_64_[g]", "do_syscall_64_[k]"];

/// The weight of each folded stack, with only the layer left of a function that may have aliases.
/// Today's VMM picks among them as perf does, and the released one does not.
fn outline(report: &str) -> BTreeMap<Vec<&str>, u64> {
    let mut weights = BTreeMap::new();
    for line in report.lines() {
        let (stack, weight) = line.rsplit_once(' ').unwrap();
        let mut frames = stack.split(';');
        let mut outline = Vec::from_iter(frames.by_ref().take(2));
        outline.extend(frames.map(|frame| match WITHOUT_ALIASES.contains(&frame) {
            true => frame,
            false => frame.rfind("_[").map_or("", |layer| &frame[layer..]),
        }));
        *weights.entry(outline).or_default() += weight.parse::<u64>().unwrap();
    }
    weights
}

#[test]
#[ignore = "needs the lab"]
fn it_runs_on_todays_shim_and_todays_vmm_reads_its_profile_and_adds_to_its_energy_log() {
    let energy = "--energy tracer=cr3,out=log,idle=10,guest=on";
    let mut machine = boot(Host::Shim);
    let session = run_on(
        &mut machine,
        &format!(
            "set -e; ./released-vmm --kernel vmlinux --pmu mode=direct,lbr=on -- ./branch_loop
             ./released-vmm --kernel vmlinux --profile profile,period=200003 {energy},vm=old -- ./split_time 10000000 > /dev/null
             cp log old-log; vmm {energy},vm=new -- ./released-vmm energy
             head -c $(wc -c < old-log) log | cmp - old-log; test -s old-log; grep -q new log"
        ),
    );
    assert_eq!((session.status, session.figure("at_loop")), (0, 1000));

    let [released, todays] = ["./released-vmm", "vmm-passthrough"]
        .map(|vmm| run_on(&mut machine, &format!("{vmm} report --folded profile")));
    assert_eq!([released.status, todays.status], [0; 2]);
    assert_eq!(outline(&todays.stdout), outline(&released.stdout));
    assert!(todays.stdout.contains(";most ") && todays.stdout.contains(";rest "));
}
