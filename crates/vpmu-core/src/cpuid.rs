//! Every change that a mode makes to the guest's CPUID. A mode only hides, and a feature only shows.

use crate::abi::{self, Core};
use crate::feature::ShimFeatures;
use crate::{Feature, Mode, Provider, amd};

const EAX: usize = 0;
const ECX: usize = 2;
const EDX: usize = 3;

/// Bits to clear in subleaf 0 of a leaf.
struct Hidden {
    leaf: u32,
    bits: [u32; 4],
}

const fn feature(leaf: u32, register: usize, bit: u32) -> Hidden {
    let mut bits = [0; 4];
    bits[register] = 1 << bit;
    Hidden { leaf, bits }
}

const fn whole_leaf(leaf: u32) -> Hidden {
    Hidden { leaf, bits: [!0; 4] }
}

/// KVM provides these through host perf, which only an emulated PMU has.
const NEEDS_HOST_PERF: &[Hidden] = &[
    feature(1, EDX, 21), // The debug store, for PEBS and BTS
    feature(1, ECX, 2),  // Its 64-bit layout
    feature(1, ECX, 4),  // Its filtering by ring
    feature(7, EDX, 19), // Architectural LBR
];

const WITHOUT_PMU: &[Hidden] = &[
    whole_leaf(0xa),                      // Intel's architectural performance monitoring
    feature(1, ECX, 15),                  // IA32_PERF_CAPABILITIES
    feature(amd::FEATURES_LEAF, ECX, 23), // AMD's core counters
    whole_leaf(amd::PERFMON_LEAF),        // AMD's PerfMonV2
];

const WITH_THE_SHIM: &[Hidden] = &[
    feature(1, ECX, 5), // VMX: the shim does not follow the guest into a nested one
    feature(amd::FEATURES_LEAF, ECX, 2), // SVM, likewise
    feature(amd::FEATURES_LEAF, ECX, 10), // IBS, whose registers the shim does not switch
];

pub fn adjust(
    mode: Mode,
    provider: Option<Provider>,
    leaf: u32,
    subleaf: u32,
    mut registers: [u32; 4],
) -> [u32; 4] {
    let tables: &[&[Hidden]] = match mode {
        Mode::Off => &[NEEDS_HOST_PERF, WITHOUT_PMU],
        Mode::Emulated => &[],
        _ if provider == Some(Provider::Upstream) => &[NEEDS_HOST_PERF],
        _ => &[NEEDS_HOST_PERF, WITH_THE_SHIM],
    };
    for hidden in
        tables.iter().copied().flatten().filter(|hidden| hidden.leaf == leaf && subleaf == 0)
    {
        for (register, bits) in registers.iter_mut().zip(hidden.bits) {
            *register &= !bits;
        }
    }
    registers
}

/// The model that has only the efficient cores of this one.
fn signature_of_atom(signature: u32) -> u32 {
    const ALDER_LAKE_N: u32 = 0xb_06e0;
    const SIERRA_FOREST: u32 = 0xa_06f0;
    let model = signature >> 12 & 0xf0 | signature >> 4 & 0xf;
    let has_gracemont = matches!(model, 0x97 | 0x9a | 0xb7 | 0xba | 0xbe | 0xbf);
    if has_gracemont { ALDER_LAKE_N } else { SIERRA_FOREST }
}

/// Shows the PMU of one kind of core of a hybrid CPU, of which KVM shows nothing. `perfmon_leaf` is
/// the host's.
///
/// On a hybrid CPU, Linux gives each event that names no PMU to the performance cores. So the others
/// are shown as a CPU that has only their kind.
pub fn show_core(
    core: Core,
    perfmon_leaf: [u32; 4],
    leaf: u32,
    mut registers: [u32; 4],
) -> [u32; 4] {
    let is_efficient = core.core_type == abi::KVM_VPMU_CORE_EFFICIENT;
    match leaf {
        1 => {
            registers[ECX] |= 1 << 15;
            if is_efficient {
                registers[EAX] = signature_of_atom(registers[EAX]);
            }
        }
        // Without this bit, Linux does not look at the type.
        7 if !is_efficient => registers[EDX] |= 1 << 15,
        0xa => {
            let [eax, ebx, _, edx] = perfmon_leaf;
            registers = [eax & !0xffff | core.nr_gp_counters << 8 | 2, ebx, 0, edx & !0x1f | 3];
        }
        0x1a => registers = [core.core_type << 24, 0, 0, 0],
        _ => {}
    }
    registers
}

/// Shows the shim's features on Intel, in subleaf 0 of a leaf. `lbr_leaf` is the host's.
pub fn show(
    features: ShimFeatures,
    lbr_leaf: [u32; 4],
    leaf: u32,
    mut registers: [u32; 4],
) -> [u32; 4] {
    match leaf {
        1 if features.has(Feature::Pebs) => {
            registers[EDX] |= 1 << 21;
            registers[ECX] |= 1 << 2;
        }
        7 if features.has(Feature::Lbr) => registers[EDX] |= 1 << 19,
        // Told of an earlier version, Linux would program load latency as older CPUs need it.
        0xa if !features.is_empty() => {
            let fixed = if features.has(Feature::TopDown) { 4 } else { 3 };
            registers[EAX] = registers[EAX] & !0xff | 5;
            registers[ECX] = (1 << fixed) - 1;
            registers[EDX] = registers[EDX] & !0x1f | fixed;
        }
        // The guest gets only the greatest depth, and no counts of events in its records.
        0x1c if features.has(Feature::Lbr) => {
            let [eax, ebx, ecx, _] = lbr_leaf;
            let depth = (eax & 0xff).checked_ilog2().map_or(0, |bit| 1 << bit);
            registers = [eax & 0b11 << 30 | depth, ebx & 0b111, ecx & 0b111, 0];
        }
        _ => {}
    }
    registers
}

#[cfg(test)]
mod tests {
    use super::*;

    const EVERYTHING: [u32; 4] = [!0; 4];

    fn with_shim(mode: Mode, leaf: u32, subleaf: u32, registers: [u32; 4]) -> [u32; 4] {
        adjust(mode, mode.is_passthrough().then_some(Provider::Shim), leaf, subleaf, registers)
    }

    #[test]
    fn upstreams_pmu_leaves_nested_vmx() {
        let adjusted = adjust(Mode::Mediated, Some(Provider::Upstream), 1, 0, EVERYTHING);
        assert_eq!(adjusted, [!0, !0, !0x14, !0x20_0000]);
    }

    #[test]
    fn only_off_hides_the_perfmon_leaf() {
        for &mode in Mode::ALL {
            let expected = if mode == Mode::Off { [0; 4] } else { EVERYTHING };
            assert_eq!(with_shim(mode, 0xa, 0, EVERYTHING), expected, "{mode}");
        }
    }

    #[test]
    fn passthrough_hides_vmx_and_the_debug_store_but_keeps_perf_capabilities() {
        assert_eq!(with_shim(Mode::Direct, 1, 0, EVERYTHING), [!0, !0, !0x34, !0x20_0000]);
        assert_eq!(with_shim(Mode::Emulated, 1, 0, EVERYTHING), EVERYTHING);
    }

    #[test]
    fn passthrough_hides_svm_and_ibs() {
        assert_eq!(with_shim(Mode::Direct, 0x8000_0001, 0, EVERYTHING), [!0, !0, !0x404, !0]);
    }

    #[test]
    fn features_show_perfmon_v5_and_one_depth_and_showing_them_again_changes_nothing() {
        let granite_rapids = [0x4000_000b, 7, 0xf_0007, 0];
        let topdown = ShimFeatures::default().and(Feature::TopDown);
        let lbr = ShimFeatures::default().and(Feature::Lbr);
        for (features, leaf, of_kvm, expected) in [
            (topdown, 0xa, [0x0830_0802, 0, 0, 0x8603], [0x0830_0805, 0, 0xf, 0x8604]),
            (lbr, 0xa, [0x0830_0802, 0, 0, 0x8603], [0x0830_0805, 0, 7, 0x8603]),
            (lbr, 0x1c, [0; 4], [0x4000_0008, 7, 7, 0]),
            (topdown, 0x1c, [0; 4], [0; 4]),
        ] {
            assert_eq!(show(features, granite_rapids, leaf, of_kvm), expected);
            assert_eq!(show(features, granite_rapids, leaf, expected), expected);
        }
    }

    #[test]
    fn efficient_cores_are_shown_as_the_model_that_has_only_them() {
        let (raptor_lake, meteor_lake) = (0xb_0671, 0xa_06a4);
        for (host, atom) in [(raptor_lake, 0xb_06e0), (meteor_lake, 0xa_06f0)] {
            assert_eq!([host, atom].map(signature_of_atom), [atom; 2]);
        }
    }

    #[test]
    fn other_subleaves_are_left_alone() {
        assert_eq!(with_shim(Mode::Direct, 7, 1, EVERYTHING), EVERYTHING);
    }
}
