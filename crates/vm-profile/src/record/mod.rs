//! The recording side, which the VMM drives.

mod exits;
mod recorder;
mod sampler;

pub use exits::ExitTracepoint;
pub use recorder::Recorder;
pub use sampler::{Method, ThreadSampler};
