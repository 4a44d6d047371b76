//! What a `perf_event_attr` says, and where the records of its event keep their ID and their time.

use crate::input::Fields;
use crate::reader::{Record, kind};

/// The `PERF_SAMPLE_*` bits.
pub mod field {
    pub const IP: u64 = 1 << 0;
    pub const TID: u64 = 1 << 1;
    pub const TIME: u64 = 1 << 2;
    pub const ADDR: u64 = 1 << 3;
    pub const READ: u64 = 1 << 4;
    pub const CALLCHAIN: u64 = 1 << 5;
    pub const ID: u64 = 1 << 6;
    pub const CPU: u64 = 1 << 7;
    pub const PERIOD: u64 = 1 << 8;
    pub const STREAM_ID: u64 = 1 << 9;
    pub const RAW: u64 = 1 << 10;
    pub const BRANCH_STACK: u64 = 1 << 11;
    pub const REGS_USER: u64 = 1 << 12;
    pub const STACK_USER: u64 = 1 << 13;
    pub const IDENTIFIER: u64 = 1 << 16;
}

/// One event of a recording.
#[derive(Clone, Debug)]
pub struct Event {
    /// Its `PERF_TYPE_*`, or the number of its PMU.
    pub kind: u32,
    /// Which event of that kind it is.
    pub config: u64,
    /// Its period, or its frequency.
    pub interval: u64,
    /// Whether the interval is a frequency.
    pub has_frequency: bool,
    /// Whether children count too, each on a counter of its own.
    pub is_inherited: bool,
    /// Whether it leaves out user mode, and the kernel.
    pub excludes: [bool; 2],
    /// The clock of its times, unless that is perf's own.
    pub clock: Option<i32>,
    pub(crate) fields: u64,
    pub(crate) read_format: u64,
    pub(crate) branch_kinds: u64,
    pub(crate) user_registers: u64,
    /// Its other records end with some of a sample's fields.
    identifies_all: bool,
}

impl Event {
    pub(crate) fn parse(attr: Fields) -> Self {
        let flag = |bit: u32| attr.u64(40) >> bit & 1 != 0;
        Self {
            kind: attr.u32(0),
            config: attr.u64(8),
            interval: attr.u64(16),
            has_frequency: flag(10),
            is_inherited: flag(1),
            excludes: [flag(4), flag(5)],
            clock: flag(25).then(|| attr.u32(92).cast_signed()),
            fields: attr.u64(24),
            read_format: attr.u64(32),
            branch_kinds: attr.u64(72),
            user_registers: attr.u64(80),
            identifies_all: flag(18),
        }
    }

    /// Reads a field that has these others before it in a sample, and those after it in other records.
    fn find(&self, record: &Record, wanted: u64, before: u64, after: u64) -> Option<u64> {
        let size_of = |fields: u64| 8 * (self.fields & fields).count_ones() as usize;
        let offset = match record.kind {
            _ if self.fields & wanted == 0 => return None,
            kind::SAMPLE => size_of(before),
            _ if self.identifies_all => record.body.0.len().checked_sub(size_of(wanted | after))?,
            _ => return None,
        };
        Some(record.body.u64(offset))
    }

    /// Perf keeps the ID in one place for all events of a recording.
    pub(crate) fn id_in(&self, record: &Record) -> Option<u64> {
        use field::*;
        (self.find(record, IDENTIFIER, 0, 0))
            .or_else(|| self.find(record, ID, IP | TID | TIME | ADDR, STREAM_ID | CPU))
    }

    /// The records that perf makes up have no time.
    pub(crate) fn time_in(&self, record: &Record) -> Option<u64> {
        use field::*;
        self.find(record, TIME, IDENTIFIER | IP | TID, ID | STREAM_ID | CPU | IDENTIFIER)
            .filter(|&time| time != 0 && time != u64::MAX)
    }
}
