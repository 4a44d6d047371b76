//! What the agent tells the host. Profiles store these and snapshots hold agents, so the enums may
//! only gain variants, at their ends.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use perf_data::{Record, at_most, kind};
use serde::{Deserialize, Serialize};

/// So that any update fits a page.
const MAX_PATH: usize = 1024;
const EXECUTABLE: u32 = 4;

/// A stretch of code in a process.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mapping {
    pub start: u64,
    pub length: u64,
    pub file_offset: u64,
    #[serde(with = "crate::byte_path")]
    pub path: PathBuf,
    /// Empty if it is not known.
    pub build_id: Vec<u8>,
}

impl Mapping {
    pub fn holds(&self, address: u64) -> bool {
        address.wrapping_sub(self.start) < self.length
    }

    /// Where an address lies in the file.
    pub fn offset_of(&self, address: u64) -> u64 {
        address.wrapping_sub(self.start).wrapping_add(self.file_offset)
    }

    /// Whether no file stands behind it, as with the code that a JIT compiler makes.
    pub fn is_anonymous(&self) -> bool {
        let path = self.path.as_os_str().as_bytes();
        let kinds = [
            "//anon",
            "[anon",
            "[heap",
            "[stack",
            "/dev/zero",
            "/anon_hugepage",
            "/SYSV",
            "/memfd:",
        ];
        path.is_empty() || kinds.iter().any(|kind| path.starts_with(kind.as_bytes()))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Event {
    Forked { pid: u32, parent: u32 },
    Named { pid: u32, name: String, by_exec: bool },
    Mapped { pid: u32, mapping: Mapping },
    Exited { pid: u32 },
    Runs { pid: u32, cpu: u32 },
}

/// One moment by several clocks, in nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Clocks {
    /// By [`host_time`](crate::host_time).
    pub host: u64,
    /// The guest's: perf's default one, and the two that `perf record -k` is usually given.
    pub perf: u64,
    pub monotonic: u64,
    pub monotonic_raw: u64,
}

impl Clocks {
    /// The host's time for one of the guest's, on the line through two readings.
    pub fn convert(time: u64, [first, second]: [Self; 2], guests: impl Fn(&Self) -> u64) -> u64 {
        let since =
            |later: u64, earlier: u64| i128::from(later.wrapping_sub(earlier).cast_signed());
        let elapsed = since(time, guests(&second));
        let scaled = (elapsed * since(second.host, first.host))
            .checked_div(since(guests(&second), guests(&first)));
        (i128::from(second.host) + scaled.unwrap_or(elapsed)).try_into().unwrap_or(0)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Update {
    /// At this time of the host's. They come in order.
    Event(u64, Event),
    /// Every event before this moment has been sent.
    Clocks(Clocks),
    /// So many events were lost.
    Lost(u64),
    /// Whole lines of `/proc/kallsyms`.
    KernelSymbols(String),
    /// Why the agent cannot go on.
    Failed(String),
    /// More whole lines of the `/tmp/perf-PID.map` of this process.
    JitSymbols(u32, String),
}

pub(crate) fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_PATH)]).into_owned()
}

pub(crate) fn path(bytes: &[u8]) -> PathBuf {
    OsStr::from_bytes(&bytes[..bytes.len().min(MAX_PATH)]).into()
}

impl Event {
    /// What a record of perf's says of a process, if anything. Threads are left out.
    pub fn from_perf(&Record { kind, misc, body }: &Record) -> Option<Self> {
        /// This bit of `misc` has a meaning for each kind of record.
        const IS_DATA_OR_EXEC: u16 = 1 << 13;
        const HAS_BUILD_ID: u16 = 1 << 14;
        let (pid, is_flagged) = (body.u32(0), misc & IS_DATA_OR_EXEC != 0);
        let mapped = |path_offset, build_id: &[u8]| {
            let [start, length, file_offset] = [8, 16, 24].map(|offset| body.u64(offset));
            let (path, build_id) = (path(body.string(path_offset)), build_id.into());
            Self::Mapped { pid, mapping: Mapping { start, length, file_offset, path, build_id } }
        };
        Some(match kind {
            kind::FORK if pid == body.u32(8) => Self::Forked { pid, parent: body.u32(4) },
            kind::EXIT if pid == body.u32(8) => Self::Exited { pid },
            kind::COMM if pid == body.u32(4) => {
                Self::Named { pid, name: text(body.string(8)), by_exec: is_flagged }
            }
            kind::MMAP if !is_flagged => mapped(32, &[]),
            // Perf makes up the kernel's own, with no process and no permissions.
            kind::MMAP2 if body.u32(56) & EXECUTABLE != 0 || pid == u32::MAX => {
                let padded = body.0.get(36..56)?;
                let size = if misc & HAS_BUILD_ID == 0 { 0 } else { body.u32(32) & 0xff };
                mapped(64, &padded[..at_most(size.into(), padded)])
            }
            _ => return None,
        })
    }
}
