//! Puts the runs of several streams in time order, in bounded memory.

use std::cmp::Ordering;
use std::collections::BinaryHeap;
use std::io;

use super::{Error, Sink, Source, Summary};
use crate::Run;

pub struct Merge<'a> {
    sink: Option<Sink<'a>>,
    held: BinaryHeap<Held>,
    window: usize,
    arrivals: u64,
    latest_start: u64,
    late_runs: u64,
    failure: Option<io::Error>,
}

impl<'a> Merge<'a> {
    /// Holds back up to `window` runs.
    pub fn new(window: usize, sink: Option<Sink<'a>>) -> Self {
        let held = BinaryHeap::new();
        Self { sink, held, window, arrivals: 0, latest_start: 0, late_runs: 0, failure: None }
    }

    pub fn push(&mut self, source: Source, run: Run) {
        self.arrivals += 1;
        if self.sink.is_none() {
            return;
        }
        let mut next = Held { source, run, arrival: self.arrivals };
        if self.held.len() < self.window {
            return self.held.push(next);
        }
        if let Some(mut earliest) = self.held.peek_mut().filter(|earliest| **earliest > next) {
            std::mem::swap(&mut *earliest, &mut next);
        }
        self.release(&next);
    }

    /// Fails if the sink has. A decoder's own sink cannot fail, so the error waits for this.
    pub fn check(&mut self) -> Result<(), Error> {
        self.failure.take().map_or(Ok(()), |error| Err(Error::Write(error)))
    }

    pub fn finish(mut self, summary: &mut Summary) -> Result<(), Error> {
        while let Some(earliest) = self.held.pop() {
            self.release(&earliest);
        }
        (summary.runs, summary.late_runs) = (self.arrivals, self.late_runs);
        summary.gave_runs = self.sink.is_some();
        self.check()
    }

    fn release(&mut self, held: &Held) {
        self.late_runs += u64::from(held.run.start < self.latest_start);
        self.latest_start = self.latest_start.max(held.run.start);
        if let (Some(sink), None) = (&mut self.sink, &self.failure) {
            self.failure = sink(held.source, held.run).err();
        }
    }
}

/// The earliest is the greatest, and so at the top of the heap.
#[derive(PartialEq, Eq)]
struct Held {
    source: Source,
    run: Run,
    /// Keeps a stream's runs of no length in order.
    arrival: u64,
}

impl Ord for Held {
    fn cmp(&self, other: &Self) -> Ordering {
        let key = |held: &Self| (held.run.start, held.source, held.arrival);
        key(other).cmp(&key(self))
    }
}

impl PartialOrd for Held {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_run_later_than_the_window_is_out_of_order() {
        let (mut starts, mut summary) = (Vec::new(), Summary::default());
        let mut sink = |_, run: Run| {
            starts.push(run.start);
            Ok(())
        };
        let mut merge = Merge::new(2, Some(&mut sink));
        for (cpu, start) in [(0, 30), (0, 40), (1, 20), (1, 50), (2, 10)] {
            let run = Run { cr3: 0, non_root: false, vmcs: None, start, end: start, cycles: None };
            merge.push(Source::Cpu(cpu), run);
            assert!(merge.held.len() <= 2);
        }
        merge.finish(&mut summary).unwrap();
        assert_eq!((starts, summary.late_runs), (vec![20, 30, 10, 40, 50], 1));
    }

    #[test]
    fn a_held_run_is_as_small_as_the_stated_limit_needs() {
        assert!(size_of::<Held>() <= 80);
    }
}
