//! A user of each public item of release 5188d01, with its signature, its fields, its variants and
//! its traits. The test is that this compiles, so these files must never be changed to fit.
//!
//! `examples/embed` is another such program, and the scenarios build and run it.

#![expect(dead_code, reason = "the functions need only compile")]

mod energy_shares;
mod guest_image;
mod nmi_router;
mod pt_decoder;
mod vm_profile;
mod vmm_passthrough;
mod vpmu_core;
mod vpmu_selftest;
