//! An instruction in the one word that QEMU passes to its callbacks.

use crate::decode::{Instruction, decode};
use crate::qemu::{Handle, qemu_plugin_insn_data, qemu_plugin_insn_vaddr};
use crate::vcpu::{Register, Vcpu};

pub const LONGEST_INSTRUCTION: usize = 15;
const KEPT_BYTES: usize = 6;
const PAGE_MASK: u64 = 0xfff;

/// From the bottom up: its first six bytes, 12 bits of its address, and four of its length.
#[derive(Clone, Copy)]
pub struct Site(pub u64);

impl Site {
    /// # Safety
    ///
    /// QEMU must be translating this instruction.
    pub unsafe fn of(instruction: Handle) -> Self {
        let mut bytes = [0; LONGEST_INSTRUCTION];
        // SAFETY: QEMU fills no more than the room that it is told of.
        let (address, length) = unsafe {
            (
                qemu_plugin_insn_vaddr(instruction),
                qemu_plugin_insn_data(instruction, bytes.as_mut_ptr(), bytes.len()),
            )
        };
        let start =
            bytes[..KEPT_BYTES].iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
        Self(start | (address & PAGE_MASK) << 48 | (length as u64) << 60)
    }

    pub fn length(self) -> u64 {
        self.0 >> 60
    }

    pub fn instruction(self) -> Instruction {
        let length = self.length().try_into().map_or(KEPT_BYTES, |length| KEPT_BYTES.min(length));
        decode(&self.0.to_le_bytes()[..length])
    }

    /// The address after the instruction. Within a block, only the page of QEMU's RIP is current.
    pub fn next_address(self, vcpu: &mut Vcpu) -> u64 {
        (vcpu.read(Register::Rip) & !PAGE_MASK | self.0 >> 48 & PAGE_MASK)
            .wrapping_add(self.length())
    }
}
