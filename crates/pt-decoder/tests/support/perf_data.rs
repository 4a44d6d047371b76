//! Writes `perf.data` files of traces from [`Cpu`](super::cpu::Cpu).

use super::cpu::CLOCKS;

const PT_PMU: u64 = 8;
/// TID, TIME, CPU and IDENTIFIER.
const SAMPLE_TYPE: u64 = 0x1_0086;

pub struct PerfData {
    records: Vec<u8>,
    per_cpu: bool,
    pub reference: u64,
}

fn bytes(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// A software event's attributes, and then Intel PT's.
fn attrs() -> [[u64; 8]; 2] {
    let config = u64::from(CLOCKS.mtc_period) << 14 | 0x602;
    [(1, 9), (PT_PMU, config)]
        .map(|(pmu, config)| [64 << 32 | pmu, config, 1, SAMPLE_TYPE, 0, 0, 0, 0])
}

impl PerfData {
    pub fn without_pt() -> Self {
        Self { records: Vec::new(), per_cpu: true, reference: 0 }
    }

    pub fn new(per_cpu: bool) -> Self {
        let mut info = [0; 18];
        info[..2].copy_from_slice(&[1, PT_PMU]);
        info[10..17].copy_from_slice(&[
            per_cpu.into(),
            0x200,
            0x3c000,
            CLOCKS.tsc_ctc_numerator.into(),
            CLOCKS.tsc_ctc_denominator.into(),
            0x2,
            CLOCKS.max_nonturbo_ratio.into(),
        ]);
        let mut data = Self { per_cpu, ..Self::without_pt() };
        data.record(70, &info);
        data
    }

    pub fn record(&mut self, kind: u64, words: &[u64]) -> &mut Self {
        self.records.extend(bytes(&[(8 + 8 * words.len() as u64) << 48 | kind]));
        self.records.extend(bytes(words));
        self
    }

    /// `id` is that of a CPU or of a thread.
    pub fn chunk(&mut self, id: u64, offset: usize, trace: &[u8]) -> &mut Self {
        let size = trace.len().next_multiple_of(8);
        let (tid, cpu) = if self.per_cpu { (77, id) } else { (id, u32::MAX.into()) };
        self.record(71, &[size as u64, offset as u64, self.reference, tid << 32, cpu]);
        self.records.extend(trace.iter().chain(&[0; 8]).take(size));
        self
    }

    pub fn ring_full(&mut self, id: u64, offset: usize) -> &mut Self {
        let (tid, cpu) = if self.per_cpu { (77, id) } else { (id, 5) };
        self.record(11, &[0, offset as u64, 1, tid << 32 | 66, 1234, cpu, 9])
    }

    pub fn file_form(&self) -> Vec<u8> {
        let (header, attr) = (104, 64 + 16);
        let sections =
            [header, attr, header, 2 * attr, header + 2 * attr, self.records.len() as u64];
        let attrs = attrs().map(|attr| [bytes(&attr), vec![0; 16]].concat()).concat();
        let features = vec![0xff; 24];
        [b"PERFILE2".to_vec(), bytes(&sections), vec![0; 48], attrs, self.records.clone(), features]
            .concat()
    }

    pub fn pipe_form(&self) -> Vec<u8> {
        let mut start = Self::without_pt();
        for attr in attrs() {
            start.record(64, &attr);
        }
        // Tracing data, which lies outside its record.
        start.record(66, &[16]).records.extend([0; 16]);
        [b"PERFILE2".to_vec(), bytes(&[16]), start.records, self.records.clone()].concat()
    }
}
