//! Walks the records of a `perf.data`, whole or not, as a file, a pipe or a folder.
//!
//! It reads forwards, so that a pipe will do, and believes no size that it is told, since the file
//! may come from a guest. See `tools/perf/Documentation/perf.data-file-format.txt`. This crate is
//! internal to vmm-passthrough.

mod compression;
mod event;
mod header;
mod input;
mod reader;
mod recording;
mod sample;

pub use self::event::Event;
pub use self::header::Header;
pub use self::input::{Fields, Input, at_most};
pub use self::reader::{Error, MAGIC, Reader, Record, kind};
pub use self::recording::{Recording, Timed};
pub use self::sample::{Sample, UserStack};
