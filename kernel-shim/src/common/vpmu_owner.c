// SPDX-License-Identifier: GPL-2.0
/*
 * PMU passthrough: getting the PMU from host perf.
 *
 * If the kernel has perf-lend.patch, a CPU's PMU is borrowed for as long as a
 * guest's registers are in it.  Otherwise a module has no way to take turns with
 * perf, and the PMU is reserved on all CPUs while any VM has passthrough.
 */
#include <linux/module.h>

#include <asm/nmi.h>

#include "x86.h"
#include "vpmu.h"

static typeof(x86_pmu_lend) *perf_lend __read_mostly;
static typeof(x86_pmu_return) *perf_return __read_mostly;

static DEFINE_MUTEX(ownership_lock);
static unsigned int nr_vms;

/* These are looked up and not linked, so that one build of the module fits either kernel. */
void vpmu_owner_init(void)
{
	perf_lend = symbol_get(x86_pmu_lend);
	perf_return = symbol_get(x86_pmu_return);
}

bool vpmu_shares_pmu(void)
{
	return perf_lend;
}
EXPORT_SYMBOL_GPL(vpmu_shares_pmu);

/* Returns how many of the host's events are on this CPU, or -EBUSY. */
int vpmu_borrow_cpu(void (*reclaim)(void))
{
	return perf_lend ? perf_lend(reclaim) : 0;
}

void vpmu_return_cpu(void)
{
	if (perf_return)
		perf_return();
}

static void release_eventsels(u32 count)
{
	while (count--)
		release_evntsel_nmi(vpmu_vendor.eventsel_base + count);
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

	for (i = 0; i < vpmu_vendor.nr_gp; i++) {
		if (!reserve_evntsel_nmi(vpmu_vendor.eventsel_base + i)) {
			release_eventsels(i);
			return false;
		}
	}
	return true;
}

static bool take_for_first_vm(void)
{
	if (!vpmu_shares_pmu() && !reserve_eventsels())
		return false;
	if (!vpmu_nmi_start())
		return true;

	if (!vpmu_shares_pmu())
		release_eventsels(vpmu_vendor.nr_gp);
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
	vpmu_nmi_stop();
	if (!vpmu_shares_pmu())
		release_eventsels(vpmu_vendor.nr_gp);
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
		release_eventsels(vpmu_vendor.nr_gp);
	else
		info->owner = KVM_VPMU_OWNER_HOST;
}
