// SPDX-License-Identifier: GPL-2.0
/*
 * PMU passthrough: borrowing one CPU's PMU from host perf, for as long as a guest's
 * registers are in it.
 *
 * Linux 7's perf schedules its events out for a guest.  It does not ask for the PMU
 * back, so vpmu_reclaim.c watches for that.  An older kernel needs perf-lend.patch,
 * with which the events stay where they are and perf calls for the PMU itself.
 */
#include <linux/module.h>

#include "vpmu.h"

static typeof(x86_pmu_lend) *perf_lend __read_mostly;
static typeof(x86_pmu_return) *perf_return __read_mostly;
static bool shares_pmu __read_mostly;

/* These are looked up and not linked, so that one build of the module fits either kernel. */
void vpmu_loan_init(void)
{
	bool is_intel = !boot_cpu_has(X86_FEATURE_SVM);
	typeof(x86_pmu_can_lend) *can_lend;

	/* Perf steps aside only where KVM's own mediated vPMU could run, which needs Zen 4. */
	if (VPMU_HAS_GUEST_CONTEXT) {
		shares_pmu = is_intel || boot_cpu_has(X86_FEATURE_PERFMON_V2);
		return;
	}

	/* The patch's first release lacks this, and knows only Intel's PMU. */
	can_lend = symbol_get(x86_pmu_can_lend);
	if (can_lend ? !can_lend() : !is_intel)
		return;

	perf_lend = symbol_get(x86_pmu_lend);
	perf_return = symbol_get(x86_pmu_return);
	shares_pmu = perf_lend;
}

bool vpmu_shares_pmu(void)
{
	return shares_pmu;
}

/* Returns how many of the host's events are left in this CPU's registers, or -EBUSY. */
int vpmu_borrow_cpu(void (*reclaim)(void), u64 host_debugctl)
{
	if (!VPMU_HAS_GUEST_CONTEXT)
		return perf_lend ? perf_lend(reclaim) : 0;
	if (vpmu_call(host_is_tracing)(host_debugctl))
		return -EBUSY;

	/*
	 * This takes out every event, the NMI watchdog's too.  perf_create_mediated_pmu()
	 * would only forbid those without exclude_guest, whose running time shows the gap.
	 */
	perf_load_guest_context();
	return 0;
}

void vpmu_return_cpu(void)
{
	if (VPMU_HAS_GUEST_CONTEXT)
		perf_put_guest_context();
	else if (perf_return)
		perf_return();
}
