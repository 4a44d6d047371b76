//! A plugin for QEMU's translator, which makes it a vCPU of the VMM's and gives it a PMU.
//!
//! QEMU supplies the instructions and the interrupt controllers. The plugin sends the guest's
//! accesses to devices to the VMM, and serves the PMU's registers from a model.
//!
//! This crate is internal to vmm-passthrough. It has no dependencies, as `build.rs` compiles it
//! without Cargo.

#![cfg_attr(not(test), no_std)]
#![expect(missing_docs, reason = "the crate is internal")]

mod decode;
pub mod hooks;
mod leaves;
mod os;
pub mod pmu;
pub mod protocol;
mod qemu;
pub mod stack;
mod tally;
mod timer;
mod vcpu;

/// The plugin, for QEMU to load.
#[cfg(not(in_qemu))]
pub static SHARED_OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/plugin.so"));

#[cfg(in_qemu)]
#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    os::die(info)
}

/// The prebuilt `core` refers to this, though nothing unwinds.
#[cfg(in_qemu)]
#[unsafe(no_mangle)]
extern "C" fn rust_eh_personality() {}
