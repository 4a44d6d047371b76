//! The QEMU on which the VMM runs guests directly on this machine, and what it is compared with.

use std::path::PathBuf;

use anyhow::Result;

use super::cache;
use super::tree::Recipe;

const PROGRAM: &str = "qemu-system-x86_64";

/// Debian 13's own QEMU, which is the lab's AMD machine, is too old for the VMM's plugin.
const TRANSLATOR: Recipe = Recipe {
    name: "translator",
    title: "QEMU, for guests without KVM",
    packages: &["qemu-system-x86"],
    without: &["usr/bin/qemu-system-i386", "usr/bin/qemu-system-x86_64-microvm"],
};

const VALGRIND: Recipe =
    Recipe { name: "valgrind", title: "Valgrind", packages: &["valgrind"], without: &[] };

/// The folder `usr` of Debian's Valgrind.
pub fn valgrind() -> Result<PathBuf> {
    Ok(VALGRIND.fetch()?.join("usr"))
}

/// `qemu-system-x86_64`.
pub fn translator() -> Result<PathBuf> {
    Ok(TRANSLATOR.fetch_backport()?.join("usr/bin").join(PROGRAM))
}

/// Puts it where the VMM looks when `PATH` has none that is new enough.
pub fn offer_translator_to_vmm() -> Result<()> {
    cache::link(PROGRAM, &translator()?)
}
