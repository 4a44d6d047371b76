// SPDX-License-Identifier: GPL-2.0
/*
 * The administrator's event filter.
 *
 * It comes before a VM's own filter, so no VM can widen it.  It holds for
 * emulated PMUs too, or a VM could escape it by a change of mode.
 */
#include "vpmu.h"

static bool contains(const u64 *events, unsigned int count, u64 event)
{
	while (count--) {
		if (events[count] == event)
			return true;
	}
	return false;
}

/* KVM gives each fixed counter the selector of its event, so one test serves both kinds. */
bool vpmu_host_allows(struct kvm_pmc *pmc)
{
	const struct vpmu_params *params = vpmu_vendor.params;
	u64 event = pmc->eventsel & params->event_bits;

	if (params->nr_allowed && !contains(params->allowed, params->nr_allowed, event))
		return false;
	return !contains(params->denied, params->nr_denied, event);
}
