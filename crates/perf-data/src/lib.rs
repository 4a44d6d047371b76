//! Walks the records of a `perf.data`, whole or not, in its file form or its pipe form.
//!
//! It reads forwards, so that a pipe will do, and believes no size that it is told, since the file
//! may come from a guest. See `tools/perf/Documentation/perf.data-file-format.txt`. This crate is
//! internal to vmm-passthrough.

mod input;
mod reader;

pub use self::input::{Fields, Input, at_most};
pub use self::reader::{Error, MAGIC, Reader, Record, kind};
