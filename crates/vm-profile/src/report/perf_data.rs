//! The kernel's records in a guest's `perf.data`, in the order of their times.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use byteorder::LittleEndian;
use linux_perf_event_reader::{
    Endianness, PerfEventAttr, RawData, RawEventRecord, RecordParseInfo, RecordType, get_record_id,
};
use perf_data::{Error, Fields, Input, MAGIC, Reader, Record, kind};

use crate::format;

/// Returns `None` unless the file is a `perf.data`.
pub fn open(path: &Path) -> Option<File> {
    let (file, mut magic) = (format::open(path).ok()?, [0; MAGIC.len()]);
    (file.read_exact_at(&mut magic, 0).is_ok() && magic == MAGIC).then_some(file)
}

#[derive(Default)]
pub struct Events {
    pub attrs: Vec<PerfEventAttr>,
    formats: Vec<RecordParseInfo>,
    index_of_id: HashMap<u64, usize>,
}

impl Events {
    fn add(&mut self, body: Fields) -> io::Result<()> {
        let (attr, size) = PerfEventAttr::parse::<_, LittleEndian>(body.0)?;
        let ids = body
            .0
            .get(size.try_into().map_err(io::Error::other)?..)
            .unwrap_or_default()
            .as_chunks()
            .0;
        self.index_of_id.extend(ids.iter().map(|&id| (u64::from_le_bytes(id), self.attrs.len())));
        self.formats.push(RecordParseInfo::new(&attr, Endianness::LittleEndian));
        self.attrs.push(attr);
        Ok(())
    }

    /// Returns the index of the record's event too. Perf keeps the ID in one place for all events.
    fn interpret<'a>(
        &self,
        kind: u32,
        misc: u16,
        body: &'a [u8],
    ) -> Option<(usize, RawEventRecord<'a>)> {
        let (kind, data) = (RecordType(kind), RawData::Single(body));
        let id = get_record_id::<LittleEndian>(kind, data, &self.formats.first()?.id_parse_info);
        let index = id.and_then(|id| self.index_of_id.get(&id).copied()).unwrap_or(0);
        Some((index, RawEventRecord::new(kind, misc, data, self.formats[index])))
    }
}

/// The parser of records would panic on a build ID that is longer than its field.
fn has_impossible_build_id(record: &Record) -> bool {
    const HAS_BUILD_ID: u16 = 1 << 14;
    const LENGTH_OFFSET: usize = 32;
    record.kind == kind::MMAP2
        && record.misc & HAS_BUILD_ID != 0
        && record.body.0.get(LENGTH_OFFSET) > Some(&20)
}

/// Gives `visit` each record with the index of its event. Returns the events, and whether the file
/// is cut short.
pub fn read(
    file: &File,
    mut visit: impl FnMut(&Events, usize, RawEventRecord),
) -> io::Result<(Events, bool)> {
    let mut stream = file;
    let mut input = Input::new(&mut stream);
    input.skip(MAGIC.len() as u64)?;
    let mut reader = Reader::new(input);
    let read_at = |offset, size| {
        let mut bytes = vec![0; size];
        file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
    };
    reader.read_header().and_then(|()| reader.find_events(read_at)).map_err(io::Error::other)?;

    // Perf empties each CPU's ring once in a round. So when a round ends, nothing can follow that is
    // older than the newest record of the round before.
    let (mut events, mut waiting) = (Events::default(), BTreeMap::new());
    let mut release = |events: &Events, records: BTreeMap<_, (u32, u16, Vec<u8>)>| {
        let interpreted =
            records.values().filter_map(|(kind, misc, body)| events.interpret(*kind, *misc, body));
        interpreted.for_each(|(index, record)| visit(events, index, record));
    };
    let (mut settled_until, mut serial) = (None, 0_u64);
    let is_truncated = loop {
        let record = match reader.next_record() {
            Ok(Some(record)) if !has_impossible_build_id(&record) => record,
            Ok(None) => break false,
            Ok(Some(_)) | Err(Error::Damaged(_)) => break true,
            Err(Error::Read(error)) => return Err(error),
        };
        match record.kind {
            kind::HEADER_ATTR => events.add(record.body)?,
            kind::AUXTRACE => return Err(io::Error::other("it holds a hardware trace")),
            kind::COMPRESSED | kind::COMPRESSED2 => {
                return Err(io::Error::other("it is compressed"));
            }
            kind::FINISHED_ROUND => {
                let newer = waiting.split_off(&(settled_until, u64::MAX));
                release(&events, std::mem::replace(&mut waiting, newer));
                settled_until =
                    waiting.last_key_value().map_or(settled_until, |((time, _), _)| *time);
            }
            ..kind::HEADER_ATTR => {
                let time = events
                    .interpret(record.kind, record.misc, record.body.0)
                    .and_then(|(_, raw)| raw.timestamp());
                serial += 1;
                waiting.insert((time, serial), (record.kind, record.misc, record.body.0.to_vec()));
            }
            _ => {}
        }
    };
    release(&events, waiting);
    Ok((events, is_truncated))
}
