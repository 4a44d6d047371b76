// SPDX-License-Identifier: GPL-2.0
/* PMU passthrough: the accesses that still trap.  KVM's own code validates and stores them. */
#include "common/vpmu_fastpath.h"
#include "pmu.h"
#include "svm.h"

static bool is_eventsel(u32 msr)
{
	return msr - MSR_K7_EVNTSEL0 < AMD64_NUM_COUNTERS ||
	       (msr - MSR_F15H_PERF_CTL < 2 * VPMU_NR_COUNTERS && !(msr % 2));
}

/* KVM is about to use struct kvm_pmu, where only the selectors are always current. */
void svm_vpmu_prepare_access(struct kvm_vcpu *vcpu, u32 msr)
{
	if (is_eventsel(msr))
		return;

	guard(irqsave)();
	/* That is how the hook names RDPMC, which traps at each PMI if it traps at all. */
	if (msr == MSR_IA32_PERFCTR0)
		svm_vpmu_read_counters(vcpu);
	else
		vpmu_put(vcpu);
}

static bool is_lbr_control(struct kvm_vcpu *vcpu, u32 msr)
{
	return to_vpmu(vcpu)->features &&
	       (msr == MSR_AMD_DBG_EXTN_CFG || msr == MSR_IA32_DEBUGCTLMSR);
}

fastpath_t svm_vpmu_fastpath_wrmsr(struct kvm_vcpu *vcpu)
{
	u32 msr = vpmu_read_ecx(vcpu);

	if (msr != VPMU_MSR_LVTPC && !is_eventsel(msr) && !is_lbr_control(vcpu, msr))
		return handle_fastpath_wrmsr(vcpu);
	return vpmu_serve_wrmsr(vcpu, msr, svm_vpmu_program_counters);
}
