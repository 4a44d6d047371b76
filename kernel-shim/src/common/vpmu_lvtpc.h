/* SPDX-License-Identifier: GPL-2.0 */
/*
 * PMU passthrough: the state of LVTPC, and the steps that entries and exits inline.
 *
 * While a guest's PMU is loaded the hardware's LVTPC is in NMI mode, and the
 * guest controls only its mask.  Intel's local APIC sets that mask when it delivers
 * a PMI, so each arming yields at most one.  AMD's does not, and stays armed.
 *
 * A PMI reaches the guest by one of three routes: directly, if NMI exiting is off;
 * by an NMI exit; or, if it skids past an exit, through the host's NMI handlers.
 *
 * The decisions are tables in vpmu_rules.h.  The shim gathers facts and acts.
 */
#ifndef __KVM_X86_VPMU_LVTPC_H
#define __KVM_X86_VPMU_LVTPC_H

#include <linux/delay.h>

#include <asm/apic.h>
#include <asm/tsc.h>

#include "x86.h"
#include "cpuid.h"
#include "lapic.h"
#include "smm.h"
#include "vpmu.h"

/* These are longer than an NMI takes to arrive, and short enough to spin for. */
#define USUAL_SKID_US		1
#define MAX_SKID_US		20
#define MAX_SELF_NMI_US		1000

#define VPMU_NMI_HANDLER_NAME	"kvm-vpmu"

/* What it means if the armed LVTPC turns up masked. */
enum pmi_path {
	/* No entry has been direct since the arming, so the NMI comes to the host. */
	PMI_TO_HOST,
	/* The guest has had the NMI, or it is still on its way to the host. */
	PMI_UNKNOWN,
	/* The NMI is not on its way: the guest has had it, or is holding it back. */
	PMI_TO_GUEST,
};

struct vpmu_cpu {
	/* The vCPU that LVTPC is unmasked for, until its PMI is accounted for. */
	struct kvm_vcpu *armed;
	u8 pmi_path;
	u32 host_lvtpc;
	/* Set by the handler at each NMI. */
	bool nmi_seen;
	/* An NMI does not say who sent it, so these two hold for every NMI meanwhile. */
	bool replaying;
	bool unblocking;
	/* The vCPU that left with LVTPC armed, and the TSC when it did. */
	struct kvm_vcpu *departed;
	u64 departed_at;
	/* On AMD: overflows that the shim's own NMI cannot be for, and the TSC after a probe. */
	u8 old_overflows;
	u64 own_nmi_at;
	/* On AMD: the NMI in progress must not pass for an unknown one. */
	bool excuses_nmi;
	struct hrtimer replay_timer;
	bool replay_due;
};

DECLARE_PER_CPU(struct vpmu_cpu, vpmu_cpu);

void vpmu_notice_direct_pmi(void);
void vpmu_arm_lvtpc(struct kvm_vcpu *vcpu);
void vpmu_disarm_lvtpc(void);

/* The static calls behind apic_read() and apic_write() are not exported. */
static __always_inline u32 read_lvt(u32 reg)
{
	return likely(x2apic_mode) ? vpmu_rdmsr_untraced(APIC_BASE_MSR + (reg >> 4)) :
				     apic->read(reg);
}

static __always_inline void write_lvtpc(u32 lvtpc)
{
	if (likely(x2apic_mode))
		vpmu_wrmsr_untraced(VPMU_MSR_LVTPC, lvtpc);
	else
		apic->write(APIC_LVTPC, lvtpc);
}

static __always_inline bool lvt_masked(u32 reg)
{
	return read_lvt(reg) & APIC_LVT_MASKED;
}

/* The local APIC has delivered the PMI that LVTPC was armed for. */
static __always_inline bool lvtpc_has_fired(void)
{
	return this_cpu_read(vpmu_cpu.armed) && lvt_masked(APIC_LVTPC);
}

static inline void restore_host_lvtpc(void)
{
	write_lvtpc(this_cpu_read(vpmu_cpu.host_lvtpc));
}

static inline bool guest_left_within(u64 us)
{
	return this_cpu_read(vpmu_cpu.departed) &&
	       (rdtsc() - this_cpu_read(vpmu_cpu.departed_at)) * USEC_PER_MSEC < us * tsc_khz;
}

/* Called in the NMI of a PMI. */
static __always_inline void request_pmi(struct kvm_vcpu *vcpu)
{
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);

	kvm_make_request(KVM_REQ_PMI, vcpu);
	if (kvm_handling_nmi_from_guest(vcpu)) {
		vpmu->stats.pmis_trapped++;
		return;
	}

	/*
	 * The vCPU may be past its last look at requests, on its way into the
	 * guest or to sleep.  The irq_work's self-IPI undoes the one, and its
	 * callback the other.
	 */
	vpmu->stats.pmis_reinjected++;
	irq_work_queue(&vpmu->kick);
}

static inline void forget_own_nmi(void)
{
	this_cpu_write(vpmu_cpu.replaying, false);
	this_cpu_write(vpmu_cpu.old_overflows, 0);
}

static inline bool await_nmi(unsigned int us)
{
	u64 start = rdtsc(), patience = (u64)us * tsc_khz / USEC_PER_MSEC;

	while (!this_cpu_read(vpmu_cpu.nmi_seen) && rdtsc() - start < patience)
		cpu_relax();
	return this_cpu_read(vpmu_cpu.nmi_seen);
}

/*
 * Following the guest's LVTPC here covers every way in which it can change:
 * a write, an injected PMI, INIT, and the disabling of the APIC.
 */
static __always_inline u32 mirror_lvtpc(struct kvm_vcpu *vcpu)
{
	u32 guest_lvtpc = kvm_lapic_get_reg(vcpu->arch.apic, APIC_LVTPC);
	bool unmasked = !(guest_lvtpc & APIC_LVT_MASKED) &&
			(vcpu->arch.apic_base & MSR_IA32_APICBASE_ENABLE);
	/* Read first: an NMI clears it and sets @pmi_in_service, in one step. */
	bool armed = this_cpu_read(vpmu_cpu.armed);

	if (armed && !unmasked)
		vpmu_disarm_lvtpc();
	else if (!armed && unmasked && !READ_ONCE(to_vpmu(vcpu)->pmi_in_service))
		vpmu_arm_lvtpc(vcpu);

	return guest_lvtpc;
}

/*
 * Comes before each entry with the guest's registers loaded.  If it returns true,
 * the vendor lets NMIs into the guest.
 */
static __always_inline bool vpmu_prepare_direct_entry(struct kvm_vcpu *vcpu, bool awaits_nmi_window)
{
	u32 guest_lvtpc = mirror_lvtpc(vcpu);
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);
	u32 facts;
	u8 veto;

	if (vpmu->mode < KVM_VPMU_MODE_DIRECT)
		return false;

	/* This veto comes before all others, so a guest that only counts needs no more facts. */
	if (!vpmu->may_interrupt || !this_cpu_read(vpmu_cpu.armed)) {
		vpmu->stats.vetoes[VPMU_VETO_PMI_NOT_ARMED]++;
		return false;
	}

	facts = VPMU_ENTRY_PMI_ARMED | vpmu->lint1_fact;
	if ((guest_lvtpc & APIC_MODE_MASK) == APIC_DM_NMI)
		facts |= VPMU_ENTRY_LVTPC_IN_NMI_MODE;
	if (unlikely(vcpu->arch.nmi_pending || vcpu->arch.nmi_injected || awaits_nmi_window))
		facts |= VPMU_ENTRY_NMI_PENDING;
	if (is_smm(vcpu))
		facts |= VPMU_ENTRY_IN_SMM;
	if (READ_ONCE(vpmu_vendor.params->ignore_lint1))
		facts |= VPMU_ENTRY_LINT1_WAIVED;

	veto = vpmu_entry_vetoes[facts];
	if (unlikely(veto != VPMU_GO_DIRECT)) {
		vpmu->stats.vetoes[veto]++;
		return false;
	}

	vpmu->direct = true;
	this_cpu_write(vpmu_cpu.pmi_path, PMI_UNKNOWN);
	if (unlikely(!this_cpu_read(vpmu_cpu.replay_due)))
		vpmu_schedule_replay(vcpu);
	return true;
}

/*
 * Carries out a write to LVTPC that only unmasks it, if the controls of the last
 * entry still fit afterwards.
 */
static __always_inline bool vpmu_rearm_lvtpc(struct kvm_vcpu *vcpu, u64 lvtpc, bool blocks_nmis)
{
	struct kvm_lapic *local_apic = vcpu->arch.apic;
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);
	u32 *guest_lvtpc = local_apic->regs + APIC_LVTPC;
	bool wants_direct = vpmu->mode >= KVM_VPMU_MODE_DIRECT;

	if (lvtpc != (*guest_lvtpc & ~APIC_LVT_MASKED) || !apic_x2apic_mode(local_apic) ||
	    !local_apic->sw_enabled || vpmu->direct != wants_direct)
		return false;

	/* That blocking lasts into the next entry, so the arming can stay as it is. */
	if (wants_direct && blocks_nmis && this_cpu_read(vpmu_cpu.armed)) {
		if (lvt_masked(APIC_LVTPC)) {
			vpmu->stats.pmis_direct++;
			write_lvtpc(APIC_DM_NMI);
		}
		return true;
	}

	vpmu_notice_direct_pmi();
	*guest_lvtpc = lvtpc;
	WRITE_ONCE(vpmu->pmi_in_service, false);
	mirror_lvtpc(vcpu);
	if (wants_direct)
		this_cpu_write(vpmu_cpu.pmi_path, PMI_UNKNOWN);
	return true;
}

/*
 * Takes the PMI that the NMI handler has just asked for, if that is all there is to
 * do and it is to be an NMI.  The vendor then injects that.
 */
static __always_inline bool vpmu_take_lone_pmi(struct kvm_vcpu *vcpu)
{
	u32 *guest_lvtpc = vcpu->arch.apic->regs + APIC_LVTPC;

	if (READ_ONCE(vcpu->requests) != BIT_ULL(KVM_REQ_PMI & KVM_REQUEST_MASK) ||
	    (*guest_lvtpc & (APIC_MODE_MASK | APIC_LVT_MASKED)) != APIC_DM_NMI ||
	    vcpu->arch.nmi_pending || vcpu->guest_debug || is_smm(vcpu))
		return false;

	kvm_clear_request(KVM_REQ_PMI, vcpu);
	if (guest_cpuid_is_intel_compatible(vcpu))
		*guest_lvtpc |= APIC_LVT_MASKED;
	return true;
}

#endif /* __KVM_X86_VPMU_LVTPC_H */
