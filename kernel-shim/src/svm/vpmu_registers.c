// SPDX-License-Identifier: GPL-2.0
/* PMU passthrough: moving the guest's registers in and out of the hardware. */
#include "common/vpmu_lvtpc.h"
#include "pmu.h"
#include "svm.h"

#define ALL_COUNTERS	GENMASK_ULL(VPMU_NR_COUNTERS - 1, 0)

/* Perf trusts these to stay as it left them. */
struct host_registers {
	u64 global_ctrl;
	u64 global_status;
	/* These are zero unless the host had events. */
	u64 counter[VPMU_NR_COUNTERS];
	u64 eventsel[VPMU_NR_COUNTERS];
};

static DEFINE_PER_CPU(struct host_registers, host_registers);

static __always_inline bool has_global_registers(void)
{
	return cpu_feature_enabled(X86_FEATURE_PERFMON_V2);
}

static __always_inline u64 take_global_ctrl(void)
{
	u64 global_ctrl = vpmu_rdmsr_untraced(MSR_AMD64_PERF_CNTR_GLOBAL_CTL);

	vpmu_replace_msr(MSR_AMD64_PERF_CNTR_GLOBAL_CTL, global_ctrl, 0);
	return global_ctrl;
}

static __always_inline u64 take_global_status(void)
{
	u64 status = vpmu_rdmsr_untraced(MSR_AMD64_PERF_CNTR_GLOBAL_STATUS);

	vpmu_replace_msr(MSR_AMD64_PERF_CNTR_GLOBAL_STATUS_CLR, 0, status);
	return status;
}

/* A pair that is merged reads as one counter, so it is parted first. */
static noinline void save_host_events(struct host_registers *host)
{
	u32 i;

	for (i = 0; i < VPMU_NR_COUNTERS; i++) {
		rdmsrq(VPMU_SELECTOR(i), host->eventsel[i]);
		vpmu_replace_msr(VPMU_SELECTOR(i), host->eventsel[i], 0);
	}
	for (i = 0; i < VPMU_NR_COUNTERS; i++)
		host->counter[i] = vpmu_rdpmc(i);
}

/* The odd half of a pair is enabled before the even one. */
static __always_inline void write_selectors(const u64 *eventsel)
{
	u32 i = VPMU_NR_COUNTERS;

	while (i--)
		vpmu_replace_msr(VPMU_SELECTOR(i), 0, eventsel[i]);
}

u8 svm_vpmu_load_registers(struct kvm_vcpu *vcpu, bool host_has_events, u64 host_debugctl)
{
	struct host_registers *host = this_cpu_ptr(&host_registers);
	struct vpmu_svm *amd = to_vpmu_svm(vcpu);
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);
	struct kvm_pmu *pmu = vcpu_to_pmu(vcpu);
	u8 wanted = vpmu->running | vpmu->touched | VPMU_COUNTERS;
	u32 i;

	vpmu_lvtpc_load(vcpu);
	memset(host, 0, sizeof(*host));
	if (has_global_registers()) {
		host->global_ctrl = take_global_ctrl();
		host->global_status = take_global_status() & (host_has_events ? U64_MAX : 0);
		if (pmu->version > 1)
			vpmu_replace_msr(MSR_AMD64_PERF_CNTR_GLOBAL_STATUS_SET, 0,
					 pmu->global_status);
	}
	/* Without events, perf has left every selector disabled. */
	if (host_has_events)
		save_host_events(host);
	if (wanted & VPMU_LBR)
		svm_vpmu_lbr_load(vcpu, host_has_events);

	/* Those that the guest's CPUID leaves out are zero. */
	for (i = 0; i < VPMU_NR_COUNTERS; i++)
		vpmu_wrmsr_untraced(VPMU_COUNTER(i), pmu->gp_counters[i].counter);
	WRITE_ONCE(amd->counts_are_live, true);

	/* These counters run from the next writes on, and a masked LVTPC would drop their PMI. */
	if (unlikely(vpmu->domain_scope))
		mirror_lvtpc(vcpu);
	write_selectors(amd->eventsel);
	if (has_global_registers())
		vpmu_replace_msr(MSR_AMD64_PERF_CNTR_GLOBAL_CTL, 0,
				 pmu->version > 1 ? pmu->global_ctrl : ALL_COUNTERS);
	return wanted;
}

void svm_vpmu_save_registers(struct kvm_vcpu *vcpu)
{
	struct host_registers *host = this_cpu_ptr(&host_registers);
	struct vpmu_svm *amd = to_vpmu_svm(vcpu);
	struct kvm_pmu *pmu = vcpu_to_pmu(vcpu);
	u32 i;

	/* KVM's fast path can get here too. */
	if (unlikely(amd->may_block_nmis))
		svm_vpmu_take_over_blocking(vcpu);

	for (i = 0; i < VPMU_NR_COUNTERS; i++)
		vpmu_replace_msr(VPMU_SELECTOR(i), amd->eventsel[i], 0);
	vpmu_lvtpc_put(vcpu);

	svm_vpmu_read_counters(vcpu);
	if (pmu->version > 1) {
		pmu->global_ctrl = vpmu_rdmsr_untraced(MSR_AMD64_PERF_CNTR_GLOBAL_CTL) &
				   ~pmu->global_ctrl_rsvd;
		pmu->global_status = vpmu_rdmsr_untraced(MSR_AMD64_PERF_CNTR_GLOBAL_STATUS) &
				     ~pmu->global_status_rsvd;
	}
	barrier();
	WRITE_ONCE(amd->counts_are_live, false);

	if (has_global_registers()) {
		vpmu_wrmsr_untraced(MSR_AMD64_PERF_CNTR_GLOBAL_CTL, 0);
		take_global_status();
		vpmu_replace_msr(MSR_AMD64_PERF_CNTR_GLOBAL_STATUS_SET, 0, host->global_status);
	}
	if (to_vpmu(vcpu)->loaded & VPMU_LBR)
		svm_vpmu_lbr_save(vcpu);

	/* Leaves nothing of the guest's behind: host processes can use RDPMC too. */
	for (i = 0; i < VPMU_NR_COUNTERS; i++)
		vpmu_replace_msr(VPMU_COUNTER(i), pmu->gp_counters[i].counter, host->counter[i]);
	write_selectors(host->eventsel);
	vpmu_hand_back_lvtpc(vcpu);
	if (has_global_registers())
		vpmu_replace_msr(MSR_AMD64_PERF_CNTR_GLOBAL_CTL, 0, host->global_ctrl);
}
