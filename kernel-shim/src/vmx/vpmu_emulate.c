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
 * KVM is about to use struct kvm_pmu, where the selectors and GLOBAL_CTRL are
 * always current.  The rest seldom traps while it is loaded, so it is enough to
 * save everything and let the next entry load it again.
 */
void vpmu_prepare_access(struct kvm_vcpu *vcpu, u32 msr)
{
	if (msr != MSR_CORE_PERF_GLOBAL_CTRL && !is_selector(vcpu, msr))
		vpmu_put(vcpu);
}

static void classify_counter(struct vpmu_vcpu *vpmu, struct kvm_pmc *pmc, bool interrupts)
{
	__set_bit(pmc->idx, &vpmu->enabled);
	if (interrupts)
		__set_bit(pmc->idx, &vpmu->interrupting);
	if (!((pmc->eventsel ^ kvm_pmu_eventsel.INSTRUCTIONS_RETIRED) & SELECTOR_EVENT))
		__set_bit(pmc->idx, &vpmu->on_instructions);
	if (!((pmc->eventsel ^ kvm_pmu_eventsel.BRANCH_INSTRUCTIONS_RETIRED) & SELECTOR_EVENT))
		__set_bit(pmc->idx, &vpmu->on_branches);
}

static bool may_count(struct kvm_pmc *pmc)
{
	return pmc_speculative_in_use(pmc) && kvm_pmu_filter_allows(pmc);
}

static void program_selector(struct vpmu_vcpu *vpmu, struct kvm_pmc *pmc)
{
	u64 selector = 0;

	if (may_count(pmc)) {
		/* Among what this leaves out is the bit that toggles a pin. */
		selector = pmc->eventsel & (pmc_to_pmu(pmc)->raw_event_mask | SELECTOR_CONTROLS);
		classify_counter(vpmu, pmc, selector & ARCH_PERFMON_EVENTSEL_INT);
	}

	if (vpmu->loaded && vpmu->selectors[pmc->idx] != selector)
		wrmsrl(MSR_P6_EVNTSEL0 + pmc->idx, selector);
	vpmu->selectors[pmc->idx] = selector;
}

static void program_fixed_ctrl(struct vpmu_vcpu *vpmu, struct kvm_pmu *pmu)
{
	u64 fixed_ctrl = 0;
	u32 i;

	for (i = 0; i < pmu->nr_arch_fixed_counters; i++) {
		u64 field = fixed_ctrl_field(pmu->fixed_ctr_ctrl, i) &
			    (INTEL_FIXED_0_KERNEL | INTEL_FIXED_0_USER | INTEL_FIXED_0_ENABLE_PMI);

		if (!may_count(&pmu->fixed_counters[i]))
			continue;

		fixed_ctrl |= intel_fixed_bits_by_idx(i, field);
		classify_counter(vpmu, &pmu->fixed_counters[i], field & INTEL_FIXED_0_ENABLE_PMI);
	}

	if (vpmu->loaded && vpmu->fixed_ctrl != fixed_ctrl)
		wrmsrl(MSR_CORE_PERF_FIXED_CTR_CTRL, fixed_ctrl);
	vpmu->fixed_ctrl = fixed_ctrl;
}

static void program_counters(struct kvm_vcpu *vcpu)
{
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);
	struct kvm_pmu *pmu = vcpu_to_pmu(vcpu);
	unsigned long flags;
	u32 i;

	local_irq_save(flags);
	vpmu->enabled = 0;
	vpmu->interrupting = 0;
	vpmu->on_instructions = 0;
	vpmu->on_branches = 0;

	for (i = 0; i < pmu->nr_arch_gp_counters; i++)
		program_selector(vpmu, &pmu->gp_counters[i]);
	program_fixed_ctrl(vpmu, pmu);
	local_irq_restore(flags);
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

/* An instruction that exits never retires, so the hardware has not counted it. */
bool vpmu_count_emulated(struct kvm_vcpu *vcpu, u64 eventsel)
{
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);
	struct kvm_pmu *pmu = vcpu_to_pmu(vcpu);
	unsigned long counters;

	/* A VM that has no PMU at all is spared KVM's search for counters too. */
	if (!vpmu->mode)
		return !pmu->version;

	counters = eventsel == kvm_pmu_eventsel.INSTRUCTIONS_RETIRED ? vpmu->on_instructions :
								       vpmu->on_branches;
	counters &= pmu->global_ctrl;
	if (counters)
		increment_counters(vcpu, counters);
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
 * The guest writes LVTPC after every PMI, and its selectors at every switch of
 * a profiled task.  A write that faults has had no effect, and is left to the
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
