//! Debian's rr, which needs every count to be exact.

use std::time::Duration;

use lab::Machine;

use crate::harness::Host::Shim;
use crate::harness::run_on;

fn rr_replays_what_it_recorded(mode: &str) {
    let mut config = Shim.config();
    config.software.push(lab::build::Software::Rr);
    config.timeout = Duration::from_secs(3600);
    let guest = run_on(
        &mut Machine::boot(&config).unwrap(),
        &format!(
            "./stress {mode} stay-masked > /dev/null & \
             vmm --pmu mode={mode} --stats stats.json --copy usr --copy /bin --copy two_threads -- ./record_and_replay && cat stats.json"
        ),
    );
    assert_eq!(guest.status, 0);
    let [recorded, replayed] = guest.figures("digest")[..] else { panic!("it did not run twice") };
    assert_eq!(recorded, replayed);
    let statistics = guest.json();
    let route = if mode == "direct" { "direct" } else { "trapped" };
    assert!(statistics["pmis"][route].as_u64().unwrap() >= 20);
    assert!(statistics["pmu_switches"]["loads"].as_u64().unwrap() >= 20);
}

#[test]
#[ignore = "needs the lab"]
fn replays_in_a_deferred_guest_while_another_vm_preempts_it() {
    rr_replays_what_it_recorded("deferred");
}

#[test]
#[ignore = "needs the lab"]
fn replays_in_a_direct_guest_while_another_vm_preempts_it() {
    rr_replays_what_it_recorded("direct");
}
