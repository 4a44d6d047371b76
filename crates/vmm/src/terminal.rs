//! The user's terminal, while it is the guest's console.

use std::io::{self, IsTerminal, PipeWriter};
use std::os::fd::AsRawFd;

use nix::sys::signal::SigSet;
use nix::sys::termios::{self, OutputFlags, SetArg, Termios};
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, Pid, fork};

pub const HOW_TO_QUIT: &str = "the terminal is the guest's console; Ctrl-A then x quits";

/// Raw mode on standard input, for as long as this lives.
///
/// A small child process is what restores the settings, when its pipe from us closes. That way they
/// come back after SIGKILL and aborts too, by the same path as after a normal end.
pub struct RawMode {
    guardian: Pid,
    lifeline: Option<PipeWriter>,
}

impl RawMode {
    /// Does nothing unless standard input is a terminal. It forks, so call it before guest memory
    /// is mapped.
    pub fn enter() -> io::Result<Option<Self>> {
        if !io::stdin().is_terminal() {
            return Ok(None);
        }
        let original = termios::tcgetattr(io::stdin())?;
        let mut raw = original.clone();
        termios::cfmakeraw(&mut raw);
        // The VMM's own messages still need their carriage returns.
        raw.output_flags |= original.output_flags & OutputFlags::OPOST;

        let this = Self::start_guardian(original)?;
        termios::tcsetattr(io::stdin(), SetArg::TCSANOW, &raw)?;
        Ok(Some(this))
    }

    fn start_guardian(original: Termios) -> io::Result<Self> {
        let original = libc::termios::from(original);
        let (reader, writer) = io::pipe()?;
        // SAFETY: the child makes only async-signal-safe calls, on its own descriptors and stack.
        unsafe {
            if let ForkResult::Parent { child } = fork()? {
                return Ok(Self { guardian: child, lifeline: Some(writer) });
            }
            // SIGTTOU is blocked too, so that the child may set a terminal that the shell has taken back.
            let _ = SigSet::all().thread_block();
            libc::dup2(reader.as_raw_fd(), libc::STDOUT_FILENO);
            libc::close(writer.as_raw_fd());
            libc::syscall(libc::SYS_close_range, libc::STDERR_FILENO, u32::MAX, 0);
            libc::read(libc::STDOUT_FILENO, [0_u8].as_mut_ptr().cast(), 1);
            libc::tcsetattr(libc::STDIN_FILENO, libc::TCSANOW, &original);
            libc::_exit(0)
        }
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        self.lifeline = None;
        let _ = waitpid(self.guardian, None);
    }
}

/// Watches keystrokes for Ctrl-A then x. Ctrl-A twice sends one to the guest.
#[derive(Default)]
pub struct Escape {
    begun: bool,
}

impl Escape {
    /// The keys that are for the guest, or `None` to quit.
    pub fn filter(&mut self, keys: &[u8]) -> Option<Vec<u8>> {
        const CTRL_A: u8 = 1;
        let mut passed = Vec::new();
        for &key in keys {
            match (std::mem::take(&mut self.begun), key) {
                (false, CTRL_A) => self.begun = true,
                (true, b'x') => return None,
                (false, _) | (true, CTRL_A) => passed.push(key),
                (true, _) => passed.extend([CTRL_A, key]),
            }
        }
        Some(passed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_ctrl_a_then_x_quits_even_across_reads() {
        let mut escape = Escape::default();
        assert_eq!(escape.filter(b"x\x01\x01x\x01b\x01").unwrap(), b"x\x01x\x01b");
        assert_eq!(escape.filter(b"x"), None);
    }
}
