//! KVM's modules with the shim in them, built by the shim's own Makefile.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::Result;

use super::cache::{self, Key};
use super::kernel::Kernel;
use super::step::Step;
use super::toolchain::Toolchain;
use super::workspace;

const INPUTS: [&str; 6] =
    ["Makefile", "guest", "patches/6.12/kvm-hooks.patch", "patches/7.x", "src", "uapi"];
const MODULES: [&str; 3] = ["kvm.ko", "kvm-intel.ko", "kvm-amd.ko"];

/// Among the products of [`shim_modules`].
pub const GUEST_MODULE: &str = "vpmu_guest.ko";

/// Names a changed copy of `kernel-shim` to build instead.
pub const SHIM_OVERRIDE: &str = "LAB_SHIM_SOURCE";

fn sources() -> PathBuf {
    env::var_os(SHIM_OVERRIDE).map_or_else(|| workspace().join("kernel-shim"), PathBuf::from)
}

fn build_folder(kernel: &Kernel) -> PathBuf {
    kernel.tree.objects().with_extension("shim")
}

/// The shim's Makefile, given a kernel's source, its headers or objects, and a folder to work in.
pub(super) fn make_in(
    toolchain: &Toolchain,
    source: &Path,
    headers: &Path,
    work: &Path,
) -> Command {
    let mut make = toolchain.make(&sources());
    make.arg(format!("KSRC={}", source.display()))
        .arg(format!("KDIR={}", headers.display()))
        .arg(format!("BUILD={}", work.display()));
    make
}

fn make(kernel: &Kernel, target: &str) -> Command {
    let tree = &kernel.tree;
    let mut make = make_in(&tree.toolchain, &tree.source(), &tree.objects(), &build_folder(kernel));
    make.arg(target);
    make
}

/// Adds all that the shim is built from to a key.
pub(super) fn with_sources(key: Key) -> Result<Key> {
    INPUTS.iter().try_fold(key, |key, input| key.files(&sources().join(input)))
}

/// The folder of the shim's modules for this kernel. A change to the shim rebuilds only these.
pub fn shim_modules(kernel: &Kernel) -> Result<PathBuf> {
    let key = with_sources(kernel.tree.key.clone())?;
    cache::product("shim", &key, |product| {
        let _lock = kernel.tree.bring_up_to_date()?;
        let step = Step::begin("Building KVM with the shim");
        step.run(make(kernel, "modules"))?;
        for module in MODULES {
            fs::copy(build_folder(kernel).join("arch/x86/kvm").join(module), product.join(module))?;
        }
        step.run(make(kernel, "guest"))?;
        fs::copy(
            build_folder(kernel).join("guest").join(GUEST_MODULE),
            product.join(GUEST_MODULE),
        )?;
        step.finish();
        Ok(())
    })
}

/// Runs W=1, sparse and checkpatch on the shim's own files, unless these very files have passed.
pub fn lint_shim(kernel: &Kernel) -> Result<()> {
    let key = with_sources(kernel.tree.key.clone())?;
    cache::product("linted-shim", &key, |_| {
        let _lock = kernel.tree.bring_up_to_date()?;
        let step = Step::begin("Checking the shim with W=1, sparse and checkpatch");
        step.run(make(kernel, "lint"))?;
        step.finish();
        Ok(())
    })
    .map(drop)
}
