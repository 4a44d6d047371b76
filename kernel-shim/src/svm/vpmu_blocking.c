// SPDX-License-Identifier: GPL-2.0
/*
 * PMU passthrough: whether the guest is in its NMI handler.
 *
 * A guest that has taken a real NMI blocks the CPU's own until its IRET.  That outlives
 * an exit, no field of the VMCB shows it, and no entry can bring it about.  So before
 * the host does more than KVM's fast path, the shim finds the blocking out, ends it, and
 * has KVM keep it instead.  Entries then trap NMIs until the guest's IRET.
 */
#include "x86.h"
#include "svm.h"

static void track_blocking_by_iret(struct vcpu_svm *svm, bool blocked)
{
	svm->nmi_masked = blocked;
	if (blocked)
		svm_set_intercept(svm, INTERCEPT_IRET);
	else
		svm_clr_intercept(svm, INTERCEPT_IRET);
}

/*
 * Virtual NMIs need the NMI intercept, and end the blocking without the exit after which
 * entries could be direct again.  They are turned off only while none is pending or served.
 */
void svm_vpmu_use_virtual_nmis(struct kvm_vcpu *vcpu, bool use)
{
	struct vcpu_svm *svm = to_svm(vcpu);
	u32 *control = &svm->vmcb->control.int_ctl;

	if (!vnmi || use == !!(*control & V_NMI_ENABLE_MASK))
		return;

	*control ^= V_NMI_ENABLE_MASK;
	if (svm->nmi_masked) {
		*control |= V_NMI_BLOCKING_MASK;
		svm->awaiting_iret_completion = false;
		track_blocking_by_iret(svm, false);
		kvm_make_request(KVM_REQ_NMI, vcpu);
	}
	vmcb_mark_dirty(svm->vmcb, VMCB_INTR);
}

void svm_vpmu_take_over_blocking(struct kvm_vcpu *vcpu)
{
	struct vcpu_svm *svm = to_svm(vcpu);

	to_vpmu_svm(vcpu)->may_block_nmis = false;

	/* The probe is dear, and a handler runs in ring 0 with interrupts off. */
	if (svm->vmcb->save.cpl || svm->vmcb->save.rflags & X86_EFLAGS_IF)
		svm_vpmu_unblock_nmis();
	else if (svm_vpmu_probe_nmi_blocking())
		track_blocking_by_iret(svm, true);
}

/*
 * The guest is about to execute IRET.  KVM would wait for a later exit to see it done, and
 * none may come but the next PMI's.  The shadow keeps NMIs out for that one instruction.
 */
void svm_vpmu_end_blocking(struct kvm_vcpu *vcpu)
{
	struct vcpu_svm *svm = to_svm(vcpu);

	++vcpu->stat.nmi_window_exits;
	track_blocking_by_iret(svm, false);
	svm->awaiting_iret_completion = false;
	svm->vmcb->control.int_state |= SVM_INTERRUPT_SHADOW_MASK;
	if (vcpu->arch.nmi_pending)
		kvm_make_request(KVM_REQ_EVENT, vcpu);
}
