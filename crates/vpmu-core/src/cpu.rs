//! The CPU and its counters, as CPUID describes them.

use serde::Serialize;
use x86::cpuid::{CpuId, cpuid};

use crate::amd;
use crate::event_codes::EventCodes;

/// Who made the CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Vendor {
    /// Intel.
    Intel,
    /// AMD.
    Amd,
    /// Anyone else.
    Other,
}

impl Vendor {
    pub(crate) fn of_this_cpu() -> Self {
        match CpuId::new().get_vendor_info().as_ref().map(|vendor| vendor.as_str()) {
            Some("GenuineIntel") => Self::Intel,
            Some("AuthenticAMD") => Self::Amd,
            _ => Self::Other,
        }
    }

    /// KVM's module for its CPUs, which has the shim's parameters.
    pub fn kvm_module(self) -> &'static str {
        if self == Self::Intel { "kvm_intel" } else { "kvm_amd" }
    }
}

/// The CPU, as CPUID describes it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Cpu {
    /// Who made it.
    pub vendor: Vendor,
    /// Its brand string.
    pub model: String,
    /// Whether it has cores of two kinds.
    pub hybrid: bool,
    /// Its version of Intel's architectural performance monitoring, or 0.
    pub perfmon_version: u8,
    /// Whether it has AMD's PerfMonV2, as from Zen 4 on: a global control and status.
    pub perfmon_v2: bool,
    /// Its general-purpose counters under Intel's architecture, or AMD's core counters.
    pub general_counters: u8,
    /// Its fixed-function counters.
    pub fixed_counters: u8,
    #[serde(skip)]
    pub(crate) is_zen: bool,
}

impl Cpu {
    /// Describes the CPU that this runs on.
    pub fn probe() -> Self {
        const HYBRID: u32 = 1 << 15;
        let (cpuid, vendor) = (CpuId::new(), Vendor::of_this_cpu());
        let perfmon = cpuid.get_performance_monitoring_info().filter(|_| vendor == Vendor::Intel);
        let of_amd = (vendor != Vendor::Intel).then(amd::Counters::of_this_cpu).unwrap_or_default();
        Self {
            vendor,
            model: cpuid
                .get_processor_brand_string()
                .map(|brand| brand.as_str().trim().to_owned())
                .unwrap_or_default(),
            hybrid: cpuid.get_extended_feature_info().is_some() && cpuid!(7, 0).edx & HYBRID != 0,
            perfmon_version: perfmon.as_ref().map_or(0, |perfmon| perfmon.version_id()),
            perfmon_v2: of_amd.perfmon_v2,
            general_counters: perfmon.as_ref().map_or(of_amd.count, |it| it.number_of_counters()),
            fixed_counters: perfmon.as_ref().map_or(0, |perfmon| perfmon.fixed_function_counters()),
            is_zen: EventCodes::of_this_cpu() == EventCodes::Zen,
        }
    }
}
