// SPDX-License-Identifier: GPL-2.0
/*
 * PMU passthrough: the counters of each kind of core of a hybrid CPU.
 *
 * Perf does not tell KVM of them, so they are read from CPUID as perf reads them.
 */
#include "x86.h"
#include "pmu.h"
#include "vmx.h"

#define PERFMON_LEAF		0xa
#define PERFMON_EXT_LEAF	0x23
#define COUNTERS_SUBLEAF	1

/* This is what both kinds have. */
void __init vpmu_read_common_counters(struct x86_pmu_capability *pmu)
{
	union cpuid10_eax eax;
	union cpuid10_edx edx;
	u32 ebx, ecx;

	cpuid(PERFMON_LEAF, &eax.full, &ebx, &ecx, &edx.full);
	*pmu = (struct x86_pmu_capability) {
		.version = eax.split.version_id,
		.num_counters_gp = eax.split.num_counters,
		.num_counters_fixed = edx.split.num_counters_fixed,
		.bit_width_gp = eax.split.bit_width,
		.bit_width_fixed = edx.split.bit_width_fixed,
		.events_mask = ebx,
		.events_mask_len = eax.split.mask_length,
	};
}

/* Makes the common counters those of the core that this runs on. */
void __init vpmu_add_own_counters(struct kvm_vpmu_core *core)
{
	u32 gp, fixed, unused;

	if (boot_cpu_has(X86_FEATURE_ARCH_PERFMON_EXT) &&
	    cpuid_eax(PERFMON_EXT_LEAF) & BIT(COUNTERS_SUBLEAF)) {
		cpuid_count(PERFMON_EXT_LEAF, COUNTERS_SUBLEAF, &gp, &fixed, &unused, &unused);
		core->nr_gp_counters = fls(gp);
		core->nr_fixed_counters = fls(fixed);
	} else if (core->type == KVM_VPMU_CORE_PERFORMANCE) {
		/* Alder Lake and Raptor Lake show these only if the other cores are turned off. */
		core->nr_gp_counters = KVM_MAX_NR_INTEL_GP_COUNTERS;
		core->nr_fixed_counters = VPMU_MAX_FIXED_COUNTERS;
	}
}
