// SPDX-License-Identifier: GPL-2.0
/* PMU passthrough: VMX's table of operations, and the module's parameters. */
#include "x86.h"
#include "pmu.h"
#include "vmx.h"
#include "vmx_onhyperv.h"
#ifdef CONFIG_KVM_INTEL_TDX
#include "tdx.h"
#endif

#define VPMU_EVENT_BITS		(ARCH_PERFMON_EVENTSEL_EVENT | ARCH_PERFMON_EVENTSEL_UMASK)
#include "common/vpmu_params.h"

VPMU_CHECK_LAYOUT(struct vcpu_vmx, struct kvm_vmx);
#ifdef CONFIG_KVM_INTEL_TDX
VPMU_CHECK_LAYOUT(struct vcpu_tdx, struct kvm_tdx);
#endif

static bool has_full_width_writes __ro_after_init;
static bool vmx_setup_fits __ro_after_init;

static bool has_too_many_counters(const struct kvm_vpmu_core *core)
{
	return core->nr_gp_counters > KVM_MAX_NR_INTEL_GP_COUNTERS ||
	       core->nr_fixed_counters > VPMU_MAX_FIXED_COUNTERS;
}

static u32 refusal_of_mode(u32 mode)
{
	/* v4 brought GLOBAL_STATUS_SET; v6 has registers that we don't switch. */
	if (vpmu_vendor.pmu.version < 4 || vpmu_vendor.pmu.version > 5 ||
	    has_too_many_counters(&vpmu_vendor.cores[0]) ||
	    has_too_many_counters(&vpmu_vendor.cores[1]))
		return KVM_VPMU_REFUSED_VERSION;
	if (!has_full_width_writes)
		return KVM_VPMU_REFUSED_NO_FULL_WIDTH;
	if (!vmx_setup_fits)
		return KVM_VPMU_REFUSED_VMX_SETUP;
	return KVM_VPMU_ACCEPTED;
}

static const char *obstacle_to_passthrough(struct kvm_vcpu *vcpu)
{
	struct vcpu_vmx *vmx = to_vmx(vcpu);

	if (vpmu_guest_has(vcpu, X86_FEATURE_VMX) || vmx->nested.vmxon || vmx->nested.smm.vmxon)
		return "nested VMX";
	if (vcpu->arch.perf_capabilities & ~(PERF_CAP_FW_WRITES | PERF_CAP_LBR_FMT))
		return "PEBS in PERF_CAPABILITIES";
	if (vcpu_to_pmu(vcpu)->version == 1)
		return "perfmon v1";
	if (vcpu_to_pmu(vcpu)->nr_arch_gp_counters > to_vpmu(vcpu)->core.nr_gp_counters)
		return "more counters than its kind of core has";
	if (to_vpmu(vcpu)->features &&
	    (vcpu_to_pmu(vcpu)->version != 5 || !vpmu_has_every_counter(vcpu_to_pmu(vcpu))))
		return "features but not perfmon v5 and every counter";
	return NULL;
}

static bool is_tied_to_provider(struct kvm_vcpu *vcpu)
{
	return intel_pmu_lbr_is_enabled(vcpu);
}

static u8 change_mode(struct kvm_vcpu *vcpu, u8 mode)
{
	struct lbr_desc *emulated_lbr = &to_vmx(vcpu)->lbr_desc;
	struct kvm_pmu *pmu = vcpu_to_pmu(vcpu);

	if (to_vpmu(vcpu)->direct)
		vpmu_trap_nmis(vcpu);
	if (to_vpmu(vcpu)->exposed)
		vpmu_expose_what_is_loaded(vcpu);

	/* Only KVM's own code would know when to shut the guest out of an emulated stack. */
	if (emulated_lbr->event || emulated_lbr->msr_passthrough)
		return KVM_VPMU_MODE_NONE;

	/* A guest that has read such a flag may acknowledge it later, by a write that traps. */
	if (mode && pmu->version > 1)
		pmu->global_status_rsvd &= ~VPMU_STRAY_STATUS_FLAGS;
	return mode;
}

static void start_counters(struct kvm_vcpu *vcpu)
{
	wrmsrq(MSR_CORE_PERF_GLOBAL_CTRL, vcpu_to_pmu(vcpu)->global_ctrl);
}

void vmx_vpmu_vcpu_create(struct kvm_vcpu *vcpu)
{
	vpmu_vcpu_create(vcpu);
	vpmu_topdown_vcpu_create(vcpu);

	/* KVM provides PEBS through host perf, which passthrough bypasses.  LBR is opt-in. */
	if (READ_ONCE(to_vpmu_vm(vcpu->kvm)->mode) || to_vpmu(vcpu)->features)
		vcpu->arch.perf_capabilities &= PERF_CAP_FW_WRITES;
	if (to_vpmu(vcpu)->core.type)
		vcpu->arch.perf_capabilities = PERF_CAP_FW_WRITES;
}

static const struct vpmu_ops vmx_vpmu_ops __initconst = {
	.can_trace = vpmu_can_trace,
	.refusal_of_mode = refusal_of_mode,
	.obstacle = obstacle_to_passthrough,
	.is_tied_to_provider = is_tied_to_provider,
	.change_mode = change_mode,
	.host_is_tracing = vpmu_host_is_tracing,
	.load = vpmu_load_registers,
	.save = vpmu_save_registers,
	.start_counters = start_counters,
	.overflow_is_pending = vpmu_overflow_is_pending,
	.prepare_access = vpmu_vmx_prepare_access,
	.read_counter = vpmu_rdpmc_topdown,
	.program_counters = vpmu_program_counters,
	.count_emulated = vpmu_count_emulated,
};

void __init vmx_vpmu_init(bool virtual_nmis)
{
	struct vpmu_vendor vendor = {
		.owner = THIS_MODULE,
		.ops = vmx_vpmu_ops,
		.params = &params,
		.eventsel_base = MSR_ARCH_PERFMON_EVENTSEL0,
		.eventsel_stride = 1,
	};
	u64 capabilities = 0;

	if (vpmu_pmu_is_permitted()) {
		if (cpu_feature_enabled(X86_FEATURE_HYBRID_CPU))
			vpmu_read_common_counters(&vendor.pmu);
		else
			perf_get_x86_pmu_capability(&vendor.pmu);
		if (boot_cpu_has(X86_FEATURE_PDCM))
			rdmsrq(MSR_IA32_PERF_CAPABILITIES, capabilities);
	}
	has_full_width_writes = capabilities & PERF_CAP_FW_WRITES;

	/* A guest's Processor Trace interrupts through LVTPC and host perf. */
	vmx_setup_fits = virtual_nmis && cpu_has_vmx_msr_bitmap() &&
			 cpu_has_load_perf_global_ctrl() &&
			 !kvm_is_using_evmcs() && !vmx_pt_mode_is_host_guest();

	/* KVM's own mediated vPMU is for every VM, and the administrator has asked for it. */
	if (enable_mediated_pmu)
		vendor.ops = (struct vpmu_ops) { .can_trace = vpmu_can_trace };
	if (!enable_ept || !enable_unrestricted_guest)
		vendor.ops.can_trace = NULL;

	vpmu_lbr_init(&vmx_lbr_caps);
	vpmu_features_init(&vendor, capabilities);
	vpmu_registers_init();
	vpmu_init(&vendor);
}
