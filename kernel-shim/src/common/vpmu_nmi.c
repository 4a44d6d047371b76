// SPDX-License-Identifier: GPL-2.0
/* PMU passthrough: who gets each NMI that reaches the host, where a PMI masks LVTPC. */
#include <linux/delay.h>

#include <asm/nmi.h>
#include <asm/sync_core.h>

#include "vpmu_lvtpc.h"

static void kick_vcpu(struct irq_work *work)
{
	kvm_vcpu_kick(&container_of(work, struct vpmu_kvm_vcpu, vpmu.kick)->vcpu);
}

static void forward_pmi(struct kvm_vcpu *vcpu)
{
	this_cpu_write(vpmu_cpu.armed, NULL);
	WRITE_ONCE(to_vpmu(vcpu)->pmi_in_service, true);
	request_pmi(vcpu);
}

static int vpmu_handle_nmi(unsigned int type, struct pt_regs *regs)
{
	struct kvm_vcpu *vcpu = this_cpu_read(vpmu_cpu.armed);
	u32 facts = 0;
	u8 route;

	if (vcpu)
		facts |= VPMU_NMI_GUEST_ARMED_LVTPC;
	if (lvt_masked(APIC_LVTPC))
		facts |= VPMU_NMI_LVTPC_MASKED;
	if (this_cpu_read(vpmu_cpu.replaying))
		facts |= VPMU_NMI_REPLAY_SENT;
	if (guest_left_within(MAX_SKID_US))
		facts |= VPMU_NMI_GUEST_JUST_LEFT;
	if (this_cpu_read(vpmu_cpu.unblocking)) {
		facts |= VPMU_NMI_HELD_BACK_BY_GUEST;
		if (vcpu && vpmu_call(overflow_is_pending)(vcpu))
			facts |= VPMU_NMI_OVERFLOW_PENDING;
	}
	this_cpu_write(vpmu_cpu.nmi_seen, true);

	route = vpmu_nmi_routes[facts];
	if (route & VPMU_ROUTE_INJECT_NMI) {
		atomic_inc(&vcpu->arch.nmi_queued);
		kvm_make_request(KVM_REQ_NMI, vcpu);
	}
	if (route & VPMU_ROUTE_INJECT_PMI)
		forward_pmi(vcpu);
	if (route & VPMU_ROUTE_RESTORE_LVTPC) {
		this_cpu_write(vpmu_cpu.departed, NULL);
		restore_host_lvtpc();
	}
	return route & VPMU_ROUTE_CLAIM ? NMI_HANDLED : NMI_DONE;
}

/* Sends this CPU an NMI, which the shim claims until it forgets it. */
void vpmu_send_own_nmi(void)
{
	struct kvm_vcpu *vcpu = this_cpu_read(vpmu_cpu.armed);
	u8 overflows = vcpu ? vpmu_call(overflows)(vcpu) : 0;

	lockdep_assert_irqs_disabled();

	/* An overflow that has had the time to interrupt is no reason to pass this NMI on. */
	if (overflows)
		vpmu_await_skidding_pmi(vcpu);
	this_cpu_write(vpmu_cpu.old_overflows, overflows);

	this_cpu_write(vpmu_cpu.replaying, true);
	this_cpu_write(vpmu_cpu.nmi_seen, false);
	apic->send_IPI_mask(cpumask_of(smp_processor_id()), NMI_VECTOR);
}
EXPORT_SYMBOL_FOR_KVM_INTERNAL(vpmu_send_own_nmi);

/* Has this CPU take an NMI, in the host, before this returns. */
void vpmu_send_replay(void)
{
	/* Otherwise a PMI that the guest is still handling would be raised again. */
	vpmu_notice_direct_pmi();

	/* The NMI must arrive before the next entry, or the guest gets this one too. */
	vpmu_send_own_nmi();
	await_nmi(MAX_SELF_NMI_US);

	/* The NMI that came may have been another, with ours just behind it. */
	udelay(USUAL_SKID_US);
	forget_own_nmi();
}

/*
 * Without virtual NMIs, a guest in its NMI handler blocks real ones, and that
 * outlives the exit.  The guest's state remembers it for the next entry.
 */
void vpmu_unblock_nmis(void)
{
	/* An NMI that is on its way now arrives long before anything relies on this. */
	if (lvtpc_has_fired())
		this_cpu_write(vpmu_cpu.pmi_path, PMI_TO_GUEST);

	this_cpu_write(vpmu_cpu.unblocking, true);
	iret_to_self();
	this_cpu_write(vpmu_cpu.unblocking, false);
}
EXPORT_SYMBOL_FOR_KVM_INTERNAL(vpmu_unblock_nmis);

void vpmu_nmi_vcpu_init(struct kvm_vcpu *vcpu)
{
	to_vpmu(vcpu)->kick = IRQ_WORK_INIT_HARD(kick_vcpu);
}

int vpmu_nmi_start(void)
{
	if (vpmu_vendor.ops.start_nmi_handlers)
		return vpmu_call(start_nmi_handlers)();

	/* Ours comes first, as perf's handler unmasks LVTPC whatever the NMI was for. */
	return register_nmi_handler(NMI_LOCAL, vpmu_handle_nmi, NMI_FLAG_FIRST,
				    VPMU_NMI_HANDLER_NAME);
}

void vpmu_nmi_stop(void)
{
	if (vpmu_vendor.ops.stop_nmi_handlers)
		vpmu_call(stop_nmi_handlers)();
	else
		unregister_nmi_handler(NMI_LOCAL, VPMU_NMI_HANDLER_NAME);
}
