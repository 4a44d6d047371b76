// SPDX-License-Identifier: GPL-2.0
/*
 * PMU passthrough: the accesses that still trap, and the instructions that KVM
 * retires on the guest's behalf.
 *
 * KVM's own code validates every trapped write and stores it in struct kvm_pmu.
 * Where it would then ask perf for an event, the hardware is programmed instead.
 */
#include "x86.h"
#include "lapic.h"
#include "pmu.h"
#include "trace.h"
#include "vmx.h"

#define SELECTOR_CONTROLS	(ARCH_PERFMON_EVENTSEL_USR | ARCH_PERFMON_EVENTSEL_OS | \
				 ARCH_PERFMON_EVENTSEL_INT | ARCH_PERFMON_EVENTSEL_ENABLE)
#define SELECTOR_EVENT		(ARCH_PERFMON_EVENTSEL_EVENT | ARCH_PERFMON_EVENTSEL_UMASK)

static bool is_selector(struct kvm_vcpu *vcpu, u32 msr)
{
	return msr == MSR_CORE_PERF_FIXED_CTR_CTRL ||
	       get_gp_pmc(vcpu_to_pmu(vcpu), msr, MSR_P6_EVNTSEL0);
}

/*
 * KVM is about to use struct kvm_pmu, where GLOBAL_CTRL and trapped selectors
 * are always current.  The rest seldom traps while it is loaded, so it is enough
 * to save everything and let the next entry load it again.
 */
void vpmu_prepare_access(struct kvm_vcpu *vcpu, u32 msr)
{
	if (msr == MSR_CORE_PERF_GLOBAL_CTRL)
		return;
	if (!is_selector(vcpu, msr) || to_vpmu(vcpu)->unfiltered)
		vpmu_put(vcpu);
}

static void classify_counter(struct vpmu_vcpu *vpmu, struct kvm_pmc *pmc, bool interrupts,
			     bool in_ring_0)
{
	__set_bit(pmc->idx, &vpmu->enabled);
	if (interrupts)
		__set_bit(pmc->idx, &vpmu->interrupting);
	if (in_ring_0)
		__set_bit(pmc->idx, &vpmu->in_ring_0);
	if (!((pmc->eventsel ^ kvm_pmu_eventsel.INSTRUCTIONS_RETIRED) & SELECTOR_EVENT))
		__set_bit(pmc->idx, &vpmu->on_instructions);
	if (!((pmc->eventsel ^ kvm_pmu_eventsel.BRANCH_INSTRUCTIONS_RETIRED) & SELECTOR_EVENT))
		__set_bit(pmc->idx, &vpmu->on_branches);
}

static void classify_counters(struct vpmu_vcpu *vpmu, struct kvm_pmu *pmu)
{
	u32 i;

	vpmu->enabled = 0;
	vpmu->interrupting = 0;
	vpmu->in_ring_0 = 0;
	vpmu->on_instructions = 0;
	vpmu->on_branches = 0;

	for (i = 0; i < pmu->nr_arch_gp_counters; i++) {
		if (vpmu->selectors[i] & ARCH_PERFMON_EVENTSEL_ENABLE)
			classify_counter(vpmu, &pmu->gp_counters[i],
					 vpmu->selectors[i] & ARCH_PERFMON_EVENTSEL_INT,
					 vpmu->selectors[i] & ARCH_PERFMON_EVENTSEL_OS);
	}
	for (i = 0; i < pmu->nr_arch_fixed_counters; i++) {
		u64 field = fixed_ctrl_field(vpmu->fixed_ctrl, i);

		if (field & (INTEL_FIXED_0_KERNEL | INTEL_FIXED_0_USER))
			classify_counter(vpmu, &pmu->fixed_counters[i],
					 field & INTEL_FIXED_0_ENABLE_PMI,
					 field & INTEL_FIXED_0_KERNEL);
	}
}

/* Catches up with what a trusted guest has written. */
void vpmu_read_selectors(struct kvm_vcpu *vcpu)
{
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);
	struct kvm_pmu *pmu = vcpu_to_pmu(vcpu);
	/* KVM calls IN_TXCP reserved, as only one counter has it. */
	u64 valid = ~pmu->reserved_bits | pmu->raw_event_mask;
	u64 changed = vpmu->fixed_ctrl;
	u32 i;

	rdmsrl(MSR_CORE_PERF_FIXED_CTR_CTRL, vpmu->fixed_ctrl);
	changed ^= vpmu->fixed_ctrl;
	for (i = 0; i < pmu->nr_arch_gp_counters; i++) {
		u64 known = vpmu->selectors[i];

		rdmsrl(MSR_P6_EVNTSEL0 + i, vpmu->selectors[i]);
		changed |= known ^ vpmu->selectors[i];
	}
	if (!changed)
		return;

	for (i = 0; i < pmu->nr_arch_gp_counters; i++)
		pmu->gp_counters[i].eventsel = vpmu->selectors[i] & valid;
	pmu->fixed_ctr_ctrl = vpmu->fixed_ctrl & ~pmu->fixed_ctr_ctrl_rsvd;
	classify_counters(vpmu, pmu);
}

/* A guest that reads the real selectors must find even a disabled one there. */
static bool reaches_hardware(struct vpmu_vcpu *vpmu, struct kvm_pmc *pmc)
{
	return vpmu->unfiltered || (pmc_speculative_in_use(pmc) && kvm_pmu_filter_allows(pmc));
}

static void program_selector(struct vpmu_vcpu *vpmu, struct kvm_pmc *pmc)
{
	u64 selector = 0;

	/* Among what this leaves out is the bit that toggles a pin. */
	if (reaches_hardware(vpmu, pmc))
		selector = pmc->eventsel & (pmc_to_pmu(pmc)->raw_event_mask | SELECTOR_CONTROLS);

	if (vpmu->selectors[pmc->idx] == selector)
		return;

	vpmu->selectors[pmc->idx] = selector;
	if (vpmu->loaded) {
		vpmu_protect_tsx_counter(vpmu);
		wrmsrl(MSR_P6_EVNTSEL0 + pmc->idx, selector);
	}
}

static void program_fixed_ctrl(struct vpmu_vcpu *vpmu, struct kvm_pmu *pmu)
{
	u64 fixed_ctrl = 0;
	u32 i;

	for (i = 0; i < pmu->nr_arch_fixed_counters; i++) {
		u64 field = fixed_ctrl_field(pmu->fixed_ctr_ctrl, i) &
			    (INTEL_FIXED_0_KERNEL | INTEL_FIXED_0_USER | INTEL_FIXED_0_ENABLE_PMI);

		if (reaches_hardware(vpmu, &pmu->fixed_counters[i]))
			fixed_ctrl |= intel_fixed_bits_by_idx(i, field);
	}

	if (vpmu->loaded && vpmu->fixed_ctrl != fixed_ctrl)
		wrmsrl(MSR_CORE_PERF_FIXED_CTR_CTRL, fixed_ctrl);
	vpmu->fixed_ctrl = fixed_ctrl;
}

static bool may_go_unfiltered(struct kvm_vcpu *vcpu)
{
	return to_vpmu(vcpu)->mode == KVM_VPMU_MODE_TRUSTED &&
	       vpmu_has_every_counter(vcpu_to_pmu(vcpu)) && !vpmu_host_has_filter() &&
	       !rcu_access_pointer(vcpu->kvm->arch.pmu_event_filter);
}

static void program_counters(struct kvm_vcpu *vcpu)
{
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);
	struct kvm_pmu *pmu = vcpu_to_pmu(vcpu);
	bool unfiltered = may_go_unfiltered(vcpu);
	u32 i;

	guard(irqsave)();
	/* Who has the truth about the selectors is settled when they are loaded. */
	if (vpmu->unfiltered || unfiltered)
		vpmu_put(vcpu);
	vpmu->unfiltered = unfiltered;

	for (i = 0; i < pmu->nr_arch_gp_counters; i++)
		program_selector(vpmu, &pmu->gp_counters[i]);
	program_fixed_ctrl(vpmu, pmu);
	classify_counters(vpmu, pmu);
}

/* Serves KVM_REQ_PMU: a selector, the event filter or the VM's mode has changed. */
bool vpmu_reprogram(struct kvm_vcpu *vcpu)
{
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);

	if (unlikely(READ_ONCE(vpmu->mode_is_stale)) && xchg(&vpmu->mode_is_stale, false))
		vpmu_follow_vm_mode(vcpu);

	if (vpmu->mode)
		program_counters(vcpu);
	return vpmu->mode;
}

/* Adds one to a counter, wherever it is.  Returns true if it wrapped. */
static bool increment(struct vpmu_vcpu *vpmu, struct kvm_pmc *pmc)
{
	u32 msr = pmc_is_gp(pmc) ? MSR_IA32_PMC0 + pmc->idx :
				   MSR_CORE_PERF_FIXED_CTR0 + pmc->idx - KVM_FIXED_PMC_BASE_IDX;

	if (vpmu->loaded)
		rdmsrl(msr, pmc->counter);
	pmc->counter = (pmc->counter + 1) & pmc_bitmask(pmc);
	if (vpmu->loaded)
		wrmsrl(msr, pmc->counter);

	if (pmc->counter)
		return false;

	pmc_to_pmu(pmc)->global_status |= BIT_ULL(pmc->idx);
	if (vpmu->loaded)
		wrmsrl(VPMU_MSR_GLOBAL_STATUS_SET, BIT_ULL(pmc->idx));
	return true;
}

static noinline void increment_counters(struct kvm_vcpu *vcpu, unsigned long counters)
{
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);
	struct kvm_pmc *pmc;
	bool pmi = false;
	int i;

	guard(irqsave)();

	kvm_for_each_pmc(vcpu_to_pmu(vcpu), pmc, i, &counters) {
		if (kvm_pmu_cpl_matches(pmc) && increment(vpmu, pmc))
			pmi |= test_bit(i, &vpmu->interrupting);
	}
	if (pmi)
		vpmu_raise_emulated_pmi(vcpu);
}

static __always_inline void count_event(struct kvm_vcpu *vcpu, u64 eventsel, u64 counters)
{
	counters &= eventsel == kvm_pmu_eventsel.INSTRUCTIONS_RETIRED ?
		    to_vpmu(vcpu)->on_instructions : to_vpmu(vcpu)->on_branches;
	if (counters)
		increment_counters(vcpu, counters);
}

static noinline void read_selectors_and_count(struct kvm_vcpu *vcpu, u64 eventsel)
{
	guard(irqsave)();
	if (to_vpmu(vcpu)->loaded)
		vpmu_read_selectors(vcpu);
	count_event(vcpu, eventsel, vcpu_to_pmu(vcpu)->global_ctrl);
}

/* The upper half of a selector has no say in whether an emulated instruction counts. */
static __always_inline bool selectors_are_known(struct vpmu_vcpu *vpmu, u64 counters)
{
	unsigned long gp;

	for (gp = (u32)counters; gp; gp &= gp - 1) {
		if ((u32)__rdmsr(MSR_P6_EVNTSEL0 + __ffs(gp)) != (u32)vpmu->selectors[__ffs(gp)])
			return false;
	}
	return !(counters >> KVM_FIXED_PMC_BASE_IDX) ||
	       (u32)__rdmsr(MSR_CORE_PERF_FIXED_CTR_CTRL) == (u32)vpmu->fixed_ctrl;
}

/* An instruction that exits never retires, so the hardware has not counted it. */
bool vpmu_count_emulated(struct kvm_vcpu *vcpu, u64 eventsel)
{
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);
	u64 counters = vcpu_to_pmu(vcpu)->global_ctrl;

	if (!vpmu->mode)
		return false;

	/* The counters are running, and the work of emulating it stands in for it. */
	if (vpmu->domain_scope)
		return true;

	/*
	 * IRQs may be on, so the registers may be saved meanwhile.  Only the next
	 * entry loads them again, so if they are still loaded, they were throughout.
	 */
	if (READ_ONCE(vpmu->loaded) & VPMU_SELECTORS) {
		counters &= __rdmsr(VPMU_MSR_GLOBAL_INUSE);
		if (unlikely(!selectors_are_known(vpmu, counters) || !READ_ONCE(vpmu->loaded))) {
			read_selectors_and_count(vcpu, eventsel);
			return true;
		}
	}
	count_event(vcpu, eventsel, counters);
	return true;
}

static bool write_msr_irqoff(struct kvm_vcpu *vcpu, u32 msr, u64 data)
{
	/* x2APIC MSRs are never filtered. */
	if (msr == X2APIC_MSR(APIC_LVTPC))
		return !kvm_x2apic_msr_write(vcpu, msr, data);

	if (kvm_set_msr_with_filter(vcpu, msr, data))
		return false;
	if (kvm_check_request(KVM_REQ_PMU, vcpu))
		program_counters(vcpu);

	/* That may have taken the request for a change of mode, which sleeps. */
	if (unlikely(READ_ONCE(to_vpmu(vcpu)->mode_is_stale)))
		kvm_make_request(KVM_REQ_PMU, vcpu);
	return true;
}

/*
 * The guest writes LVTPC and its selectors at every switch of a profiled
 * task.  A write that faults has had no effect, and is left to the
 * slow path.
 */
fastpath_t vpmu_fastpath_wrmsr(struct kvm_vcpu *vcpu)
{
	fastpath_t outcome = EXIT_FASTPATH_NONE;
	u64 data = kvm_read_edx_eax(vcpu);
	u32 msr = kvm_rcx_read(vcpu);

	if (msr != X2APIC_MSR(APIC_LVTPC) && !is_selector(vcpu, msr))
		return handle_fastpath_set_msr_irqoff(vcpu);

	kvm_vcpu_srcu_read_lock(vcpu);
	if (write_msr_irqoff(vcpu, msr, data)) {
		outcome = kvm_skip_emulated_instruction(vcpu) ? EXIT_FASTPATH_REENTER_GUEST :
								EXIT_FASTPATH_EXIT_USERSPACE;
		trace_kvm_msr_write(msr, data);
	}
	kvm_vcpu_srcu_read_unlock(vcpu);

	return outcome;
}
