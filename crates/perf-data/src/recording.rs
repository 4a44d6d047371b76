//! The kernel's records in a recording's files, in the order of their times.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::header::Header;
use crate::input::{Fields, Input};
use crate::reader::{Error, MAGIC, Reader, Record, kind};

/// The most bytes of records that wait to be put in order. A round of perf's is seldom near this.
const MAX_WAITING: usize = 64 << 20;

/// A record, with what all kinds have in common.
pub struct Timed<'a> {
    /// The record itself.
    pub record: Record<'a>,
    /// An index of [`Header::events`].
    pub event: usize,
    /// By the event's clock.
    pub time: Option<u64>,
}

/// A `perf.data`, which `--threads` and `--kcore` make a folder.
pub struct Recording {
    /// The one with the header comes first.
    paths: Vec<PathBuf>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Waiting {
    time: u64,
    serial: u64,
    event: usize,
    kind: u32,
    misc: u16,
    body: Box<[u8]>,
}

struct Source<'a> {
    reader: Reader<'a>,
    /// Nothing older than this is still to come.
    settled: u64,
    newest: u64,
    newest_of_last_round: u64,
}

impl Recording {
    /// Returns `None` unless that is what the path names.
    pub fn find(path: &Path) -> Option<Self> {
        let main = if path.is_dir() { path.join("data") } else { path.into() };
        let mut magic = [0; MAGIC.len()];
        // Opening a pipe would wait for ever.
        File::open(Some(&main).filter(|main| main.is_file())?)
            .ok()?
            .read_exact_at(&mut magic, 0)
            .ok()?;
        let of_threads = (0_u32..).map(|index| path.join(format!("data.{index}")));
        let paths = [main].into_iter().chain(
            of_threads.take_while(|path| fs::metadata(path).is_ok_and(|file| file.is_file())),
        );
        (magic == MAGIC).then(|| Self { paths: paths.collect() })
    }

    /// The files that hold its records.
    pub fn files(&self) -> &[PathBuf] {
        &self.paths
    }

    /// Gives `visit` the kernel's records, and that of each `AUXTRACE`. Returns the first damage, if
    /// the files are not whole.
    pub fn read(
        &self,
        header: &mut Header,
        mut visit: impl FnMut(&Header, Timed),
    ) -> io::Result<Option<&'static str>> {
        let files = self.paths.iter().map(File::open).collect::<io::Result<Vec<_>>>()?;
        header.read_features(&files[0]);
        let mut streams = Vec::from_iter(&files);
        let mut inputs = streams.iter_mut().map(|stream| Input::new(stream));
        let main = open_main(inputs.next().expect("there is a main file"), &files[0])
            .map_err(io::Error::other)?;
        let source = |reader| Source { reader, settled: 0, newest: 0, newest_of_last_round: 0 };
        let mut sources = Vec::from_iter(
            [main].into_iter().chain(inputs.map(Reader::without_header)).map(source),
        );

        // The file that is furthest behind is read next. With threads, the main one holds little.
        let mut unread = BinaryHeap::from_iter((0..sources.len()).map(|index| Reverse((0, index))));
        let (mut waiting, mut waiting_bytes) = (BinaryHeap::<Reverse<Waiting>>::new(), 0);
        let (mut damage, mut serial) = (None, 0);
        while let Some(Reverse((_, index))) = unread.pop() {
            let source = &mut sources[index];
            match source.reader.next_record() {
                Ok(Some(record)) => {
                    match record.kind {
                        // Perf empties each ring once in a round. So when a round ends, nothing can
                        // follow that is older than the newest record of the round before.
                        kind::FINISHED_ROUND if index == 0 => {
                            source.settled =
                                std::mem::replace(&mut source.newest_of_last_round, source.newest);
                        }
                        kind::AUXTRACE => visit(header, Timed { record, event: 0, time: None }),
                        kind::HEADER_ATTR.. => _ = header.add(&record),
                        _ => match identify(header, record) {
                            Some(Timed {
                                record: Record { kind, misc, body },
                                event,
                                time: Some(time),
                            }) => {
                                source.newest = source.newest.max(time);
                                // A thread's file is that of one ring, and so in order.
                                if index > 0 {
                                    source.settled = source.newest;
                                }
                                (serial, waiting_bytes) = (
                                    serial + 1,
                                    waiting_bytes + size_of::<Waiting>() + body.0.len(),
                                );
                                waiting.push(Reverse(Waiting {
                                    time,
                                    serial,
                                    event,
                                    kind,
                                    misc,
                                    body: body.0.into(),
                                }));
                            }
                            Some(timeless) => visit(header, timeless),
                            None => damage = damage.or(Some("it has records of no event")),
                        },
                    }
                    unread.push(Reverse((source.settled, index)));
                }
                Ok(None) => {}
                Err(Error::Damaged(how)) => damage = damage.or(Some(how)),
                Err(Error::Read(error)) => return Err(error),
            }

            let settled = unread.peek().map_or(u64::MAX, |Reverse((settled, _))| *settled);
            while waiting
                .peek()
                .is_some_and(|oldest| oldest.0.time <= settled || waiting_bytes > MAX_WAITING)
                && let Some(Reverse(Waiting { time, event, kind, misc, body, .. })) = waiting.pop()
            {
                waiting_bytes -= size_of::<Waiting>() + body.len();
                let record = Record { kind, misc, body: Fields(&body) };
                visit(header, Timed { record, event, time: Some(time) });
            }
        }
        Ok(damage)
    }
}

fn open_main<'a>(mut input: Input<'a>, file: &File) -> Result<Reader<'a>, Error> {
    input.skip(MAGIC.len() as u64)?;
    let mut reader = Reader::new(input);
    reader.read_header()?;
    reader.find_events(|offset, size| {
        let mut bytes = vec![0; size];
        file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
    })?;
    Ok(reader)
}

fn identify<'a>(header: &Header, record: Record<'a>) -> Option<Timed<'a>> {
    let id = header.events.first()?.id_in(&record);
    let event = id.and_then(|id| header.event_of_id(id)).unwrap_or(0);
    Some(Timed { time: header.events[event].time_in(&record), record, event })
}
