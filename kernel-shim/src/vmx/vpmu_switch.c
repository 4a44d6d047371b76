// SPDX-License-Identifier: GPL-2.0
/*
 * PMU passthrough: moving the guest's registers in and out of the hardware.
 *
 * Only GLOBAL_CTRL changes hands on a VM exit.  That is enough to stop every
 * counter.  The rest waits until the vCPU is put, or host perf wants the PMU.
 */
#include "x86.h"
#include "pmu.h"
#include "vmx.h"

/* Perf trusts these to stay as it left them. */
struct host_registers {
	u64 global_ctrl;
	u64 fixed_ctrl;
	/* Zero, unless it has events on this CPU. */
	struct {
		u64 gp[KVM_MAX_NR_INTEL_GP_COUNTERS];
		u64 selectors[KVM_MAX_NR_INTEL_GP_COUNTERS];
		u64 fixed[VPMU_MAX_FIXED_COUNTERS];
		u64 metrics;
	} events;
};

static DEFINE_PER_CPU(struct host_registers, host_registers);
DEFINE_PER_CPU(struct kvm_vcpu *, vpmu_loaded_vcpu);

static void vpmu_reclaim(void);

static void save_host_events(struct host_registers *host)
{
	u32 i;

	for (i = 0; i < vpmu_hardware.nr_gp; i++) {
		rdpmcl(i, host->events.gp[i]);
		rdmsrl(MSR_P6_EVNTSEL0 + i, host->events.selectors[i]);
	}
	for (i = 0; i < vpmu_hardware.nr_fixed; i++)
		rdpmcl(INTEL_PMC_FIXED_RDPMC_BASE | i, host->events.fixed[i]);
	if (vpmu_hardware.metrics)
		rdmsrl(MSR_PERF_METRICS, host->events.metrics);
}

/* Most registers are zero on both sides, and a WRMSR is dear. */
static void replace_msr(u32 msr, u64 old, u64 new)
{
	if (old != new)
		wrmsrl(msr, new);
}

static u64 take_global_status(void)
{
	u64 status;

	rdmsrl(MSR_CORE_PERF_GLOBAL_STATUS, status);
	if (status)
		wrmsrl(MSR_CORE_PERF_GLOBAL_OVF_CTRL, status);
	return status;
}

/*
 * RDPMC reaches every counter that the hardware has, so those that the guest's
 * CPUID leaves out are zeroed and disabled, lest they show the host's counts.
 */
static void vpmu_load(struct kvm_vcpu *vcpu)
{
	struct host_registers *host = this_cpu_ptr(&host_registers);
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);
	struct kvm_pmu *pmu = vcpu_to_pmu(vcpu);
	u64 overflows = pmu->global_status & ~pmu->global_ctrl_rsvd;
	int host_events;
	u32 i;

	lockdep_assert_irqs_disabled();

	/* Without the hardware the guest still runs, and counts nothing. */
	host_events = vpmu_borrow_cpu(vpmu_reclaim);
	if (host_events < 0) {
		vpmu->stats.loads_refused++;
		return;
	}
	if (host_events)
		save_host_events(host);
	else
		memset(&host->events, 0, sizeof(host->events));

	rdmsrl(MSR_CORE_PERF_GLOBAL_CTRL, host->global_ctrl);
	wrmsrl(MSR_CORE_PERF_GLOBAL_CTRL, 0);
	vpmu_nmi_load(vcpu);

	take_global_status();
	if (overflows)
		wrmsrl(VPMU_MSR_GLOBAL_STATUS_SET, overflows);

	for (i = 0; i < vpmu_hardware.nr_gp; i++) {
		bool shown = i < pmu->nr_arch_gp_counters;

		wrmsrl(MSR_IA32_PMC0 + i, shown ? pmu->gp_counters[i].counter : 0);
		wrmsrl(MSR_P6_EVNTSEL0 + i, shown ? vpmu->selectors[i] : 0);
	}

	for (i = 0; i < vpmu_hardware.nr_fixed; i++) {
		bool shown = i < pmu->nr_arch_fixed_counters;

		wrmsrl(MSR_CORE_PERF_FIXED_CTR0 + i, shown ? pmu->fixed_counters[i].counter : 0);
	}
	if (vpmu_hardware.metrics)
		wrmsrl(MSR_PERF_METRICS, 0);

	rdmsrl(MSR_CORE_PERF_FIXED_CTR_CTRL, host->fixed_ctrl);
	wrmsrl(MSR_CORE_PERF_FIXED_CTR_CTRL, vpmu->fixed_ctrl);

	this_cpu_write(vpmu_loaded_vcpu, vcpu);
	vpmu->loaded = true;
	vpmu->stats.loads++;
}

/* Leaves nothing of the guest's behind: host processes can use RDPMC too. */
static void vpmu_save(struct kvm_vcpu *vcpu)
{
	struct host_registers *host = this_cpu_ptr(&host_registers);
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);
	struct kvm_pmu *pmu = vcpu_to_pmu(vcpu);
	u32 i;

	lockdep_assert_irqs_disabled();

	/* First, as it looks at GLOBAL_STATUS for a PMI that is on its way. */
	vpmu_nmi_put(vcpu);

	pmu->global_status = take_global_status() & ~pmu->global_ctrl_rsvd;

	for (i = 0; i < vpmu_hardware.nr_gp; i++) {
		u64 count = 0, selector = 0;

		if (i < pmu->nr_arch_gp_counters) {
			rdpmcl(i, count);
			pmu->gp_counters[i].counter = count;
			selector = vpmu->selectors[i];
		}
		replace_msr(MSR_IA32_PMC0 + i, count, host->events.gp[i]);
		replace_msr(MSR_P6_EVNTSEL0 + i, selector, host->events.selectors[i]);
	}

	for (i = 0; i < vpmu_hardware.nr_fixed; i++) {
		u64 count = 0;

		if (i < pmu->nr_arch_fixed_counters) {
			rdpmcl(INTEL_PMC_FIXED_RDPMC_BASE | i, count);
			pmu->fixed_counters[i].counter = count;
		}
		replace_msr(MSR_CORE_PERF_FIXED_CTR0 + i, count, host->events.fixed[i]);
	}
	replace_msr(MSR_PERF_METRICS, 0, host->events.metrics);

	replace_msr(MSR_CORE_PERF_FIXED_CTR_CTRL, vpmu->fixed_ctrl, host->fixed_ctrl);
	replace_msr(MSR_CORE_PERF_GLOBAL_CTRL, 0, host->global_ctrl);

	this_cpu_write(vpmu_loaded_vcpu, NULL);
	vpmu->loaded = false;
	vpmu->stats.saves++;

	vpmu_return_cpu();
}

/* Perf calls this from an interrupt or a context switch.  The next entry loads again. */
static void vpmu_reclaim(void)
{
	vpmu_save(this_cpu_read(vpmu_loaded_vcpu));
}

void vpmu_put(struct kvm_vcpu *vcpu)
{
	if (!READ_ONCE(to_vpmu(vcpu)->loaded))
		return;

	/* Test again with IRQs off, as perf or preemption may save it first. */
	guard(irqsave)();
	if (to_vpmu(vcpu)->loaded)
		vpmu_save(vcpu);
}

bool vpmu_is_passthrough_msr(u32 msr)
{
	switch (msr) {
	case MSR_IA32_PERFCTR0 ... MSR_IA32_PERFCTR0 + KVM_MAX_NR_INTEL_GP_COUNTERS - 1:
	case MSR_IA32_PMC0 ... MSR_IA32_PMC0 + KVM_MAX_NR_INTEL_GP_COUNTERS - 1:
	case MSR_CORE_PERF_FIXED_CTR0 ... MSR_CORE_PERF_FIXED_CTR2:
	case MSR_CORE_PERF_GLOBAL_STATUS ... MSR_CORE_PERF_GLOBAL_OVF_CTRL:
		return true;
	default:
		return false;
	}
}

/*
 * The hardware does not fault on a counter that user space has left out of the
 * guest's CPUID, so such a guest traps wherever it could name one.  Counters
 * that KVM never shows are let pass, or no guest of an Ice Lake would gain.
 */
static bool has_every_counter(struct kvm_pmu *pmu)
{
	return pmu->nr_arch_gp_counters == kvm_pmu_cap.num_counters_gp &&
	       pmu->nr_arch_fixed_counters == kvm_pmu_cap.num_counters_fixed;
}

/*
 * The selectors and FIXED_CTR_CTRL always trap: they must be filtered, and
 * their AnyThread bits would count what the sibling thread does.
 */
static void set_msr_intercepts(struct kvm_vcpu *vcpu, bool trap)
{
	struct kvm_pmu *pmu = vcpu_to_pmu(vcpu);
	u32 i;

	for (i = 0; i < pmu->nr_arch_gp_counters; i++) {
		vmx_set_intercept_for_msr(vcpu, MSR_IA32_PERFCTR0 + i, MSR_TYPE_RW, trap);
		if (vcpu->arch.perf_capabilities & PMU_CAP_FW_WRITES)
			vmx_set_intercept_for_msr(vcpu, MSR_IA32_PMC0 + i, MSR_TYPE_RW, trap);
	}
	for (i = 0; i < pmu->nr_arch_fixed_counters; i++)
		vmx_set_intercept_for_msr(vcpu, MSR_CORE_PERF_FIXED_CTR0 + i, MSR_TYPE_RW, trap);

	vmx_set_intercept_for_msr(vcpu, MSR_CORE_PERF_GLOBAL_CTRL, MSR_TYPE_R, trap);
	vmx_set_intercept_for_msr(vcpu, MSR_CORE_PERF_GLOBAL_STATUS, MSR_TYPE_R, trap);
	if (!has_every_counter(pmu))
		return;

	vmx_set_intercept_for_msr(vcpu, MSR_CORE_PERF_GLOBAL_CTRL, MSR_TYPE_W, trap);
	vmx_set_intercept_for_msr(vcpu, MSR_CORE_PERF_GLOBAL_OVF_CTRL, MSR_TYPE_W, trap);
}

void vpmu_msr_filter_changed(struct kvm_vcpu *vcpu)
{
	if (to_vpmu(vcpu)->exposed)
		set_msr_intercepts(vcpu, false);
}

static void expose_hardware(struct vcpu_vmx *vmx)
{
	struct vpmu_vcpu *vpmu = &vmx->vpmu;

	vmx_stop_switching_perf_msrs(&vmx->vcpu);
	set_msr_intercepts(&vmx->vcpu, false);
	if (has_every_counter(vcpu_to_pmu(&vmx->vcpu)))
		exec_controls_clearbit(vmx, CPU_BASED_RDPMC_EXITING);
	vm_entry_controls_setbit(vmx, VM_ENTRY_LOAD_IA32_PERF_GLOBAL_CTRL);
	vm_exit_controls_setbit(vmx, VM_EXIT_LOAD_IA32_PERF_GLOBAL_CTRL);
	vmcs_write64(GUEST_IA32_PERF_GLOBAL_CTRL, vpmu->entry_global_ctrl);
	vmcs_write64(HOST_IA32_PERF_GLOBAL_CTRL, 0);

	/* Few CPUs have the exit control that saves GLOBAL_CTRL; all have the list. */
	vpmu->exit_store.index = MSR_CORE_PERF_GLOBAL_CTRL;
	vmcs_write64(VM_EXIT_MSR_STORE_ADDR, __pa(&vpmu->exit_store));
	vmcs_write32(VM_EXIT_MSR_STORE_COUNT, 1);

	vpmu->exposed = true;
}

static void hide_hardware(struct vcpu_vmx *vmx)
{
	set_msr_intercepts(&vmx->vcpu, true);
	exec_controls_setbit(vmx, CPU_BASED_RDPMC_EXITING);
	vm_entry_controls_clearbit(vmx, VM_ENTRY_LOAD_IA32_PERF_GLOBAL_CTRL);
	vm_exit_controls_clearbit(vmx, VM_EXIT_LOAD_IA32_PERF_GLOBAL_CTRL);
	vmcs_write32(VM_EXIT_MSR_STORE_COUNT, 0);

	vmx->vpmu.exposed = false;
}

/*
 * Runs with IRQs off, so nothing can take the PMU back before the entry.  Returns
 * true if host perf has the PMU, and must keep its events out of the guest.
 */
bool vpmu_before_entry(struct kvm_vcpu *vcpu)
{
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);
	u64 global_ctrl = vcpu_to_pmu(vcpu)->global_ctrl;

	if (!vpmu->loaded && vpmu->enabled)
		vpmu_load(vcpu);

	if (vpmu->loaded) {
		if (unlikely(!vpmu->exposed))
			expose_hardware(to_vmx(vcpu));
		if (vpmu->entry_global_ctrl != global_ctrl) {
			vpmu->entry_global_ctrl = global_ctrl;
			vmcs_write64(GUEST_IA32_PERF_GLOBAL_CTRL, global_ctrl);
		}
		/* An entry that fails stores nothing. */
		vpmu->exit_store.value = global_ctrl;
	} else if (unlikely(vpmu->exposed)) {
		hide_hardware(to_vmx(vcpu));
	}

	vpmu_nmi_before_entry(vcpu);
	return !vpmu->loaded && vpmu_shares_pmu();
}

void vpmu_after_exit(struct kvm_vcpu *vcpu)
{
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);
	struct kvm_pmu *pmu = vcpu_to_pmu(vcpu);
	u32 reason = to_vmx(vcpu)->exit_reason.basic;

	if (vpmu->direct)
		vpmu_nmi_after_exit(vcpu);

	/* The hardware took the bits of hidden counters, which KVM calls reserved. */
	if (vpmu->loaded)
		pmu->global_ctrl = vpmu->exit_store.value & ~pmu->global_ctrl_rsvd;

	if (reason < VPMU_NR_EXIT_REASONS)
		vpmu->stats.exit_reasons[reason]++;
}

/* The counts pass through struct kvm_pmu, so a change of mode loses none. */
void vpmu_follow_vm_mode(struct kvm_vcpu *vcpu)
{
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);
	struct kvm_pmu *pmu = vcpu_to_pmu(vcpu);
	u8 mode = vpmu->unfit ? KVM_VPMU_MODE_NONE : READ_ONCE(to_vpmu_vm(vcpu->kvm)->mode);
	struct kvm_pmc *pmc;
	int i;

	vpmu_put(vcpu);

	if (mode && !vpmu->mode) {
		kvm_for_each_pmc(pmu, pmc, i, pmu->all_valid_pmc_idx)
			kvm_pmu_release_event(pmc);
	} else if (!mode && vpmu->mode) {
		if (vpmu->exposed)
			hide_hardware(to_vmx(vcpu));
		vpmu_nmi_leave(vcpu);
		reprogram_counters(pmu, ~pmu->global_ctrl_rsvd);
	}

	vpmu->mode = mode;
	vpmu->conduct.strikes = 0;
}
