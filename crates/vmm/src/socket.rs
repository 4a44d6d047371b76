//! A listening socket that only its owner can use.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr};
use nix::sys::stat::{Mode, fchmod};

use vmm_error::{Error, Result};

/// Dropping this removes the socket's file.
pub struct Listener {
    path: PathBuf,
    socket: UnixListener,
}

impl Listener {
    pub fn bind(path: &Path, service: &str) -> Result<Self> {
        Self::try_bind(path).map_err(|error| {
            let remedy = match error.kind() {
                ErrorKind::IsADirectory => format!("a name for the socket, such as {:?}", path.join("vm.sock")),
                ErrorKind::AddrInUse => "end the process that serves there, or use another path".into(),
                _ => "a path of under 108 bytes that is not in use, in a folder that you can write to".into(),
            };
            Error::cannot(format_args!("serve {service} on {path:?}"), error).try_this(remedy)
        })
    }

    fn try_bind(path: &Path) -> io::Result<Self> {
        // A VMM that was killed leaves its socket behind.
        let is_dead = || {
            UnixStream::connect(path)
                .is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
        };
        match fs::symlink_metadata(path).map(|file| file.file_type()) {
            Ok(kind) if kind.is_socket() && is_dead() => fs::remove_file(path)?,
            Ok(_) if path.is_dir() => return Err(ErrorKind::IsADirectory.into()),
            Ok(kind) if !kind.is_socket() => return Err(io::Error::other("a file has that name")),
            _ => {}
        }
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let socket = socket::socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
        // Linux gives the file this mode, so there is no moment at which others could connect.
        fchmod(&socket, Mode::S_IRUSR | Mode::S_IWUSR)?;
        socket::bind(socket.as_raw_fd(), &UnixAddr::new(path)?)?;

        let listener = Self { path: path.into(), socket: socket.into() };
        socket::listen(&listener.socket, Backlog::MAXCONN)?;
        Ok(listener)
    }

    /// Fails at once if nobody is waiting.
    pub fn accept(&self) -> io::Result<UnixStream> {
        Ok(self.socket.accept()?.0)
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
