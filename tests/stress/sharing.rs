//! Guests that count on CPU 1, while the host has other work for that CPU.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use perf_event::Builder;
use perf_event::events::Hardware;
use vpmu_core::{Mode, Scope};
use vpmu_selftest::guest::Op::{Cpuids, Rdpmc, Write};
use vpmu_selftest::guest::TestVm;
use vpmu_selftest::guest::registers::*;
use vpmu_selftest::scheduling::{join, pin_this_thread, set_policy};

const VCPU_CPU: usize = 1;
const ROUNDS: u64 = 50;

/// Repeats `work` for as long as a thread on `cpu` wakes to `meddle`.
fn beside(
    cpu: usize,
    meddle: impl Fn() -> Result<()> + Sync,
    mut work: impl FnMut() -> Result<()>,
) -> Result<()> {
    let done = AtomicBool::new(false);
    let in_rounds = || {
        pin_this_thread(cpu)?;
        set_policy(libc::SCHED_FIFO, 1)?;
        (0..ROUNDS).try_for_each(|_| {
            thread::sleep(Duration::from_micros(30));
            meddle()
        })
    };
    thread::scope(|scope| {
        let meddler = scope.spawn(|| {
            let outcome = in_rounds();
            done.store(true, Relaxed);
            outcome
        });
        while !done.load(Relaxed) {
            work()?;
        }
        join(meddler)
    })
}

/// Counts ring 0's branches over exits from ring 3, and prints the most that one run has had.
fn count_kernel_beside(
    mode: Mode,
    cpu: usize,
    meddle: impl Fn() -> Result<()> + Sync,
) -> Result<()> {
    let (_vm, mut vcpu) = TestVm::new(mode)?;
    let [] = vcpu.run(&[Write(selector(0), kernel_branches())])?;
    let mut count = || vcpu.run(&[Write(counter(0), 0), Cpuids(500), Rdpmc(0)]);
    let ([alone], mut most) = (count()?, 0);
    beside(cpu, meddle, || count().map(|[branches]| most = most.max(branches)))?;
    println!("alone={alone} most={most}");
    Ok(())
}

/// Another CPU opens and closes events on the guest's, each of which must be timed rightly.
pub fn count_while_events_change(mode: Mode) -> Result<()> {
    pin_this_thread(VCPU_CPU)?;
    count_kernel_beside(mode, 0, || {
        let opened = Instant::now();
        let mut builder = Builder::new(Hardware::BRANCH_INSTRUCTIONS);
        builder.any_pid().one_cpu(VCPU_CPU).exclude_kernel(false).exclude_guest(true);
        let time = builder.enabled(true).build()?.read_count_and_time()?.time_enabled;
        ensure!(u128::from(time) <= opened.elapsed().as_nanos(), "an event lasted {time} ns");
        Ok(())
    })
}

/// The vCPU's thread has an event of its own, which perf switches at each preemption.
pub fn count_while_preempted(mode: Mode) -> Result<()> {
    pin_this_thread(VCPU_CPU)?;
    let _event = Builder::new(Hardware::BRANCH_INSTRUCTIONS).enabled(true).build()?;
    count_kernel_beside(mode, VCPU_CPU, || Ok(()))
}

/// In domain scope the thread works in user space, while another CPU reads this one's MSRs.
pub fn count_through_cross_calls(mode: Mode) -> Result<()> {
    pin_this_thread(VCPU_CPU)?;
    let (_vm, mut vcpu) = TestVm::with(mode, |plan| plan.with_scope(Scope::Domain))?;
    let (msrs, mut turns) = (File::open(format!("/dev/cpu/{VCPU_CPU}/msr"))?, 0_u64);
    let [] = vcpu.run(&[Write(selector(0), user_branches())])?;
    beside(
        0,
        || Ok(msrs.read_exact_at(&mut [0; 8], LVTPC.into())?),
        || {
            turns += 1;
            Ok(())
        },
    )?;
    let [branches] = vcpu.run(&[Rdpmc(0)])?;
    println!("turns={turns} branches={branches}");
    Ok(())
}
