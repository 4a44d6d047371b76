//! LbrExtV2: a stack of 16 branches, with the newest always first.

use crate::model::Branch;

/// The depth of the stack.
pub const ENTRIES: usize = 16;

/// The one bit of `DebugExtnCtl`.
pub(super) const ENABLE: u64 = 1 << 6;
/// `LastBranchStackSelect` leaves out the two rings, and then each kind of branch by its number.
pub(super) const SELECT_BITS: u64 = 0x1ff;

const ADDRESS: u64 = (1 << 58) - 1;
const MISPREDICTED: u64 = 1 << 63;
const VALID: u64 = 1 << 63;

/// The stack and its filter, laid out as in a VMCB.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct BranchRecords {
    /// Each source, followed by its target.
    pub(super) stack: [u64; 2 * ENTRIES],
    pub(super) select: u64,
}

#[derive(Debug, Default)]
pub(in crate::model) struct Stack {
    pub(super) control: u64,
    pub(super) records: BranchRecords,
}

impl Stack {
    pub(in crate::model) fn is_enabled(&self) -> bool {
        self.control & ENABLE != 0
    }

    pub(in crate::model) fn record(&mut self, branch: &Branch) {
        let BranchRecords { stack, select } = &mut self.records;
        if *select & (1 << u32::from(branch.ends_in_user) | 1 << branch.kind as u32) != 0 {
            return;
        }
        stack.rotate_right(2);
        stack[0] = branch.from & ADDRESS | (MISPREDICTED * u64::from(branch.mispredicted));
        stack[1] = branch.to & ADDRESS | VALID;
    }
}
