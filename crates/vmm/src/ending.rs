//! How a VM ends, and how that is put to the user.

use devices::ExitReason;
use vmm_error::{Error, Result, printable};

/// How a VM ended, when nothing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ending {
    /// The guest powered off.
    PoweredOff,
    /// The guest asked for a reboot. Only a VM from `vm.create` is started again.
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

/// What the guest left behind that explains a stop.
pub struct Evidence {
    pub console: String,
    /// Linux recorded that it reset because of a panic.
    pub panicked: bool,
    pub ran_command: bool,
}

const SEE_THE_CONSOLE: &str =
    "--serial tty --cmdline 'earlyprintk=serial ignore_loglevel' shows the guest's whole log";

pub fn explain(reason: ExitReason, evidence: &Evidence) -> Result<Ending> {
    let failure = |what: &str, remedy: &str| {
        let last_words = evidence.console.lines().map(printable).rfind(|line| !line.is_empty());
        let last_words =
            last_words.map(|line| format!("; its last words were {line:?}")).unwrap_or_default();
        Err(Error::new(format!("the guest {what}{last_words}")).try_this(remedy))
    };
    match reason {
        ExitReason::Failed(error) => Err(error),
        ExitReason::Reset | ExitReason::TripleFault if evidence.panicked => {
            Err(panic_error(&evidence.console))
        }
        ExitReason::Reset | ExitReason::PowerOff if evidence.ran_command => failure(
            "powered off or rebooted before the command had ended",
            "let the command exit by itself",
        ),
        ExitReason::PowerOff => Ok(Ending::PoweredOff),
        ExitReason::Exited(status) => Ok(Ending::Exited(status)),
        ExitReason::Quit => Ok(Ending::Quit),
        ExitReason::Signalled(signal) => Ok(Ending::Signalled(signal)),
        ExitReason::Reset => Ok(Ending::Rebooted),
        ExitReason::TripleFault => failure(
            "triple-faulted",
            &format!("check that --kernel is an intact x86-64 kernel; {SEE_THE_CONSOLE}"),
        ),
        ExitReason::Halted => failure(
            "halted with interrupts off, and nothing can wake it",
            &format!("end it with poweroff; if it crashed, {SEE_THE_CONSOLE}"),
        ),
        ExitReason::BootTimedOut => failure("did not reach its init in time", SEE_THE_CONSOLE),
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

#[cfg(test)]
mod tests {
    use super::*;

    fn explain(reason: ExitReason, console: &str, panicked: bool) -> Result<Ending> {
        super::explain(reason, &Evidence { console: console.into(), panicked, ran_command: false })
    }

    #[test]
    fn words_on_the_console_do_not_make_a_reboot_a_panic() {
        assert_eq!(
            explain(ExitReason::Reset, "Kernel panic - not syncing: a quotation", false).unwrap(),
            Ending::Rebooted
        );
    }

    #[test]
    fn guest_cannot_put_terminal_controls_in_a_message() {
        let console = "Kernel panic - not syncing: \x1b]0;owned\x07\u{9b}2J\r\n";
        for error in
            [explain(ExitReason::Reset, console, true), explain(ExitReason::Halted, console, false)]
        {
            let message = error.unwrap_err().to_string();
            assert!(
                message.contains("owned") && !message.contains(char::is_control),
                "{message:?}"
            );
        }
    }
}
