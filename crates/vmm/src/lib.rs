//! A VM's configuration and life cycle, its vCPUs, its snapshots and the API.
//!
//! This crate is internal to vmm-passthrough, which exports what users need of it.

mod api;
mod boot;
mod config;
mod cpuid;
mod device_manager;
mod doctor;
mod ending;
mod event_loop;
mod hypervisor;
mod input;
mod kvm;
mod lifecycle;
mod observers;
mod qemu;
mod run;
mod seccomp;
mod signals;
mod snapshot;
mod socket;
mod stopping;
mod supervisor;
mod terminal;
mod threads;
mod vcpu;
mod virtio_devices;
mod vm;
mod watchdog;
mod xsave;

pub use self::config::{
    Command, Config, Disk, Forward, Fs, Hypervisor, InPlace, MacAddress, Measurement, Net, Restore,
    Seccomp, Serial,
};
pub use self::doctor::Diagnosis;
pub use self::ending::Ending;
pub use self::run::run;
