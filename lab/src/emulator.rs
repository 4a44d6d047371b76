//! Starts Bochs or QEMU in a run's folder, which holds `root.cpio` and gets `console.log`.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::thread;

use anyhow::{Context, Result};
use nix::sys::prctl;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::Pid;

use crate::build::{self, Tree};
use crate::host_kernel::HostKernel;
use crate::{Config, Vendor};

/// Warnings reach the console, where the lab looks for them; the rest would only slow the boot.
/// Unless Linux 6.12 unpacks its archive early, it may find init still open for writing, and panic.
const KERNEL_ARGUMENTS: &str = "console=ttyS0,115200 loglevel=5 no_timer_check initramfs_async=0";

/// Bochs's legacy timers run at another pace than its TSC, so Linux must not compare them. Its
/// MWAIT can miss another CPU's store, and sleep for ever.
const BOCHS_KERNEL_ARGUMENTS: &str = "tsc=reliable nohpet idle=halt";

const SKYLAKE: &str = "model=corei7_skylake_x";
/// No real Zen has the deadline timer. Linux would calibrate the other against the legacy timers.
const RYZEN: &str = r#"model=ryzen, add_features="x2apic tsc_deadline""#;
/// AMD's CPUID does not tell the TSC's rate.
const ZEN_KERNEL_ARGUMENTS: &str = " tsc_early_khz=3500000";

/// Clear of where the boot loader and the kernel's decompressor put things, and far ahead of the
/// pages that Linux hands out while it unpacks the archive.
const ROOT_ADDRESS: u64 = 0x2000_0000;

/// When a seeded machine's clock starts, since a run could not be replayed at another time.
const FIXED_TIME: &str = "1767225600";

impl Vendor {
    /// Fetches and builds this machine's emulator, unless that is done.
    pub fn prepare(self) -> Result<()> {
        self.fetch_emulator().map(drop)
    }

    pub(crate) fn fetch_emulator(self) -> Result<Tree> {
        match self {
            Self::Intel | Self::Zen => {
                build::BOCHS.fetch().and_then(|tree| build::pmu_model().map(|_| tree))
            }
            Self::Amd => build::QEMU.fetch(),
        }
    }
}

pub struct Launch<'a> {
    pub config: &'a Config,
    pub kernel: &'a HostKernel,
    pub tools: &'a Tree,
    pub folder: &'a Path,
    pub root_size: u64,
    pub agent_tty: &'a Path,
    pub profile: Option<&'a Path>,
}

/// A running emulator, which ends when this is dropped or this process dies.
pub struct Emulator {
    pub process: Child,
    vendor: Vendor,
    _keeps_parent_thread: mpsc::Sender<()>,
}

impl Emulator {
    /// Has Bochs write where each CPU is to its log.
    pub fn report_cpus(&self) -> nix::Result<()> {
        if self.vendor.is_bochs() { kill(self.pid(), Signal::SIGUSR1) } else { Ok(()) }
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.process.id().cast_signed())
    }

    /// Whether it has stopped itself since this was last asked, as a seeded one does for input.
    pub fn has_paused(&self) -> nix::Result<bool> {
        let status = waitid(Id::Pid(self.pid()), WaitPidFlag::WSTOPPED | WaitPidFlag::WNOHANG)?;
        Ok(status != WaitStatus::StillAlive)
    }

    /// Bochs takes a whole CPU even when its machine is idle, and its clock stops with it, so it
    /// is frozen between commands. QEMU sleeps by itself, and its clock would jump.
    pub fn set_idle(&self, idle: bool) -> nix::Result<()> {
        if !self.vendor.is_bochs() {
            return Ok(());
        }
        kill(self.pid(), if idle { Signal::SIGSTOP } else { Signal::SIGCONT })
    }
}

impl Drop for Emulator {
    fn drop(&mut self) {
        // SIGKILL, since Bochs ignores SIGTERM. Both calls fail only if it has gone already.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

impl Launch<'_> {
    pub fn start(&self, log: File) -> Result<Emulator> {
        let mut command = match self.config.vendor {
            Vendor::Intel | Vendor::Zen => self.bochs()?,
            Vendor::Amd => self.qemu()?,
        };
        command.current_dir(self.folder).stdin(Stdio::null()).stdout(Stdio::null()).stderr(log);
        // SAFETY: prctl is async-signal-safe.
        unsafe { command.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)) };

        // The death signal follows the spawning thread, and the caller's may end before the machine.
        let (keeps_parent_thread, dropped) = mpsc::channel();
        let (report, spawned) = mpsc::channel();
        thread::spawn(move || {
            let _ = report.send(command.spawn());
            let _ = dropped.recv();
        });
        let process = spawned.recv()?.context("cannot start the emulator")?;
        Ok(Emulator {
            process,
            vendor: self.config.vendor,
            _keeps_parent_thread: keeps_parent_thread,
        })
    }

    fn kernel_arguments(&self) -> Result<String> {
        let clock = if self.config.vendor == Vendor::Zen { ZEN_KERNEL_ARGUMENTS } else { "" };
        Ok(format!("{KERNEL_ARGUMENTS}{clock} {}", self.kernel.arguments(self.config)?))
    }

    fn qemu(&self) -> Result<Command> {
        let mut qemu = self.tools.command("qemu-system-x86_64");
        for firmware in ["usr/share/qemu", "usr/share/seabios"] {
            qemu.arg("-L").arg(self.tools.join(firmware));
        }
        // QEMU's TCG gets XSAVEOPT and XGETBV1 wrong under nested paging.
        qemu.args(["-accel", "tcg", "-cpu", "max,-xsaveopt,-xgetbv1", "-m", "2048"])
            .args(["-smp", &self.config.cpus.to_string()])
            .args(["-nodefaults", "-display", "none", "-no-reboot"])
            .args(["-serial", "file:console.log", "-serial"])
            .arg(self.agent_tty)
            .args(["-initrd", "root.cpio", "-append", &self.kernel_arguments()?, "-kernel"])
            .arg(self.kernel.image(self.config));
        Ok(qemu)
    }

    fn bochs(&self) -> Result<Command> {
        self.write_boot_cd()?;
        let model = if self.config.vendor == Vendor::Zen { RYZEN } else { SKYLAKE };
        let settings = include_str!("../host/bochsrc")
            .replace("@MODEL@", model)
            .replace("@TOOLS@", &self.tools.root().to_string_lossy())
            .replace("@CORES@", &(self.config.cpus / self.config.threads()).to_string())
            .replace("@THREADS@", &self.config.threads().to_string())
            .replace("@TIME@", if self.config.like_hardware.is_some() { FIXED_TIME } else { "utc" })
            .replace("@ROOT_ADDRESS@", &format!("{ROOT_ADDRESS:#x}"))
            .replace("@AGENT_TTY@", &self.agent_tty.to_string_lossy());
        fs::write(self.folder.join("bochsrc"), settings)?;
        // LD_PRELOAD cannot spell a path with a space or a colon in it.
        fs::copy(build::pmu_model()?, self.folder.join("pmu.so"))?;

        let mut bochs = self.tools.command("bochs-bin");
        bochs
            .args(["-q", "-f", "bochsrc"])
            .env("LTDL_LIBRARY_PATH", self.tools.join("usr/lib/x86_64-linux-gnu/bochs/plugins"))
            .env("TERMINFO", self.tools.join("usr/share/terminfo"))
            .env("TERM", "dumb")
            .env("LD_PRELOAD", "./pmu.so")
            .env("LAB_PMU_SHAPE", &self.config.pmu_shape)
            .env("LAB_PMU_SKID", self.config.pmu_skid.to_string())
            .env("LAB_THREADS", self.config.threads().to_string())
            .env_remove("LAB_SEED")
            .envs(self.config.like_hardware.map(|seed| ("LAB_SEED", seed.to_string())))
            .envs(self.profile.map(|path| ("LAB_PROFILE", path)));
        Ok(bochs)
    }

    fn write_boot_cd(&self) -> Result<()> {
        let contents = self.folder.join("cd");
        fs::create_dir(&contents)?;
        fs::copy(self.tools.join("usr/lib/ISOLINUX/isolinux.bin"), contents.join("isolinux.bin"))?;
        let loader = self.tools.join("usr/lib/syslinux/modules/bios/ldlinux.c32");
        fs::copy(loader, contents.join("ldlinux.c32"))?;
        fs::copy(self.kernel.image(self.config), contents.join("linux"))?;
        let arguments = self.kernel_arguments()?;
        // Linux learns of this archive too late to reserve its pages, so it must not free them.
        let mut root = format!("initrdmem={ROOT_ADDRESS:#x},{} retain_initrd", self.root_size);
        // A distribution's kernel has KASLR, which could otherwise unpack it over the archive.
        if self.config.distribution.is_some() {
            root += &format!(" memmap={}${ROOT_ADDRESS:#x}", self.root_size.next_multiple_of(4096));
        }
        let menu = format!("default linux {arguments} {BOCHS_KERNEL_ARGUMENTS} {root}\n");
        fs::write(contents.join("isolinux.cfg"), menu)?;
        build::capture(
            self.tools
                .command("xorriso")
                .current_dir(self.folder)
                .env("SOURCE_DATE_EPOCH", FIXED_TIME)
                .args([
                    "-no_rc",
                    "-as",
                    "mkisofs",
                    "-o",
                    "boot.iso",
                    "-b",
                    "isolinux.bin",
                    "-c",
                    "boot.cat",
                ])
                .args(["-no-emul-boot", "-boot-load-size", "4", "-boot-info-table", "cd"]),
        )
        .map(drop)
    }
}
