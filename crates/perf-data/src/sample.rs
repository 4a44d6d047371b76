//! The fields of a sample, in the order of `PERF_RECORD_SAMPLE` in `linux/perf_event.h`.
//!
//! The linux-perf-event-reader crate hides a sample's counts and branches, which perf weighs and
//! unwinds by.

use crate::event::{Event, field::*};
use crate::input::Fields;

const FORMAT_TIMES: u64 = 3;
const FORMAT_ID: u64 = 1 << 2;
const FORMAT_GROUP: u64 = 1 << 3;
const FORMAT_LOST: u64 = 1 << 4;

const BRANCH_CALL_STACK: u64 = 1 << 11;
const BRANCH_HW_INDEX: u64 = 1 << 17;
const BRANCH_COUNTERS: u64 = 1 << 19;
const BRANCH_SIZE: usize = 24;

/// The words of a call chain from here on only mark its parts.
const CONTEXT_MAX: u64 = 4095_u64.wrapping_neg();
/// A cookie follows this mark, in place of the callers in user mode.
const CONTEXT_USER_DEFERRED: u64 = 640_u64.wrapping_neg();

/// What `--call-graph dwarf` keeps of user mode.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "they are the registers of those names")]
pub struct UserStack<'a> {
    pub ip: u64,
    pub sp: u64,
    pub bp: u64,
    /// The memory from `sp` on.
    pub bytes: &'a [u8],
}

/// What a profile needs of a sample.
#[derive(Default)]
pub struct Sample<'a> {
    /// The instruction that was interrupted.
    pub ip: Option<u64>,
    /// The process.
    pub pid: u32,
    /// The thread.
    pub tid: u32,
    /// How many events it stands for.
    pub period: Option<u64>,
    /// With `:S`, the ID and the count so far of each event in the group.
    pub counts: Vec<(u64, u64)>,
    /// With `--call-graph dwarf`.
    pub user_stack: Option<UserStack<'a>>,
    chain: &'a [u8],
    calls: &'a [u8],
}

fn take_counts(format: u64, body: &mut Fields) -> Option<Vec<(u64, u64)>> {
    let size_of = |parts: u64| 8 * u64::from((format & parts).count_ones());
    // The times follow the first word, which is the size of a group or else the only count.
    let first = body.take_u64()?;
    body.take(size_of(FORMAT_TIMES))?;
    let is_group = format & FORMAT_GROUP != 0;
    let take_one = |_| {
        let count = if is_group { body.take_u64()? } else { first };
        let id = Fields(body.take(size_of(FORMAT_ID))?).u64(0);
        body.take(size_of(FORMAT_LOST)).map(|_| (id, count))
    };
    (0..if is_group { first } else { 1 }).map(take_one).collect()
}

impl<'a> Sample<'a> {
    /// Returns `None` if the record is too short for its event's fields.
    pub fn parse(event: &Event, mut body: Fields<'a>) -> Option<Self> {
        let has = |field: u64| event.fields & field != 0;
        let mut words = |fields: u64| {
            body.take(8 * u64::from((event.fields & fields).count_ones())).map(Fields)
        };
        words(IDENTIFIER)?;
        let (ip, task) = (words(IP)?.u64(0), words(TID)?);
        words(TIME | ADDR | ID | STREAM_ID | CPU)?;
        let mut sample = Self {
            ip: has(IP).then_some(ip),
            pid: task.u32(0),
            tid: task.u32(4),
            period: has(PERIOD).then_some(words(PERIOD)?.u64(0)),
            ..Self::default()
        };
        if has(READ) {
            sample.counts = take_counts(event.read_format, &mut body)?;
        }
        if has(CALLCHAIN) {
            let depth = body.take_u64()?;
            sample.chain = body.take(depth.checked_mul(8)?)?;
        }
        if has(RAW) {
            let size = body.take_u32()?;
            body.take(size.into())?;
        }
        if has(BRANCH_STACK) {
            let (count, has) = (body.take_u64()?, |kind| u64::from(event.branch_kinds & kind != 0));
            body.take(8 * has(BRANCH_HW_INDEX))?;
            let branches = body.take(count.checked_mul(BRANCH_SIZE as u64)?)?;
            body.take(8 * count * has(BRANCH_COUNTERS))?;
            if has(BRANCH_CALL_STACK) != 0 {
                sample.calls = branches;
            }
        }
        // A kernel thread has no registers of user mode.
        if has(REGS_USER) && body.take_u64()? != 0 {
            let present = event.user_registers;
            let values = Fields(body.take(8 * u64::from(present.count_ones()))?);
            let register = |number: u32| {
                let before = (present & ((1 << number) - 1)).count_ones() as usize;
                (present >> number & 1 != 0).then(|| values.u64(8 * before))
            };
            let size = if has(STACK_USER) { body.take_u64()? } else { 0 };
            if let (1.., [Some(bp), Some(sp), Some(ip)]) = (size, [6, 7, 8].map(register)) {
                let mut room = Fields(body.take(size)?);
                sample.user_stack =
                    Some(UserStack { ip, sp, bp, bytes: room.take(body.take_u64()?)? });
            }
        }
        Some(sample)
    }

    /// The addresses of the call chain, from the innermost.
    pub fn chain(&self) -> impl Iterator<Item = u64> {
        let words = self.chain.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word));
        words.take_while(|&word| word != CONTEXT_USER_DEFERRED).filter(|&word| word < CONTEXT_MAX)
    }

    /// With `--call-graph lbr`, where each open call came from and went to, from the innermost.
    pub fn calls(&self) -> impl Iterator<Item = [u64; 2]> {
        self.calls.chunks(BRANCH_SIZE).map(|call| [0, 8].map(|offset| Fields(call).u64(offset)))
    }
}
