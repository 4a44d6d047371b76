//! Processor event-based sampling, with the adaptive records of format 4.
//!
//! The overflow of a counter arms it, and GLOBAL_STATUS shows that. Its next event starts an assist,
//! which writes a record and reloads the counter. An assist that a fault or a VM exit cuts short has
//! had no effect, so the record skids to the event after that.

use super::shape::FIXED_BASE;
use super::{COUNTER_MASK, CacheLevel, MAX_GENERAL, Pmu, Tick, arch_lbr, bits};

pub(super) const FORMAT: u64 = 4;
/// The bit of GLOBAL_STATUS for a buffer that has reached its threshold.
const BUFFER_OVERFLOWED: u64 = 1 << 62;
/// These counters have precise distribution: the event that overflows them is the one recorded.
const WITHOUT_SKID: u64 = 1 | 1 << FIXED_BASE;

/// Fields of `MSR_PEBS_DATA_CFG`.
const MEMORY_GROUP: u64 = 1 << 0;
const GENERAL_REGISTERS: u64 = 1 << 1;
const XMM_REGISTERS: u64 = 1 << 2;
const BRANCH_RECORDS: u64 = 1 << 3;
const LAST_ENTRY_SHIFT: u32 = 24;
pub(super) const DATA_CFG_BITS: u64 = 0xf | 0xff << LAST_ENTRY_SHIFT;

/// Offsets in the DS area.
const INDEX: u64 = 0x28;
const ABSOLUTE_MAXIMUM: u64 = 0x30;
const THRESHOLD: u64 = 0x38;
const RELOAD_VALUES: u64 = 0x40;

const MAX_RECORD_WORDS: usize = 4 + 4 + 18 + 32 + 3 * arch_lbr::MAX_DEPTH;

#[derive(Debug, Default)]
pub(super) struct Pebs {
    pub(super) enabled: u64,
    pub(super) ds_area: u64,
    pub(super) data_cfg: u64,
    /// The counters for which the last tick started an assist.
    pub(super) due: u64,
}

impl Pebs {
    /// Those of the counters that an event, which overflows them or not, now makes a record for.
    pub(super) fn triggered(&self, counter: u64, was_armed: bool, overflows: bool) -> u64 {
        let immediate = if overflows { WITHOUT_SKID } else { 0 };
        counter & self.enabled & if was_armed { u64::MAX } else { immediate }
    }
}

/// The CPU just after the instruction that caused a record.
#[derive(Clone, Copy, Debug, Default)]
pub struct Retirement {
    /// What the instruction did.
    pub tick: Tick,
    /// Where it was.
    pub eventing_ip: u64,
    /// The linear address of its last access to memory.
    pub data_address: u64,
    /// What RDTSC would give.
    pub tsc: u64,
    /// RFLAGS, RIP, and the general registers by their numbers.
    pub registers: [u64; 18],
    /// XMM0 to XMM15.
    pub xmm: [u64; 32],
}

/// Memory by linear address, with the rights of ring 0. An access may never return.
pub trait LinearMemory {
    /// Reads a quadword.
    fn read(&mut self, address: u64) -> u64;
    /// Writes a quadword.
    fn write(&mut self, address: u64, value: u64);
}

/// A record on its way to memory. It borrows nothing, so it can be abandoned at any access.
#[derive(Clone, Copy, Debug)]
pub struct Assist {
    counters: u64,
    ds_area: u64,
    record: [u64; MAX_RECORD_WORDS],
    words: usize,
}

/// An assist that has run to its end.
#[derive(Clone, Copy, Debug)]
pub struct Stored {
    counters: u64,
    /// In the order of the counters' bits.
    reload_values: [u64; MAX_GENERAL + super::MAX_FIXED],
    reached_threshold: bool,
}

impl Assist {
    fn append(&mut self, words: &[u64]) {
        self.record[self.words..][..words.len()].copy_from_slice(words);
        self.words += words.len();
    }

    /// Writes the record, unless the buffer has no room for it. The index moves last.
    pub fn store(&self, memory: &mut impl LinearMemory) -> Stored {
        let field = |offset: u64| self.ds_area.wrapping_add(offset);
        let mut reload_values = [0; _];
        for (value, bit) in reload_values.iter_mut().zip(bits(self.counters)) {
            let slot = bit.checked_sub(FIXED_BASE).map_or(bit, |fixed| MAX_GENERAL + fixed);
            *value = memory.read(field(RELOAD_VALUES + 8 * slot as u64));
        }
        let [mut index, maximum, threshold] =
            [INDEX, ABSOLUTE_MAXIMUM, THRESHOLD].map(|offset| memory.read(field(offset)));
        if maximum.saturating_sub(index) >= 8 * self.words as u64 {
            for &word in &self.record[..self.words] {
                memory.write(index, word);
                index += 8;
            }
            memory.write(field(INDEX), index);
        }
        Stored { counters: self.counters, reload_values, reached_threshold: index >= threshold }
    }
}

/// The address, the source of the data, the latencies, and nothing of transactions.
fn memory_group(Retirement { tick, data_address, .. }: &Retirement) -> [u64; 4] {
    if !tick.load && !tick.store {
        return [0; 4];
    }
    let level = if tick.load { tick.load_level } else { tick.store_level };
    let source = match level {
        CacheLevel::Inner => 0x1,
        CacheLevel::LastLevel => 0x4,
        CacheLevel::Memory => 0xc,
    };
    [*data_address, source, level.latency() << 32 | level.latency(), 0]
}

impl Pmu {
    /// Whether the last tick has started an assist.
    pub fn needs_assist(&self) -> bool {
        self.pebs.due != 0
    }

    /// Makes the record of the last tick.
    pub fn begin_assist(&mut self, cpu: &Retirement) -> Assist {
        let counters = std::mem::take(&mut self.pebs.due);
        let is_adaptive =
            bits(counters).any(|bit| self.counters[bit].program.is_some_and(|it| it.adaptive));
        let groups = if is_adaptive { self.pebs.data_cfg } else { 0 };

        let mut assist = Assist { counters, ds_area: self.pebs.ds_area, record: [0; _], words: 0 };
        assist.append(&[groups, cpu.eventing_ip, counters, cpu.tsc]);
        let entries = self.arch_lbr.entries();
        let branches = entries.len().min((groups >> LAST_ENTRY_SHIFT) as usize + 1);
        for (group, words) in [
            (MEMORY_GROUP, &memory_group(cpu)[..]),
            (GENERAL_REGISTERS, &cpu.registers),
            (XMM_REGISTERS, &cpu.xmm),
            (BRANCH_RECORDS, entries[..branches].as_flattened()),
        ] {
            if groups & group != 0 {
                assist.append(words);
            }
        }
        assist.record[0] |= (8 * assist.words as u64) << 48;
        assist
    }

    /// Reloads and disarms the counters of a record, and interrupts for a buffer at its threshold.
    pub fn end_assist(&mut self, stored: &Stored) {
        for (bit, value) in bits(stored.counters).zip(stored.reload_values) {
            self.counters[bit].value = value & COUNTER_MASK;
        }
        self.global_status &= !stored.counters;
        if stored.reached_threshold {
            self.global_status |= BUFFER_OVERFLOWED;
            self.request_pmi();
        }
    }
}
