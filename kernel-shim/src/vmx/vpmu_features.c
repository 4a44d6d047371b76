// SPDX-License-Identifier: GPL-2.0
/*
 * PMU passthrough: the features that user space can add to the counters.
 *
 * KVM has no place for their registers, so those are kept beside struct kvm_pmu.
 * Under emulation the guest can still read and write them, and they stand still.
 */
#include <linux/bitfield.h>
#include <linux/cpu.h>

#include "x86.h"
#include "pmu.h"
#include "vmx.h"

#define FIXED_CTRL_BITS	(INTEL_FIXED_0_KERNEL | INTEL_FIXED_0_USER | INTEL_FIXED_0_ENABLE_PMI)
#define PEBS_CAPABILITIES \
	(PERF_CAP_PEBS_TRAP | PERF_CAP_ARCH_REG | PERF_CAP_PEBS_FORMAT | PERF_CAP_PEBS_BASELINE)

static u64 host_capabilities __ro_after_init;

/* Earlier CPUs cannot take an EPT violation on a record, and later formats hold other counters. */
static bool __init can_give_pebs(struct vpmu_vendor *vendor)
{
	return boot_cpu_has(X86_FEATURE_PEBS) && vendor->pmu.pebs_ept && enable_ept &&
	       host_capabilities & PERF_CAP_PEBS_BASELINE &&
	       (vendor->pebs_format == 4 || vendor->pebs_format == 5);
}

static u32 __init features_of_this_core(struct vpmu_vendor *vendor, struct kvm_vpmu_core *core)
{
	u32 features = vpmu_arch_lbr_init() ? KVM_VPMU_FEATURE_ARCH_LBR : 0;

	/* Alder Lake and its successors have the metrics without saying so. */
	if (core->nr_fixed_counters > VPMU_SLOTS_COUNTER &&
	    (host_capabilities & BIT_ULL(PERF_CAP_METRICS_IDX) ||
	     boot_cpu_has(X86_FEATURE_ARCH_LBR)))
		features |= KVM_VPMU_FEATURE_TOPDOWN;
	if (core->type == KVM_VPMU_CORE_EFFICIENT || !vpmu_extra_regs_init())
		return features;

	features |= KVM_VPMU_FEATURE_EXTRA_REGS;
	return features | (can_give_pebs(vendor) ? KVM_VPMU_FEATURE_PEBS : 0);
}

static void __init describe_this_core(void *data)
{
	u8 type = cpu_feature_enabled(X86_FEATURE_HYBRID_CPU) ? vpmu_this_core_type() : 0;
	struct vpmu_vendor *vendor = data;
	struct kvm_vpmu_core *core = &vendor->cores[type == KVM_VPMU_CORE_EFFICIENT];

	if (core->nr_gp_counters)
		return;

	*core = (struct kvm_vpmu_core) {
		.type = type,
		.nr_gp_counters = vendor->pmu.num_counters_gp,
		.nr_fixed_counters = vendor->pmu.num_counters_fixed,
	};
	if (type)
		vpmu_add_own_counters(core);
	if (vendor->pmu.version == 5)
		core->features = features_of_this_core(vendor, core);
}

void __init vpmu_features_init(struct vpmu_vendor *vendor, u64 capabilities)
{
	int cpu;

	host_capabilities = capabilities;
	vendor->pebs_format = FIELD_GET(PERF_CAP_PEBS_FORMAT, capabilities);

	guard(cpus_read_lock)();
	for_each_online_cpu(cpu)
		smp_call_function_single(cpu, describe_this_core, vendor, true);
}

/* User space sets and reads KVM's own value, and only the guest sees this one. */
u64 vpmu_perf_capabilities(struct kvm_vcpu *vcpu)
{
	u8 features = to_vpmu(vcpu)->features;
	u64 shown = 0;

	if (features & KVM_VPMU_FEATURE_ARCH_LBR)
		shown |= PERF_CAP_LBR_FMT;
	if (features & KVM_VPMU_FEATURE_PEBS)
		shown |= PEBS_CAPABILITIES;
	shown &= host_capabilities;
	if (features & KVM_VPMU_FEATURE_TOPDOWN)
		shown |= BIT_ULL(PERF_CAP_METRICS_IDX);
	return vcpu->arch.perf_capabilities | shown;
}

/* KVM has worked out which bits the guest may write.  This adds those that the shim serves. */
void vpmu_refresh(struct kvm_vcpu *vcpu)
{
	struct vpmu_vmx *intel = to_vpmu_vmx(vcpu);
	struct kvm_pmu *pmu = vcpu_to_pmu(vcpu);
	u32 i, nr_fixed = pmu->nr_arch_fixed_counters;
	u8 features = to_vpmu(vcpu)->features;

	if (to_vpmu(vcpu)->core.type)
		vpmu_grant(vcpu, X86_FEATURE_PDCM);

	if (features & KVM_VPMU_FEATURE_TOPDOWN) {
		pmu->global_ctrl_rsvd &= ~(INTEL_PMC_MSK_FIXED_SLOTS | VPMU_METRICS_BIT);
		pmu->fixed_ctr_ctrl_rsvd &= ~intel_fixed_bits_by_idx(VPMU_SLOTS_COUNTER,
								     FIXED_CTRL_BITS);
		nr_fixed = VPMU_SLOTS_COUNTER + 1;
	}
	intel->status_bits = ~pmu->global_ctrl_rsvd;

	if (features & KVM_VPMU_FEATURE_PEBS) {
		pmu->reserved_bits &= ~ICL_EVENTSEL_ADAPTIVE;
		for (i = 0; i < nr_fixed; i++)
			pmu->fixed_ctr_ctrl_rsvd &=
				~intel_fixed_bits_by_idx(i, ICL_FIXED_0_ADAPTIVE);
		intel->status_bits |= GLOBAL_STATUS_BUFFER_OVF;
	}

	/* Real hardware freezes the stack by this bit, whatever the guest's version. */
	if (vpmu_has_any_lbr(vcpu))
		intel->status_bits |= GLOBAL_STATUS_LBRS_FROZEN;
	pmu->global_status_rsvd &= ~intel->status_bits;

	/* A guest of perfmon v5 may acknowledge these, whether or not they can ever be set. */
	if (features)
		pmu->global_status_rsvd &= ~(GLOBAL_STATUS_LBRS_FROZEN | VPMU_STRAY_STATUS_FLAGS |
					     GLOBAL_STATUS_COUNTERS_FROZEN);
}

/* What must be in the hardware, beside what is running, whenever the counters are. */
u8 vpmu_features_wanted(struct kvm_vcpu *vcpu)
{
	u8 features = to_vpmu(vcpu)->features;
	u8 wanted = vpmu_pebs_wanted(vcpu);

	if (features & KVM_VPMU_FEATURE_TOPDOWN)
		wanted |= vpmu_topdown_wanted(vcpu);
	if (features & (KVM_VPMU_FEATURE_EXTRA_REGS | KVM_VPMU_FEATURE_PEBS))
		wanted |= vpmu_extra_regs_wanted(vcpu);
	return wanted;
}

/* Runs with IRQs off.  If the guest has begun to use a feature, the next entry loads anew. */
void vpmu_reload_if_wanting(struct kvm_vcpu *vcpu)
{
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);

	if (vpmu->loaded &&
	    (vpmu->running | vpmu_features_wanted(vcpu)) & ~(vpmu->loaded | VPMU_TOPDOWN_SUM))
		vpmu_put(vcpu);
}

void vpmu_features_load(struct kvm_vcpu *vcpu, u8 wanted)
{
	if ((wanted & (VPMU_TOPDOWN | VPMU_TOPDOWN_SUM)) == VPMU_TOPDOWN)
		vpmu_topdown_load(vcpu);
	if (wanted & VPMU_EXTRA_REGS)
		vpmu_extra_regs_load(vcpu);
	if (wanted & VPMU_PEBS)
		vpmu_pebs_load(vcpu);
	if (wanted & VPMU_LBR)
		vpmu_lbr_load(vcpu);
}

void vpmu_features_save(struct kvm_vcpu *vcpu)
{
	u8 loaded = to_vpmu(vcpu)->loaded;

	if (loaded & VPMU_LBR)
		vpmu_lbr_save(vcpu);
	if (loaded & VPMU_PEBS)
		vpmu_pebs_save(vcpu);
	if (loaded & VPMU_EXTRA_REGS)
		vpmu_extra_regs_save(vcpu);
	if (loaded & VPMU_TOPDOWN)
		vpmu_topdown_save(vcpu);
}
