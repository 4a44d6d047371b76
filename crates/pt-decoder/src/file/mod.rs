//! Reads whole recordings, front to back, so that a pipe will do.

mod aux_stream;
mod error;
mod merge;
mod perf;
mod print;
mod setup;
mod summary;

use std::fmt;
use std::io::{self, Read};

pub use error::Error;
use perf_data::{Input, MAGIC};
pub use print::{print_counts, print_timeline};
pub use summary::Summary;

use crate::{Clocks, Decoder, Kind, Run};

/// What a stream is the trace of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Source {
    /// A CPU.
    Cpu(u32),
    /// A thread, wherever it ran, as `perf record --per-thread` traces it.
    Thread(u32),
    /// A raw stream does not say.
    Unknown,
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu(cpu) => cpu.fmt(f),
            Self::Thread(tid) => f.pad(&format!("t{tid}")),
            Self::Unknown => f.pad("-"),
        }
    }
}

/// Reads a `perf.data`, in file or pipe form, or a raw stream, and gives `sink` its runs by start.
///
/// perf writes each CPU's trace when that CPU's buffer fills, so any chunk may hold the earliest
/// run. The latest 2^20 runs are therefore held back, in 80 MiB at most. One that is later still
/// is given out of order, with a warning. An error from `sink` ends the reading as [`Error::Write`].
///
/// ```no_run
/// let mut guest_ticks = 0;
/// let summary = pt_decoder::read_runs(std::fs::File::open("perf.data")?, |_cpu, run| {
///     guest_ticks += if run.non_root { run.end - run.start } else { 0 };
///     Ok(())
/// })?;
/// println!("{guest_ticks} ticks in guests, {} packets", summary.counts().total());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn read_runs(
    input: impl Read,
    mut sink: impl FnMut(Source, Run) -> io::Result<()>,
) -> Result<Summary, Error> {
    read(input, Some(&mut sink))
}

type Sink<'a> = &'a mut dyn FnMut(Source, Run) -> io::Result<()>;

/// Without a sink, packets are only counted.
fn read(mut input: impl Read, sink: Option<Sink>) -> Result<Summary, Error> {
    let mut input = Input::new(&mut input);
    let mut magic = Vec::new();
    input.read_into(&mut magic, MAGIC.len() as u64).map_err(Error::Read)?;
    let summary = match &magic[..] {
        [] => return Err(Error::Empty),
        MAGIC => perf::read(input, sink)?,
        b"2ELIFREP" | b"PERFFILE" => return Err(Error::ForeignFormat),
        start => read_raw(start, input, sink)?,
    };
    if summary.counts.of(Kind::Psb) == 0 { Err(Error::NoPsb) } else { Ok(summary) }
}

fn read_raw(start: &[u8], mut input: Input, sink: Option<Sink>) -> Result<Summary, Error> {
    let mut merge = merge::Merge::new(0, sink);
    let mut decoder = Decoder::new(Clocks::default());
    decoder.feed(start, |run| merge.push(Source::Unknown, run));
    while let bytes @ [_, ..] = input.piece(u64::MAX).map_err(Error::Read)? {
        decoder.feed(bytes, |run| merge.push(Source::Unknown, run));
        merge.check()?;
    }
    decoder.mark_gap(|run| merge.push(Source::Unknown, run));
    let mut summary = Summary { counts: decoder.counts().clone(), ..Summary::default() };
    merge.finish(&mut summary)?;
    Ok(summary)
}
