//! Opens a `perf.data`, whole or not, in either of its forms.
//!
//! The file comes from a guest. The parser believes any size that it is told, and needs the sections
//! that perf writes only as it ends. So it is shown a view with none of those, and only sound records.
//! See `tools/perf/Documentation/perf.data-file-format.txt`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;

use linux_perf_data::PerfFileReader;

use crate::format;

const MAGIC: [u8; 8] = *b"PERFILE2";

/// Offsets in the header. A section is an offset and a size.
const OWN_SIZE: u64 = 8;
const ATTRIBUTE_SIZE: u64 = 16;
const ATTRIBUTES: u64 = 24;
const DATA: u64 = 40;
const EVENT_TYPES: u64 = 56;
const FEATURES: u64 = 72;
const HEADER_SIZE: u64 = 104;
const PIPE_HEADER_SIZE: u64 = 16;
const SECTION_SIZE: u64 = 16;

const MAX_EVENTS: u64 = 256;
const MAX_IDS_SIZE: u64 = 1 << 20;

const RECORD_HEADER_SIZE: u16 = 8;
const MMAP2: u32 = 10;
const AUXTRACE: u32 = 71;
const FEATURE: u32 = 80;
const COMPRESSED: [u32; 2] = [81, 83];

/// `None` unless it is one.
pub fn open(path: &Path) -> Option<File> {
    let (file, mut magic) = (format::open(path).ok()?, [0; MAGIC.len()]);
    (file.read_exact_at(&mut magic, 0).is_ok() && magic == MAGIC).then_some(file)
}

pub struct View {
    file: File,
    /// Bytes that read otherwise.
    patches: BTreeMap<u64, u8>,
    position: u64,
    end: u64,
}

impl Read for View {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let left = usize::try_from(self.end.saturating_sub(self.position)).unwrap_or(usize::MAX);
        let wanted = buffer.len().min(left);
        let length = self.file.read_at(&mut buffer[..wanted], self.position)?;
        for (&offset, &byte) in self.patches.range(self.position..self.position + length as u64) {
            buffer[usize::try_from(offset - self.position).expect("it is within the buffer")] =
                byte;
        }
        self.position += length as u64;
        Ok(length)
    }
}

impl Seek for View {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.file.seek(SeekFrom::Start(self.position))?;
        self.position = self.file.seek(to)?;
        Ok(self.position)
    }
}

impl View {
    fn word(&self, offset: u64) -> io::Result<u64> {
        let mut word = [0; size_of::<u64>()];
        self.file.read_exact_at(&mut word, offset).map(|()| u64::from_le_bytes(word))
    }

    fn patch(&mut self, offset: u64, word: u64) {
        self.patches.extend((offset..).zip(word.to_le_bytes()));
    }

    /// Returns where the sound records end.
    fn check_records(&mut self, start: u64, end: u64) -> io::Result<u64> {
        const HAS_BUILD_ID: u16 = 1 << 14;
        const BUILD_ID_LENGTH: usize = 32;
        const MAX_BUILD_ID: u8 = 20;

        let mut file = BufReader::new(self.file.try_clone()?);
        let (mut position, mut body) = (file.seek(SeekFrom::Start(start))?, Vec::new());
        let mut header = [0; RECORD_HEADER_SIZE as usize];
        while position < end && file.read_exact(&mut header).is_ok() {
            let [a, b, c, d, e, f, g, h] = header;
            let (kind, flags) = (u32::from_le_bytes([a, b, c, d]), u16::from_le_bytes([e, f]));
            let size = u16::from_le_bytes([g, h]);
            let Some(body_size) = size.checked_sub(RECORD_HEADER_SIZE) else { break };
            body.resize(body_size.into(), 0);
            if position + u64::from(size) > end || file.read_exact(&mut body).is_err() {
                break;
            }
            match kind {
                MMAP2
                    if flags & HAS_BUILD_ID != 0
                        && body.get(BUILD_ID_LENGTH) > Some(&MAX_BUILD_ID) =>
                {
                    break;
                }
                AUXTRACE => return Err(io::Error::other("it holds a hardware trace")),
                _ if COMPRESSED.contains(&kind) => {
                    return Err(io::Error::other("it is compressed"));
                }
                // Feature 0 is reserved, and passed over.
                FEATURE if body.len() >= size_of::<u64>() => {
                    self.patch(position + u64::from(RECORD_HEADER_SIZE), 0)
                }
                _ => {}
            }
            position += u64::from(size);
        }
        Ok(position)
    }

    /// The parser looks for the events' IDs in a late section, or else in one that perf has stopped
    /// writing. That had the layout which the attributes have.
    fn show_attributes_as_event_types(&mut self) -> io::Result<()> {
        let (entry_size, start, size) =
            (self.word(ATTRIBUTE_SIZE)?, self.word(ATTRIBUTES)?, self.word(ATTRIBUTES + 8)?);
        let has_few_ids = |index| {
            self.word(start + entry_size * index - 8).is_ok_and(|size| size <= MAX_IDS_SIZE)
        };
        if !(SECTION_SIZE + 1..=size).contains(&entry_size)
            || start.saturating_add(size) > self.end
            || size / entry_size > MAX_EVENTS
            || !(1..=size / entry_size).all(has_few_ids)
        {
            return Err(io::Error::other("its header is damaged"));
        }
        self.patch(ATTRIBUTE_SIZE, entry_size - SECTION_SIZE);
        self.patch(EVENT_TYPES, start);
        self.patch(EVENT_TYPES + 8, size);
        Ok(())
    }
}

pub type Reader = PerfFileReader<BufReader<View>>;

/// Returns whether it is cut short too.
pub fn parse(file: File) -> io::Result<(Reader, bool)> {
    let length = file.metadata()?.len();
    let mut view = View { file, patches: BTreeMap::new(), position: 0, end: length };
    if view.word(OWN_SIZE)? == PIPE_HEADER_SIZE {
        view.end = view.check_records(PIPE_HEADER_SIZE, length)?;
        let is_truncated = view.end < length;
        return Ok((
            Reader::parse_pipe(BufReader::new(view)).map_err(io::Error::other)?,
            is_truncated,
        ));
    }

    view.show_attributes_as_event_types()?;
    (FEATURES..HEADER_SIZE).step_by(size_of::<u64>()).for_each(|offset| view.patch(offset, 0));
    let (start, size) = (view.word(DATA)?, view.word(DATA + 8)?);
    let stated_end = if size == 0 { u64::MAX } else { start.saturating_add(size) };
    let end = view.check_records(start, stated_end)?;
    view.patch(DATA + 8, end - start);
    Ok((Reader::parse_file(BufReader::new(view)).map_err(io::Error::other)?, end < stated_end))
}
