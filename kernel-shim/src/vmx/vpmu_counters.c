// SPDX-License-Identifier: GPL-2.0
/*
 * PMU passthrough: what the guest's selectors make of each counter, and counting
 * the instructions that KVM retires on the guest's behalf.
 */
#include "x86.h"
#include "pmu.h"
#include "vmx.h"

#define EVENTSEL_EVENT		(ARCH_PERFMON_EVENTSEL_EVENT | ARCH_PERFMON_EVENTSEL_UMASK)

/* The architectural events of these names. */
static const u16 event_codes[VPMU_NR_EVENTS] = {
	[VPMU_INSTRUCTIONS_RETIRED]		= 0xc0,
	[VPMU_BRANCH_INSTRUCTIONS_RETIRED]	= 0xc4,
};

static void classify_counter(struct vpmu_vmx *intel, struct kvm_pmc *pmc, bool interrupts,
			     bool in_ring_0)
{
	enum vpmu_event event;

	to_vpmu(pmc->vcpu)->running |= VPMU_COUNTERS;
	if (interrupts)
		__set_bit(pmc->idx, &intel->interrupting);
	if (in_ring_0)
		__set_bit(pmc->idx, &intel->in_ring_0);
	for (event = 0; event < VPMU_NR_EVENTS; event++) {
		if ((pmc->eventsel & EVENTSEL_EVENT) == event_codes[event])
			__set_bit(pmc->idx, &intel->counting[event]);
	}
}

static void classify_fixed_counter(struct vpmu_vmx *intel, struct kvm_pmc *pmc, u64 field)
{
	if (field & (INTEL_FIXED_0_KERNEL | INTEL_FIXED_0_USER))
		classify_counter(intel, pmc, field & INTEL_FIXED_0_ENABLE_PMI,
				 field & INTEL_FIXED_0_KERNEL);
}

static noinline void classify_features(struct vpmu_vcpu *vpmu, struct vpmu_vmx *intel)
{
	u64 slots = fixed_ctrl_field(intel->fixed_ctrl, VPMU_SLOTS_COUNTER);

	if (vpmu->features & KVM_VPMU_FEATURE_TOPDOWN &&
	    slots & (INTEL_FIXED_0_KERNEL | INTEL_FIXED_0_USER)) {
		vpmu->running |= VPMU_TOPDOWN;
		classify_fixed_counter(intel, &intel->topdown.slots, slots);
	}

	/* Linux turns PEBS off for moments, in which the buffer's PMI may be on its way. */
	if (vpmu->features & KVM_VPMU_FEATURE_PEBS && vpmu->running & VPMU_COUNTERS)
		intel->interrupting |= GLOBAL_STATUS_BUFFER_OVF;
}

void vpmu_classify_counters(struct kvm_vcpu *vcpu)
{
	struct vpmu_vmx *intel = to_vpmu_vmx(vcpu);
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);
	struct kvm_pmu *pmu = vcpu_to_pmu(vcpu);
	u32 i;

	vpmu->running &= ~(VPMU_COUNTERS | VPMU_TOPDOWN);
	intel->interrupting = 0;
	intel->in_ring_0 = 0;
	memset(intel->counting, 0, sizeof(intel->counting));

	for (i = 0; i < pmu->nr_arch_gp_counters; i++) {
		if (intel->eventsel[i] & ARCH_PERFMON_EVENTSEL_ENABLE)
			classify_counter(intel, &pmu->gp_counters[i],
					 intel->eventsel[i] & ARCH_PERFMON_EVENTSEL_INT,
					 intel->eventsel[i] & ARCH_PERFMON_EVENTSEL_OS);
	}
	for (i = 0; i < pmu->nr_arch_fixed_counters; i++)
		classify_fixed_counter(intel, &pmu->fixed_counters[i],
				       fixed_ctrl_field(intel->fixed_ctrl, i));
	if (vpmu->features)
		classify_features(vpmu, intel);

	/* GLOBAL_CTRL has no say here, since the guest can change it without an exit. */
	vpmu->may_interrupt = intel->interrupting || intel->unfiltered;
}

/* Catches up with what a trusted guest has written. */
void vpmu_read_eventsels(struct kvm_vcpu *vcpu)
{
	struct vpmu_vmx *intel = to_vpmu_vmx(vcpu);
	struct kvm_pmu *pmu = vcpu_to_pmu(vcpu);
	/* KVM calls IN_TXCP reserved, as only one counter has it. */
	u64 valid = ~pmu->reserved_bits | pmu->raw_event_mask;
	u64 changed = intel->fixed_ctrl;
	u32 i;

	rdmsrq(MSR_CORE_PERF_FIXED_CTR_CTRL, intel->fixed_ctrl);
	changed ^= intel->fixed_ctrl;
	for (i = 0; i < pmu->nr_arch_gp_counters; i++) {
		u64 known = intel->eventsel[i];

		rdmsrq(MSR_P6_EVNTSEL0 + i, intel->eventsel[i]);
		changed |= known ^ intel->eventsel[i];
	}
	if (!changed)
		return;

	for (i = 0; i < pmu->nr_arch_gp_counters; i++)
		pmu->gp_counters[i].eventsel = intel->eventsel[i] & valid;
	vpmu_set_fixed_ctrl(pmu, intel->fixed_ctrl & ~pmu->fixed_ctr_ctrl_rsvd);
	vpmu_classify_counters(vcpu);
}

/* Only counters that interrupt are considered, as the other status bits may stay set for long. */
bool vpmu_overflow_is_pending(struct kvm_vcpu *vcpu)
{
	struct vpmu_vmx *intel = to_vpmu_vmx(vcpu);
	u64 status, interrupting = intel->interrupting;

	if (to_vpmu(vcpu)->loaded & VPMU_EVENTSELS)
		interrupting = intel->status_bits &
			       ~(intel->pebs.enable | GLOBAL_STATUS_LBRS_FROZEN);
	if (!interrupting)
		return false;

	rdmsrq(MSR_CORE_PERF_GLOBAL_STATUS, status);
	return status & interrupting;
}

/* Adds one to a counter, wherever it is.  Returns true if it wrapped. */
static bool increment(struct vpmu_vcpu *vpmu, struct kvm_pmc *pmc)
{
	u32 msr = pmc_is_gp(pmc) ? MSR_IA32_PMC0 + pmc->idx :
				   MSR_CORE_PERF_FIXED_CTR0 + pmc->idx - KVM_FIXED_PMC_BASE_IDX;

	if (vpmu->loaded)
		rdmsrq(msr, pmc->counter);
	pmc->counter = (pmc->counter + 1) & pmc_bitmask(pmc);
	if (vpmu->loaded)
		wrmsrq(msr, pmc->counter);

	if (pmc->counter)
		return false;

	pmc_to_pmu(pmc)->global_status |= BIT_ULL(pmc->idx);
	if (vpmu->loaded)
		wrmsrq(VPMU_MSR_GLOBAL_STATUS_SET, BIT_ULL(pmc->idx));
	return true;
}

static noinline void increment_counters(struct kvm_vcpu *vcpu, unsigned long counters)
{
	struct vpmu_vmx *intel = to_vpmu_vmx(vcpu);
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);
	struct kvm_pmc *pmc;
	bool pmi = false;
	int i;

	guard(irqsave)();

	kvm_for_each_pmc(vcpu_to_pmu(vcpu), pmc, i, &counters) {
		if (kvm_pmu_cpl_matches(pmc) && increment(vpmu, pmc))
			pmi |= test_bit(i, &intel->interrupting);
	}
	if (!pmi)
		return;

	vpmu_freeze_lbr(vcpu);
	vpmu_raise_emulated_pmi(vcpu);
}

static __always_inline void count_event(struct kvm_vcpu *vcpu, enum vpmu_event event, u64 counters)
{
	counters &= to_vpmu_vmx(vcpu)->counting[event];
	if (counters)
		increment_counters(vcpu, counters);
}

static noinline void read_eventsels_and_count(struct kvm_vcpu *vcpu, enum vpmu_event event)
{
	guard(irqsave)();
	if (to_vpmu(vcpu)->loaded)
		vpmu_read_eventsels(vcpu);
	count_event(vcpu, event, vcpu_to_pmu(vcpu)->global_ctrl);
}

/* The upper half of a selector has no say in whether an emulated instruction counts. */
static __always_inline bool eventsels_are_known(struct vpmu_vmx *intel, u64 counters)
{
	unsigned long gp;

	for (gp = (u32)counters; gp; gp &= gp - 1) {
		if ((u32)vpmu_rdmsr_untraced(MSR_P6_EVNTSEL0 + __ffs(gp)) !=
		    (u32)intel->eventsel[__ffs(gp)])
			return false;
	}
	return !(counters >> KVM_FIXED_PMC_BASE_IDX) ||
	       (u32)vpmu_rdmsr_untraced(MSR_CORE_PERF_FIXED_CTR_CTRL) == (u32)intel->fixed_ctrl;
}

/* An instruction that exits never retires, so the hardware has not counted it. */
void vpmu_count_emulated(struct kvm_vcpu *vcpu, enum vpmu_event event)
{
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);
	u64 counters = vcpu_to_pmu(vcpu)->global_ctrl;

	/* In domain scope the counters are running, and count the emulation instead. */
	if (vpmu->domain_scope)
		return;

	/*
	 * IRQs may be on, so the registers may be saved meanwhile.  Only the next
	 * entry loads them again, so if they are still loaded, they were throughout.
	 */
	if (READ_ONCE(vpmu->loaded) & VPMU_EVENTSELS) {
		counters &= vpmu_rdmsr_untraced(VPMU_MSR_GLOBAL_INUSE);
		if (unlikely(!eventsels_are_known(to_vpmu_vmx(vcpu), counters) ||
			     !READ_ONCE(vpmu->loaded))) {
			read_eventsels_and_count(vcpu, event);
			return;
		}
	}
	count_event(vcpu, event, counters);
}
