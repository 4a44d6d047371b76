// SPDX-License-Identifier: GPL-2.0
/*
 * PMU passthrough: who gets each NMI that reaches an AMD host.
 *
 * A PMI leaves LVTPC unmasked there, so the guest's overflows are the only evidence.
 */
#include <linux/delay.h>

#include <asm/nmi.h>
#include <asm/sync_core.h>

#include "common/vpmu_lvtpc.h"
#include "svm.h"

/* An NMI that a CPU sends itself takes less than one.  A mistake only delays the guest's NMIs. */
#define PROBE_US	5

/* These read the clock, and add nothing to an armed LVTPC. */
static noinline u32 facts_of_the_past(void)
{
	u64 since_own = rdtsc() - this_cpu_read(vpmu_cpu.own_nmi_at);
	u32 facts = guest_left_within(MAX_SKID_US) ? VPMU_SVM_GUEST_JUST_LEFT : 0;

	if (since_own < MAX_SKID_US * tsc_khz / USEC_PER_MSEC)
		facts |= VPMU_SVM_OWN_NMI_MAY_TRAIL;
	return facts;
}

static u8 route_nmi(struct kvm_vcpu *vcpu)
{
	u32 facts = vcpu ? VPMU_SVM_GUEST_ARMED_LVTPC : facts_of_the_past();

	if (vcpu && svm_vpmu_overflows(vcpu) & ~this_cpu_read(vpmu_cpu.old_overflows))
		facts |= VPMU_SVM_OVERFLOW_PENDING;
	if (this_cpu_read(vpmu_cpu.replaying))
		facts |= VPMU_SVM_OWN_NMI_SENT;
	if (this_cpu_read(vpmu_cpu.unblocking))
		facts |= VPMU_SVM_HELD_BACK_BY_GUEST;
	return vpmu_svm_routes[facts];
}

static int handle_nmi(unsigned int type, struct pt_regs *regs)
{
	struct kvm_vcpu *vcpu = this_cpu_read(vpmu_cpu.armed);
	u8 route = route_nmi(vcpu);

	this_cpu_write(vpmu_cpu.nmi_seen, true);
	this_cpu_write(vpmu_cpu.excuses_nmi, route & VPMU_ROUTE_EXCUSE);
	if (route & VPMU_ROUTE_DEFER_PMI)
		WRITE_ONCE(to_vpmu(vcpu)->pmi_is_deferred, true);
	if (route & VPMU_ROUTE_INJECT_PMI) {
		WRITE_ONCE(to_vpmu(vcpu)->pmi_was_taken, true);
		request_pmi(vcpu);
	}
	return route & VPMU_ROUTE_CLAIM ? NMI_HANDLED : NMI_DONE;
}

/* Runs after every other handler has passed, and the platform has denied the NMI. */
static int excuse_nmi(unsigned int type, struct pt_regs *regs)
{
	return this_cpu_read(vpmu_cpu.excuses_nmi) ? NMI_HANDLED : NMI_DONE;
}

void svm_vpmu_stop_nmi_handlers(void)
{
	unregister_nmi_handler(NMI_UNKNOWN, VPMU_NMI_HANDLER_NAME);
	unregister_nmi_handler(NMI_LOCAL, VPMU_NMI_HANDLER_NAME);
}

int svm_vpmu_start_nmi_handlers(void)
{
	int r = register_nmi_handler(NMI_LOCAL, handle_nmi, NMI_FLAG_FIRST, VPMU_NMI_HANDLER_NAME);

	r = r ?: register_nmi_handler(NMI_UNKNOWN, excuse_nmi, 0, VPMU_NMI_HANDLER_NAME);
	if (r)
		svm_vpmu_stop_nmi_handlers();
	return r;
}

void svm_vpmu_unblock_nmis(void)
{
	this_cpu_write(vpmu_cpu.unblocking, true);
	iret_to_self();
	this_cpu_write(vpmu_cpu.unblocking, false);
}

/* Says whether this CPU blocked NMIs, which no register tells, and leaves them unblocked. */
bool svm_vpmu_probe_nmi_blocking(void)
{
	bool blocked;

	vpmu_send_own_nmi();
	blocked = !await_nmi(PROBE_US);
	if (blocked) {
		svm_vpmu_unblock_nmis();
		await_nmi(MAX_SELF_NMI_US);
	}

	/* If the NMI that came was another, ours is just behind it. */
	this_cpu_write(vpmu_cpu.own_nmi_at, rdtsc());
	forget_own_nmi();
	return blocked;
}
