//! In domain scope the host's work on a vCPU's thread counts for the guest, and no other thread's.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use vpmu_core::{Mode, Scope};

use super::host_work::take_branches;
use super::sampling::PERIOD;
use crate::guest::Op::{Branches, Rdpmc, Write};
use crate::guest::registers::*;
use crate::guest::{Field, TestVm, Vcpu};
use crate::report::Findings;
use crate::scheduling::{join, pin_this_thread, usable_cpus};

/// So many that the branches of this program's own calls are a small excess.
const WORK: u64 = 500_000;

fn vm_in_domain_scope(mode: Mode) -> Result<(TestVm, Vcpu)> {
    TestVm::with(mode, |plan| plan.with_scope(Scope::Domain))
}

fn check_work(findings: &mut Findings, name: &str, branches: u64, units: u64) {
    findings.at_least(name, branches, units * WORK);
    findings.at_most("excess", branches.saturating_sub(units * WORK), WORK / 10);
}

pub fn own_thread_only(mode: Mode, findings: &mut Findings) -> Result<()> {
    pin_this_thread(usable_cpus()?[0])?;
    let ((_vm, mut vcpu), (_other_vm, mut other)) = (vm_in_domain_scope(mode)?, TestVm::new(mode)?);
    let [] = vcpu.run(&[Write(selector(0), user_branches()), Branches(WORK)])?;
    take_branches(WORK);
    thread::scope(|scope| {
        join(scope.spawn(|| {
            take_branches(WORK);
            Ok(())
        }))
    })?;
    take_branches(WORK);

    // From here on the thread works for another guest.
    let [others] = other.run(&[Write(selector(0), user_branches()), Branches(WORK), Rdpmc(0)])?;
    take_branches(WORK);
    let [own] = vcpu.run(&[Rdpmc(0)])?;
    check_work(findings, "branches", own, 3);
    findings.count("other_guests", others, WORK);
    Ok(())
}

/// Nearly every overflow happens in user space on the host, some of them just after a sleep.
pub fn pmis(mode: Mode, findings: &mut Findings) -> Result<()> {
    const ROUNDS: u64 = 200;

    pin_this_thread(usable_cpus()?[0])?;
    let (vm, mut vcpu) = vm_in_domain_scope(mode)?;
    vcpu.start_sampling(user_branches(), PERIOD, AS_NMI)?;
    for round in 0..ROUNDS {
        if round % 3 == 0 {
            thread::sleep(Duration::from_micros(10));
        }
        take_branches(PERIOD / 4);
        let [] = vcpu.run(&[])?;
    }
    let events = vcpu.sample(&[])?;
    findings.at_least("events", events, ROUNDS * PERIOD / 4);
    findings.exactly("samples", vcpu.mailbox.get(Field::Samples), events / PERIOD);
    findings.exactly("spare_pmis", vcpu.mailbox.get(Field::Unexplained), 0);
    findings.note("reinjected", vm.pmu.statistics()?.pmis.reinjected);
    Ok(())
}

/// A vCPU passes from a thread that has ended to one that keeps running, on another CPU if there is
/// one, and from that to this.
pub fn handover(mode: Mode, findings: &mut Findings) -> Result<()> {
    let cpus = usable_cpus()?;
    let (_vm, mut vcpu) = vm_in_domain_scope(mode)?;
    pin_this_thread(cpus[0])?;
    let start = [Write(selector(0), user_branches()), Branches(WORK)];
    let [] = thread::scope(|scope| join(scope.spawn(|| vcpu.run(&start))))?;

    let (sender, receiver) = std::sync::mpsc::channel();
    let taken_over = AtomicBool::new(false);
    let counts = thread::scope(|scope| {
        let (taken_over, cpus) = (&taken_over, &cpus);
        let spinner = scope.spawn(move || {
            pin_this_thread(cpus[cpus.len() - 1])?;
            let [inherited] = vcpu.run(&[Rdpmc(0)])?;
            take_branches(WORK);
            let _ = sender.send((vcpu, inherited));
            while !taken_over.load(Relaxed) {
                thread::yield_now();
            }
            Ok(())
        });
        let take_over = || {
            let (mut vcpu, inherited) = receiver.recv()?;
            let [taken] = vcpu.run(&[Rdpmc(0)])?;
            thread::sleep(Duration::from_millis(1));
            let [later] = vcpu.run(&[Branches(WORK), Rdpmc(0)])?;
            anyhow::Ok([inherited, taken, later])
        };
        let counts = take_over();
        taken_over.store(true, Relaxed);
        join(spinner).and(counts)
    })?;

    let [inherited, taken, later] = counts;
    check_work(findings, "inherited", inherited, 1);
    findings.at_least("taken_over", taken, 2 * WORK);
    check_work(findings, "since", later - taken, 1);
    Ok(())
}
