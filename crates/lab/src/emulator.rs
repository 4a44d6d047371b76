//! Starts Bochs or QEMU in a run's folder, which holds `root.cpio` and gets `console.log`.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::thread;

use anyhow::{Context, Result};
use nix::sys::prctl;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::build::{self, Kernel, Programs};
use crate::{Config, Vendor};

/// Warnings reach the console, where the lab looks for them; the rest would only slow the boot.
const KERNEL_ARGUMENTS: &str = "console=ttyS0,115200 loglevel=5 no_timer_check";

/// Bochs's legacy timers run at another pace than its TSC, so Linux must not compare them. Its
/// MWAIT can miss another CPU's store, and sleep for ever.
const BOCHS_KERNEL_ARGUMENTS: &str = "tsc=reliable nohpet idle=halt";

/// Clear of where the boot loader and the kernel's decompressor put things, and far ahead of the
/// pages that Linux hands out while it unpacks the archive.
const ROOT_ADDRESS: u64 = 0x2000_0000;

pub struct Launch<'a> {
    pub config: &'a Config,
    pub kernel: &'a Kernel,
    pub programs: &'a Programs,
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
    /// Bochs takes a whole CPU even when its machine is idle, and its clock stops with it, so it
    /// is frozen between commands. QEMU sleeps by itself, and its clock would jump.
    pub fn set_idle(&self, idle: bool) -> nix::Result<()> {
        if self.vendor != Vendor::Intel {
            return Ok(());
        }
        kill(
            Pid::from_raw(self.process.id().cast_signed()),
            if idle { Signal::SIGSTOP } else { Signal::SIGCONT },
        )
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
            Vendor::Intel => self.bochs()?,
            Vendor::Amd => self.qemu(),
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

    /// The host's kernel, given the lab's own in the emulator's format, and its arguments.
    fn host_kernel(&self, own: PathBuf) -> (PathBuf, String) {
        match &self.config.distribution {
            // Its default on bare metal, which Linux drops as the lab shows it a hypervisor.
            Some(folder) => (folder.join("vmlinuz"), format!("{KERNEL_ARGUMENTS} nmi_watchdog=1")),
            // The watchdog would hold the PMU.
            None => (own, format!("{KERNEL_ARGUMENTS} nmi_watchdog=0")),
        }
    }

    fn qemu(&self) -> Command {
        let (kernel, arguments) = self.host_kernel(self.kernel.vmlinux(self.config.lending()));
        let mut qemu = Command::new("qemu-system-x86_64");
        // QEMU's TCG gets XSAVEOPT and XGETBV1 wrong under nested paging.
        qemu.args(["-accel", "tcg", "-cpu", "max,-xsaveopt,-xgetbv1", "-m", "2048"])
            .args(["-smp", &self.config.cpus.to_string()])
            .args(["-nodefaults", "-display", "none", "-no-reboot"])
            .args(["-serial", "file:console.log", "-serial"])
            .arg(self.agent_tty)
            .args(["-initrd", "root.cpio", "-append", &arguments, "-kernel"])
            .arg(kernel);
        qemu
    }

    fn bochs(&self) -> Result<Command> {
        self.write_boot_cd()?;
        let settings = include_str!("../host/bochsrc")
            .replace("@CPUS@", &self.config.cpus.to_string())
            .replace("@ROOT_ADDRESS@", &format!("{ROOT_ADDRESS:#x}"))
            .replace("@AGENT_TTY@", &self.agent_tty.to_string_lossy());
        fs::write(self.folder.join("bochsrc"), settings)?;
        // Debian's Bochs starts in its debugger.
        fs::write(self.folder.join("debugger"), "continue\nquit\n")?;
        // LD_PRELOAD cannot spell a path with a space or a colon in it.
        fs::copy(&self.programs.pmu_model, self.folder.join("pmu.so"))?;

        let mut bochs = Command::new("bochs-bin");
        bochs
            .args(["-q", "-f", "bochsrc", "-rc", "debugger"])
            .env("TERM", "dumb")
            .env("LD_PRELOAD", "./pmu.so")
            .env("LAB_PMU_SHAPE", &self.config.pmu_shape)
            .env("LAB_PMU_SKID", self.config.pmu_skid.to_string())
            .envs(self.profile.map(|path| ("LAB_PROFILE", path)));
        Ok(bochs)
    }

    fn write_boot_cd(&self) -> Result<()> {
        let contents = self.folder.join("cd");
        fs::create_dir(&contents)?;
        fs::copy("/usr/lib/ISOLINUX/isolinux.bin", contents.join("isolinux.bin"))?;
        fs::copy("/usr/lib/syslinux/modules/bios/ldlinux.c32", contents.join("ldlinux.c32"))?;
        let (kernel, arguments) = self.host_kernel(self.kernel.bzimage(self.config.lending()));
        fs::copy(kernel, contents.join("linux"))?;
        // Linux learns of this archive too late to reserve its pages, so it must not free them.
        let root = format!("initrdmem={ROOT_ADDRESS:#x},{} retain_initrd", self.root_size);
        let menu = format!("default linux {arguments} {BOCHS_KERNEL_ARGUMENTS} {root}\n");
        fs::write(contents.join("isolinux.cfg"), menu)?;
        build::capture(
            Command::new("xorriso")
                .current_dir(self.folder)
                .args(["-as", "mkisofs", "-o", "boot.iso", "-b", "isolinux.bin", "-c", "boot.cat"])
                .args(["-no-emul-boot", "-boot-load-size", "4", "-boot-info-table", "cd"]),
        )
        .map(drop)
    }
}
