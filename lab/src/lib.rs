//! Emulated Intel and AMD machines that run a real Linux host, with or without the shim.
//!
//! ```no_run
//! use lab::{Config, Machine};
//!
//! let mut machine = Machine::boot(&Config::default())?;
//! let output = machine.output("vmm-passthrough --pmu-passthrough -- perf stat perf --version")?;
//! assert_eq!(output.status, 0);
//! # anyhow::Ok(())
//! ```

pub mod build;
mod config;
mod console;
mod copy_out;
mod emulator;
mod host_kernel;
mod machine;
mod profile;
mod root_image;
mod this_machine;

pub use config::{Config, MAX_CPUS, Vendor};
pub use copy_out::{MAX_COPY_OUT_MIB, copy_out_name};
pub use machine::{Machine, Output};
pub use profile::Profile;
pub use this_machine::ThisMachine;
