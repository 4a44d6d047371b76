//! Reads what JIT compilers write to `/tmp/perf-PID.map`, as it grows. This runs in the guest.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;

use nix::fcntl::OFlag;

use crate::procfs::in_chunks;
use crate::update::text;
use crate::{Event, Update};

/// The most that is read of one file at a time.
const MAX_READ: u64 = 64 << 20;

/// For each process with anonymous code, how much of its file has been read. Others cost nothing.
#[derive(Default)]
pub struct JitMaps(BTreeMap<u32, u64>);

fn read_from(pid: u32, offset: u64) -> io::Result<Vec<u8>> {
    let flags = OFlag::O_NONBLOCK | OFlag::O_NOFOLLOW;
    let mut file = File::options()
        .read(true)
        .custom_flags(flags.bits())
        .open(format!("/tmp/perf-{pid}.map"))?;
    let mut bytes = Vec::new();
    file.seek(SeekFrom::Start(offset))?;
    file.take(MAX_READ).read_to_end(&mut bytes).map(|_| bytes)
}

impl JitMaps {
    /// Returns the new symbols, given what has happened since the last call.
    pub fn follow(&mut self, updates: &[Update]) -> Vec<Update> {
        let mut exited = Vec::new();
        for update in updates {
            match update {
                Update::Event(_, Event::Mapped { pid, mapping }) if mapping.is_anonymous() => {
                    self.0.entry(*pid).or_default();
                }
                Update::Event(_, Event::Forked { pid, parent }) if self.0.contains_key(parent) => {
                    self.0.insert(*pid, 0);
                }
                Update::Event(_, Event::Exited { pid }) => exited.push(*pid),
                _ => {}
            }
        }
        let mut symbols = Vec::new();
        for (&pid, offset) in &mut self.0 {
            let bytes = read_from(pid, *offset).unwrap_or_default();
            let whole =
                bytes.split_inclusive(|&byte| byte == b'\n').filter(|line| line.ends_with(b"\n"));
            let lines = whole
                .inspect(|line| *offset += line.len() as u64)
                .map(|line| text(line.trim_ascii_end()));
            symbols
                .extend(in_chunks(lines).into_iter().map(|lines| Update::JitSymbols(pid, lines)));
        }
        self.0.retain(|pid, _| !exited.contains(pid));
        symbols
    }
}
