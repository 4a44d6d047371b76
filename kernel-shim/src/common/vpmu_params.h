/* SPDX-License-Identifier: GPL-2.0 */
/*
 * PMU passthrough: the parameters of a vendor's module.  One file of each module
 * includes this, once it has defined VPMU_EVENT_BITS.
 */
#ifndef __KVM_X86_VPMU_PARAMS_H
#define __KVM_X86_VPMU_PARAMS_H

#include <linux/moduleparam.h>

#include "vpmu.h"

static struct vpmu_params params __read_mostly = {
	.max_mode = KVM_VPMU_MODE_DEFERRED,
	.replay_ms = 10,
	.event_bits = VPMU_EVENT_BITS,
};

/* A code with any other bit would match no selector, and so deny nothing. */
static int set_event_param(const char *text, const struct kernel_param *kp)
{
	return param_set_ullong(text, kp) ?: *(u64 *)kp->arg & ~VPMU_EVENT_BITS ? -ERANGE : 0;
}

static const struct kernel_param_ops param_ops_event = {
	.set = set_event_param,
	.get = param_get_ullong,
};

#define param_check_event param_check_ullong

module_param_cb(vpmu_max_mode, &vpmu_mode_param_ops, &params.max_mode, 0644);
MODULE_PARM_DESC(vpmu_max_mode, "Limit of PMU passthrough: none, mediated, deferred, direct, trusted");
module_param_cb(vpmu_default_mode, &vpmu_mode_param_ops, &params.default_mode, 0644);
MODULE_PARM_DESC(vpmu_default_mode, "PMU passthrough of VMs that ask for no mode");
module_param_named(vpmu_replay_ms, params.replay_ms, uint, 0644);
MODULE_PARM_DESC(vpmu_replay_ms, "Longest delay of a host NMI that a guest swallows (1-100)");
module_param_named(vpmu_ignore_lint1, params.ignore_lint1, bool, 0644);
MODULE_PARM_DESC(vpmu_ignore_lint1, "Deliver PMIs directly even where LINT1's NMIs may be lost");
module_param_array_named(vpmu_allow, params.allowed, event, &params.nr_allowed, 0444);
MODULE_PARM_DESC(vpmu_allow, "The only events that guests may count, as perf's raw codes");
module_param_array_named(vpmu_deny, params.denied, event, &params.nr_denied, 0444);
MODULE_PARM_DESC(vpmu_deny, "Events that no guest may count, as perf's raw codes");

#endif /* __KVM_X86_VPMU_PARAMS_H */
