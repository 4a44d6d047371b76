//! A guest's DS area and its buffer for PEBS, as the host sets them up and reads them.

use anyhow::{Result, ensure};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use super::registers::*;
use super::{Op, Vcpu};

/// Both are below the first vCPU's area, and the guest has touched neither.
const AREA: u64 = 0x1_0000;
const BUFFER: u64 = 0x1_1000;
const BUFFER_END: u64 = 0x4_0000;
/// The offset of the buffer's base, which its index, its end and its threshold follow.
const PEBS_FIELDS: u64 = 0x20;

pub struct DebugStore {
    memory: GuestMemoryMmap,
    period: u64,
}

impl DebugStore {
    /// An empty buffer for counter 0, which interrupts once it holds `threshold` bytes.
    pub fn new(vcpu: &Vcpu, period: u64, threshold: u64) -> Result<Self> {
        let memory = vcpu.mailbox.memory.clone();
        let fields = [BUFFER, BUFFER, BUFFER_END, BUFFER.saturating_add(threshold), WRAP - period];
        memory.write_obj(fields, GuestAddress(AREA + PEBS_FIELDS))?;
        Ok(Self { memory, period })
    }

    /// Has counter 0 write a record with these groups after each period of user branches.
    pub fn start(&self, groups: u64) -> [Op; 5] {
        [
            Op::Write(DS_AREA, AREA),
            Op::Write(PEBS_DATA_CFG, groups),
            Op::Write(counter(0), WRAP - self.period),
            Op::Write(PEBS_ENABLE, 1),
            Op::Write(selector(0), user_branches() | ADAPTIVE),
        ]
    }

    /// The quadwords of each record so far.
    pub fn records(&self) -> Result<Vec<Vec<u64>>> {
        let word = |address| self.memory.read_obj::<u64>(GuestAddress(address));
        let (mut records, mut next, end) = (Vec::new(), BUFFER, word(AREA + PEBS_FIELDS + 8)?);
        while next < end {
            let size = word(next)? >> 48;
            ensure!(size >= 32, "a PEBS record has the size {size}");
            records.push((next..next + size).step_by(8).map(word).collect::<Result<_, _>>()?);
            next += size;
        }
        Ok(records)
    }
}
