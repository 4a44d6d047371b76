//! Writes a profile's folder, for several threads.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use guest_processes::{Update, host_time};
use perf_data::Recording;

use crate::Error;
use crate::format::{self, LogReader, LogWriter, Record, Setting};
use crate::report::MappedFile;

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

/// Whether a folder holds samples, or is about to. What a failed start leaves does not count.
fn is_taken(folder: &Path) -> bool {
    let path = folder.join(format::SAMPLES);
    let Ok(file) = format::open(&path) else { return fs::symlink_metadata(path).is_ok() };
    let has_samples = match LogReader::<Record>::open(&path) {
        Ok(mut records) => {
            records.any(|record| matches!(record, Record::Sample(_) | Record::Stretch(_)))
        }
        Err(_) => file.metadata().is_ok_and(|file| file.len() > 0),
    };
    let mut others = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let is_adopted = |path: &Path| {
        path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"guest-"))
    };
    has_samples
        || matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock))
        || others.any(|path| is_adopted(&path) && Recording::find(&path).is_some())
}

fn remove_files(folder: &Path) {
    for name in [format::PROCESSES, format::HOST_SYMBOLS, format::GUEST_SYMBOLS, format::SAMPLES] {
        // What cannot be removed cannot be created either, and that is reported.
        let _ = fs::remove_file(folder.join(name));
    }
}

fn copy_recording(path: &Path, recording: &Recording, copy: &Path) -> io::Result<()> {
    let copy_file = |from: &Path, to: &Path| {
        // As a plain reader, so that it takes no system calls beyond reading and writing.
        io::copy(&mut (&mut format::open(from)? as &mut dyn io::Read), &mut format::create(to)?)
            .map(drop)
    };
    if !path.is_dir() {
        return copy_file(path, copy);
    }
    fs::create_dir(copy)?;
    recording
        .files()
        .iter()
        .try_for_each(|file| copy_file(file, &copy.join(file.file_name().unwrap_or_default())))
}

impl Recorder {
    /// With `awaits_agent`, the profile begins once the guest's agent has described the guest.
    pub fn create(folder: &Path, mut setting: Setting, awaits_agent: bool) -> Result<Self, Error> {
        for mapping in &mut setting.vmm_mappings {
            let file = MappedFile::open(mapping.path.clone());
            mapping.build_id =
                file.as_ref().and_then(MappedFile::build_id).unwrap_or_default().into();
        }
        let action = format!("record a profile in {folder:?}");
        if is_taken(folder) {
            return Err(Error::new(
                action,
                "it holds one already",
                "another folder, or remove that one",
            ));
        }
        remove_files(folder);
        let create = || -> io::Result<Files> {
            // This drops a dot at the end, which `create_dir_all` cannot take.
            fs::create_dir_all(folder.components().as_path())?;
            let mut samples = LogWriter::create(&folder.join(format::SAMPLES))?;
            samples.append(&Record::Setting(setting.into()))?;
            samples.flush()?;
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
            // Another VMM may have been quicker.
            if error.kind() != ErrorKind::AlreadyExists {
                remove_files(folder);
            }
            Error::new(action, error, "a folder that you can write to")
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
            Record::Sample(format::Sample { time, .. })
            | Record::Stretch(format::Stretch { time, .. })
            | Record::Exit { time, .. }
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

    /// Keeps a copy of a file or a folder, if it is a recording of perf's.
    pub fn adopt(&self, path: &Path, index: usize) {
        self.write(|_| {
            let Some(recording) = Recording::find(path) else { return Ok(()) };
            if fs::canonicalize(path)?.parent() == Some(&fs::canonicalize(&self.folder)?) {
                return Ok(());
            }
            copy_recording(path, &recording, &self.folder.join(format!("guest-{index}.perf.data")))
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
