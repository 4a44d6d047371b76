// SPDX-License-Identifier: GPL-2.0
/*
 * PMU passthrough: VM entry and exit.
 *
 * Each entry loads what the guest needs, and makes the VMCS let it at exactly
 * what is loaded.
 */
#include "x86.h"
#include "pmu.h"
#include "trace.h"
#include "vmx.h"

#define WRMSR_LENGTH 2

/* The hardware sets these flags of GLOBAL_STATUS whoever has the PMU. */
#define STRAY_STATUS_FLAGS (GLOBAL_STATUS_ASIF | GLOBAL_STATUS_UNC_OVF)

bool vpmu_is_passthrough_msr(u32 msr)
{
	switch (msr) {
	case MSR_IA32_PERFCTR0 ... MSR_IA32_PERFCTR0 + KVM_MAX_NR_INTEL_GP_COUNTERS - 1:
	case MSR_IA32_PMC0 ... MSR_IA32_PMC0 + KVM_MAX_NR_INTEL_GP_COUNTERS - 1:
	case MSR_P6_EVNTSEL0 ... MSR_P6_EVNTSEL0 + KVM_MAX_NR_INTEL_GP_COUNTERS - 1:
	case MSR_CORE_PERF_FIXED_CTR0 ... MSR_CORE_PERF_FIXED_CTR2:
	case MSR_CORE_PERF_FIXED_CTR_CTRL ... MSR_CORE_PERF_GLOBAL_OVF_CTRL:
	case MSR_IA32_DEBUGCTLMSR:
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
bool vpmu_has_every_counter(struct kvm_pmu *pmu)
{
	return pmu->nr_arch_gp_counters == kvm_pmu_cap.num_counters_gp &&
	       pmu->nr_arch_fixed_counters == kvm_pmu_cap.num_counters_fixed;
}

static void set_counter_intercepts(struct kvm_vcpu *vcpu, bool trap)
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

	/* Reads trap where writes do, or the guest could read a bit that it cannot write back. */
	if (!vpmu_has_every_counter(pmu))
		return;

	vmx_set_intercept_for_msr(vcpu, MSR_CORE_PERF_GLOBAL_CTRL, MSR_TYPE_RW, trap);
	vmx_set_intercept_for_msr(vcpu, MSR_CORE_PERF_GLOBAL_STATUS, MSR_TYPE_R, trap);
	vmx_set_intercept_for_msr(vcpu, MSR_CORE_PERF_GLOBAL_OVF_CTRL, MSR_TYPE_W, trap);
}

/*
 * These trap unless the guest is trusted: they must be filtered, and their
 * AnyThread bits would count what the sibling thread does.
 */
static void set_selector_intercepts(struct kvm_vcpu *vcpu, bool trap)
{
	u32 i;

	for (i = 0; i < vcpu_to_pmu(vcpu)->nr_arch_gp_counters; i++)
		vmx_set_intercept_for_msr(vcpu, MSR_P6_EVNTSEL0 + i, MSR_TYPE_RW, trap);
	vmx_set_intercept_for_msr(vcpu, MSR_CORE_PERF_FIXED_CTR_CTRL, MSR_TYPE_RW, trap);
}

static void set_msr_intercepts(struct kvm_vcpu *vcpu, u8 parts)
{
	u8 exposed = to_vpmu(vcpu)->exposed;

	if (parts & VPMU_COUNTERS)
		set_counter_intercepts(vcpu, !(exposed & VPMU_COUNTERS));
	if (parts & VPMU_SELECTORS)
		set_selector_intercepts(vcpu, !(exposed & VPMU_SELECTORS));
	if (parts & VPMU_LBR)
		vpmu_lbr_set_intercepts(vcpu, !(exposed & VPMU_LBR));
}

void vpmu_msr_filter_changed(struct kvm_vcpu *vcpu)
{
	set_msr_intercepts(vcpu, to_vpmu(vcpu)->exposed);
}

static void set_passthrough_controls(struct vcpu_vmx *vmx)
{
	struct vpmu_vcpu *vpmu = &vmx->vpmu;

	vmx_stop_switching_perf_msrs(&vmx->vcpu);
	if (vpmu_has_every_counter(vcpu_to_pmu(&vmx->vcpu)))
		exec_controls_clearbit(vmx, CPU_BASED_RDPMC_EXITING);
	vm_entry_controls_setbit(vmx, VM_ENTRY_LOAD_IA32_PERF_GLOBAL_CTRL);
	vm_exit_controls_setbit(vmx, VM_EXIT_LOAD_IA32_PERF_GLOBAL_CTRL);
	vmcs_write64(GUEST_IA32_PERF_GLOBAL_CTRL, vpmu->entry_global_ctrl);
	vmcs_write64(HOST_IA32_PERF_GLOBAL_CTRL, 0);

	/* Few CPUs have the exit control that saves GLOBAL_CTRL; all have the list. */
	vpmu->exit_store.index = MSR_CORE_PERF_GLOBAL_CTRL;
	vmcs_write64(VM_EXIT_MSR_STORE_ADDR, __pa(&vpmu->exit_store));
	vmcs_write32(VM_EXIT_MSR_STORE_COUNT, 1);
}

static void clear_passthrough_controls(struct vcpu_vmx *vmx)
{
	exec_controls_setbit(vmx, CPU_BASED_RDPMC_EXITING);
	vm_entry_controls_clearbit(vmx, VM_ENTRY_LOAD_IA32_PERF_GLOBAL_CTRL);
	vm_exit_controls_clearbit(vmx, VM_EXIT_LOAD_IA32_PERF_GLOBAL_CTRL);
	vmcs_write32(VM_EXIT_MSR_STORE_COUNT, 0);
}

static noinline void expose_what_is_loaded(struct kvm_vcpu *vcpu)
{
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);
	u8 changed = vpmu->exposed ^ vpmu->loaded;

	vpmu->exposed = vpmu->loaded;
	set_msr_intercepts(vcpu, changed);

	if (!(changed & VPMU_COUNTERS))
		return;
	if (vpmu->loaded)
		set_passthrough_controls(to_vmx(vcpu));
	else
		clear_passthrough_controls(to_vmx(vcpu));
}

static __always_inline void prepare_global_ctrl(struct kvm_vcpu *vcpu)
{
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);
	u64 global_ctrl = vcpu_to_pmu(vcpu)->global_ctrl;

	if (vpmu->entry_global_ctrl != global_ctrl) {
		vpmu->entry_global_ctrl = global_ctrl;
		vmcs_write64(GUEST_IA32_PERF_GLOBAL_CTRL, global_ctrl);
	}
	/* An entry that fails stores nothing. */
	vpmu->exit_store.value = global_ctrl;
}

static __always_inline bool prepare_pmu(struct kvm_vcpu *vcpu)
{
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);

	if (!vpmu->loaded && vpmu_wants_hardware(vpmu))
		vpmu_load(vcpu);
	if (unlikely(vpmu->exposed != vpmu->loaded))
		expose_what_is_loaded(vcpu);
	if (!vpmu->loaded) {
		if (unlikely(vpmu->direct))
			vpmu_trap_nmis(vcpu);
		return vpmu_shares_pmu();
	}

	prepare_global_ctrl(vcpu);
	vpmu_nmi_before_entry(vcpu);
	return false;
}

static noinline bool before_traced_entry(struct kvm_vcpu *vcpu)
{
	bool host_has_pmu = !to_vpmu(vcpu)->mode || prepare_pmu(vcpu);

	vpmu_cr3_before_entry(vcpu);
	return host_has_pmu;
}

/*
 * Runs with IRQs off, so nothing can take the PMU back before the entry.  Returns
 * true if host perf has the PMU, and must keep its events out of the guest.
 */
bool vpmu_before_entry(struct kvm_vcpu *vcpu)
{
	return unlikely(to_vpmu(vcpu)->traced) ? before_traced_entry(vcpu) : prepare_pmu(vcpu);
}

/* Whether stepping over a privileged instruction takes no more than a new RIP. */
static __always_inline bool is_plain_step(struct kvm_vcpu *vcpu)
{
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);
	u64 counting = vpmu->on_instructions & vpmu->in_ring_0 & vcpu_to_pmu(vcpu)->global_ctrl;

	/* A guest that holds the real selectors may have changed what counts. */
	return !counting && !(vpmu->loaded & VPMU_SELECTORS) &&
	       !(vmcs_readl(GUEST_RFLAGS) & X86_EFLAGS_TF) &&
	       !(vmcs_read32(GUEST_INTERRUPTIBILITY_INFO) & ~GUEST_INTR_STATE_NMI);
}

/* Likewise in any mode: an emulated counter may count it too. */
bool vpmu_can_step_in_place(struct kvm_vcpu *vcpu)
{
	return !vcpu_to_pmu(vcpu)->event_count && is_plain_step(vcpu);
}

/*
 * For an exit that goes straight back in, without a switch to the host's
 * extended state.  To the rest of KVM the vCPU never left: IRQs are off
 * throughout, so a kick or a posted interrupt is taken just after the entry.
 */
static __always_inline void resume_at(struct kvm_vcpu *vcpu, unsigned long rip)
{
	++vcpu->stat.exits;
	to_vmx(vcpu)->loaded_vmcs->launched = 1;
	vmcs_writel(GUEST_RIP, rip);
	vcpu->arch.regs_avail &= ~BIT(VCPU_REGS_RIP);
	if (to_vpmu(vcpu)->loaded)
		prepare_global_ctrl(vcpu);
	trace_kvm_entry(vcpu, false);
}

void vpmu_resume_at(struct kvm_vcpu *vcpu, unsigned long rip)
{
	resume_at(vcpu, rip);
}

/* The exit that ends each PMI. */
static __always_inline bool exited_to_write_lvtpc(struct kvm_vcpu *vcpu)
{
	return to_vmx(vcpu)->exit_reason.full == EXIT_REASON_MSR_WRITE &&
	       (u32)kvm_rcx_read(vcpu) == X2APIC_MSR(APIC_LVTPC);
}

/* Out of line, so that other exits need not save the registers that this uses. */
static noinline bool rearm_in_place(struct kvm_vcpu *vcpu)
{
	unsigned long rip = vmcs_readl(GUEST_RIP);
	u64 lvtpc = kvm_read_edx_eax(vcpu);

	if ((u32)rip >= U32_MAX - WRMSR_LENGTH ||
	    vmcs_read32(VM_EXIT_INSTRUCTION_LEN) != WRMSR_LENGTH || !is_plain_step(vcpu) ||
	    !vpmu_nmi_rearm(vcpu, lvtpc))
		return false;

	trace_kvm_exit(vcpu, KVM_ISA_VMX);
	trace_kvm_msr_write(X2APIC_MSR(APIC_LVTPC), lvtpc);
	resume_at(vcpu, rip + WRMSR_LENGTH);
	return true;
}

static __always_inline bool after_exit(struct kvm_vcpu *vcpu, bool traced)
{
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);
	struct kvm_pmu *pmu = vcpu_to_pmu(vcpu);
	u32 reason = to_vmx(vcpu)->exit_reason.basic;

	if (reason < VPMU_NR_EXIT_REASONS && (!traced || vpmu->mode))
		vpmu->stats.exit_reasons[reason]++;
	if (!vpmu->loaded)
		return traced && vpmu_write_cr3_in_place(vcpu);

	/* The hardware took the bits of hidden counters, which KVM calls reserved. */
	pmu->global_ctrl = vpmu->exit_store.value & ~pmu->global_ctrl_rsvd;
	if (traced && vpmu_write_cr3_in_place(vcpu))
		return true;
	if (exited_to_write_lvtpc(vcpu) && rearm_in_place(vcpu)) {
		if (traced)
			vpmu_trace_enter(vcpu, &vpmu->trace, vcpu->arch.cr3);
		return true;
	}

	if (vpmu->direct) {
		vpmu->conduct.blocks_nmis = !to_vmx(vcpu)->fail && vpmu_guest_blocks_nmis();
		if (unlikely(vpmu->conduct.blocks_nmis))
			vpmu_unblock_nmis();
	}
	if (unlikely(vpmu->domain_scope))
		vpmu_domain_after_exit(vcpu);
	return false;
}

static noinline bool after_traced_exit(struct kvm_vcpu *vcpu)
{
	vpmu_trace_exit(&to_vpmu(vcpu)->trace);
	/* KVM trusts its copy of CR3, and has not seen the writes of a CR3 target. */
	if (to_vpmu(vcpu)->roots_are_paired)
		vcpu->arch.cr3 = vmcs_readl(GUEST_CR3);
	return after_exit(vcpu, true);
}

/* Returns true if the exit is dealt with, and the guest is to be entered at once. */
bool vpmu_after_exit(struct kvm_vcpu *vcpu)
{
	return unlikely(to_vpmu(vcpu)->traced) ? after_traced_exit(vcpu) : after_exit(vcpu, false);
}

/* The counts pass through struct kvm_pmu, so a change of mode loses none. */
void vpmu_follow_vm_mode(struct kvm_vcpu *vcpu)
{
	struct lbr_desc *emulated_lbr = vcpu_to_lbr_desc(vcpu);
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);
	struct kvm_pmu *pmu = vcpu_to_pmu(vcpu);
	u8 mode = READ_ONCE(to_vpmu_vm(vcpu->kvm)->mode);
	struct kvm_pmc *pmc;
	int i;

	/* Only KVM's own code would know when to shut the guest out of the latter. */
	if (vpmu->unfit || emulated_lbr->event || emulated_lbr->msr_passthrough)
		mode = KVM_VPMU_MODE_NONE;

	vpmu_put(vcpu);
	/* The last entry may have exposed more than the new mode allows. */
	if (vpmu->direct)
		vpmu_trap_nmis(vcpu);

	if (mode && !vpmu->mode) {
		kvm_for_each_pmc(pmu, pmc, i, pmu->all_valid_pmc_idx)
			kvm_pmu_release_event(pmc);
		/* A guest that has read one may acknowledge it later, by a write that traps. */
		if (pmu->version > 1)
			pmu->global_status_rsvd &= ~STRAY_STATUS_FLAGS;
	} else if (!mode && vpmu->mode) {
		expose_what_is_loaded(vcpu);
		vpmu_settle_pmi(vcpu);
		vpmu->pmi_in_service = false;
		reprogram_counters(pmu, ~pmu->global_ctrl_rsvd);
	}

	vpmu->mode = mode;
	vpmu->conduct.strikes = 0;
}
