//! Decides where runs start and end.

use crate::host_time::{Expected, HostTime};
use crate::stopwatch::Stopwatch;
use crate::{Clocks, Kind, Packet};

const CR3_FLAGS: u64 = 0xfff;

/// A stretch of traced time in one address space and one mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Run {
    /// CR3 with bits 11:0 cleared. Under page-table isolation a process has two.
    pub cr3: u64,
    /// Whether this is a guest's, so that `cr3` is guest-physical.
    pub non_root: bool,
    /// The VMCS that the trace last named, in either mode.
    pub vmcs: Option<u64>,
    /// The host's TSC at the start, which is no earlier than the end of the stream's last run.
    pub start: u64,
    /// The host's TSC at the end. It equals `start` if no timing packet came in between.
    pub end: u64,
    /// Core cycles, if the stream has had CYC packets.
    pub cycles: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Space {
    cr3: Option<u64>,
    non_root: bool,
    vmcs: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
struct Instant {
    time: u64,
    cycles: u64,
}

/// A TSC packet that is not acted on yet. In a PSB+, only the end tells whose clock it shows.
/// Elsewhere, waiting for the next packet keeps stray bytes from passing for a time.
#[derive(Clone, Copy, Debug)]
struct PendingTsc {
    value: u64,
    cycles: u64,
    expected: Option<Expected>,
    /// Where the open run ends if tracing turns out to have paused.
    paused_at: u64,
}

#[derive(Clone, Debug)]
pub(crate) struct Timeline {
    pub stopwatch: Stopwatch,
    pub host_time: HostTime,
    /// The host's TSC when the stopwatch was restarted.
    base: Option<u64>,
    pending: Option<PendingTsc>,
    space: Space,
    /// Inside a PSB+, the address space that it has told of so far.
    status: Option<Space>,
    /// The start of the open run.
    open: Option<Instant>,
    last_end: u64,
    /// Time belongs to nobody until the next timestamp.
    paused: bool,
    /// Bytes were lost since the last TSC packet, so any amount of time may have passed.
    after_gap: bool,
}

impl Timeline {
    pub fn new(clocks: Clocks) -> Self {
        Self {
            stopwatch: Stopwatch::new(clocks),
            host_time: HostTime::default(),
            base: None,
            pending: None,
            space: Space::default(),
            status: None,
            open: None,
            last_end: 0,
            paused: true,
            after_gap: false,
        }
    }

    /// Whether the next MTC does more than advance the stopwatch.
    pub fn awaits_mtc(&self) -> bool {
        self.paused && !self.after_gap && self.stopwatch.follows_mtc()
    }

    #[inline]
    pub fn apply(&mut self, packet: Packet, sink: &mut impl FnMut(Run)) {
        match packet {
            Packet::Pip { cr3, non_root } => self.enter(cr3, non_root, sink),
            Packet::Vmcs(vmcs) => self.update(|space| Space { vmcs: Some(vmcs), ..space }, sink),
            Packet::Cyc(cycles) => self.stopwatch.ticks.add_cycles(cycles),
            Packet::Mtc(ctc) => {
                self.stopwatch.ticks.add_mtc(ctc);
                if self.awaits_mtc() && self.pending.is_none() && self.status.is_none() {
                    self.paused = false;
                    self.open = self.now();
                }
            }
            Packet::Tsc(value) => self.hold_tsc(value, sink),
            Packet::Tma { ctc, fast_counter } => {
                self.stopwatch.align(ctc, fast_counter);
                self.settle_lone_tsc(sink);
            }
            Packet::Cbr(ratio) => self.stopwatch.set_core_ratio(ratio),
            Packet::Other(Kind::Psb) => {
                self.settle_lone_tsc(sink);
                self.status.get_or_insert(self.space);
            }
            Packet::Other(Kind::PsbEnd) => self.end_status(sink),
            Packet::Other(Kind::Ovf | Kind::TraceStop) => {
                // An overflow can take the place of PSBEND.
                self.end_status(sink);
                self.pause(sink);
            }
            Packet::Other(_) => {}
        }
    }

    /// What a PIP does.
    #[inline(always)]
    pub fn enter(&mut self, cr3: u64, non_root: bool, sink: &mut impl FnMut(Run)) {
        self.update(|space| Space { cr3: Some(cr3 & !CR3_FLAGS), non_root, ..space }, sink);
    }

    /// Ends the open run. The next one starts at the next timestamp.
    pub fn pause(&mut self, sink: &mut impl FnMut(Run)) {
        self.settle_lone_tsc(sink);
        self.close_at_last_known_time(sink);
    }

    /// Ends the open run, and forgets all that lost packets may have changed.
    pub fn forget(&mut self, sink: &mut impl FnMut(Run)) {
        self.close_at_last_known_time(sink);
        if let Some(tsc) = self.pending.take() {
            self.base = tsc.expected.map(|expected| expected.time);
        }
        (self.space, self.status, self.after_gap) = (Space::default(), None, true);
    }

    fn close_at_last_known_time(&mut self, sink: &mut impl FnMut(Run)) {
        let before_tsc =
            self.pending.map(|tsc| Instant { time: tsc.paused_at, cycles: tsc.cycles });
        self.close(before_tsc.or_else(|| self.now()), sink);
        self.paused = true;
    }

    #[inline]
    fn now(&self) -> Option<Instant> {
        let time = self.base?.saturating_add(self.stopwatch.elapsed());
        Some(Instant { time, cycles: self.stopwatch.cycles() })
    }

    #[inline(always)]
    fn update(&mut self, change: impl Fn(Space) -> Space, sink: &mut impl FnMut(Run)) {
        if let Some(status) = &mut self.status {
            *status = change(*status);
        } else {
            self.settle_lone_tsc(sink);
            self.switch(change(self.space), self.now(), sink);
        }
    }

    #[inline(always)]
    fn switch(&mut self, space: Space, at: Option<Instant>, sink: &mut impl FnMut(Run)) {
        if space != self.space {
            self.close(at, sink);
            self.space = space;
            self.open = at.filter(|_| !self.paused);
        }
    }

    #[inline]
    fn close(&mut self, at: Option<Instant>, sink: &mut impl FnMut(Run)) {
        let Space { cr3, non_root, vmcs } = self.space;
        let (Some(from), Some(to), Some(cr3)) = (self.open.take(), at, cr3) else { return };
        let start = from.time.max(self.last_end);
        self.last_end = to.time.max(start);
        let cycles = (to.cycles != 0).then(|| to.cycles.wrapping_sub(from.cycles));
        sink(Run { cr3, non_root, vmcs, start, end: self.last_end, cycles });
    }

    fn hold_tsc(&mut self, value: u64, sink: &mut impl FnMut(Run)) {
        self.settle_lone_tsc(sink);
        let continuous = self.status.is_some() && !self.paused;
        let tolerance = self.stopwatch.tolerance().filter(|_| continuous);
        self.pending = Some(PendingTsc {
            value,
            cycles: self.stopwatch.cycles(),
            expected: self.now().map(|now| Expected { time: now.time, tolerance }),
            paused_at: self.base.unwrap_or(0).saturating_add(self.stopwatch.elapsed_before_pause()),
        });
        self.stopwatch.restart();
    }

    /// Outside a PSB+, a TSC packet means that tracing restarted or that the CPU woke.
    #[inline]
    fn settle_lone_tsc(&mut self, sink: &mut impl FnMut(Run)) {
        if let (Some(tsc), None) = (self.pending, self.status) {
            self.settle(tsc, self.space, |_| true, sink);
        }
    }

    fn end_status(&mut self, sink: &mut impl FnMut(Run)) {
        let Some(space) = self.status.take() else { return };
        let Some(tsc) = self.pending else { return self.switch(space, self.now(), sink) };
        let tolerance = tsc.expected.and_then(|expected| expected.tolerance);
        let jumps = |time: u64| tolerance.is_some_and(|t| time.saturating_sub(tsc.paused_at) > t);
        self.settle(tsc, space, jumps, sink);
    }

    fn settle(
        &mut self,
        tsc: PendingTsc,
        space: Space,
        follows_pause: impl Fn(u64) -> bool,
        sink: &mut impl FnMut(Run),
    ) {
        self.base = if space.non_root {
            self.host_time.of_guest(tsc.value, space.vmcs, tsc.expected)
        } else {
            Some(self.host_time.of_host(tsc.value))
        };
        let at = self.base.map(|time| Instant { time, cycles: tsc.cycles });
        if self.paused || self.base.is_none_or(follows_pause) {
            self.close(at.map(|at| Instant { time: at.time.min(tsc.paused_at), ..at }), sink);
        }
        (self.pending, self.paused, self.after_gap) = (None, false, false);
        self.switch(space, at, sink);
        self.open = self.open.or(at);
    }
}
