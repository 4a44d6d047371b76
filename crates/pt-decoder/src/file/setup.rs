//! How perf set up the trace, from its event attributes and its AUXTRACE_INFO record.

use std::collections::BTreeMap;

use super::Source;
use crate::Clocks;
use perf_data::Fields;

const AUXTRACE_INTEL_PT: u32 = 1;
/// A host has far fewer PMUs, so only a damaged file reaches this.
const MOST_PMUS: usize = 4096;

/// Indices of the words in Intel PT's AUXTRACE_INFO.
const PMU_TYPE: usize = 0;
const SNAPSHOT_MODE: usize = 8;
const PER_CPU_MMAPS: usize = 9;
const MTC_FREQ_BITS: usize = 11;
const TSC_CTC_N: usize = 12;
const TSC_CTC_D: usize = 13;
const MAX_NONTURBO_RATIO: usize = 15;

const SAMPLE_TID: u64 = 1 << 1;
const SAMPLE_TIME: u64 = 1 << 2;
const SAMPLE_ID: u64 = 1 << 6;
const SAMPLE_CPU: u64 = 1 << 7;
const SAMPLE_STREAM_ID: u64 = 1 << 9;

#[derive(Clone, Copy)]
struct Event {
    config: u64,
    sample_type: u64,
}

#[derive(Default)]
pub struct Setup {
    /// The first event of each PMU. Which of them is Intel PT's is told only later.
    events: BTreeMap<u64, Event>,
    info: Option<[u64; MAX_NONTURBO_RATIO + 1]>,
    is_other_hardware: bool,
}

impl Setup {
    /// Takes a `perf_event_attr`.
    pub fn add_event(&mut self, attr: Fields) {
        if self.events.len() < MOST_PMUS {
            let event = Event { config: attr.u64(8), sample_type: attr.u64(24) };
            self.events.entry(attr.u32(0).into()).or_insert(event);
        }
    }

    pub fn add_auxtrace_info(&mut self, record: Fields) {
        self.is_other_hardware = record.u32(0) != AUXTRACE_INTEL_PT;
        let words = std::array::from_fn(|index| record.u64(8 + 8 * index));
        self.info = (!self.is_other_hardware).then_some(words);
    }

    /// Whether the AUX data is known to be something else, such as BTS or CoreSight.
    pub fn is_other_hardware(&self) -> bool {
        self.is_other_hardware
    }

    pub fn takes_snapshots(&self) -> bool {
        self.info.is_some_and(|info| info[SNAPSHOT_MODE] != 0)
    }

    pub fn clocks(&self) -> Clocks {
        let Some(info) = self.info else { return Clocks::default() };
        let max_nonturbo_ratio = info[MAX_NONTURBO_RATIO].try_into().unwrap_or(0);
        // With the wrong period MTCs would mislead, so without the event they are left unused.
        let Some(event) = self.event() else {
            return Clocks { max_nonturbo_ratio, ..Clocks::default() };
        };
        let mask = info[MTC_FREQ_BITS];
        let mtc_period = (event.config & mask).unbounded_shr(mask.trailing_zeros());
        Clocks {
            mtc_period: mtc_period.try_into().unwrap_or(u8::MAX),
            tsc_ctc_numerator: info[TSC_CTC_N].try_into().unwrap_or(0),
            tsc_ctc_denominator: info[TSC_CTC_D].try_into().unwrap_or(0),
            max_nonturbo_ratio,
        }
    }

    /// The stream that a record of the kernel's is about, from the `sample_id` at its end.
    pub fn source_of(&self, sample_id: Fields) -> Option<Source> {
        let sample_type = self.event()?.sample_type;
        if self.info?[PER_CPU_MMAPS] == 0 {
            return (sample_type & SAMPLE_TID != 0).then(|| Source::Thread(sample_id.u32(4)));
        }
        let before_cpu = sample_type & (SAMPLE_TID | SAMPLE_TIME | SAMPLE_ID | SAMPLE_STREAM_ID);
        let cpu = sample_id.u32(8 * before_cpu.count_ones() as usize);
        (sample_type & SAMPLE_CPU != 0).then_some(Source::Cpu(cpu))
    }

    fn event(&self) -> Option<Event> {
        self.events.get(&self.info?[PMU_TYPE]).copied()
    }
}
