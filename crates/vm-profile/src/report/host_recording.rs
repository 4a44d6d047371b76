//! Reads one profile's folder, with the samples and the guest's processes in step.

use std::fs;
use std::io::ErrorKind;
use std::iter::Peekable;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use guest_processes::{Clocks, Process, Timeline, Update};
use perf_data::Recording;

use super::guest_recording::Coverage;
use super::symbols::{Kernels, Symbols};
use super::tally::{FrameId, Tally, TimedSample, Vm, plain};
use super::{SymbolSources, guest_recording};
use crate::Error;
use crate::format::{
    self, Code, ExitReason, GuestStack, Layer, LogReader, Record, Sample, Setting, Source, Stretch,
};

const NO_AGENT: &str =
    "processes show by address space, with no symbols; run `vmm-passthrough agent` in the guest";

const NO_TIME: RangeInclusive<u64> = u64::MAX..=u64::MAX;

struct Reader {
    setting: Setting,
    updates: Option<Peekable<LogReader<Update>>>,
    timeline: Timeline,
    symbols: Symbols,
    tally: Tally,
    /// If the guest sampled itself, the times for which it did.
    delegated: Vec<RangeInclusive<u64>>,
}

fn open_updates(folder: &Path) -> Option<LogReader<Update>> {
    LogReader::open(&folder.join(format::PROCESSES)).ok()
}

fn recordings_in(folder: &Path) -> Vec<PathBuf> {
    let files = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    // Perf keeps the last recording under this name.
    let is_current = |path: &PathBuf| path.extension().is_none_or(|extension| extension != "old");
    let mut found: Vec<_> =
        files.filter(is_current).filter(|path| Recording::find(path).is_some()).collect();
    found.sort();
    found
}

pub fn read(
    name: &str,
    folder: &Path,
    recordings: &[PathBuf],
    sources: &SymbolSources,
    tally: Tally,
) -> Result<Vm, Error> {
    const A_PROFILE: &str = "a folder that --profile has filled";
    let action = format!("read the profile in {folder:?}");
    let open = || LogReader::<Record>::open(&folder.join(format::SAMPLES));
    let mut records = open().map_err(|error| {
        let is_later = error.kind() == ErrorKind::Unsupported;
        Error::new(&action, error, if is_later { "a later vmm-passthrough" } else { A_PROFILE })
    })?;
    let Some(Record::Setting(setting)) = records.next() else {
        return Err(Error::new(action, "it ends before its first sample", A_PROFILE));
    };
    let syscall_entry = || {
        open().ok()?.find_map(|record| {
            if let Record::SyscallEntry(entry) = record { Some(entry) } else { None }
        })
    };
    let kernels =
        Kernels::new(Some(folder), &setting, sources.guest_kernel.as_deref(), syscall_entry)?;
    let (mut symbols, mut clocks) =
        (Symbols::new(kernels, &setting, sources.guest_root.as_deref()), Vec::new());
    let recordings = if recordings.is_empty() { recordings_in(folder) } else { recordings.into() };
    // A JIT compiler may write a name down long after its code first ran.
    for update in open_updates(folder).into_iter().flatten() {
        match update {
            Update::Clocks(reading) if !recordings.is_empty() => clocks.push(reading),
            Update::JitSymbols(pid, lines) => symbols.guest.add_jit_symbols(pid, &lines),
            _ => {}
        }
    }
    let mut reader = Reader {
        symbols,
        setting: *setting,
        updates: open_updates(folder).map(Iterator::peekable),
        timeline: Timeline::default(),
        tally,
        delegated: Vec::new(),
    };
    reader.merge_guest(recordings, &clocks)?;
    reader.merge_host(records);
    let method = reader.describe_method();
    Ok(reader.tally.into_vm(name, method))
}

impl Reader {
    fn describe_method(&self) -> String {
        let source = match self.setting.source {
            Source::Pmu => "the PMU",
            Source::Timer => "a timer",
            Source::Translator => {
                return "a timer under translation: the host's time, not hardware figures of the guest".into();
            }
        };
        let host = format!("{source}, every {} cycles", self.setting.period);
        if self.delegated.is_empty() {
            host
        } else {
            format!("the guest's perf; the host by {host}")
        }
    }

    fn merge_guest(&mut self, recordings: Vec<PathBuf>, clocks: &[Clocks]) -> Result<(), Error> {
        if self.setting.source == Source::Translator && !recordings.is_empty() {
            self.tally.warn("the guest's perf.data is left out, as the software PMU does not count time; report it by itself");
            return Ok(());
        }
        if recordings.is_empty() {
            if self.setting.is_fully_delegated {
                self.tally
                    .warn("the guest's samples are missing; name its perf.data after the folder");
            }
            return Ok(());
        }
        for path in recordings {
            let Self { setting, symbols, tally, .. } = self;
            let times = match guest_recording::merge(
                &path,
                setting.tsc_khz,
                clocks,
                symbols,
                tally,
            )? {
                Coverage::Times(times) => times,
                Coverage::SomeTime => {
                    tally.warn(format!(
                        "{path:?} cannot be put on the host's clock, so all of the host's samples count; that takes the agent, and perf's default clock"
                    ));
                    0..=u64::MAX
                }
                Coverage::Events(name) => {
                    tally.warn(format!(
                        "{path:?} counts {name} and not time, so its figures are of those and the host's samples are left out; record cycles to see both"
                    ));
                    self.delegated.push(NO_TIME);
                    continue;
                }
            };
            if self
                .delegated
                .iter()
                .any(|other| other.start() <= times.end() && times.start() <= other.end())
            {
                self.tally.warn(format!(
                    "{path:?} overlaps another recording; that time may count twice"
                ));
            }
            self.delegated.push(times);
        }
        if self.setting.has_domain_scope {
            self.tally
                .warn("in domain scope, the host's work on a vCPU's thread counts as the guest's");
        }
        Ok(())
    }

    fn merge_host(&mut self, records: LogReader<Record>) {
        let (mut has_ended, mut lost_exits) = (false, 0_u64);
        self.setting.notes.iter().for_each(|note| self.tally.warn(note));
        for record in records {
            match record {
                Record::Sample(sample) if self.covers(sample.time) => self.add_sample(&sample),
                Record::Exit { time, vcpu, reason, address } if self.covers(time) => {
                    self.add_exit(time, vcpu, reason, address)
                }
                Record::Stretch(stretch) => self.add_stretch(&stretch),
                Record::LostSamples(count) => {
                    self.tally.lost = self.tally.lost.saturating_add(count)
                }
                Record::LostExits(count) => lost_exits = lost_exits.saturating_add(count),
                Record::Throttled => {
                    self.tally.warn("the kernel held samples back; use a longer period=")
                }
                Record::Note(note) => self.tally.warn(note),
                Record::End => has_ended = true,
                Record::Sample(_)
                | Record::Exit { .. }
                | Record::Setting(_)
                | Record::SyscallEntry(_) => {}
            }
        }
        if lost_exits > 0 {
            self.tally.warn(format!("{lost_exits} samples of VM exits were lost"));
        }
        if !has_ended {
            self.tally
                .warn("the recording is truncated, or still going on; this shows what is whole");
        }
    }

    fn covers(&self, time: u64) -> bool {
        self.delegated.is_empty() || self.delegated.iter().any(|times| times.contains(&time))
    }

    fn running(&mut self, vcpu: u32, time: u64) -> Option<std::sync::Arc<Process>> {
        let is_due = |update: &Update| !matches!(update, Update::Event(at, _) if *at > time);
        while let Some(update) = self.updates.as_mut()?.next_if(is_due) {
            match update {
                Update::Event(at, event) => self.timeline.apply(at, event),
                Update::Lost(_) => {
                    self.tally.warn("the guest's agent lost events, so some names may be wrong")
                }
                Update::Failed(cause) => {
                    self.tally.warn(format!("the guest's agent failed: {cause}"))
                }
                Update::Clocks(_) | Update::KernelSymbols(_) | Update::JitSymbols(..) => {}
            }
        }
        self.timeline.running(vcpu, time).cloned()
    }

    /// Whose sample this is, and the guest's frames in it.
    fn begin_stack(
        &mut self,
        time: u64,
        thread: u32,
        guest: Option<&GuestStack>,
    ) -> (Rc<str>, Vec<FrameId>) {
        let process = guest.and_then(|guest| self.running(guest.vcpu, time));
        let label: Rc<str> = match (&process, guest) {
            (Some(process), _) => self.symbols.label(process),
            (None, Some(guest)) => {
                if !guest.user.is_empty() {
                    self.tally.warn(NO_AGENT);
                }
                format!("[address space {:#x}]", guest.address_space).into()
            }
            (None, None) => {
                let name = self.setting.threads.get(thread as usize).map_or("", String::as_str);
                plain(&format!("[thread {name}]"))
            }
        };
        let (user, kernel) =
            guest.map(|guest| (&guest.user[..], &guest.kernel[..])).unwrap_or_default();
        let mut frames = Vec::with_capacity(user.len() + kernel.len() + 1);
        for (layer, addresses) in [(Layer::GuestUser, user), (Layer::GuestKernel, kernel)] {
            self.symbols.append(
                &mut frames,
                &mut self.tally,
                (layer, process.as_deref()),
                addresses,
            );
        }
        (label, frames)
    }

    fn add_sample(&mut self, Sample { time, thread, host_kernel, vmm, guest }: &Sample) {
        let in_guest = host_kernel.is_empty() && vmm.is_none();
        let guest_counted_it = in_guest || self.setting.has_domain_scope && guest.is_some();
        if guest_counted_it && !self.delegated.is_empty() {
            return;
        }
        let (label, mut frames) = self.begin_stack(*time, *thread, guest.as_ref());
        for (layer, addresses) in [(Layer::Vmm, vmm.as_slice()), (Layer::HostKernel, host_kernel)] {
            self.symbols.append(&mut frames, &mut self.tally, (layer, None), addresses);
        }
        self.tally.add(label, frames, TimedSample { time: *time, cycles: self.setting.period });
    }

    fn add_stretch(
        &mut self,
        Stretch { time, thread, nanoseconds, code, in_kernel, guest }: &Stretch,
    ) {
        let (label, mut frames) = self.begin_stack(*time, *thread, guest.as_ref());
        match *code {
            Code::Translated => {}
            Code::Translator(Some(address)) => self.symbols.append(
                &mut frames,
                &mut self.tally,
                (Layer::Translator, None),
                &[address],
            ),
            Code::Translator(None) => {
                frames.push(self.tally.frame(Layer::Translator, "[QEMU]", false))
            }
            Code::Vmm => frames.push(self.tally.frame(Layer::Vmm, "[VMM]", false)),
        }
        frames.extend(in_kernel.then(|| self.tally.frame(Layer::HostKernel, "[kernel]", false)));
        let cycles = nanoseconds.saturating_mul(self.setting.tsc_khz.into()) / 1_000_000;
        self.tally.add(label, frames, TimedSample { time: *time, cycles });
    }

    fn add_exit(&mut self, time: u64, vcpu: u32, reason: ExitReason, address: u64) {
        let known = self.setting.exit_names.iter().find(|(known, _)| *known == reason);
        let reason =
            known.map_or_else(|| format!("{:#x}", reason.code).into(), |(_, name)| plain(name));
        let process = self.running(vcpu, time);
        let label = process
            .as_ref()
            .map_or_else(|| "[unknown]".into(), |process| self.symbols.label(process));
        let layer = if address.cast_signed() < 0 { Layer::GuestKernel } else { Layer::GuestUser };
        let mut frames = Vec::new();
        self.symbols.append(&mut frames, &mut self.tally, (layer, process.as_deref()), &[address]);
        let key = [reason, label, self.tally.name_of(frames[0])];
        *self.tally.exits.entry(key).or_default() += u128::from(self.setting.exit_period);
    }
}
