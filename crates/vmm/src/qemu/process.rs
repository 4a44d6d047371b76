//! QEMU's process: its command line, the files that it inherits, and its end.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use devices::last_words;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{SigSet, Signal};
use tcg_plugin::protocol::Settings;
use vmm_error::{Context, Error, Result};

use super::find::Qemu;
use crate::config::VmConfig;

/// The clock is the one device of QEMU's that a guest needs, as it has no kvmclock to tell the date.
const MACHINE: &str =
    "microvm,memory-backend=ram,acpi=off,pic=off,pit=off,rtc=on,isa-serial=off,x-option-roms=off";

/// All that the translator can do, whatever the host. Linux takes an architectural PMU only from
/// Intel, and with a model that it does not know it offers no events but those in CPUID. Five levels
/// of paging and "fast" string instructions are slow when translated. The plugin needs an xAPIC.
const CPU: &str = "max,vendor=GenuineIntel,family=6,model=254,stepping=0,level=0x16,\
    model-id=Translated by QEMU; counts are not a real CPU's,\
    la57=off,erms=off,fsrm=off,fzrm=off,fsrs=off,fsrc=off,x2apic=off,monitor=off,svm=off";

const SANDBOX: &str = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny";

/// What QEMU needs beside the VM's configuration.
pub struct Launch<'a> {
    pub qemu: &'a Qemu,
    pub memory: &'a File,
    pub rom: &'a [u8],
    pub settings: Settings,
    pub is_sandboxed: bool,
}

/// The VMM's ends of QEMU's sockets.
pub struct Sockets {
    pub vcpus: Vec<UnixStream>,
    pub qtest: UnixStream,
}

/// Dropping this kills QEMU.
pub struct Process {
    child: Child,
    log: File,
}

pub fn memory_file(name: &str, contents: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create(name, MFdFlags::MFD_CLOEXEC)?);
    file.write_all(contents).map(|()| file)
}

/// Copies descriptors to consecutive numbers.
fn in_a_row(descriptors: &[BorrowedFd]) -> io::Result<Vec<OwnedFd>> {
    let mut row = Vec::<OwnedFd>::new();
    let mut next = libc::STDERR_FILENO + 1;
    while let Some(descriptor) = descriptors.get(row.len()) {
        let number = fcntl(descriptor, FcntlArg::F_DUPFD_CLOEXEC(next))?;
        // SAFETY: the descriptor is new.
        let copy = unsafe { OwnedFd::from_raw_fd(number) };
        if number == next {
            row.push(copy);
            next += 1;
        } else {
            row.clear();
            next = number;
        }
    }
    Ok(row)
}

impl Process {
    pub fn start(launch: &Launch, config: &VmConfig) -> Result<(Self, Sockets)> {
        Self::spawn(launch, config).cannot(format_args!("start {:?}", launch.qemu.path))
    }

    fn spawn(launch: &Launch, config: &VmConfig) -> io::Result<(Self, Sockets)> {
        let (cpus, size) = (config.cpus.boot_vcpus, config.memory.size);
        let pairs = (0..cpus).map(|_| UnixStream::pair()).collect::<io::Result<Vec<_>>>()?;
        let (vcpus, their_vcpus): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
        let their_vcpus = in_a_row(&Vec::from_iter(their_vcpus.iter().map(AsFd::as_fd)))?;
        let (qtest, their_qtest) = UnixStream::pair()?;
        let plugin = memory_file("tcg-plugin", tcg_plugin::SHARED_OBJECT)?;
        let (rom, log) = (memory_file("rom", launch.rom)?, memory_file("qemu-log", b"")?);
        let settings = Settings {
            first_socket: their_vcpus[0].as_raw_fd().cast_unsigned(),
            vcpus: cpus,
            ..launch.settings
        };
        let path = |file: &File| format!("/proc/self/fd/{}", file.as_raw_fd());

        let mut command = Command::new(&launch.qemu.path);
        command.args(["-nodefaults", "-no-user-config", "-no-reboot"]);
        for (option, value) in [
            ("-accel", "tcg,thread=multi".into()),
            ("-display", "none".into()),
            ("-machine", MACHINE.into()),
            ("-global", "apic.vapic=off".into()),
            ("-cpu", CPU.into()),
            ("-smp", format!("{cpus},sockets=1,cores={cpus}")),
            ("-m", format!("{size}B")),
            (
                "-object",
                format!(
                    "memory-backend-file,id=ram,share=on,size={size},mem-path={}",
                    path(launch.memory)
                ),
            ),
            ("-bios", path(&rom)),
            ("-plugin", format!("{},{settings}", path(&plugin))),
            ("-chardev", format!("socket,id=irq,fd={}", their_qtest.as_raw_fd())),
            ("-object", "qtest,id=qtest,chardev=irq,log=none".into()),
        ] {
            command.arg(option).arg::<String>(value);
        }
        command.args(launch.is_sandboxed.then_some(["-sandbox", SANDBOX]).into_iter().flatten());
        // QEMU must outlast a signal for the command, even one that goes to a whole terminal or service.
        let blocked = SigSet::from_iter([Signal::SIGHUP, Signal::SIGINT, Signal::SIGTERM]);
        command
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(log.try_clone()?);

        let inherited: Vec<RawFd> = [launch.memory, &rom, &plugin]
            .map(AsRawFd::as_raw_fd)
            .into_iter()
            .chain([their_qtest.as_raw_fd()])
            .chain(their_vcpus.iter().map(AsRawFd::as_raw_fd))
            .collect();
        // SAFETY: the calls are async-signal-safe, and change only the child.
        unsafe {
            command.pre_exec(move || {
                for &descriptor in &inherited {
                    Errno::result(libc::fcntl(descriptor, libc::F_SETFD, 0))?;
                }
                blocked.thread_block()?;
                Ok(set_pdeathsig(Signal::SIGKILL)?)
            })
        };
        Ok((Self { child: command.spawn()?, log }, Sockets { vcpus, qtest }))
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn kill(&mut self) {
        // It fails only if QEMU has been waited for.
        let _ = self.child.kill();
    }

    /// Why QEMU has ended by itself, unless that was for the guest's triple fault.
    pub fn failure(&mut self) -> Option<Error> {
        self.kill();
        let status = self.child.wait().ok().filter(|status| !status.success())?;
        let cause = format!("QEMU has ended ({status}){}", last_words(&self.log));
        Some(Error::new(cause).try_this(
            "let nothing kill it, and give it the memory that it needs; it must be built with plugins, and with seccomp unless --seccomp is false",
        ))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        let _ = self.child.wait();
    }
}
