//! How a VM ends, and how that is put to the user.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use crate::error::{Error, Result, printable};

/// How a VM ended, when nothing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ending {
    /// The guest powered off.
    PoweredOff,
    /// The guest asked for a reboot. It is not started again.
    Rebooted,
    /// The command ended with this status, which is 128 plus the signal if one killed it. Or the
    /// guest gave it through the test devices.
    Exited(u8),
    /// The user typed the escape sequence, or ended the VM through the API.
    Quit,
    /// The VMM got this signal.
    Signalled(u8),
}

impl Ending {
    /// The status to exit with.
    pub fn exit_status(self) -> u8 {
        match self {
            Self::PoweredOff | Self::Rebooted | Self::Quit => 0,
            Self::Exited(status) => status,
            Self::Signalled(signal) => signal.saturating_add(128),
        }
    }
}

/// What stopped the vCPUs.
#[derive(Debug)]
pub(crate) enum Stop {
    Ended(Ending),
    Failed(Error),
    /// Through the API.
    ShutDown,
    Reset,
    TripleFault,
    /// Every vCPU sleeps with interrupts off.
    Halted,
    /// The guest's init did not report in time.
    BootTimedOut,
}

/// What the guest left behind that explains a stop.
#[derive(Default)]
pub(crate) struct Evidence {
    pub console: String,
    /// Linux recorded that it reset because of a panic.
    pub panicked: bool,
    pub ran_command: bool,
}

const SEE_THE_CONSOLE: &str =
    "--serial tty --cmdline 'earlyprintk=serial ignore_loglevel' shows the guest's whole log";

impl Stop {
    pub fn explain(self, evidence: &Evidence) -> Result<Ending> {
        let failure = |what: &str, remedy: &str| {
            let last_words = evidence.console.lines().map(printable).rfind(|line| !line.is_empty());
            let last_words = last_words
                .map(|line| format!("; its last words were {line:?}"))
                .unwrap_or_default();
            Err(Error::new(format!("the guest {what}{last_words}")).try_this(remedy))
        };
        match self {
            Self::Failed(error) => Err(error),
            Self::Reset | Self::TripleFault if evidence.panicked => {
                Err(panic_error(&evidence.console))
            }
            Self::Reset | Self::Ended(Ending::PoweredOff) if evidence.ran_command => failure(
                "powered off or rebooted before the command had ended",
                "let the command exit by itself",
            ),
            Self::Ended(ending) => Ok(ending),
            Self::ShutDown => Ok(Ending::Quit),
            Self::Reset => Ok(Ending::Rebooted),
            Self::TripleFault => failure(
                "triple-faulted",
                &format!("check that --kernel is an intact x86-64 kernel; {SEE_THE_CONSOLE}"),
            ),
            Self::Halted => failure(
                "halted with interrupts off, and nothing can wake it",
                &format!("end it with poweroff; if it crashed, {SEE_THE_CONSOLE}"),
            ),
            Self::BootTimedOut => failure("did not reach its init in time", SEE_THE_CONSOLE),
        }
    }
}

fn panic_error(console: &str) -> Error {
    let cause = console
        .lines()
        .rev()
        .find_map(|line| line.split_once("Kernel panic - not syncing: "))
        .map(|(_, cause)| printable(cause));
    let Some(cause) = cause else {
        return Error::new("the guest's kernel panicked").try_this(SEE_THE_CONSOLE);
    };
    let remedy = if cause.contains("root fs") || cause.contains("init found") {
        "give it something to run: --initramfs FILE, a --disk and root= in --cmdline, or -- COMMAND"
    } else if cause.contains("memory") {
        "a larger --memory size="
    } else {
        SEE_THE_CONSOLE
    };
    Error::new(format!("the guest's kernel panicked: {cause}")).try_this(remedy)
}

/// Where any thread can end the VM, or just wake the supervisor. The first stop is the one that
/// counts.
pub(crate) struct Finish {
    reached: AtomicBool,
    stop: Mutex<Option<Stop>>,
    wakeup: EventFd,
}

impl Finish {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            reached: false.into(),
            stop: None.into(),
            wakeup: EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK)?,
        })
    }

    pub fn reach(&self, stop: Stop) {
        let mut first = crate::lock(&self.stop);
        if !self.reached.swap(true, Ordering::AcqRel) {
            *first = Some(stop);
        }
        self.wake_supervisor();
    }

    pub fn is_reached(&self) -> bool {
        self.reached.load(Ordering::Acquire)
    }

    pub fn wake_supervisor(&self) {
        // It fails only if the counter is full, and then the supervisor is awake.
        let _ = self.wakeup.write(1);
    }

    /// Becomes readable on a wake-up.
    pub fn wakeup_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: `self.wakeup` keeps the descriptor open for as long as the borrow.
        unsafe { BorrowedFd::borrow_raw(self.wakeup.as_raw_fd()) }
    }

    /// Acknowledges wake-ups, and takes the stop if there is one.
    pub fn take_stop(&self) -> Option<Stop> {
        let _ = self.wakeup.read();
        crate::lock(&self.stop).take()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn explain(stop: Stop, console: &str, panicked: bool) -> Result<Ending> {
        stop.explain(&Evidence { console: console.into(), panicked, ran_command: false })
    }

    #[test]
    fn words_on_the_console_do_not_make_a_reboot_a_panic() {
        assert_eq!(
            explain(Stop::Reset, "Kernel panic - not syncing: a quotation", false).unwrap(),
            Ending::Rebooted
        );
    }

    #[test]
    fn guest_cannot_put_terminal_controls_in_a_message() {
        let console = "Kernel panic - not syncing: \x1b]0;owned\x07\u{9b}2J\r\n";
        for error in [explain(Stop::Reset, console, true), explain(Stop::Halted, console, false)] {
            let message = error.unwrap_err().to_string();
            assert!(
                message.contains("owned") && !message.contains(char::is_control),
                "{message:?}"
            );
        }
    }
}
