// SPDX-License-Identifier: GPL-2.0
/* PMU passthrough: accesses to the MSRs that a guest has only through an added feature. */
#include "x86.h"
#include "pmu.h"
#include "vmx.h"

#define INUSE_PMI	BIT_ULL(63)

/* Only a vCPU with features comes here. */
bool vpmu_owns_msr(struct kvm_vcpu *vcpu, u32 msr, bool host_initiated)
{
	u8 features = to_vpmu(vcpu)->features;

	switch (msr) {
	case MSR_IA32_PERF_CAPABILITIES:
		return !host_initiated;
	case VPMU_MSR_GLOBAL_STATUS_SET:
	case VPMU_MSR_GLOBAL_INUSE:
		return true;
	case MSR_CORE_PERF_FIXED_CTR3:
	case MSR_PERF_METRICS:
		return features & KVM_VPMU_FEATURE_TOPDOWN;
	case MSR_IA32_PEBS_ENABLE:
	case MSR_IA32_DS_AREA:
	case MSR_PEBS_DATA_CFG:
		return features & KVM_VPMU_FEATURE_PEBS;
	default:
		return vpmu_is_arch_lbr_msr(msr) ? features & KVM_VPMU_FEATURE_ARCH_LBR :
						   vpmu_find_extra_reg(vcpu, msr) >= 0;
	}
}

static u64 global_inuse(struct kvm_vcpu *vcpu)
{
	struct kvm_pmu *pmu = vcpu_to_pmu(vcpu);
	u64 inuse = to_vpmu_vmx(vcpu)->pebs.enable ? INUSE_PMI : 0;
	u32 i;

	/* A trusted guest's selectors are known once they are saved. */
	vpmu_put(vcpu);
	for (i = 0; i < pmu->nr_arch_gp_counters; i++) {
		if (pmu->gp_counters[i].eventsel & ARCH_PERFMON_EVENTSEL_EVENT)
			inuse |= BIT_ULL(i);
		if (pmu->gp_counters[i].eventsel & ARCH_PERFMON_EVENTSEL_INT)
			inuse |= INUSE_PMI;
	}
	for (i = 0; i < VPMU_MAX_FIXED_COUNTERS; i++) {
		u64 field = fixed_ctrl_field(pmu->fixed_ctr_ctrl, i);

		if (field & (INTEL_FIXED_0_KERNEL | INTEL_FIXED_0_USER))
			inuse |= BIT_ULL(INTEL_PMC_IDX_FIXED + i);
		if (field & INTEL_FIXED_0_ENABLE_PMI)
			inuse |= INUSE_PMI;
	}
	return inuse;
}

static bool set_global_status(struct kvm_vcpu *vcpu, u64 bits)
{
	struct kvm_pmu *pmu = vcpu_to_pmu(vcpu);

	if (bits & (pmu->global_status_rsvd | GLOBAL_STATUS_COND_CHG))
		return false;

	vpmu_put(vcpu);
	pmu->global_status |= bits & to_vpmu_vmx(vcpu)->status_bits;
	return true;
}

int vpmu_get_msr(struct kvm_vcpu *vcpu, struct msr_data *msr)
{
	int extra_reg = vpmu_find_extra_reg(vcpu, msr->index);

	switch (msr->index) {
	case MSR_IA32_PERF_CAPABILITIES:
		msr->data = vpmu_perf_capabilities(vcpu);
		return 0;
	case VPMU_MSR_GLOBAL_STATUS_SET:
		msr->data = 0;
		return 0;
	case VPMU_MSR_GLOBAL_INUSE:
		msr->data = global_inuse(vcpu);
		return 0;
	case MSR_CORE_PERF_FIXED_CTR3:
	case MSR_PERF_METRICS:
		return !vpmu_access_topdown(vcpu, msr, true);
	case MSR_IA32_PEBS_ENABLE:
	case MSR_IA32_DS_AREA:
	case MSR_PEBS_DATA_CFG:
		msr->data = vpmu_read_pebs(vcpu, msr->index);
		return 0;
	default:
		if (extra_reg < 0)
			return !vpmu_access_arch_lbr(vcpu, msr, true);
		msr->data = to_vpmu_vmx(vcpu)->extra_regs[extra_reg];
		return 0;
	}
}

static bool write_msr(struct kvm_vcpu *vcpu, struct msr_data *msr)
{
	int extra_reg = vpmu_find_extra_reg(vcpu, msr->index);

	switch (msr->index) {
	case MSR_IA32_PERF_CAPABILITIES:
	case VPMU_MSR_GLOBAL_INUSE:
		return false;
	case VPMU_MSR_GLOBAL_STATUS_SET:
		return set_global_status(vcpu, msr->data);
	case MSR_CORE_PERF_FIXED_CTR3:
	case MSR_PERF_METRICS:
		return vpmu_access_topdown(vcpu, msr, false);
	case MSR_IA32_PEBS_ENABLE:
	case MSR_IA32_DS_AREA:
	case MSR_PEBS_DATA_CFG:
		return vpmu_write_pebs(vcpu, msr->index, msr->data);
	default:
		return extra_reg < 0 ? vpmu_access_arch_lbr(vcpu, msr, false) :
				       vpmu_write_extra_reg(vcpu, extra_reg, msr->data);
	}
}

/* It does not sleep, so it can serve KVM's fast path. */
int vpmu_set_msr(struct kvm_vcpu *vcpu, struct msr_data *msr)
{
	guard(irqsave)();
	if (!write_msr(vcpu, msr))
		return 1;

	vpmu_reload_if_wanting(vcpu);
	return 0;
}
