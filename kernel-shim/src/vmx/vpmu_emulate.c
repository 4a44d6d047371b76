// SPDX-License-Identifier: GPL-2.0
/*
 * PMU passthrough: the accesses that still trap.
 *
 * KVM's own code validates every trapped write and stores it in struct kvm_pmu.
 * Where it would then ask perf for an event, the hardware is programmed instead.
 */
#include "common/vpmu_fastpath.h"
#include "pmu.h"
#include "vmx.h"

#define EVENTSEL_CONTROLS	(ARCH_PERFMON_EVENTSEL_USR | ARCH_PERFMON_EVENTSEL_OS | \
				 ARCH_PERFMON_EVENTSEL_INT | ARCH_PERFMON_EVENTSEL_ENABLE | \
				 ICL_EVENTSEL_ADAPTIVE)
#define FIXED_CONTROLS		(INTEL_FIXED_0_KERNEL | INTEL_FIXED_0_USER | \
				 INTEL_FIXED_0_ENABLE_PMI | ICL_FIXED_0_ADAPTIVE)

static bool is_eventsel(struct kvm_vcpu *vcpu, u32 msr)
{
	return msr == MSR_CORE_PERF_FIXED_CTR_CTRL ||
	       get_gp_pmc(vcpu_to_pmu(vcpu), msr, MSR_P6_EVNTSEL0);
}

/*
 * KVM is about to use struct kvm_pmu, where GLOBAL_CTRL and trapped selectors
 * are always current.  The rest seldom traps while it is loaded, so it is enough
 * to save everything and let the next entry load it again.
 */
void vpmu_vmx_prepare_access(struct kvm_vcpu *vcpu, u32 msr)
{
	if (msr == MSR_CORE_PERF_GLOBAL_CTRL)
		return;

	/* KVM asks for new programming only if a field that it knows changes. */
	if (msr == MSR_CORE_PERF_FIXED_CTR_CTRL && to_vpmu(vcpu)->features)
		kvm_make_request(KVM_REQ_PMU, vcpu);
	if (!is_eventsel(vcpu, msr) || to_vpmu_vmx(vcpu)->unfiltered)
		vpmu_put(vcpu);
}

/* A guest that reads the real selectors must find even a disabled one there. */
static bool reaches_hardware(struct kvm_pmc *pmc)
{
	return to_vpmu_vmx(pmc->vcpu)->unfiltered ||
	       (pmc_is_locally_enabled(pmc) && kvm_pmu_filter_allows(pmc));
}

static void program_eventsel(struct kvm_vcpu *vcpu, struct kvm_pmc *pmc)
{
	struct vpmu_vmx *intel = to_vpmu_vmx(vcpu);
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);
	u64 eventsel = 0;

	/* The mask leaves out the bit that toggles a pin, among others. */
	if (reaches_hardware(pmc))
		eventsel = pmc->eventsel & (pmc_to_pmu(pmc)->raw_event_mask | EVENTSEL_CONTROLS);

	if (intel->eventsel[pmc->idx] == eventsel)
		return;

	intel->eventsel[pmc->idx] = eventsel;
	if (vpmu->loaded) {
		vpmu_protect_tsx_counter(intel);
		wrmsrq(MSR_P6_EVNTSEL0 + pmc->idx, eventsel);
	}
}

static void program_fixed_ctrl(struct kvm_vcpu *vcpu, struct kvm_pmu *pmu)
{
	struct vpmu_vmx *intel = to_vpmu_vmx(vcpu);
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);
	u64 fixed_ctrl = 0;
	u32 i;

	for (i = 0; i < pmu->nr_arch_fixed_counters; i++) {
		if (reaches_hardware(&pmu->fixed_counters[i]))
			fixed_ctrl |= intel_fixed_bits_by_idx(i, FIXED_CONTROLS);
	}
	if (vpmu->features & KVM_VPMU_FEATURE_TOPDOWN && reaches_hardware(&intel->topdown.slots))
		fixed_ctrl |= intel_fixed_bits_by_idx(VPMU_SLOTS_COUNTER, FIXED_CONTROLS);
	fixed_ctrl &= pmu->fixed_ctr_ctrl;

	if (vpmu->loaded && intel->fixed_ctrl != fixed_ctrl)
		wrmsrq(MSR_CORE_PERF_FIXED_CTR_CTRL, fixed_ctrl);
	intel->fixed_ctrl = fixed_ctrl;
}

static bool may_go_unfiltered(struct kvm_vcpu *vcpu)
{
	return to_vpmu(vcpu)->mode == KVM_VPMU_MODE_TRUSTED &&
	       vpmu_has_every_counter(vcpu_to_pmu(vcpu)) &&
	       !vpmu_vendor.params->nr_allowed && !vpmu_vendor.params->nr_denied &&
	       !rcu_access_pointer(vcpu->kvm->arch.pmu_event_filter);
}

void vpmu_program_counters(struct kvm_vcpu *vcpu)
{
	struct vpmu_vmx *intel = to_vpmu_vmx(vcpu);
	struct kvm_pmu *pmu = vcpu_to_pmu(vcpu);
	bool unfiltered = may_go_unfiltered(vcpu);
	u32 i;

	guard(irqsave)();
	/* Who has the truth about the selectors is settled when they are loaded. */
	if (intel->unfiltered || unfiltered)
		vpmu_put(vcpu);
	intel->unfiltered = unfiltered;

	for (i = 0; i < pmu->nr_arch_gp_counters; i++)
		program_eventsel(vcpu, &pmu->gp_counters[i]);
	program_fixed_ctrl(vcpu, pmu);
	vpmu_classify_counters(vcpu);

	if (to_vpmu(vcpu)->features) {
		vpmu_filter_pebs(vcpu);
		vpmu_reload_if_wanting(vcpu);
	}
}

fastpath_t vpmu_fastpath_wrmsr(struct kvm_vcpu *vcpu)
{
	u32 msr = vpmu_read_ecx(vcpu);

	if (msr != VPMU_MSR_LVTPC && !is_eventsel(vcpu, msr) &&
	    !(to_vpmu(vcpu)->features && vpmu_owns_msr(vcpu, msr, false)))
		return handle_fastpath_wrmsr(vcpu);
	return vpmu_serve_wrmsr(vcpu, msr, vpmu_program_counters);
}
