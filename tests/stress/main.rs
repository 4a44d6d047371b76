//! Guests that misbehave more than is safe outside the lab.
//!
//! `stress MODE BEHAVIOUR [NUMBER]` prints what came of it as `name=value` pairs.

mod embedder;
mod fuzz;
mod pebs;
mod races;
mod sharing;
mod side_effects;
mod tracing;

use std::cell::{Cell, OnceCell};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use vpmu_core::{Mode, Request, Statistics};
use vpmu_selftest::guest::Op::{Branches, Hold, Rdpmc, RequestReplay, Spin, Write};
use vpmu_selftest::guest::registers::*;
use vpmu_selftest::guest::{Field, TestVm};
use vpmu_selftest::scheduling::{join, pin_this_thread, set_policy, usable_cpus};

const PERIOD: u64 = 1000;

/// Takes one PMI and leaves LVTPC masked, which on AMD it must do itself. Then, until it is killed,
/// it takes the CPU from everyone every few moments, with counters running and overflowed.
fn stay_masked(mode: Mode) -> Result<()> {
    let (_vm, mut vcpu) = TestVm::new(mode)?;
    vcpu.start_sampling(user_branches(), PERIOD, AS_NMI)?;
    vcpu.mailbox.set(Field::RearmWith, if is_intel() { 0 } else { AS_NMI | MASKED });
    if is_intel() {
        let [] =
            vcpu.run(&[Write(FIXED_CTRL, FIXED_IN_RING_3), Write(GLOBAL_CTRL, FIRST_FIXED | 1)])?;
    }
    let [] = vcpu.run(&[Branches(3 * PERIOD), Spin(10_000)])?;
    set_policy(libc::SCHED_FIFO, 1)?;
    println!("guest_samples={}", vcpu.mailbox.get(Field::Samples));
    loop {
        vcpu.run::<1>(&[Branches(100), Rdpmc(0)])?;
        thread::sleep(Duration::from_micros(100));
    }
}

/// Rearms LVTPC in its NMI handler and stays there, until `enough` says so.
fn stay_in_handler(mode: Mode, enough: impl Fn(&TestVm) -> Result<bool>) -> Result<TestVm> {
    let (vm, mut vcpu) = TestVm::new(mode)?;
    let (cpu, mailbox) = (usable_cpus()?[0], vcpu.mailbox.clone());
    vcpu.start_sampling(user_branches(), PERIOD, AS_NMI)?;
    vcpu.detain_next_handler(Field::HoldInHandler)?;
    thread::scope(|scope| {
        let guest =
            scope.spawn(|| pin_this_thread(cpu).and_then(|()| vcpu.sample(&[Branches(PERIOD)])));
        mailbox.wait_for_hold()?;
        println!("holding");
        while !enough(&vm)? {
            thread::sleep(Duration::from_millis(4));
        }
        mailbox.set(Field::Released, 1);
        join(guest)
    })?;
    Ok(vm)
}

/// Stays in its handler until it is demoted, and for a while after.
fn be_demoted(mode: Mode) -> Result<()> {
    let at_demotion = OnceCell::new();
    let vm = stay_in_handler(mode, |vm| {
        let statistics = vm.pmu.statistics()?;
        Ok(statistics.demotions.blocking > 0 && at_demotion.set(statistics.nmi_replays).is_err())
    })?;
    let statistics = vm.pmu.statistics()?;
    let replays_since = statistics.nmi_replays - at_demotion.get().unwrap_or(&0);
    println!("demotions={} replays_since={replays_since}", statistics.demotions.blocking);
    println!("{}", statistics.warning().unwrap_or_default());
    Ok(())
}

/// Stays in its handler until an entry has been vetoed for that, and for a while after.
fn outstay_replays(mode: Mode) -> Result<()> {
    let at_veto = OnceCell::new();
    let vetoes = |statistics: &Statistics| statistics.entries_not_direct["nmi_pending"];
    let since = Cell::new(0);
    let vm = stay_in_handler(mode, |vm| {
        let statistics = vm.pmu.statistics()?;
        let has_waited = vetoes(&statistics) > 0 && at_veto.set(statistics.nmi_replays).is_err();
        since.set(at_veto.get().map_or(0, |before| statistics.nmi_replays - before));
        Ok(has_waited)
    })?;
    println!("vetoes={} replays_since={}", vetoes(&vm.pmu.statistics()?), since.get());
    Ok(())
}

/// Asks for replays as fast as it can, for a few milliseconds.
fn pester(mode: Mode) -> Result<()> {
    let (vm, mut vcpu) = TestVm::new(mode)?;
    vcpu.start_sampling(user_branches(), PERIOD, AS_NMI)?;
    let started = std::time::Instant::now();
    let answers = vcpu.read_all(&[RequestReplay; 7000])?;
    let count = |answer: i32| {
        answers.iter().filter(|&&found| found.cast_signed() == i64::from(answer)).count()
    };
    println!(
        "granted={} busy={} elapsed_ms={}",
        count(0),
        count(-libc::EBUSY),
        started.elapsed().as_millis()
    );
    println!(
        "counted={} seen_by_guest={}",
        vm.pmu.statistics()?.replay_requests,
        vcpu.mailbox.get(Field::Unexplained)
    );
    Ok(())
}

/// Hides each overflow while its PMI still skids, and has the vCPU put. The host runs next, or
/// another guest.
fn acknowledge_early(mode: Mode) -> Result<()> {
    let ((_vm, mut vcpu), (_other_vm, mut neighbour)) = (TestVm::new(mode)?, TestVm::new(mode)?);
    neighbour.start_sampling(user_branches(), PERIOD, AS_NMI)?;
    vcpu.start_sampling(user_branches(), PERIOD, AS_NMI)?;
    let hide = globals().map_or(Write(counter(0), WRAP - PERIOD), |it| Write(it.status_reset, 1));
    for round in 0..50 {
        let [] = vcpu.run(&[Write(counter(0), WRAP - 1), Branches(1), hide])?;
        if round % 2 == 0 {
            thread::sleep(Duration::from_micros(50));
        }
        let [] = neighbour.run(&[Spin(10_000)])?;
    }
    println!(
        "not_hidden={} seen_by_neighbour={}",
        vcpu.mailbox.get(Field::Samples),
        neighbour.mailbox.get(Field::Unexplained)
    );
    Ok(())
}

/// Spins with a PMI armed, until it is killed.
fn spin(mode: Mode) -> Result<()> {
    pin_this_thread(usable_cpus()?[0])?;
    let (_vm, mut vcpu) = TestVm::new(mode)?;
    vcpu.start_sampling(user_branches(), PERIOD, AS_NMI)?;
    println!("holding");
    vcpu.run::<0>(&[Hold]).map(drop)
}

/// Tries each other mode on a VM that has run.
fn change_mode(mode: Mode) -> Result<()> {
    let (mut vm, _vcpu) = TestVm::new(mode)?;
    for &other in Mode::ALL.iter().filter(|&&other| other != mode) {
        let outcome =
            vm.pmu.change_mode(&vm.fd, other).and_then(|()| vm.pmu.change_mode(&vm.fd, mode));
        println!(
            "{other}: {}",
            outcome.map_or_else(|error| error.to_string(), |()| "there and back".into())
        );
    }
    Ok(())
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let Request::Exactly(mode) = arguments.first().context("no mode")?.parse()? else {
        bail!("name a mode")
    };
    match arguments.get(1).context("no behaviour")?.as_str() {
        "stay-masked" => stay_masked(mode),
        "stay-in-handler" => stay_in_handler(mode, |_| Ok(false)).map(drop),
        "be-demoted" => be_demoted(mode),
        "outstay-replays" => outstay_replays(mode),
        "pester" => pester(mode),
        "acknowledge-early" => acknowledge_early(mode),
        "spin" => spin(mode),
        "change-mode" => change_mode(mode),
        "overtake-replay" => races::overtake_replay(mode),
        "leave-emulation-late" => races::leave_emulation_late(mode),
        "overflow-in-handler" => races::overflow_in_handler(mode),
        "disturb-handler" => races::disturb_handler(mode),
        "hold-back" => races::hold_back(mode),
        "rearm-during-skid" => races::rearm_during_skid(mode),
        "count-kernel" => side_effects::count_kernel(mode),
        "leave-overflowed" => side_effects::leave_overflowed(mode),
        "acknowledge-flags" => side_effects::acknowledge_flags(mode),
        "run-hidden-counter" => side_effects::run_hidden_counter(mode),
        "read-counter" => {
            side_effects::read_counter(mode, arguments.get(2).context("no counter")?.parse()?)
        }
        "merge-pair" => side_effects::merge_pair(mode),
        "watch-sibling" => side_effects::watch_sibling(mode),
        "count-while-events-change" => sharing::count_while_events_change(mode),
        "count-while-preempted" => sharing::count_while_preempted(mode),
        "count-through-cross-calls" => sharing::count_through_cross_calls(mode),
        "misplace-pebs" => pebs::misplace(mode),
        "misorder" => embedder::misorder(mode),
        "miss-upstream" => embedder::miss_upstream(mode),
        "stray" => embedder::stray(mode),
        "show-pmi" => embedder::show_pmi(mode),
        "trace-cr3" => tracing::overflow_the_ring(mode),
        "fuzz" => fuzz::registers(mode, arguments.get(2).context("no seed")?.parse()?),
        other => bail!("no behaviour is called {other}"),
    }
}
