//! What the VMM and its agents say to each other.
//!
//! An agent puts a [`Header`] and a [`Request`] in a page, encoded by postcard, and writes the
//! page's frame number to [`PORT`]. When that instruction ends, the page holds a header and a
//! [`Reply`]. The VMM cannot speak first, so it sends a byte down the second serial port when a
//! command's agent should [poll](Request::Poll).
//!
//! Snapshots and disk images hold the agents of earlier releases. So requests and replies may only
//! gain variants, at their ends, and each addition raises [`VERSION`].

use std::ffi::OsString;
use std::path::PathBuf;

use guest_processes::Update;
use serde::{Deserialize, Serialize};

pub const VERSION: u8 = 2;
pub const PORT: u16 = 0x61c;
pub const PAGE_SIZE: usize = 4096;
/// The most bytes of data that one message carries. The rest of the page is for its framing.
pub const MAX_CHUNK: usize = PAGE_SIZE - 32;

/// Tells a guest that it runs under this VMM. Elsewhere the port could belong to any device.
pub const ACPI_OEM_ID: [u8; 6] = *b"VMMPT ";

pub const AGENT_PATH: &str = "/.vmm-passthrough/init";
pub const JOB_PATH: &str = "/.vmm-passthrough/job";

/// Where perf keeps a folder for each kernel, given a way to read the environment.
pub fn kernel_symbols_cache(variable: impl Fn(&str) -> Option<OsString>) -> Option<PathBuf> {
    let in_home = || Some(PathBuf::from(variable("HOME")?).join(".debug"));
    let cache = variable("PERF_BUILDID_DIR").map(PathBuf::from).or_else(in_home)?;
    Some(cache.join("[kernel.kallsyms]"))
}

/// The command that the guest's init is to run.
#[derive(Serialize, Deserialize)]
pub struct Job {
    /// The paths are `OsString`s because serde takes only UTF-8 in a path.
    pub program: OsString,
    pub folder: OsString,
    pub copy_out: Vec<OsString>,
    /// The arguments, with the program's name first.
    pub args: Vec<OsString>,
    pub environment: Vec<(OsString, OsString)>,
    /// Whether standard input and output are pipes, or else sockets. Programs look: given a pipe,
    /// `perf record` writes its data there and `perf report` reads it from there.
    pub stdin_is_pipe: bool,
    pub stdout_is_pipe: bool,
    /// Files in `/proc/sys`, and what to write to them, in order.
    pub settings: Vec<(String, String)>,
    /// Files and their contents, for a guest whose initramfs lacks them.
    pub default_files: Vec<(String, Vec<u8>)>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
}

/// Something at or below one of the paths to copy out.
#[derive(Debug, Serialize, Deserialize)]
pub struct Item {
    /// An index into [`Job::copy_out`].
    pub root: usize,
    #[serde(with = "guest_processes::byte_path")]
    pub relative: PathBuf,
}

/// The host begins a new subscription for each new listener, which must hear of all that exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subscription {
    pub id: u64,
    pub wants_symbols: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Header {
    /// If no VMM answers, the page still holds the request.
    pub is_reply: bool,
    /// The newest version that the sender speaks. The VMM does not act on a newer one than its own.
    pub version: u8,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Request<'a> {
    /// The program runs.
    Started,
    /// The program could not start, or the agent cannot go on.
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
    /// News of the guest's processes. The host drops it unless the subscription is the current one.
    Describe(Option<Subscription>, Vec<Update>),
    Energy,
    /// Something that the user should hear when the run ends.
    Notice(&'a str),
    /// A file begins, with the symbols of the kernel that has this build ID.
    KernelSymbols(&'a str),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    Done,
    /// The host takes no more of that output, file or folder.
    Closed,
    Input(Vec<u8>),
    EndOfInput,
    Interrupt,
    /// The host has begun to listen for descriptions of the guest's processes.
    Describe,
    Described {
        subscription: Option<Subscription>,
        host_time: u64,
    },
    /// The guest's energy, which wraps at 2^31. A host that does not tell it replies `Done`.
    Millijoules(u32),
    /// Send the program this signal.
    Signal(i32),
    /// The guest has been restored, and must mix this into its random numbers.
    Reseed([u8; 32]),
}
