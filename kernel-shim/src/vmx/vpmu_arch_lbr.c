// SPDX-License-Identifier: GPL-2.0
/*
 * PMU passthrough: architectural LBR's control and depth.
 *
 * While the stack is loaded, the guest writes the real control.  Each exit stores
 * that in the VMCS and clears it, and each entry loads it.  The depth stays as
 * perf has set it.
 */
#include "x86.h"
#include "pmu.h"
#include "vmx.h"

/* The kernel's headers lack these. */
#define VPMU_VM_ENTRY_LOAD_LBR_CTL	BIT(21)
#define VPMU_VM_EXIT_CLEAR_LBR_CTL	BIT(26)
#define VPMU_GUEST_LBR_CTL		0x2816

#define LBR_LEAF	0x1c
/* In EBX of that leaf: the filters by ring and by kind of branch, and call stacks. */
#define EVERY_FILTER	0x7
#define LBR_CTL_BITS	(ARCH_LBR_CTL_LBREN | ARCH_LBR_CTL_CPL | ARCH_LBR_CTL_STACK | \
			 ARCH_LBR_CTL_FILTER)

static u32 depth __ro_after_init;

static bool __init vmx_allows(u32 capability_msr, u32 control)
{
	u64 capability;

	return !rdmsrq_safe(capability_msr, &capability) && capability >> 32 & control;
}

/* Returns whether guests can have it. */
bool __init vpmu_arch_lbr_init(void)
{
	struct x86_pmu_lbr stack;

	/* Both kinds of core of a hybrid CPU have the same stack. */
	if (depth)
		return true;

	if (!cpu_feature_enabled(X86_FEATURE_ARCH_LBR) ||
	    (cpuid_ebx(LBR_LEAF) & EVERY_FILTER) != EVERY_FILTER ||
	    !vmx_allows(MSR_IA32_VMX_ENTRY_CTLS, VPMU_VM_ENTRY_LOAD_LBR_CTL) ||
	    !vmx_allows(MSR_IA32_VMX_EXIT_CTLS, VPMU_VM_EXIT_CLEAR_LBR_CTL))
		return false;

	x86_perf_get_lbr(&stack);
	if (!stack.nr || stack.nr > VPMU_MAX_LBR_ENTRIES)
		return false;

	depth = stack.nr;
	vpmu_lbr_init(&stack);
	return true;
}

bool vpmu_is_arch_lbr_msr(u32 msr)
{
	return msr == MSR_ARCH_LBR_CTL || msr == MSR_ARCH_LBR_DEPTH ||
	       msr - MSR_ARCH_LBR_FROM_0 < depth || msr - MSR_ARCH_LBR_TO_0 < depth ||
	       msr - MSR_ARCH_LBR_INFO_0 < depth;
}

/* KVM's helpers for single bits take only the controls that it knows. */
void vpmu_arch_lbr_set_controls(struct kvm_vcpu *vcpu, bool exposed)
{
	struct vcpu_vmx *vmx = to_vmx(vcpu);
	u32 entry = vm_entry_controls_get(vmx) & ~VPMU_VM_ENTRY_LOAD_LBR_CTL;
	u32 exit = vm_exit_controls_get(vmx) & ~VPMU_VM_EXIT_CLEAR_LBR_CTL;

	vm_entry_controls_set(vmx, entry | (exposed ? VPMU_VM_ENTRY_LOAD_LBR_CTL : 0));
	vm_exit_controls_set(vmx, exit | (exposed ? VPMU_VM_EXIT_CLEAR_LBR_CTL : 0));
}

static void set_control(struct kvm_vcpu *vcpu, u64 control)
{
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);

	to_vpmu_vmx(vcpu)->lbr_ctl = control;
	vpmu->running = (vpmu->running & ~VPMU_LBR) | (control & ARCH_LBR_CTL_LBREN ? VPMU_LBR : 0);
}

void vpmu_arch_lbr_before_entry(struct kvm_vcpu *vcpu)
{
	vmcs_write64(VPMU_GUEST_LBR_CTL, to_vpmu_vmx(vcpu)->lbr_ctl);
}

/* A save may come when the VMCS is no longer current. */
void vpmu_arch_lbr_after_exit(struct kvm_vcpu *vcpu)
{
	set_control(vcpu, vmcs_read64(VPMU_GUEST_LBR_CTL));
}

/* Linux empties the stack in this way at each switch of a profiled task. */
static void write_depth(struct kvm_vcpu *vcpu)
{
	struct vpmu_vmx *intel = to_vpmu_vmx(vcpu);

	if (to_vpmu(vcpu)->loaded & VPMU_LBR)
		wrmsrq(MSR_ARCH_LBR_DEPTH, depth);
	else
		memset(intel->lbr, 0, sizeof(intel->lbr));
}

/* A write comes with IRQs off.  Returns false if the access faults. */
bool vpmu_access_arch_lbr(struct kvm_vcpu *vcpu, struct msr_data *msr, bool read)
{
	switch (msr->index) {
	case MSR_ARCH_LBR_CTL:
		if (!read && msr->data & ~LBR_CTL_BITS)
			return false;
		if (read)
			msr->data = to_vpmu_vmx(vcpu)->lbr_ctl;
		else
			set_control(vcpu, msr->data);
		return true;
	case MSR_ARCH_LBR_DEPTH:
		if (!read && msr->data != depth)
			return false;
		if (read)
			msr->data = depth;
		else
			write_depth(vcpu);
		return true;
	default:
		vpmu_put(vcpu);
		return vpmu_access_lbr(vcpu, msr, read);
	}
}

/* The bits of DEBUGCTL that KVM would refuse, as it knows nothing of the guest's stack. */
u64 vpmu_supported_debugctl(struct kvm_vcpu *vcpu)
{
	return to_vpmu(vcpu)->features & KVM_VPMU_FEATURE_ARCH_LBR ?
	       DEBUGCTLMSR_FREEZE_LBRS_ON_PMI : 0;
}
