// SPDX-License-Identifier: GPL-2.0
/*
 * PMU passthrough: what user space may ask for, and who owns the PMU.
 */
#define pr_fmt(fmt) KBUILD_MODNAME ": " fmt

#include <linux/moduleparam.h>
#include <linux/uaccess.h>

#include <asm/nmi.h>

#include "x86.h"
#include "irq.h"
#include "pmu.h"
#include "vmx.h"
#include "vmx_onhyperv.h"

struct vpmu_hardware vpmu_hardware __read_mostly;
static bool vmx_setup_fits __read_mostly;

static DEFINE_MUTEX(ownership_lock);
static unsigned int nr_vms;

static const char * const mode_names[KVM_VPMU_NR_MODES] = {
	[KVM_VPMU_MODE_NONE]		= "none",
	[KVM_VPMU_MODE_DEFERRED]	= "deferred",
	[KVM_VPMU_MODE_DIRECT]		= "direct",
};

static u32 max_mode = KVM_VPMU_MODE_DEFERRED;

static int set_max_mode(const char *name, const struct kernel_param *kp)
{
	u32 mode;

	for (mode = 0; mode < ARRAY_SIZE(mode_names); mode++) {
		if (mode_names[mode] && sysfs_streq(name, mode_names[mode])) {
			WRITE_ONCE(max_mode, mode);
			return 0;
		}
	}
	return -EINVAL;
}

static int get_max_mode(char *buffer, const struct kernel_param *kp)
{
	return sysfs_emit(buffer, "%s\n", mode_names[READ_ONCE(max_mode)]);
}

static const struct kernel_param_ops max_mode_ops = {
	.set = set_max_mode,
	.get = get_max_mode,
};
module_param_cb(vpmu_max_mode, &max_mode_ops, NULL, 0644);
MODULE_PARM_DESC(vpmu_max_mode, "Most trusting PMU passthrough for new VMs: none, deferred, direct");

static u32 refusal_of_mode(u32 mode)
{
	if (mode == KVM_VPMU_MODE_NONE || !mode_names[mode])
		return KVM_VPMU_REFUSED_UNKNOWN_MODE;
	if (cpu_feature_enabled(X86_FEATURE_HYBRID_CPU))
		return KVM_VPMU_REFUSED_HYBRID;
	if (!enable_pmu)
		return KVM_VPMU_REFUSED_NO_PMU;
	/* v4 brought GLOBAL_STATUS_SET; v6 has registers that we don't switch. */
	if (vpmu_hardware.version < 4 || vpmu_hardware.version > 5)
		return KVM_VPMU_REFUSED_VERSION;
	if (!vpmu_hardware.full_width)
		return KVM_VPMU_REFUSED_NO_FULL_WIDTH;
	if (!vmx_setup_fits)
		return KVM_VPMU_REFUSED_VMX_SETUP;
	/* Under FRED, IRET is not what unblocks NMIs. */
	if (mode >= KVM_VPMU_MODE_DIRECT && cpu_feature_enabled(X86_FEATURE_FRED))
		return KVM_VPMU_REFUSED_FRED;
	if (mode > READ_ONCE(max_mode))
		return KVM_VPMU_REFUSED_NOT_PERMITTED;
	return KVM_VPMU_ACCEPTED;
}

static void release_selectors(u32 count)
{
	while (count--)
		release_evntsel_nmi(MSR_ARCH_PERFMON_EVENTSEL0 + count);
}

/*
 * Perf reserves every selector while it has any event on the core PMU, on any
 * CPU.  So this fails while such an event exists, and for as long as it holds,
 * new ones fail with EBUSY.
 */
static bool reserve_selectors(void)
{
	u32 i;

	lockdep_assert_held(&ownership_lock);

	for (i = 0; i < vpmu_hardware.nr_gp; i++) {
		if (!reserve_evntsel_nmi(MSR_ARCH_PERFMON_EVENTSEL0 + i)) {
			release_selectors(i);
			return false;
		}
	}
	return true;
}

static bool take_pmu(void)
{
	guard(mutex)(&ownership_lock);

	if (!nr_vms) {
		if (!reserve_selectors())
			return false;
		if (vpmu_nmi_start()) {
			release_selectors(vpmu_hardware.nr_gp);
			return false;
		}
	}
	nr_vms++;
	return true;
}

void vpmu_vm_destroy(struct kvm *kvm)
{
	if (!to_kvm_vmx(kvm)->vpmu_mode)
		return;

	mutex_lock(&ownership_lock);
	if (!--nr_vms) {
		vpmu_nmi_stop();
		release_selectors(vpmu_hardware.nr_gp);
	}
	mutex_unlock(&ownership_lock);
}

static void describe_ownership(struct kvm_vpmu_info *info)
{
	guard(mutex)(&ownership_lock);

	info->nr_vms = nr_vms;
	if (nr_vms)
		info->owner = KVM_VPMU_OWNER_GUESTS;
	else if (reserve_selectors())
		release_selectors(vpmu_hardware.nr_gp);
	else
		info->owner = KVM_VPMU_OWNER_HOST;
}

static int vpmu_query(struct kvm_vpmu_info __user *argp)
{
	struct kvm_vpmu_info info = {
		.perfmon_version = vpmu_hardware.version,
		.nr_gp_counters = vpmu_hardware.nr_gp,
		.nr_fixed_counters = vpmu_hardware.nr_fixed,
	};
	u32 mode, size;

	if (get_user(size, &argp->size))
		return -EFAULT;
	if (size < offsetofend(struct kvm_vpmu_info, refusals))
		return -EINVAL;

	info.size = min_t(u32, size, sizeof(info));
	describe_ownership(&info);
	for (mode = 0; mode < KVM_VPMU_NR_MODES; mode++)
		info.refusals[mode] = refusal_of_mode(mode);

	return copy_to_user(argp, &info, info.size) ? -EFAULT : 0;
}

static u32 mode_of_policy(const struct kvm_vpmu_policy *policy)
{
	if (policy->switch_point != KVM_VPMU_SWITCH_ON_PUT ||
	    policy->scope != KVM_VPMU_SCOPE_GUEST || policy->flags)
		return KVM_VPMU_MODE_NONE;

	switch (policy->pmi_delivery) {
	case KVM_VPMU_PMI_TRAPPED:
		return KVM_VPMU_MODE_DEFERRED;
	case KVM_VPMU_PMI_DIRECT:
		return KVM_VPMU_MODE_DIRECT;
	default:
		return KVM_VPMU_MODE_NONE;
	}
}

static u32 set_vm_mode(struct kvm *kvm, u32 mode)
{
	struct kvm_vmx *kvm_vmx = to_kvm_vmx(kvm);
	u32 refusal = refusal_of_mode(mode);

	guard(mutex)(&kvm->lock);

	if (refusal)
		return refusal;
	if (kvm->created_vcpus || kvm_vmx->vpmu_mode)
		return KVM_VPMU_REFUSED_TOO_LATE;
	if (!kvm->arch.enable_pmu)
		return KVM_VPMU_REFUSED_NO_PMU;
	if (!irqchip_in_kernel(kvm))
		return KVM_VPMU_REFUSED_NO_IRQCHIP;
	if (!take_pmu())
		return KVM_VPMU_REFUSED_PMU_BUSY;

	kvm_vmx->vpmu_mode = mode;
	return KVM_VPMU_ACCEPTED;
}

static int vpmu_enable(struct kvm *kvm, struct kvm_vpmu_policy __user *argp)
{
	struct kvm_vpmu_policy policy;
	u32 refusal, size;
	int r;

	if (get_user(size, &argp->size))
		return -EFAULT;
	if (size < offsetofend(struct kvm_vpmu_policy, flags) || size > PAGE_SIZE)
		return -EINVAL;

	r = copy_struct_from_user(&policy, sizeof(policy), argp, size);
	if (r)
		return r;

	refusal = set_vm_mode(kvm, mode_of_policy(&policy));
	if (!refusal)
		return 0;
	return put_user(refusal, &argp->refusal) ?: -EPERM;
}

void vpmu_vcpu_create(struct kvm_vcpu *vcpu)
{
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);

	vpmu->mode = to_kvm_vmx(vcpu->kvm)->vpmu_mode;
	if (!vpmu->mode)
		return;

	/* KVM provides PEBS and LBR through host perf, which is shut out. */
	vcpu->arch.perf_capabilities &= PMU_CAP_FW_WRITES;
	vpmu_nmi_vcpu_init(vcpu);
}

void vpmu_vcpu_free(struct kvm_vcpu *vcpu)
{
	if (to_vpmu(vcpu)->mode)
		irq_work_sync(&to_vpmu(vcpu)->kick);
}

/* Checks what user space set up after it chose passthrough. */
bool vpmu_vcpu_may_run(struct kvm_vcpu *vcpu)
{
	struct vcpu_vmx *vmx = to_vmx(vcpu);
	const char *obstacle;

	/* None of this can change once the vCPU has run. */
	if (!vmx->vpmu.mode || kvm_vcpu_has_run(vcpu))
		return true;

	if (guest_cpuid_has(vcpu, X86_FEATURE_VMX) ||
	    vmx->nested.vmxon || vmx->nested.smm.vmxon) {
		obstacle = "nested VMX";
	} else if (vcpu->arch.perf_capabilities & ~PMU_CAP_FW_WRITES) {
		obstacle = "PEBS or LBR in PERF_CAPABILITIES";
	} else if (vcpu_to_pmu(vcpu)->version == 1) {
		obstacle = "perfmon v1, which has no GLOBAL_CTRL";
	} else {
		/* Setting CPUID resets the PMU without a word to us. */
		kvm_make_request(KVM_REQ_PMU, vcpu);
		return true;
	}

	pr_info_ratelimited("PMU passthrough cannot run a vCPU with %s\n", obstacle);
	return false;
}

static const struct kvm_vpmu_ops vpmu_ops = {
	.query = vpmu_query,
	.enable = vpmu_enable,
	.get_stats_fd = vpmu_get_stats_fd,
	.prepare_access = vpmu_prepare_access,
	.lvtpc_written = vpmu_lvtpc_written,
	.reprogram = vpmu_reprogram,
	.count_emulated = vpmu_count_emulated,
};

void __init vpmu_init(bool virtual_nmis)
{
	struct x86_pmu_capability pmu = {};
	u64 capabilities = 0;

	if (enable_pmu)
		perf_get_x86_pmu_capability(&pmu);
	if (enable_pmu && boot_cpu_has(X86_FEATURE_PDCM))
		rdmsrl(MSR_IA32_PERF_CAPABILITIES, capabilities);

	vpmu_hardware = (struct vpmu_hardware) {
		.version = pmu.version,
		.nr_gp = pmu.num_counters_gp,
		.nr_fixed = pmu.num_counters_fixed,
		.full_width = capabilities & PMU_CAP_FW_WRITES,
		.metrics = capabilities & BIT_ULL(PERF_CAP_METRICS_IDX),
	};

	/* A guest's Processor Trace interrupts through LVTPC and host perf. */
	vmx_setup_fits = virtual_nmis && cpu_has_vmx_msr_bitmap() &&
			 cpu_has_load_perf_global_ctrl() &&
			 !kvm_is_using_evmcs() && !vmx_pt_mode_is_host_guest();

	kvm_vpmu_set_ops(&vpmu_ops);
}

void vpmu_exit(void)
{
	kvm_vpmu_set_ops(NULL);
}
