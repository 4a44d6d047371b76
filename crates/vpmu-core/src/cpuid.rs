//! Every change that a mode makes to the guest's CPUID. Each one only hides something.

use crate::{Mode, Provider};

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
    whole_leaf(0xa),               // Intel's architectural performance monitoring
    feature(1, ECX, 15),           // IA32_PERF_CAPABILITIES
    feature(0x8000_0001, ECX, 23), // AMD's core counters
    whole_leaf(0x8000_0022),       // AMD's PerfMonV2
];

const WITH_THE_SHIM: &[Hidden] = &[
    feature(1, ECX, 5), // VMX: the shim does not follow the guest into a nested one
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
    fn other_subleaves_are_left_alone() {
        assert_eq!(with_shim(Mode::Direct, 7, 1, EVERYTHING), EVERYTHING);
    }
}
