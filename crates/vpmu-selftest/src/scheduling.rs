//! Putting threads on CPUs, and in each other's way.

use std::thread::{self, ScopedJoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::{Pid, getpid};
use vpmu_core::{CoreKind, Cpu};

const THIS_THREAD: Pid = Pid::from_raw(0);
const PREEMPTION_INTERVAL: Duration = Duration::from_micros(70);

/// The CPUs that the process may use, from the last: CPU 0 may not allow direct delivery. On a
/// hybrid CPU, only those of the fastest kind among them.
pub fn usable_cpus() -> Result<Vec<usize>> {
    let set = sched_getaffinity(getpid())?;
    let mut cpus =
        Vec::from_iter((0..CpuSet::count()).rev().filter(|&cpu| set.is_set(cpu) == Ok(true)));
    let kinds = CoreKind::all_of(&Cpu::probe());
    if let Some(kind) = kinds.iter().find(|kind| cpus.iter().any(|&cpu| kind.contains(cpu))) {
        cpus.retain(|&cpu| kind.contains(cpu));
    }
    Ok(cpus)
}

fn pin_to_all(thread: Pid, cpus: &[usize]) -> Result<()> {
    let mut set = CpuSet::new();
    cpus.iter().try_for_each(|&cpu| set.set(cpu))?;
    sched_setaffinity(thread, &set).context("pinning a thread")
}

pub fn pin(thread: Pid, cpu: usize) -> Result<()> {
    pin_to_all(thread, &[cpu])
}

/// Keeps this thread, and those that it starts from now on, on the usable CPUs.
pub fn stay_on_usable_cpus() -> Result<()> {
    pin_to_all(THIS_THREAD, &usable_cpus()?)
}

/// Pins this thread, and those that it starts from now on.
pub fn pin_this_thread(cpu: usize) -> Result<()> {
    pin(THIS_THREAD, cpu)
}

pub fn set_policy(policy: libc::c_int, sched_priority: libc::c_int) -> Result<()> {
    // It is the bare system call, as musl's function of this name always fails.
    // SAFETY: the call only reads the kernel's `struct sched_param`, which is this one integer.
    let status = unsafe {
        libc::syscall(libc::SYS_sched_setscheduler, 0, policy, &raw const sched_priority)
    };
    ensure!(status == 0, "setting a thread's policy: {}", std::io::Error::last_os_error());
    Ok(())
}

pub fn join<T>(thread: ScopedJoinHandle<Result<T>>) -> Result<T> {
    thread.join().map_err(|_| anyhow!("a thread panicked"))?
}

/// Runs each job on a thread of the lowest priority, all on one CPU, and preempts them at short
/// intervals to call `meanwhile`. Returns their results in order.
pub fn preempted<T: Send>(
    jobs: impl IntoIterator<Item: FnOnce() -> Result<T> + Send>,
    mut meanwhile: impl FnMut() -> Result<()>,
) -> Result<Vec<T>> {
    pin_this_thread(usable_cpus()?[0])?;
    thread::scope(|scope| {
        let start = |job| scope.spawn(|| run_at_lowest_priority(job));
        let threads: Vec<_> = jobs.into_iter().map(start).collect();
        // The fair scheduler may let even those run on. Without the privilege, it has to do.
        let _ = set_policy(libc::SCHED_FIFO, 1);
        let mut outcome = Ok(());
        while outcome.is_ok() && !threads.iter().all(ScopedJoinHandle::is_finished) {
            thread::sleep(PREEMPTION_INTERVAL);
            outcome = meanwhile();
        }
        outcome.and(set_policy(libc::SCHED_OTHER, 0))?;
        threads.into_iter().map(join).collect()
    })
}

fn run_at_lowest_priority<T>(job: impl FnOnce() -> Result<T>) -> Result<T> {
    set_policy(libc::SCHED_IDLE, 0)?;
    job()
}
