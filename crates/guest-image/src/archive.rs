//! Writes an image in the "newc" cpio format that Linux unpacks.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::tree::{Content, Entry};
use crate::{Error, Image};

const HEADER_SIZE: u64 = 110;
const TRAILER_NAME: &str = "TRAILER!!!";
const PAGE_SIZE: u64 = 4096;
const COPY_BUFFER_SIZE: usize = 128 * 1024;

impl Content {
    fn size(&self) -> u64 {
        match self {
            Self::Directory => 0,
            Self::Link(target) => target.as_os_str().len() as u64,
            Self::HostFile { size, .. } => (*size).into(),
            Self::Bytes(bytes) => bytes.len() as u64,
        }
    }
}

fn record_size(name_len: usize, content_size: u64) -> u64 {
    (HEADER_SIZE + name_len as u64 + 1).next_multiple_of(4) + content_size.next_multiple_of(4)
}

impl Image {
    /// The number of bytes that [`write_to`](Self::write_to) writes.
    pub fn archive_size(&self) -> u64 {
        let records = self
            .entries
            .iter()
            .map(|(path, entry)| record_size(path.as_os_str().len(), entry.content.size()));
        records.sum::<u64>() + record_size(TRAILER_NAME.len(), 0)
    }

    /// The memory that the files' contents take once they are unpacked.
    pub fn unpacked_size(&self) -> u64 {
        self.entries.values().map(|entry| entry.content.size().next_multiple_of(PAGE_SIZE)).sum()
    }

    /// Dates all that has been added at the epoch, so that the same files give the same archive.
    pub fn clear_times(&mut self) {
        self.entries.values_mut().for_each(|entry| entry.modified = 0);
    }

    /// Writes the archive, streaming host files through a small buffer.
    pub fn write_to(&self, mut output: impl Write) -> Result<(), Error> {
        let mut buffer = vec![0; COPY_BUFFER_SIZE];
        for ((path, entry), inode) in self.entries.iter().zip(1..) {
            write_record(&mut output, path, entry, inode, &mut buffer)?;
        }
        write_header(&mut output, TRAILER_NAME.as_bytes(), [0; 4]).map_err(Error::Write)
    }
}

fn pad(output: &mut impl Write, length: u64) -> io::Result<()> {
    io::copy(&mut io::repeat(0).take(length.next_multiple_of(4) - length), output).map(drop)
}

/// See `Documentation/driver-api/early-userspace/buffer-format.rst`. The cpio crate would do, but
/// it takes only names that are UTF-8.
fn write_header(
    output: &mut impl Write,
    name: &[u8],
    [inode, mode, modified, size]: [u32; 4],
) -> io::Result<()> {
    let name_size = u32::try_from(name.len() + 1).map_err(io::Error::other)?;
    let fields = [inode, mode, 0, 0, 1, modified, size, 0, 0, 0, 0, name_size, 0];
    let fields = fields.map(|field| format!("{field:08x}")).concat();
    output.write_all(&[b"070701", fields.as_bytes(), name, b"\0"].concat())?;
    pad(output, HEADER_SIZE + u64::from(name_size))
}

fn write_record(
    output: &mut impl Write,
    path: &Path,
    entry: &Entry,
    inode: u32,
    buffer: &mut [u8],
) -> Result<(), Error> {
    let size = u32::try_from(entry.content.size())
        .map_err(|_| Error::unsupported(path, "it is 4 GiB or more"))?;
    let file_type = match entry.content {
        Content::Directory => 0o04_0000,
        Content::Link(_) => 0o12_0000,
        Content::HostFile { .. } | Content::Bytes(_) => 0o10_0000,
    };
    let fields = [inode, file_type | entry.permissions, entry.modified, size];
    write_header(output, path.as_os_str().as_bytes(), fields).map_err(Error::Write)?;
    match &entry.content {
        Content::Directory => {}
        Content::Link(target) => {
            output.write_all(target.as_os_str().as_bytes()).map_err(Error::Write)?
        }
        Content::Bytes(bytes) => output.write_all(bytes).map_err(Error::Write)?,
        Content::HostFile { path, size } => copy_file(path, *size as usize, output, buffer)?,
    }
    pad(output, size.into()).map_err(Error::Write)
}

fn copy_file(
    path: &Path,
    mut remaining: usize,
    output: &mut impl Write,
    buffer: &mut [u8],
) -> Result<(), Error> {
    let mut file = File::open(path).map_err(Error::reading(path))?;
    while remaining > 0 {
        let len = remaining.min(buffer.len());
        file.read_exact(&mut buffer[..len]).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => {
                Error::unsupported(path, "it shrank while it was being packed")
            }
            _ => Error::reading(path)(error),
        })?;
        output.write_all(&buffer[..len]).map_err(Error::Write)?;
        remaining -= len;
    }
    Ok(())
}
