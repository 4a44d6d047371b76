//! Every change that the VMM makes to KVM's CPUID; those of the PMU mode are vpmu-core's.
//!
//! The guest is one package with a core for each vCPU and no SMT. A vCPU's APIC ID is its index.

use kvm_bindings::{CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, kvm_cpuid_entry2};
use vpmu_core::VmPmu;

use crate::xsave::XTILEDATA;

const TOPOLOGY_LEAVES: [u32; 2] = [0xb, 0x1f];

/// Replaces bits `low` to `high` of a register.
fn set_field(register: &mut u32, low: u32, high: u32, value: u32) {
    let mask = u32::MAX >> (31 - high) >> low << low;
    *register = *register & !mask | (value.min(mask >> low) << low);
}

#[derive(Clone, Copy)]
pub struct Place {
    pub index: u32,
    pub cpus: u32,
}

impl Place {
    /// The number of APIC IDs that the package spans.
    fn ids(self) -> u32 {
        self.cpus.next_power_of_two()
    }

    fn describe(self, leaf: &mut kvm_cpuid_entry2) {
        const TSC_DEADLINE_TIMER: u32 = 1 << 24;
        const HYPERVISOR: u32 = 1 << 31;
        let is_cache = leaf.eax & 0x1f != 0;
        let is_last_level_cache = leaf.eax >> 5 & 7 >= 3;
        match leaf.function {
            1 => {
                set_field(&mut leaf.ebx, 24, 31, self.index);
                set_field(&mut leaf.ebx, 16, 23, self.ids());
                // Says that the count above is valid.
                set_field(&mut leaf.edx, 28, 28, (self.cpus > 1).into());
                // KVM emulates the timer on any host, but older versions leave its bit to us.
                leaf.ecx |= TSC_DEADLINE_TIMER | HYPERVISOR;
                // VMX. A snapshot holds no nested guest, and passthrough follows none.
                set_field(&mut leaf.ecx, 5, 5, 0);
            }
            // SVM is hidden too, as the guest gets no nested virtualization.
            0x8000_0001 => set_field(&mut leaf.ecx, 2, 2, 0),
            // Intel's and AMD's caches: only the last level is shared.
            4 | 0x8000_001d if is_cache => {
                set_field(
                    &mut leaf.eax,
                    14,
                    25,
                    if is_last_level_cache { self.ids() - 1 } else { 0 },
                );
                if leaf.function == 4 {
                    set_field(&mut leaf.eax, 26, 31, self.ids() - 1);
                }
            }
            // AMD's count of threads, and the width of their IDs. Intel's software ignores them.
            0x8000_0008 => {
                set_field(&mut leaf.ecx, 0, 7, self.cpus - 1);
                set_field(&mut leaf.ecx, 12, 15, self.ids().ilog2());
            }
            // AMD's APIC ID, core and node.
            0x8000_001e => [leaf.eax, leaf.ebx, leaf.ecx] = [self.index, self.index, 0],
            _ => {}
        }
    }

    /// The thread level, the core level, and the end of the list.
    fn topology_levels(self, function: u32) -> impl Iterator<Item = kvm_cpuid_entry2> {
        let (thread, core, end) = ((1, 0, 1), (2, self.ids().ilog2(), self.cpus), (0, 0, 0));
        (0..).zip([thread, core, end]).map(move |(index, (level_type, id_shift, count))| {
            kvm_cpuid_entry2 {
                function,
                index,
                flags: KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
                eax: id_shift,
                ebx: count,
                ecx: level_type << 8 | index,
                edx: self.index,
                ..Default::default()
            }
        })
    }

    fn apply(self, supported: &[kvm_cpuid_entry2]) -> Vec<kvm_cpuid_entry2> {
        let mut leaves: Vec<_> = supported
            .iter()
            .copied()
            .filter(|leaf| !TOPOLOGY_LEAVES.contains(&leaf.function))
            .collect();
        leaves.iter_mut().for_each(|leaf| self.describe(leaf));
        let offered = |function: &u32| supported.iter().any(|leaf| leaf.function == *function);
        leaves.extend(
            TOPOLOGY_LEAVES
                .into_iter()
                .filter(offered)
                .flat_map(|function| self.topology_levels(function)),
        );
        leaves
    }
}

/// Without the permission for AMX's tiles, KVM still shows its instructions. Before Linux 6.4 it
/// also shows the tiles' configuration, which a guest faults on when it enables that alone.
fn hide_amx_without_tiles(leaves: &mut [kvm_cpuid_entry2]) {
    const XTILECFG: u32 = 17;
    const AMX_BF16_TILE_AND_INT8: u32 = 1 << 22 | 1 << 24 | 1 << 25;
    const AMX_FP16: u32 = 1 << 21;
    const AMX_COMPLEX: u32 = 1 << 8;

    let shows_tiles = |leaf: &kvm_cpuid_entry2| {
        (leaf.function, leaf.index) == (0xd, 0) && leaf.eax & 1 << XTILEDATA != 0
    };
    if leaves.iter().any(shows_tiles) {
        return;
    }
    for leaf in leaves {
        match (leaf.function, leaf.index) {
            (7, 0) => leaf.edx &= !AMX_BF16_TILE_AND_INT8,
            (7, 1) => [leaf.eax, leaf.edx] = [leaf.eax & !AMX_FP16, leaf.edx & !AMX_COMPLEX],
            (0xd, 0) => leaf.eax &= !(1 << XTILECFG),
            (0xd, XTILECFG) | (0x1d | 0x1e, _) => [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx] = [0; 4],
            _ => {}
        }
    }
}

pub fn for_vcpu(
    supported: &CpuId,
    place: Place,
    pmu: &VmPmu,
) -> Result<CpuId, vmm_sys_util::fam::Error> {
    let mut leaves = place.apply(supported.as_slice());
    hide_amx_without_tiles(&mut leaves);
    for leaf in &mut leaves {
        [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx] =
            pmu.adjust_cpuid(leaf.function, leaf.index, [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx]);
    }
    CpuId::from_entries(&leaves)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn leaf(function: u32, eax: u32) -> kvm_cpuid_entry2 {
        kvm_cpuid_entry2 { function, eax, ..Default::default() }
    }

    #[test]
    fn third_of_three_vcpus_is_core_two_of_a_package_of_four_ids() {
        let (level_1_data, level_3) = (0xfc00_4121, 0x0163);
        let leaves = Place { index: 2, cpus: 3 }.apply(&[
            leaf(1, 0),
            leaf(4, level_1_data),
            leaf(4, level_3),
            leaf(0xb, 0),
        ]);
        assert_eq!(leaves[0].ebx, 0x0204_0000);
        assert_eq!([leaves[1].eax, leaves[2].eax], [0x0c00_0121, 0x0c00_c163]);
        let levels: Vec<_> =
            leaves[3..].iter().map(|leaf| [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx]).collect();
        assert_eq!(levels, [[0, 1, 0x100, 2], [2, 3, 0x201, 2], [0, 0, 2, 2]]);
    }

    #[test]
    fn counts_too_large_for_the_legacy_fields_saturate() {
        let leaves = Place { index: 253, cpus: 254 }.apply(&[leaf(1, 0), leaf(4, 0x21)]);
        assert_eq!([leaves[0].ebx, leaves[1].eax], [0xfdff_0000, 0xfc00_0021]);
    }

    #[test]
    fn amx_is_shown_whole_or_not_at_all() {
        let shown = |components| {
            let features = kvm_cpuid_entry2 { edx: 0x03c0_0000, ..leaf(7, 0) };
            let mut leaves = [features, leaf(0xd, components), leaf(0x1d, 1)];
            hide_amx_without_tiles(&mut leaves);
            [leaves[0].edx, leaves[1].eax, leaves[2].eax]
        };
        assert_eq!(shown(0x6_02e7), [0x03c0_0000, 0x6_02e7, 1]);
        // The bit that stays is AVX512-FP16's.
        for without_tiles in [0x2_02e7, 0x02e7] {
            assert_eq!(shown(without_tiles), [0x0080_0000, 0x02e7, 0]);
        }
    }
}
