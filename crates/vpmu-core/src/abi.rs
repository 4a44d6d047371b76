//! The shim's ABI, as `kernel-shim/uapi/kvm_vpmu.h` defines it, and the KVM calls around it.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};

use kvm_bindings::{
    KVM_CAP_PMU_CAPABILITY, KVM_CAP_SPLIT_IRQCHIP, KVM_MAX_CPUID_ENTRIES, KVM_PMU_CAP_DISABLE,
    KVM_PMU_EVENT_ALLOW, KVM_PMU_EVENT_DENY, KVMIO, kvm_cpuid_entry2, kvm_cpuid2, kvm_enable_cap,
    kvm_lapic_state, kvm_msr_entry, kvm_msrs, kvm_pmu_event_filter,
};
use libc::{c_int, c_ulong};
use vmm_sys_util::ioctl::{ioctl_with_mut_ref, ioctl_with_ref, ioctl_with_val};

use crate::feature::ShimFeatures;
use crate::filter::{KvmFilter, MAX_EVENTS};
use crate::{Mode, Refusal, Scope};

pub mod numbers {
    use vmm_sys_util::{ioctl_io_nr, ioctl_ior_nr, ioctl_iow_nr, ioctl_iowr_nr};

    use super::{
        KVMIO, kvm_cpuid2, kvm_enable_cap, kvm_lapic_state, kvm_msrs, kvm_pmu_event_filter,
    };

    ioctl_io_nr!(KVM_CREATE_VM, KVMIO, 0x01);
    ioctl_io_nr!(KVM_CHECK_EXTENSION, KVMIO, 0x03);
    ioctl_iowr_nr!(KVM_GET_SUPPORTED_CPUID, KVMIO, 0x05, kvm_cpuid2);
    ioctl_io_nr!(KVM_CREATE_VCPU, KVMIO, 0x41);
    ioctl_iowr_nr!(KVM_GET_MSRS, KVMIO, 0x88, kvm_msrs);
    ioctl_iow_nr!(KVM_SET_MSRS, KVMIO, 0x89, kvm_msrs);
    ioctl_ior_nr!(KVM_GET_LAPIC, KVMIO, 0x8e, kvm_lapic_state);
    ioctl_iowr_nr!(KVM_GET_CPUID2, KVMIO, 0x91, kvm_cpuid2);
    ioctl_iow_nr!(KVM_ENABLE_CAP, KVMIO, 0xa3, kvm_enable_cap);
    ioctl_iow_nr!(KVM_SET_PMU_EVENT_FILTER, KVMIO, 0xb2, kvm_pmu_event_filter);
    ioctl_io_nr!(KVM_GET_STATS_FD, KVMIO, 0xce);
    ioctl_io_nr!(KVM_VPMU_QUERY, KVMIO, 0xf8);
    ioctl_io_nr!(KVM_VPMU_GET_STATS_FD, KVMIO, 0xf9);
    ioctl_io_nr!(KVM_VPMU_TRACE_CR3, KVMIO, 0xfa);
}

macro_rules! header_constants {
    ($($name:ident = $value:literal;)*) => {
        $(pub const $name: u32 = $value;)*
        #[cfg(test)]
        const HEADER_CONSTANTS: &[(&str, u32)] = &[$((stringify!($name), $value)),*];
    };
}

header_constants! {
    KVM_CAP_VPMU = 0x5650_4d55;
    KVM_CAP_VPMU_CR3 = 0x5650_4d56;
    KVM_VPMU_MODE_NONE = 0;
    KVM_VPMU_MODE_MEDIATED = 1;
    KVM_VPMU_MODE_DEFERRED = 2;
    KVM_VPMU_MODE_DIRECT = 3;
    KVM_VPMU_MODE_TRUSTED = 4;
    KVM_VPMU_NR_MODES = 8;
    KVM_VPMU_ACCEPTED = 0;
    KVM_VPMU_REFUSED_NO_PMU = 2;
    KVM_VPMU_REFUSED_HYBRID = 3;
    KVM_VPMU_REFUSED_VERSION = 4;
    KVM_VPMU_REFUSED_NO_FULL_WIDTH = 5;
    KVM_VPMU_REFUSED_VMX_SETUP = 6;
    KVM_VPMU_REFUSED_FRED = 7;
    KVM_VPMU_REFUSED_NOT_PERMITTED = 8;
    KVM_VPMU_REFUSED_PMU_BUSY = 9;
    KVM_VPMU_REFUSED_NO_IRQCHIP = 10;
    KVM_VPMU_REFUSED_NOT_SHARED = 11;
    KVM_VPMU_REFUSED_GUEST_FEATURES = 12;
    KVM_VPMU_REFUSED_NO_RAWIO = 13;
    KVM_VPMU_REFUSED_SCOPE = 14;
    KVM_VPMU_REFUSED_NOT_ZEN = 16;
    KVM_VPMU_FEATURE_ARCH_LBR = 1;
    KVM_VPMU_FEATURE_TOPDOWN = 2;
    KVM_VPMU_FEATURE_EXTRA_REGS = 4;
    KVM_VPMU_FEATURE_PEBS = 8;
    KVM_VPMU_CORE_EFFICIENT = 0x20;
    KVM_VPMU_CORE_PERFORMANCE = 0x40;
    KVM_VPMU_NR_CORE_TYPES = 2;
    KVM_VPMU_OWNER_HOST = 1;
    KVM_VPMU_OWNER_GUESTS = 2;
    KVM_VPMU_OWNER_SHARED = 3;
    KVM_VPMU_SWITCH_NEVER = 0;
    KVM_VPMU_SWITCH_ON_PUT = 1;
    KVM_VPMU_SWITCH_ON_EXIT = 2;
    KVM_VPMU_PMI_TRAPPED = 0;
    KVM_VPMU_PMI_DIRECT = 1;
    KVM_VPMU_PMI_TRUSTED = 2;
    KVM_VPMU_SCOPE_GUEST = 0;
    KVM_VPMU_SCOPE_DOMAIN = 1;
}

/// `struct kvm_vpmu_core`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Core {
    pub core_type: u32,
    pub nr_gp_counters: u32,
    pub nr_fixed_counters: u32,
    pub features: u32,
}

/// `struct kvm_vpmu_info`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Info {
    size: u32,
    pub owner: u32,
    pub nr_vms: u32,
    perfmon_version: u32,
    nr_gp_counters: u32,
    nr_fixed_counters: u32,
    pub refusals: [u32; KVM_VPMU_NR_MODES as usize],
    /// An older shim leaves them without counters.
    pub cores: [Core; KVM_VPMU_NR_CORE_TYPES as usize],
    pub pebs_format: u32,
}

/// `struct kvm_vpmu_policy`.
#[repr(C)]
struct Policy {
    size: u32,
    refusal: u32,
    switch_point: u32,
    pmi_delivery: u32,
    scope: u32,
    flags: u32,
    core_type: u32,
}

fn size_field<T>() -> u32 {
    size_of::<T>().try_into().expect("the structs are a few words long")
}

fn checked(result: c_int) -> io::Result<c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// A mode's index in [`Info::refusals`].
pub fn mode_index(mode: Mode) -> usize {
    (match mode {
        Mode::Off | Mode::Emulated | Mode::Software => KVM_VPMU_MODE_NONE,
        Mode::Mediated => KVM_VPMU_MODE_MEDIATED,
        Mode::Deferred => KVM_VPMU_MODE_DEFERRED,
        Mode::Direct => KVM_VPMU_MODE_DIRECT,
        Mode::Trusted => KVM_VPMU_MODE_TRUSTED,
    }) as usize
}

pub fn decode_refusal(code: u32, perfmon_version: u8) -> Option<Refusal> {
    Some(match code {
        KVM_VPMU_ACCEPTED => return None,
        KVM_VPMU_REFUSED_NO_PMU => Refusal::NoPmu,
        KVM_VPMU_REFUSED_HYBRID => Refusal::HybridCpu,
        KVM_VPMU_REFUSED_VERSION => Refusal::PerfmonVersion(perfmon_version),
        KVM_VPMU_REFUSED_NO_FULL_WIDTH => Refusal::NoFullWidthWrites,
        KVM_VPMU_REFUSED_VMX_SETUP => Refusal::VmxSetup,
        KVM_VPMU_REFUSED_FRED => Refusal::Fred,
        KVM_VPMU_REFUSED_NOT_PERMITTED => Refusal::NotPermitted,
        KVM_VPMU_REFUSED_PMU_BUSY => Refusal::HeldByHostPerf,
        KVM_VPMU_REFUSED_NO_IRQCHIP => Refusal::NoIrqchip,
        KVM_VPMU_REFUSED_NOT_SHARED => Refusal::NotShared,
        KVM_VPMU_REFUSED_GUEST_FEATURES => Refusal::GuestFeatures,
        KVM_VPMU_REFUSED_NO_RAWIO => Refusal::NoRawIo,
        KVM_VPMU_REFUSED_SCOPE => Refusal::DomainScope,
        KVM_VPMU_REFUSED_NOT_ZEN => Refusal::NotZen,
        other => Refusal::Unknown(other),
    })
}

/// Zero if KVM lacks the capability.
pub fn check_extension(kvm: &impl AsRawFd, capability: u32) -> io::Result<u32> {
    // SAFETY: the ioctl takes a number and touches none of our memory.
    checked(unsafe { ioctl_with_val(kvm, numbers::KVM_CHECK_EXTENSION(), capability.into()) })
        .map(c_int::cast_unsigned)
}

pub fn query(kvm: &impl AsRawFd) -> io::Result<Info> {
    let mut info = Info { size: size_field::<Info>(), ..Info::default() };
    // SAFETY: the shim writes at most `info.size` bytes, and any bytes make a valid `Info`.
    checked(unsafe { ioctl_with_mut_ref(kvm, numbers::KVM_VPMU_QUERY(), &mut info) })?;
    Ok(info)
}

/// Asks for any mode but off, and returns the shim's answer as a refusal code.
pub fn enable(
    vm: &impl AsRawFd,
    mode: Mode,
    scope: Scope,
    features: ShimFeatures,
    core_type: u32,
) -> io::Result<u32> {
    let (switch_point, pmi_delivery) = match mode {
        Mode::Off | Mode::Emulated | Mode::Software => {
            (KVM_VPMU_SWITCH_NEVER, KVM_VPMU_PMI_TRAPPED)
        }
        Mode::Mediated => (KVM_VPMU_SWITCH_ON_EXIT, KVM_VPMU_PMI_TRAPPED),
        Mode::Deferred => (KVM_VPMU_SWITCH_ON_PUT, KVM_VPMU_PMI_TRAPPED),
        Mode::Direct => (KVM_VPMU_SWITCH_ON_PUT, KVM_VPMU_PMI_DIRECT),
        Mode::Trusted => (KVM_VPMU_SWITCH_ON_PUT, KVM_VPMU_PMI_TRUSTED),
    };
    let mut policy = Policy {
        size: size_field::<Policy>(),
        refusal: KVM_VPMU_ACCEPTED,
        switch_point,
        pmi_delivery,
        scope: match scope {
            Scope::Guest => KVM_VPMU_SCOPE_GUEST,
            Scope::Domain => KVM_VPMU_SCOPE_DOMAIN,
        },
        flags: features.0,
        core_type,
    };
    let address = (&raw mut policy).expose_provenance() as u64;
    let request =
        kvm_enable_cap { cap: KVM_CAP_VPMU, args: [address, 0, 0, 0], ..Default::default() };
    // SAFETY: the shim reads `request` and `policy`, which outlive the call, and writes only
    // `policy.refusal`.
    match checked(unsafe { ioctl_with_ref(vm, numbers::KVM_ENABLE_CAP(), &request) }) {
        Err(error) if policy.refusal == KVM_VPMU_ACCEPTED => Err(error),
        _ => Ok(policy.refusal),
    }
}

/// Tells KVM whether the VM has a PMU, whatever its CPUID says. It fails once there is a vCPU.
pub fn announce_pmu(vm: &impl AsRawFd, present: bool) -> io::Result<()> {
    let request = kvm_enable_cap {
        cap: KVM_CAP_PMU_CAPABILITY,
        args: [if present { 0 } else { KVM_PMU_CAP_DISABLE.into() }, 0, 0, 0],
        ..Default::default()
    };
    // SAFETY: KVM only reads `request`, in which this capability has no addresses.
    checked(unsafe { ioctl_with_ref(vm, numbers::KVM_ENABLE_CAP(), &request) }).map(drop)
}

pub fn set_filter(vm: &impl AsRawFd, filter: &KvmFilter) -> io::Result<()> {
    #[repr(C)]
    struct WithEvents(kvm_pmu_event_filter, [u64; MAX_EVENTS]);

    let mut request = WithEvents(kvm_pmu_event_filter::default(), [0; MAX_EVENTS]);
    request.0.action = if filter.allows { KVM_PMU_EVENT_ALLOW } else { KVM_PMU_EVENT_DENY };
    request.0.fixed_counter_bitmap = filter.fixed_counters;
    for (slot, &code) in request.1.iter_mut().zip(&filter.codes) {
        *slot = code;
        request.0.nevents += 1;
    }
    // SAFETY: KVM only reads the header and the `nevents` events behind it.
    checked(unsafe { ioctl_with_ref(vm, numbers::KVM_SET_PMU_EVENT_FILTER(), &request) }).map(drop)
}

/// Returns the MSR's value after the request, or `None` if KVM turns it down.
fn access_msr(
    fd: &impl AsRawFd,
    request: c_ulong,
    index: u32,
    data: u64,
) -> io::Result<Option<u64>> {
    #[repr(C)]
    struct WithEntry(kvm_msrs, kvm_msr_entry);

    let mut msrs = WithEntry(
        kvm_msrs { nmsrs: 1, ..Default::default() },
        kvm_msr_entry { index, data, ..Default::default() },
    );
    // SAFETY: both requests touch only the header and the one entry behind it.
    let done = checked(unsafe { ioctl_with_mut_ref(fd, request, &mut msrs) })?;
    Ok((done == 1).then_some(msrs.1.data))
}

/// Reads a vCPU's MSR or, given `/dev/kvm`, the most that a feature MSR may show.
pub fn read_msr(fd: &impl AsRawFd, index: u32) -> io::Result<Option<u64>> {
    access_msr(fd, numbers::KVM_GET_MSRS(), index, 0)
}

/// Returns whether KVM took the value.
pub fn write_msr(vcpu: &impl AsRawFd, index: u32, value: u64) -> io::Result<bool> {
    Ok(access_msr(vcpu, numbers::KVM_SET_MSRS(), index, value)?.is_some())
}

pub fn read_cpuid(vcpu: &impl AsRawFd) -> io::Result<Vec<kvm_cpuid_entry2>> {
    get_cpuid(vcpu, numbers::KVM_GET_CPUID2())
}

pub fn supported_cpuid(kvm: &impl AsRawFd) -> io::Result<Vec<kvm_cpuid_entry2>> {
    get_cpuid(kvm, numbers::KVM_GET_SUPPORTED_CPUID())
}

fn get_cpuid(fd: &impl AsRawFd, request: c_ulong) -> io::Result<Vec<kvm_cpuid_entry2>> {
    #[repr(C)]
    struct WithEntries(kvm_cpuid2, [kvm_cpuid_entry2; KVM_MAX_CPUID_ENTRIES]);

    let nent = KVM_MAX_CPUID_ENTRIES.try_into().expect("it is a few hundred");
    let header = kvm_cpuid2 { nent, ..Default::default() };
    let mut cpuid = WithEntries(header, [Default::default(); KVM_MAX_CPUID_ENTRIES]);
    // SAFETY: KVM writes the header and at most `nent` entries behind it.
    checked(unsafe { ioctl_with_mut_ref(fd, request, &mut cpuid) })?;
    Ok(cpuid.1.into_iter().take(cpuid.0.nent as usize).collect())
}

/// A VM that has of the in-kernel irqchip only the part that is quick to make and to destroy.
pub fn create_vm_with_local_apics(kvm: &impl AsRawFd) -> io::Result<File> {
    let vm = open_file(kvm, numbers::KVM_CREATE_VM())?;
    let request = kvm_enable_cap { cap: KVM_CAP_SPLIT_IRQCHIP, ..Default::default() };
    // SAFETY: KVM only reads `request`, in which this capability has no addresses.
    checked(unsafe { ioctl_with_ref(&vm, numbers::KVM_ENABLE_CAP(), &request) }).map(|_| vm)
}

pub fn create_vcpu(vm: &impl AsRawFd) -> io::Result<File> {
    open_file(vm, numbers::KVM_CREATE_VCPU())
}

pub fn has_local_apic(vcpu: &impl AsRawFd) -> bool {
    let mut state = kvm_lapic_state::default();
    // SAFETY: KVM writes no more than `state`.
    unsafe { ioctl_with_mut_ref(vcpu, numbers::KVM_GET_LAPIC(), &mut state) == 0 }
}

pub fn kvm_stats_file(vcpu: &impl AsRawFd) -> io::Result<File> {
    open_file(vcpu, numbers::KVM_GET_STATS_FD())
}

pub fn shim_stats_file(vcpu: &impl AsRawFd) -> io::Result<File> {
    open_file(vcpu, numbers::KVM_VPMU_GET_STATS_FD())
}

pub fn cr3_trace_file(vcpu: &impl AsRawFd) -> io::Result<File> {
    open_file(vcpu, numbers::KVM_VPMU_TRACE_CR3())
}

fn open_file(fd: &impl AsRawFd, request: c_ulong) -> io::Result<File> {
    // SAFETY: these requests take a number or nothing, and return a new descriptor that nothing else owns.
    unsafe {
        checked(ioctl_with_val(fd, request, 0)).map(|descriptor| File::from_raw_fd(descriptor))
    }
}

#[cfg(test)]
mod tests {
    use std::fmt::Write;
    use std::mem::offset_of;
    use std::process::Command;

    use super::*;

    #[test]
    fn constants_and_layouts_are_those_of_the_c_header() {
        macro_rules! fields {
            ($rust:ty, $c:literal, $($field:ident),*) => {
                [(format!("sizeof(struct {})", $c), size_of::<$rust>() as u64),
                 $((format!("__builtin_offsetof(struct {}, {})", $c, stringify!($field)), offset_of!($rust, $field) as u64)),*]
            };
        }
        let mut claims: Vec<_> =
            HEADER_CONSTANTS.iter().map(|&(name, value)| (name.to_owned(), value.into())).collect();
        claims.push(("KVM_VPMU_QUERY".into(), numbers::KVM_VPMU_QUERY()));
        claims.push(("KVM_VPMU_GET_STATS_FD".into(), numbers::KVM_VPMU_GET_STATS_FD()));
        claims.push(("KVM_VPMU_TRACE_CR3".into(), numbers::KVM_VPMU_TRACE_CR3()));
        claims.extend(fields!(
            crate::Cr3Run,
            "kvm_vpmu_cr3_run",
            address_space,
            start,
            end,
            cycles,
            dropped_cycles,
            dropped_runs,
            cpu
        ));
        claims.extend(fields!(
            Info,
            "kvm_vpmu_info",
            size,
            owner,
            nr_vms,
            perfmon_version,
            nr_gp_counters,
            nr_fixed_counters,
            refusals,
            cores,
            pebs_format
        ));
        claims.extend(fields!(
            Policy,
            "kvm_vpmu_policy",
            size,
            refusal,
            switch_point,
            pmi_delivery,
            scope,
            flags,
            core_type
        ));
        claims.extend(fields!(Core, "kvm_vpmu_core", nr_gp_counters, nr_fixed_counters, features));

        let mut source = String::from("#include \"kvm_vpmu.h\"\n");
        for (expression, value) in claims {
            writeln!(source, "_Static_assert({expression} == {value}, \"{expression}\");").unwrap();
        }
        let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
        std::fs::write(&file, source).unwrap();
        let header_folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../kernel-shim/uapi");
        let compiler = Command::new("cc")
            .args(["-fsyntax-only", "-I", header_folder])
            .arg(file.path())
            .output()
            .unwrap();
        assert!(compiler.status.success(), "{}", String::from_utf8_lossy(&compiler.stderr));
    }
}
