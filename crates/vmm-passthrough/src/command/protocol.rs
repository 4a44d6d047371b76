//! What the VMM and its agent say to each other. A snapshot holds the agent of the
//! release that made it, so requests and replies may only gain variants, at their ends.
//!
//! They go over a [link](crate::link). The VMM cannot speak first, so it sends a byte down the second
//! serial port when the agent should [poll](Request::Poll).

use std::ffi::OsString;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::link::PAGE_SIZE;

pub const MAILBOX_PORT: u16 = 0x610;
/// The most bytes that one message carries.
pub const MAX_CHUNK: usize = PAGE_SIZE - 32;

pub const AGENT_PATH: &str = "/.vmm-passthrough/init";
pub const JOB_PATH: &str = "/.vmm-passthrough/job";

/// What the agent is to do.
#[derive(Serialize, Deserialize)]
pub struct Job {
    /// These three are `OsString`s because serde takes only UTF-8 in a path.
    pub program: OsString,
    pub folder: OsString,
    pub copy_out: Vec<OsString>,
    /// With the program's name first.
    pub args: Vec<OsString>,
    pub environment: Vec<(OsString, OsString)>,
    /// Whether standard input and output are pipes, or else sockets. Programs look: given a pipe,
    /// `perf record` writes its data there and `perf report` reads it from there.
    pub stdin_is_pipe: bool,
    pub stdout_is_pipe: bool,
    /// Files in `/proc/sys`, and what to write to them, in order.
    pub settings: Vec<(String, String)>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
}

/// Something at or below one of the paths to copy out.
#[derive(Debug, Serialize, Deserialize)]
pub struct Item {
    /// Which of [`Job::copy_out`].
    pub root: usize,
    pub relative: PathBuf,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Request<'a> {
    /// The program runs.
    Started,
    /// It does not, or the agent cannot go on.
    Failed(&'a str),
    Output(Stream, &'a [u8]),
    Poll {
        wants_input: bool,
    },
    Folder(Item),
    /// A file begins, with these permissions.
    File(Item, u32),
    FileData(&'a [u8]),
    FileEnd,
    /// Something could not be copied out, and why.
    NotCopied(&'a str),
    /// The last request, with the program's status.
    Finished(u8),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    Done,
    /// Nobody reads that output any more.
    Closed,
    Input(Vec<u8>),
    EndOfInput,
    Interrupt,
    /// The host has begun to listen for descriptions of the guest's processes.
    Describe,
}
