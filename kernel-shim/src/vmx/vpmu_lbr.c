// SPDX-License-Identifier: GPL-2.0
/*
 * PMU passthrough: the last branch records.
 *
 * The stack is some hundred MSRs, so it moves with the counters only while the
 * guest uses it.  A VM exit stops the recording, and the host's own is off while
 * the stack is loaded, so nothing but the guest's branches enters it.
 *
 * The stack is either the model's own, which DEBUGCTL controls and KVM knows of,
 * or the architectural one, whose control is in vpmu_arch_lbr.c.
 */
#include "x86.h"
#include "pmu.h"
#include "vmx.h"

#define LBR_SELECT_BITS	GENMASK_ULL(9, 0)
#define LBR_INFO_BITS	(LBR_INFO_MISPRED | LBR_INFO_IN_TX | LBR_INFO_ABORT | LBR_INFO_CYCLES)
#define ARCH_LBR_INFO_BITS \
	(LBR_INFO_BITS | LBR_INFO_CYC_CNT_VALID | LBR_INFO_BR_TYPE | GENMASK_ULL(39, 32))

/* These are zero unless the host was recording.  Perf keeps call stacks there. */
static DEFINE_PER_CPU(u64 [VPMU_MAX_LBR_MSRS], host_lbr);

static u32 msrs[VPMU_MAX_LBR_MSRS] __ro_after_init;
static u32 nr_msrs __ro_after_init;

static bool is_architectural(void)
{
	return cpu_feature_enabled(X86_FEATURE_ARCH_LBR);
}

void __init vpmu_lbr_init(const struct x86_pmu_lbr *stack)
{
	u32 i;

	if (!stack->nr || stack->nr > VPMU_MAX_LBR_ENTRIES)
		return;

	if (!is_architectural()) {
		msrs[nr_msrs++] = MSR_LBR_SELECT;
		msrs[nr_msrs++] = MSR_LBR_TOS;
	}
	for (i = 0; i < stack->nr; i++) {
		msrs[nr_msrs++] = stack->from + i;
		msrs[nr_msrs++] = stack->to + i;
		if (stack->info)
			msrs[nr_msrs++] = stack->info + i;
	}
}

/* A vCPU takes on its VM's mode when it first runs, but may be given state before. */
bool vpmu_has_lbr(struct kvm_vcpu *vcpu)
{
	u8 mode = vpmu_has_run(vcpu) ? to_vpmu(vcpu)->mode :
					   READ_ONCE(to_vpmu_vm(vcpu->kvm)->mode);

	return mode && intel_pmu_lbr_is_enabled(vcpu);
}

bool vpmu_has_any_lbr(struct kvm_vcpu *vcpu)
{
	return to_vpmu(vcpu)->features & KVM_VPMU_FEATURE_ARCH_LBR || vpmu_has_lbr(vcpu);
}

/* Does for a PMI that KVM raises what the hardware does for its own.  KVM does it up to v3. */
void vpmu_freeze_lbr(struct kvm_vcpu *vcpu)
{
	if (vcpu_to_pmu(vcpu)->version < 4 || !(to_vpmu(vcpu)->running & VPMU_LBR) ||
	    !(vmx_guest_debugctl_read() & DEBUGCTLMSR_FREEZE_LBRS_ON_PMI))
		return;

	vcpu_to_pmu(vcpu)->global_status |= GLOBAL_STATUS_LBRS_FROZEN;
	if (to_vpmu(vcpu)->loaded)
		wrmsrq(VPMU_MSR_GLOBAL_STATUS_SET, GLOBAL_STATUS_LBRS_FROZEN);
}

/* Perf has cleared the architectural control by now, but that stack fills from its first entry. */
static bool host_has_records(struct kvm_vcpu *vcpu)
{
	if (is_architectural())
		return vpmu_rdmsr_untraced(MSR_ARCH_LBR_FROM_0);
	return to_vpmu_vmx(vcpu)->withheld_debugctl & DEBUGCTLMSR_LBR;
}

void vpmu_lbr_load(struct kvm_vcpu *vcpu)
{
	bool host_records = host_has_records(vcpu);
	u64 *host = *this_cpu_ptr(&host_lbr);
	u32 i;

	for (i = 0; i < nr_msrs; i++) {
		host[i] = 0;
		if (host_records)
			rdmsrq(msrs[i], host[i]);

		/* Formats differ in what they accept, and the old value must go regardless. */
		if (wrmsrq_safe(msrs[i], to_vpmu_vmx(vcpu)->lbr[i]))
			wrmsrq(msrs[i], 0);
	}
}

void vpmu_lbr_save(struct kvm_vcpu *vcpu)
{
	u64 *lbr = to_vpmu_vmx(vcpu)->lbr;
	u64 *host = *this_cpu_ptr(&host_lbr);
	u32 i;

	for (i = 0; i < nr_msrs; i++) {
		rdmsrq(msrs[i], lbr[i]);
		if (lbr[i] != host[i])
			wrmsrq(msrs[i], host[i]);
	}
}

void vpmu_lbr_set_intercepts(struct kvm_vcpu *vcpu, bool trap)
{
	u32 i;

	for (i = 0; i < nr_msrs; i++)
		vmx_set_intercept_for_msr(vcpu, msrs[i], MSR_TYPE_RW, trap);

	if (is_architectural())
		vmx_set_intercept_for_msr(vcpu, MSR_ARCH_LBR_CTL, MSR_TYPE_RW, trap);

	/* Linux reads it after every PMI, or as it switches to a profiled task. */
	vmx_set_intercept_for_msr(vcpu, MSR_IA32_DEBUGCTLMSR, MSR_TYPE_R, trap);
}

/* Addresses are let pass, as some formats keep flags in their high bits. */
static u64 valid_bits(u32 msr)
{
	if (is_architectural())
		return msr < MSR_ARCH_LBR_FROM_0 ? ARCH_LBR_INFO_BITS : ~0ULL;
	if (msr == MSR_LBR_SELECT)
		return LBR_SELECT_BITS;
	if (msr == MSR_LBR_TOS)
		return vmx_lbr_caps.nr - 1;
	if (vmx_lbr_caps.info && msr >= vmx_lbr_caps.info)
		return LBR_INFO_BITS;
	return ~0ULL;
}

/* The stack has been saved.  Returns false if the access faults. */
bool vpmu_access_lbr(struct kvm_vcpu *vcpu, struct msr_data *msr, bool read)
{
	u64 *lbr = to_vpmu_vmx(vcpu)->lbr;
	u32 i;

	for (i = 0; i < nr_msrs && msrs[i] != msr->index; i++)
		;
	if (i == nr_msrs || (!read && msr->data & ~valid_bits(msr->index)))
		return false;

	if (read)
		msr->data = lbr[i];
	else
		lbr[i] = msr->data;

	/* A guest that touches one of the registers goes on to the rest. */
	if (!msr->host_initiated)
		to_vpmu(vcpu)->touched |= VPMU_LBR;
	return true;
}

/*
 * KVM runs a guest with the host's FREEZE_IN_SMM in its DEBUGCTL.  A guest whose
 * reads do not trap sees that bit, and writes it back.
 */
u64 vpmu_guest_debugctl(struct kvm_vcpu *vcpu, u64 debugctl)
{
	return vpmu_has_any_lbr(vcpu) ? debugctl & ~DEBUGCTLMSR_FREEZE_IN_SMM : debugctl;
}

/* Returns false if the stack is not the shim's to provide. */
bool vpmu_debugctl_written(struct kvm_vcpu *vcpu, u64 debugctl)
{
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);

	if (!vpmu_has_lbr(vcpu))
		return false;

	guard(irqsave)();
	vpmu->running &= ~VPMU_LBR;
	if (!(debugctl & DEBUGCTLMSR_LBR))
		return true;

	/* The guest is told of perfmon v2, in which this write is what ends a freeze. */
	vpmu->running |= VPMU_LBR;
	if (vpmu->loaded & VPMU_LBR) {
		wrmsrq(MSR_CORE_PERF_GLOBAL_OVF_CTRL, GLOBAL_STATUS_LBRS_FROZEN);
	} else {
		vpmu_put(vcpu);
		vcpu_to_pmu(vcpu)->global_status &= ~GLOBAL_STATUS_LBRS_FROZEN;
	}
	return true;
}
