// SPDX-License-Identifier: GPL-2.0
/*
 * PMU passthrough: when the guest's registers move in and out of the hardware.
 *
 * A VM exit only stops the counters.  The rest waits until the vCPU is put, or
 * host perf wants the PMU.
 */
#include <asm/debugreg.h>

#include "x86.h"
#include "lapic.h"
#include "pmu.h"
#include "vpmu.h"

/*
 * A guest that has stopped its counters keeps the hardware for this long, as it
 * does that whenever it switches away from a profiled task.
 */
#define MAX_IDLE_EXITS 64

void vpmu_save(struct kvm_vcpu *vcpu)
{
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);

	lockdep_assert_irqs_disabled();

	vpmu_call(save)(vcpu);
	this_cpu_write(vpmu_loaded_vcpu, NULL);
	vpmu->touched &= ~vpmu->loaded;
	vpmu->loaded = 0;
	vpmu->stats.saves++;

	vpmu_return_cpu();
}

/* Perf calls this from an interrupt or a context switch.  The next entry loads again. */
static void vpmu_reclaim(void)
{
	vpmu_save(this_cpu_read(vpmu_loaded_vcpu));
}

void vpmu_load(struct kvm_vcpu *vcpu)
{
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);
	/* DEBUGCTL is read before perf stops its events, which changes it. */
	u64 host_debugctl = get_debugctlmsr();
	int host_events;

	lockdep_assert_irqs_disabled();

	/* Without the hardware the guest still runs, and counts nothing. */
	if (unlikely(vpmu->core.type) && vpmu->core.type != vpmu_this_core_type())
		host_events = -ENODEV;
	else
		host_events = vpmu_borrow_cpu(vpmu_reclaim, host_debugctl);
	if (host_events < 0) {
		vpmu->stats.loads_refused++;
		return;
	}

	vpmu->loaded = vpmu_call(load)(vcpu, host_events, host_debugctl);
	this_cpu_write(vpmu_loaded_vcpu, vcpu);
	vpmu->idle_exits = 0;
	vpmu->stats.loads++;
}
EXPORT_SYMBOL_FOR_KVM_INTERNAL(vpmu_load);

/* Makes struct kvm_pmu current, and keeps it so until the next entry. */
void vpmu_put(struct kvm_vcpu *vcpu)
{
	WRITE_ONCE(to_vpmu(vcpu)->domain.counting, false);
	if (!READ_ONCE(to_vpmu(vcpu)->loaded))
		return;

	/* Test again with IRQs off, as perf or preemption may save it first. */
	guard(irqsave)();
	if (to_vpmu(vcpu)->loaded)
		vpmu_save(vcpu);
}
EXPORT_SYMBOL_FOR_KVM_INTERNAL(vpmu_put);

void vpmu_vcpu_put(struct kvm_vcpu *vcpu)
{
	vpmu_trace_put(&to_vpmu(vcpu)->trace);

	/* In domain scope the registers go with the thread, wherever that goes. */
	if (!to_vpmu(vcpu)->domain.follower)
		vpmu_put(vcpu);
}
EXPORT_SYMBOL_FOR_KVM_INTERNAL(vpmu_vcpu_put);

/* Runs with IRQs still off, if the registers are loaded. */
void vpmu_before_slow_path(struct kvm_vcpu *vcpu)
{
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);

	vpmu->idle_exits = vpmu->running ? 0 : vpmu->idle_exits + 1;
	if (vpmu->mode == KVM_VPMU_MODE_MEDIATED || vpmu->idle_exits > MAX_IDLE_EXITS)
		vpmu_put(vcpu);
}
EXPORT_SYMBOL_FOR_KVM_INTERNAL(vpmu_before_slow_path);

/*
 * Guesses what the guest's handler will leave unserved, as there is no time to wait and
 * see.  It serves all that overflowed before it began, so only a counter that runs in
 * ring 0 is in doubt.  A PMI too many does less harm there than a lost one.
 */
static bool overflow_may_outlast_handler(struct kvm_vcpu *vcpu)
{
	unsigned long overflows = vpmu_call(overflows)(vcpu);
	int i;

	if (!kvm_x86_call(get_nmi_mask)(vcpu))
		return overflows;

	for_each_set_bit(i, &overflows, KVM_MAX_NR_GP_COUNTERS) {
		if (vcpu_to_pmu(vcpu)->gp_counters[i].eventsel & ARCH_PERFMON_EVENTSEL_OS)
			return true;
	}
	return false;
}

/*
 * User space is about to read the local APIC or the pending events.  A PMI that
 * is on its way or in service must show in those, or a snapshot would lose it.
 */
void vpmu_settle_pmi(struct kvm_vcpu *vcpu)
{
	if (!vpmu_serves(vcpu->kvm))
		return;

	vpmu_put(vcpu);

	if (xchg(&to_vpmu(vcpu)->pmi_is_deferred, false) && overflow_may_outlast_handler(vcpu))
		kvm_make_request(KVM_REQ_PMI, vcpu);
	if (kvm_check_request(KVM_REQ_PMI, vcpu))
		kvm_pmu_deliver_pmi(vcpu);
	if (to_vpmu(vcpu)->pmi_in_service)
		*(u32 *)(vcpu->arch.apic->regs + APIC_LVTPC) |= APIC_LVT_MASKED;
}
