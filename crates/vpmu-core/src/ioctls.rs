//! The ioctls that this crate makes, for a VMM's seccomp filters.

use crate::abi::numbers::*;

/// Which of a VMM's threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Thread {
    /// The one that probes the host and creates the VM and its vCPUs. It also opens and reads
    /// `/proc/sys/kernel/nmi_watchdog`, a parameter in `/sys/module` and, on a hybrid CPU, two lists in
    /// `/sys/devices`. It calls `pread64` and, on a CPU with AMX, `arch_prctl`.
    Setup,
    /// One that calls [`VmPmu`](crate::VmPmu) while the VM runs. Statistics take only `pread64`.
    Control,
    /// One that calls [`VcpuPmu`](crate::VcpuPmu) or [`Cr3Tracer::start`](crate::Cr3Tracer::start).
    /// Running a vCPU takes nothing of this crate's.
    Vcpu,
}

/// An ioctl.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Ioctl {
    /// Its name in the kernel's headers.
    pub name: &'static str,
    /// The second argument of `ioctl`.
    pub request: u64,
}

/// Every ioctl that this crate makes on such a thread.
pub fn ioctls(thread: Thread) -> Vec<Ioctl> {
    macro_rules! list {
        ($($name:ident),*) => { vec![$(Ioctl { name: stringify!($name), request: $name() }),*] };
    }
    match thread {
        Thread::Setup => list![
            KVM_CHECK_EXTENSION,
            KVM_GET_SUPPORTED_CPUID,
            KVM_VPMU_QUERY,
            KVM_CREATE_VM,
            KVM_CREATE_VCPU,
            KVM_GET_LAPIC,
            KVM_ENABLE_CAP,
            KVM_SET_PMU_EVENT_FILTER,
            KVM_GET_CPUID2,
            KVM_GET_MSRS,
            KVM_SET_MSRS,
            KVM_GET_STATS_FD,
            KVM_VPMU_GET_STATS_FD
        ],
        Thread::Control => list![KVM_ENABLE_CAP, KVM_SET_PMU_EVENT_FILTER],
        Thread::Vcpu => list![KVM_GET_MSRS, KVM_SET_MSRS, KVM_VPMU_TRACE_CR3],
    }
}
