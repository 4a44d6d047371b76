//! The QEMU side of a VM: its memory, its process, and the threads that connect it to the devices.

use std::fs::File;
use std::io;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use devices::{Bus, ExitEvent, ExitReason, Interrupt};
use nix::unistd::Pid;
use observe::TranslatedSampler;
use tcg_plugin::protocol::{self, Request, Settings};
use vm_memory::{FileOffset, GuestMemoryMmap};
use vmm_error::{Context, Error, Remedy, Result};
use vmm_sys_util::eventfd::EventFd;
use vpmu_core::Mode;

use super::find::Qemu;
use super::firmware::rom;
use super::interrupts::Interrupts;
use super::process::{Launch, Process, memory_file};
use super::tsc::Reading;
use super::vcpus::{Shared, receive};
use crate::boot::layout;
use crate::config::{Config, Seccomp, VmConfig};
use crate::device_manager::Board;
use crate::seccomp::{Filter, Role};
use crate::threads;

pub const KERNEL_ARGUMENTS: &str = concat!(
    // QEMU drops a page's translations when the guest writes to it, but cannot see the VMM's devices
    // do so. Clearing each page before its next use drops them in time.
    "init_on_alloc=1",
    // Linux's checks of its clocks and for lockups would only catch the host's scheduler.
    " tsc=reliable nowatchdog",
    // The mitigations are for flaws of real CPUs, and testing the ciphers takes a tenth of the boot.
    " mitigations=off cryptomgr.notests",
    // Perf would take the first translation of its handler for the handler's usual cost, and throttle.
    " sysctl.kernel.perf_event_max_sample_rate=1000000 sysctl.kernel.perf_cpu_time_max_percent=0",
);

const START_TIMEOUT: Duration = Duration::from_secs(60);

const _: () = assert!(
    protocol::MMIO.start == layout::VIRTIO.start && protocol::MMIO.end == layout::VIRTIO.end
);

/// A VM before QEMU starts, while its devices are connected.
pub struct QemuBoard {
    memory: GuestMemoryMmap,
    file: Arc<File>,
    lines: Vec<(Interrupt, u32)>,
    doorbells: Vec<(u64, EventFd)>,
    first_reading: Reading,
}

impl QemuBoard {
    pub fn new(config: &VmConfig) -> Result<Self> {
        let (first_reading, size) = (Reading::now(), config.memory.size);
        let action = "allocate the guest's memory";
        let file = memory_file("guest", b"").and_then(|file| file.set_len(size).map(|()| file));
        let file = Arc::new(file.cannot(action)?);
        // QEMU splits its memory at the same gap.
        let ranges = layout::ram_ranges(size).into_iter().map(|(start, length)| {
            let offset = FileOffset::from_arc(file.clone(), start.0.min(layout::DEVICE_GAP));
            (start, length.try_into().expect("the host is 64-bit"), Some(offset))
        });
        let memory = GuestMemoryMmap::from_ranges_with_files(ranges).cannot(action);
        let memory = memory.or_try("a smaller --memory size=").in_field("memory.size")?;
        Ok(Self { memory, file, lines: Vec::new(), doorbells: Vec::new(), first_reading })
    }
}

impl Board for QemuBoard {
    fn memory(&self) -> &GuestMemoryMmap {
        &self.memory
    }

    fn interrupt(&mut self, irq: u32) -> Result<Interrupt> {
        Interrupt::new().inspect(|line| self.lines.push((line.clone(), irq)))
    }

    fn add_doorbell(&mut self, address: u64, event: &EventFd) -> std::io::Result<()> {
        event.try_clone().map(|event| self.doorbells.push((address, event)))
    }
}

/// Dropping this stops QEMU and the threads.
pub struct QemuVm {
    pub qemu: Qemu,
    pub memory: GuestMemoryMmap,
    pub pmu_mode: Mode,
    pub tsc_khz: u32,
    /// The IDs of QEMU's threads that run the vCPUs.
    pub vcpu_threads: Vec<Pid>,
    process: Process,
    shared: Arc<Shared>,
    threads: Vec<(JoinHandle<()>, Pid)>,
    exit: Arc<ExitEvent>,
}

extern "C" fn only_interrupt(_: libc::c_int, _: *mut libc::siginfo_t, _: *mut libc::c_void) {}

/// Returns the ID of the vCPU's thread.
fn await_start(socket: &UnixStream) -> io::Result<Pid> {
    socket.set_read_timeout(Some(START_TIMEOUT))?;
    let Some(Request::Started(thread)) = receive(socket)? else {
        return Err(io::ErrorKind::InvalidData.into());
    };
    socket.set_read_timeout(None)?;
    thread.try_into().map(Pid::from_raw).map_err(io::Error::other)
}

impl QemuVm {
    /// The guest runs as far as its first access to a device, and waits there to be [resumed](Self::resume).
    pub fn start(
        qemu: Qemu,
        QemuBoard { memory, file, lines, doorbells, first_reading }: QemuBoard,
        (entry_point, bus): (u64, &Arc<Bus>),
        (config, options): (&VmConfig, &Config),
        exit: &Arc<ExitEvent>,
    ) -> Result<Self> {
        let (tsc_khz, has_pmu) = (first_reading.khz_since(), !config.pmu.is_off());
        let sample_microseconds = options
            .profile
            .as_ref()
            .map_or(0, |profile| TranslatedSampler::microseconds(profile, tsc_khz));
        let launch = Launch {
            qemu: &qemu,
            memory: &file,
            rom: &rom(entry_point),
            settings: Settings { tsc_khz, has_pmu, sample_microseconds, ..Settings::default() },
            is_sandboxed: options.seccomp == Seccomp::On,
        };
        let (mut process, sockets) = Process::start(&launch, config)?;
        let vcpu_threads: Vec<_> = match sockets.vcpus.iter().map(await_start).collect() {
            Ok(threads) => threads,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                let seconds = START_TIMEOUT.as_secs();
                return Err(Error::new(format!(
                    "QEMU has not run the guest after {seconds} seconds"
                ))
                .try_this(
                    "again when the host is less busy; `vmm-passthrough doctor` names the QEMU",
                ));
            }
            Err(_) => {
                return Err(process
                    .failure()
                    .unwrap_or_else(|| Error::new("QEMU ended without running the guest")));
            }
        };
        let shared = Arc::new(Shared {
            bus: bus.clone(),
            doorbells,
            sleeps: vcpu_threads.iter().map(|_| 0.into()).collect(),
            unknown_event: OnceLock::new(),
            sampler: OnceLock::new(),
            started: OnceLock::new(),
        });
        let mut vm = Self {
            qemu,
            memory,
            pmu_mode: if has_pmu { Mode::Software } else { Mode::Off },
            tsc_khz,
            vcpu_threads,
            process,
            shared,
            threads: Vec::new(),
            exit: exit.clone(),
        };

        threads::catch_kicks(only_interrupt)?;
        let filter = Filter::new(Role::QemuVcpu, options, config)?;
        for (index, socket) in (0..).zip(sockets.vcpus) {
            let shared = vm.shared.clone();
            let serve = move |exit: &ExitEvent| shared.serve(index, &socket, exit);
            vm.threads.push(threads::spawn(format!("vcpu{index}"), exit, &filter, serve)?);
        }
        let interrupts = Interrupts::new(sockets.qtest, lines)?;
        let filter = Filter::new(Role::QemuInterrupts, options, config)?;
        vm.threads
            .push(threads::spawn("interrupts".into(), exit, &filter, |_| interrupts.serve())?);
        Ok(vm)
    }

    /// Call this at most once, before the VM runs.
    pub fn set_sampler(&self, sampler: TranslatedSampler) {
        let _ = self.shared.sampler.set(sampler);
    }

    pub fn resume(&self) {
        let _ = self.shared.started.set(());
    }

    pub fn process_id(&self) -> u32 {
        self.process.id()
    }

    /// The name and the ID of each of the VMM's threads that serve QEMU.
    pub fn threads(&self) -> impl Iterator<Item = (String, Pid)> {
        self.threads
            .iter()
            .map(|(handle, id)| (handle.thread().name().unwrap_or_default().into(), *id))
    }

    /// If every vCPU is dormant, a number that stays the same until one wakes.
    pub fn dormancy(&self) -> Option<u64> {
        let sleeps = self.shared.sleeps.iter().map(|count| count.load(SeqCst));
        sleeps.map(|count| (count % 2 == 1).then_some(count)).sum()
    }

    /// Interrupts each thread that waits for a reader of the guest's output.
    pub fn kick(&self) {
        self.threads.iter().for_each(|(handle, _)| threads::kick(handle));
    }

    /// One line for the user, if a count of the guest's means nothing.
    pub fn warning(&self) -> Option<String> {
        let event = self.shared.unknown_event.get()?;
        Some(format!(
            "the guest asked for the raw event {event:#x}, which the software PMU does not count, so disregard that count; it has only instructions, branches and cycles"
        ))
    }

    /// Returns the reason for which the VM ended.
    pub fn stop(&mut self) -> Option<ExitReason> {
        self.exit.request(ExitReason::Quit);
        self.resume();
        self.process.kill();
        threads::join(self.threads.drain(..).map(|(handle, _)| handle).collect());
        self.exit.take_reason().map(|reason| match reason {
            ExitReason::TripleFault => self.process.failure().map_or(reason, ExitReason::Failed),
            _ => reason,
        })
    }
}

impl Drop for QemuVm {
    fn drop(&mut self) {
        self.stop();
    }
}
