// SPDX-License-Identifier: GPL-2.0
/*
 * The administrator's event filter.
 *
 * It comes before a VM's own filter, so no VM can widen it.  It holds for
 * emulated PMUs too, or a VM could escape it by a change of mode.
 */
#include <linux/moduleparam.h>

#include "x86.h"
#include "vmx.h"

#define MAX_EVENTS 64

static u16 allowed[MAX_EVENTS];
static unsigned int nr_allowed;
module_param_array_named(vpmu_allow, allowed, ushort, &nr_allowed, 0444);
MODULE_PARM_DESC(vpmu_allow, "The only events that guests may count, as umask << 8 | event");

static u16 denied[MAX_EVENTS];
static unsigned int nr_denied;
module_param_array_named(vpmu_deny, denied, ushort, &nr_denied, 0444);
MODULE_PARM_DESC(vpmu_deny, "Events that no guest may count, as umask << 8 | event");

static bool contains(const u16 *events, unsigned int count, u16 event)
{
	while (count--) {
		if (events[count] == event)
			return true;
	}
	return false;
}

bool vpmu_host_has_filter(void)
{
	return nr_allowed || nr_denied;
}

/* KVM gives each fixed counter the selector of its event, so one test serves both kinds. */
bool vpmu_host_allows(struct kvm_pmc *pmc)
{
	u16 event = pmc->eventsel & (ARCH_PERFMON_EVENTSEL_EVENT | ARCH_PERFMON_EVENTSEL_UMASK);

	if (nr_allowed && !contains(allowed, nr_allowed, event))
		return false;
	return !contains(denied, nr_denied, event);
}
