//! The recording side, which the VMM drives.

mod exits;
mod guest_stack;
mod recorder;
mod sampler;

pub use exits::ExitTracepoint;
pub use guest_stack::Registers;
pub use recorder::Recorder;
pub use sampler::{Method, ThreadSampler};
