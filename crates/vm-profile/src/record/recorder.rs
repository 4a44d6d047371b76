//! Writes a profile's folder, for several threads.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use guest_processes::{Update, executable_mappings, host_time};

use crate::Error;
use crate::format::{self, LogWriter, Record, Setting};

/// Of all that the guest's agent sends, so that a guest cannot fill the host's disk.
const MAX_GUEST_BYTES: usize = 512 << 20;

struct Files {
    samples: LogWriter,
    processes: LogWriter,
    guest_symbols: File,
    guest_bytes: usize,
    /// Earlier samples are left out.
    since: u64,
    /// After one, nothing more is written, so that all before it stays whole.
    failure: Option<io::Error>,
}

pub struct Recorder {
    folder: PathBuf,
    files: Mutex<Files>,
}

impl Recorder {
    /// With `awaits_agent`, the profile begins once the guest's agent has described the guest.
    pub fn create(folder: &Path, mut setting: Setting, awaits_agent: bool) -> Result<Self, Error> {
        setting.vmm_mappings = executable_mappings("self");
        for mapping in &mut setting.vmm_mappings {
            let id = blazesym::helper::read_elf_build_id(&mapping.path);
            mapping.build_id = id.ok().flatten().unwrap_or_default().into();
        }
        let create = || -> io::Result<Files> {
            fs::create_dir_all(folder)?;
            let mut samples = LogWriter::create(&folder.join(format::SAMPLES))?;
            samples.append(&Record::Setting(setting.into()))?;
            // A report does without them if they cannot be read.
            let host_symbols = fs::read("/proc/kallsyms").unwrap_or_default();
            format::create(&folder.join(format::HOST_SYMBOLS))?.write_all(&host_symbols)?;
            Ok(Files {
                samples,
                processes: LogWriter::create(&folder.join(format::PROCESSES))?,
                guest_symbols: format::create(&folder.join(format::GUEST_SYMBOLS))?,
                guest_bytes: 0,
                since: if awaits_agent { u64::MAX } else { host_time() },
                failure: None,
            })
        };
        let files = create().map_err(|error| {
            let action = format!("record a profile in {folder:?}");
            if error.kind() == ErrorKind::AlreadyExists && folder.is_dir() {
                Error::new(action, "it holds one already", "another folder, or remove that one")
            } else {
                Error::new(action, error, "a folder that you can write to")
            }
        })?;
        Ok(Self { folder: folder.into(), files: files.into() })
    }

    fn files(&self) -> MutexGuard<'_, Files> {
        self.files.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self, write: impl FnOnce(&mut Files) -> io::Result<()>) {
        let mut files = self.files();
        if files.failure.is_none() {
            files.failure = write(&mut files).err();
        }
    }

    pub fn add(&self, record: &Record) {
        self.write(|files| match record {
            Record::Sample(format::Sample { time, .. }) | Record::Exit { time, .. }
                if *time < files.since =>
            {
                Ok(())
            }
            _ => files.samples.append(record).map(drop),
        });
    }

    pub fn add_from_guest(&self, update: &Update) {
        self.write(|files| {
            if files.guest_bytes > MAX_GUEST_BYTES {
                return Ok(());
            }
            if matches!(update, Update::Clocks(_) | Update::Failed(_)) {
                files.since = files.since.min(host_time());
            }
            files.guest_bytes += match update {
                Update::KernelSymbols(lines) => {
                    files.guest_symbols.write_all(lines.as_bytes()).map(|()| lines.len())?
                }
                _ => files.processes.append(update)?,
            };
            if files.guest_bytes > MAX_GUEST_BYTES {
                let note =
                    "the guest's agent sent over 512 MiB, so later processes have wrong names";
                files.samples.append(&Record::Note(note.into()))?;
            }
            Ok(())
        });
    }

    /// Keeps a copy of a file, if it is a recording of perf's.
    pub fn adopt(&self, path: &Path, index: usize) {
        self.write(|_| {
            let Some(mut recording) = crate::report::open_perf_data(path) else { return Ok(()) };
            if fs::canonicalize(path)?.parent() == Some(&fs::canonicalize(&self.folder)?) {
                return Ok(());
            }
            let mut copy = format::create(&self.folder.join(format!("guest-{index}.perf.data")))?;
            // As a plain reader, so that it takes no system calls beyond reading and writing.
            io::copy(&mut (&mut recording as &mut dyn io::Read), &mut copy).map(drop)
        });
    }

    /// So that little is lost if the VMM is killed.
    pub fn flush(&self) {
        self.write(|files| files.samples.flush().and_then(|()| files.processes.flush()));
    }

    pub fn finish(&self) -> Result<(), Error> {
        if self.files().since == u64::MAX {
            self.add(&Record::Note("there are no samples, as the command never began".into()));
        }
        self.add(&Record::End);
        self.flush();
        let action = format!("write all of the profile in {:?}", self.folder);
        let failure = self.files().failure.replace(io::Error::other("it has ended"));
        failure
            .map(Error::of(action, "make room for it; a report shows what was written"))
            .map_or(Ok(()), Err)
    }
}
