//! The files of a profile. Later releases read every earlier version, so within one the enums may only
//! gain variants, at their ends.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, ErrorKind, Read, Write};
use std::marker::PhantomData;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use guest_processes::Mapping;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// A log of [`Record`]s.
pub const SAMPLES: &str = "host.samples";
/// A log of the agent's updates.
pub const PROCESSES: &str = "guest.processes";
pub const HOST_SYMBOLS: &str = "host.kallsyms";
pub const GUEST_SYMBOLS: &str = "guest.kallsyms";

const MAGIC: [u8; 8] = *b"VMMPTPRF";
const VERSION: u32 = 1;
const MAX_RECORD: u32 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Layer {
    GuestUser,
    GuestKernel,
    HostKernel,
    Vmm,
    /// QEMU's own code, as against the code that it has made of the guest's.
    Translator,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Source {
    #[default]
    Timer,
    Pmu,
    /// A timer in QEMU. The profile has [`Stretch`]es in the place of [`Sample`]s.
    Translator,
}

/// The first record.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Setting {
    pub source: Source,
    /// In cycles; the timer's are the TSC's.
    pub period: u64,
    pub tsc_khz: u32,
    /// The guest samples itself.
    pub is_fully_delegated: bool,
    /// The guest's counters count the host's work on its vCPUs' threads.
    pub has_domain_scope: bool,
    /// The guest's files are the host's, at the same paths.
    pub has_hosts_files: bool,
    pub guest_kernel: Option<String>,
    pub threads: Vec<String>,
    /// Under translation these are QEMU's.
    pub vmm_mappings: Vec<Mapping>,
    /// One in so many VM exits is recorded.
    pub exit_period: u64,
    pub exit_names: Vec<(ExitReason, String)>,
    /// What the reader of a report should know.
    pub notes: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExitReason {
    /// KVM's number for VMX or SVM.
    pub isa: u32,
    pub code: u32,
}

/// Where a vCPU was. Stacks begin with the innermost frame.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GuestStack {
    pub vcpu: u32,
    pub address_space: u64,
    pub kernel: Vec<u64>,
    pub user: Vec<u64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Sample {
    pub time: u64,
    /// An index of [`Setting::threads`].
    pub thread: u32,
    /// Both are empty if the guest itself was running.
    pub host_kernel: Vec<u64>,
    pub vmm: Option<u64>,
    /// On a vCPU's thread.
    pub guest: Option<GuestStack>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Code {
    Translated,
    /// QEMU's own, with the address if it is known.
    Translator(Option<u64>),
    Vmm,
}

/// Some of a thread's CPU time under translation.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stretch {
    /// When it ended.
    pub time: u64,
    /// An index of [`Setting::threads`].
    pub thread: u32,
    pub nanoseconds: u64,
    pub code: Code,
    /// That code had called the host's kernel.
    pub in_kernel: bool,
    pub guest: Option<GuestStack>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Record {
    Setting(Box<Setting>),
    Sample(Sample),
    Exit {
        time: u64,
        vcpu: u32,
        reason: ExitReason,
        address: u64,
    },
    LostSamples(u64),
    LostExits(u64),
    /// The kernel held an event back for sampling too often.
    Throttled,
    /// The guest's `IA32_LSTAR`, which gives away where its kernel was put.
    SyscallEntry(u64),
    Note(String),
    End,
    Stretch(Stretch),
}

/// A profile shows where both kernels lie, so only its owner may read it.
pub fn create(path: &Path) -> io::Result<File> {
    File::options().write(true).create_new(true).mode(0o600).open(path)
}

/// Opens without waiting, in case it is a pipe.
pub fn open(path: &Path) -> io::Result<File> {
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("it is not a file")) }
}

pub struct LogWriter {
    file: BufWriter<File>,
    /// Kept for its allocation.
    encoded: Vec<u8>,
}

impl LogWriter {
    pub fn create(path: &Path) -> io::Result<Self> {
        let mut file = BufWriter::with_capacity(64 << 10, create(path)?);
        // The lock tells a log that is being written from one that was abandoned.
        let _ = file.get_ref().try_lock();
        file.write_all(&[&MAGIC[..], &VERSION.to_le_bytes()].concat())?;
        Ok(Self { file, encoded: Vec::new() })
    }

    /// Returns the bytes that it took.
    pub fn append(&mut self, record: &impl Serialize) -> io::Result<usize> {
        self.encoded.clear();
        let bytes = postcard::to_io(record, &mut self.encoded).map_err(io::Error::other)?;
        self.file
            .write_all(&u32::try_from(bytes.len()).map_err(io::Error::other)?.to_le_bytes())?;
        self.file.write_all(bytes).map(|()| size_of::<u32>() + bytes.len())
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

/// Gives a log's records for as long as they are whole.
pub struct LogReader<T> {
    file: Option<BufReader<File>>,
    bytes: Vec<u8>,
    records: PhantomData<T>,
}

impl<T: DeserializeOwned> LogReader<T> {
    pub fn open(path: &Path) -> io::Result<Self> {
        let mut file = BufReader::with_capacity(64 << 10, open(path)?);
        let (mut magic, mut version) = ([0; MAGIC.len()], [0; size_of::<u32>()]);
        let read = file.read_exact(&mut magic).and_then(|()| file.read_exact(&mut version));
        let version = u32::from_le_bytes(version);
        if read.is_err() || magic != MAGIC {
            return Err(io::Error::new(
                ErrorKind::InvalidData,
                "it does not begin as a profile does",
            ));
        } else if version > VERSION {
            let cause = format!("it has format version {version}, from a later release");
            return Err(io::Error::new(ErrorKind::Unsupported, cause));
        }
        Ok(Self { file: Some(file), bytes: Vec::new(), records: PhantomData })
    }

    fn read(&mut self) -> Option<T> {
        let (file, mut length) = (self.file.as_mut()?, [0; size_of::<u32>()]);
        file.read_exact(&mut length).ok()?;
        let length = Some(u32::from_le_bytes(length)).filter(|&length| length <= MAX_RECORD)?;
        self.bytes.resize(length as usize, 0);
        file.read_exact(&mut self.bytes).ok()?;
        postcard::from_bytes(&self.bytes).ok()
    }
}

impl<T: DeserializeOwned> Iterator for LogReader<T> {
    type Item = T;

    fn next(&mut self) -> Option<T> {
        let record = self.read();
        self.file.take_if(|_| record.is_none());
        record
    }
}
