//! Which of a guest's processes ran when, and what it had mapped.
//!
//! An agent in the guest gathers updates, and the host follows them. Without an agent the host has
//! only the guest's page tables to go by. This is a part of vmm-passthrough, and may change with it.

#![doc(hidden)]

pub mod byte_path;
mod jit_maps;
mod paging;
mod processes;
mod procfs;
mod timeline;
mod update;
mod watcher;

pub use paging::Paging;
pub use processes::{Process, Processes};
pub use procfs::executable_mappings;
pub use timeline::Timeline;
pub use update::{Clocks, Event, Mapping, Update};
pub use watcher::{Watcher, host_time};
