//! The user's initramfs and the packed command, laid end to end as Linux allows.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use guest_image::Image;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use super::file::open_regular_file;
use vmm_error::{Context, Error, Result};

/// Linux looks for a further archive at this alignment.
const ARCHIVE_ALIGNMENT: u64 = 4;

pub struct Initramfs<'a> {
    file: Option<(File, u64)>,
    packed: Option<&'a Image>,
}

impl<'a> Initramfs<'a> {
    pub fn new(path: Option<&Path>, packed: Option<&'a Image>) -> Result<Self> {
        let remedy = "--initramfs with a cpio archive, which may be compressed";
        let file = path.map(|path| open_regular_file(path, "initramfs", remedy)).transpose()?;
        Ok(Self { file, packed })
    }

    fn file_size(&self) -> u64 {
        self.file.as_ref().map_or(0, |(_, size)| size.next_multiple_of(ARCHIVE_ALIGNMENT))
    }

    pub fn size(&self) -> u64 {
        self.file_size() + self.packed.map_or(0, Image::archive_size)
    }

    /// The least that the archive takes once unpacked. A compressed file takes more.
    pub fn unpacked_size(&self) -> u64 {
        self.file_size() + self.packed.map_or(0, Image::unpacked_size)
    }

    pub fn load(&mut self, memory: &GuestMemoryMmap, start: u64) -> Result<()> {
        if let Some((file, _)) = &mut self.file {
            io::copy(file, &mut GuestWriter { memory, next: start })
                .cannot("load the initramfs")?;
        }
        let Some(image) = &self.packed else { return Ok(()) };
        image.write_to(GuestWriter { memory, next: start + self.file_size() }).map_err(|error| {
            Error::caused_by(error).try_this("leave that file out of --copy, or make it readable")
        })
    }
}

struct GuestWriter<'a> {
    memory: &'a GuestMemoryMmap,
    next: u64,
}

impl Write for GuestWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.memory.write_slice(bytes, GuestAddress(self.next)).map_err(io::Error::other)?;
        self.next += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
