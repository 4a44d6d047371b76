//! `IA32_APERF` and `IA32_MPERF`.

/// Either of the two. The frequency never changes, so both count the ticks that a CPU executes.
#[derive(Clone, Copy, Debug, Default)]
pub struct FeedbackCounter {
    offset: u64,
}

impl FeedbackCounter {
    /// RDMSR, on a CPU that has executed so many ticks.
    pub fn read(self, executed: u64) -> u64 {
        executed.wrapping_add(self.offset)
    }

    /// WRMSR, likewise.
    pub fn write(&mut self, value: u64, executed: u64) {
        self.offset = value.wrapping_sub(executed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_on_from_what_was_written() {
        let mut counter = FeedbackCounter::default();
        assert_eq!(counter.read(500), 500);
        counter.write(0, 500);
        assert_eq!(counter.read(530), 30);
        counter.write(u64::MAX, 530);
        assert_eq!(counter.read(532), 1);
    }
}
