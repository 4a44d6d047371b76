// SPDX-License-Identifier: GPL-2.0
/*
 * PMU passthrough: what user space may ask for.
 */
#define pr_fmt(fmt) KBUILD_MODNAME ": " fmt

#include <linux/moduleparam.h>
#include <linux/uaccess.h>

#include "x86.h"
#include "irq.h"
#include "pmu.h"
#include "vpmu.h"

#define KNOWN_FEATURES	(KVM_VPMU_FEATURE_ARCH_LBR | KVM_VPMU_FEATURE_TOPDOWN | \
			 KVM_VPMU_FEATURE_EXTRA_REGS | KVM_VPMU_FEATURE_PEBS)

static const char * const mode_names[KVM_VPMU_NR_MODES] = {
	[KVM_VPMU_MODE_NONE]		= "none",
	[KVM_VPMU_MODE_MEDIATED]	= "mediated",
	[KVM_VPMU_MODE_DEFERRED]	= "deferred",
	[KVM_VPMU_MODE_DIRECT]		= "direct",
	[KVM_VPMU_MODE_TRUSTED]		= "trusted",
};

static int set_mode_param(const char *name, const struct kernel_param *kp)
{
	u32 mode;

	for (mode = 0; mode < ARRAY_SIZE(mode_names); mode++) {
		if (mode_names[mode] && sysfs_streq(name, mode_names[mode])) {
			WRITE_ONCE(*(u32 *)kp->arg, mode);
			return 0;
		}
	}
	return -EINVAL;
}

static int get_mode_param(char *buffer, const struct kernel_param *kp)
{
	return sysfs_emit(buffer, "%s\n", mode_names[READ_ONCE(*(u32 *)kp->arg)]);
}

const struct kernel_param_ops vpmu_mode_param_ops = {
	.set = set_mode_param,
	.get = get_mode_param,
};
EXPORT_SYMBOL_FOR_KVM_INTERNAL(vpmu_mode_param_ops);

/* The check is not audited, as the query and the default mode make it for anybody. */
static bool may_use_raw_hardware(void)
{
	return ns_capable_noaudit(&init_user_ns, CAP_SYS_RAWIO);
}

static u32 refusal_of_mode(u32 mode)
{
	u32 refusal;

	if (mode >= ARRAY_SIZE(mode_names) || !mode_names[mode])
		return KVM_VPMU_REFUSED_UNKNOWN_MODE;
	if (mode == KVM_VPMU_MODE_NONE)
		return KVM_VPMU_ACCEPTED;
	if (!vpmu_pmu_is_permitted())
		return KVM_VPMU_REFUSED_NO_PMU;

	refusal = vpmu_call(refusal_of_mode)(mode);
	if (refusal)
		return refusal;
	/* Under FRED, IRET is not what unblocks NMIs. */
	if (mode >= KVM_VPMU_MODE_DIRECT && cpu_feature_enabled(X86_FEATURE_FRED))
		return KVM_VPMU_REFUSED_FRED;
	if (mode > READ_ONCE(vpmu_vendor.params->max_mode))
		return KVM_VPMU_REFUSED_NOT_PERMITTED;
	if (mode == KVM_VPMU_MODE_TRUSTED && !may_use_raw_hardware())
		return KVM_VPMU_REFUSED_NO_RAWIO;
	return KVM_VPMU_ACCEPTED;
}

int vpmu_query(struct kvm_vpmu_info __user *argp)
{
	struct kvm_vpmu_info info = {
		.perfmon_version = vpmu_vendor.pmu.version,
		.nr_gp_counters = vpmu_vendor.pmu.num_counters_gp,
		.nr_fixed_counters = vpmu_vendor.pmu.num_counters_fixed,
		.pebs_format = vpmu_vendor.pebs_format,
	};
	u32 mode, size;

	if (!vpmu_has_passthrough())
		return -EINVAL;
	if (get_user(size, &argp->size))
		return -EFAULT;
	if (size < offsetofend(struct kvm_vpmu_info, refusals))
		return -EINVAL;

	info.size = min_t(u32, size, sizeof(info));
	memcpy(info.cores, vpmu_vendor.cores, sizeof(info.cores));
	vpmu_describe_owner(&info);
	for (mode = 0; mode < KVM_VPMU_NR_MODES; mode++)
		info.refusals[mode] = refusal_of_mode(mode);

	return copy_to_user(argp, &info, info.size) ? -EFAULT : 0;
}

/* Returns KVM_VPMU_NR_MODES for a policy that is no mode's. */
static u32 mode_of_policy(const struct kvm_vpmu_policy *policy)
{
	static const struct {
		u32 switch_point;
		u32 pmi_delivery;
	} modes[] = {
		[KVM_VPMU_MODE_NONE]	 = { KVM_VPMU_SWITCH_NEVER, KVM_VPMU_PMI_TRAPPED },
		[KVM_VPMU_MODE_MEDIATED] = { KVM_VPMU_SWITCH_ON_EXIT, KVM_VPMU_PMI_TRAPPED },
		[KVM_VPMU_MODE_DEFERRED] = { KVM_VPMU_SWITCH_ON_PUT, KVM_VPMU_PMI_TRAPPED },
		[KVM_VPMU_MODE_DIRECT]	 = { KVM_VPMU_SWITCH_ON_PUT, KVM_VPMU_PMI_DIRECT },
		[KVM_VPMU_MODE_TRUSTED]	 = { KVM_VPMU_SWITCH_ON_PUT, KVM_VPMU_PMI_TRUSTED },
	};
	u32 mode;

	if (policy->scope > KVM_VPMU_SCOPE_DOMAIN || policy->flags & ~KNOWN_FEATURES)
		return KVM_VPMU_NR_MODES;

	for (mode = 0; mode < ARRAY_SIZE(modes); mode++) {
		if (modes[mode].switch_point == policy->switch_point &&
		    modes[mode].pmi_delivery == policy->pmi_delivery)
			return mode;
	}
	return KVM_VPMU_NR_MODES;
}

static u32 refusal_of_vm(struct kvm *kvm, u32 mode)
{
	struct vpmu_vm *vm = to_vpmu_vm(kvm);
	struct kvm_vcpu *vcpu;
	unsigned long i;

	/* Emulation counts through perf, so only a shared PMU can serve both. */
	if (!mode != !vm->mode && (kvm->created_vcpus || READ_ONCE(vm->holds_pmu)) &&
	    !vpmu_shares_pmu())
		return KVM_VPMU_REFUSED_NOT_SHARED;
	/* Emulation keeps the branch records in a perf event, where they cannot be moved. */
	kvm_for_each_vcpu(i, vcpu, kvm) {
		if (!mode != !vm->mode && vpmu_call(is_tied_to_provider)(vcpu))
			return KVM_VPMU_REFUSED_GUEST_FEATURES;
	}
	if (!mode)
		return KVM_VPMU_ACCEPTED;

	if (!kvm->arch.enable_pmu && !cpu_feature_enabled(X86_FEATURE_HYBRID_CPU))
		return KVM_VPMU_REFUSED_NO_PMU;
	if (!irqchip_in_kernel(kvm))
		return KVM_VPMU_REFUSED_NO_IRQCHIP;
	kvm_for_each_vcpu(i, vcpu, kvm) {
		if (READ_ONCE(to_vpmu(vcpu)->unfit))
			return KVM_VPMU_REFUSED_GUEST_FEATURES;
	}
	return KVM_VPMU_ACCEPTED;
}

static u32 refusal_of_scope(struct kvm *kvm, u32 mode, bool domain_scope)
{
	if (kvm->created_vcpus && domain_scope != to_vpmu_vm(kvm)->domain_scope)
		return KVM_VPMU_REFUSED_SCOPE;
	if (!domain_scope)
		return KVM_VPMU_ACCEPTED;
	if (mode < KVM_VPMU_MODE_DEFERRED)
		return KVM_VPMU_REFUSED_SCOPE;
	/* The counts tell the guest much about the host's kernel. */
	return may_use_raw_hardware() ? KVM_VPMU_ACCEPTED : KVM_VPMU_REFUSED_NO_RAWIO;
}

/* KVM's emulation would ask perf for events without saying of which kind of core. */
static u32 refusal_of_core(struct kvm *kvm, u32 mode, u32 type)
{
	bool needs_type = mode && cpu_feature_enabled(X86_FEATURE_HYBRID_CPU);

	if (needs_type != !!type || (type && !vpmu_find_core(type)->nr_gp_counters))
		return KVM_VPMU_REFUSED_HYBRID;
	if (kvm->created_vcpus && type != to_vpmu_vm(kvm)->core_type)
		return KVM_VPMU_REFUSED_HYBRID;
	return KVM_VPMU_ACCEPTED;
}

/*
 * On a hybrid CPU KVM has no PMU for any VM, and no limits to hold a guest's
 * CPUID against.  Only a VM that has a PMU makes it read those.
 */
static void give_hybrid_pmu(struct kvm *kvm, u32 type)
{
	struct x86_pmu_capability limits = vpmu_vendor.pmu;

	limits.num_counters_gp = KVM_MAX_NR_GP_COUNTERS;
	limits.num_counters_fixed = KVM_MAX_NR_FIXED_COUNTERS;
	kvm_pmu_cap = limits;
	WRITE_ONCE(to_vpmu_vm(kvm)->core_type, type);
	kvm->arch.enable_pmu = type;
}

static u32 refusal_of_features(struct kvm *kvm, const struct kvm_vpmu_policy *policy)
{
	u32 features = policy->flags & KNOWN_FEATURES;

	if (features & ~vpmu_find_core(policy->core_type)->features)
		return KVM_VPMU_REFUSED_FEATURE;
	/* The counters would run in the host, where no record may be written. */
	if (features & KVM_VPMU_FEATURE_PEBS && policy->scope == KVM_VPMU_SCOPE_DOMAIN)
		return KVM_VPMU_REFUSED_FEATURE;
	if (kvm->created_vcpus && features != to_vpmu_vm(kvm)->features)
		return KVM_VPMU_REFUSED_GUEST_FEATURES;
	return KVM_VPMU_ACCEPTED;
}

static u32 set_vm_mode(struct kvm *kvm, u32 mode)
{
	u32 refusal = refusal_of_mode(mode) ?: refusal_of_vm(kvm, mode);
	struct vpmu_vm *vm = to_vpmu_vm(kvm);
	struct kvm_vcpu *vcpu;
	unsigned long i;

	lockdep_assert_held(&kvm->lock);

	if (refusal)
		return refusal;
	if (mode && !vpmu_take_pmu(vm))
		return KVM_VPMU_REFUSED_PMU_BUSY;

	WRITE_ONCE(vm->mode, mode);
	kvm_for_each_vcpu(i, vcpu, kvm) {
		/* This follows the mode, and pairs with the xchg() in vpmu_reprogram(). */
		smp_store_release(&to_vpmu(vcpu)->mode_is_stale, true);
	}
	kvm_make_all_cpus_request(kvm, KVM_REQ_PMU);
	return KVM_VPMU_ACCEPTED;
}

int vpmu_enable(struct kvm *kvm, struct kvm_vpmu_policy __user *argp)
{
	struct kvm_vpmu_policy policy;
	u32 mode, refusal, size;
	bool domain_scope;
	int r;

	if (!vpmu_serves(kvm))
		return -EINVAL;
	if (get_user(size, &argp->size))
		return -EFAULT;
	if (size < offsetofend(struct kvm_vpmu_policy, flags) || size > PAGE_SIZE)
		return -EINVAL;

	r = copy_struct_from_user(&policy, sizeof(policy), argp, size);
	if (r)
		return r;

	mode = mode_of_policy(&policy);
	domain_scope = policy.scope == KVM_VPMU_SCOPE_DOMAIN;

	mutex_lock(&kvm->lock);
	refusal = refusal_of_scope(kvm, mode, domain_scope) ?:
		  refusal_of_core(kvm, mode, policy.core_type) ?:
		  refusal_of_features(kvm, &policy) ?: set_vm_mode(kvm, mode);
	if (!refusal) {
		if (cpu_feature_enabled(X86_FEATURE_HYBRID_CPU))
			give_hybrid_pmu(kvm, policy.core_type);
		WRITE_ONCE(to_vpmu_vm(kvm)->features, policy.flags);
		WRITE_ONCE(to_vpmu_vm(kvm)->asked, true);
		WRITE_ONCE(to_vpmu_vm(kvm)->domain_scope, domain_scope);
	}
	mutex_unlock(&kvm->lock);

	if (!refusal)
		return 0;
	return put_user(refusal, &argp->refusal) ?: -EPERM;
}

void vpmu_vm_destroy(struct kvm *kvm)
{
	struct kvm_vcpu *vcpu;
	unsigned long i;

	/* Some releases of 6.12 free the vCPUs before this, and some after. */
	kvm_for_each_vcpu(i, vcpu, kvm)
		vpmu_leave_thread(vcpu);
	vpmu_release_pmu(to_vpmu_vm(kvm));
}
EXPORT_SYMBOL_FOR_KVM_INTERNAL(vpmu_vm_destroy);

/*
 * By its first vCPU, a VM has had its chance to ask for a mode.  It takes the PMU
 * only once a vCPU proves fit, since one that stays emulated needs perf to have it.
 */
void vpmu_vcpu_precreate(struct kvm *kvm)
{
	const struct vpmu_params *params = vpmu_vendor.params;
	u32 mode = min(READ_ONCE(params->default_mode), READ_ONCE(params->max_mode));
	u32 refusal;

	if (!mode || !vpmu_serves(kvm) || kvm->created_vcpus || to_vpmu_vm(kvm)->asked ||
	    !kvm->arch.enable_pmu)
		return;

	if (mode == KVM_VPMU_MODE_TRUSTED && !may_use_raw_hardware())
		mode = KVM_VPMU_MODE_DIRECT;

	refusal = refusal_of_mode(mode) ?: refusal_of_vm(kvm, mode);
	if (refusal)
		pr_info_ratelimited("a VM's PMU stays emulated: refusal %u\n", refusal);
	else
		WRITE_ONCE(to_vpmu_vm(kvm)->mode, mode);
}

void vpmu_init(const struct vpmu_vendor *vendor)
{
	vpmu_set_vendor(vendor);
	vpmu_loan_init();
	vpmu_replay_init();
}
EXPORT_SYMBOL_FOR_KVM_INTERNAL(vpmu_init);

void vpmu_exit(void)
{
	vpmu_set_vendor(&(struct vpmu_vendor) {});
	vpmu_domain_exit();
	vpmu_reclaim_exit();
}
EXPORT_SYMBOL_FOR_KVM_INTERNAL(vpmu_exit);
