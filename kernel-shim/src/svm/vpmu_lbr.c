// SPDX-License-Identifier: GPL-2.0
/*
 * PMU passthrough: LbrExtV2, the branch records of Zen 4.
 *
 * With LBR virtualization, VMRUN takes the stack and its controls from the VMCB, and
 * an exit stops the recording.  But the host's stack is lost, and the guest's stays
 * in the registers.  So the VMCB has the guest's only while the PMU is borrowed.
 */
#include "x86.h"
#include "pmu.h"
#include "svm.h"

#define LBR_SELECT_BITS		GENMASK_ULL(8, 0)

/* The kernel's struct vmcb_save_area lacks these. */
#define SAVED_CONTROL_OFFSET	0x298
#define SAVED_STACK_OFFSET	0x670

/* These are zero unless the host had events. */
static DEFINE_PER_CPU(struct vpmu_lbr_stack, host_lbr);

static u64 freeze_bit __ro_after_init;

bool __init svm_vpmu_lbr_init(void)
{
	union cpuid_0x80000022_ebx ebx;

	if (!boot_cpu_has(X86_FEATURE_AMD_LBR_V2))
		return false;
	if (boot_cpu_has(X86_FEATURE_AMD_LBR_PMC_FREEZE))
		freeze_bit = DEBUGCTLMSR_FREEZE_LBRS_ON_PMI;

	ebx.full = cpuid_ebx(EXT_PERFMON_DEBUG_FEATURES);
	return 2 * ebx.split.lbr_v2_stack_sz == VPMU_NR_LBR_MSRS;
}

bool svm_vpmu_is_lbr_msr(u32 msr)
{
	return msr == MSR_AMD64_LBR_SELECT || msr == MSR_AMD_DBG_EXTN_CFG ||
	       msr - MSR_AMD_SAMP_BR_FROM < VPMU_NR_LBR_MSRS;
}

static void *saved(struct kvm_vcpu *vcpu, size_t offset)
{
	return (void *)to_svm(vcpu)->vmcb + offsetof(struct vmcb, save) + offset;
}

static void set_control(struct kvm_vcpu *vcpu, u64 control)
{
	*(u64 *)saved(vcpu, SAVED_CONTROL_OFFSET) = control;
	vmcb_mark_dirty(to_svm(vcpu)->vmcb, VMCB_LBR);
}

void svm_vpmu_lbr_load(struct kvm_vcpu *vcpu, bool host_has_events)
{
	struct vpmu_lbr_stack *host = this_cpu_ptr(&host_lbr);
	struct vpmu_svm *amd = to_vpmu_svm(vcpu);
	u32 i;

	if (host_has_events) {
		for (i = 0; i < VPMU_NR_LBR_MSRS; i++)
			rdmsrq(MSR_AMD_SAMP_BR_FROM + i, host->records[i]);
		rdmsrq(MSR_AMD64_LBR_SELECT, host->select);
	} else {
		memset(host, 0, sizeof(*host));
	}

	memcpy(saved(vcpu, SAVED_STACK_OFFSET), &amd->lbr, sizeof(amd->lbr));
	set_control(vcpu, amd->lbr_control);
}

void svm_vpmu_lbr_save(struct kvm_vcpu *vcpu)
{
	struct vpmu_lbr_stack *host = this_cpu_ptr(&host_lbr);
	struct vpmu_svm *amd = to_vpmu_svm(vcpu);
	u32 i;

	/* A debug exception stops the recording. */
	amd->lbr_control &= *(u64 *)saved(vcpu, SAVED_CONTROL_OFFSET);
	memcpy(&amd->lbr, saved(vcpu, SAVED_STACK_OFFSET), sizeof(amd->lbr));

	/* The guest can have KVM virtualize LBR at any time, by its DEBUGCTL. */
	memset(saved(vcpu, SAVED_STACK_OFFSET), 0, sizeof(amd->lbr));
	to_svm(vcpu)->vmcb->save.dbgctl &= ~freeze_bit;
	set_control(vcpu, 0);

	for (i = 0; i < VPMU_NR_LBR_MSRS; i++)
		wrmsrq(MSR_AMD_SAMP_BR_FROM + i, host->records[i]);
	wrmsrq(MSR_AMD64_LBR_SELECT, host->select);
}

/* KVM undoes both of these when the guest writes DEBUGCTL, and at an INIT. */
void svm_vpmu_lbr_before_entry(struct kvm_vcpu *vcpu)
{
	struct vmcb *vmcb = to_svm(vcpu)->vmcb;
	u64 debugctl = (vmcb->save.dbgctl & ~freeze_bit) | to_vpmu_svm(vcpu)->lbr_freeze;

	if (vpmu_vmcb_extensions(vmcb) & VPMU_LBR_VIRTUALIZATION && vmcb->save.dbgctl == debugctl)
		return;

	vpmu_vmcb_extensions(vmcb) |= VPMU_LBR_VIRTUALIZATION;
	vmcb->save.dbgctl = debugctl;
	vmcb_mark_dirty(vmcb, VMCB_LBR);
}

static void write_control(struct kvm_vcpu *vcpu, u64 control)
{
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);

	to_vpmu_svm(vcpu)->lbr_control = control;
	vpmu->running = (vpmu->running & ~VPMU_LBR) | (control ? VPMU_LBR : 0);
	if (vpmu->loaded & VPMU_LBR)
		set_control(vcpu, control);
}

/* Only a vCPU with the feature comes here.  Returns 1 if the access faults. */
int svm_vpmu_access_lbr(struct kvm_vcpu *vcpu, struct msr_data *msr, bool read)
{
	struct vpmu_svm *amd = to_vpmu_svm(vcpu);
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);
	bool is_control = msr->index == MSR_AMD_DBG_EXTN_CFG;
	u64 *value;

	if (is_control && !read && msr->data & ~DBG_EXTN_CFG_LBRV2EN)
		return 1;

	if (is_control)
		value = &amd->lbr_control;
	else if (msr->index == MSR_AMD64_LBR_SELECT)
		value = &amd->lbr.select;
	else
		value = &amd->lbr.records[array_index_nospec(msr->index - MSR_AMD_SAMP_BR_FROM,
							    VPMU_NR_LBR_MSRS)];

	guard(irqsave)();
	/* Linux clears them all as it boots, which is no reason to borrow the PMU. */
	if (!read && !(vpmu->loaded & VPMU_LBR) && msr->data == *value)
		return 0;
	if (!is_control || read || !(vpmu->loaded & VPMU_LBR))
		vpmu_put(vcpu);

	/* A guest that touches one of the registers goes on to the rest. */
	if (vpmu->mode && !msr->host_initiated)
		vpmu->touched |= VPMU_LBR;

	if (read)
		msr->data = *value;
	else if (is_control)
		write_control(vcpu, msr->data);
	else
		*value = value == &amd->lbr.select ? msr->data & LBR_SELECT_BITS : msr->data;
	return 0;
}

/* Returns the part of the value that is for KVM. */
u64 svm_vpmu_debugctl_written(struct kvm_vcpu *vcpu, u64 debugctl)
{
	if (!to_vpmu(vcpu)->features)
		return debugctl;

	to_vpmu_svm(vcpu)->lbr_freeze = debugctl & freeze_bit;
	return debugctl & ~freeze_bit;
}

/* KVM has shaped the vCPU's PMU after its CPUID. */
void svm_vpmu_refresh(struct kvm_vcpu *vcpu)
{
	if (to_vpmu(vcpu)->features && vcpu_to_pmu(vcpu)->version > 1)
		vcpu_to_pmu(vcpu)->global_status_rsvd &= ~GLOBAL_STATUS_LBRS_FROZEN;
}
