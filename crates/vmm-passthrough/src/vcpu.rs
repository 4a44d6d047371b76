//! The threads that run vCPUs.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use kvm_bindings::{KVM_MP_STATE_HALTED, KVM_MP_STATE_RUNNABLE};
use kvm_ioctls::{VcpuExit, VcpuFd};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;
use vmm_sys_util::signal::{Killable, SIGRTMIN, register_signal_handler};
use x86::bits64::rflags::RFlags;

use crate::devices::{Devices, NOTHING_THERE};
use crate::ending::{Ending, Finish, Stop};
use crate::error::{Context, Error, Remedy, Result};

const KICK_INTERVAL: Duration = Duration::from_micros(200);

struct Thread {
    handle: JoinHandle<()>,
    /// At its last kick, only an NMI or an INIT could have woken it.
    dormant: Arc<AtomicBool>,
}

/// The running vCPUs. Dropping this stops them.
pub struct Vcpus {
    threads: Vec<Thread>,
    finish: Arc<Finish>,
}

extern "C" fn interrupt_only(_: libc::c_int, _: *mut libc::siginfo_t, _: *mut libc::c_void) {}

impl Vcpus {
    pub fn new(finish: &Arc<Finish>) -> Result<Self> {
        register_signal_handler(SIGRTMIN(), interrupt_only)
            .cannot("set up the signal that stops vCPUs")?;
        Ok(Self { threads: Vec::new(), finish: finish.clone() })
    }

    pub fn start(
        &mut self,
        mut vcpu: VcpuFd,
        host_cpus: Option<Vec<usize>>,
        devices: &Arc<Devices>,
    ) -> Result<()> {
        let dormant = Arc::new(AtomicBool::new(false));
        let (devices, finish, report) = (devices.clone(), self.finish.clone(), dormant.clone());
        let body = move || {
            let stop =
                catch_unwind(AssertUnwindSafe(|| match host_cpus.as_deref().map_or(Ok(()), pin) {
                    Ok(()) => run(&mut vcpu, &devices, &finish, &report),
                    Err(error) => Some(Stop::Failed(error)),
                }));
            let bug = |_| {
                Some(Stop::Failed(
                    Error::new("a vCPU's thread panicked").try_this("report this as a bug"),
                ))
            };
            if let Some(stop) = stop.unwrap_or_else(bug) {
                finish.reach(stop);
            }
        };
        let name = format!("vcpu{}", self.threads.len());
        let handle =
            thread::Builder::new().name(name).spawn(body).cannot("start a vCPU's thread")?;
        self.threads.push(Thread { handle, dormant });
        Ok(())
    }

    /// Whether every vCPU was dormant at the last [survey](Self::survey).
    pub fn all_dormant(&self) -> bool {
        self.threads.iter().all(|thread| thread.dormant.load(Relaxed))
    }

    pub fn forget_survey(&self) {
        self.threads.iter().for_each(|thread| thread.dormant.store(false, Relaxed));
    }

    /// Has each vCPU look at its own state, soon.
    pub fn survey(&self) {
        self.threads.iter().for_each(Thread::kick);
    }
}

impl Thread {
    fn kick(&self) {
        // It fails only if the thread has ended.
        let _ = self.handle.kill(SIGRTMIN());
    }
}

impl Drop for Vcpus {
    fn drop(&mut self) {
        self.finish.reach(Stop::Ended(Ending::Quit));
        // Again and again, as a signal that lands just before a blocking call does not interrupt it.
        while self.threads.iter().any(|thread| !thread.handle.is_finished()) {
            self.threads.iter().for_each(Thread::kick);
            thread::sleep(KICK_INTERVAL);
        }
        for thread in self.threads.drain(..) {
            let _ = thread.handle.join();
        }
    }
}

fn pin(host_cpus: &[usize]) -> Result<()> {
    let mut set = CpuSet::new();
    (host_cpus.iter().try_for_each(|&cpu| set.set(cpu)))
        .and_then(|()| sched_setaffinity(Pid::from_raw(0), &set))
        .map_err(std::io::Error::from)
        .cannot(format_args!("pin a vCPU to the host's CPUs {host_cpus:?}"))
        .or_try("an affinity with CPUs that `taskset -pc $$` lists")
}

/// Returns `None` if something else ended the VM.
fn run(
    vcpu: &mut VcpuFd,
    devices: &Devices,
    finish: &Finish,
    dormant: &AtomicBool,
) -> Option<Stop> {
    let failure = |what: String| {
        Error::new(what).try_this("see dmesg, and check the host with `vmm-passthrough doctor`")
    };
    while !finish.is_reached() {
        match vcpu.run() {
            Ok(VcpuExit::IoIn(port, data)) => devices.read(port, data),
            Ok(VcpuExit::IoOut(port, data)) => {
                if let Some(stop) = devices.write(port, data) {
                    return Some(stop);
                }
            }
            Ok(VcpuExit::MmioRead(_, data)) => data.fill(NOTHING_THERE),
            Ok(VcpuExit::MmioWrite(..)) => {}
            Ok(VcpuExit::Shutdown) => return Some(Stop::TripleFault),
            Ok(exit) => {
                let exit = format!("{exit:?}");
                let address = vcpu.get_regs().map_or(0, |registers| registers.rip);
                return Some(Stop::Failed(failure(format!(
                    "KVM could not run the guest at {address:#x}: {exit}"
                ))));
            }
            Err(error) if error.errno() == libc::EINTR => dormant.store(is_dormant(vcpu), Relaxed),
            // A secondary vCPU has been woken for the first time.
            Err(error) if error.errno() == libc::EAGAIN => {}
            Err(error) => {
                return Some(Stop::Failed(failure(format!(
                    "KVM could not run the guest: {error}"
                ))));
            }
        }
    }
    None
}

fn is_dormant(vcpu: &VcpuFd) -> bool {
    match vcpu.get_mp_state().map(|state| state.mp_state) {
        Ok(KVM_MP_STATE_RUNNABLE) | Err(_) => false,
        Ok(KVM_MP_STATE_HALTED) => {
            vcpu.get_regs().is_ok_and(|registers| registers.rflags & RFlags::FLAGS_IF.bits() == 0)
        }
        Ok(_) => true,
    }
}
