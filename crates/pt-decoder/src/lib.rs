//! Turns Intel Processor Trace into a timeline of address spaces.
//!
//! | Layer | Takes | Gives |
//! |---|---|---|
//! | [`PacketDecoder`] | one stream, in slices of any size | each [`Packet`] |
//! | [`Decoder`] | the same, such as the halves of perf's AUX ring | each [`Run`] of an address space |
//! | [`read_runs`] | a `perf.data` or a raw stream | the runs of all CPUs, in time order |
//!
//! Control flow is not followed, so no binaries are needed, and `branch=0` traces will do.
//!
//! ```
//! use pt_decoder::{Clocks, Decoder};
//!
//! let trace = [
//!     &[0x02, 0x82].repeat(8)[..],           // PSB
//!     &[0x19, 0xe8, 0x03, 0, 0, 0, 0, 0],    // TSC 1000
//!     &[0x02, 0x73, 0, 0, 0, 0, 0],          // TMA: the crystal clock is at 0
//!     &[0x02, 0x43, 0, 0x01, 0, 0, 0, 0],    // PIP 0x1000
//!     &[0x02, 0x23],                         // PSBEND
//!     &[0x59, 1, 0x59, 2],                   // MTC, MTC
//!     &[0x02, 0x43, 0, 0x02, 0, 0, 0, 0],    // PIP 0x2000
//!     &[0x59, 3],                            // MTC
//! ]
//! .concat();
//!
//! let clocks = Clocks { tsc_ctc_numerator: 100, tsc_ctc_denominator: 1, ..Clocks::default() };
//! let mut decoder = Decoder::new(clocks);
//! let mut runs = Vec::new();
//! decoder.feed(&trace, |run| runs.push((run.cr3, run.start..run.end)));
//! decoder.finish(|run| runs.push((run.cr3, run.start..run.end)));
//! assert_eq!(runs, [(0x1000, 1000..1200), (0x2000, 1200..1300)]);
//! ```

#![forbid(unsafe_code)]

mod counts;
mod decoder;
mod file;
mod host_time;
mod packet;
mod parse;
mod skim;
mod stopwatch;
mod stream;
mod timeline;

pub use counts::Counts;
pub use decoder::Decoder;
pub use file::{Error, Source, Summary, print_counts, print_timeline, read_runs};
pub use host_time::GuestClock;
pub use packet::{Kind, Packet};
pub use stopwatch::Clocks;
pub use stream::PacketDecoder;
pub use timeline::Run;
