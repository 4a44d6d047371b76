//! Guests without KVM, on QEMU's translator.
//!
//! QEMU stands where KVM would: it has the vCPUs and the interrupt controllers, and maps the guest's
//! memory. The boot, the ACPI tables and the devices are the VMM's own, and a plugin forwards to them.

mod find;
mod firmware;
mod interrupts;
mod process;
mod tsc;
mod vcpus;
mod vm;

pub use self::find::Qemu;
pub use self::vm::{KERNEL_ARGUMENTS, QemuBoard, QemuVm};
