//! Why a mode is not to be had, and what to do about it.

use crate::{Feature, Mode, Vendor};

/// Why a host cannot give a mode. It displays as the cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// The CPU is neither Intel's nor AMD's.
    #[error("it needs an Intel or AMD CPU, and this is neither")]
    NotIntel,
    /// The CPU has cores of two kinds. See [`HostPmu::on_cpus`](crate::HostPmu::on_cpus).
    #[error(
        "this is a hybrid CPU, where a PMU needs passthrough and vCPUs that are pinned to one kind of core"
    )]
    HybridCpu,
    /// The CPU has no PMU, or KVM was told not to use it.
    #[error("KVM has no PMU to give on this host")]
    NoPmu,
    /// The version of architectural performance monitoring is not 4 or 5.
    #[error("it needs perfmon v4 or v5 (Skylake to Emerald Rapids), and this CPU has v{0}")]
    PerfmonVersion(u8),
    /// Counters cannot be restored.
    #[error("this CPU cannot write its counters at full width")]
    NoFullWidthWrites,
    /// KVM was built without the shim.
    #[error("this host's KVM does not have the shim")]
    NoShim,
    /// VMX lacks a control, or KVM is set up in a way that rules passthrough out.
    #[error(
        "KVM runs without virtual NMIs, MSR bitmaps or GLOBAL_CTRL loading, or with guest PT or enlightened VMCS"
    )]
    VmxSetup,
    /// The host delivers events through FRED.
    #[error("direct delivery does not work on a host that uses FRED")]
    Fred,
    /// The mode is above the administrator's limit.
    #[error("the administrator's limit, {}.vpmu_max_mode, does not permit this mode", module())]
    NotPermitted,
    /// The hard-lockup detector has a perf event.
    #[error("the host's NMI watchdog holds a counter")]
    HeldByWatchdog,
    /// Some other perf event exists.
    #[error("a perf event on the host holds the PMU")]
    HeldByHostPerf,
    /// Emulation counts through host perf, which passthrough shuts out.
    #[error("VMs with passthrough hold the PMU")]
    HeldByGuests,
    /// The VM has no in-kernel local APIC yet.
    #[error("the VM has no in-kernel irqchip")]
    NoIrqchip,
    /// Emulation counts through host perf, which passthrough has shut out.
    #[error(
        "a running VM moves between emulation and passthrough only where the shim shares the PMU"
    )]
    NotShared,
    /// The guest has been shown something that passthrough cannot provide.
    #[error(
        "the guest has been shown nested VMX or SVM, SEV, PEBS, perfmon v1, or an LBR stack that cannot move"
    )]
    GuestFeatures,
    /// Trusted mode and domain scope are for privileged users.
    #[error("trusted mode and domain scope need CAP_SYS_RAWIO")]
    NoRawIo,
    /// Domain scope needs the guest's registers to stay in the hardware across exits.
    #[error("domain scope needs the mode deferred, direct or trusted")]
    DomainScope,
    /// The CPU has no LBR stack of a kind that KVM or the shim can give.
    #[error("KVM has no LBR for this CPU; from Sapphire Rapids on, only the shim has")]
    NoLbr,
    /// The guest has no PMU.
    #[error("its PMU is off")]
    PmuIsOff,
    /// Whether a guest has a PMU is in its CPUID, which cannot change.
    #[error("a guest cannot gain or lose its PMU once it exists")]
    FixedByCpuid,
    /// KVM has a mediated vPMU of its own, which is off.
    #[error("Linux's mediated vPMU is off, as {} has no enable_mediated_pmu=1", .0.kvm_module())]
    UpstreamIsOff(Vendor),
    /// KVM's own mediated vPMU has taken the place of its emulation.
    #[error("{} has enable_mediated_pmu=1, so it gives every guest the real counters", .0.kvm_module())]
    UpstreamIsOn(Vendor),
    /// A perf event without `exclude_guest` exists.
    #[error("Linux's mediated vPMU is busy, as a perf event on the host counts guests too")]
    UpstreamIsBusy,
    /// KVM's own mediated vPMU has no other mode, no [`Feature`] and no domain scope.
    #[error("it needs the shim, and this host has Linux's own mediated vPMU instead")]
    BeyondUpstream,
    /// KVM has the shim, which leaves passthrough to KVM's own mediated vPMU while that is on.
    #[error("it needs the shim, which stands aside while {} has enable_mediated_pmu=1", module())]
    ShimStandsAside,
    /// AMD's CPU is older than Zen 4.
    #[error("it needs PerfMonV2 (Zen 4 or later), which this CPU lacks")]
    NoPerfMonV2,
    /// The shim gave a reason that this crate does not know, or does not know the mode.
    #[error("the shim and this program are of different versions (reason {0})")]
    Unknown(u32),
    /// The mode is not one of KVM's.
    #[error("it is for guests on QEMU's translator, and this one is on KVM")]
    NeedsTranslator,
    /// The CPU lacks the feature, or cannot give it to a guest safely.
    #[error("{}", requirement(*.0))]
    CpuLacks(Feature),
    /// Only the shim gives the feature, and only with the real counters.
    #[error("it needs passthrough")]
    NeedsPassthrough,
    /// The shim is of a release that gives only the counters and a model's own LBR, and on no hybrid CPU.
    #[error("the shim that is loaded is too old for it")]
    OldShim,
    /// The counters would run in the host, where no record may be written.
    #[error("PEBS and domain scope exclude each other, as a record could land in the host")]
    PebsInDomainScope,
    /// AMD's CPU is older than Zen, or shows fewer than its six counters.
    #[error("it needs the six counters of a Zen (family 17h or later), which this AMD CPU lacks")]
    NotZen,
    /// AMD's CPUs have no such feature.
    #[error("only Intel's CPUs have {}{}", .0, if *.0 == Feature::Pebs { ", and no guest gets AMD's IBS" } else { "" })]
    OnlyOnIntel(Feature),
}

fn module() -> &'static str {
    Vendor::of_this_cpu().kvm_module()
}

fn requirement(feature: Feature) -> &'static str {
    match feature {
        Feature::Lbr => "this CPU has no LBR that a guest can have",
        Feature::Pebs => {
            "it needs EPT, and a CPU whose PEBS is safe under that: an Ice Lake server or later, and not a hybrid one"
        }
        Feature::TopDown => {
            "it needs PERF_METRICS, which came with Ice Lake and which Atom cores lack"
        }
        Feature::Offcore => {
            "the shim knows those registers from Ice Lake on, but not on Atom cores or Meteor Lake"
        }
    }
}

fn reload(vendor: Vendor, value: u8) -> String {
    let module = vendor.kvm_module();
    format!("modprobe -r {module} && modprobe {module} enable_mediated_pmu={value}")
}

impl Refusal {
    /// The command or the step that gets `mode`, or the nearest thing to it.
    pub fn remedy(self, mode: Mode) -> String {
        match self {
            Self::NotIntel | Self::NotZen | Self::PerfmonVersion(_) | Self::NoFullWidthWrites | Self::NoPerfMonV2 => {
                "--pmu mode=auto, for the best that this host has".into()
            }
            Self::HybridCpu => {
                "--pmu-passthrough, with --cpus affinity= on CPUs of one kind, as `vmm-passthrough doctor` lists them".into()
            }
            Self::NoPmu => {
                "load kvm with enable_pmu=1 on a host that has a PMU, or --pmu mode=off".into()
            }
            Self::NoShim => {
                "install the shim as docs/shim.md describes, or --pmu mode=emulated".into()
            }
            Self::VmxSetup => {
                "load kvm_intel with vnmi=1 pt_mode=0 on bare metal, or --pmu mode=emulated".into()
            }
            Self::Fred => "boot the host with fred=off, or --pmu mode=deferred".into(),
            Self::NotPermitted => {
                format!("echo {mode} > /sys/module/{}/parameters/vpmu_max_mode", module())
            }
            Self::HeldByWatchdog => "sysctl kernel.nmi_watchdog=0, or --pmu mode=auto".into(),
            Self::HeldByHostPerf => {
                "stop the program that `vmm-passthrough doctor` names, or --pmu mode=emulated"
                    .into()
            }
            Self::HeldByGuests => "--pmu-passthrough, or stop those VMs".into(),
            Self::NoIrqchip => "call KVM_CREATE_IRQCHIP before Plan::enable".into(),
            Self::NotShared => {
                "restart the VM in that mode, or on Linux 6.12 boot the host with perf-lend.patch".into()
            }
            Self::GuestFeatures | Self::FixedByCpuid => "restart the VM in that mode".into(),
            Self::NoRawIo => "run as root, or --pmu mode=direct,scope=guest".into(),
            Self::DomainScope => "--pmu-passthrough, or scope=guest".into(),
            Self::NoLbr => "--pmu lbr=off".into(),
            Self::PmuIsOff => "add --pmu-passthrough".into(),
            Self::UpstreamIsOff(vendor) => format!("{}, or --pmu mode=emulated", reload(vendor, 1)),
            Self::UpstreamIsOn(vendor) => format!("--pmu-passthrough, or {}", reload(vendor, 0)),
            Self::UpstreamIsBusy => {
                "stop the program that `vmm-passthrough doctor` names, or give its events perf's modifier :H".into()
            }
            Self::BeyondUpstream => {
                "--pmu mode=mediated with no other key but a filter, or install the shim as docs/shim.md describes".into()
            }
            Self::ShimStandsAside => reload(Vendor::of_this_cpu(), 0),
            Self::NeedsTranslator => "--hypervisor qemu, without the API".into(),
            Self::CpuLacks(feature) | Self::OnlyOnIntel(feature) => format!("--pmu {}=off", feature.name()),
            Self::NeedsPassthrough => "--pmu-passthrough".into(),
            Self::PebsInDomainScope => "--pmu pebs=off, or scope=guest".into(),
            Self::OldShim | Self::Unknown(_) => "install the shim and this program from the same release".into(),
        }
    }
}
