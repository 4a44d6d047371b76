//! Output through tables of physical addresses.

use crate::model::{GeneralProtection, within_mask};

const PHYSICAL_ADDRESS: u64 = (1 << 40) - 1;
const PAGE_SIZE: u64 = 4096;
const PAGE_ADDRESS: u64 = PHYSICAL_ADDRESS & !(PAGE_SIZE - 1);

/// The bits of `IA32_RTIT_OUTPUT_MASK_PTRS` below the index, which always read as ones.
const LOWER_MASK: u64 = 0x7f;
const INDEX_SHIFT: u32 = 7;
const INDEX_MASK: u64 = (1 << 25) - 1;

// The bits of an entry.
pub(super) const END: u64 = 1 << 0;
pub(super) const INT: u64 = 1 << 2;
pub(super) const STOP: u64 = 1 << 4;
pub(super) const SIZE_SHIFT: u32 = 6;

/// The physical memory that holds the tables and takes the trace.
pub trait Memory {
    /// Reads an aligned quadword.
    fn read(&mut self, address: u64) -> u64;
    /// Writes a byte.
    fn write(&mut self, address: u64, byte: u8);
}

/// Why no more can be written.
#[derive(Clone, Copy, Debug)]
pub(super) enum Halt {
    /// A region with STOP is full.
    Stopped,
    /// A table or a pointer is malformed.
    Error,
}

#[derive(Clone, Copy, Debug, Default)]
struct Entry(u64);

impl Entry {
    fn has_any(self, flags: u64) -> bool {
        self.0 & flags != 0
    }

    fn base(self) -> u64 {
        self.0 & PAGE_ADDRESS
    }

    fn size(self) -> u64 {
        PAGE_SIZE << (self.0 >> SIZE_SHIFT & 0xf)
    }

    fn is_valid_at(self, index: u64) -> bool {
        let well_formed = if self.has_any(END) {
            index != 0 && !self.has_any(INT | STOP)
        } else {
            self.base().is_multiple_of(self.size())
        };
        well_formed && !self.has_any(!(PAGE_ADDRESS | 0xf << SIZE_SHIFT | END | INT | STOP))
    }
}

/// Where the next byte goes.
#[derive(Debug, Default)]
pub(super) struct Output {
    table: u64,
    index: u64,
    offset: u64,
    /// The entry at the index, as it was when output reached it.
    region: Entry,
    /// A region with INT has filled.
    pub(super) wants_pmi: bool,
}

impl Output {
    pub(super) fn base(&self) -> u64 {
        self.table
    }

    pub(super) fn set_base(&mut self, value: u64) -> Result<(), GeneralProtection> {
        self.table = within_mask(value, PHYSICAL_ADDRESS & !LOWER_MASK)?;
        Ok(())
    }

    pub(super) fn pointers(&self) -> u64 {
        LOWER_MASK | self.index << INDEX_SHIFT | self.offset << 32
    }

    pub(super) fn set_pointers(&mut self, value: u64) {
        self.index = value >> INDEX_SHIFT & INDEX_MASK;
        self.offset = value >> 32;
    }

    pub(super) fn is_aligned_to(&self, bytes: u64) -> bool {
        self.offset.is_multiple_of(bytes)
    }

    /// Loads the region that the pointers name, which may be in the next table.
    pub(super) fn find_region(&mut self, memory: &mut impl Memory) -> Result<(), Halt> {
        if !self.table.is_multiple_of(PAGE_SIZE) {
            return Err(Halt::Error);
        }
        // No table may begin with END, so this takes at most two turns.
        loop {
            self.region = Entry(memory.read(self.table + 8 * self.index));
            if !self.region.is_valid_at(self.index) {
                return Err(Halt::Error);
            }
            if !self.region.has_any(END) {
                return if self.offset < self.region.size() { Ok(()) } else { Err(Halt::Error) };
            }
            (self.table, self.index) = (self.region.base(), 0);
        }
    }

    /// Writes one byte, and fails if it was the last that can be.
    pub(super) fn put(&mut self, byte: u8, memory: &mut impl Memory) -> Result<(), Halt> {
        memory.write(self.region.base() + self.offset, byte);
        self.offset += 1;
        if self.offset < self.region.size() {
            return Ok(());
        }
        self.wants_pmi |= self.region.has_any(INT);
        if self.region.has_any(STOP) {
            return Err(Halt::Stopped);
        }
        (self.index, self.offset) = ((self.index + 1) & INDEX_MASK, 0);
        self.find_region(memory)
    }
}
