//! What a tick of execution did, and which events that amounts to.

use super::{CacheLevel, Shape, Zen};

/// The slots of one cycle.
pub(super) const PIPELINE_WIDTH: u8 = 4;

/// The registers that some events have beside their selectors.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Qualifiers {
    pub(super) offcore: [u64; 2],
    pub(super) frontend: u64,
    pub(super) latency_threshold: u64,
}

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
    /// Where the instruction was found.
    pub fetch_level: CacheLevel,
    /// Where its last load was.
    pub load_level: CacheLevel,
    /// Where its last store was.
    pub store_level: CacheLevel,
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
    TakenConditionalBranches,
    NearTakenBranches,
    BranchMisses,
    CacheReferences,
    CacheMisses,
    Loads,
    Stores,
    LoadsAndStores,
    /// An instruction that does both.
    LoadOpStores,
    SlowLoads,
    /// By the number of its register.
    Offcore(usize),
    Frontend,
    /// A valid selector for something that never happens here.
    Unmodelled,
}

impl Event {
    /// The events that the fixed counters are wired to.
    pub(super) const FIXED: [Self; 4] =
        [Self::Instructions, Self::Cycles, Self::Cycles, Self::Slots];

    /// Decodes `umask << 8 | event`. Core and reference cycles agree, as the clock never changes.
    pub(super) fn from_code(code: u64, shape: Shape) -> Self {
        match code {
            0x01c4 if shape.is_golden_cove() => Self::TakenConditionalBranches,
            0x11c4 if shape.is_golden_cove() => Self::ConditionalBranches,
            0x01cd if shape.is_golden_cove() => Self::SlowLoads,
            0x02cd if shape.is_golden_cove() => Self::Stores,
            0x012a if shape.is_golden_cove() => Self::Offcore(0),
            0x012b if shape.is_golden_cove() => Self::Offcore(1),
            0x01c6 if shape.is_golden_cove() => Self::Frontend,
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

    /// An event that has no unit mask ignores those bits.
    pub(super) fn from_zen_selector(selector: u64, zen: Zen) -> Self {
        match (selector >> 24 & 0xf00 | selector & 0xff, selector >> 8 & 0xff) {
            (0x076, _) => Self::Cycles,
            (0x120, 0x01) if zen == Zen::Four => Self::Cycles,
            (0x0c0, _) => Self::Instructions,
            (0x0c2, _) => Self::Branches,
            (0x0c3, _) => Self::BranchMisses,
            (0x0c4, _) => Self::NearTakenBranches,
            (0x0d1, _) => Self::ConditionalBranches,
            (0x060, 0xff) => Self::CacheReferences,
            (0x064, 0x09) => Self::CacheMisses,
            (0x029, 0x01) => Self::Loads,
            (0x029, 0x02) => Self::Stores,
            (0x029, 0x04) => Self::LoadOpStores,
            _ => Self::Unmodelled,
        }
    }

    pub(super) fn occurrences(self, tick: &Tick, qualifiers: &Qualifiers) -> u8 {
        match self {
            Self::Cycles | Self::Slots if tick.timeless => 0,
            Self::Cycles => 1,
            Self::Slots => PIPELINE_WIDTH,
            Self::Instructions => tick.retired.into(),
            Self::Branches => tick.branch.into(),
            Self::ConditionalBranches => tick.conditional.into(),
            Self::TakenConditionalBranches => (tick.conditional && tick.near_taken).into(),
            Self::NearTakenBranches => tick.near_taken.into(),
            Self::BranchMisses => tick.mispredicted.into(),
            Self::CacheReferences => tick.cache_references,
            Self::CacheMisses => tick.cache_misses,
            Self::Loads => tick.load.into(),
            Self::Stores => tick.store.into(),
            Self::LoadsAndStores => (tick.load || tick.store).into(),
            Self::LoadOpStores => (tick.load && tick.store).into(),
            Self::SlowLoads => {
                (tick.load && tick.load_level.latency() > qualifiers.latency_threshold).into()
            }
            Self::Offcore(index) => offcore_responses(tick, qualifiers.offcore[index]),
            Self::Frontend => {
                const L1I_MISS: u64 = 0x12;
                const L2_MISS: u64 = 0x13;
                let counts_misses = matches!(qualifiers.frontend & 0xff, L1I_MISS | L2_MISS);
                (counts_misses && tick.fetch_level != CacheLevel::Inner).into()
            }
            Self::Unmodelled => 0,
        }
    }
}

/// Bits 0 to 2 of the register choose loads, stores and fetches, and the higher ones who answers.
fn offcore_responses(tick: &Tick, register: u64) -> u8 {
    const ANY_RESPONSE: u64 = 1 << 16;
    const LAST_LEVEL_HIT: u64 = 0xf << 18;
    const LAST_LEVEL_MISS: u64 = 0xff << 22;

    let responses = |level| match level {
        CacheLevel::Inner => 0,
        CacheLevel::LastLevel => ANY_RESPONSE | LAST_LEVEL_HIT,
        CacheLevel::Memory => ANY_RESPONSE | LAST_LEVEL_MISS,
    };
    (0..)
        .zip([tick.load_level, tick.store_level, tick.fetch_level])
        .map(|(bit, level)| u8::from(register >> bit & 1 == 1 && register & responses(level) != 0))
        .sum()
}
