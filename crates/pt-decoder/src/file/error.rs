//! Why a recording gave nothing.

use std::io;

/// Why a recording could not be decoded.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The input could not be read.
    #[error("cannot read the trace")]
    Read(#[source] io::Error),
    /// The output could not be written.
    #[error("cannot write the output")]
    Write(#[source] io::Error),
    /// The input has no bytes.
    #[error("the trace is empty")]
    Empty,
    /// The input has no point at which decoding can start.
    #[error("found no Intel PT trace: there is no PSB packet to start from")]
    NoPsb,
    /// The input is a `perf.data` of other events.
    #[error("the perf.data holds no Intel PT data")]
    NoPtData,
    /// The input is a `perf.data` that no host with Intel PT writes.
    #[error("the perf.data is big-endian or of the first version, so it holds no Intel PT data")]
    ForeignFormat,
    /// The input is a `perf.data` that breaks off before its first PSB.
    #[error("the perf.data is damaged at byte {offset}, before any Intel PT trace: {reason}")]
    Damaged {
        /// Where reading stopped.
        offset: u64,
        /// What is wrong there.
        reason: &'static str,
    },
}

impl Error {
    /// What to do about it, if anything is known to help.
    pub fn remedy(&self) -> Option<&'static str> {
        match self {
            Self::Read(_) | Self::Write(_) => None,
            Self::Empty | Self::NoPtData | Self::ForeignFormat => {
                Some("record a trace with `perf record -e intel_pt// -- COMMAND`")
            }
            Self::NoPsb => Some(
                "give a perf.data from `perf record -e intel_pt//`, or a raw stream from its start",
            ),
            Self::Damaged { .. } => {
                Some("copy the file again, or record again and let perf finish")
            }
        }
    }
}
