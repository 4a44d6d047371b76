//! Output that a vCPU thread may wait for, but never past the end of the VM.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::sync::Arc;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::exit::ExitEvent;

/// An unbuffered file. A slow reader slows the guest, so that nothing is lost.
pub struct Sink {
    file: File,
    exit: Arc<ExitEvent>,
}

impl Sink {
    pub fn new(file: File, exit: &Arc<ExitEvent>) -> Self {
        Self { file, exit: exit.clone() }
    }

    pub fn duplicate(stream: impl AsFd, exit: &Arc<ExitEvent>) -> io::Result<Self> {
        Ok(Self::new(stream.as_fd().try_clone_to_owned()?.into(), exit))
    }

    /// The signal that stops a vCPU interrupts the wait.
    pub fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        match self.send_unless(bytes, || false) {
            Err(error) if error.kind() == ErrorKind::TimedOut => Ok(()),
            sent => sent,
        }
    }

    /// Fails with `TimedOut` once the VM has ended, or `gives_up` says so.
    pub fn send_unless(&mut self, mut bytes: &[u8], gives_up: impl Fn() -> bool) -> io::Result<()> {
        while !bytes.is_empty() {
            if self.exit.is_requested() || gives_up() {
                return Err(ErrorKind::TimedOut.into());
            }
            match self.file.write(bytes) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Ok(written) => bytes = &bytes[written..],
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                // Another process has made a descriptor that we share non-blocking.
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    _ = poll(
                        &mut [PollFd::new(self.file.as_fd(), PollFlags::POLLOUT)],
                        PollTimeout::NONE,
                    );
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}
