//! A network without privileges: passt turns the guest's frames into the host's sockets.
//!
//! Each frame crosses a stream socket behind its length. Passt checks no checksum of TCP's or UDP's
//! and takes segments of any size, so the guest may leave both undone.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use agent::protocol::user_network::{ADDRESS, GATEWAY, NAME_SERVER, NETMASK};
use nix::errno::Errno;
use nix::sys::memfd::{MFdFlags, memfd_create};
use vmm_error::{Context, Error, Remedy, Result};

use super::frame::{HEADER_SIZE, MAX_FRAME};
use crate::exit::{ExitEvent, ExitReason};
use crate::last_words::last_words;
use crate::virtio::buffers::Buffers;

const LENGTH_SIZE: usize = size_of::<u32>();
/// Passt drops the connection at a frame of any other length.
const FRAME_LENGTHS: std::ops::RangeInclusive<usize> = 14..=u16::MAX as usize;

/// Dropping this ends passt.
pub struct Passt {
    child: Child,
    socket: UnixStream,
    log: File,
    /// Bytes that have arrived, of which those before `taken` have been delivered.
    received: Vec<u8>,
    taken: usize,
    unsent: Vec<u8>,
    exit: Arc<ExitEvent>,
}

impl Passt {
    /// `forwarding` holds passt's options for the ports that reach the guest.
    pub fn start(forwarding: &[String], exit: &Arc<ExitEvent>) -> Result<Self> {
        let start = || {
            let (socket, theirs) = UnixStream::pair()?;
            socket.set_nonblocking(true)?;
            let (log, fd) =
                (File::from(memfd_create("passt", MFdFlags::MFD_CLOEXEC)?), theirs.as_raw_fd());
            let mut command = Command::new("passt");
            command.args(["--foreground", "--one-off", "--quiet", "--ipv4-only", "--mtu=1500"]);
            command.args([
                format!("--fd={fd}"),
                format!("--address={ADDRESS}"),
                format!("--netmask={NETMASK}"),
                format!("--gateway={GATEWAY}"),
                format!("--dns-forward={NAME_SERVER}"),
            ]);
            // In a process group of its own, passt outlasts a Ctrl-C that is meant for the command.
            command.args(forwarding).process_group(0);
            command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log.try_clone()?);
            // SAFETY: the call is async-signal-safe, and only lets passt inherit its end.
            unsafe {
                command.pre_exec(move || {
                    Ok(Errno::result(libc::fcntl(fd, libc::F_SETFD, 0)).map(drop)?)
                })
            };
            let (child, exit) = (command.spawn()?, exit.clone());
            io::Result::Ok(Self {
                child,
                socket,
                log,
                received: Vec::new(),
                taken: 0,
                unsent: Vec::new(),
                exit,
            })
        };
        start()
            .cannot("start passt for --net user")
            .or_try("sudo apt install passt, or dnf install passt")
    }

    fn fail(&self) {
        let cause =
            format!("passt has ended, and the guest's network with it{}", last_words(&self.log));
        let remedy = "forward only ports that are free, and let nothing kill passt";
        self.exit.request(ExitReason::Failed(Error::new(cause).try_this(remedy)));
    }

    pub(super) fn is_backed_up(&self) -> bool {
        !self.unsent.is_empty()
    }

    pub(super) fn flush(&mut self) {
        if self.is_backed_up() {
            // A socket that has closed is noticed by the reading side.
            let sent = self.socket.write(&self.unsent).unwrap_or(0);
            self.unsent.drain(..sent);
        }
    }

    /// Returns the frame's length with its virtio header, unless passt would not take it.
    pub(super) fn send(&mut self, mut frame: Buffers) -> Option<usize> {
        frame.skip(HEADER_SIZE.into());
        let length = Some(frame.len()).filter(|length| FRAME_LENGTHS.contains(length))?;
        self.unsent.extend(u32::try_from(length).ok()?.to_be_bytes());
        self.unsent.extend(frame.to_vec());
        self.flush();
        Some(length + usize::from(HEADER_SIZE))
    }

    pub(super) fn receive(&mut self, buffers: &Buffers, spare: &mut [u8]) -> io::Result<usize> {
        loop {
            let next = self.received[self.taken..].split_first_chunk::<LENGTH_SIZE>();
            if let Some(frame) =
                next.and_then(|(length, rest)| rest.get(..u32::from_be_bytes(*length) as usize))
            {
                self.taken += LENGTH_SIZE + frame.len();
                return Ok(
                    buffers.write_and_spill(&[&[0; HEADER_SIZE as usize], frame].concat(), spare)
                );
            }
            self.received.drain(..std::mem::take(&mut self.taken));
            match self.socket.read(&mut spare[..MAX_FRAME]) {
                Ok(length @ 1..) => self.received.extend(&spare[..length]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Err(error),
                _ => {
                    self.fail();
                    return Err(ErrorKind::BrokenPipe.into());
                }
            }
        }
    }
}

impl AsRawFd for Passt {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}

impl Drop for Passt {
    /// Passt ends when its socket closes, as it also does if this process is killed.
    fn drop(&mut self) {
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
        let _ = self.child.wait();
    }
}
