//! The words that translated code updates, so that counting needs no call.
//!
//! Each ring has a tally, to which a [`Chunk`] of code adds its instructions and its branch before it
//! runs. A tally starts below zero, and a block that finds it past zero calls the plugin.

use crate::decode::Instruction;
use crate::pmu::{Events, Ring};

/// Branches take the bits below this one. With the width, every constant fits a short instruction.
const INSTRUCTIONS_SHIFT: u32 = 20;
/// A budget and the 512 instructions of a block must not carry out of the branches' bits.
const MAX_BUDGET: u64 = 1 << (INSTRUCTIONS_SHIFT - 1);
/// A tally that has passed zero is less than this.
pub const SPENT: u64 = i32::MAX as u64;

/// The tally that passes zero after so many instructions, or fewer.
pub fn with_budget(instructions: u64) -> u64 {
    (instructions.min(MAX_BUDGET) << INSTRUCTIONS_SHIFT).wrapping_neg()
}

pub fn events_between(earlier: u64, later: u64) -> Events {
    let sum = later.wrapping_sub(earlier);
    Events { instructions: sum >> INSTRUCTIONS_SHIFT, branches: sum % (1 << INSTRUCTIONS_SHIFT) }
}

/// Up to 48 bytes of a block, described in one word. Translated code stores that word, so that what
/// a fault has cut off can be taken back.
#[derive(Clone, Copy, Debug, Default)]
pub struct Chunk(pub u64);

impl Chunk {
    /// The low bits mark the bytes at which instructions begin.
    const SPAN: u64 = 48;
    /// Above them is the chunk's offset in its page. QEMU reuses a block wherever its page is mapped.
    const PAGE: u64 = 1 << 12;
    const IN_KERNEL: u64 = 1 << 60;
    const ENDS_IN_BRANCH: u64 = 1 << 61;
    const ENDS_IN_INTERRUPT: u64 = 1 << 62;

    pub fn at(address: u64) -> Self {
        let ring = if Ring::of(address) == Ring::Kernel { Self::IN_KERNEL } else { 0 };
        Self((address % Self::PAGE) << Self::SPAN | ring)
    }

    fn position(self, address: u64) -> Option<u64> {
        Some(address.wrapping_sub(self.0 >> Self::SPAN) % Self::PAGE)
            .filter(|&bit| bit < Self::SPAN)
    }

    /// Returns `None` if the instruction is too far from the chunk's start.
    pub fn and(self, address: u64, instruction: Instruction) -> Option<Self> {
        let flags = match instruction {
            Instruction::Branch => Self::ENDS_IN_BRANCH,
            Instruction::SoftwareInterrupt => Self::ENDS_IN_BRANCH | Self::ENDS_IN_INTERRUPT,
            _ => 0,
        };
        Some(Self(self.0 | 1 << self.position(address)? | flags))
    }

    pub fn ring(self) -> Ring {
        if self.0 & Self::IN_KERNEL == 0 { Ring::User } else { Ring::Kernel }
    }

    fn worth_of(self, starts: u64) -> u64 {
        u64::from(starts.count_ones()) << INSTRUCTIONS_SHIFT
            | u64::from(self.0 & Self::ENDS_IN_BRANCH != 0)
    }

    fn starts(self) -> u64 {
        self.0 % (1 << Self::SPAN)
    }

    /// What the chunk adds to its tally.
    pub fn worth(self) -> u64 {
        self.worth_of(self.starts())
    }

    /// The part of its worth that did not run, if the vCPU left it at this address.
    pub fn unspent_at(self, address: u64) -> u64 {
        match self.position(address).map(|bit| self.starts() >> bit) {
            Some(1) if self.0 & Self::ENDS_IN_INTERRUPT != 0 => 0,
            Some(rest) if rest & 1 == 1 => self.worth_of(rest),
            _ => 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: u64 = 0x40_1ff0;

    fn three_instructions(last: Instruction) -> Chunk {
        let instructions = [(0, Instruction::Other), (3, Instruction::Other), (9, last)];
        (instructions.into_iter())
            .try_fold(Chunk::at(START), |chunk, (offset, kind)| chunk.and(START + offset, kind))
            .unwrap()
    }

    fn retired(chunk: Chunk, left_at: u64) -> (u64, u64) {
        let events = events_between(0, chunk.worth() - chunk.unspent_at(left_at));
        (events.instructions, events.branches)
    }

    #[test]
    fn only_the_instructions_before_a_fault_count_wherever_the_page_is_mapped() {
        let chunk = three_instructions(Instruction::Branch);
        assert_eq!(retired(chunk, START), (0, 0));
        assert_eq!(retired(chunk, START + 0x7000 + 3), (1, 0));
        assert_eq!(retired(chunk, START + 9), (2, 0));
        assert_eq!(retired(chunk, START + 11), (3, 1));
        assert!(chunk.and(START + 48, Instruction::Other).is_none());
    }

    #[test]
    fn software_interrupt_retires_though_it_is_raised_at_its_own_address() {
        let chunk = three_instructions(Instruction::SoftwareInterrupt);
        assert_eq!([retired(chunk, START + 9), retired(chunk, START + 3)], [(3, 1), (1, 0)]);
    }

    #[test]
    fn tally_is_spent_at_its_budget_even_if_every_instruction_is_a_branch() {
        let branch = Chunk::at(0).and(0, Instruction::Branch).unwrap().worth();
        for (budget, expected) in [(1, 1), (1000, 1000), (u64::MAX, MAX_BUDGET)] {
            let start = with_budget(budget);
            let after = |count: u64| start.wrapping_add(count * branch);
            assert!(after(expected - 1) >= SPENT && after(expected + 511) < SPENT);
            assert!(after(expected) < SPENT);
            let events = Events { instructions: expected + 511, branches: expected + 511 };
            assert_eq!(events_between(start, after(expected + 511)), events);
        }
    }
}
