// SPDX-License-Identifier: GPL-2.0
/*
 * PMU passthrough: fixed counter 3, which counts slots, and PERF_METRICS, which
 * says what share of them went where.
 *
 * The shares have eight bits, so saving and restoring them rounds them.  After a
 * few hundred switches, what the guest adds between two would always be rounded
 * away.  So once a switch has come into a measurement, the hardware starts from
 * zero at each load, the sum is kept here, and the guest's reads trap.  That ends
 * when the guest writes either register, as Linux does after each read.
 */
#include "x86.h"
#include "pmu.h"
#include "vmx.h"

#define SLOTS_EVENT	0x01a4
#define RDPMC_SLOTS	(INTEL_PMC_FIXED_RDPMC_BASE | VPMU_SLOTS_COUNTER)

void vpmu_topdown_vcpu_create(struct kvm_vcpu *vcpu)
{
	to_vpmu_vmx(vcpu)->topdown.slots = (struct kvm_pmc) {
		.type = KVM_PMC_FIXED,
		.idx = INTEL_PMC_IDX_FIXED_SLOTS,
		.eventsel = SLOTS_EVENT,
		.vcpu = vcpu,
	};
}

static void add_slots(struct vpmu_topdown *topdown, u64 slots, u64 metrics)
{
	u64 total = topdown->slots.counter + slots;
	u32 i;

	topdown->slots.counter = total;
	if (!slots)
		return;

	topdown->metrics = 0;
	for (i = 0; i < ARRAY_SIZE(topdown->weights); i++) {
		topdown->weights[i] += slots * (u8)(metrics >> 8 * i);
		topdown->metrics |= DIV64_U64_ROUND_CLOSEST(topdown->weights[i], total) << 8 * i;
	}
}

static void start_from(struct vpmu_topdown *topdown, u64 slots, u64 metrics)
{
	memset(topdown->weights, 0, sizeof(topdown->weights));
	topdown->slots.counter = 0;
	topdown->metrics = metrics;
	topdown->was_switched = false;
	add_slots(topdown, slots, metrics);
}

u8 vpmu_topdown_wanted(struct kvm_vcpu *vcpu)
{
	struct vpmu_vmx *intel = to_vpmu_vmx(vcpu);
	struct vpmu_topdown *topdown = &intel->topdown;

	/* A counter in its upper half is meant to overflow, so the hardware needs it. */
	if (to_vpmu(vcpu)->running & VPMU_TOPDOWN && topdown->was_switched &&
	    topdown->slots.counter <= pmc_bitmask(&topdown->slots) / 2)
		return VPMU_TOPDOWN | VPMU_TOPDOWN_SUM;

	/* RDPMC reaches both registers, and a trusted guest can start the counter unseen. */
	return topdown->slots.counter || topdown->metrics || intel->unfiltered ? VPMU_TOPDOWN : 0;
}

/* Both registers are zero before this.  The metrics are shares of the slots, so they come last. */
void vpmu_topdown_load(struct kvm_vcpu *vcpu)
{
	struct vpmu_topdown *topdown = &to_vpmu_vmx(vcpu)->topdown;

	wrmsrq(MSR_CORE_PERF_FIXED_CTR3, topdown->slots.counter);
	wrmsrq(MSR_PERF_METRICS, topdown->metrics);
}

void vpmu_topdown_save(struct kvm_vcpu *vcpu)
{
	struct vpmu_topdown *topdown = &to_vpmu_vmx(vcpu)->topdown;
	u64 slots = vpmu_rdpmc(RDPMC_SLOTS);
	u64 metrics = vpmu_rdpmc(INTEL_PMC_FIXED_RDPMC_METRICS);

	if (to_vpmu(vcpu)->loaded & VPMU_TOPDOWN_SUM) {
		add_slots(topdown, slots, metrics);
		topdown->slots.counter &= pmc_bitmask(&topdown->slots);
	} else if (slots != topdown->slots.counter || metrics != topdown->metrics) {
		start_from(topdown, slots, metrics);
		topdown->was_switched = true;
	}
}

/* Returns false if the access faults. */
bool vpmu_access_topdown(struct kvm_vcpu *vcpu, struct msr_data *msr, bool read)
{
	/* The upper four shares came with the core that brought architectural LBR. */
	u64 metrics_bits = boot_cpu_has(X86_FEATURE_ARCH_LBR) ? U64_MAX : U32_MAX;
	struct vpmu_topdown *topdown = &to_vpmu_vmx(vcpu)->topdown;
	bool is_slots = msr->index == MSR_CORE_PERF_FIXED_CTR3;

	vpmu_put(vcpu);
	if (read) {
		msr->data = is_slots ? topdown->slots.counter : topdown->metrics;
		return true;
	}
	if (msr->data & ~(is_slots ? pmc_bitmask(&topdown->slots) : metrics_bits))
		return false;

	start_from(topdown, is_slots ? msr->data : topdown->slots.counter,
		   is_slots ? topdown->metrics : msr->data);
	return true;
}

/* The CPU or KVM's emulator has checked the privilege.  Returns false if KVM is to go on. */
bool vpmu_rdpmc_topdown(struct kvm_vcpu *vcpu, u32 counter, u64 *data)
{
	struct vpmu_topdown *topdown = &to_vpmu_vmx(vcpu)->topdown;

	if (!(to_vpmu(vcpu)->features & KVM_VPMU_FEATURE_TOPDOWN) ||
	    (counter != RDPMC_SLOTS && counter != INTEL_PMC_FIXED_RDPMC_METRICS))
		return false;

	vpmu_put(vcpu);
	*data = counter == RDPMC_SLOTS ? topdown->slots.counter : topdown->metrics;
	return true;
}
