//! The threads that run vCPUs.

use std::cell::Cell;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use devices::{Bus, ExitEvent, ExitReason};
use kvm_bindings::{KVM_MP_STATE_HALTED, KVM_MP_STATE_RUNNABLE};
use kvm_ioctls::{VcpuExit, VcpuFd};
use nix::unistd::Pid;
use observe::VcpuObserver;
use vmm_error::{Error, Result};
use vpmu_core::VcpuPmu;
use x86::bits64::rflags::RFlags;

use crate::seccomp::Filter;
use crate::threads::{self, KICK_INTERVAL};
use crate::xsave::XsaveSize;

/// A vCPU takes no requests while it waits for the reader of its output.
const PATIENCE: Duration = Duration::from_secs(5);

/// What only a vCPU's own thread touches.
pub struct Vcpu {
    pub index: u32,
    pub fd: VcpuFd,
    pub pmu: VcpuPmu,
    pub xsave: XsaveSize,
    pub paused: bool,
    pub observer: Option<Box<dyn VcpuObserver>>,
}

type Request = Box<dyn FnOnce(&mut Vcpu) + Send>;

#[derive(Default)]
struct Flags {
    has_requests: AtomicBool,
    /// At its last kick, only an NMI or an INIT could have woken the vCPU.
    dormant: AtomicBool,
}

struct Thread {
    handle: JoinHandle<()>,
    id: Pid,
    requests: Sender<Request>,
    flags: Arc<Flags>,
}

/// The running vCPUs. Dropping this stops them.
pub struct Vcpus {
    threads: Vec<Thread>,
    exit: Arc<ExitEvent>,
}

thread_local! {
    /// The `immediate_exit` of the vCPU that this thread runs.
    static IMMEDIATE_EXIT: Cell<*mut u8> = const { Cell::new(ptr::null_mut()) };
}

/// A signal that lands just before KVM_RUN would not interrupt it, so it leaves word.
extern "C" fn keep_out_of_guest(_: libc::c_int, _: *mut libc::siginfo_t, _: *mut libc::c_void) {
    let flag = IMMEDIATE_EXIT.get();
    if !flag.is_null() {
        // SAFETY: it is set only while this thread owns the vCPU, which keeps the page mapped.
        unsafe { flag.write_volatile(1) };
    }
}

/// Points [`IMMEDIATE_EXIT`] at a vCPU, which must outlive this.
struct Interruptible;

impl Interruptible {
    fn new(vcpu: &mut VcpuFd) -> Self {
        IMMEDIATE_EXIT.set(&raw mut vcpu.get_kvm_run().immediate_exit);
        Self
    }
}

impl Drop for Interruptible {
    fn drop(&mut self) {
        IMMEDIATE_EXIT.set(ptr::null_mut());
    }
}

impl Vcpus {
    pub fn new(exit: &Arc<ExitEvent>) -> Result<Self> {
        threads::catch_kicks(keep_out_of_guest)?;
        Ok(Self { threads: Vec::new(), exit: exit.clone() })
    }

    pub fn start(&mut self, vcpu: Vcpu, bus: &Arc<Bus>, filter: &Filter) -> Result<()> {
        let ((requests, inbox), flags) = (mpsc::channel(), Arc::<Flags>::default());
        let (name, bus, own_flags) = (format!("vcpu{}", vcpu.index), bus.clone(), flags.clone());
        let (handle, id) = threads::spawn(name, &self.exit, filter, move |exit| {
            run(vcpu, &bus, exit, &inbox, &own_flags)
        })?;
        self.threads.push(Thread { handle, id, requests, flags });
        Ok(())
    }

    fn send(&self, request: impl Fn() -> Request) {
        for thread in &self.threads {
            // Sending fails only if the thread has ended, which ends the VM.
            let _ = thread.requests.send(request());
            thread.flags.has_requests.store(true, SeqCst);
        }
    }

    /// The IDs of the vCPUs' threads, indexed by vCPU.
    pub fn ids(&self) -> impl Iterator<Item = Pid> {
        self.threads.iter().map(|thread| thread.id)
    }

    pub fn resume(&self) {
        self.send(|| Box::new(|vcpu| vcpu.paused = false));
    }

    /// Has each vCPU's thread do some work between two instructions, and returns the results in order.
    pub fn each<T: Send + 'static>(
        &self,
        work: impl Fn(&mut Vcpu) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Vec<T>> {
        let ((report, reports), work) = (mpsc::channel(), Arc::new(work));
        self.send(|| {
            let (report, work) = (report.clone(), work.clone());
            Box::new(move |vcpu| drop(report.send((vcpu.index, work(vcpu)))))
        });
        drop(report);

        let (started, mut results) = (Instant::now(), Vec::new());
        while results.len() < self.threads.len() {
            self.threads
                .iter()
                .filter(|thread| thread.flags.has_requests.load(SeqCst))
                .for_each(Thread::kick);
            match reports.recv_timeout(KICK_INTERVAL) {
                Ok(result) => results.push(result),
                Err(RecvTimeoutError::Timeout) if started.elapsed() < PATIENCE => {}
                Err(RecvTimeoutError::Timeout) => {
                    return Err(Error::new("a vCPU does not answer")
                        .try_this("read the guest's output, for which it may be waiting"));
                }
                Err(RecvTimeoutError::Disconnected) => return Err(Error::new("the VM has ended")),
            }
        }
        results.sort_by_key(|(index, _)| *index);
        results.into_iter().map(|(_, result)| result).collect()
    }

    /// Whether every vCPU was dormant at the last [probe](Self::probe).
    pub fn all_dormant(&self) -> bool {
        self.threads.iter().all(|thread| thread.flags.dormant.load(SeqCst))
    }

    pub fn forget_probe(&self) {
        self.threads.iter().for_each(|thread| thread.flags.dormant.store(false, SeqCst));
    }

    /// Has each vCPU look at its own state, soon.
    pub fn probe(&self) {
        self.threads.iter().for_each(Thread::kick);
    }

    pub fn stop(&mut self) {
        self.exit.request(ExitReason::Quit);
        self.resume();
        threads::join(self.threads.drain(..).map(|thread| thread.handle).collect());
    }
}

impl Thread {
    fn kick(&self) {
        threads::kick(&self.handle);
    }
}

impl Drop for Vcpus {
    fn drop(&mut self) {
        self.stop();
    }
}

fn run(
    mut vcpu: Vcpu,
    bus: &Bus,
    exit: &ExitEvent,
    inbox: &Receiver<Request>,
    flags: &Flags,
) -> Result<()> {
    let failure = |what: String| {
        Error::new(what).try_this("see dmesg, and check the host with `vmm-passthrough doctor`")
    };
    let _interruptible = Interruptible::new(&mut vcpu.fd);
    handle_requests(&mut vcpu, inbox, flags);
    while !exit.is_requested() {
        // An access to a device is complete only once KVM_RUN has been called again.
        let has_requests = flags.has_requests.load(SeqCst);
        vcpu.fd.set_kvm_immediate_exit(has_requests.into());
        if let Some(observer) = &mut vcpu.observer {
            observer.before_entry(&mut vcpu.fd);
        }
        match vcpu.fd.run() {
            Ok(VcpuExit::IoIn(port, data)) => bus.pio_read(port, data),
            Ok(VcpuExit::IoOut(port, data)) => bus.pio_write(port, data),
            Ok(VcpuExit::MmioRead(address, data)) => bus.mmio_read(address, data),
            Ok(VcpuExit::MmioWrite(address, data)) => bus.mmio_write(address, data),
            Ok(VcpuExit::Shutdown) => exit.request(ExitReason::TripleFault),
            Ok(other) => {
                let other = format!("{other:?}");
                let address = vcpu.fd.get_regs().map_or(0, |registers| registers.rip);
                return Err(failure(format!(
                    "KVM could not run the guest at {address:#x}: {other}"
                )));
            }
            Err(error) if error.errno() == libc::EINTR && has_requests => {
                handle_requests(&mut vcpu, inbox, flags)
            }
            Err(error) if error.errno() == libc::EINTR => {
                let was_sampled = vcpu
                    .observer
                    .as_mut()
                    .is_some_and(|observer| observer.after_signal(&mut vcpu.fd));
                flags.dormant.store(!was_sampled && is_dormant(&vcpu.fd), SeqCst);
            }
            // A secondary vCPU has been woken for the first time.
            Err(error) if error.errno() == libc::EAGAIN => {}
            Err(error) => return Err(failure(format!("KVM could not run the guest: {error}"))),
        }
    }
    Ok(())
}

/// Returns when no request is left, and the vCPU is not paused.
fn handle_requests(vcpu: &mut Vcpu, inbox: &Receiver<Request>, flags: &Flags) {
    loop {
        flags.has_requests.store(false, SeqCst);
        let Some(request) = (if vcpu.paused { inbox.recv().ok() } else { inbox.try_recv().ok() })
        else {
            return;
        };
        request(vcpu);
    }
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
