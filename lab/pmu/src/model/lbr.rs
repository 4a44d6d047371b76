//! Last branch records as Skylake and Ice Lake have them: 32 entries in format 5.

use super::{GeneralProtection, canonical, within_mask};

pub(super) const ENTRIES: usize = 32;
pub(super) const FORMAT: u64 = 5;

/// Bits of `MSR_LBR_SELECT`, beside those of [`BranchKind`].
const SKIP_RING_0: u64 = 1 << 0;
const SKIP_OTHER_RINGS: u64 = 1 << 1;
const CALL_STACK: u64 = 1 << 9;

/// Fields of `MSR_LBR_INFO_x`.
const CYCLES: u64 = 0xffff;
const TSX_FLAGS: u64 = 1 << 61 | 1 << 62;
const MISPREDICTED: u64 = 1 << 63;

/// A kind of branch. Its number is the bit of `MSR_LBR_SELECT` that leaves it out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BranchKind {
    /// A conditional jump.
    Conditional = 2,
    /// A near call to a fixed target.
    Call,
    /// A near call through a register or memory.
    IndirectCall,
    /// A near return.
    Return,
    /// A near jump through a register or memory.
    IndirectJump,
    /// A near jump to a fixed target.
    Jump,
    /// A far transfer, an interrupt or an exception.
    Far,
}

/// A branch that was taken.
#[derive(Clone, Copy, Debug)]
pub struct Branch {
    /// Its kind.
    pub kind: BranchKind,
    /// Where it was.
    pub from: u64,
    /// Where it went.
    pub to: u64,
    /// It began in ring 1, 2 or 3.
    pub begins_in_user: bool,
    /// It ended in ring 1, 2 or 3.
    pub ends_in_user: bool,
    /// It was mispredicted.
    pub mispredicted: bool,
}

impl Branch {
    /// Whether a call is `call next`, by which code finds its own address and never returns.
    pub(super) fn is_empty_call(&self) -> bool {
        self.to.wrapping_sub(self.from) == 5
    }
}

/// A register of the stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LbrRegister {
    /// `MSR_LBR_SELECT`.
    Select,
    /// `MSR_LASTBRANCH_TOS`.
    Top,
    /// `MSR_LASTBRANCH_x_FROM_IP`.
    From(usize),
    /// `MSR_LASTBRANCH_x_TO_IP`.
    To(usize),
    /// `MSR_LBR_INFO_x`.
    Info(usize),
}

#[derive(Clone, Copy, Debug, Default)]
struct Entry {
    from: u64,
    to: u64,
    info: u64,
}

#[derive(Debug, Default)]
pub(super) struct Stack {
    select: u64,
    top: usize,
    entries: [Entry; ENTRIES],
}

impl Stack {
    /// `ticks` are those since the last record, and a new record takes them.
    pub(super) fn record(&mut self, branch: &Branch, ticks: &mut u64) {
        let ring = if branch.ends_in_user { SKIP_OTHER_RINGS } else { SKIP_RING_0 };
        if self.select & (ring | 1 << branch.kind as u32) != 0 {
            return;
        }
        match (self.select & CALL_STACK != 0, branch.kind) {
            (true, BranchKind::Return) => {
                self.entries[self.top] = Entry::default();
                self.top = (self.top + ENTRIES - 1) % ENTRIES;
            }
            (true, BranchKind::Call) if branch.is_empty_call() => {}
            _ => {
                let cycles = std::mem::take(ticks).min(CYCLES);
                let info = cycles | if branch.mispredicted { MISPREDICTED } else { 0 };
                self.top = (self.top + 1) % ENTRIES;
                self.entries[self.top] = Entry { from: branch.from, to: branch.to, info };
            }
        }
    }

    pub(super) fn read(&self, register: LbrRegister) -> u64 {
        match register {
            LbrRegister::Select => self.select,
            LbrRegister::Top => self.top as u64,
            LbrRegister::From(index) => self.entries[index].from,
            LbrRegister::To(index) => self.entries[index].to,
            LbrRegister::Info(index) => self.entries[index].info,
        }
    }

    pub(super) fn write(
        &mut self,
        register: LbrRegister,
        value: u64,
    ) -> Result<(), GeneralProtection> {
        let address = canonical(value);
        match register {
            LbrRegister::Select => self.select = within_mask(value, 2 * CALL_STACK - 1)?,
            LbrRegister::Top => {
                let top = usize::try_from(value).ok().filter(|&top| top < ENTRIES);
                self.top = top.ok_or(GeneralProtection)?;
            }
            LbrRegister::From(index) => self.entries[index].from = address?,
            LbrRegister::To(index) => self.entries[index].to = address?,
            LbrRegister::Info(index) => {
                self.entries[index].info = within_mask(value, CYCLES | TSX_FLAGS | MISPREDICTED)?;
            }
        }
        Ok(())
    }
}
