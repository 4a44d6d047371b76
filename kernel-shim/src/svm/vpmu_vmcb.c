// SPDX-License-Identifier: GPL-2.0
/* PMU passthrough: VMRUN and #VMEXIT. */
#include <asm/vmx.h>

#include "common/vpmu_lvtpc.h"
#include "svm.h"

/* The statistics go by VMX's reasons on either vendor.  The table holds one more than each. */
#define AS(reason)	(EXIT_REASON_##reason + 1)

static const u8 vmx_reasons[] = {
	[SVM_EXIT_READ_CR0 ... SVM_EXIT_READ_DR0 - 1] = AS(CR_ACCESS),
	[SVM_EXIT_READ_DR0 ... SVM_EXIT_EXCP_BASE - 1] = AS(DR_ACCESS),
	[SVM_EXIT_EXCP_BASE ... SVM_EXIT_LAST_EXCP] = AS(EXCEPTION_NMI),
	[SVM_EXIT_INTR] = AS(EXTERNAL_INTERRUPT),
	[SVM_EXIT_NMI] = AS(EXCEPTION_NMI),
	[SVM_EXIT_VINTR] = AS(INTERRUPT_WINDOW),
	[SVM_EXIT_CR0_SEL_WRITE] = AS(CR_ACCESS),
	[SVM_EXIT_RDPMC] = AS(RDPMC),
	[SVM_EXIT_CPUID] = AS(CPUID),
	[SVM_EXIT_IRET] = AS(NMI_WINDOW),
	[SVM_EXIT_INVD] = AS(INVD),
	[SVM_EXIT_PAUSE] = AS(PAUSE_INSTRUCTION),
	[SVM_EXIT_HLT] = AS(HLT),
	[SVM_EXIT_INVLPG] = AS(INVLPG),
	[SVM_EXIT_IOIO] = AS(IO_INSTRUCTION),
	[SVM_EXIT_MSR] = AS(MSR_READ),
	[SVM_EXIT_TASK_SWITCH] = AS(TASK_SWITCH),
	[SVM_EXIT_SHUTDOWN] = AS(TRIPLE_FAULT),
	[SVM_EXIT_VMMCALL] = AS(VMCALL),
	[SVM_EXIT_WBINVD] = AS(WBINVD),
	[SVM_EXIT_MONITOR] = AS(MONITOR_INSTRUCTION),
	[SVM_EXIT_MWAIT] = AS(MWAIT_INSTRUCTION),
	[SVM_EXIT_XSETBV] = AS(XSETBV),
	[SVM_EXIT_INVPCID] = AS(INVPCID),
};

/* Gives U32_MAX for an exit that is left to the count of all. */
static __always_inline u32 vmx_reason(struct vmcb_control_area *control)
{
	u32 code = control->exit_code;

	if (code >= ARRAY_SIZE(vmx_reasons))
		return code == SVM_EXIT_NPF ? EXIT_REASON_EPT_VIOLATION : U32_MAX;
	if (code == SVM_EXIT_MSR && control->exit_info_1)
		return EXIT_REASON_MSR_WRITE;
	return vmx_reasons[code] - 1;
}

/* Undoes what a direct entry did to the VMCB. */
void svm_vpmu_trap_nmis(struct kvm_vcpu *vcpu)
{
	if (to_vpmu_svm(vcpu)->may_block_nmis)
		svm_vpmu_take_over_blocking(vcpu);

	svm_set_intercept(to_svm(vcpu), INTERCEPT_NMI);
	svm_vpmu_expose_lvtpc(vcpu, false);
	to_vpmu(vcpu)->direct = false;
}

static __always_inline bool kvm_holds_an_nmi(struct vcpu_svm *svm)
{
	return svm->nmi_masked || svm->nmi_singlestep ||
	       svm->vmcb->control.int_ctl & (V_NMI_PENDING_MASK | V_NMI_BLOCKING_MASK);
}

/* The handler that held an NMI back may have served the overflow that it was for. */
static noinline void raise_deferred_pmi(struct kvm_vcpu *vcpu)
{
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);

	if (to_svm(vcpu)->nmi_masked)
		return;

	vpmu->pmi_is_deferred = false;
	if (vcpu->arch.nmi_pending || vcpu->arch.nmi_injected || !svm_vpmu_overflows(vcpu))
		return;

	vpmu->stats.pmis_reinjected++;
	kvm_make_request(KVM_REQ_PMI, vcpu);
	irq_work_queue(&vpmu->kick);
}

static noinline void let_nmis_in(struct kvm_vcpu *vcpu)
{
	svm_vpmu_use_virtual_nmis(vcpu, false);
	svm_clr_intercept(to_svm(vcpu), INTERCEPT_NMI);
}

static __always_inline void prepare_nmis(struct kvm_vcpu *vcpu)
{
	struct vpmu_svm *amd = to_vpmu_svm(vcpu);
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);
	struct vcpu_svm *svm = to_svm(vcpu);

	WRITE_ONCE(vpmu->pmi_was_taken, false);
	if (!vpmu_prepare_direct_entry(vcpu, kvm_holds_an_nmi(svm))) {
		/* A guest stops its counters at each switch of task, which is not worth a probe. */
		if (unlikely(vpmu->direct) && (vpmu->may_interrupt || !amd->may_block_nmis))
			svm_vpmu_trap_nmis(vcpu);
		return;
	}

	/* An INIT sets the intercept again, and a change of the APIC's mode that of LVTPC. */
	if (unlikely(svm_is_intercept(svm, INTERCEPT_NMI)))
		let_nmis_in(vcpu);
	if (vpmu->mode == KVM_VPMU_MODE_TRUSTED && !amd->may_block_nmis)
		svm_vpmu_expose_lvtpc(vcpu, true);
	amd->may_block_nmis = true;
}

/* Brings the hardware and the VMCB in line with what the guest uses. */
static noinline void before_slow_entry(struct kvm_vcpu *vcpu)
{
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);

	if (vpmu->mode && !vpmu->loaded && (vpmu->running | vpmu->touched))
		vpmu_load(vcpu);
	if (vpmu->exposed != vpmu->loaded)
		svm_vpmu_expose_what_is_loaded(vcpu);
	else if (vpmu->loaded)
		svm_vpmu_set_rdpmc_intercept(vcpu);

	if (!vpmu->loaded && vpmu->direct)
		svm_vpmu_trap_nmis(vcpu);
}

/* Runs with IRQs off, so nothing can take the PMU back before the entry.  GIF is still set. */
void svm_vpmu_before_entry(struct kvm_vcpu *vcpu)
{
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);

	if (unlikely(!vpmu->loaded || vpmu->exposed != vpmu->loaded ||
		     time_after(jiffies, to_vpmu_svm(vcpu)->rdpmc_checked_at))) {
		before_slow_entry(vcpu);
		if (!vpmu->loaded)
			return;
	}

	if (vpmu->loaded & VPMU_LBR)
		svm_vpmu_lbr_before_entry(vcpu);
	prepare_nmis(vcpu);
	if (unlikely(vpmu->pmi_is_deferred))
		raise_deferred_pmi(vcpu);
}

/* Serves the exit that begins a trapped PMI.  The host has taken the NMI by now. */
static noinline bool inject_in_place(struct kvm_vcpu *vcpu)
{
	struct vcpu_svm *svm = to_svm(vcpu);
	struct vmcb_control_area *control = &svm->vmcb->control;

	if (svm->vpmu.mode == KVM_VPMU_MODE_MEDIATED || kvm_holds_an_nmi(svm) ||
	    control->int_state & SVM_INTERRUPT_SHADOW_MASK || !vpmu_take_lone_pmi(vcpu))
		return false;

	++vcpu->stat.nmi_injections;
	vcpu->arch.nmi_injected = true;
	control->event_inj = SVM_EVTINJ_VALID | SVM_EVTINJ_TYPE_NMI;
	if (!(control->int_ctl & V_NMI_ENABLE_MASK)) {
		svm->nmi_masked = true;
		svm_set_intercept(svm, INTERCEPT_IRET);
	}
	return true;
}

/* Only a vCPU with passthrough comes here.  Returns true if the exit is dealt with. */
bool svm_vpmu_after_exit(struct kvm_vcpu *vcpu)
{
	struct vmcb_control_area *control = &to_svm(vcpu)->vmcb->control;

	vpmu_count_exit(to_vpmu(vcpu), vmx_reason(control));
	if (control->exit_code == SVM_EXIT_NMI)
		return inject_in_place(vcpu);
	if (control->exit_code != SVM_EXIT_IRET || !to_vpmu(vcpu)->loaded)
		return false;

	svm_vpmu_end_blocking(vcpu);
	return true;
}

/* Runs with IRQs still off, if the registers are loaded. */
void svm_vpmu_before_slow_path(struct kvm_vcpu *vcpu)
{
	if (to_vpmu_svm(vcpu)->may_block_nmis)
		svm_vpmu_take_over_blocking(vcpu);
	if (unlikely(to_vpmu(vcpu)->domain_scope))
		vpmu_domain_after_exit(vcpu);
	vpmu_before_slow_path(vcpu);
}
