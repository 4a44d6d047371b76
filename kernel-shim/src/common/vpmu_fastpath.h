/* SPDX-License-Identifier: GPL-2.0 */
/*
 * PMU passthrough: writes that are served with IRQs off.  The guest writes LVTPC, its
 * selectors and the controls of its features at every switch of a profiled task.
 */
#ifndef __KVM_X86_VPMU_FASTPATH_H
#define __KVM_X86_VPMU_FASTPATH_H

#include "x86.h"
#include "lapic.h"
#include "trace.h"
#include "vpmu.h"

static __always_inline bool write_msr_irqoff(struct kvm_vcpu *vcpu, u32 msr, u64 data,
					     void (*program_counters)(struct kvm_vcpu *))
{
	/* x2APIC MSRs are never filtered. */
	if (msr == VPMU_MSR_LVTPC)
		return !kvm_x2apic_msr_write(vcpu, msr, data);

	if (kvm_emulate_msr_write(vcpu, msr, data))
		return false;
	if (kvm_check_request(KVM_REQ_PMU, vcpu))
		program_counters(vcpu);

	/* That may have taken the request for a change of mode, which sleeps. */
	if (unlikely(READ_ONCE(to_vpmu(vcpu)->mode_is_stale)))
		kvm_make_request(KVM_REQ_PMU, vcpu);
	return true;
}

/* A write that faults has had no effect, and is left to the slow path. */
static __always_inline fastpath_t vpmu_serve_wrmsr(struct kvm_vcpu *vcpu, u32 msr,
						   void (*program_counters)(struct kvm_vcpu *))
{
	fastpath_t outcome = EXIT_FASTPATH_NONE;
	u64 data = kvm_read_edx_eax(vcpu);

	kvm_vcpu_srcu_read_lock(vcpu);
	if (write_msr_irqoff(vcpu, msr, data, program_counters)) {
		outcome = kvm_skip_emulated_instruction(vcpu) ? EXIT_FASTPATH_REENTER_GUEST :
								EXIT_FASTPATH_EXIT_USERSPACE;
		trace_kvm_msr_write(msr, data);
	}
	kvm_vcpu_srcu_read_unlock(vcpu);

	return outcome;
}

#endif /* __KVM_X86_VPMU_FASTPATH_H */
