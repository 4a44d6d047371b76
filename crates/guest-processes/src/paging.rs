//! A guest's address space, as the host sees it. Any entry may be hostile, and a walk has a fixed length.

const PRESENT: u64 = 1 << 0;
const LARGE_PAGE: u64 = 1 << 7;
const FRAME: u64 = 0x000f_ffff_ffff_f000;
const PAGE_SIZE: u64 = 4096;
const ENTRIES: u64 = 512;

/// The page tables of a vCPU in long mode.
pub struct Paging<M> {
    root: u64,
    levels: u32,
    /// Reads an aligned word at a physical address.
    memory: M,
}

impl<M: Fn(u64) -> Option<u64>> Paging<M> {
    pub fn new(cr3: u64, has_five_levels: bool, memory: M) -> Self {
        Self { root: cr3 & FRAME, levels: 4 + u32::from(has_five_levels), memory }
    }

    /// CR3 without its PCID and its flags.
    pub fn root(&self) -> u64 {
        self.root
    }

    /// With page-table isolation a process has a second root for user mode, in the page after its
    /// first. Returns the first if this is such a one: both then lead to the same tables for its
    /// code and its stack.
    pub fn isolated_from(&self) -> Option<u64> {
        let first = self.root.checked_sub(PAGE_SIZE).filter(|_| self.root & PAGE_SIZE != 0)?;
        let table = |root: u64, index: u64| {
            (self.memory)(root + 8 * index)
                .filter(|entry| entry & PRESENT != 0)
                .map(|entry| entry & FRAME)
        };
        let is_shared =
            |index| table(first, index).is_some_and(|own| table(self.root, index) == Some(own));
        [0, ENTRIES / 2 - 1].into_iter().any(is_shared).then_some(first)
    }

    /// The aligned word at a virtual address.
    pub fn read(&self, address: u64) -> Option<u64> {
        if !address.is_multiple_of(8) {
            return None;
        }
        let mut table = self.root;
        for level in (0..self.levels).rev() {
            let span = PAGE_SIZE << (9 * level);
            let entry = (self.memory)(table + 8 * (address / span % ENTRIES))?;
            if entry & PRESENT == 0 {
                return None;
            }
            table = entry & FRAME;
            if level == 0 || entry & LARGE_PAGE != 0 {
                return (self.memory)(table / span * span + address % span);
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn small_and_large_pages_are_found_whatever_the_pcid() {
        let words = HashMap::from([
            (0x2000, 0x4001),
            (0x4000, 0x5001),
            (0x5000, 0x6001),
            (0x6008, 0x8000_0000_0000_9001),
            (0x9010, 11),
            // Bit 12 of a large page's entry is PAT, and no part of its address.
            (0x5008, 0x40_1081),
            (0x40_2018, 22),
        ]);
        let paging = Paging::new(1 << 63 | 0x2805, false, |address| words.get(&address).copied());
        assert_eq!(
            [0x1010, 0x20_2018, 0x2010].map(|at| paging.read(at)),
            [Some(11), Some(22), None]
        );
    }

    #[test]
    fn neighbouring_roots_are_one_address_space_only_if_they_share_their_tables() {
        let words = HashMap::from([
            (0x2000, 1 << 63 | 0x8001),
            (0x3000, 0x8001),
            (0x4000, 0x9001),
            (0x5000, 0xa001),
        ]);
        let first =
            |cr3| Paging::new(cr3, false, |address| words.get(&address).copied()).isolated_from();
        assert_eq!([0x2000, 0x3800, 0x5000].map(first), [None, Some(0x2000), None]);
    }
}
