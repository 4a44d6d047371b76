//! The samples of a guest that QEMU translates, which need no perf events.

use std::fs;
use std::sync::Arc;

use guest_processes::{Mapping, Paging, host_time};
use nix::unistd::Pid;
use tcg_plugin::protocol::Sample;
use vm_memory::GuestMemoryMmap;
use vm_profile::format::{Code, GuestStack, Record, Stretch};
use vm_profile::record::Recorder;

use super::vcpu::word_at;
use crate::config::Profile;

/// Completes the samples that the plugin takes of the vCPUs' threads.
pub struct TranslatedSampler {
    pub(super) recorder: Arc<Recorder>,
    pub(super) memory: GuestMemoryMmap,
    /// QEMU's program and its libraries. All other code in its process is translated.
    pub(super) mappings: Vec<Mapping>,
}

impl TranslatedSampler {
    /// The time between samples. It ends in 37, so that they never keep step with a guest's tick.
    pub fn microseconds(profile: &Profile, tsc_khz: u32) -> u32 {
        let hundreds = profile.period.saturating_mul(10) / u64::from(tsc_khz);
        (hundreds.max(1).saturating_mul(100).saturating_add(37)).try_into().unwrap_or(u32::MAX)
    }

    /// `frames` are those that came with the sample.
    pub fn add(&self, vcpu: u32, sample: &Sample, [kernel, user]: [Vec<u64>; 2]) {
        let Sample { time, nanoseconds, in_kernel, host_rip, cr3, .. } = *sample;
        let paging = Paging::new(cr3, false, |address| word_at(&self.memory, address));
        let address_space = paging.isolated_from().unwrap_or(paging.root());
        let is_qemus = self.mappings.iter().any(|mapping| mapping.holds(host_rip));
        self.recorder.add(&Record::Stretch(Stretch {
            time,
            thread: vcpu,
            nanoseconds,
            code: if is_qemus { Code::Translator(Some(host_rip)) } else { Code::Translated },
            in_kernel,
            guest: Some(GuestStack { vcpu, address_space, kernel, user }),
        }));
    }
}

/// A thread that runs no guest code. Only its time is known, and not where it spends that.
pub struct TimedThread {
    index: u32,
    code: Code,
    path: String,
    /// Its user and kernel time at the last reading.
    ticks: Option<[u64; 2]>,
}

/// The fields `utime` and `stime` of `/proc/PID/stat`.
fn ticks_in(stat: &str) -> Option<[u64; 2]> {
    // The thread's name, which may hold anything, ends at the last bracket.
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace().skip(11);
    Some([fields.next()?.parse().ok()?, fields.next()?.parse().ok()?])
}

impl TimedThread {
    pub fn new(index: u32, code: Code, process: u32, thread: Pid) -> Self {
        Self { index, code, path: format!("/proc/{process}/task/{thread}/stat"), ticks: None }
    }

    pub fn has_been_read(&self) -> bool {
        self.ticks.is_some()
    }

    /// Records the time that the thread has taken since the last call.
    pub fn read(&mut self, recorder: &Recorder) {
        const NANOSECONDS_PER_TICK: u64 = 10_000_000;
        // The thread may have ended.
        let now =
            fs::read_to_string(&self.path).ok().as_deref().and_then(ticks_in).unwrap_or_default();
        let before = self.ticks.replace(now).unwrap_or(now);
        for (kind, in_kernel) in [(0, false), (1, true)] {
            if let ticks @ 1.. = now[kind].saturating_sub(before[kind]) {
                recorder.add(&Record::Stretch(Stretch {
                    time: host_time(),
                    thread: self.index,
                    nanoseconds: ticks * NANOSECONDS_PER_TICK,
                    code: self.code,
                    in_kernel,
                    guest: None,
                }));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_found_after_a_name_with_brackets_and_spaces() {
        let stat = "7 (a) S 1 (b) R 1 7 7 0 -1 4194304 100 0 2 0 31 17 0 0 20 0 1 0";
        assert_eq!(ticks_in(stat), Some([31, 17]));
    }
}
