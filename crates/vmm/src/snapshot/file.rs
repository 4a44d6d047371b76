//! The file of a snapshot. docs/snapshots.md describes its format.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, ErrorKind, Read, Write};
use std::path::Path;

use crc32fast::Hasher;
use tempfile::NamedTempFile;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};

const NAME: &str = "vm.snapshot";
const MAGIC: [u8; 8] = *b"VMMPTSNP";
const FORMAT_VERSION: u32 = 2;

const MAX_STATE_SIZE: u32 = 64 << 20;
const CHUNK_SIZE: usize = 64 << 10;
const END_OF_MEMORY: u64 = u64::MAX;

/// Keeps a checksum of all that passes through.
struct Summed<T> {
    inner: T,
    sum: Hasher,
}

impl<W: Write> Summed<W> {
    fn put(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.sum.update(bytes);
        self.inner.write_all(bytes)
    }

    fn put_sized(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.put(&u32::try_from(bytes.len()).map_err(io::Error::other)?.to_le_bytes())?;
        self.put(bytes)
    }

    fn put_checksum(&mut self) -> io::Result<()> {
        self.put(&self.sum.clone().finalize().to_le_bytes())
    }
}

fn damaged(how: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("it is damaged: {how}"))
}

impl<R: Read> Summed<R> {
    fn fill(&mut self, bytes: &mut [u8]) -> io::Result<()> {
        self.inner.read_exact(bytes).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => damaged("it ends early"),
            _ => error,
        })?;
        self.sum.update(bytes);
        Ok(())
    }

    fn get<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn get_sized(&mut self, bytes: &mut Vec<u8>, limit: usize) -> io::Result<()> {
        let size = u32::from_le_bytes(self.get()?) as usize;
        if size > limit {
            return Err(damaged("a length is impossible"));
        }
        bytes.resize(size, 0);
        self.fill(bytes)
    }

    fn verify(&mut self, part: &str) -> io::Result<()> {
        if self.sum.clone().finalize().to_le_bytes() == self.get()? {
            Ok(())
        } else {
            Err(damaged(&format!("the checksum of its {part} is wrong")))
        }
    }
}

/// The new snapshot replaces an older one only once it is whole, and on the disk.
pub fn save(folder: &Path, state: &[u8], memory: &GuestMemoryMmap) -> io::Result<()> {
    fs::create_dir_all(folder.components().as_path())?;
    let file = NamedTempFile::with_prefix_in(format!(".{NAME}."), folder)?;
    encode(BufWriter::new(file.as_file()), state, memory)?;
    file.as_file().sync_all()?;
    file.persist(folder.join(NAME))?;
    File::open(folder)?.sync_all()
}

fn encode(output: impl Write, state: &[u8], memory: &GuestMemoryMmap) -> io::Result<()> {
    let mut output = Summed { inner: output, sum: Hasher::new() };
    output.put(&MAGIC)?;
    output.put(&FORMAT_VERSION.to_le_bytes())?;
    output.put_sized(state)?;
    output.put_checksum()?;

    let (mut buffer, zeroes) = (vec![0; CHUNK_SIZE], vec![0; CHUNK_SIZE]);
    for region in memory.iter() {
        for address in (region.start_addr().0..=region.last_addr().0).step_by(CHUNK_SIZE) {
            let length =
                memory.read(&mut buffer, GuestAddress(address)).map_err(io::Error::other)?;
            if buffer[..length] != zeroes[..length] {
                output.put(&address.to_le_bytes())?;
                output.put_sized(&buffer[..length])?;
            }
        }
    }
    output.put(&END_OF_MEMORY.to_le_bytes())?;
    output.put_checksum()?;
    output.inner.flush()
}

/// A snapshot whose state has been read, and whose memory has not.
pub struct Memory<R> {
    pub version: u32,
    input: Summed<R>,
}

pub fn open(folder: &Path) -> io::Result<(Vec<u8>, Memory<impl Read + use<>>)> {
    let path = folder.join(NAME);
    // Opening a pipe would wait for ever.
    if !fs::metadata(&path)?.is_file() {
        return Err(io::Error::other(format!("its {NAME} is not a regular file")));
    }
    decode(BufReader::new(File::open(path)?))
}

fn decode<R: Read>(input: R) -> io::Result<(Vec<u8>, Memory<R>)> {
    let mut input = Summed { inner: input, sum: Hasher::new() };
    if input.get()? != MAGIC {
        return Err(damaged("it does not begin as a snapshot does"));
    }
    let version = u32::from_le_bytes(input.get()?);
    if !(1..=FORMAT_VERSION).contains(&version) {
        return Err(io::Error::other(format!(
            "it has format version {version} and this release reads up to {FORMAT_VERSION}, so it is newer or damaged"
        )));
    }
    let mut state = Vec::new();
    input.get_sized(&mut state, MAX_STATE_SIZE as usize)?;
    input.verify("state")?;
    Ok((state, Memory { version, input }))
}

impl<R: Read> Memory<R> {
    /// The memory must be all zeroes, and is of no use if this fails.
    pub fn load_into(self, memory: &GuestMemoryMmap) -> io::Result<()> {
        let (mut input, mut chunk) = (self.input, Vec::new());
        loop {
            let address = u64::from_le_bytes(input.get()?);
            if address == END_OF_MEMORY {
                break;
            }
            input.get_sized(&mut chunk, CHUNK_SIZE)?;
            memory
                .write_slice(&chunk, GuestAddress(address))
                .map_err(|_| damaged("an address is outside the guest"))?;
        }
        input.verify("memory")?;
        if input.inner.read(&mut [0])? == 0 {
            Ok(())
        } else {
            Err(damaged("it goes on past its end"))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HIGH: GuestAddress = GuestAddress(1 << 32);

    fn blank_memory() -> GuestMemoryMmap {
        GuestMemoryMmap::from_ranges(&[(GuestAddress(0), 3 * CHUNK_SIZE), (HIGH, 4096)]).unwrap()
    }

    fn sample() -> Vec<u8> {
        let (memory, mut bytes) = (blank_memory(), Vec::new());
        memory.write_obj(0xfeed_u16, HIGH).unwrap();
        encode(&mut bytes, b"state", &memory).unwrap();
        bytes
    }

    fn read_back(bytes: &[u8]) -> io::Result<(Vec<u8>, u16)> {
        let ((state, saved), memory) = (decode(bytes)?, blank_memory());
        saved.load_into(&memory)?;
        Ok((state, memory.read_obj(HIGH).unwrap()))
    }

    #[test]
    fn file_has_this_layout_and_leaves_zeroes_out() {
        let bytes = sample();
        assert!(bytes.starts_with(b"VMMPTSNP\x02\0\0\0\x05\0\0\0state"));
        assert_eq!(bytes[25..39], *b"\0\0\0\0\x01\0\0\0\0\x10\0\0\xed\xfe");
        assert_eq!(bytes.len(), 25 + 12 + 4096 + 12);
        assert_eq!(read_back(&bytes).unwrap(), (b"state".to_vec(), 0xfeed));
    }

    #[test]
    fn every_changed_byte_and_every_change_of_length_is_noticed() {
        let bytes = sample();
        for index in 0..bytes.len() {
            let mut changed = bytes.clone();
            changed[index] ^= 0x10;
            assert!(read_back(&changed).is_err() && read_back(&bytes[..index]).is_err(), "{index}");
        }
        assert!(read_back(&[&bytes[..], &[0]].concat()).is_err());
    }
}
