// SPDX-License-Identifier: GPL-2.0
/*
 * PMU passthrough: the registers that some events have beside their selectors.
 *
 * Writes trap, so the guest's values are always known.  On the cores below, each
 * thread has its own registers.
 */
#include <asm/cpu_device_id.h>
#include <asm/intel-family.h>

#include "x86.h"
#include "pmu.h"
#include "vmx.h"

static const struct {
	u32 msr;
	u8 feature;
} extra_regs[VPMU_NR_EXTRA_REGS] = {
	{ MSR_OFFCORE_RSP_0, KVM_VPMU_FEATURE_EXTRA_REGS },
	{ MSR_OFFCORE_RSP_1, KVM_VPMU_FEATURE_EXTRA_REGS },
	{ MSR_PEBS_FRONTEND, KVM_VPMU_FEATURE_EXTRA_REGS },
	{ MSR_PEBS_LD_LAT_THRESHOLD, KVM_VPMU_FEATURE_PEBS },
};

/* The bits that each register takes without a fault, in the order above. */
static const u64 sunny_cove[] = { 0x3fffffbfff, 0x3fffffbfff, 0x7fff17, 0xffff };
static const u64 golden_cove[] = { 0x3fffffffff, 0x3fffffffff, 0x7fff1f, 0xffff };

static const struct x86_cpu_id known_cores[] __initconst = {
	X86_MATCH_VFM(INTEL_ICELAKE_X, sunny_cove),
	X86_MATCH_VFM(INTEL_ICELAKE_D, sunny_cove),
	X86_MATCH_VFM(INTEL_ICELAKE, sunny_cove),
	X86_MATCH_VFM(INTEL_ICELAKE_L, sunny_cove),
	X86_MATCH_VFM(INTEL_TIGERLAKE, sunny_cove),
	X86_MATCH_VFM(INTEL_TIGERLAKE_L, sunny_cove),
	X86_MATCH_VFM(INTEL_ROCKETLAKE, sunny_cove),
	X86_MATCH_VFM(INTEL_SAPPHIRERAPIDS_X, golden_cove),
	X86_MATCH_VFM(INTEL_EMERALDRAPIDS_X, golden_cove),
	X86_MATCH_VFM(INTEL_GRANITERAPIDS_X, golden_cove),
	X86_MATCH_VFM(INTEL_GRANITERAPIDS_D, golden_cove),
	X86_MATCH_VFM(INTEL_ALDERLAKE, golden_cove),
	X86_MATCH_VFM(INTEL_ALDERLAKE_L, golden_cove),
	X86_MATCH_VFM(INTEL_RAPTORLAKE, golden_cove),
	X86_MATCH_VFM(INTEL_RAPTORLAKE_P, golden_cove),
	X86_MATCH_VFM(INTEL_RAPTORLAKE_S, golden_cove),
	{}
};

static const u64 *valid_bits __ro_after_init;

/* Perf writes these only as it starts an event, and lends the PMU without stopping any. */
static DEFINE_PER_CPU(u64 [VPMU_NR_EXTRA_REGS], host_extra_regs);

/* Returns whether the CPU's registers are known and there.  A hypervisor below may lack them. */
bool __init vpmu_extra_regs_init(void)
{
	const struct x86_cpu_id *core = x86_match_cpu(known_cores);
	u64 value;
	u32 i;

	if (!core)
		return false;

	for (i = 0; i < VPMU_NR_EXTRA_REGS; i++) {
		if (rdmsrq_safe(extra_regs[i].msr, &value))
			return false;
	}
	valid_bits = (const u64 *)core->driver_data;
	return true;
}

static bool needs_extra_reg(u64 eventsel)
{
	switch (eventsel & ARCH_PERFMON_EVENTSEL_EVENT) {
	/* The offcore responses of Golden Cove, and of Sunny Cove. */
	case 0x2a ... 0x2b:
	case 0xb7:
	case 0xbb:
	/* The frontend's register serves three events. */
	case 0xad:
	case 0xc2:
	case 0xc6:
	/* The latency of loads. */
	case 0xcd:
		return true;
	default:
		return false;
	}
}

u8 vpmu_extra_regs_wanted(struct kvm_vcpu *vcpu)
{
	struct vpmu_vmx *intel = to_vpmu_vmx(vcpu);
	u32 i;

	/* A trusted guest's selectors can change unseen. */
	if (intel->unfiltered)
		return memchr_inv(intel->extra_regs, 0, sizeof(intel->extra_regs)) ?
		       VPMU_EXTRA_REGS : 0;

	for (i = 0; i < ARRAY_SIZE(intel->eventsel); i++) {
		if (intel->eventsel[i] && needs_extra_reg(intel->eventsel[i]))
			return VPMU_EXTRA_REGS;
	}
	return 0;
}

void vpmu_extra_regs_load(struct kvm_vcpu *vcpu)
{
	u64 *host = *this_cpu_ptr(&host_extra_regs);
	u32 i;

	for (i = 0; i < VPMU_NR_EXTRA_REGS; i++) {
		rdmsrq(extra_regs[i].msr, host[i]);
		vpmu_replace_msr(extra_regs[i].msr, host[i], to_vpmu_vmx(vcpu)->extra_regs[i]);
	}
}

void vpmu_extra_regs_save(struct kvm_vcpu *vcpu)
{
	u64 *host = *this_cpu_ptr(&host_extra_regs);
	u32 i;

	for (i = 0; i < VPMU_NR_EXTRA_REGS; i++)
		vpmu_replace_msr(extra_regs[i].msr, to_vpmu_vmx(vcpu)->extra_regs[i], host[i]);
}

/* Returns the register's index, or a negative number if the guest has no such register. */
int vpmu_find_extra_reg(struct kvm_vcpu *vcpu, u32 msr)
{
	int i = VPMU_NR_EXTRA_REGS;

	while (i--) {
		if (extra_regs[i].msr == msr && to_vpmu(vcpu)->features & extra_regs[i].feature)
			break;
	}
	return i;
}

/* Runs with IRQs off.  Returns false if the write faults. */
bool vpmu_write_extra_reg(struct kvm_vcpu *vcpu, int index, u64 value)
{
	u64 *known = &to_vpmu_vmx(vcpu)->extra_regs[index];

	if (value & ~valid_bits[index])
		return false;

	if (to_vpmu(vcpu)->loaded & VPMU_EXTRA_REGS)
		vpmu_replace_msr(extra_regs[index].msr, *known, value);
	*known = value;
	return true;
}
