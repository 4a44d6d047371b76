//! Lays guest memory out for Linux's 64-bit boot protocol (`Documentation/arch/x86/boot.rst`), or
//! for Multiboot.

pub mod acpi;
pub mod entry;
mod file;
pub mod find_kernel;
mod identity;
mod initramfs;
mod kernel;
pub mod layout;
mod modules;
mod multiboot;
pub mod pack;
pub mod pack_in_place;
pub mod payload;
