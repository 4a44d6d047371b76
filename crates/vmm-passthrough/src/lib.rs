//! A microVM monitor that can hand the real performance counters to its guest.
//!
//! ```no_run
//! use vmm_passthrough::{Command, Config};
//! use vpmu_core::Request;
//!
//! // First, because a guest that runs a command boots this very program as its init.
//! vmm_passthrough::serve_as_guest_init();
//!
//! let mut config = Config::default();
//! config.pmu = Some(Request::Passthrough);
//! config.command = Some(Command::new("perf", ["stat", "perf", "--version"]));
//! let ending = vmm_passthrough::run(&config, |notice| eprintln!("{notice}"))?;
//! println!("{ending:?}");
//! # Ok::<(), vmm_passthrough::Error>(())
//! ```
//!
//! To add passthrough to another VMM, use [`vpmu_core`] alone.

pub use agent::{describe_this_guest, joules_of_this_guest, serve_as_guest_init};
pub use observe::{Delegation, Energy, Profile, Tracer};
pub use vmm::{
    Command, Config, Diagnosis, Disk, Ending, Hypervisor, Net, Restore, Seccomp, Serial, run,
};
pub use vmm_error::Error;
