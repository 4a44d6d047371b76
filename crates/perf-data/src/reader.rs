//! The header and the records.

use std::collections::VecDeque;
use std::io;

use crate::compression::{self, Decompressor};
use crate::input::{Fields, Input};

/// The first bytes of a little-endian `perf.data`.
pub const MAGIC: &[u8] = b"PERFILE2";

/// Kinds of record, by their `PERF_RECORD_*` names. Perf's own begin at `HEADER_ATTR`.
#[expect(missing_docs, reason = "perf documents them")]
pub mod kind {
    pub const MMAP: u32 = 1;
    pub const LOST: u32 = 2;
    pub const COMM: u32 = 3;
    pub const EXIT: u32 = 4;
    pub const THROTTLE: u32 = 5;
    pub const FORK: u32 = 7;
    pub const SAMPLE: u32 = 9;
    pub const MMAP2: u32 = 10;
    pub const AUX: u32 = 11;
    pub const LOST_SAMPLES: u32 = 13;
    pub const SWITCH_CPU_WIDE: u32 = 15;
    pub const KSYMBOL: u32 = 17;
    pub const CALLCHAIN_DEFERRED: u32 = 22;
    pub const HEADER_ATTR: u32 = 64;
    pub const HEADER_TRACING_DATA: u32 = 66;
    pub const HEADER_BUILD_ID: u32 = 67;
    pub const FINISHED_ROUND: u32 = 68;
    pub const AUXTRACE_INFO: u32 = 70;
    pub const AUXTRACE: u32 = 71;
    pub const HEADER_FEATURE: u32 = 80;
    pub const COMPRESSED: u32 = 81;
    pub const COMPRESSED2: u32 = 83;
}

const PIPE_HEADER_SIZE: u64 = 16;
const RECORD_HEADER_SIZE: usize = 8;
/// A section is an offset and a size.
const SECTION_SIZE: usize = 16;
/// The most bytes of attributes, and the most of their IDs, that are kept.
const MAX_EVENTS_SIZE: usize = 4 << 20;

/// Why the records cannot be followed to their end.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The input failed.
    #[error(transparent)]
    Read(#[from] io::Error),
    /// The records that came before are sound.
    #[error("{0}")]
    Damaged(&'static str),
}

fn ensure(condition: bool, otherwise: &'static str) -> Result<(), Error> {
    if condition { Ok(()) } else { Err(Error::Damaged(otherwise)) }
}

fn whole(is_complete: bool) -> Result<(), Error> {
    ensure(is_complete, "it is truncated")
}

/// One record.
pub struct Record<'a> {
    /// One of [`kind`], or another of perf's.
    pub kind: u32,
    /// The `PERF_RECORD_MISC_*` flags.
    pub misc: u16,
    /// What follows the record's header.
    pub body: Fields<'a>,
}

/// The events of a file come first, as the `HEADER_ATTR` records that a pipe has: each is a
/// `perf_event_attr` followed by the event's IDs.
///
/// Compressed records come out as they went in, but later than those beside them. So a compressed
/// file gives no `FINISHED_ROUND`.
pub struct Reader<'a> {
    input: Input<'a>,
    events: VecDeque<Vec<u8>>,
    /// The offset, the size and the size of an entry of the attributes.
    attributes: [u64; 3],
    is_pipe: bool,
    /// Perf fills in the size of the data as it exits.
    end: Option<u64>,
    body: Vec<u8>,
    /// The bytes after the last record that its size leaves out.
    payload: u64,
    decompressor: Option<Box<Decompressor>>,
    /// How the input ended, which waits until the decompressor is empty.
    ending: Option<Result<(), Error>>,
}

impl<'a> Reader<'a> {
    /// The input is just past [`MAGIC`]. Call [`read_header`](Self::read_header) next.
    pub fn new(input: Input<'a>) -> Self {
        Self {
            input,
            events: VecDeque::new(),
            attributes: [0; 3],
            is_pipe: false,
            end: None,
            body: Vec::new(),
            payload: 0,
            decompressor: None,
            ending: None,
        }
    }

    /// For the files of `perf record --threads` that hold records and nothing else.
    pub(crate) fn without_header(input: Input<'a>) -> Self {
        Self { is_pipe: true, ..Self::new(input) }
    }

    /// How many bytes have been read.
    pub fn offset(&self) -> u64 {
        self.input.offset()
    }

    /// Reads up to the first record.
    pub fn read_header(&mut self) -> Result<(), Error> {
        whole(self.input.read_into(&mut self.body, 8)?)?;
        self.is_pipe = Fields(&self.body).u64(0) == PIPE_HEADER_SIZE;
        if self.is_pipe {
            return Ok(());
        }
        whole(self.input.read_into(&mut self.body, 5 * 8)?)?;
        let [entry_size, offset, size, data_offset, data_size] =
            std::array::from_fn(|index| Fields(&self.body).u64(8 * index));
        self.attributes = [offset, size, entry_size];
        self.end = (data_size != 0).then(|| data_offset.saturating_add(data_size));

        let start = self.offset();
        let length =
            data_offset.checked_sub(start).ok_or(Error::Damaged("its sections overlap"))?;
        let (mut before_data, kept) = (Vec::new(), length.min(2 * MAX_EVENTS_SIZE as u64));
        whole(self.input.read_into(&mut before_data, kept)? && self.input.skip(length - kept)?)?;
        if offset >= data_offset {
            return Ok(());
        }
        self.find_events(|offset, size| {
            let rest = before_data.get(usize::try_from(offset.checked_sub(start)?).ok()?..)?;
            Some(rest.get(..size)?.into())
        })
    }

    /// `perf inject` can put the events after the data. A caller that can seek may give a way to read
    /// so many bytes at an offset, before it asks for the first record.
    pub fn find_events(
        &mut self,
        read_at: impl Fn(u64, usize) -> Option<Vec<u8>>,
    ) -> Result<(), Error> {
        let [offset, size, entry_size] = self.attributes;
        if self.is_pipe || !self.events.is_empty() {
            return Ok(());
        }
        let read = |offset, size: u64, limit| {
            read_at(offset, size.try_into().ok().filter(|&size| size <= limit)?)
        };
        let entry_size = usize::from(u16::try_from(entry_size).unwrap_or(0));
        ensure(entry_size > SECTION_SIZE, "its event attributes have an impossible size")?;
        let entries =
            read(offset, size, MAX_EVENTS_SIZE).ok_or(Error::Damaged("its sections overlap"))?;
        let mut room_for_ids = MAX_EVENTS_SIZE;
        for (attr, section) in
            entries.chunks_exact(entry_size).map(|entry| entry.split_at(entry_size - SECTION_SIZE))
        {
            let ids = read(Fields(section).u64(0), Fields(section).u64(8), room_for_ids)
                .unwrap_or_default();
            room_for_ids -= ids.len();
            self.events.push_back([attr, &ids].concat());
        }
        Ok(())
    }

    /// Returns `None` after the last record of a whole file.
    pub fn next_record(&mut self) -> Result<Option<Record<'_>>, Error> {
        if let Some(event) = self.events.pop_front() {
            self.body = event;
            return Ok(Some(Record { kind: kind::HEADER_ATTR, misc: 0, body: Fields(&self.body) }));
        }
        loop {
            if let Some(decompressor) = &mut self.decompressor
                && decompressor.next_record(&mut self.body).map_err(Error::Damaged)?
            {
                let (header, body) = (Fields(&self.body), Fields(&self.body[RECORD_HEADER_SIZE..]));
                return Ok(Some(Record { kind: header.u32(0), misc: header.u16(4), body }));
            }
            if let Some(ending) = &mut self.ending {
                std::mem::replace(ending, Ok(()))?;
                let has_remains = self.decompressor.take().is_some_and(|rest| rest.has_remains());
                return ensure(!has_remains, compression::DAMAGED).map(|()| None);
            }
            match self.read_stored_record() {
                Ok(Some((kind::COMPRESSED, _))) => {
                    self.decompressor.get_or_insert_default().push(&self.body)
                }
                Ok(Some((kind::COMPRESSED2, _))) => {
                    let mut body = Fields(&self.body);
                    let bytes = body.take_u64().and_then(|size| body.take(size));
                    self.decompressor
                        .get_or_insert_default()
                        .push(bytes.ok_or(Error::Damaged(compression::DAMAGED))?);
                }
                Ok(Some((kind::FINISHED_ROUND, _))) if self.decompressor.is_some() => {}
                Ok(Some((kind, misc))) => {
                    return Ok(Some(Record { kind, misc, body: Fields(&self.body) }));
                }
                ending => {
                    self.ending = Some(ending.map(drop));
                    self.decompressor.iter_mut().for_each(|decompressor| decompressor.end());
                }
            }
        }
    }

    /// Returns the record's kind and flags, and leaves its body in `self.body`.
    fn read_stored_record(&mut self) -> Result<Option<(u32, u16)>, Error> {
        whole(self.input.skip(std::mem::take(&mut self.payload))?)?;
        if self.end.is_some_and(|end| self.offset() >= end) {
            return Ok(None);
        }
        if !self.input.read_into(&mut self.body, RECORD_HEADER_SIZE as u64)? {
            whole(self.end.is_none() && self.body.is_empty())?;
            return ensure(self.is_pipe, "perf did not finish writing it").map(|()| None);
        }
        let header = Fields(&self.body);
        let (kind, misc, size) = (header.u32(0), header.u16(4), usize::from(header.u16(6)));
        ensure(size >= RECORD_HEADER_SIZE, "a record is shorter than its header")?;
        whole(self.input.read_into(&mut self.body, (size - RECORD_HEADER_SIZE) as u64)?)?;
        let body = Fields(&self.body);
        self.payload = match kind {
            kind::AUXTRACE => body.u64(0),
            kind::HEADER_TRACING_DATA => body.u32(0).into(),
            _ => 0,
        };
        Ok(Some((kind, misc)))
    }

    /// The next piece of the trace that follows an `AUXTRACE` record, or `None` after the last.
    pub fn next_payload(&mut self) -> Result<Option<&[u8]>, Error> {
        if self.payload == 0 {
            return Ok(None);
        }
        let piece = self.input.piece(self.payload)?;
        self.payload -= piece.len() as u64;
        whole(!piece.is_empty()).map(|()| Some(piece))
    }
}
