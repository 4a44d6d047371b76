// SPDX-License-Identifier: GPL-2.0
/* PMU passthrough: makes the VMCS let the guest at exactly what is loaded. */
#include "x86.h"
#include "pmu.h"
#include "vmx.h"

bool vpmu_is_passthrough_msr(u32 msr)
{
	switch (msr) {
	case MSR_IA32_PERFCTR0 ... MSR_IA32_PERFCTR0 + KVM_MAX_NR_INTEL_GP_COUNTERS - 1:
	case MSR_IA32_PMC0 ... MSR_IA32_PMC0 + KVM_MAX_NR_INTEL_GP_COUNTERS - 1:
	case MSR_P6_EVNTSEL0 ... MSR_P6_EVNTSEL0 + KVM_MAX_NR_INTEL_GP_COUNTERS - 1:
	case MSR_CORE_PERF_FIXED_CTR0 ... MSR_CORE_PERF_FIXED_CTR3:
	case MSR_PERF_METRICS:
	case MSR_CORE_PERF_FIXED_CTR_CTRL ... MSR_CORE_PERF_GLOBAL_OVF_CTRL:
	case MSR_IA32_DEBUGCTLMSR:
		return true;
	default:
		return vpmu_is_arch_lbr_msr(msr);
	}
}

/*
 * The hardware does not fault on a counter that user space has left out of the
 * guest's CPUID, so such a guest traps wherever it could name one.  Counters
 * that KVM never shows are let pass, or no guest of an Ice Lake would gain.
 */
bool vpmu_has_every_counter(struct kvm_pmu *pmu)
{
	return pmu->nr_arch_gp_counters == to_vpmu(pmu_to_vcpu(pmu))->core.nr_gp_counters &&
	       pmu->nr_arch_fixed_counters == kvm_pmu_cap.num_counters_fixed;
}

static void set_counter_intercepts(struct kvm_vcpu *vcpu, bool trap)
{
	struct kvm_pmu *pmu = vcpu_to_pmu(vcpu);
	u32 i;

	for (i = 0; i < pmu->nr_arch_gp_counters; i++) {
		vmx_set_intercept_for_msr(vcpu, MSR_IA32_PERFCTR0 + i, MSR_TYPE_RW, trap);
		if (vcpu->arch.perf_capabilities & PERF_CAP_FW_WRITES)
			vmx_set_intercept_for_msr(vcpu, MSR_IA32_PMC0 + i, MSR_TYPE_RW, trap);
	}
	for (i = 0; i < pmu->nr_arch_fixed_counters; i++)
		vmx_set_intercept_for_msr(vcpu, MSR_CORE_PERF_FIXED_CTR0 + i, MSR_TYPE_RW, trap);

	/* Reads trap where writes do, or the guest could read a bit that it cannot write back. */
	if (!vpmu_has_every_counter(pmu))
		return;

	vmx_set_intercept_for_msr(vcpu, MSR_CORE_PERF_GLOBAL_CTRL, MSR_TYPE_RW, trap);
	vmx_set_intercept_for_msr(vcpu, MSR_CORE_PERF_GLOBAL_STATUS, MSR_TYPE_R, trap);
	vmx_set_intercept_for_msr(vcpu, MSR_CORE_PERF_GLOBAL_OVF_CTRL, MSR_TYPE_W, trap);
}

/*
 * These trap unless the guest is trusted: they must be filtered, and their
 * AnyThread bits would count what the sibling thread does.
 */
static void set_eventsel_intercepts(struct kvm_vcpu *vcpu, bool trap)
{
	u32 i;

	for (i = 0; i < vcpu_to_pmu(vcpu)->nr_arch_gp_counters; i++)
		vmx_set_intercept_for_msr(vcpu, MSR_P6_EVNTSEL0 + i, MSR_TYPE_RW, trap);
	vmx_set_intercept_for_msr(vcpu, MSR_CORE_PERF_FIXED_CTR_CTRL, MSR_TYPE_RW, trap);
}

static void set_topdown_intercepts(struct kvm_vcpu *vcpu, bool trap)
{
	vmx_set_intercept_for_msr(vcpu, MSR_CORE_PERF_FIXED_CTR3, MSR_TYPE_RW, trap);
	vmx_set_intercept_for_msr(vcpu, MSR_PERF_METRICS, MSR_TYPE_RW, trap);
}

static void set_msr_intercepts(struct kvm_vcpu *vcpu, u8 features)
{
	u8 exposed = to_vpmu(vcpu)->exposed;

	if (features & VPMU_COUNTERS)
		set_counter_intercepts(vcpu, !(exposed & VPMU_COUNTERS));
	if (features & VPMU_EVENTSELS)
		set_eventsel_intercepts(vcpu, !(exposed & VPMU_EVENTSELS));
	if (features & VPMU_LBR)
		vpmu_lbr_set_intercepts(vcpu, !(exposed & VPMU_LBR));
	if (features & (VPMU_TOPDOWN | VPMU_TOPDOWN_SUM))
		set_topdown_intercepts(vcpu, !(exposed & VPMU_TOPDOWN) ||
				       exposed & VPMU_TOPDOWN_SUM);
}

static void set_rdpmc_intercept(struct kvm_vcpu *vcpu)
{
	u8 exposed = to_vpmu(vcpu)->exposed;

	if (exposed && !(exposed & VPMU_TOPDOWN_SUM) && vpmu_has_every_counter(vcpu_to_pmu(vcpu)))
		exec_controls_clearbit(to_vmx(vcpu), CPU_BASED_RDPMC_EXITING);
	else
		exec_controls_setbit(to_vmx(vcpu), CPU_BASED_RDPMC_EXITING);
}

/* KVM has set its own intercepts anew, as when user space changes the MSR filter. */
void vpmu_recalc_intercepts(struct kvm_vcpu *vcpu)
{
	u8 exposed = to_vpmu(vcpu)->exposed;

	set_msr_intercepts(vcpu, exposed);
	if (exposed)
		set_rdpmc_intercept(vcpu);
}

static void set_passthrough_controls(struct vcpu_vmx *vmx)
{
	struct vpmu_vmx *intel = &vmx->vpmu_vmx;

	vmx_stop_switching_perf_msrs(&vmx->vcpu);
	vm_entry_controls_setbit(vmx, VM_ENTRY_LOAD_IA32_PERF_GLOBAL_CTRL);
	vm_exit_controls_setbit(vmx, VM_EXIT_LOAD_IA32_PERF_GLOBAL_CTRL);
	vmcs_write64(GUEST_IA32_PERF_GLOBAL_CTRL, intel->entry_global_ctrl);
	vmcs_write64(HOST_IA32_PERF_GLOBAL_CTRL, 0);

	/* Few CPUs have the exit control that saves GLOBAL_CTRL; all have the list. */
	intel->exit_store.index = MSR_CORE_PERF_GLOBAL_CTRL;
	vmcs_write64(VM_EXIT_MSR_STORE_ADDR, __pa(&intel->exit_store));
	vmcs_write32(VM_EXIT_MSR_STORE_COUNT, 1);
}

static void clear_passthrough_controls(struct vcpu_vmx *vmx)
{
	vm_entry_controls_clearbit(vmx, VM_ENTRY_LOAD_IA32_PERF_GLOBAL_CTRL);
	vm_exit_controls_clearbit(vmx, VM_EXIT_LOAD_IA32_PERF_GLOBAL_CTRL);
	vmcs_write32(VM_EXIT_MSR_STORE_COUNT, 0);
}

void vpmu_expose_what_is_loaded(struct kvm_vcpu *vcpu)
{
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);
	u8 changed = vpmu->exposed ^ vpmu->loaded;

	vpmu->exposed = vpmu->loaded;
	set_msr_intercepts(vcpu, changed);
	set_rdpmc_intercept(vcpu);

	if (changed & VPMU_LBR && vpmu->features & KVM_VPMU_FEATURE_ARCH_LBR)
		vpmu_arch_lbr_set_controls(vcpu, vpmu->loaded & VPMU_LBR);
	if (changed & VPMU_PEBS)
		vmx_stop_switching_perf_msrs(vcpu);
	if (!(changed & VPMU_COUNTERS))
		return;
	if (vpmu->loaded)
		set_passthrough_controls(to_vmx(vcpu));
	else
		clear_passthrough_controls(to_vmx(vcpu));
}
