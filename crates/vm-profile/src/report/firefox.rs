//! The samples in their order, in the processed format of the Firefox Profiler.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::ops::RangeInclusive;
use std::path::Path;
use std::time::UNIX_EPOCH;

use fxprof_processed_profile::{
    CategoryColor, CpuDelta, Frame, FrameFlags, FrameInfo, Profile, SamplingInterval, Timestamp,
};

use super::tally::{MAX_TIMED_SAMPLES, Stack, Vm};
use super::{Report, SymbolSources};
use crate::Error;
use crate::format::Layer;

/// A [`Report`] that also knows when each sample was taken, and so grows with their number.
pub struct TimedReport(Report);

fn colour(layer: Layer) -> CategoryColor {
    match layer {
        Layer::GuestUser => CategoryColor::Green,
        Layer::GuestKernel => CategoryColor::Blue,
        Layer::HostKernel => CategoryColor::Orange,
        Layer::Vmm => CategoryColor::Magenta,
        Layer::Translator => CategoryColor::Yellow,
    }
}

fn times(vm: &Vm) -> impl Iterator<Item = u64> {
    vm.stacks.iter().flat_map(|stack| &stack.samples).map(|sample| sample.time)
}

fn span(vm: &Vm) -> Option<RangeInclusive<u64>> {
    Some(times(vm).min()?..=times(vm).max()?)
}

impl TimedReport {
    /// Reads what [`Report::read`] does, if that has at most 5 million samples for each VM.
    pub fn read(paths: &[impl AsRef<Path>], sources: &SymbolSources) -> Result<Self, Error> {
        let report = Report::read_keeping(paths, sources, MAX_TIMED_SAMPLES)?;
        match report.vms.iter().find(|vm| vm.samples > MAX_TIMED_SAMPLES) {
            None => Ok(Self(report)),
            Some(vm) => Err(Error::new(
                format_args!("put the samples of {} on a timeline", vm.name),
                format!("it has {}, and the limit is {MAX_TIMED_SAMPLES}", vm.samples),
                "a shorter recording, or --pprof, which has no timeline",
            )),
        }
    }

    /// The totals of its samples.
    pub fn report(&self) -> &Report {
        &self.0
    }

    /// The median of the nanoseconds between a VM's samples.
    fn interval(&self) -> u64 {
        const WITHOUT_TIMES: u64 = 1_000_000;
        let mut gaps = Vec::new();
        for vm in &self.0.vms {
            let mut times = Vec::from_iter(times(vm));
            times.sort_unstable();
            gaps.extend(times.windows(2).map(|pair| pair[1] - pair[0]).filter(|&gap| gap > 0));
        }
        gaps.sort_unstable();
        gaps.get(gaps.len() / 2).copied().unwrap_or(WITHOUT_TIMES)
    }

    /// Where a VM's timeline begins. VMs that ran side by side keep their distance.
    fn origin(&self, vm: &Vm) -> u64 {
        let Some(own) = span(vm) else { return 0 };
        let spans = self.0.vms.iter().filter_map(span);
        let beside = spans.filter(|other| other.start() <= own.end() && own.start() <= other.end());
        beside.map(|other| *other.start()).min().unwrap_or(0)
    }

    /// Writes JSON for the Firefox Profiler, with a track for each process and a category for each
    /// layer. A sample's weight is its cycles, all divided alike if one would not fit 31 bits.
    pub fn write_firefox(&self, mut out: impl Write) -> io::Result<()> {
        let (interval, zero) = (self.interval(), Timestamp::from_nanos_since_reference(0));
        let samples = self.0.stacks().flat_map(|(_, stack)| &stack.samples);
        let largest = samples.map(|sample| sample.cycles).max().unwrap_or(0);
        let divisor = largest.div_ceil(i32::MAX.unsigned_abs().into()).max(1);
        let sampling = SamplingInterval::from_nanos(interval);
        let mut profile = Profile::new("vmm-passthrough", UNIX_EPOCH.into(), sampling);
        profile.set_symbolicated(true);
        let categories = BTreeMap::from_iter(
            self.0.layers().map(|layer| (layer, profile.add_category(layer.name(), colour(layer)))),
        );

        for vm in &self.0.vms {
            let origin = self.origin(vm);
            for stacks in vm.stacks.chunk_by(|one, next| one.process == next.process) {
                let (program, pid) = stacks[0].program();
                let (name, pid) = (format!("{program} in {}", vm.name), pid.unwrap_or(0));
                let process = profile.add_process(&name, pid, zero);
                let track = profile.add_thread(process, pid, zero, true);
                for Stack { frames, samples, .. } in stacks {
                    let frames = Vec::from_iter(frames.iter().map(|frame| FrameInfo {
                        frame: Frame::Label(profile.intern_string(&frame.annotated_name())),
                        category_pair: categories[&frame.layer].into(),
                        flags: FrameFlags::empty(),
                    }));
                    let stack = profile.intern_stack_frames(track, frames.into_iter());
                    for sample in samples {
                        let time = Timestamp::from_nanos_since_reference(sample.time - origin);
                        let weight = (sample.cycles / divisor)
                            .try_into()
                            .expect("the divisor fits the largest");
                        profile.add_sample(
                            track,
                            time,
                            stack,
                            CpuDelta::from_nanos(interval),
                            weight,
                        );
                    }
                }
            }
        }
        serde_json::to_writer(&mut out, &profile)?;
        out.flush()
    }
}
