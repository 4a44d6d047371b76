// SPDX-License-Identifier: GPL-2.0
/* PMU passthrough: VM entry and exit. */
#include "common/vpmu_lvtpc.h"
#include "vpmu_reentry.h"

#define NMI_CONTROLS	(PIN_BASED_NMI_EXITING | PIN_BASED_VIRTUAL_NMIS)
#define WRMSR_LENGTH	2
#define NMI_INTR_INFO	(INTR_INFO_VALID_MASK | INTR_TYPE_NMI_INTR | NMI_VECTOR)

static __always_inline bool guest_blocks_nmis(void)
{
	return vmcs_read32(GUEST_INTERRUPTIBILITY_INFO) & GUEST_INTR_STATE_NMI;
}

/*
 * A trusted guest rearms the real LVTPC itself.  If an exit finds that masked,
 * entries are not direct until its next write, which then traps.
 */
static __always_inline void expose_lvtpc(struct kvm_vcpu *vcpu, bool expose)
{
	unsigned long *bitmap = to_vmx(vcpu)->vmcs01.msr_bitmap;

	if (expose && x2apic_mode && vcpu->arch.apic_base & X2APIC_ENABLE)
		vmx_clear_msr_bitmap_write(bitmap, X2APIC_MSR(APIC_LVTPC));
	else
		vmx_set_msr_bitmap_write(bitmap, X2APIC_MSR(APIC_LVTPC));
}

/* Undoes what a direct entry did to the VMCS. */
void vpmu_trap_nmis(struct kvm_vcpu *vcpu)
{
	pin_controls_setbit(to_vmx(vcpu), NMI_CONTROLS);
	expose_lvtpc(vcpu, false);
	to_vpmu(vcpu)->direct = false;
}

static __always_inline void prepare_nmis(struct kvm_vcpu *vcpu)
{
	struct vcpu_vmx *vmx = to_vmx(vcpu);
	bool window = exec_controls_get(vmx) & CPU_BASED_NMI_WINDOW_EXITING;

	if (!vpmu_prepare_direct_entry(vcpu, window)) {
		if (unlikely(vmx->vpmu.direct))
			vpmu_trap_nmis(vcpu);
		return;
	}

	/* Each entry sets these, as a change of APICv or of the APIC's mode undoes them. */
	pin_controls_clearbit(vmx, NMI_CONTROLS);
	if (vmx->vpmu.mode == KVM_VPMU_MODE_TRUSTED)
		expose_lvtpc(vcpu, true);

	/* The guest can now come to block NMIs without KVM injecting one. */
	vmx->loaded_vmcs->nmi_known_unmasked = false;
}

/* One test keeps the other guests' entries and exits as short as they can be. */
static __always_inline bool has_trace_or_records(struct vpmu_vcpu *vpmu)
{
	return vpmu->busy &
	       ((struct vpmu_vcpu) { .loaded = VPMU_PEBS | VPMU_LBR, .traced = true }).busy;
}

static __always_inline bool has_arch_lbr_loaded(struct vpmu_vcpu *vpmu)
{
	return vpmu->loaded & VPMU_LBR && vpmu->features & KVM_VPMU_FEATURE_ARCH_LBR;
}

/* Brings the hardware and the VMCS in line with what the guest uses. */
static noinline bool before_slow_entry(struct kvm_vcpu *vcpu)
{
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);

	if (vpmu->mode && !vpmu->loaded && (vpmu->running | vpmu->touched))
		vpmu_load(vcpu);
	if (vpmu->exposed != vpmu->loaded)
		vpmu_expose_what_is_loaded(vcpu);

	if (vpmu->loaded) {
		if (vpmu->loaded & VPMU_PEBS)
			vpmu_pebs_before_entry(vcpu);
		if (has_arch_lbr_loaded(vpmu))
			vpmu_arch_lbr_before_entry(vcpu);
		prepare_global_ctrl(vcpu);
		prepare_nmis(vcpu);
	} else if (vpmu->direct) {
		vpmu_trap_nmis(vcpu);
	}

	if (vpmu->traced)
		vpmu_cr3_before_entry(vcpu);
	return !vpmu->loaded;
}

/*
 * Runs with IRQs off, so nothing can take the PMU back before the entry.  Returns
 * true if host perf has the PMU, and must keep its events out of the guest.
 */
bool vpmu_before_entry(struct kvm_vcpu *vcpu)
{
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);

	if (unlikely(has_trace_or_records(vpmu) || !vpmu->loaded || vpmu->exposed != vpmu->loaded))
		return before_slow_entry(vcpu);

	prepare_global_ctrl(vcpu);
	prepare_nmis(vcpu);
	return false;
}

/*
 * Serves the exit that begins a trapped PMI.  Branch records stay frozen by the
 * hardware, as for a direct one, so the guest need not turn them on again.
 */
static noinline bool inject_in_place(struct kvm_vcpu *vcpu)
{
	struct vcpu_vmx *vmx = to_vmx(vcpu);

	/* An injection would not wake a guest that has halted in hardware. */
	if (vmx->vpmu.mode == KVM_VPMU_MODE_MEDIATED || vmx_get_intr_info(vcpu) != NMI_INTR_INFO ||
	    vmx->idt_vectoring_info & VECTORING_INFO_VALID_MASK || vmx->rmode.vm86_active ||
	    kvm_hlt_in_guest(vcpu->kvm) || vmcs_read32(GUEST_INTERRUPTIBILITY_INFO) ||
	    !vpmu_take_lone_pmi(vcpu))
		return false;

	trace_kvm_exit(vcpu, KVM_ISA_VMX);
	++vcpu->stat.nmi_injections;
	vmx->loaded_vmcs->nmi_known_unmasked = false;
	vmcs_write32(VM_ENTRY_INTR_INFO_FIELD, NMI_INTR_INFO);
	resume(vcpu);
	return true;
}

/* Serves the exit that ends each PMI. */
static noinline bool rearm_in_place(struct kvm_vcpu *vcpu)
{
	u32 interruptibility = vmcs_read32(GUEST_INTERRUPTIBILITY_INFO);
	unsigned long rip = vmcs_readl(GUEST_RIP);
	u64 lvtpc = kvm_read_edx_eax(vcpu);

	if ((u32)rip >= U32_MAX - WRMSR_LENGTH ||
	    vmcs_read32(VM_EXIT_INSTRUCTION_LEN) != WRMSR_LENGTH ||
	    !is_plain_step(vcpu, interruptibility) ||
	    !vpmu_rearm_lvtpc(vcpu, lvtpc, interruptibility & GUEST_INTR_STATE_NMI))
		return false;

	trace_kvm_exit(vcpu, KVM_ISA_VMX);
	trace_kvm_msr_write(X2APIC_MSR(APIC_LVTPC), lvtpc);
	resume_at(vcpu, rip + WRMSR_LENGTH);
	return true;
}

/* Both ways are out of line, so that other exits need not save the registers that they use. */
static __always_inline bool serve_pmi_in_place(struct kvm_vcpu *vcpu)
{
	switch (vpmu_vmx_exit_reason(vcpu).full) {
	case EXIT_REASON_MSR_WRITE:
		return vpmu_read_ecx(vcpu) == X2APIC_MSR(APIC_LVTPC) && rearm_in_place(vcpu);
	case EXIT_REASON_EXCEPTION_NMI:
		return inject_in_place(vcpu);
	default:
		return false;
	}
}

static __always_inline bool after_exit(struct kvm_vcpu *vcpu, bool traced, bool arch_lbr)
{
	struct vpmu_vmx *intel = to_vpmu_vmx(vcpu);
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);
	struct kvm_pmu *pmu = vcpu_to_pmu(vcpu);

	if (!vpmu->loaded)
		return traced && vpmu_write_cr3_in_place(vcpu);

	/* The hardware took the bits of hidden counters, which KVM calls reserved. */
	pmu->global_ctrl = intel->exit_store.value & ~pmu->global_ctrl_rsvd;
	if (traced && vpmu_write_cr3_in_place(vcpu))
		return true;
	if (serve_pmi_in_place(vcpu)) {
		if (traced)
			vpmu_trace_enter(vcpu, &vpmu->trace, vcpu->arch.cr3);
		return true;
	}

	if (arch_lbr)
		vpmu_arch_lbr_after_exit(vcpu);
	if (vpmu->direct) {
		vpmu->nmi_history.blocks_nmis = !to_vmx(vcpu)->fail && guest_blocks_nmis();
		if (unlikely(vpmu->nmi_history.blocks_nmis))
			vpmu_unblock_nmis();
	}
	if (unlikely(vpmu->domain_scope))
		vpmu_domain_after_exit(vcpu);
	return false;
}

static noinline bool after_slow_exit(struct kvm_vcpu *vcpu)
{
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);

	if (vpmu->traced) {
		vpmu_trace_exit(&vpmu->trace);
		/* KVM trusts its copy of CR3, and has not seen the writes of a CR3 target. */
		if (to_vpmu_vmx(vcpu)->roots_are_paired)
			vcpu->arch.cr3 = vmcs_readl(GUEST_CR3);
	}
	return after_exit(vcpu, vpmu->traced, has_arch_lbr_loaded(vpmu));
}

/* Returns true if the exit is dealt with, and the guest is to be entered at once. */
bool vpmu_after_exit(struct kvm_vcpu *vcpu)
{
	if (unlikely(has_trace_or_records(to_vpmu(vcpu))))
		return after_slow_exit(vcpu);
	return after_exit(vcpu, false, false);
}
