//! One VM's totals.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use foldhash::HashMap;

use crate::format::Layer;

/// The names of templates in C++ and Rust are long.
const MAX_NAME: usize = 4096;
/// A guest can cause any number of different warnings.
const MAX_WARNINGS: usize = 40;
/// A browser cannot load the JSON of many more.
pub const MAX_TIMED_SAMPLES: u64 = 5_000_000;

/// The unit of a clock's samples, where there is no TSC to turn them into cycles.
pub const NANOSECONDS: &str = "nanoseconds";

/// Text from a guest, made safe for a terminal, a folded stack and XML alike.
pub fn plain(text: &str) -> Rc<str> {
    let is_unsafe = |letter: char| {
        // Those that reorder text or break lines, and the two that XML forbids.
        letter.is_control()
            || matches!(letter, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
    };
    let replace = |letter| match letter {
        ';' => ':',
        _ if is_unsafe(letter) => '?',
        _ => letter,
    };
    text.chars().take(MAX_NAME).map(replace).collect::<String>().into()
}

impl Layer {
    pub(super) const ALL: [Self; 5] =
        [Self::GuestUser, Self::GuestKernel, Self::Translator, Self::HostKernel, Self::Vmm];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::GuestUser => "guest user",
            Self::GuestKernel => "guest kernel",
            Self::HostKernel => "host kernel",
            Self::Vmm => "VMM",
            Self::Translator => "translator",
        }
    }

    /// Flame graph tools take such a suffix as an annotation.
    pub(super) fn suffix(self) -> &'static str {
        match self {
            Self::GuestUser => "",
            Self::GuestKernel => "_[g]",
            Self::HostKernel => "_[k]",
            Self::Vmm => "_[v]",
            Self::Translator => "_[t]",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Frame {
    pub layer: Layer,
    pub name: Rc<str>,
    pub is_inlined: bool,
}

impl Frame {
    pub fn annotated_name(&self) -> String {
        [&*self.name, if self.is_inlined { "_[i]" } else { self.layer.suffix() }].concat()
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct TimedSample {
    /// In nanoseconds.
    pub time: u64,
    pub cycles: u64,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Stack {
    pub process: Rc<str>,
    /// From the outermost. There is at least one.
    pub frames: Vec<Frame>,
    pub cycles: u128,
    /// Empty unless the tally kept times.
    pub samples: Vec<TimedSample>,
}

impl Stack {
    /// The frames that have code of their own.
    pub fn functions(&self) -> impl DoubleEndedIterator<Item = &Frame> {
        self.frames.iter().filter(|frame| !frame.is_inlined)
    }

    /// The function that the tables charge.
    pub fn innermost(&self) -> &Frame {
        self.functions().next_back().unwrap_or(&self.frames[0])
    }

    /// The process's name without what differs from run to run, and its ID if that is known.
    pub fn program(&self) -> (&str, Option<u32>) {
        let named = self.process.rsplit_once('-');
        match named.and_then(|(name, pid)| Some((name, pid.parse().ok()?))) {
            Some((name, pid)) => (name, Some(pid)),
            None if self.process.starts_with("[address space ") => ("[address space]", None),
            None => (&self.process, None),
        }
    }
}

pub struct Vm {
    pub name: Rc<str>,
    /// How it was sampled.
    pub method: String,
    /// What the stacks' cycles stand for.
    pub unit: Rc<str>,
    /// Sorted.
    pub stacks: Vec<Stack>,
    /// By reason, process and function.
    pub exits: BTreeMap<[Rc<str>; 3], u128>,
    pub samples: u64,
    pub lost: u64,
    pub warnings: BTreeSet<String>,
}

/// Stands for a frame, so that stacks are quick to compare.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct FrameId(u32);

#[derive(Default)]
struct Sum {
    cycles: u128,
    samples: Vec<TimedSample>,
}

#[derive(Default)]
pub struct Tally {
    frames: Vec<Frame>,
    ids: HashMap<Frame, FrameId>,
    stacks: HashMap<(Rc<str>, Vec<FrameId>), Sum>,
    most_times: u64,
    /// What the samples count, if not cycles.
    pub unit: Option<Rc<str>>,
    pub exits: BTreeMap<[Rc<str>; 3], u128>,
    samples: u64,
    pub lost: u64,
    warnings: BTreeSet<String>,
}

impl Tally {
    /// A tally that also keeps the times of up to so many samples.
    pub fn keeping_times(most_times: u64) -> Self {
        Self { most_times, ..Self::default() }
    }

    pub fn frame(&mut self, layer: Layer, name: &str, is_inlined: bool) -> FrameId {
        *self.ids.entry(Frame { layer, name: plain(name), is_inlined }).or_insert_with_key(
            |frame| {
                self.frames.push(frame.clone());
                FrameId((self.frames.len() - 1).try_into().expect("memory would have run out"))
            },
        )
    }

    pub fn name_of(&self, frame: FrameId) -> Rc<str> {
        self.frames[frame.0 as usize].name.clone()
    }

    /// The frames begin with the outermost.
    pub fn add(&mut self, process: Rc<str>, frames: Vec<FrameId>, sample: TimedSample) {
        if frames.is_empty() {
            self.lost = self.lost.saturating_add(1);
        } else {
            self.samples += 1;
            let Sum { cycles, samples } = self.stacks.entry((process, frames)).or_default();
            *cycles += u128::from(sample.cycles);
            if self.samples <= self.most_times {
                samples.push(sample);
            }
        }
    }

    /// These may be many, and must leave room for the others.
    pub fn warn_of_file(&mut self, warning: impl AsRef<str>) {
        if self.warnings.len() < MAX_WARNINGS / 2 {
            self.warn(warning);
        } else {
            self.warn("more files lack symbols than are named here");
        }
    }

    pub fn warn(&mut self, warning: impl AsRef<str>) {
        if self.warnings.len() < MAX_WARNINGS {
            let parts: Vec<_> = warning.as_ref().split(';').map(plain).collect();
            self.warnings.insert(parts.join(";"));
        }
    }

    pub fn into_vm(mut self, name: &str, method: String) -> Vm {
        if self.lost > 0 {
            self.warn(format!("{} samples were lost; sample less often", self.lost));
        }
        if self.samples == 0 {
            self.warn("there are no samples");
        }
        let Self { frames, stacks, exits, samples, lost, warnings, unit, .. } = self;
        let stack = |((process, ids), Sum { cycles, samples }): ((Rc<str>, Vec<FrameId>), _)| {
            let frames = ids.into_iter().map(|id| frames[id.0 as usize].clone()).collect();
            Stack { process, frames, cycles, samples }
        };
        let mut stacks: Vec<_> = stacks.into_iter().map(stack).collect();
        stacks.sort();
        let unit = unit.unwrap_or_else(|| "cycles".into());
        Vm { name: plain(name), method, unit, stacks, exits, samples, lost, warnings }
    }
}
