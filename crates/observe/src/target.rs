//! All that passes between a VM and its observers.

use std::path::Path;
use std::sync::Arc;

use devices::agent::AgentPort;
use kvm_ioctls::VcpuFd;
use nix::unistd::Pid;
use vm_memory::GuestMemoryMmap;
use vpmu_core::{HostPmu, Mode, Scope};

/// The VM that is to be observed.
pub struct Target<'a> {
    pub memory: &'a GuestMemoryMmap,
    pub agent: &'a Arc<AgentPort>,
    /// Indexed by vCPU.
    pub vcpu_threads: Vec<Pid>,
    pub device_threads: Vec<(String, Pid)>,
    pub tsc_khz: u32,
    pub host_pmu: &'a HostPmu,
    pub pmu_mode: Mode,
    pub pmu_scope: Scope,
    pub kernel: Option<&'a Path>,
}

/// A VM that QEMU runs.
pub struct TranslatedTarget<'a> {
    pub memory: &'a GuestMemoryMmap,
    pub agent: &'a Arc<AgentPort>,
    /// The ID of QEMU's process.
    pub qemu: u32,
    pub vcpus: u32,
    pub vmm_threads: Vec<(String, Pid)>,
    pub tsc_khz: u32,
    pub pmu_mode: Mode,
    pub kernel: Option<&'a Path>,
}

/// The vCPU loop calls this on the vCPU's own thread.
pub trait VcpuObserver: Send {
    fn before_entry(&mut self, vcpu: &mut VcpuFd);

    /// Called when a signal has interrupted KVM_RUN. Returns whether the observer caused it.
    fn after_signal(&mut self, vcpu: &mut VcpuFd) -> bool;
}
