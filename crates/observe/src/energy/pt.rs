//! Intel PT on one vCPU's thread, with no branches. Perf's driver owns the hardware and its tables.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::{MmapOptions, MmapRaw};
use perf_event::data::{AuxFlags, Record};
use perf_event::events::Raw;
use perf_event::{Builder, SampleFlag, Sampler};
use pt_decoder::{Clocks, Decoder, Run};

use super::rapl::read_number;

const PMU: &str = "/sys/bus/event_source/devices/intel_pt";
const PAGE_SIZE: usize = 4096;
/// The ring of records gets one each time that the thread leaves its CPU.
const RECORDS_SIZE: usize = 256 << 10;
const TRACE_SIZE: usize = 2 << 20;

/// Offsets in `struct perf_event_mmap_page`.
const AUX_TAIL: usize = 1064;
const AUX_OFFSET: usize = 1072;
const AUX_SIZE: usize = 1080;

/// Bits of the event's configuration. With the first, branches are traced only if they are asked for.
const EXPLICIT: u64 = 1 << 0;
const CYC: u64 = 1 << 1;
const MTC: u64 = 1 << 9;
const TSC: u64 = 1 << 10;
const MTC_PERIOD_SHIFT: u32 = 14;

/// What the host's PT can do.
#[derive(Clone, Copy)]
pub struct Pt {
    kind: u32,
    clocks: Clocks,
}

impl Pt {
    pub fn probe() -> io::Result<Self> {
        /// CYC packets give the detail, so one MTC in 512 ticks of the crystal is plenty.
        const WANTED_MTC_PERIODS: u32 = (2 << 9) - 1;
        let text = |file| {
            std::fs::read_to_string(format!("{PMU}/{file}")).map(|text| text.trim().to_owned())
        };
        let kind = read_number(format!("{PMU}/type"))
            .map_err(|_| io::Error::other("the host has no Intel PT"))?;
        let clocks = || {
            let periods =
                u32::from_str_radix(&text("caps/mtc_periods").ok()?, 16).ok()? & WANTED_MTC_PERIODS;
            let ratio = text("tsc_art_ratio")
                .ok()
                .filter(|_| text("caps/psb_cyc").is_ok_and(|has| has == "1"))?;
            let (numerator, denominator) = ratio.split_once(':')?;
            Some(Clocks {
                mtc_period: periods.checked_ilog2()?.try_into().ok()?,
                tsc_ctc_numerator: numerator.parse().ok()?,
                tsc_ctc_denominator: denominator.parse().ok()?,
                max_nonturbo_ratio: text("max_nonturbo_ratio").ok()?.parse().ok()?,
            })
        };
        let clocks = clocks()
            .ok_or_else(|| io::Error::other("the host's Intel PT has no cycle-accurate timing"))?;
        Ok(Self { kind: kind.try_into().map_err(io::Error::other)?, clocks })
    }

    pub fn trace(self, tid: i32) -> io::Result<PtTrace> {
        let period = u64::from(self.clocks.mtc_period) << MTC_PERIOD_SHIFT;
        let mut builder = Builder::new(Raw::new(EXPLICIT | CYC | MTC | TSC | period));
        builder.attrs_mut().type_ = self.kind;
        builder
            .observe_pid(tid)
            .include_kernel()
            .include_hv()
            .sample(SampleFlag::CPU)
            .sample_id_all(true);
        let mut records = builder.build()?.sampled(RECORDS_SIZE)?;

        // The sampler keeps its own view of the control page to itself.
        let offset = PAGE_SIZE + RECORDS_SIZE;
        let control = Control(MmapOptions::new().len(offset).map_raw(records.as_raw_fd())?);
        control.field(AUX_OFFSET).store(offset as u64, Ordering::Relaxed);
        control.field(AUX_SIZE).store(TRACE_SIZE as u64, Ordering::Relaxed);
        let trace = MmapOptions::new()
            .offset(offset as u64)
            .len(TRACE_SIZE)
            .map_raw(records.as_raw_fd())?;
        records.enable()?;
        // The decoder is told nothing of the guest's TSC, which the guest can change. Tracing always starts in
        // the host, and it carries the host's time on from there.
        Ok(PtTrace {
            trace,
            control,
            records,
            decoder: Decoder::new(self.clocks),
            tail: 0,
            gaps: 0,
        })
    }
}

struct Control(MmapRaw);

impl Control {
    fn field(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: the offsets are aligned and within the page, which stays mapped while it is borrowed.
        unsafe { AtomicU64::from_ptr(self.0.as_mut_ptr().add(offset).cast()) }
    }
}

pub struct PtTrace {
    trace: MmapRaw,
    control: Control,
    records: Sampler,
    decoder: Decoder,
    tail: u64,
    gaps: u64,
}

impl PtTrace {
    /// Perf tells of data only when tracing stops or the ring fills, which on a quiet CPU takes
    /// minutes. This also restarts an event that a full ring has stopped.
    pub fn flush(&mut self) -> io::Result<()> {
        self.records.disable().and_then(|()| self.records.enable())
    }

    /// Gives each run in the guest, with its CPU. `now` is the TSC.
    pub fn drain(&mut self, now: u64, mut sink: impl FnMut(u32, Run)) {
        self.decoder.set_reference_tsc(now);
        while let Some(record) = self.records.next_record() {
            let Ok(Record::Aux(chunk)) = record.parse_record() else { continue };
            // All of a chunk is from one CPU, and the record ends with that.
            let cpu = record
                .to_contiguous()
                .last_chunk()
                .map_or(0, |&[a, b, c, d, _, _, _, _]: &[u8; 8]| u32::from_le_bytes([a, b, c, d]));
            let mut in_guest = |run: Run| {
                if run.non_root {
                    sink(cpu, run);
                }
            };
            let end = chunk.aux_offset + chunk.aux_size;
            while self.tail < end {
                let start =
                    usize::try_from(self.tail % TRACE_SIZE as u64).expect("it is within the ring");
                let length =
                    usize::try_from(end - self.tail).unwrap_or(usize::MAX).min(TRACE_SIZE - start);
                // SAFETY: that is within the ring, and the CPU keeps out of it until the tail has passed.
                let bytes =
                    unsafe { std::slice::from_raw_parts(self.trace.as_ptr().add(start), length) };
                self.decoder.feed(bytes, &mut in_guest);
                self.tail += length as u64;
            }
            self.control.field(AUX_TAIL).store(self.tail, Ordering::Release);
            if chunk.flags.contains(AuxFlags::TRUNCATED) {
                self.gaps += 1;
                self.decoder.mark_gap(&mut in_guest);
            }
        }
    }

    /// How many holes the trace has had.
    pub fn gaps(&self) -> u64 {
        self.gaps + self.decoder.counts().overflows() + self.decoder.counts().errors()
    }
}
