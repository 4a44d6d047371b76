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
use std::time::Duration;

use guest_processes::Update;
use serde::{Deserialize, Serialize};

pub const VERSION: u8 = 4;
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
    /// What standard input, output and error are.
    pub channels: [Channel; 3],
    pub terminal: Option<Terminal>,
    /// Files in `/proc/sys`, and what to write to them, in order.
    pub settings: Vec<(String, String)>,
    /// The same for the host's limits on sampling, which do not suit a guest on a translator.
    pub perf_limits: Vec<(String, String)>,
    /// Files and their contents, for a guest whose initramfs lacks them.
    pub default_files: Vec<(String, Vec<u8>)>,
    /// The interface that is on passt.
    pub user_network: Option<String>,
    pub in_place: Option<InPlace>,
    /// Whether to count the command's instructions and branches.
    pub counts: bool,
}

/// Programs look at this: given a pipe, `perf record` writes its data there and `perf report` reads
/// it from there. A socket stands in for a file.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Channel {
    Pipe,
    Socket,
    Terminal,
}

#[derive(Serialize, Deserialize)]
pub struct Terminal {
    /// The input, output and local modes of `termios`.
    pub flags: [u32; 3],
    pub characters: [u8; libc::NCCS],
    pub size: WindowSize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
}

/// How to run a command among the host's own files.
#[derive(Clone, Serialize, Deserialize)]
pub struct InPlace {
    /// The modules in the initramfs, in the order in which to load them.
    pub modules: Vec<String>,
    /// The host's folder that should stand at `/lib/modules`.
    pub modules_folder: Option<OsString>,
    pub host_release: OsString,
    /// The root comes first, and each folder after those that hold it.
    pub mounts: Vec<Mount>,
    pub user: User,
    pub umask: u32,
    /// The soft and the hard limit on open files, the stack and core dumps.
    pub limits: [(u64, u64); 3],
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Mount {
    pub path: OsString,
    pub source: Source,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Source {
    Share {
        tag: String,
        readonly: bool,
    },
    Memory,
    /// What the guest has at that path already.
    Guest,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

/// What a command and its children did in user mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    pub instructions: u64,
    pub branches: u64,
}

/// The addresses of a network through passt, which are those of QEMU's user networking.
pub mod user_network {
    use std::net::Ipv4Addr;

    pub const ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 15);
    pub const NETMASK: Ipv4Addr = Ipv4Addr::new(255, 255, 255, 0);
    /// This leads to the host's loopback interface too.
    pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 2);
    pub const NAME_SERVER: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 3);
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
    Counts(Counts),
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
    Resize(WindowSize),
    /// The guest runs on a translator, and should set its clock to this time since 1970.
    Translated(Duration),
}
