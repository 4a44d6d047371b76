//! Starts the threads that serve a guest, and interrupts, pins and ends them.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use devices::{ExitEvent, ExitReason};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::{Pid, gettid};
use vmm_error::{Context, Error, Remedy, Result};
use vmm_sys_util::signal::{Killable, SIGRTMIN, SignalHandler, register_signal_handler};

use crate::config::CpusConfig;
use crate::seccomp::Filter;

/// A kick repeats at this interval, as a signal just before a blocking call does not interrupt the call.
pub const KICK_INTERVAL: Duration = Duration::from_micros(500);

/// Returns the thread's ID too. If the body fails or panics, that ends the VM.
pub fn spawn(
    name: String,
    exit: &Arc<ExitEvent>,
    filter: &Filter,
    body: impl FnOnce(&ExitEvent) -> Result<()> + Send + 'static,
) -> Result<(JoinHandle<()>, Pid)> {
    let (exit, filter, (send_id, receive_id)) = (exit.clone(), filter.clone(), mpsc::channel());
    let bug = Error::new(format!("the thread {name} panicked")).try_this("report this as a bug");
    let guarded = move || {
        let _ = send_id.send(gettid());
        let filtered = AssertUnwindSafe(|| filter.apply().and_then(|()| body(&exit)));
        if let Err(error) = catch_unwind(filtered).unwrap_or(Err(bug)) {
            exit.request(ExitReason::Failed(error));
        }
    };
    let handle = thread::Builder::new().name(name).spawn(guarded).cannot("start a thread")?;
    Ok((handle, receive_id.recv().cannot("start a thread")?))
}

pub fn catch_kicks(handler: SignalHandler) -> Result<()> {
    register_signal_handler(SIGRTMIN(), handler).cannot("set up the signal that stops vCPUs")
}

pub fn kick(thread: &JoinHandle<()>) {
    // The signal fails only if the thread has ended.
    let _ = thread.kill(SIGRTMIN());
}

/// Kicks threads that have been told to end, until they have.
pub fn join(threads: Vec<JoinHandle<()>>) {
    while threads.iter().any(|thread| !thread.is_finished()) {
        threads.iter().for_each(kick);
        thread::sleep(KICK_INTERVAL);
    }
    threads.into_iter().for_each(|thread| drop(thread.join()));
}

pub fn pin_vcpu(thread: Pid, host_cpus: &[usize]) -> Result<()> {
    let mut set = CpuSet::new();
    (host_cpus.iter().try_for_each(|&cpu| set.set(cpu)))
        .and_then(|()| sched_setaffinity(thread, &set))
        .map_err(std::io::Error::from)
        .cannot(format_args!("pin a vCPU to the host's CPUs {host_cpus:?}"))
        .or_try("an affinity with CPUs that `taskset -pc $$` lists")
}

/// The host CPUs that any vCPU may run on. One without an affinity has that of the calling thread.
pub fn cpus_of_vcpus(cpus: &CpusConfig) -> Vec<usize> {
    let mut all = Vec::from_iter(cpus.affinity.iter().flat_map(|it| &it.host_cpus).copied());
    if (0..cpus.boot_vcpus).any(|vcpu| cpus.affinity.iter().all(|it| it.vcpu != vcpu)) {
        let inherited = sched_getaffinity(Pid::from_raw(0));
        let may_use = |&cpu: &usize| inherited.and_then(|set| set.is_set(cpu)) != Ok(false);
        all.extend((0..CpuSet::count()).filter(may_use));
    }
    all
}
