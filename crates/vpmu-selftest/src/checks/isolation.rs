//! Those who take turns on a CPU's PMU see nothing of each other.

use anyhow::{Context, Result};
use perf_event::events::Hardware;
use perf_event::{Builder, Counter};
use vpmu_core::Mode;

use super::host_work::{require_sharing, take_branches};
use super::sampling::{LONG_RUN, PERIOD, check_samples, sample_side_by_side};
use crate::guest::Op::{self, Branches, Rdpmc, Read, Write};
use crate::guest::registers::*;
use crate::guest::{Field, TestVm, Vcpu};
use crate::report::{Findings, Skip};
use crate::scheduling::{pin_this_thread, preempted, usable_cpus};

/// What a program reads, and after that the overflow bits.
fn read_with_overflows(vcpu: &mut Vcpu, program: &[Op]) -> Result<Vec<u64>> {
    let mut values = vcpu.read_all(program)?;
    values.extend(vcpu.overflows()?);
    Ok(values)
}

/// On AMD they are those of the data fabric and the L3 cache, which only a trusted guest may read.
fn hidden_counters(mode: Mode) -> Vec<Op> {
    match mode {
        _ if is_intel() => vec![Rdpmc(RDPMC_FIXED + 3), Rdpmc(RDPMC_METRICS)],
        Mode::Trusted => Vec::new(),
        _ => (6..28).map(Rdpmc).collect(),
    }
}

pub fn registers(mode: Mode, findings: &mut Findings) -> Result<()> {
    pin_this_thread(usable_cpus()?[0])?;
    let (vm, mut owner) = TestVm::new(mode)?;
    let (_other_vm, mut snoop) = TestVm::new(mode)?;
    let (general, fixed) = (0..vm.counters(), 0..if is_intel() { 3 } else { 0 });

    // Each register gets a value, and each general counter its overflow bit.
    let mut marks: Vec<_> = general
        .clone()
        .flat_map(|index| {
            [Write(selector(index), user_branches()), Write(counter(index), WRAP - 1)]
        })
        .collect();
    marks.extend(fixed.clone().map(|index| Write(FIXED_COUNTER + index, 0x5ec2e7)));
    marks.extend(is_intel().then_some(Write(FIXED_CTRL, 0x111 * FIXED_IN_RING_3)));
    marks.push(Branches(1000));
    let mut look: Vec<Op> =
        general.flat_map(|index| [Rdpmc(index), Read(selector(index))]).collect();
    look.extend(fixed.map(|index| Rdpmc(RDPMC_FIXED + index)));
    let marked = read_with_overflows(&mut owner, &[&marks[..], &look].concat())?;
    findings.exactly("unmarked", marked.iter().filter(|&&value| value == 0).count() as u64, 0);

    // The snoop enables a counter that counts nothing, so that it too is given the hardware. It also
    // tries the counters that its CPUID leaves out, which may fault instead.
    let (control, idling) =
        if is_intel() { (FIXED_CTRL, FIXED_IN_RING_3) } else { (selector(0), ENABLED) };
    for (name, own) in [("seen_when_idle", 0), ("seen_when_loaded", idling)] {
        let mut seen =
            read_with_overflows(&mut snoop, &[&[Write(control, own)], &look[..]].concat())?;
        seen.extend(snoop.try_run(&hidden_counters(mode))?.into_iter().flatten());
        findings.exactly(
            name,
            seen.iter().filter(|&&value| value & !(own & ENABLED) != 0).count() as u64,
            0,
        );
    }

    let afterwards = read_with_overflows(&mut owner, &look)?;
    findings.exactly(
        "changed",
        marked.iter().zip(afterwards).filter(|&(&before, after)| before != after).count() as u64,
        0,
    );
    Ok(())
}

pub fn two_vms(mode: Mode, findings: &mut Findings) -> Result<()> {
    let ((vm, first), (_other_vm, second)) = (TestVm::new(mode)?, TestVm::new(mode)?);
    sample_side_by_side(findings, &mut [first, second])?;
    findings.note("switches", vm.pmu.statistics()?.pmu_switches.loads);
    Ok(())
}

pub fn emulated_neighbour(mode: Mode, findings: &mut Findings) -> Result<()> {
    let (vm, first) = TestVm::new(mode)?;
    require_sharing(&vm)?;
    let (_other_vm, second) = TestVm::new(Mode::Emulated)?;
    sample_side_by_side(findings, &mut [first, second])
}

/// Counts this thread's user branches, and would count its guest's. A period of 0 takes no samples.
fn host_branch_counter(period: u64) -> Result<Counter> {
    Builder::new(Hardware::BRANCH_INSTRUCTIONS)
        .sample_period(period)
        .build()
        .context(Skip("this user may not use perf"))
}

fn count_host_branches(branches: u64) -> Result<u64> {
    let mut counter = host_branch_counter(0)?;
    counter.enable()?;
    take_branches(branches);
    counter.disable()?;
    Ok(counter.read()?)
}

pub fn host_process(mode: Mode, findings: &mut Findings) -> Result<()> {
    let (vm, mut vcpu) = TestVm::new(mode)?;
    require_sharing(&vm)?;
    // The least of a few: the first use of a library call costs more, and so does an interrupt.
    let overhead = (0..4).try_fold(u64::MAX, |least, _| {
        count_host_branches(1).map(|branches| least.min(branches.saturating_sub(1)))
    })?;

    vcpu.start_sampling(user_branches(), PERIOD, AS_NMI)?;
    let jobs: [Box<dyn FnOnce() -> Result<u64> + Send>; 2] = [
        Box::new(|| vcpu.sample(&[Branches(LONG_RUN)])),
        Box::new(|| count_host_branches(2 * LONG_RUN)),
    ];
    let counts = preempted(jobs, || Ok(()))?;
    check_samples(findings, &vcpu, counts[0], LONG_RUN);
    findings.count("host_branches", counts[1].saturating_sub(overhead), 2 * LONG_RUN);
    findings.note("switches", vm.pmu.statistics()?.pmu_switches.loads);
    Ok(())
}

/// A host event on the vCPU's own thread gets none of the guest's counts, and owns up to the gap.
pub fn host_event_is_blind(mode: Mode, findings: &mut Findings) -> Result<()> {
    let (vm, mut vcpu) = TestVm::new(mode)?;
    require_sharing(&vm)?;
    vcpu.start_sampling(user_branches(), PERIOD, AS_NMI)?;
    let mut counter = host_branch_counter(0)?;
    counter.enable()?;
    let events = vcpu.sample(&[Branches(LONG_RUN)])?;
    counter.disable()?;

    check_samples(findings, &vcpu, events, LONG_RUN);
    let host = counter.read_count_and_time()?;
    findings.at_least("host_branches", host.count, 1);
    findings.at_most("guest_percent_seen", 100 * host.count / LONG_RUN, 0);
    findings.at_most("running_percent", 100 * host.time_running / host.time_enabled.max(1), 50);
    Ok(())
}

/// The guest exits from inside its NMI handler. Were NMIs still blocked, this thread would get no
/// PMI until the host's next IRET.
pub fn nmi_blocking(mode: Mode, findings: &mut Findings) -> Result<()> {
    const SAMPLES: u64 = 20;

    pin_this_thread(usable_cpus()?[0])?;
    let (vm, mut vcpu) = TestVm::new(mode)?;
    require_sharing(&vm)?;
    vcpu.start_sampling(user_branches(), PERIOD, AS_NMI)?;
    vcpu.mailbox.set(Field::StopInHandler, 1);
    let mut sampler = host_branch_counter(PERIOD)?.sampled(4096)?;
    // A page fault would end in an IRET, so the loop's page is touched now.
    take_branches(1);

    sampler.enable()?;
    vcpu.try_run(&[Branches(10 * PERIOD)])?;
    take_branches(SAMPLES * PERIOD);
    sampler.disable()?;

    findings.exactly("guest_samples", vcpu.mailbox.get(Field::Samples), 1);
    let samples = std::iter::from_fn(|| sampler.next_record().map(drop)).count();
    findings.at_least("host_samples", samples as u64, SAMPLES);
    Ok(())
}
