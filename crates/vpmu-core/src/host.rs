//! What the host has, found out once and then held as plain data.

use std::fs;
use std::os::fd::AsRawFd;

use kvm_bindings::{KVM_CAP_PMU_CAPABILITY, kvm_cpuid_entry2};
use serde::Serialize;
use x86::cpuid::cpuid;
use x86::msr::IA32_PERF_CAPABILITIES;

use crate::feature::ShimFeatures;
use crate::{
    CoreKind, Cpu, Error, Feature, Mode, Provider, Refusal, Upstream, Vendor, abi, amd, upstream,
};

pub(crate) const LBR_FORMAT: u64 = 0x3f;

/// Who has the PMU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Owner {
    /// Nobody.
    Nobody,
    /// The host's NMI watchdog, and perhaps other perf events.
    NmiWatchdog,
    /// Perf events on the host, which include those of VMs with an emulated PMU.
    HostPerf,
    /// VMs with passthrough.
    Guests,
    /// Host perf and guests take turns on each CPU.
    Shared,
    /// Only the shim could tell.
    Unknown,
}

/// The shim in the host's KVM.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Shim {
    /// The version of its ABI.
    pub abi_version: u32,
    /// How many VMs have passthrough.
    pub vms: u32,
    #[serde(skip)]
    pub(crate) refusals: [u32; abi::KVM_VPMU_NR_MODES as usize],
}

/// All that bears on which modes a host can give.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct HostPmu {
    /// The CPU.
    pub cpu: Cpu,
    /// Whether KVM can give guests a PMU at all.
    pub kvm_has_pmu: bool,
    /// The shim, if KVM has it.
    pub shim: Option<Shim>,
    /// KVM's own mediated vPMU.
    pub upstream: Upstream,
    /// Who had the PMU at the time of the probe.
    pub owner: Owner,
    /// The field of `IA32_PERF_CAPABILITIES`, as KVM would show it.
    pub(crate) lbr_format: u64,
    /// The kinds of core, if the CPU is hybrid.
    pub core_kinds: Vec<CoreKind>,
    /// The type of the kind that the vCPUs stay on, or zero.
    pub(crate) core_type: u32,
    /// What the shim says of each kind. One that is absent or too old says nothing.
    pub(crate) cores: Vec<abi::Core>,
    /// CPUID leaf 0xA, which KVM does not pass on from a hybrid CPU.
    pub(crate) perfmon_leaf: [u32; 4],
    /// The format of the shim's PEBS records.
    pub(crate) pebs_format: u32,
    /// The CPUID leaf that tells of the shim's branch records, if it has any.
    pub(crate) lbr_leaf: [u32; 4],
    /// Whether KVM has `KVM_CAP_PMU_CAPABILITY`, which came with Linux 5.18.
    pub(crate) can_disable_pmu: bool,
    /// Why this CPU could not have KVM's own mediated vPMU.
    pub(crate) unfit_for_upstream: Option<Refusal>,
    /// Why a guest of that cannot have more.
    pub(crate) beyond_upstream: Refusal,
    /// Whether counter 3 can be wrong under that.
    pub(crate) upstream_spoils_a_counter: bool,
}

/// Whether a leaf of KVM's CPUID shows Intel's architectural PMU or AMD's core counters.
fn shows_pmu(leaf: &kvm_cpuid_entry2) -> bool {
    const PERFMON_VERSION: u32 = 0xff;
    match leaf.function {
        0xa => leaf.eax & PERFMON_VERSION != 0,
        amd::FEATURES_LEAF => leaf.ecx & amd::PERFCTR_CORE != 0,
        _ => false,
    }
}

impl HostPmu {
    /// Examines the host. `kvm` is an open `/dev/kvm`.
    ///
    /// Where [`Upstream`] is on it creates a VM for a moment, to learn whether host perf is in the way.
    pub fn probe(kvm: &impl AsRawFd) -> Result<Self, Error> {
        let extension = |capability| {
            abi::check_extension(kvm, capability)
                .map_err(Error::during("ask KVM for its capabilities"))
        };
        let abi_version = extension(abi::KVM_CAP_VPMU)?;
        let info = (abi_version != 0)
            .then(|| abi::query(kvm))
            .transpose()
            .map_err(Error::during("query the shim"))?;

        let watchdog = fs::read_to_string("/proc/sys/kernel/nmi_watchdog")
            .is_ok_and(|setting| setting.trim() == "1");
        let cpu = Cpu::probe();
        let upstream = Upstream::probe(cpu.vendor);
        let is_busy = (info.is_none() && upstream == Upstream::On).then(|| upstream::is_busy(kvm));
        let owner = match (info.map(|info| info.owner), is_busy.flatten()) {
            (Some(abi::KVM_VPMU_OWNER_SHARED), _) => Owner::Shared,
            (Some(abi::KVM_VPMU_OWNER_GUESTS), _) => Owner::Guests,
            (Some(abi::KVM_VPMU_OWNER_HOST), _) | (None, Some(true) | None) if watchdog => {
                Owner::NmiWatchdog
            }
            (Some(abi::KVM_VPMU_OWNER_HOST), _) | (None, Some(true)) => Owner::HostPerf,
            (Some(_), _) => Owner::Nobody,
            (None, _) => Owner::Unknown,
        };
        // A KVM that is too old for feature MSRs is too old for LBR.
        let perf_capabilities = abi::read_msr(kvm, IA32_PERF_CAPABILITIES).ok().flatten();
        let can_disable_pmu = extension(KVM_CAP_PMU_CAPABILITY)? != 0;
        let supported = || abi::supported_cpuid(kvm).map_err(Error::during("read KVM's CPUID"));
        let cores = info.iter().flat_map(|info| info.cores).filter(|core| core.nr_gp_counters > 0);
        let cores = Vec::from_iter(cores);
        let has_lbr = cores.iter().any(|core| ShimFeatures(core.features).has(Feature::Lbr));
        let leaf = |number: u32, exists: bool| {
            exists.then(|| cpuid!(number, 0)).map_or([0; 4], |it| [it.eax, it.ebx, it.ecx, it.edx])
        };
        Ok(Self {
            core_kinds: CoreKind::all_of(&cpu),
            core_type: 0,
            cores,
            perfmon_leaf: leaf(0xa, cpu.hybrid),
            pebs_format: info.map_or(0, |info| info.pebs_format),
            lbr_leaf: leaf(
                if cpu.vendor == Vendor::Amd { amd::PERFMON_LEAF } else { 0x1c },
                has_lbr,
            ),
            unfit_for_upstream: upstream::refusal_of_cpu(&cpu),
            beyond_upstream: upstream::refusal_of_more(cpu.vendor),
            upstream_spoils_a_counter: upstream::spoils_a_counter(),
            cpu,
            upstream,
            kvm_has_pmu: can_disable_pmu || supported()?.iter().any(shows_pmu),
            can_disable_pmu,
            shim: info.map(|info| Shim { abi_version, vms: info.nr_vms, refusals: info.refusals }),
            owner,
            lbr_format: perf_capabilities.unwrap_or(0) & LBR_FORMAT,
        })
    }

    /// The host as it is for a VM whose vCPUs the caller keeps on these CPUs. A hybrid CPU gives
    /// passthrough only if they are of one kind, and on any other CPU this changes nothing.
    #[must_use]
    pub fn on_cpus(mut self, cpus: &[usize]) -> Self {
        let has_all = |kind: &&CoreKind| cpus.iter().all(|&cpu| kind.contains(cpu));
        self.core_type = self.core_kinds.iter().find(has_all).map_or(0, |kind| kind.core_type);
        if let Some(core) = self.core().filter(|_| self.cpu.hybrid) {
            self.cpu.general_counters = core.nr_gp_counters.try_into().unwrap_or(u8::MAX);
            self.cpu.fixed_counters = core.nr_fixed_counters.try_into().unwrap_or(u8::MAX);
        }
        self
    }

    /// What the shim says of the cores that the vCPUs run on.
    pub(crate) fn core(&self) -> Option<abi::Core> {
        self.cores.iter().copied().find(|core| core.core_type == self.core_type)
    }

    /// Why a hybrid CPU gives no passthrough at all. KVM itself has no PMU there.
    pub(crate) fn refusal_of_hybrid(&self) -> Option<Refusal> {
        let version = self.cpu.perfmon_version;
        let for_any_mode =
            self.shim.as_ref().map(|shim| shim.refusals[abi::mode_index(Mode::Mediated)]);
        match for_any_mode {
            _ if !self.cpu.hybrid => None,
            _ if version != 5 => Some(Refusal::PerfmonVersion(version)),
            None => Some(Refusal::NoShim),
            Some(abi::KVM_VPMU_REFUSED_NO_PMU) => Some(Refusal::NoPmu),
            Some(_) if self.cores.is_empty() => Some(Refusal::OldShim),
            Some(_) => self.core().is_none().then_some(Refusal::HybridCpu),
        }
    }

    /// Who would give a guest the real counters in this mode, if the host can give the mode.
    pub fn provider(&self, mode: Mode) -> Option<Provider> {
        let provider = if self.relies_on_upstream() { Provider::Upstream } else { Provider::Shim };
        mode.is_passthrough().then_some(provider)
    }

    pub(crate) fn relies_on_upstream(&self) -> bool {
        self.shim.is_none() && self.upstream != Upstream::Absent && !self.cpu.hybrid
    }

    /// Whether KVM can give guests this CPU's last branch records.
    pub fn has_lbr(&self) -> bool {
        self.refusal_of_feature(Feature::Lbr).is_none()
    }

    /// Why no guest of this host can have a feature, or `None` if one with passthrough can.
    pub fn refusal_of_feature(&self, feature: Feature) -> Option<Refusal> {
        Some(match self.core().map(|core| ShimFeatures(core.features)) {
            Some(features) if features.has(feature) => return None,
            _ if feature == Feature::Lbr && self.lbr_format != 0 => return None,
            _ if self.cpu.vendor == Vendor::Amd => self.refusal_of_feature_on_amd(feature),
            _ if self.cpu.vendor != Vendor::Intel => Refusal::NotIntel,
            _ if self.cpu.hybrid => self.refusal_of_hybrid().unwrap_or(Refusal::CpuLacks(feature)),
            _ if !self.kvm_has_pmu => Refusal::NoPmu,
            None if self.shim.is_some() && self.cpu.perfmon_version == 5 => Refusal::OldShim,
            _ if feature == Feature::Lbr => Refusal::NoLbr,
            _ if self.cpu.perfmon_version < 5 => Refusal::CpuLacks(feature),
            _ if self.cpu.perfmon_version > 5 => Refusal::PerfmonVersion(self.cpu.perfmon_version),
            Some(_) => Refusal::CpuLacks(feature),
            None if self.relies_on_upstream() => self.beyond_upstream,
            None => Refusal::NoShim,
        })
    }

    fn refusal_of_feature_on_amd(&self, feature: Feature) -> Refusal {
        match self.shim {
            _ if feature != Feature::Lbr => Refusal::OnlyOnIntel(feature),
            _ if !self.cpu.perfmon_v2 => Refusal::NoPerfMonV2,
            _ if !self.kvm_has_pmu => Refusal::NoPmu,
            Some(_) => Refusal::CpuLacks(feature),
            None if self.relies_on_upstream() => self.beyond_upstream,
            None => Refusal::NoShim,
        }
    }

    /// The entries of the shim's architectural LBR or LbrExtV2: the most that the CPU has.
    pub(crate) fn lbr_depth(&self) -> u32 {
        if self.cpu.vendor == Vendor::Amd {
            return amd::lbr_depth(self.lbr_leaf);
        }
        (self.lbr_leaf[0] & 0xff).checked_ilog2().map_or(0, |bit| 8 * (bit + 1))
    }
}
