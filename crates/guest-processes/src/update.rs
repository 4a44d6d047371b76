//! What the agent tells the host. Profiles store these and snapshots hold agents, so the enums may
//! only gain variants, at their ends.

use linux_perf_event_reader::{
    ContextSwitchRecord, EventRecord, Mmap2FileId, RawData, RawEventRecord,
};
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
    pub path: String,
    /// Empty if it is not known.
    pub build_id: Vec<u8>,
}

impl Mapping {
    pub fn holds(&self, address: u64) -> bool {
        address.wrapping_sub(self.start) < self.length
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
}

pub(crate) fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_PATH)]).into_owned()
}

impl Event {
    /// What a record of perf's says of a process, if anything. Threads are left out.
    pub fn from_perf(record: &RawEventRecord) -> Option<Self> {
        let id = i32::cast_unsigned;
        let string = |data: RawData| text(&data.as_slice());
        let mapped = |pid, start, length, file_offset, path, build_id| {
            let mapping = Mapping { start, length, file_offset, path: string(path), build_id };
            Self::Mapped { pid: id(pid), mapping }
        };
        Some(match record.parse().ok()? {
            EventRecord::Fork(task) if task.pid == task.tid => {
                Self::Forked { pid: id(task.pid), parent: id(task.ppid) }
            }
            EventRecord::Exit(task) if task.pid == task.tid => Self::Exited { pid: id(task.pid) },
            EventRecord::Comm(task) if task.pid == task.tid => {
                Self::Named { pid: id(task.pid), name: string(task.name), by_exec: task.is_execve }
            }
            EventRecord::Mmap(map) if map.is_executable => {
                mapped(map.pid, map.address, map.length, map.page_offset, map.path, Vec::new())
            }
            EventRecord::Mmap2(map) if map.protection & EXECUTABLE != 0 => {
                let build_id = match map.file_id {
                    Mmap2FileId::BuildId(id) => id,
                    Mmap2FileId::InodeAndVersion(_) => Vec::new(),
                };
                mapped(map.pid, map.address, map.length, map.page_offset, map.path, build_id)
            }
            EventRecord::ContextSwitch(ContextSwitchRecord::In { .. }) => {
                let task = record.common_data().ok()?;
                Self::Runs { pid: id(task.pid?), cpu: task.cpu? }
            }
            _ => return None,
        })
    }
}
