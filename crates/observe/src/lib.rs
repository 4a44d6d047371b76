//! Profiles and energy of a running VM.
//!
//! The VMM describes its VM as a [`Target`], and its vCPU loop calls a [`VcpuObserver`]. All else
//! runs on the VMM's main thread. This crate is internal to vmm-passthrough.

#![expect(missing_docs, reason = "an item whose name says it all has no comment")]

mod config;
mod descriptors;
mod energy;
mod perf_command;
mod pinned;
mod profile;
mod target;

pub use self::config::{Delegation, Energy, Profile, Tracer};
pub use self::energy::{Meter, joules};
pub use self::perf_command::{is_perf_record, wants_branch_records};
pub use self::pinned::pinned_counters;
pub use self::profile::{Profiler, TranslatedSampler, read_msr};
pub use self::target::{Target, TranslatedTarget, VcpuObserver};
