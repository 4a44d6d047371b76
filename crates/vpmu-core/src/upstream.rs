//! The mediated vPMU that KVM itself has from Linux 7.0.
//!
//! No ioctl tells of it or asks for it. While it is on, each VM that has a PMU and an in-kernel
//! irqchip gets it with its first vCPU.

use std::fs;
use std::io::ErrorKind;
use std::os::fd::AsRawFd;
use std::path::Path;

use serde::Serialize;
use x86::cpuid::{CpuId, cpuid};

use crate::{Cpu, Refusal, Vendor, abi};

const XTILEDATA: u64 = 1 << 18;

/// Whether the host's KVM has a mediated vPMU of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Upstream {
    /// It is too old for one.
    Absent,
    /// It was loaded without `enable_mediated_pmu=1`, or the CPU cannot have one.
    Off,
    /// It gives that to every VM with a PMU, and emulates none.
    On,
}

impl Upstream {
    pub(crate) fn probe(vendor: Vendor) -> Self {
        let parameter =
            format!("/sys/module/{}/parameters/enable_mediated_pmu", vendor.kvm_module());
        match fs::read_to_string(parameter) {
            Ok(value) if value.trim() == "Y" => Self::On,
            Ok(_) => Self::Off,
            Err(_) => Self::Absent,
        }
    }
}

/// Why a guest of KVM's own mediated vPMU cannot have what only the shim gives.
pub(crate) fn refusal_of_more(vendor: Vendor) -> Refusal {
    let has_shim = Path::new("/sys/module")
        .join(vendor.kvm_module())
        .join("parameters/vpmu_max_mode")
        .exists();
    if has_shim { Refusal::ShimStandsAside } else { Refusal::BeyondUpstream }
}

/// Why KVM would keep the parameter off on this CPU, whatever the administrator asks.
pub(crate) fn refusal_of_cpu(cpu: &Cpu) -> Option<Refusal> {
    if cpu.vendor == Vendor::Intel {
        return (cpu.perfmon_version < 4).then_some(Refusal::PerfmonVersion(cpu.perfmon_version));
    }
    (!cpu.perfmon_v2).then_some(Refusal::NoPerfMonV2)
}

/// Whether the microcode for TSX uses counter 3 unless it is told to abort transactions, as on
/// Skylakes with that of 2019 and 2020. Host perf and the shim tell it so, and KVM does not.
pub(crate) fn spoils_a_counter() -> bool {
    const RTM_ALWAYS_ABORT: u32 = 1 << 11;
    const TSX_FORCE_ABORT: u32 = 1 << 13;
    CpuId::new().get_extended_feature_info().is_some()
        && cpuid!(7, 0).edx & (RTM_ALWAYS_ABORT | TSX_FORCE_ABORT) == TSX_FORCE_ABORT
}

/// Whether a perf event without `exclude_guest` keeps it from VMs, if that can be found out.
/// KVM tells only by failing to create a VM's first vCPU, so this tries one.
pub(crate) fn is_busy(kvm: &impl AsRawFd) -> Option<bool> {
    if may_yet_ask_for_amx() {
        return None;
    }
    let vm = abi::create_vm_with_local_apics(kvm).ok()?;
    match abi::create_vcpu(&vm) {
        Ok(_) => Some(false),
        Err(error) => (error.kind() == ErrorKind::ResourceBusy).then_some(true),
    }
}

/// A process's first vCPU ends its chance to ask that its guests may use AMX.
fn may_yet_ask_for_amx() -> bool {
    const ARCH_GET_XCOMP_GUEST_PERM: libc::c_long = 0x1024;
    let has_xsave = CpuId::new().get_extended_state_info().is_some();
    if !has_xsave || u64::from(cpuid!(0xd, 0).eax) & XTILEDATA == 0 {
        return false;
    }
    let mut permitted = 0_u64;
    // SAFETY: the call writes one word, and a failure leaves it as it is.
    unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_GET_XCOMP_GUEST_PERM, &raw mut permitted) };
    permitted & XTILEDATA == 0
}
