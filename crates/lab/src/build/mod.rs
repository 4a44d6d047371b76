//! Installs and builds what the lab runs.

mod cache;
mod debian;
mod kernel;
mod packages;
mod programs;
mod selftests;
mod shim;
mod step;

use std::path::Path;

pub use cache::cache_folder;
pub use debian::{bootstrap, cloud_kernel, debian_root_disk, nginx};
pub use kernel::{Kernel, Lending};
pub use packages::{QEMU_FILES, install_packages};
pub use programs::{Programs, cargo, cargo_for_embedding_example, guest_programs};
pub use selftests::kvm_selftests;
pub use shim::{GUEST_MODULE, SHIM_OVERRIDE, lint_shim, shim_modules};
pub use step::{Step, capture};

/// The root of the checkout.
pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("this crate is crates/lab")
}
