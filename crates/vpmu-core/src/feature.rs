//! What a guest's PMU can have beside its counters.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::abi;

/// Something that a [`Plan`](crate::Plan) can add to the counters. It displays as its description.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Feature {
    /// Last branch records, architectural, the CPU model's own, or AMD's LbrExtV2.
    Lbr,
    /// Precise samples, with adaptive records and load latency.
    Pebs,
    /// Fixed counter 3 and `PERF_METRICS`.
    TopDown,
    /// The offcore and frontend registers.
    Offcore,
}

impl Feature {
    /// Every feature.
    pub const ALL: &[Self] = &[Self::Lbr, Self::Pebs, Self::TopDown, Self::Offcore];

    /// Its key in `--pmu`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Lbr => "lbr",
            Self::Pebs => "pebs",
            Self::TopDown => "topdown",
            Self::Offcore => "offcore",
        }
    }

    pub(crate) fn description(self) -> &'static str {
        match self {
            Self::Lbr => "LBR",
            Self::Pebs => "PEBS",
            Self::TopDown => "top-down metrics",
            Self::Offcore => "offcore events",
        }
    }

    fn flag(self) -> u32 {
        match self {
            Self::Lbr => abi::KVM_VPMU_FEATURE_ARCH_LBR,
            Self::Pebs => abi::KVM_VPMU_FEATURE_PEBS,
            Self::TopDown => abi::KVM_VPMU_FEATURE_TOPDOWN,
            Self::Offcore => abi::KVM_VPMU_FEATURE_EXTRA_REGS,
        }
    }
}

impl fmt::Display for Feature {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.description())
    }
}

/// A set of the features that only the shim gives, by its flags. LBR here is the architectural one, or LbrExtV2.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ShimFeatures(pub u32);

impl ShimFeatures {
    pub fn has(self, feature: Feature) -> bool {
        self.0 & feature.flag() != 0
    }

    pub fn and(self, feature: Feature) -> Self {
        Self(self.0 | feature.flag())
    }

    pub fn is_empty(&self) -> bool {
        self.0 == 0
    }

    pub fn iter(self) -> impl Iterator<Item = Feature> {
        Feature::ALL.iter().copied().filter(move |&feature| self.has(feature))
    }

    /// What the user must know of a guest that has these under emulation.
    pub fn notice_under_emulation(self) -> Option<String> {
        let names = Vec::from_iter(self.iter().map(Feature::description)).join(", ");
        (!self.is_empty()).then(|| {
            format!("in the mode emulated these give the guest nothing, until it has passthrough again: {names}")
        })
    }
}
