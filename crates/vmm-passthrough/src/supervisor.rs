//! The main thread while the guest runs: signals, standard input, and a guest that will never end.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Read};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{getpgrp, tcgetpgrp};
use vpmu_core::VmPmu;

use crate::command::MAX_CHUNK;
use crate::devices::Devices;
use crate::ending::{Ending, Finish, Stop};
use crate::error::{Context, Result};
use crate::terminal::Escape;
use crate::vcpu::Vcpus;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const BOOT_TIMEOUT: Duration = Duration::from_secs(120);

/// The signals that end a VM, held back from this thread and those that it starts.
pub struct Signals {
    fd: SignalFd,
    previous_mask: SigSet,
}

impl Signals {
    pub fn catch() -> nix::Result<Self> {
        let signals: SigSet = [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM]
            .into_iter()
            .filter(|&signal| !is_ignored(signal))
            .collect();
        let fd = SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        Ok(Self { fd, previous_mask: signals.thread_swap_mask(SigmaskHow::SIG_BLOCK)? })
    }
}

/// A blocked signal is queued even if it is ignored, which would defeat `nohup`.
fn is_ignored(signal: Signal) -> bool {
    // SAFETY: zeroes are a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as libc::c_int, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        let _ = self.previous_mask.thread_set_mask();
    }
}

/// Who gets standard input.
pub enum Input {
    Nobody,
    Command,
    /// The console, from a pipe or a file.
    Console,
    /// The console, from a terminal.
    Keyboard(Escape),
}

pub struct Supervisor<'a> {
    pub finish: &'a Finish,
    pub signals: &'a Signals,
    pub devices: &'a Devices,
    pub vcpus: &'a Vcpus,
    pub pmu: &'a VmPmu,
    pub notify: &'a mut dyn FnMut(&str),
    pub input: Input,
}

impl Supervisor<'_> {
    pub fn run(mut self) -> Result<Stop> {
        // Not `Stdin`, whose buffer would hide input from poll.
        let mut stdin =
            File::from(io::stdin().as_fd().try_clone_to_owned().cannot("use standard input")?);
        let started = Instant::now();
        let mut next_check = started + CHECK_INTERVAL;
        let (mut interrupted, mut exits) = (false, 0);
        loop {
            if let Some(stop) = self.finish.take_stop() {
                return Ok(stop);
            }
            let room = self.room_for_input(&stdin);
            if self.wait(&stdin, room > 0, next_check).cannot("wait for the guest")? {
                self.forward_input(&mut stdin, room);
            }
            if let Some(signal) = self.signals.fd.read_signal().cannot("read a signal")? {
                self.handle_signal(signal.ssi_signo, &mut interrupted);
            }
            if Instant::now() >= next_check {
                next_check = Instant::now() + CHECK_INTERVAL;
                self.check_progress(started, &mut exits)?;
            }
        }
    }

    /// Returns whether standard input is ready.
    fn wait(&self, stdin: &File, for_input: bool, deadline: Instant) -> nix::Result<bool> {
        let mut watched = [self.finish.wakeup_fd(), self.signals.fd.as_fd(), stdin.as_fd()]
            .map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        // Rounded up, or the last millisecond would be spent spinning.
        let remaining =
            deadline.saturating_duration_since(Instant::now()) + Duration::from_millis(1);
        match poll(
            &mut watched[..2 + usize::from(for_input)],
            PollTimeout::try_from(remaining).unwrap_or(PollTimeout::MAX),
        ) {
            Ok(_) | Err(Errno::EINTR) => Ok(watched[2].any() != Some(false)),
            Err(error) => Err(error),
        }
    }

    fn room_for_input(&self, stdin: &File) -> usize {
        // Reading the terminal would stop a job that runs in the background.
        let in_background =
            || stdin.is_terminal() && tcgetpgrp(stdin).is_ok_and(|group| group != getpgrp());
        match (&self.input, &self.devices.mailbox, &self.devices.console) {
            (Input::Command, Some(mailbox), _) if mailbox.wants_input() && !in_background() => {
                MAX_CHUNK
            }
            (Input::Console, _, Some(console)) => console.room().min(MAX_CHUNK),
            // Always, so that the escape works when the guest has stopped reading.
            (Input::Keyboard(_), ..) => MAX_CHUNK,
            _ => 0,
        }
    }

    fn forward_input(&mut self, stdin: &mut File, room: usize) {
        let mut buffer = [0; MAX_CHUNK];
        let bytes = match stdin.read(&mut buffer[..room]) {
            Ok(len) => &buffer[..len],
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
            {
                return;
            }
            // It is not open for reading, or the terminal has gone.
            Err(_) => &[],
        };
        match (&mut self.input, &self.devices.mailbox, &self.devices.console) {
            (Input::Command, Some(mailbox), _) => mailbox.send_input(bytes),
            (Input::Console, _, Some(console)) => console.type_in(bytes),
            (Input::Keyboard(escape), _, Some(console)) => match escape.filter(bytes) {
                Some(keys) => console.type_in(&keys),
                None => self.finish.reach(Stop::Ended(Ending::Quit)),
            },
            _ => {}
        }
        if bytes.is_empty() {
            self.input = Input::Nobody;
        }
    }

    /// The first SIGINT goes to the command, as that is how one ends `perf record`.
    fn handle_signal(&self, signal: u32, interrupted: &mut bool) {
        match &self.devices.mailbox {
            Some(mailbox)
                if signal == Signal::SIGINT as u32 && mailbox.has_started() && !*interrupted =>
            {
                *interrupted = true;
                mailbox.interrupt();
            }
            _ => self.finish.reach(Stop::Ended(Ending::Signalled(signal.try_into().unwrap_or(0)))),
        }
    }

    /// KVM does not report a guest that halts for good. Asking the vCPUs would disturb a profile, so
    /// they are asked only after a whole interval without an exit.
    fn check_progress(&mut self, started: Instant, exits: &mut u64) -> Result<()> {
        let statistics = self.pmu.statistics()?;
        // A demotion is final and may be an attack, so it does not wait for the end of the VM.
        if statistics.demotions.blocking + statistics.demotions.flooding > 0 {
            statistics.warning().as_deref().map(&mut self.notify);
        }
        let now = statistics.exits.total;
        if std::mem::replace(exits, now) != now {
            self.vcpus.forget_survey();
        } else if self.vcpus.all_dormant() {
            self.finish.reach(Stop::Halted);
        } else {
            self.vcpus.survey();
        }
        if self.devices.mailbox.as_ref().is_some_and(|mailbox| !mailbox.has_started())
            && started.elapsed() > BOOT_TIMEOUT
        {
            self.finish.reach(Stop::BootTimedOut);
        }
        Ok(())
    }
}
