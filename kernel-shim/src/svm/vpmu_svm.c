// SPDX-License-Identifier: GPL-2.0
/* PMU passthrough: SVM's table of operations, and the module's parameters. */
#include "x86.h"
#include "mmu.h"
#include "pmu.h"
#include "svm.h"

#define VPMU_EVENT_BITS		AMD64_RAW_EVENT_MASK_NB
#include "common/vpmu_params.h"

#define FIRST_ZEN_FAMILY	0x17

VPMU_CHECK_LAYOUT(struct vcpu_svm, struct kvm_svm);

static u32 refusal_of_mode(u32 mode)
{
	if (boot_cpu_data.x86 < FIRST_ZEN_FAMILY ||
	    vpmu_vendor.pmu.num_counters_gp != VPMU_NR_COUNTERS)
		return KVM_VPMU_REFUSED_NOT_ZEN;
	return KVM_VPMU_ACCEPTED;
}

static const char *obstacle_to_passthrough(struct kvm_vcpu *vcpu)
{
	if (vpmu_guest_has(vcpu, X86_FEATURE_SVM) || vcpu->arch.efer & EFER_SVME)
		return "nested SVM";
	if (vpmu_is_sev_guest(vcpu))
		return "SEV";
	if (vcpu_to_pmu(vcpu)->version > 1 && !boot_cpu_has(X86_FEATURE_PERFMON_V2))
		return "a PerfMonV2 that the host lacks";
	if (to_vpmu(vcpu)->features && vcpu_to_pmu(vcpu)->version < 2)
		return "branch records but not PerfMonV2";
	return NULL;
}

static u8 change_mode(struct kvm_vcpu *vcpu, u8 mode)
{
	/* User space can turn SVM on under emulation, whatever the guest's CPUID says. */
	if (vcpu->arch.efer & EFER_SVME)
		return KVM_VPMU_MODE_NONE;

	if (to_vpmu(vcpu)->direct)
		svm_vpmu_trap_nmis(vcpu);
	if (to_vpmu(vcpu)->exposed)
		svm_vpmu_expose_what_is_loaded(vcpu);
	if (to_vpmu(vcpu)->mode)
		svm_vpmu_use_virtual_nmis(vcpu, true);
	return mode;
}

static bool overflow_is_pending(struct kvm_vcpu *vcpu)
{
	return !READ_ONCE(to_vpmu(vcpu)->pmi_was_taken) && svm_vpmu_overflows(vcpu);
}

static const struct vpmu_ops svm_vpmu_ops __initconst = {
	.can_trace = svm_vpmu_can_trace,
	.refusal_of_mode = refusal_of_mode,
	.obstacle = obstacle_to_passthrough,
	.change_mode = change_mode,
	.load = svm_vpmu_load_registers,
	.save = svm_vpmu_save_registers,
	.overflow_is_pending = overflow_is_pending,
	.overflows = svm_vpmu_overflows,
	.start_nmi_handlers = svm_vpmu_start_nmi_handlers,
	.stop_nmi_handlers = svm_vpmu_stop_nmi_handlers,
	.prepare_access = svm_vpmu_prepare_access,
	.program_counters = svm_vpmu_program_counters,
	.count_emulated = svm_vpmu_count_emulated,
};

void __init svm_vpmu_init(bool has_lbr_virtualization)
{
	struct vpmu_vendor vendor = {
		.owner = THIS_MODULE,
		.ops = svm_vpmu_ops,
		.params = &params,
		.eventsel_base = MSR_F15H_PERF_CTL,
		.eventsel_stride = 2,
	};

	if (vpmu_pmu_is_permitted()) {
		perf_get_x86_pmu_capability(&vendor.pmu);
		vendor.cores[0].nr_gp_counters = vendor.pmu.num_counters_gp;
		if (has_lbr_virtualization && vendor.pmu.version > 1 && svm_vpmu_lbr_init())
			vendor.cores[0].features = KVM_VPMU_FEATURE_ARCH_LBR;
	}

	/* KVM's own mediated vPMU is for every VM, and the administrator has asked for it. */
	if (enable_mediated_pmu)
		vendor.ops = (struct vpmu_ops) { .can_trace = svm_vpmu_can_trace };
	if (!npt_enabled)
		vendor.ops.can_trace = NULL;

	vpmu_init(&vendor);
}
