//! Walks the records of a `perf.data`.

use std::collections::BTreeMap;

use super::aux_stream::AuxStream;
use super::input::{Fields, Input};
use super::merge::Merge;
use super::setup::Setup;
use super::{Error, Sink, Source, Summary};
use crate::Kind;

pub const MAGIC: &[u8] = b"PERFILE2";
const PIPE_HEADER_SIZE: u64 = 16;
const RECORD_HEADER_SIZE: usize = 8;

const RECORD_AUX: u32 = 11;
const RECORD_HEADER_ATTR: u32 = 64;
const RECORD_HEADER_TRACING_DATA: u32 = 66;
const RECORD_AUXTRACE_INFO: u32 = 70;
const RECORD_AUXTRACE: u32 = 71;
const AUX_FLAG_TRUNCATED: u64 = 1;

const MERGE_WINDOW: usize = 1 << 20;
/// Twice the CPUs that Linux supports.
const MOST_STREAMS: usize = 16384;

/// Why the records cannot be followed to their end.
enum Halt {
    /// What came before stands.
    Damage(&'static str),
    Failure(Error),
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Failure(error)
    }
}

fn ensure(condition: bool, otherwise: &'static str) -> Result<(), Halt> {
    if condition { Ok(()) } else { Err(Halt::Damage(otherwise)) }
}

fn whole(complete: bool) -> Result<(), Halt> {
    ensure(complete, "it is truncated")
}

/// Reads what follows the magic number.
pub fn read(input: Input, sink: Option<Sink>) -> Result<Summary, Error> {
    let mut reader = Reader {
        input,
        merge: Merge::new(MERGE_WINDOW, sink),
        setup: Setup::default(),
        streams: BTreeMap::new(),
        summary: Summary::default(),
    };
    match reader.read_all() {
        Ok(()) => {}
        Err(Halt::Damage(reason)) => reader.summary.damage = Some((reader.input.offset(), reason)),
        Err(Halt::Failure(error)) => return Err(error),
    }
    reader.finish()
}

struct Reader<'i, 's> {
    input: Input<'i>,
    merge: Merge<'s>,
    setup: Setup,
    streams: BTreeMap<Source, AuxStream>,
    summary: Summary,
}

impl Reader<'_, '_> {
    fn read_all(&mut self) -> Result<(), Halt> {
        let mut buffer = Vec::new();
        whole(self.input.read_into(&mut buffer, 8)?)?;
        if Fields(&buffer).u64(0) == PIPE_HEADER_SIZE {
            return self.read_records(None);
        }
        whole(self.input.read_into(&mut buffer, 5 * 8)?)?;
        let [attr_size, attrs_offset, attrs_size, data_offset, data_size] =
            std::array::from_fn(|index| Fields(&buffer).u64(8 * index));

        // `perf inject` can put the attributes after the data, which is too late to use them.
        if attrs_offset < data_offset {
            let size = u16::try_from(attr_size).unwrap_or(0);
            ensure(size != 0, "its event attributes have an impossible size")?;
            self.skip_to(attrs_offset)?;
            for _ in 0..attrs_size / attr_size {
                whole(self.input.read_into(&mut buffer, size.into())?)?;
                self.setup.add_event(Fields(&buffer));
            }
        }
        self.skip_to(data_offset)?;
        // perf fills in the size as it exits.
        self.read_records((data_size != 0).then(|| data_offset.saturating_add(data_size)))?;
        ensure(data_size != 0, "perf did not finish writing it")
    }

    fn skip_to(&mut self, offset: u64) -> Result<(), Halt> {
        ensure(offset >= self.input.offset(), "its sections overlap")?;
        whole(self.input.skip(offset - self.input.offset())?)
    }

    fn read_records(&mut self, end: Option<u64>) -> Result<(), Halt> {
        let mut buffer = Vec::new();
        while end.is_none_or(|end| self.input.offset() < end) {
            if !self.input.read_into(&mut buffer, RECORD_HEADER_SIZE)? {
                return whole(end.is_none() && buffer.is_empty());
            }
            let (kind, size) = (Fields(&buffer).u32(0), usize::from(Fields(&buffer).u16(6)));
            ensure(size >= RECORD_HEADER_SIZE, "a record is shorter than its header")?;
            whole(self.input.read_into(&mut buffer, size - RECORD_HEADER_SIZE)?)?;
            let record = Fields(&buffer);
            match kind {
                RECORD_HEADER_ATTR => self.setup.add_event(record),
                RECORD_AUXTRACE_INFO => self.setup.add_auxtrace_info(record),
                RECORD_AUX => self.note_loss(record)?,
                // These two are followed by data that their size leaves out.
                RECORD_AUXTRACE => self.read_chunk(record)?,
                RECORD_HEADER_TRACING_DATA => whole(self.input.skip(record.u32(0).into())?)?,
                _ => {}
            }
        }
        Ok(())
    }

    /// The offsets of chunks run on unbroken when a ring fills, so only this record tells of it.
    fn note_loss(&mut self, record: Fields) -> Result<(), Halt> {
        let (offset, size, flags) = (record.u64(0), record.u64(8), record.u64(16));
        if flags & AUX_FLAG_TRUNCATED == 0 {
            return Ok(());
        }
        self.summary.gaps += 1;
        let sample_id = Fields(record.0.get(24..).unwrap_or_default());
        if let Some(source) = self.setup.source_of(sample_id) {
            stream(&mut self.streams, &self.setup, source)?.expect_loss(offset.wrapping_add(size));
        }
        Ok(())
    }

    fn read_chunk(&mut self, record: Fields) -> Result<(), Halt> {
        let (size, offset, reference) = (record.u64(0), record.u64(8), record.u64(16));
        let (tid, cpu) = (record.u32(28), record.u32(32));
        if self.setup.is_other_hardware() {
            return Err(Error::NoPtData.into());
        }
        let source = if cpu == u32::MAX { Source::Thread(tid) } else { Source::Cpu(cpu) };
        let stream = stream(&mut self.streams, &self.setup, source)?;
        let merge = &mut self.merge;
        let continues = stream.start_chunk(offset, reference, &mut |run| merge.push(source, run));
        self.summary.gaps += u64::from(!continues);
        whole(self.input.stream(size, |bytes| {
            stream.feed(bytes, &mut |run| merge.push(source, run));
            merge.check()
        })?)
    }

    fn finish(self) -> Result<Summary, Error> {
        let Self { mut merge, setup, mut streams, mut summary, .. } = self;
        for (&source, stream) in &mut streams {
            summary.counts += stream.finish(&mut |run| merge.push(source, run));
        }
        match summary.damage {
            Some((offset, reason)) if summary.counts.of(Kind::Psb) == 0 => {
                return Err(Error::Damaged { offset, reason });
            }
            _ if streams.is_empty() => return Err(Error::NoPtData),
            _ => {}
        }
        summary.knows_mtc = setup.clocks().tsc_ctc_numerator != 0;
        summary.snapshots = setup.takes_snapshots();
        merge.finish(&mut summary)?;
        Ok(summary)
    }
}

fn stream<'a>(
    streams: &'a mut BTreeMap<Source, AuxStream>,
    setup: &Setup,
    source: Source,
) -> Result<&'a mut AuxStream, Halt> {
    let has_room = streams.len() < MOST_STREAMS || streams.contains_key(&source);
    ensure(has_room, "it has more than 16,384 streams")?;
    Ok(streams.entry(source).or_insert_with(|| AuxStream::new(setup.clocks())))
}
