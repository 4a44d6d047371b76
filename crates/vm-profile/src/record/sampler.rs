//! The perf events on one of the VMM's threads.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use perf_event::data::Record as PerfRecord;
use perf_event::events::{Hardware, Software, Tracepoint};
use perf_event::{Builder, Clock, SampleFlag, Sampler};

use super::{ExitTracepoint, Recorder};
use crate::Error;
use crate::format::{GuestStack, Record, Sample, Source};

const RING_SIZE: usize = 64 << 10;

/// A call chain has one of these before each of its parts.
const CONTEXT_KERNEL: u64 = 128_u64.wrapping_neg();
const CONTEXT_USER: u64 = 512_u64.wrapping_neg();
const FIRST_CONTEXT: u64 = 4095_u64.wrapping_neg();

/// In a record's header.
const CPU_MODE: u16 = 7;
const GUEST_MODES: [u16; 2] = [4, 5];

/// How the host is sampled.
#[derive(Clone, Copy, Debug)]
pub struct Method {
    pub source: Source,
    /// In cycles.
    pub period: u64,
    pub tsc_khz: u32,
    pub includes_guest: bool,
}

pub struct ThreadSampler {
    thread: u32,
    includes_guest: bool,
    samples: Sampler,
    exits: Option<(Sampler, ExitTracepoint, u32)>,
}

fn open(builder: &mut Builder, tid: i32, period: u64) -> io::Result<Sampler> {
    builder.observe_pid(tid).include_kernel().include_hv().enabled(true).sample_period(period);
    builder.sample(SampleFlag::TIME).clockid(Clock::MONOTONIC_RAW).wakeup_watermark(RING_SIZE / 4);
    builder.build()?.sampled(RING_SIZE)
}

fn refusal(error: io::Error) -> Error {
    let remedy = match error.kind() {
        ErrorKind::PermissionDenied => {
            "sudo sysctl kernel.perf_event_paranoid=1 kernel.kptr_restrict=0, and a higher `ulimit -l`"
        }
        _ => "a kernel with perf events",
    };
    Error::new("sample the VMM's threads", error, remedy)
}

impl Method {
    fn open(self, tid: i32) -> io::Result<Sampler> {
        let nanoseconds = self.period.saturating_mul(1_000_000) / u64::from(self.tsc_khz.max(1));
        let (mut builder, period) = match self.source {
            Source::Pmu => (Builder::new(Hardware::CPU_CYCLES), self.period),
            Source::Timer | Source::Translator => (Builder::new(Software::CPU_CLOCK), nanoseconds),
        };
        builder.sample(SampleFlag::IP | SampleFlag::CALLCHAIN).exclude_guest(!self.includes_guest);
        open(&mut builder, tid, period)
    }

    /// Falls back to the timer if the host has no PMU to spare.
    pub fn that_works(self) -> Result<Self, Error> {
        let by_timer = Self { source: Source::Timer, ..self };
        let try_out = |method: Self| method.open(0).map(|_| method);
        try_out(self).or_else(|_| try_out(by_timer)).map_err(refusal)
    }
}

impl ThreadSampler {
    /// `thread` is its index in the profile.
    pub fn open(tid: i32, thread: u32, method: Method) -> Result<Self, Error> {
        let samples = method.open(tid).map_err(refusal)?;
        Ok(Self { thread, includes_guest: method.includes_guest, samples, exits: None })
    }

    /// Each sample sends the thread a signal, which brings it out of the guest with the registers
    /// still as they were. Perf's own sample has nothing of the guest's but its RIP.
    pub fn interrupt_with(&self, tid: i32, signal: i32) -> Result<(), Error> {
        const F_SETSIG: i32 = 10;
        const F_SETOWN_EX: i32 = 15;
        const F_OWNER_TID: i32 = 0;
        let (fd, owner) = (self.samples.as_raw_fd(), [F_OWNER_TID, tid]);
        // SAFETY: `owner` is laid out as `struct f_owner_ex`, and the other calls take integers.
        let done = unsafe {
            libc::fcntl(fd, F_SETOWN_EX, &owner) == 0
                && libc::fcntl(fd, F_SETSIG, signal) == 0
                && libc::fcntl(fd, libc::F_SETFL, libc::O_ASYNC) == 0
        };
        if done { Ok(()) } else { Err(refusal(io::Error::last_os_error())) }
    }

    pub fn sample_exits(
        &mut self,
        tid: i32,
        vcpu: u32,
        tracepoint: &ExitTracepoint,
    ) -> io::Result<()> {
        let mut builder = Builder::new(Tracepoint::with_id(tracepoint.id));
        let ring = open(builder.sample(SampleFlag::RAW), tid, ExitTracepoint::PERIOD)?;
        self.exits = Some((ring, tracepoint.clone(), vcpu));
        Ok(())
    }

    /// Passes on what has been sampled, and returns whether there was anything. On a vCPU's thread
    /// call it before each entry; `guest` is called only if there is a sample.
    pub fn drain(&mut self, recorder: &Recorder, guest: impl Fn() -> Option<GuestStack>) -> bool {
        // They came first, as the guest has not run since the samples.
        self.drain_exits(recorder);
        let mut found = false;
        while let Some(record) = self.samples.next_record() {
            let in_guest = GUEST_MODES.contains(&(record.misc() & CPU_MODE));
            let kept = match record.parse_record() {
                Ok(PerfRecord::Sample(_)) if in_guest && !self.includes_guest => None,
                Ok(PerfRecord::Sample(sample)) => {
                    let chain = sample.callchain().filter(|_| !in_guest).unwrap_or_default();
                    let part = |context| {
                        let rest = chain.iter().copied().skip_while(move |&word| word != context);
                        rest.skip(1).take_while(|&word| word < FIRST_CONTEXT)
                    };
                    Some(Record::Sample(Sample {
                        time: sample.time().unwrap_or(0),
                        thread: self.thread,
                        host_kernel: part(CONTEXT_KERNEL).collect(),
                        // The VMM has no frame pointers, so its callers would be guesses.
                        vmm: part(CONTEXT_USER).next(),
                        guest: guest(),
                    }))
                }
                Ok(PerfRecord::Lost(lost)) => Some(Record::LostSamples(lost.lost)),
                Ok(PerfRecord::Throttle(_)) => Some(Record::Throttled),
                _ => None,
            };
            found |= kept.inspect(|record| recorder.add(record)).is_some();
        }
        found
    }

    fn drain_exits(&mut self, recorder: &Recorder) {
        let Some((ring, tracepoint, vcpu)) = &mut self.exits else { return };
        while let Some(record) = ring.next_record() {
            match record.parse_record() {
                Ok(PerfRecord::Sample(sample)) => {
                    if let Some((reason, address)) =
                        sample.raw().and_then(|raw| tracepoint.decode(raw))
                    {
                        let time = sample.time().unwrap_or(0);
                        recorder.add(&Record::Exit { time, vcpu: *vcpu, reason, address });
                    }
                }
                Ok(PerfRecord::Lost(lost)) => recorder.add(&Record::LostExits(lost.lost)),
                _ => {}
            }
        }
    }
}

/// Becomes readable when it is time to [drain](ThreadSampler::drain).
impl AsFd for ThreadSampler {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the event stays open for as long as this is borrowed.
        unsafe { BorrowedFd::borrow_raw(self.samples.as_raw_fd()) }
    }
}
