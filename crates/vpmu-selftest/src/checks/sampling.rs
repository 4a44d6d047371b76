//! Each overflow gives the guest exactly one PMI, by whatever route.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::{Result, bail};
use nix::unistd::gettid;
use vpmu_core::{Mode, Owner, Statistics};

use crate::guest::Op::{self, Branches, Cpuids, Leave};
use crate::guest::registers::*;
use crate::guest::{Field, TestVm, Vcpu};
use crate::report::{Findings, Skip};
use crate::scheduling::{pin, pin_this_thread, preempted, usable_cpus};

/// Far more than any skid.
pub const PERIOD: u64 = 5000;
/// Long enough to be preempted many times.
pub const LONG_RUN: u64 = 400 * PERIOD;

/// Checks the events that a vCPU saw, and that it had a PMI for each period of them and no other.
pub fn check_samples(findings: &mut Findings, vcpu: &Vcpu, events: u64, wanted: u64) {
    let samples = vcpu.mailbox.get(Field::Samples);
    findings.count_with_pmis("events", events, wanted, samples);
    findings.exactly("samples", samples, events / vcpu.mailbox.get(Field::Period));
    findings.exactly("spare_pmis", vcpu.mailbox.get(Field::Unexplained), 0);
}

struct Run<'a> {
    selector: fn() -> u64,
    period: u64,
    lvtpc: u64,
    workload: &'a [Op],
    events: u64,
}

const PLAIN: Run = Run {
    selector: user_branches,
    period: PERIOD,
    lvtpc: AS_NMI,
    workload: &[Branches(100 * PERIOD)],
    events: 100 * PERIOD,
};

impl Run<'_> {
    fn check(&self, mode: Mode, findings: &mut Findings) -> Result<()> {
        pin_this_thread(usable_cpus()?[0])?;
        let (vm, mut vcpu) = TestVm::new(mode)?;
        vcpu.start_sampling((self.selector)(), self.period, self.lvtpc)?;
        let events = vcpu.sample(self.workload)?;
        check_samples(findings, &vcpu, events, self.events);

        let Statistics { pmis, direct_pmis_uncounted, .. } = vm.pmu.statistics()?;
        let routes = [
            ("direct", pmis.direct),
            ("trapped", pmis.trapped),
            ("reinjected", pmis.reinjected),
            ("emulated", pmis.emulated),
        ];
        routes
            .into_iter()
            .skip(direct_pmis_uncounted.into())
            .for_each(|(route, count)| findings.note(route, count));
        Ok(())
    }
}

pub fn nmi(mode: Mode, findings: &mut Findings) -> Result<()> {
    PLAIN.check(mode, findings)
}

pub fn fixed_vector(mode: Mode, findings: &mut Findings) -> Result<()> {
    Run { lvtpc: AS_VECTOR, ..PLAIN }.check(mode, findings)
}

/// Every overflow is followed at once by a CPUID.
pub fn skid_past_exits(mode: Mode, findings: &mut Findings) -> Result<()> {
    Run { period: 21, workload: &[Cpuids(1050)], events: 2100, ..PLAIN }.check(mode, findings)
}

/// Every overflow is followed at once by a return to user space.
pub fn skid_past_puts(mode: Mode, findings: &mut Findings) -> Result<()> {
    Run { workload: &[Branches(PERIOD), Leave].repeat(100), ..PLAIN }.check(mode, findings)
}

/// Two overflows in seven are caused by a CPUID, which KVM counts and the hardware does not.
pub fn emulated_overflows(mode: Mode, findings: &mut Findings) -> Result<()> {
    Run {
        selector: || USER_INSTRUCTIONS,
        period: 71,
        workload: &[Cpuids(710)],
        events: 7 * 710,
        ..PLAIN
    }
    .check(mode, findings)
}

/// Runs vCPUs on one CPU, each with its own period and amount of work.
pub fn sample_side_by_side(findings: &mut Findings, vcpus: &mut [Vcpu]) -> Result<()> {
    let shares = || (1..).map(|place| (PERIOD + 7 * place, LONG_RUN + 1000 * place));
    let jobs = vcpus.iter_mut().zip(shares()).map(|(vcpu, (period, branches))| {
        move || {
            vcpu.start_sampling(user_branches(), period, AS_NMI)?;
            vcpu.sample(&[Branches(branches)])
        }
    });
    let events = preempted(jobs, || Ok(()))?;
    for ((vcpu, events), (_, branches)) in vcpus.iter().zip(events).zip(shares()) {
        check_samples(findings, vcpu, events, branches);
    }
    Ok(())
}

pub fn two_vcpus(mode: Mode, findings: &mut Findings) -> Result<()> {
    let (mut vm, first) = TestVm::new(mode)?;
    sample_side_by_side(findings, &mut [first, vm.add_vcpu()?])?;
    findings.note("switches", vm.pmu.statistics()?.pmu_switches.loads);
    Ok(())
}

pub fn migration(mode: Mode, findings: &mut Findings) -> Result<()> {
    let [one, other, ..] = usable_cpus()?[..] else { bail!(Skip("it needs two CPUs")) };
    let (_vm, mut vcpu) = TestVm::new(mode)?;
    vcpu.start_sampling(user_branches(), PERIOD, AS_NMI)?;
    let thread = OnceLock::new();
    let job = || {
        thread.get_or_init(gettid);
        vcpu.sample(&[Branches(LONG_RUN)])
    };
    let mut moves = 0;
    let events = preempted([job], || {
        // The thread may not have begun, or may just have ended.
        let destination = if moves % 2 == 0 { other } else { one };
        moves += u64::from(thread.get().is_some_and(|&thread| pin(thread, destination).is_ok()));
        Ok(())
    })?;
    check_samples(findings, &vcpu, events[0], LONG_RUN);
    findings.note("moves", moves);
    Ok(())
}

pub fn mode_changes(mode: Mode, findings: &mut Findings) -> Result<()> {
    let (mut vm, mut vcpu) = TestVm::new(mode)?;
    let reachable = |&other: &Mode| {
        other.is_passthrough() || other == Mode::Emulated && vm.host.owner == Owner::Shared
    };
    let modes: Vec<_> = Mode::ALL
        .iter()
        .copied()
        .filter(reachable)
        .filter(|&other| vm.host.refusal(other).is_none())
        .collect();
    if modes.len() < 2 {
        bail!(Skip("the host allows no other mode"));
    }
    // In an order that has each mode follow each other one.
    let mut tour =
        modes.iter().flat_map(|&from| modes.iter().flat_map(move |&to| [from, to])).cycle();

    vcpu.start_sampling(user_branches(), PERIOD, AS_NMI)?;
    let (changes, length) = (AtomicUsize::new(0), 2 * modes.len().pow(2));
    // How many changes fit into one run depends on the host, so the guest runs until the tour is over.
    let run_through_tour = || {
        let mut wanted = 0;
        loop {
            let events = vcpu.sample(&[Branches(LONG_RUN)])?;
            wanted += LONG_RUN;
            if changes.load(Relaxed) >= length {
                return Ok((events, wanted));
            }
        }
    };
    let (events, wanted) = preempted([run_through_tour], || {
        let changed = vm.pmu.change_mode(&vm.fd, tour.next().unwrap_or(mode));
        // A failure ends the tour.
        changes.fetch_add(if changed.is_ok() { 1 } else { length }, Relaxed);
        Ok(changed?)
    })?[0];
    check_samples(findings, &vcpu, events, wanted);
    findings.note("modes", modes.len() as u64);
    findings.note("changes", changes.into_inner() as u64);
    Ok(())
}
