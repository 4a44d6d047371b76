// SPDX-License-Identifier: GPL-2.0
/*
 * PMU passthrough: what the host keeps up while any VM has it.
 *
 * Where a module has no way to take turns with perf, that includes a reservation
 * of the PMU on all CPUs.
 */
#include <asm/nmi.h>

#include "x86.h"
#include "vpmu.h"

static DEFINE_MUTEX(ownership_lock);
static unsigned int nr_vms;

static u32 eventsel(u32 index)
{
	return vpmu_vendor.eventsel_base + index * vpmu_vendor.eventsel_stride;
}

static void release_eventsels(u32 count)
{
	while (count--)
		release_evntsel_nmi(eventsel(count));
}

/*
 * Perf reserves every selector while it has any event on the core PMU, on any
 * CPU.  So this fails while such an event exists, and for as long as it holds,
 * new ones fail with EBUSY.
 */
static bool reserve_eventsels(void)
{
	u32 i;

	lockdep_assert_held(&ownership_lock);

	for (i = 0; i < vpmu_vendor.pmu.num_counters_gp; i++) {
		if (!reserve_evntsel_nmi(eventsel(i))) {
			release_eventsels(i);
			return false;
		}
	}
	return true;
}

static void leave_perf(void)
{
	if (!vpmu_shares_pmu())
		release_eventsels(vpmu_vendor.pmu.num_counters_gp);
}

static bool take_for_first_vm(void)
{
	if (!vpmu_shares_pmu() && !reserve_eventsels())
		return false;
	if (!vpmu_reclaim_start()) {
		if (!vpmu_nmi_start())
			return true;
		vpmu_reclaim_stop();
	}

	leave_perf();
	return false;
}

bool vpmu_take_pmu(struct vpmu_vm *vm)
{
	guard(mutex)(&ownership_lock);

	if (vm->holds_pmu)
		return true;
	if (!nr_vms && !take_for_first_vm())
		return false;
	nr_vms++;
	WRITE_ONCE(vm->holds_pmu, true);
	return true;
}

void vpmu_release_pmu(struct vpmu_vm *vm)
{
	guard(mutex)(&ownership_lock);

	if (!vm->holds_pmu || --nr_vms)
		return;

	vpmu_replay_drain();
	vpmu_reclaim_stop();
	leave_perf();
	vpmu_nmi_stop();
}

void vpmu_describe_owner(struct kvm_vpmu_info *info)
{
	guard(mutex)(&ownership_lock);

	info->nr_vms = nr_vms;
	if (vpmu_shares_pmu())
		info->owner = KVM_VPMU_OWNER_SHARED;
	else if (nr_vms)
		info->owner = KVM_VPMU_OWNER_GUESTS;
	else if (reserve_eventsels())
		release_eventsels(vpmu_vendor.pmu.num_counters_gp);
	else
		info->owner = KVM_VPMU_OWNER_HOST;
}
