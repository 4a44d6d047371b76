// SPDX-License-Identifier: GPL-2.0
/*
 * PMU passthrough: what the guest's selectors make of each counter, and counting
 * the instructions that KVM retires on the guest's behalf.
 */
#include "x86.h"
#include "pmu.h"
#include "svm.h"

#define EVENTSEL_CONTROLS	(ARCH_PERFMON_EVENTSEL_USR | ARCH_PERFMON_EVENTSEL_OS | \
				 ARCH_PERFMON_EVENTSEL_INT | ARCH_PERFMON_EVENTSEL_ENABLE)

/* With this event, an odd counter extends the one before it. */
#define MERGE_EVENT		AMD64_EVENTSEL_EVENT

#define COUNTER_TOP_BIT		BIT_ULL(47)

/* Neither has a unit mask. */
static const u16 event_codes[VPMU_NR_EVENTS] = {
	[VPMU_INSTRUCTIONS_RETIRED]		= 0xc0,
	[VPMU_BRANCH_INSTRUCTIONS_RETIRED]	= 0xc2,
};

static u64 read_counter(struct kvm_vcpu *vcpu, u32 i)
{
	return READ_ONCE(to_vpmu_svm(vcpu)->counts_are_live) ?
	       vpmu_rdpmc(i) : vcpu_to_pmu(vcpu)->gp_counters[i].counter;
}

/*
 * A guest without PerfMonV2 acknowledges nothing, so it is judged as its own handler
 * would be: a counter that it has not wound back is a positive one.
 */
static noinline u8 positive_counters(struct kvm_vcpu *vcpu, unsigned long counters)
{
	u8 positive = 0;

	for (; counters; counters &= counters - 1) {
		if (!(read_counter(vcpu, __ffs(counters)) & COUNTER_TOP_BIT))
			positive |= BIT(__ffs(counters));
	}
	return positive;
}

/* The counters that interrupt and have overflowed.  May be called in an NMI. */
u8 svm_vpmu_overflows(struct kvm_vcpu *vcpu)
{
	struct vpmu_svm *amd = to_vpmu_svm(vcpu);
	struct kvm_pmu *pmu = vcpu_to_pmu(vcpu);
	unsigned long counters = READ_ONCE(amd->interrupting);

	if (!counters)
		return 0;
	if (pmu->version < 2)
		return positive_counters(vcpu, counters);
	if (!READ_ONCE(amd->counts_are_live))
		return counters & pmu->global_status;
	return counters & vpmu_rdmsr_untraced(MSR_AMD64_PERF_CNTR_GLOBAL_STATUS);
}

/* Brings the counts in struct kvm_pmu up to date, and leaves them in the hardware too. */
void svm_vpmu_read_counters(struct kvm_vcpu *vcpu)
{
	struct kvm_pmu *pmu = vcpu_to_pmu(vcpu);
	u32 i;

	lockdep_assert_irqs_disabled();

	for (i = 0; i < pmu->nr_arch_gp_counters; i++)
		pmu->gp_counters[i].counter = read_counter(vcpu, i) &
					      pmu->counter_bitmask[KVM_PMC_GP];
}

static u64 eventsel_for_hardware(struct kvm_pmc *pmc)
{
	u64 eventsel = pmc->eventsel & (AMD64_RAW_EVENT_MASK | EVENTSEL_CONTROLS);

	if (!(eventsel & ARCH_PERFMON_EVENTSEL_ENABLE))
		return 0;
	/* It counts nothing of its own, so no filter need name it. */
	if ((eventsel & AMD64_EVENTSEL_EVENT) == MERGE_EVENT)
		return pmc->idx % 2 ? MERGE_EVENT | ARCH_PERFMON_EVENTSEL_ENABLE : 0;
	if (!kvm_pmu_filter_allows(pmc))
		return 0;
	return eventsel | (to_vpmu(pmc->vcpu)->domain_scope ? 0 : AMD64_EVENTSEL_GUESTONLY);
}

static void program_counter(struct kvm_vcpu *vcpu, struct kvm_pmc *pmc)
{
	struct vpmu_svm *amd = to_vpmu_svm(vcpu);
	u64 eventsel = eventsel_for_hardware(pmc);
	enum vpmu_event event;

	if (amd->eventsel[pmc->idx] == eventsel)
		return;

	amd->eventsel[pmc->idx] = eventsel;
	if (to_vpmu(vcpu)->loaded) {
		wrmsrq(VPMU_SELECTOR(pmc->idx), eventsel);
		/* From here on, nothing would tell whose its last PMI is. */
		if (test_bit(pmc->idx, &amd->interrupting))
			vpmu_await_skidding_pmi(vcpu);
	}

	__assign_bit(pmc->idx, &amd->interrupting, eventsel & ARCH_PERFMON_EVENTSEL_INT);
	for (event = 0; event < VPMU_NR_EVENTS; event++)
		__assign_bit(pmc->idx, &amd->counting[event],
			     (eventsel & AMD64_EVENTSEL_EVENT) == event_codes[event]);
}

void svm_vpmu_program_counters(struct kvm_vcpu *vcpu)
{
	struct vpmu_svm *amd = to_vpmu_svm(vcpu);
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);
	struct kvm_pmu *pmu = vcpu_to_pmu(vcpu);
	u64 enabled = 0;
	u32 i;

	guard(irqsave)();
	for (i = 0; i < pmu->nr_arch_gp_counters; i++) {
		program_counter(vcpu, &pmu->gp_counters[i]);
		enabled |= amd->eventsel[i];
	}

	/* The global control has no say here, since the guest can change it without an exit. */
	vpmu->running = (vpmu->running & ~VPMU_COUNTERS) | (enabled ? VPMU_COUNTERS : 0);
	vpmu->may_interrupt = amd->interrupting;
}

static void set_status(struct kvm_vcpu *vcpu, u64 bits)
{
	if (vcpu_to_pmu(vcpu)->version < 2)
		return;

	vcpu_to_pmu(vcpu)->global_status |= bits;
	if (to_vpmu(vcpu)->loaded)
		wrmsrq(MSR_AMD64_PERF_CNTR_GLOBAL_STATUS_SET, bits);
}

/* Adds one to a counter, wherever it is. */
static void increment(struct kvm_vcpu *vcpu, struct kvm_pmc *pmc)
{
	struct vpmu_svm *amd = to_vpmu_svm(vcpu);

	pmc->counter = (read_counter(vcpu, pmc->idx) + 1) & pmc_bitmask(pmc);
	if (to_vpmu(vcpu)->loaded)
		wrmsrq(VPMU_COUNTER(pmc->idx), pmc->counter);
	if (pmc->counter)
		return;

	set_status(vcpu, BIT_ULL(pmc->idx));
	if (!test_bit(pmc->idx, &amd->interrupting))
		return;

	if (amd->lbr_control && amd->lbr_freeze)
		set_status(vcpu, GLOBAL_STATUS_LBRS_FROZEN);
	vpmu_raise_emulated_pmi(vcpu);
}

static noinline void increment_counters(struct kvm_vcpu *vcpu, unsigned long counters)
{
	struct kvm_pmu *pmu = vcpu_to_pmu(vcpu);
	struct kvm_pmc *pmc;

	guard(irqsave)();
	if (pmu->version > 1)
		counters &= to_vpmu(vcpu)->loaded ?
			    vpmu_rdmsr_untraced(MSR_AMD64_PERF_CNTR_GLOBAL_CTL) : pmu->global_ctrl;

	for (; counters; counters &= counters - 1) {
		pmc = &pmu->gp_counters[__ffs(counters)];
		if (kvm_pmu_cpl_matches(pmc))
			increment(vcpu, pmc);
	}
}

/* An instruction that exits never retires, so the hardware has not counted it. */
void svm_vpmu_count_emulated(struct kvm_vcpu *vcpu, enum vpmu_event event)
{
	unsigned long counters = to_vpmu_svm(vcpu)->counting[event];

	/* In domain scope the counters are running, and count the emulation instead. */
	if (counters && !to_vpmu(vcpu)->domain_scope)
		increment_counters(vcpu, counters);
}
