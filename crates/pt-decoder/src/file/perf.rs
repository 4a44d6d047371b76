//! Finds the traces among the records of a `perf.data`.

use std::collections::BTreeMap;

use perf_data::{Fields, Input, Reader, kind};

use super::aux_stream::AuxStream;
use super::merge::Merge;
use super::setup::Setup;
use super::{Error, Sink, Source, Summary};
use crate::Kind;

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

impl From<perf_data::Error> for Halt {
    fn from(error: perf_data::Error) -> Self {
        match error {
            perf_data::Error::Damaged(reason) => Self::Damage(reason),
            perf_data::Error::Read(error) => Self::Failure(Error::Read(error)),
        }
    }
}

/// Reads what follows the magic number.
pub fn read(input: Input, sink: Option<Sink>) -> Result<Summary, Error> {
    let mut reader = Reader::new(input);
    let mut trace = Trace {
        merge: Merge::new(MERGE_WINDOW, sink),
        setup: Setup::default(),
        streams: BTreeMap::new(),
        summary: Summary::default(),
    };
    match trace.read_records(&mut reader) {
        Ok(()) => {}
        Err(Halt::Damage(reason)) => trace.summary.damage = Some((reader.offset(), reason)),
        Err(Halt::Failure(error)) => return Err(error),
    }
    trace.finish()
}

struct Trace<'a> {
    merge: Merge<'a>,
    setup: Setup,
    streams: BTreeMap<Source, AuxStream>,
    summary: Summary,
}

impl Trace<'_> {
    fn read_records(&mut self, reader: &mut Reader) -> Result<(), Halt> {
        reader.read_header()?;
        while let Some(record) = reader.next_record()? {
            match record.kind {
                kind::HEADER_ATTR => self.setup.add_event(record.body),
                kind::AUXTRACE_INFO => self.setup.add_auxtrace_info(record.body),
                kind::AUX => self.note_loss(record.body)?,
                kind::AUXTRACE => self.read_chunk(Fields(&Vec::from(record.body.0)), reader)?,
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

    fn read_chunk(&mut self, record: Fields, reader: &mut Reader) -> Result<(), Halt> {
        let (offset, reference) = (record.u64(8), record.u64(16));
        let (tid, cpu) = (record.u32(28), record.u32(32));
        if self.setup.is_other_hardware() {
            return Err(Error::NoPtData.into());
        }
        let source = if cpu == u32::MAX { Source::Thread(tid) } else { Source::Cpu(cpu) };
        let stream = stream(&mut self.streams, &self.setup, source)?;
        let merge = &mut self.merge;
        let continues = stream.start_chunk(offset, reference, &mut |run| merge.push(source, run));
        self.summary.gaps += u64::from(!continues);
        while let Some(bytes) = reader.next_payload()? {
            stream.feed(bytes, &mut |run| merge.push(source, run));
            merge.check()?;
        }
        Ok(())
    }

    fn finish(self) -> Result<Summary, Error> {
        let Self { mut merge, setup, mut streams, mut summary } = self;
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
    if streams.len() == MOST_STREAMS && !streams.contains_key(&source) {
        return Err(Halt::Damage("it has more than 16,384 streams"));
    }
    Ok(streams.entry(source).or_insert_with(|| AuxStream::new(setup.clocks())))
}
