//! Architectural last branch records, as Sapphire Rapids has them.

use super::{Branch, BranchKind, GeneralProtection, within_mask};

pub(super) const MAX_DEPTH: usize = 32;
/// What `IA32_PERF_CAPABILITIES` shows in place of a format.
pub(super) const FORMAT: u64 = 0x3f;

/// Depths of 8, 16 and 32, and a reset in deep C-states; every filter; and every field of the details.
pub(super) const CPUID_LEAF: [u32; 4] = [1 << 30 | 0b1011, 0b111, 0b111, 0];

/// Bits of `IA32_LBR_CTL`.
const ENABLED: u64 = 1 << 0;
const IN_RING_0: u64 = 1 << 1;
const IN_OTHER_RINGS: u64 = 1 << 2;
const CALL_STACK: u64 = 1 << 3;
const KINDS: u64 = 0x7f << 16;

/// Fields of `IA32_LBR_x_INFO`.
const CYCLES: u64 = 0xffff;
const TYPE_SHIFT: u32 = 56;
const CYCLES_VALID: u64 = 1 << 60;
const MISPREDICTED: u64 = 1 << 63;

/// A register of the stack. Entry 0 is the newest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ArchLbrRegister {
    /// `IA32_LBR_CTL`.
    Control,
    /// `IA32_LBR_DEPTH`.
    Depth,
    /// `IA32_LBR_x_FROM_IP`.
    From(usize),
    /// `IA32_LBR_x_TO_IP`.
    To(usize),
    /// `IA32_LBR_x_INFO`.
    Info(usize),
}

/// The source, the target and the details, in the order of a PEBS record.
pub(super) type Entry = [u64; 3];

#[derive(Debug)]
pub(super) struct Stack {
    control: u64,
    depth: usize,
    entries: [Entry; MAX_DEPTH],
}

impl Default for Stack {
    fn default() -> Self {
        Self { control: 0, depth: MAX_DEPTH, entries: [[0; 3]; MAX_DEPTH] }
    }
}

/// The bit of `IA32_LBR_CTL` that lets a kind of branch in, and its type in the details.
fn encoding(kind: BranchKind) -> (u32, u64) {
    match kind {
        BranchKind::Conditional => (16, 0),
        BranchKind::Jump => (17, 2),
        BranchKind::IndirectJump => (18, 1),
        BranchKind::Call => (19, 4),
        BranchKind::IndirectCall => (20, 3),
        BranchKind::Return => (21, 5),
        BranchKind::Far => (22, 8),
    }
}

impl Stack {
    pub(super) fn is_enabled(&self) -> bool {
        self.control & ENABLED != 0
    }

    pub(super) fn entries(&self) -> &[Entry] {
        &self.entries[..self.depth]
    }

    /// `ticks` are those since the last record, and a new record takes them.
    pub(super) fn record(&mut self, branch: &Branch, ticks: &mut u64) {
        let records_in = |user| self.control & if user { IN_OTHER_RINGS } else { IN_RING_0 } != 0;
        let (filter_bit, branch_type) = encoding(branch.kind);
        if !records_in(branch.ends_in_user) || self.control >> filter_bit & 1 == 0 {
            return;
        }
        // A ring that is filtered out does not show where it was left.
        let from = if records_in(branch.begins_in_user) { branch.from } else { u64::MAX };
        let entries = &mut self.entries[..self.depth];
        match (self.control & CALL_STACK != 0, branch.kind) {
            (true, BranchKind::Return) => {
                entries[0] = [0; 3];
                entries.rotate_left(1);
            }
            (true, BranchKind::Call) if branch.is_empty_call() => {}
            _ => {
                let flags = CYCLES_VALID | if branch.mispredicted { MISPREDICTED } else { 0 };
                let cycles = std::mem::take(ticks).min(CYCLES);
                entries.rotate_right(1);
                entries[0] = [from, branch.to, flags | branch_type << TYPE_SHIFT | cycles];
            }
        }
    }

    pub(super) fn read(&self, register: ArchLbrRegister) -> Result<u64, GeneralProtection> {
        let entry = |index: usize| self.entries().get(index).ok_or(GeneralProtection);
        Ok(match register {
            ArchLbrRegister::Control => self.control,
            ArchLbrRegister::Depth => self.depth as u64,
            ArchLbrRegister::From(index) => entry(index)?[0],
            ArchLbrRegister::To(index) => entry(index)?[1],
            ArchLbrRegister::Info(index) => entry(index)?[2],
        })
    }

    pub(super) fn write(
        &mut self,
        register: ArchLbrRegister,
        value: u64,
    ) -> Result<(), GeneralProtection> {
        // A write of an address never faults, and is made canonical.
        let address = ((value << 16).cast_signed() >> 16).cast_unsigned();
        let (index, field, value) = match register {
            ArchLbrRegister::Control => {
                let valid = ENABLED | IN_RING_0 | IN_OTHER_RINGS | CALL_STACK | KINDS;
                return within_mask(value, valid).map(|control| self.control = control);
            }
            ArchLbrRegister::Depth => {
                let depth = [8, 16, MAX_DEPTH].into_iter().find(|&depth| depth as u64 == value);
                self.depth = depth.ok_or(GeneralProtection)?;
                self.entries.fill([0; 3]);
                return Ok(());
            }
            ArchLbrRegister::From(index) => (index, 0, address),
            ArchLbrRegister::To(index) => (index, 1, address),
            ArchLbrRegister::Info(index) => {
                (index, 2, within_mask(value, 0xff << TYPE_SHIFT | CYCLES)?)
            }
        };
        self.entries[..self.depth].get_mut(index).ok_or(GeneralProtection)?[field] = value;
        Ok(())
    }
}
