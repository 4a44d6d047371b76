//! What a signal or a timeout does to a VM that runs a command: the command may finish, and its results come out.

use std::time::{Duration, Instant};

use devices::ExitReason;
use libc::{SIGINT, SIGKILL, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH};
use vmm_error::Error;

use crate::terminal::window_size;
use crate::vm::Vm;

/// Docker kills what it has signalled after ten seconds, so this leaves half for the results.
pub const DEFAULT_STOP_TIMEOUT: Duration = Duration::from_secs(5);
/// Once the command is killed, the guest may go this long without sending results.
const MAX_SILENCE: Duration = Duration::from_secs(3);
/// No guest can hold the VMM longer than this by sending them slowly.
const MAX_COPYING: Duration = Duration::from_secs(60);
const CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// The status that `timeout` gives.
const TIMED_OUT: u8 = 124;

#[derive(Clone, Copy, Default)]
enum Stage {
    #[default]
    Running,
    /// SIGINT has no deadline, as a program may take it and go on.
    Interrupted,
    Told {
        signal: u8,
        at: Instant,
    },
    Killed {
        signal: u8,
        at: Instant,
        /// The command had not ended by itself.
        was_running: bool,
        last_progress: (u64, Instant),
    },
}

pub struct Stopping {
    timeout: Duration,
    stage: Stage,
    /// How long the command may run.
    time_limit: Option<Duration>,
    started_at: Option<Instant>,
    has_timed_out: bool,
}

impl Stopping {
    pub fn new(timeout: Option<Duration>, time_limit: Option<Duration>) -> Self {
        Self {
            timeout: timeout.unwrap_or(DEFAULT_STOP_TIMEOUT),
            stage: Stage::Running,
            time_limit,
            started_at: None,
            has_timed_out: false,
        }
    }

    pub fn handle_signal(&mut self, signal: u8, vm: &Vm, notify: &mut dyn FnMut(&str)) {
        let command = vm.devices.agent.command();
        let Some(command) = command.filter(|command| command.has_started() && !vm.is_paused())
        else {
            let is_harmless = i32::from(signal) == SIGWINCH;
            return if !is_harmless {
                vm.exit.request(ExitReason::Signalled(signal))
            };
        };
        match (signal.into(), self.stage) {
            (SIGWINCH, _) => command.resize(window_size()),
            (number @ (SIGUSR1 | SIGUSR2), _) => command.pass_on(number),
            (SIGQUIT, _) | (SIGINT, Stage::Killed { .. }) => {
                vm.exit.request(ExitReason::Signalled(signal))
            }
            (SIGINT, Stage::Running) => {
                self.stage = Stage::Interrupted;
                command.interrupt();
            }
            (SIGINT, _) => self.kill(signal, vm),
            // A closed terminal and `timeout` each send their signal twice.
            (_, Stage::Told { .. } | Stage::Killed { .. }) => {}
            (number, _) => {
                self.stage = Stage::Told { signal, at: Instant::now() };
                // An agent of version 1 has only SIGINT to give.
                if !command.stop(number) {
                    command.interrupt();
                }
                let seconds = self.timeout.as_secs_f64();
                notify(&format!("got signal {signal}; the command has {seconds} s to finish"));
            }
        }
    }

    fn kill(&mut self, signal: u8, vm: &Vm) {
        let Some(command) = vm.devices.agent.command() else { return };
        let (at, progress) = (Instant::now(), command.progress());
        command.stop(SIGKILL);
        self.stage =
            Stage::Killed { signal, at, was_running: progress == 0, last_progress: (progress, at) };
    }

    /// When to [check](Self::check) next.
    pub fn deadline(&self) -> Option<Instant> {
        let is_timed = matches!(self.stage, Stage::Told { .. } | Stage::Killed { .. });
        is_timed.then(|| Instant::now() + CHECK_INTERVAL).or_else(|| self.end_of_time())
    }

    fn end_of_time(&self) -> Option<Instant> {
        self.started_at?.checked_add(self.time_limit?).filter(|_| !self.has_timed_out)
    }

    /// The error to end with, if the command was stopped for taking too long.
    pub fn timeout_error(&self) -> Option<Error> {
        let seconds = self.time_limit.filter(|_| self.has_timed_out)?.as_secs_f64();
        let error = Error::new(format!("the command was stopped after {seconds} s"));
        Some(error.try_this("a longer --timeout").with_status(TIMED_OUT))
    }

    pub fn check(&mut self, vm: &Vm, notify: &mut dyn FnMut(&str)) {
        let Some(command) = vm.devices.agent.command() else { return };
        if command.has_started() {
            self.started_at.get_or_insert_with(Instant::now);
        }
        // A command that is sending its results has ended in time.
        if self.end_of_time().is_some_and(|end| Instant::now() >= end) {
            self.has_timed_out = command.progress() == 0;
            self.time_limit = self.time_limit.filter(|_| self.has_timed_out);
            if self.has_timed_out {
                self.handle_signal(SIGTERM.try_into().expect("it is small"), vm, &mut |_| ());
            }
        }
        match &mut self.stage {
            Stage::Running | Stage::Interrupted => return,
            &mut Stage::Told { signal, at } if at.elapsed() >= self.timeout => {
                self.kill(signal, vm);
                if self.killed_for().is_some() {
                    notify(
                        "the command is killed, so its results may be cut short; --stop-timeout gives it longer",
                    );
                }
            }
            Stage::Told { .. } => {}
            Stage::Killed { signal, at, last_progress, .. } => {
                if command.progress() != last_progress.0 {
                    *last_progress = (command.progress(), Instant::now());
                }
                if last_progress.1.elapsed() > MAX_SILENCE || at.elapsed() > MAX_COPYING {
                    vm.exit.request(ExitReason::Signalled(*signal));
                }
            }
        }
        // A vCPU may be waiting for somebody to read the command's output.
        vm.kick();
    }

    /// The signal on whose account the command was killed, if it was.
    pub fn killed_for(&self) -> Option<u8> {
        match self.stage {
            Stage::Killed { signal, was_running: true, .. } => Some(signal),
            _ => None,
        }
    }
}
