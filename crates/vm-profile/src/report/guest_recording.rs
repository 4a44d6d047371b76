//! Merges what the guest's own `perf record` sampled.

use std::ops::RangeInclusive;
use std::path::Path;

use guest_processes::{Clocks, Event, Processes};
use linux_perf_event_reader::{
    AttrFlags, ClockId, CpuMode, EventRecord, HardwareEventId, PerfClock, PerfEventAttr,
    PerfEventType, RecordType, SampleRecord, SamplingPolicy, SoftwareCounterType,
};

use super::perf_data::{self, Events};
use super::symbols::Symbols;
use super::tally::Tally;
use crate::Error;
use crate::format::Layer;

/// Words from here on mark the parts of a call chain.
const FIRST_CONTEXT: u64 = 4095_u64.wrapping_neg();
const KILOHERTZ_OF_NANOSECONDS: u32 = 1_000_000;

/// The rate of an event that measures time, in the kilohertz of a TSC.
fn rate_of(event: &PerfEventAttr, tsc_khz: u32) -> Option<u32> {
    use {HardwareEventId::*, SoftwareCounterType::*};
    match event.type_ {
        PerfEventType::Hardware(CpuCycles | RefCpuCycles, _) => Some(tsc_khz.max(1)),
        PerfEventType::Software(CpuClock | TaskClock) => Some(KILOHERTZ_OF_NANOSECONDS),
        _ => None,
    }
}

fn on_hosts_clock(time: u64, clock: PerfClock, readings: &[Clocks]) -> Option<u64> {
    let guests: fn(&Clocks) -> u64 = match clock {
        PerfClock::Default => |clocks| clocks.perf,
        PerfClock::ClockId(ClockId::Monotonic) => |clocks| clocks.monotonic,
        PerfClock::ClockId(ClockId::MonotonicRaw) => |clocks| clocks.monotonic_raw,
        PerfClock::ClockId(_) => return None,
    };
    let next = readings
        .partition_point(|clocks| guests(clocks) < time)
        .min(readings.len().checked_sub(1)?);
    Some(Clocks::convert(time, [readings[next.saturating_sub(1)], readings[next]], guests))
}

/// The addresses in the kernel and in user mode, from the innermost.
fn addresses(sample: &SampleRecord) -> (Vec<u64>, Vec<u64>) {
    let chain = sample
        .callchain
        .iter()
        .flat_map(|chain| (0..chain.len()).filter_map(|index| chain.get(index)));
    let mut all: Vec<_> = chain.filter(|&word| word < FIRST_CONTEXT).collect();
    if all.is_empty() {
        all.extend(sample.ip);
    }
    let in_kernel = |address: &&u64| sample.cpu_mode != CpuMode::User && address.cast_signed() < 0;
    let user = all.split_off(all.iter().take_while(in_kernel).count());
    (all, user)
}

/// Returns the host's times of its first and last records, or all time if they cannot be told.
pub fn merge(
    path: &Path,
    tsc_khz: u32,
    clocks: &[Clocks],
    symbols: &mut Symbols,
    tally: &mut Tally,
) -> Result<RangeInclusive<u64>, Error> {
    const AGAIN: &str = "a file from `perf record -e cycles` in the guest, without -z";
    let refuse =
        |cause: &dyn std::fmt::Display| Error::new(format!("merge {path:?}"), cause, AGAIN);
    let file = perf_data::open(path).ok_or_else(|| refuse(&"it is not a perf.data"))?;
    // Only the first event that measures time is used, as a second would count the same time again.
    let timing_event = |events: &Events| {
        events
            .attrs
            .iter()
            .enumerate()
            .find_map(|(index, event)| Some((index, *event, rate_of(event, tsc_khz)?)))
    };

    let (mut processes, mut times, mut chosen) = (Processes::default(), None::<(u64, u64)>, None);
    // Perf ends with a total of its own, which has what the other records miss.
    let (mut lost_records, mut lost_total) = (0_u64, 0_u64);
    let read = perf_data::read(&file, |events, attr_index, record| {
        let Some((index, event, rate)) = chosen.get_or_insert_with(|| timing_event(events)) else {
            return;
        };
        let fixed_period = if let SamplingPolicy::Period(period) = event.sampling_policy {
            period.get()
        } else {
            0
        };
        // Every record counts here, as a guest that mostly waits for the host has few samples. Perf
        // makes some records up, and those have no time.
        if let Some(time) = record.timestamp().filter(|&time| time != 0) {
            times =
                Some(times.map_or((time, time), |(first, last)| (first.min(time), last.max(time))));
        }
        match record.parse() {
            Ok(EventRecord::Sample(sample)) if attr_index == *index => {
                let process = processes.get(sample.pid.unwrap_or(0).cast_unsigned());
                let ((kernel, user), mut frames) = (addresses(&sample), Vec::new());
                symbols.append(&mut frames, tally, (Layer::GuestUser, Some(&process)), &user);
                symbols.append(&mut frames, tally, (Layer::GuestKernel, None), &kernel);
                let cycles = u128::from(sample.period.unwrap_or(fixed_period))
                    * u128::from(tsc_khz)
                    / u128::from(*rate);
                tally.add(symbols.label(&process), frames, cycles.try_into().unwrap_or(u64::MAX));
            }
            Ok(EventRecord::Lost(lost)) => lost_records = lost_records.saturating_add(lost.count),
            Ok(EventRecord::Raw(raw)) if raw.record_type == RecordType::LOST_SAMPLES => {
                let count =
                    raw.data.as_slice().first_chunk().map_or(0, |&count| u64::from_le_bytes(count));
                lost_total = lost_total.saturating_add(count);
            }
            Ok(EventRecord::Throttle(_)) => {
                tally.warn("the guest's kernel held samples back; sample less often there")
            }
            _ => drop(Event::from_perf(&record).map(|event| processes.apply(event))),
        }
    });
    let (events, is_truncated) = read.map_err(|error| refuse(&error))?;
    let (_, event, _) =
        timing_event(&events).ok_or_else(|| refuse(&"it samples neither cycles nor a clock"))?;
    if event.flags.intersects(AttrFlags::EXCLUDE_KERNEL | AttrFlags::EXCLUDE_USER) {
        tally.warn(format!(
            "{path:?} leaves out the guest's kernel or its user mode; record with neither :u nor :k"
        ));
    }
    tally.lost = tally.lost.saturating_add(lost_records.max(lost_total));
    if is_truncated {
        tally.warn(format!("{path:?} is truncated; this shows what is whole"));
    }
    let convert = |time| on_hosts_clock(time, event.clock, clocks);
    Ok(times.and_then(|(first, last)| Some(convert(first)?..=convert(last)?)).unwrap_or_else(|| {
        tally.warn(format!(
            "{path:?} cannot be put on the host's clock, so all of the host's samples count; that takes the agent, and perf's default clock"
        ));
        0..=u64::MAX
    }))
}
