//! A vCPU's PMU in a snapshot.

use std::collections::BTreeMap;
use std::os::fd::AsRawFd;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};
use x86::msr;

use crate::feature::ShimFeatures;
use crate::{Error, Feature, Mode, abi, amd};

/// Version 2 added the shim's features, and 3 AMD's PMU. A state is written as the first that holds it.
const FORMAT_VERSION: u32 = 3;

/// The most that KVM shows.
const MAX_GENERAL_COUNTERS: u32 = 8;
const MAX_FIXED_COUNTERS: u32 = 3;
const MAX_LBR_ENTRIES: u32 = 32;

const LBR_TOP: u32 = 0x1c9;
/// The sources, the targets and the details.
const LBR_BANKS: [u32; 3] = [0x680, 0x6c0, 0xdc0];
const ARCH_LBR_BANKS: [u32; 3] = [0x1500, 0x1600, 0x1200];
const ARCH_LBR_CTL: u32 = 0x14ce;
const SLOTS: u32 = 0x30c;
const PERF_METRICS: u32 = 0x329;
const PEBS_DATA_CFG: u32 = 0x3f2;
const PEBS_FRONTEND: u32 = 0x3f7;
const RECORD_BRANCHES: u64 = 1 << 0;
const LBR_FROZEN: u64 = 1 << 58;

/// What a vCPU's CPUID and `IA32_PERF_CAPABILITIES` show it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Shape {
    pub general_counters: u32,
    pub fixed_counters: u32,
    pub lbr_format: u64,
    #[serde(default, skip_serializing_if = "ShimFeatures::is_empty")]
    pub features: ShimFeatures,
    /// Zero without the shim's PEBS.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub pebs_format: u32,
    /// Zero without architectural LBR or LbrExtV2.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub lbr_depth: u32,
    /// With any of these, it has none of Intel's counters.
    #[serde(default, skip_serializing_if = "amd::Counters::is_empty")]
    pub amd: amd::Counters,
}

fn is_zero(number: &u32) -> bool {
    *number == 0
}

impl Shape {
    pub fn from_perfmon_leaf([eax, _, _, edx]: [u32; 4], lbr_format: u64) -> Self {
        Self {
            general_counters: (eax >> 8 & 0xff).min(MAX_GENERAL_COUNTERS),
            fixed_counters: (edx & 0x1f).min(MAX_FIXED_COUNTERS),
            lbr_format,
            ..Self::default()
        }
    }

    /// The registers that only the shim serves, in the order of a restore.
    fn registers_of_features(self) -> impl Iterator<Item = u32> {
        let depth = self.lbr_depth.min(MAX_LBR_ENTRIES);
        self.features.iter().flat_map(move |feature| match feature {
            Feature::Lbr => (ARCH_LBR_BANKS.into_iter().flat_map(|first| first..first + depth))
                .chain([ARCH_LBR_CTL])
                .collect(),
            Feature::Pebs => {
                vec![msr::IA32_DS_AREA, PEBS_DATA_CFG, msr::MSR_PEBS_LD_LAT, msr::IA32_PEBS_ENABLE]
            }
            // The metrics are shares of the slots.
            Feature::TopDown => vec![SLOTS, PERF_METRICS],
            Feature::Offcore => vec![msr::MSR_OFFCORE_RSP_0, msr::MSR_OFFCORE_RSP_1, PEBS_FRONTEND],
        })
    }

    /// In the order of a restore: nothing counts before its value is in place.
    fn registers(self) -> Vec<u32> {
        if !self.amd.is_empty() {
            return self.amd.registers(self.lbr_depth.min(MAX_LBR_ENTRIES));
        }
        let bank = |first: u32, count: u32| first..first + count;
        let mut registers: Vec<_> = bank(msr::IA32_PMC0, self.general_counters)
            .chain(bank(msr::IA32_FIXED_CTR0, self.fixed_counters))
            .chain(bank(msr::IA32_PERFEVTSEL0, self.general_counters))
            .chain(self.registers_of_features())
            .collect();
        if self.lbr_format != 0 {
            registers.extend([msr::MSR_LBR_SELECT, LBR_TOP]);
            registers.extend(LBR_BANKS.into_iter().flat_map(|first| bank(first, MAX_LBR_ENTRIES)));
        }
        if self.general_counters > 0 {
            // DEBUGCTL ends a freeze, so it comes before the status that may show one.
            registers.extend([
                msr::IA32_DEBUGCTL,
                msr::IA32_FIXED_CTR_CTRL,
                msr::IA32_PERF_GLOBAL_STAUS,
                msr::IA32_PERF_GLOBAL_CTRL,
            ]);
        }
        registers
    }
}

/// One vCPU's PMU: counters, controls, overflow bits and the registers of its features. It fits any mode.
///
/// The shim puts a pending PMI in `KVM_GET_LAPIC` and `KVM_GET_VCPU_EVENTS`, which a VMM saves
/// anyway. The serialized form is versioned, and later releases read all earlier versions.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PmuState {
    format_version: u32,
    shape: Shape,
    /// By MSR number.
    registers: BTreeMap<u32, u64>,
}

impl PmuState {
    /// Whether a counter that interrupts has overflowed, or the PEBS buffer has, and the guest has not acknowledged that.
    ///
    /// If the saved LVTPC is unmasked, the PMI is still to come. KVM without the shim does not show
    /// such a PMI, so a VMM delivers it when it restores the local APIC. On AMD this is always
    /// false, as a PMI leaves LVTPC unmasked there.
    pub fn has_interrupting_overflow(&self) -> bool {
        const EVENTSEL_INTERRUPT: u32 = 20;
        const FIXED_INTERRUPT: u32 = 3;
        const FIRST_FIXED: u32 = 32;
        const PEBS_BUFFER: u32 = 62;

        let bit = |number, bit: u32| {
            self.registers.get(&number).is_some_and(|value| value >> bit & 1 == 1)
        };
        let overflowed = |counter| bit(msr::IA32_PERF_GLOBAL_STAUS, counter);
        (0..MAX_GENERAL_COUNTERS).any(|index| {
            overflowed(index) && bit(msr::IA32_PERFEVTSEL0 + index, EVENTSEL_INTERRUPT)
        }) || (0..=MAX_FIXED_COUNTERS).any(|index| {
            overflowed(FIRST_FIXED + index)
                && bit(msr::IA32_FIXED_CTR_CTRL, 4 * index + FIXED_INTERRUPT)
        }) || self.shape.features.has(Feature::Pebs) && overflowed(PEBS_BUFFER)
    }

    fn check_fit(&self, here: Shape) -> Result<(), Error> {
        let Shape { general_counters, fixed_counters, lbr_format, features, .. } = self.shape;
        let is_alike = |feature| match feature {
            Feature::Lbr => self.shape.lbr_depth == here.lbr_depth,
            Feature::Pebs => self.shape.pebs_format == here.pebs_format,
            _ => here.features.has(feature),
        };
        let reason = if self.format_version > FORMAT_VERSION {
            format!("it has format version {}, from a later release", self.format_version)
        } else if general_counters > here.general_counters || fixed_counters > here.fixed_counters {
            format!(
                "the guest has {general_counters} general and {fixed_counters} fixed counters, and would get {} and {} here",
                here.general_counters, here.fixed_counters
            )
        } else if self.shape.amd.count > here.amd.count {
            format!(
                "the guest has {} of AMD's counters, and would get {} here",
                self.shape.amd.count, here.amd.count
            )
        } else if self.shape.amd.perfmon_v2 && !here.amd.perfmon_v2 {
            "the guest has PerfMonV2, and would not get that here".into()
        } else if lbr_format != 0 && lbr_format != here.lbr_format {
            format!(
                "the guest has branch records of format {lbr_format}, and would not get those here"
            )
        } else if let Some(feature) = features.iter().find(|&feature| !is_alike(feature)) {
            format!("the guest has {feature}, and would not get the same here")
        } else {
            return Ok(());
        };
        Err(Error::StateDoesNotFit { reason })
    }
}

/// Saves and restores one vCPU's PMU. Use it on that vCPU's thread, outside `KVM_RUN`.
#[derive(Clone, Copy, Debug)]
pub struct VcpuPmu {
    pub(crate) shape: Shape,
    pub(crate) began_as: Mode,
}

impl VcpuPmu {
    /// Whether an MSR of `KVM_GET_MSR_INDEX_LIST` must be left to this type. Among them are some
    /// that only an emulated PMU has, and some whose writes reset it.
    pub fn owns_msr(&self, number: u32) -> bool {
        const ALL: Shape = Shape {
            general_counters: MAX_GENERAL_COUNTERS,
            fixed_counters: MAX_FIXED_COUNTERS,
            lbr_format: 1,
            features: ShimFeatures(0),
            pebs_format: 0,
            lbr_depth: 0,
            amd: amd::Counters { count: 0, perfmon_v2: false },
        };
        static REGISTERS: LazyLock<Vec<u32>> = LazyLock::new(|| ALL.registers());
        number == msr::IA32_PERF_CAPABILITIES
            || number == msr::IA32_PERF_GLOBAL_OVF_CTRL
            || REGISTERS.contains(&number)
            || !self.shape.amd.is_empty() && amd::is_pmu_msr(number)
            || self.shape.registers_of_features().any(|register| register == number)
    }

    /// Reads the state. The vCPU can go on afterwards.
    pub fn save(&self, vcpu: &impl AsRawFd) -> Result<PmuState, Error> {
        let mut registers = BTreeMap::new();
        for number in self.shape.registers() {
            // Some CPUs have fewer branch records.
            let value = abi::read_msr(vcpu, number).map_err(Error::during("save a vCPU's PMU"))?;
            registers.extend(value.map(|value| (number, value)));
        }
        let format_version = match self.shape {
            Shape { amd, .. } if !amd.is_empty() => FORMAT_VERSION,
            Shape { features, .. } if !features.is_empty() => 2,
            _ => 1,
        };
        Ok(PmuState { format_version, shape: self.shape, registers })
    }

    /// Gives the state to a vCPU that has not run, after its other MSRs. It is refused if the vCPU
    /// has fewer counters, or lacks a feature.
    pub fn restore(&self, vcpu: &impl AsRawFd, state: &PmuState) -> Result<(), Error> {
        state.check_fit(self.shape)?;
        let mut registers = state.registers.clone();
        if !self.began_as.is_passthrough() && state.shape.lbr_depth == 0 {
            freeze_as_emulation_does(&mut registers);
        }
        for number in state.shape.registers() {
            let Some(&value) = registers.get(&number) else { continue };
            if !abi::write_msr(vcpu, number, value)
                .map_err(Error::during("restore a vCPU's PMU"))?
            {
                let reason = format!("KVM does not take {value:#x} for MSR {number:#x}");
                return Err(Error::StateDoesNotFit { reason });
            }
        }
        Ok(())
    }
}

/// KVM's emulation has no status bit for frozen branch records, and turns them off instead.
fn freeze_as_emulation_does(registers: &mut BTreeMap<u32, u64>) {
    let status = registers.get(&msr::IA32_PERF_GLOBAL_STAUS).copied().unwrap_or(0);
    if status & LBR_FROZEN != 0 {
        registers.insert(msr::IA32_PERF_GLOBAL_STAUS, status & !LBR_FROZEN);
        registers.entry(msr::IA32_DEBUGCTL).and_modify(|control| *control &= !RECORD_BRANCHES);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = r#"{"format_version": 1, "registers": {"193": 7, "473": 2049, "910": 288230376151711745},
        "shape": {"general_counters": 8, "fixed_counters": 3, "lbr_format": 5}}"#;

    #[test]
    fn version_1_fits_only_a_pmu_that_has_all_that_the_guest_had() {
        let state: PmuState = serde_json::from_str(VERSION_1).unwrap();
        let refusal = |here| state.check_fit(here).unwrap_err().to_string();
        assert!(state.check_fit(state.shape).is_ok());
        assert!(
            refusal(Shape { general_counters: 4, ..state.shape }).contains("would get 4 and 3")
        );
        assert!(refusal(Shape { lbr_format: 0, ..state.shape }).contains("branch records"));
        assert!(PmuState { format_version: 4, ..state.clone() }.check_fit(state.shape).is_err());
        let as_json = |text: &str| serde_json::from_str::<serde_json::Value>(text).unwrap();
        assert_eq!(serde_json::json!(state), as_json(VERSION_1));
    }

    const VERSION_2: &str = r#"{"format_version": 2, "registers": {"1009": 1, "910": 4611686018427387904},
        "shape": {"general_counters": 8, "fixed_counters": 3, "lbr_format": 0, "features": 15, "pebs_format": 4, "lbr_depth": 32}}"#;

    #[test]
    fn version_2_needs_each_of_its_features_as_it_was_and_may_owe_the_pmi_of_a_buffer() {
        let state: PmuState = serde_json::from_str(VERSION_2).unwrap();
        assert!(state.check_fit(state.shape).is_ok() && state.has_interrupting_overflow());
        for (here, missing) in [
            (Shape { pebs_format: 5, ..state.shape }, "has PEBS"),
            (Shape { lbr_depth: 16, ..state.shape }, "has LBR"),
            (Shape { features: ShimFeatures(13), ..state.shape }, "has top-down metrics"),
        ] {
            assert!(state.check_fit(here).unwrap_err().to_string().contains(missing));
        }
    }

    const VERSION_3: &str = r#"{"format_version": 3, "registers": {"3221291521": 7, "3221226240": 1},
        "shape": {"general_counters": 0, "fixed_counters": 0, "lbr_format": 0, "amd": {"count": 6, "perfmon_v2": true}}}"#;

    #[test]
    fn version_3_fits_neither_intel_nor_an_earlier_zen() {
        let state: PmuState = serde_json::from_str(VERSION_3).unwrap();
        let refusal = |here| state.check_fit(here).unwrap_err().to_string();
        assert!(state.check_fit(state.shape).is_ok());
        assert!(refusal(Shape { general_counters: 8, ..Shape::default() }).contains("6 of AMD's"));
        let zen_2 = amd::Counters { count: 6, perfmon_v2: false };
        assert!(refusal(Shape { amd: zen_2, ..state.shape }).contains("PerfMonV2"));
    }

    #[test]
    fn only_the_overflow_of_a_counter_that_interrupts_asks_for_a_pmi() {
        let asks = |status: u64| {
            let controls = [(0x186, 0x43_00c4), (0x187, 0x53_00c4), (0x38d, 0xb3)];
            let registers = controls.into_iter().chain([(0x38e, status)]).collect();
            PmuState { format_version: 1, shape: Shape::default(), registers }
                .has_interrupting_overflow()
        };
        assert_eq!(
            [0, 1, 2, 1 << 32, 2 << 32, LBR_FROZEN].map(asks),
            [false, false, true, false, true, false]
        );
    }

    #[test]
    fn frozen_records_stay_frozen_under_emulation() {
        let mut state: PmuState = serde_json::from_str(VERSION_1).unwrap();
        freeze_as_emulation_does(&mut state.registers);
        assert_eq!(state.registers, [(193, 7), (473, 2048), (910, 1)].into());
    }
}
