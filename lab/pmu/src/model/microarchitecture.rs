//! Just enough of a cache and a branch predictor for their events to follow the program.

const LINE_SHIFT: u32 = 6;
const INNER_LINES: u64 = 512;
const LAST_LEVEL_LINES: u64 = 16 * 1024;
const PREDICTOR_ENTRIES: u64 = 4096;

fn slot(key: u64, slots: u64) -> usize {
    usize::try_from(key % slots).expect("the tables are small")
}

/// Where an access found its line.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CacheLevel {
    /// Before the last level, which never saw the access.
    #[default]
    Inner,
    /// In the last level.
    LastLevel,
    /// In no cache.
    Memory,
}

impl CacheLevel {
    /// The cycles that PEBS reports for an access. The access itself takes none of them.
    pub(super) fn latency(self) -> u64 {
        match self {
            Self::Inner => 5,
            Self::LastLevel => 70,
            Self::Memory => 250,
        }
    }
}

/// Two direct-mapped levels of 32 KiB and 1 MiB.
#[derive(Debug)]
pub struct Cache {
    inner: Vec<Option<u64>>,
    last_level: Vec<Option<u64>>,
}

impl Default for Cache {
    fn default() -> Self {
        let empty = |lines: u64| (0..lines).map(|_| None).collect();
        Self { inner: empty(INNER_LINES), last_level: empty(LAST_LEVEL_LINES) }
    }
}

impl Cache {
    /// Brings the line at a physical address in, and says where it was.
    pub fn access(&mut self, address: u64) -> CacheLevel {
        let line = address >> LINE_SHIFT;
        if self.inner[slot(line, INNER_LINES)].replace(line) == Some(line) {
            CacheLevel::Inner
        } else if self.last_level[slot(line, LAST_LEVEL_LINES)].replace(line) == Some(line) {
            CacheLevel::LastLevel
        } else {
            CacheLevel::Memory
        }
    }

    /// Evicts the line at a physical address, as CLFLUSH does.
    pub fn flush(&mut self, address: u64) {
        let line = address >> LINE_SHIFT;
        self.inner[slot(line, INNER_LINES)].take_if(|held| *held == line);
        self.last_level[slot(line, LAST_LEVEL_LINES)].take_if(|held| *held == line);
    }
}

/// Two-bit saturating counters, indexed by a conditional branch's address.
#[derive(Debug)]
pub struct BranchPredictor(Vec<u8>);

impl Default for BranchPredictor {
    fn default() -> Self {
        Self((0..PREDICTOR_ENTRIES).map(|_| 1).collect())
    }
}

impl BranchPredictor {
    /// Learns an outcome, and says whether it was mispredicted.
    pub fn resolve(&mut self, address: u64, taken: bool) -> bool {
        let confidence = &mut self.0[slot(address, PREDICTOR_ENTRIES)];
        let predicted = *confidence >= 2;
        *confidence = if taken { (*confidence + 1).min(3) } else { confidence.saturating_sub(1) };
        predicted != taken
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn line_misses_once_until_it_is_evicted_or_flushed() {
        let mut cache = Cache::default();
        assert_eq!(cache.access(0x1000), CacheLevel::Memory);
        assert_eq!(cache.access(0x103f), CacheLevel::Inner);
        cache.access(0x1000 + (INNER_LINES << LINE_SHIFT));
        assert_eq!(cache.access(0x1000), CacheLevel::LastLevel);
        cache.flush(0x1000);
        assert_eq!(cache.access(0x1000), CacheLevel::Memory);
    }

    #[test]
    fn loop_branch_is_mispredicted_at_its_start_and_its_end() {
        let mut predictor = BranchPredictor::default();
        let misses: Vec<_> = (0..100).filter(|&i| predictor.resolve(0x400, i < 99)).collect();
        assert_eq!(misses, [0, 99]);
    }
}
