//! Messages between the lab and its agent on the emulated host, over the second serial port.

use std::io::{self, Read, Write};

/// The longest payload. Linux takes no longer argument, so it bounds a command too.
pub const MAX_PAYLOAD: usize = 128 * 1024 - 1;

/// One message: a tag byte, a 32-bit little-endian length, and a payload.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Message {
    /// From the agent, once, when the host is up.
    Ready,
    /// To the agent: run this shell command.
    Run(Vec<u8>),
    /// From the agent: some of the command's standard output.
    Stdout(Vec<u8>),
    /// From the agent: some of its standard error.
    Stderr(Vec<u8>),
    /// From the agent: its status, as a shell reports it.
    Exited(u8),
    /// To the agent, which sends it back to show that the host is alive.
    Ping,
}

impl Message {
    /// Sends the message.
    pub fn write_to(&self, mut port: impl Write) -> io::Result<()> {
        let (tag, payload): (u8, &[u8]) = match self {
            Self::Ready => (b'R', &[]),
            Self::Run(command) => (b'C', command),
            Self::Stdout(bytes) => (b'O', bytes),
            Self::Stderr(bytes) => (b'E', bytes),
            Self::Exited(status) => (b'X', &[*status]),
            Self::Ping => (b'P', &[]),
        };
        let len = u32::try_from(payload.len()).map_err(io::Error::other)?;
        port.write_all(&[&[tag], &len.to_le_bytes()[..], payload].concat())
    }

    /// Waits for a whole message.
    pub fn read_from(mut port: impl Read) -> io::Result<Self> {
        let garbled =
            || io::Error::new(io::ErrorKind::InvalidData, "garbled message on the agent's port");
        let mut header = [0; 5];
        port.read_exact(&mut header)?;
        let [tag, len @ ..] = header;
        let len = u32::from_le_bytes(len) as usize;
        if len > MAX_PAYLOAD {
            return Err(garbled());
        }
        let mut payload = vec![0; len];
        port.read_exact(&mut payload)?;
        Ok(match (tag, payload.as_slice()) {
            (b'R', []) => Self::Ready,
            (b'C', _) => Self::Run(payload),
            (b'O', _) => Self::Stdout(payload),
            (b'E', _) => Self::Stderr(payload),
            (b'X', &[status]) => Self::Exited(status),
            (b'P', []) => Self::Ping,
            _ => return Err(garbled()),
        })
    }
}
