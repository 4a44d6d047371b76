//! What a tick of execution did, and which events that amounts to.

use super::CacheLevel;

/// What the CPU did in one tick: an instruction, or one step of a repeated string instruction.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tick {
    /// It began in ring 1, 2 or 3.
    pub user: bool,
    /// It took none of this CPU's cycles.
    pub timeless: bool,
    /// An instruction retired. A repeated one does so on its last step only.
    pub retired: bool,
    /// The instruction was a branch, taken or not.
    pub branch: bool,
    /// The branch was a conditional one.
    pub conditional: bool,
    /// The branch was a near one, and taken.
    pub near_taken: bool,
    /// The branch was mispredicted.
    pub mispredicted: bool,
    /// It read memory.
    pub load: bool,
    /// It wrote memory.
    pub store: bool,
    /// Its accesses that reached the last-level cache.
    pub cache_references: u8,
    /// Those of them that missed it.
    pub cache_misses: u8,
}

impl Tick {
    /// Accounts for a fetch, a load or a store that found its line at `level`.
    pub fn add_cache_access(&mut self, level: CacheLevel) {
        self.cache_references =
            self.cache_references.saturating_add((level != CacheLevel::Inner).into());
        self.cache_misses = self.cache_misses.saturating_add((level == CacheLevel::Memory).into());
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Event {
    Cycles,
    Slots,
    Instructions,
    Branches,
    ConditionalBranches,
    NearTakenBranches,
    BranchMisses,
    CacheReferences,
    CacheMisses,
    Loads,
    Stores,
    LoadsAndStores,
    /// A valid selector for something that never happens here.
    Unmodelled,
}

impl Event {
    /// The events that the fixed counters are wired to.
    pub(super) const FIXED: [Self; 4] =
        [Self::Instructions, Self::Cycles, Self::Cycles, Self::Slots];

    /// Decodes `umask << 8 | event`. Core and reference cycles agree, as the clock never changes.
    pub(super) fn from_code(code: u64) -> Self {
        match code {
            0x003c | 0x013c => Self::Cycles,
            0x01a4 => Self::Slots,
            0x00c0 => Self::Instructions,
            0x00c4 => Self::Branches,
            0x01c4 => Self::ConditionalBranches,
            0x20c4 => Self::NearTakenBranches,
            0x00c5 => Self::BranchMisses,
            0x4f2e => Self::CacheReferences,
            0x412e => Self::CacheMisses,
            0x81d0 => Self::Loads,
            0x82d0 => Self::Stores,
            0x83d0 => Self::LoadsAndStores,
            _ => Self::Unmodelled,
        }
    }

    pub(super) fn occurrences(self, tick: &Tick) -> u8 {
        const PIPELINE_WIDTH: u8 = 4;
        match self {
            Self::Cycles | Self::Slots if tick.timeless => 0,
            Self::Cycles => 1,
            Self::Slots => PIPELINE_WIDTH,
            Self::Instructions => tick.retired.into(),
            Self::Branches => tick.branch.into(),
            Self::ConditionalBranches => tick.conditional.into(),
            Self::NearTakenBranches => tick.near_taken.into(),
            Self::BranchMisses => tick.mispredicted.into(),
            Self::CacheReferences => tick.cache_references,
            Self::CacheMisses => tick.cache_misses,
            Self::Loads => tick.load.into(),
            Self::Stores => tick.store.into(),
            Self::LoadsAndStores => (tick.load || tick.store).into(),
            Self::Unmodelled => 0,
        }
    }
}
