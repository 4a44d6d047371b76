//! Follows every process through perf's side-band records, which need no PMU. This runs in the guest.

use std::io;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::prctl;
use nix::time::{ClockId, clock_gettime};
use nix::unistd::{Pid, gettid};
use perf_data::{Fields, Record, kind};
use perf_event::events::Software;
use perf_event::{Builder, SampleFlag, Sampler};

use crate::jit_maps::JitMaps;
use crate::{Clocks, Event, Update, procfs};

/// Room for some 6,000 context switches on each CPU.
const RING_SIZE: usize = 512 << 10;
/// The quickest is taken, as the others may have been interrupted.
const CLOCK_READINGS: usize = 3;
const SWITCHES_OUT: u16 = 1 << 13;

fn read_clock(clock: ClockId) -> u64 {
    let time = clock_gettime(clock).map(std::time::Duration::from).unwrap_or_default();
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}

/// The clock that everything is merged on, when it is read on the host.
pub fn host_time() -> u64 {
    read_clock(ClockId::CLOCK_MONOTONIC_RAW)
}

pub struct Watcher {
    rings: Vec<Sampler>,
    jit_maps: JitMaps,
    /// Those that existed at the start, until they have been sent.
    existing: Vec<Event>,
    wants_symbols: bool,
    /// Those whose symbols have been sent, once the kernel's have.
    modules: Option<Vec<String>>,
    last_clocks: Option<Clocks>,
}

impl Watcher {
    /// It takes over the calling thread's name.
    pub fn new(wants_symbols: bool) -> io::Result<Self> {
        let mut builder = Builder::new(Software::DUMMY);
        builder.any_pid().enabled(true).context_switch(true).task(true).comm(true).comm_exec(true);
        builder.mmap(true).mmap2(true).build_id(true).sample_id_all(true);
        builder.sample(SampleFlag::TID | SampleFlag::TIME | SampleFlag::CPU);

        let this_thread = Pid::from_raw(0);
        let usable = sched_getaffinity(this_thread)?;
        let mut rings = Vec::new();
        for cpu in (0..CpuSet::count()).filter(|&cpu| usable.is_set(cpu) == Ok(true)) {
            builder.one_cpu(cpu);
            // Before Linux 5.12 there are no build IDs.
            let event = builder.build().or_else(|_| builder.build_id(false).build())?;
            rings.push(event.sampled(RING_SIZE)?);
            // A visit causes a context switch, which tells who runs there.
            let mut only = CpuSet::new();
            only.set(cpu).and_then(|()| sched_setaffinity(this_thread, &only))?;
        }
        sched_setaffinity(this_thread, &usable)?;

        Ok(Self {
            rings,
            jit_maps: JitMaps::default(),
            existing: procfs::existing_processes(),
            wants_symbols,
            modules: None,
            last_clocks: None,
        })
    }

    /// What has happened since the last call.
    pub fn collect(
        &mut self,
        mut ask_host_time: impl FnMut() -> io::Result<u64>,
    ) -> io::Result<Vec<Update>> {
        let mut updates = self.new_kernel_symbols();

        // User space cannot read perf's clock, but a thread that renames itself leaves a record.
        let mut readings = Vec::new();
        let mut before = ask_host_time()?;
        for _ in 0..CLOCK_READINGS {
            prctl::set_name(c"describer")?;
            let [monotonic, monotonic_raw] =
                [ClockId::CLOCK_MONOTONIC, ClockId::CLOCK_MONOTONIC_RAW].map(read_clock);
            let after = ask_host_time()?;
            let clocks = Clocks { host: before.midpoint(after), perf: 0, monotonic, monotonic_raw };
            readings.push((after.wrapping_sub(before), clocks));
            before = after;
        }

        let (mut events, mut renamings) = self.drain(&mut updates);
        renamings.sort_unstable();
        let timed = (readings.into_iter().zip(&renamings))
            .map(|((spread, clocks), &perf)| (spread, Clocks { perf, ..clocks }));
        // A full ring loses them too.
        let now =
            timed.min_by_key(|(spread, _)| *spread).filter(|_| renamings.len() == CLOCK_READINGS);
        let Some(now) = now.map(|(_, clocks)| clocks).or(self.last_clocks) else {
            return Ok(updates);
        };
        let last = self.last_clocks.replace(now).unwrap_or(now);

        events.sort_by_key(|(time, _)| *time);
        updates.extend(self.existing.drain(..).map(|event| Update::Event(0, event)));
        let on_hosts_clock = |time| Clocks::convert(time, [last, now], |clocks| clocks.perf);
        updates.extend(
            events.into_iter().map(|(time, event)| Update::Event(on_hosts_clock(time), event)),
        );
        if self.wants_symbols {
            updates.extend(self.jit_maps.follow(&updates));
        }
        updates.push(Update::Clocks(now));
        Ok(updates)
    }

    /// Returns the events, and the times at which this thread was renamed.
    fn drain(&mut self, updates: &mut Vec<Update>) -> (Vec<(u64, Event)>, Vec<u64>) {
        let (mut events, mut renamings, this_thread) =
            (Vec::new(), Vec::new(), gettid().as_raw().cast_unsigned());
        for ring in &mut self.rings {
            while let Some(record) = ring.next_record() {
                let bytes = record.to_contiguous();
                let (body, misc) = (Fields(&bytes), record.misc());
                // Each record ends with the process, the thread, the time and the CPU.
                let suffix = Fields(&bytes[bytes.len().saturating_sub(24)..]);
                let time = suffix.u64(8);
                match record.ty() {
                    kind::LOST => updates.push(Update::Lost(body.u64(8))),
                    kind::COMM if body.u32(4) == this_thread => renamings.push(time),
                    kind::SWITCH_CPU_WIDE if misc & SWITCHES_OUT == 0 => {
                        events.push((time, Event::Runs { pid: suffix.u32(0), cpu: suffix.u32(16) }))
                    }
                    kind => events.extend(
                        Event::from_perf(&Record { kind, misc, body }).map(|event| (time, event)),
                    ),
                }
            }
        }
        (events, renamings)
    }

    fn new_kernel_symbols(&mut self) -> Vec<Update> {
        if !self.wants_symbols {
            return Vec::new();
        }
        let loaded = procfs::module_tags();
        let Some(known) = self.modules.replace(loaded.clone()) else {
            return procfs::kernel_symbols(|_| true);
        };
        let new: Vec<_> = loaded.iter().filter(|tag| !known.contains(tag)).collect();
        if new.is_empty() {
            return Vec::new();
        }
        procfs::kernel_symbols(|line| new.iter().any(|tag| line.ends_with(*tag)))
    }
}
