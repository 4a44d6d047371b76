//! Fetches and builds what the lab runs.

mod bootstrap;
mod cache;
mod debian_kernel;
mod emulators;
mod kernel;
mod kernel_source;
mod prebuilt_host;
mod programs;
mod readers;
mod selftests;
mod shim;
mod software;
mod step;
mod toolchain;
mod translator;
mod tree;

use std::path::Path;

pub use bootstrap::{bootstrap, debian_root_disk, debian_system, require_bootstrap_tools};
pub use cache::cache_folder;
pub use debian_kernel::{cloud_kernel, unpacked_cloud_kernel};
pub(crate) use emulators::{BOCHS, QEMU};
pub use kernel::{Kernel, Lending};
pub use kernel_source::Series;
pub use prebuilt_host::{PREBUILT_ARGUMENTS, offer_kernel_to_vmm, prebuilt_host};
pub(crate) use programs::pmu_model;
pub use programs::{
    HostPrograms, Programs, cargo, cargo_for_embedding_example, guest_programs, profiled_programs,
    workloads,
};
pub use readers::{bolt, pprof};
pub use selftests::kvm_selftests;
pub use shim::{GUEST_MODULE, SHIM_OVERRIDE, lint_shim, shim_modules};

pub use software::{Software, busybox, perf};
pub use step::{Step, capture};
pub use toolchain::Toolchain;
pub use translator::valgrind;
pub(crate) use translator::{offer_translator_to_vmm, translator};
pub(crate) use tree::Tree;

/// The root of the checkout.
pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("this crate is in the checkout")
}
