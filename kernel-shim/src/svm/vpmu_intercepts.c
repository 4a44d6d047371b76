// SPDX-License-Identifier: GPL-2.0
/* PMU passthrough: makes the VMCB let the guest at exactly what is loaded. */
#include <asm/apic.h>

#include "x86.h"
#include "lapic.h"
#include "pmu.h"
#include "svm.h"
#include "svm_onhyperv.h"

/* The permission map has two bits for each of these, from 0, 0xc0000000 and 0xc0010000. */
#define MSRS_PER_RANGE		0x2000

#define NR_L3_COUNTERS		6

/* Linux 6.12's own helper takes only the MSRs of a fixed list. */
static void set_intercepts(struct kvm_vcpu *vcpu, u32 msr, bool trap_reads, bool trap_writes)
{
	u32 range = msr < MSRS_PER_RANGE ? 0 : msr < MSR_K7_EVNTSEL0 ? 1 : 2;
	u32 bit = 2 * (range * MSRS_PER_RANGE + msr % MSRS_PER_RANGE);
	unsigned long *map = (void *)to_svm(vcpu)->msrpm;

	__assign_bit(bit, map, trap_reads || !kvm_msr_allowed(vcpu, msr, KVM_MSR_FILTER_READ));
	__assign_bit(bit + 1, map,
		     trap_writes || !kvm_msr_allowed(vcpu, msr, KVM_MSR_FILTER_WRITE));
	svm_hv_vmcb_dirty_nested_enlightenments(vcpu);
}

/* A trusted guest writes the real LVTPC, as Linux does at each PMI before Zen 4. */
void svm_vpmu_expose_lvtpc(struct kvm_vcpu *vcpu, bool expose)
{
	/* AVIC would take the write for one to its own page. */
	expose &= x2apic_mode && vcpu->arch.apic_base & X2APIC_ENABLE &&
		  !kvm_vcpu_apicv_active(vcpu);
	set_intercepts(vcpu, VPMU_MSR_LVTPC, true, !expose);
}

static bool has_every_counter(struct kvm_vcpu *vcpu)
{
	return vcpu_to_pmu(vcpu)->nr_arch_gp_counters == VPMU_NR_COUNTERS;
}

static void set_counter_intercepts(struct kvm_vcpu *vcpu, bool trap)
{
	struct kvm_pmu *pmu = vcpu_to_pmu(vcpu);
	u32 i;

	for (i = 0; i < min(pmu->nr_arch_gp_counters, AMD64_NUM_COUNTERS); i++)
		set_intercepts(vcpu, MSR_K7_PERFCTR0 + i, trap, trap);

	/* The hardware would not fault on what user space has left out of the guest's CPUID. */
	if (!has_every_counter(vcpu))
		return;

	for (i = 0; i < VPMU_NR_COUNTERS; i++)
		set_intercepts(vcpu, VPMU_COUNTER(i), trap, trap);
	if (pmu->version < 2)
		return;

	set_intercepts(vcpu, MSR_AMD64_PERF_CNTR_GLOBAL_CTL, trap, trap);
	set_intercepts(vcpu, MSR_AMD64_PERF_CNTR_GLOBAL_STATUS, trap, true);
	set_intercepts(vcpu, MSR_AMD64_PERF_CNTR_GLOBAL_STATUS_CLR, true, trap);
}

static void set_lbr_intercepts(struct kvm_vcpu *vcpu, bool trap)
{
	u32 i;

	for (i = 0; i < VPMU_NR_LBR_MSRS; i++)
		set_intercepts(vcpu, MSR_AMD_SAMP_BR_FROM + i, trap, trap);
	set_intercepts(vcpu, MSR_AMD64_LBR_SELECT, trap, trap);
	set_intercepts(vcpu, MSR_AMD_DBG_EXTN_CFG, trap, true);
	set_intercepts(vcpu, MSR_IA32_DEBUGCTLMSR, trap, true);
}

static void set_msr_intercepts(struct kvm_vcpu *vcpu, u8 features)
{
	u8 exposed = to_vpmu(vcpu)->exposed;

	if (features & VPMU_COUNTERS)
		set_counter_intercepts(vcpu, !(exposed & VPMU_COUNTERS));
	if (features & VPMU_LBR)
		set_lbr_intercepts(vcpu, !(exposed & VPMU_LBR));
}

static bool any_counts(u32 first_msr, u32 count)
{
	u64 value;

	while (count--) {
		if (!rdmsrq_safe(first_msr + 2 * count, &value) && value)
			return true;
	}
	return false;
}

/* RDPMC also reaches the counters of the data fabric and the L3 cache, which are the host's. */
static bool shared_counters_are_clear(void)
{
	union cpuid_0x80000022_ebx ebx = { .split.num_df_pmc = AMD64_NUM_COUNTERS_NB };
	static u32 nr_fabric_counters;

	if (!READ_ONCE(nr_fabric_counters)) {
		if (boot_cpu_has(X86_FEATURE_PERFMON_V2))
			ebx.full = cpuid_ebx(EXT_PERFMON_DEBUG_FEATURES);
		WRITE_ONCE(nr_fabric_counters, ebx.split.num_df_pmc);
	}

	if (boot_cpu_has(X86_FEATURE_PERFCTR_NB) &&
	    any_counts(MSR_F15H_NB_PERF_CTR, READ_ONCE(nr_fabric_counters)))
		return false;
	return !boot_cpu_has(X86_FEATURE_PERFCTR_LLC) ||
	       !any_counts(MSR_F16H_L2I_PERF_CTR, NR_L3_COUNTERS);
}

/* Any CPU can start those counters, so each looks again at every tick. */
static bool rdpmc_is_safe(void)
{
	static DEFINE_PER_CPU(unsigned long, checked_at);
	static DEFINE_PER_CPU(bool, is_safe);

	if (time_after(jiffies, this_cpu_read(checked_at))) {
		this_cpu_write(checked_at, jiffies);
		this_cpu_write(is_safe, shared_counters_are_clear());
	}
	return this_cpu_read(is_safe);
}

void svm_vpmu_set_rdpmc_intercept(struct kvm_vcpu *vcpu)
{
	struct vpmu_svm *amd = to_vpmu_svm(vcpu);
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);
	bool expose = vpmu->exposed && has_every_counter(vcpu) &&
		      (vpmu->mode == KVM_VPMU_MODE_TRUSTED || rdpmc_is_safe());

	amd->rdpmc_checked_at = jiffies;
	if (expose)
		svm_clr_intercept(to_svm(vcpu), INTERCEPT_RDPMC);
	else
		svm_set_intercept(to_svm(vcpu), INTERCEPT_RDPMC);
}

/* KVM has set its own intercepts anew, as when user space changes the MSR filter. */
void svm_vpmu_recalc_intercepts(struct kvm_vcpu *vcpu)
{
	set_msr_intercepts(vcpu, to_vpmu(vcpu)->exposed);

	/* The vCPU may be preempted here, so the next entry decides on RDPMC. */
	to_vpmu_svm(vcpu)->rdpmc_checked_at = jiffies - 1;
}

void svm_vpmu_expose_what_is_loaded(struct kvm_vcpu *vcpu)
{
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);
	u8 changed = vpmu->exposed ^ vpmu->loaded;

	vpmu->exposed = vpmu->loaded;
	set_msr_intercepts(vcpu, changed);
	svm_vpmu_set_rdpmc_intercept(vcpu);

	/* KVM leaves LBR virtualization on only if it has a use of its own for it. */
	if (changed & ~vpmu->loaded & VPMU_LBR)
		svm_update_lbrv(vcpu);
}
