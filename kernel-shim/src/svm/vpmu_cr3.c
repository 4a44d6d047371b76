// SPDX-License-Identifier: GPL-2.0
/* Tracing of a guest's address spaces: trapping CR3 writes on AMD. */
#include "x86.h"
#include "mmu.h"
#include "pmu.h"
#include "trace.h"
#include "svm.h"

#define DECODED_MOV BIT_ULL(63)

/* The intercept is set in vmcb01 only, and CR3 must be readable. */
static bool can_trace(struct kvm_vcpu *vcpu)
{
	return !(vcpu->arch.efer & EFER_SVME) && !is_guest_mode(vcpu) &&
	       !vcpu->arch.guest_state_protected;
}

/* CPUID is searched here alone, as that must not be done with interrupts off. */
bool svm_vpmu_can_trace(struct kvm_vcpu *vcpu)
{
	return !vpmu_guest_has(vcpu, X86_FEATURE_SVM) && can_trace(vcpu);
}

void svm_vpmu_trace_enter(struct kvm_vcpu *vcpu)
{
	struct vcpu_svm *svm = to_svm(vcpu);
	struct vpmu_trace *trace = &svm->vpmu.trace;

	if (unlikely(!READ_ONCE(trace->wanted) || !can_trace(vcpu))) {
		if (trace->trapping)
			svm_clr_intercept(svm, INTERCEPT_CR3_WRITE);
		trace->trapping = false;
		svm->vpmu.traced = false;
		return;
	}

	/* An INIT clears the intercept too. */
	if (unlikely(!svm_is_intercept(svm, INTERCEPT_CR3_WRITE)))
		svm_set_intercept(svm, INTERCEPT_CR3_WRITE);
	trace->trapping = true;
	vpmu_trace_enter(vcpu, trace, svm->vmcb->save.cr3);
}

/* Anything but a plain, valid write in 64-bit mode is left to cr_interception(). */
fastpath_t svm_vpmu_fastpath_cr3(struct kvm_vcpu *vcpu)
{
	struct vcpu_svm *svm = to_svm(vcpu);
	struct vmcb *vmcb = svm->vmcb;
	unsigned long value, cr3;

	if (!svm->vpmu.traced || !cpu_feature_enabled(X86_FEATURE_DECODEASSISTS) ||
	    !(vmcb->control.exit_info_1 & DECODED_MOV) || !(vmcb->save.efer & EFER_LMA) ||
	    !(vmcb->save.cs.attrib & SVM_SELECTOR_L_MASK) || vmcb->save.rflags & X86_EFLAGS_TF)
		return EXIT_FASTPATH_NONE;

	value = kvm_register_read_raw(vcpu, vmcb->control.exit_info_1 & SVM_EXITINFO_REG_MASK);
	cr3 = kvm_is_cr4_bit_set(vcpu, X86_CR4_PCIDE) ? value & ~X86_CR3_PCID_NOFLUSH : value;
	if (!kvm_vcpu_is_legal_cr3(vcpu, cr3))
		return EXIT_FASTPATH_NONE;

	trace_kvm_cr_write(3, value);
	vcpu->arch.cr3 = cr3;
	vmcb->save.cr3 = cr3;
	vmcb_mark_dirty(vmcb, VMCB_CR);
	/* By this KVM clears the return address predictor, as the write would have. */
	kvm_register_mark_dirty(vcpu, VCPU_REG_CR3);
	if (cr3 == value)
		svm_flush_guest_tlb(vcpu);

	/* As for the other fast paths, the caller has made sure of next_rip. */
	kvm_vcpu_srcu_read_lock(vcpu);
	kvm_skip_emulated_instruction(vcpu);
	kvm_vcpu_srcu_read_unlock(vcpu);
	return EXIT_FASTPATH_REENTER_GUEST;
}
