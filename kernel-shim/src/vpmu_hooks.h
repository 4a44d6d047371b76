/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Calls from common KVM code into the PMU passthrough shim in kvm-intel.
 *
 * They do not go through kvm_x86_ops or kvm_pmu_ops, whose lists live in the
 * kernel's own headers: the shim changes nothing outside KVM's modules.
 */
#ifndef __KVM_X86_VPMU_HOOKS_H
#define __KVM_X86_VPMU_HOOKS_H

#include <linux/kvm_host.h>
#include <linux/static_call.h>

#include "kvm_vpmu.h"
#include "vpmu_trace.h"

struct kvm_vpmu_ops {
	int (*query)(struct kvm_vpmu_info __user *argp);
	int (*enable)(struct kvm *kvm, struct kvm_vpmu_policy __user *argp);
	int (*get_stats_fd)(struct kvm_vcpu *vcpu);
	int (*request_replay)(struct kvm_vcpu *vcpu);
	bool (*host_allows)(struct kvm_pmc *pmc);
	void (*settle_pmi)(struct kvm_vcpu *vcpu);

	/* These do nothing, and return false, unless the shim runs the vCPU. */
	void (*prepare_access)(struct kvm_vcpu *vcpu, u32 msr);
	void (*lvtpc_written)(struct kvm_vcpu *vcpu);
	bool (*reprogram)(struct kvm_vcpu *vcpu);
	bool (*count_emulated)(struct kvm_vcpu *vcpu, u64 eventsel);
};

/* Changes only while /dev/kvm does not exist. */
extern const struct kvm_vpmu_ops *kvm_vpmu_ops;

void kvm_vpmu_set_ops(const struct kvm_vpmu_ops *ops);

#define kvm_vpmu_call_or(absent, hook, args...) \
	(kvm_vpmu_ops ? kvm_vpmu_ops->hook(args) : (absent))

#define kvm_vpmu_notify(hook, args...) kvm_vpmu_call_or((void)0, hook, args)

/* This one runs on most exits, so it is spared the indirect call. */
DECLARE_STATIC_CALL(kvm_vpmu_count_emulated, *kvm_vpmu_ops->count_emulated);

/* A vCPU that has no PMU is spared KVM's search for counters too. */
#define kvm_vpmu_trigger_event(vcpu, eventsel)						\
do {											\
	if (vcpu_to_pmu(vcpu)->version &&						\
	    !static_call(kvm_vpmu_count_emulated)(vcpu, eventsel))			\
		kvm_pmu_trigger_event(vcpu, eventsel);					\
} while (0)

/* In pmu.c. */
bool kvm_pmu_filter_allows(struct kvm_pmc *pmc);
bool kvm_pmu_cpl_matches(struct kvm_pmc *pmc);
void kvm_pmu_release_event(struct kvm_pmc *pmc);

#endif /* __KVM_X86_VPMU_HOOKS_H */
