//! One VM's totals.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use foldhash::HashMap;

use crate::format::Layer;

/// The names of templates in C++ and Rust are long.
const MAX_NAME: usize = 4096;
/// A guest can cause any number of different warnings.
const MAX_WARNINGS: usize = 40;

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

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Frame {
    pub layer: Layer,
    pub name: Rc<str>,
    pub is_inlined: bool,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Stack {
    pub process: Rc<str>,
    /// From the outermost. There is at least one.
    pub frames: Vec<Frame>,
    pub cycles: u128,
}

impl Stack {
    /// The frames that have code of their own.
    pub fn functions(&self) -> impl DoubleEndedIterator<Item = &Frame> {
        self.frames.iter().filter(|frame| !frame.is_inlined)
    }
}

pub struct Vm {
    pub name: Rc<str>,
    /// How it was sampled.
    pub method: String,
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
pub struct Tally {
    frames: Vec<Frame>,
    ids: HashMap<Frame, FrameId>,
    stacks: HashMap<(Rc<str>, Vec<FrameId>), u128>,
    pub exits: BTreeMap<[Rc<str>; 3], u128>,
    samples: u64,
    pub lost: u64,
    warnings: BTreeSet<String>,
}

impl Tally {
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
    pub fn add(&mut self, process: Rc<str>, frames: Vec<FrameId>, cycles: u64) {
        if frames.is_empty() {
            self.lost = self.lost.saturating_add(1);
        } else {
            self.samples += 1;
            *self.stacks.entry((process, frames)).or_default() += u128::from(cycles);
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
        let Self { frames, stacks, exits, samples, lost, warnings, .. } = self;
        let stack = |((process, ids), cycles): ((Rc<str>, Vec<FrameId>), u128)| {
            let frames = ids.into_iter().map(|id| frames[id.0 as usize].clone()).collect();
            Stack { process, frames, cycles }
        };
        let mut stacks: Vec<_> = stacks.into_iter().map(stack).collect();
        stacks.sort();
        Vm { name: plain(name), method, stacks, exits, samples, lost, warnings }
    }
}
