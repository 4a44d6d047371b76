// SPDX-License-Identifier: GPL-2.0
/* PMU passthrough: moving the guest's registers in and out of the hardware. */
#include <linux/delay.h>

#include <asm/debugreg.h>

#include "common/vpmu_lvtpc.h"
#include "pmu.h"
#include "vmx.h"

#define TSX_COUNTER 3

/* Perf trusts these to stay as it left them. */
struct host_registers {
	u64 global_ctrl;
	u64 global_status;
	u64 fixed_ctrl;
	/* Valid while @forces_abort is set. */
	u64 force_abort;
	bool forces_abort;
	/* These are zero unless @has_events is set. */
	bool has_events;
	struct {
		u64 gp[KVM_MAX_NR_INTEL_GP_COUNTERS];
		u64 eventsel[KVM_MAX_NR_INTEL_GP_COUNTERS];
		u64 fixed[VPMU_MAX_FIXED_COUNTERS];
		u64 metrics;
	} events;
};

static DEFINE_PER_CPU(struct host_registers, host_registers);

/* The microcode for TSX spoils a counter unless transactions abort. */
static bool needs_force_abort __ro_after_init;

void __init vpmu_registers_init(void)
{
	needs_force_abort = boot_cpu_has(X86_FEATURE_TSX_FORCE_ABORT) &&
			    !boot_cpu_has(X86_FEATURE_RTM_ALWAYS_ABORT);
}

bool vpmu_host_is_tracing(u64 host_debugctl)
{
	return host_debugctl & DEBUGCTLMSR_BTS ||
	       (cpu_feature_enabled(X86_FEATURE_INTEL_PT) &&
		vpmu_rdmsr_untraced(MSR_IA32_RTIT_CTL) & RTIT_CTL_TRACEEN);
}

static __always_inline bool has_metrics(const struct kvm_vpmu_core *core)
{
	return core->features & KVM_VPMU_FEATURE_TOPDOWN;
}

static noinline void save_host_events(struct host_registers *host, const struct kvm_vpmu_core *core)
{
	u32 i;

	for (i = 0; i < core->nr_gp_counters; i++) {
		host->events.gp[i] = vpmu_rdpmc(i);
		rdmsrq(MSR_P6_EVNTSEL0 + i, host->events.eventsel[i]);
	}
	for (i = 0; i < core->nr_fixed_counters; i++)
		host->events.fixed[i] = vpmu_rdpmc(INTEL_PMC_FIXED_RDPMC_BASE | i);
	if (has_metrics(core))
		rdmsrq(MSR_PERF_METRICS, host->events.metrics);
}

static __always_inline u64 take_global_status(void)
{
	u64 status = vpmu_rdmsr_untraced(MSR_CORE_PERF_GLOBAL_STATUS);

	vpmu_replace_msr(MSR_CORE_PERF_GLOBAL_OVF_CTRL, 0, status);
	return status;
}

/* A PEBS counter stays armed through its overflow bit.  The other flags are stale. */
static u64 host_status_bits(void)
{
	return GENMASK_ULL(INTEL_PMC_IDX_FIXED + VPMU_MAX_FIXED_COUNTERS - 1, 0) |
	       GLOBAL_STATUS_BUFFER_OVF;
}

/* An event that perf has just scheduled out may have overflowed, and not yet interrupted. */
static void await_host_pmi(void)
{
	int left = MAX_SKID_US;

	while (vpmu_rdmsr_untraced(MSR_CORE_PERF_GLOBAL_STATUS) & host_status_bits() && left--)
		udelay(1);
}

/*
 * With FREEZE_IN_SMM, the end of an SMI sets every bit of GLOBAL_CTRL, which would
 * start the guest's counters in the host.  They are stopped there, so nothing
 * needs freezing.  And the host's branches must stay out of a guest's LBR stack.
 */
static void withhold_debugctl(struct kvm_vcpu *vcpu, u64 debugctl, u8 features)
{
	struct vpmu_vmx *intel = to_vpmu_vmx(vcpu);
	u64 withheld = debugctl & (DEBUGCTLMSR_FREEZE_IN_SMM |
				   (features & VPMU_LBR ? DEBUGCTLMSR_LBR : 0));

	intel->withheld_debugctl = withheld;
	if (!withheld)
		return;

	update_debugctlmsr(debugctl & ~withheld);
	/* KVM has taken its copy already, and writes it back after each exit. */
	vcpu->arch.host_debugctl &= ~withheld;
}

static void restore_debugctl(struct kvm_vcpu *vcpu)
{
	u64 withheld = to_vpmu_vmx(vcpu)->withheld_debugctl;

	if (!withheld)
		return;

	update_debugctlmsr(get_debugctlmsr() | withheld);
	vcpu->arch.host_debugctl |= withheld;
}

/*
 * Comes before a selector reaches the hardware.  As when perf uses that counter,
 * transactions on this CPU abort until it is given back.
 */
void vpmu_protect_tsx_counter(struct vpmu_vmx *intel)
{
	struct host_registers *host = this_cpu_ptr(&host_registers);

	if (!needs_force_abort || host->forces_abort ||
	    !(intel->unfiltered || intel->eventsel[TSX_COUNTER] & ARCH_PERFMON_EVENTSEL_ENABLE))
		return;

	rdmsrq(MSR_TSX_FORCE_ABORT, host->force_abort);
	vpmu_replace_msr(MSR_TSX_FORCE_ABORT, host->force_abort,
			 host->force_abort | MSR_TFA_RTM_FORCE_ABORT);
	host->forces_abort = true;
}

static void restore_force_abort(struct host_registers *host)
{
	if (host->forces_abort)
		vpmu_replace_msr(MSR_TSX_FORCE_ABORT,
				 host->force_abort | MSR_TFA_RTM_FORCE_ABORT, host->force_abort);
	host->forces_abort = false;
}

/*
 * RDPMC reaches every counter that the hardware has, so those that the guest's
 * CPUID leaves out are loaded too, lest they show the host's counts.
 */
static void load_counters(struct kvm_pmu *pmu, struct vpmu_vmx *intel)
{
	const struct kvm_vpmu_core *core = &to_vpmu(pmu_to_vcpu(pmu))->core;
	u32 i, shown = pmu->nr_arch_gp_counters, all = core->nr_gp_counters;

	for (i = 0; i < shown; i++) {
		vpmu_wrmsr_untraced(MSR_IA32_PMC0 + i, pmu->gp_counters[i].counter);
		vpmu_wrmsr_untraced(MSR_P6_EVNTSEL0 + i, intel->eventsel[i]);
	}
	for (; i < all; i++) {
		vpmu_wrmsr_untraced(MSR_IA32_PMC0 + i, 0);
		vpmu_wrmsr_untraced(MSR_P6_EVNTSEL0 + i, 0);
	}

	shown = pmu->nr_arch_fixed_counters;
	all = core->nr_fixed_counters;
	for (i = 0; i < shown; i++)
		vpmu_wrmsr_untraced(MSR_CORE_PERF_FIXED_CTR0 + i, pmu->fixed_counters[i].counter);
	for (; i < all; i++)
		vpmu_wrmsr_untraced(MSR_CORE_PERF_FIXED_CTR0 + i, 0);
	if (has_metrics(core))
		vpmu_wrmsr_untraced(MSR_PERF_METRICS, 0);
}

/* Leaves nothing of the guest's behind: host processes can use RDPMC too. */
static void save_counters(struct kvm_pmu *pmu, struct vpmu_vmx *intel, struct host_registers *host)
{
	const struct kvm_vpmu_core *core = &to_vpmu(pmu_to_vcpu(pmu))->core;
	/* With the real FIXED_CTR_CTRL a guest can run the slots even if it is not shown them. */
	bool used_slots = to_vpmu(pmu_to_vcpu(pmu))->loaded & (VPMU_EVENTSELS | VPMU_TOPDOWN);
	u64 count, hidden = used_slots ? U64_MAX : 0;
	u32 i, shown = pmu->nr_arch_gp_counters, all = core->nr_gp_counters;

	for (i = 0; i < shown; i++) {
		count = vpmu_rdpmc(i);
		pmu->gp_counters[i].counter = count;
		vpmu_replace_msr(MSR_IA32_PMC0 + i, count, host->events.gp[i]);
		vpmu_replace_msr(MSR_P6_EVNTSEL0 + i, intel->eventsel[i], host->events.eventsel[i]);
	}
	for (; i < all; i++) {
		vpmu_replace_msr(MSR_IA32_PMC0 + i, 0, host->events.gp[i]);
		vpmu_replace_msr(MSR_P6_EVNTSEL0 + i, 0, host->events.eventsel[i]);
	}

	shown = pmu->nr_arch_fixed_counters;
	all = core->nr_fixed_counters;
	for (i = 0; i < shown; i++) {
		count = vpmu_rdpmc(INTEL_PMC_FIXED_RDPMC_BASE | i);
		pmu->fixed_counters[i].counter = count;
		vpmu_replace_msr(MSR_CORE_PERF_FIXED_CTR0 + i, count, host->events.fixed[i]);
	}
	for (; i < all; i++)
		vpmu_replace_msr(MSR_CORE_PERF_FIXED_CTR0 + i, hidden, host->events.fixed[i]);
	if (has_metrics(core))
		vpmu_replace_msr(MSR_PERF_METRICS, hidden, host->events.metrics);
}

u8 vpmu_load_registers(struct kvm_vcpu *vcpu, bool host_has_events, u64 host_debugctl)
{
	struct host_registers *host = this_cpu_ptr(&host_registers);
	struct vpmu_vmx *intel = to_vpmu_vmx(vcpu);
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);
	struct kvm_pmu *pmu = vcpu_to_pmu(vcpu);
	u64 overflows = pmu->global_status & intel->status_bits;
	u8 wanted = vpmu->running | vpmu->touched;

	if (vpmu->features)
		wanted |= vpmu_features_wanted(vcpu);
	withhold_debugctl(vcpu, host_debugctl, wanted);
	if (VPMU_HAS_GUEST_CONTEXT)
		await_host_pmi();

	/* Until this, any NMI may make perf's handler enable the counters. */
	vpmu_lvtpc_load(vcpu);
	host->global_ctrl = vpmu_rdmsr_untraced(MSR_CORE_PERF_GLOBAL_CTRL);
	vpmu_replace_msr(MSR_CORE_PERF_GLOBAL_CTRL, host->global_ctrl, 0);

	if (host_has_events)
		save_host_events(host, &vpmu->core);
	else if (unlikely(host->has_events))
		memset(&host->events, 0, sizeof(host->events));
	host->has_events = host_has_events;
	vpmu_protect_tsx_counter(intel);

	/* An overflow whose event is scheduled out would only make the next load wait. */
	host->global_status = take_global_status();
	host->global_status &= VPMU_HAS_GUEST_CONTEXT ? 0 : host_status_bits();
	vpmu_replace_msr(VPMU_MSR_GLOBAL_STATUS_SET, 0, overflows);

	load_counters(pmu, intel);
	host->fixed_ctrl = vpmu_rdmsr_untraced(MSR_CORE_PERF_FIXED_CTR_CTRL);
	vpmu_replace_msr(MSR_CORE_PERF_FIXED_CTR_CTRL, host->fixed_ctrl, intel->fixed_ctrl);

	if (wanted & ~VPMU_COUNTERS)
		vpmu_features_load(vcpu, wanted);
	return wanted | VPMU_COUNTERS | (intel->unfiltered ? VPMU_EVENTSELS : 0);
}

void vpmu_save_registers(struct kvm_vcpu *vcpu)
{
	struct host_registers *host = this_cpu_ptr(&host_registers);
	struct vpmu_vmx *intel = to_vpmu_vmx(vcpu);
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);
	struct kvm_pmu *pmu = vcpu_to_pmu(vcpu);

	if (vpmu->domain_scope)
		wrmsrq(MSR_CORE_PERF_GLOBAL_CTRL, 0);

	/* This comes before GLOBAL_STATUS is cleared, as that shows a PMI that is on its way. */
	vpmu_lvtpc_put(vcpu);

	if (vpmu->loaded & VPMU_EVENTSELS)
		vpmu_read_eventsels(vcpu);
	if (vpmu->loaded & ~(VPMU_COUNTERS | VPMU_EVENTSELS))
		vpmu_features_save(vcpu);
	pmu->global_status = take_global_status() & intel->status_bits;

	save_counters(pmu, intel, host);
	vpmu_replace_msr(MSR_CORE_PERF_FIXED_CTR_CTRL, intel->fixed_ctrl, host->fixed_ctrl);
	restore_force_abort(host);
	vpmu_hand_back_lvtpc(vcpu);
	vpmu_replace_msr(VPMU_MSR_GLOBAL_STATUS_SET, 0, host->global_status);
	vpmu_replace_msr(MSR_CORE_PERF_GLOBAL_CTRL, 0, host->global_ctrl);
	restore_debugctl(vcpu);
}
