// SPDX-License-Identifier: GPL-2.0
/*
 * PMU passthrough: LVTPC, and who gets each NMI.
 *
 * While a guest's PMU is loaded the hardware's LVTPC is in NMI mode, and the
 * guest controls only its mask.  The local APIC sets that mask when it delivers
 * a PMI, so each arming yields at most one.  It reaches the guest by one of
 * three routes: directly, if NMI exiting is off; by an NMI exit; or, if it skids
 * past an exit, through the host's NMI handlers.
 *
 * The decisions are tables in vpmu_rules.h.  This file gathers facts and acts.
 */
#include <linux/delay.h>
#include <linux/moduleparam.h>
#include <linux/sched/clock.h>

#include <asm/apic.h>
#include <asm/nmi.h>
#include <asm/sync_core.h>

#include "x86.h"
#include "lapic.h"
#include "pmu.h"
#include "smm.h"
#include "vmx.h"

#define NMI_CONTROLS		(PIN_BASED_NMI_EXITING | PIN_BASED_VIRTUAL_NMIS)
#define NMI_HANDLER_NAME	"kvm-vpmu"

/* Longer than an NMI takes to arrive, and short enough to spin for. */
#define USUAL_SKID_US		1
#define MAX_SKID_US		20
#define MAX_SELF_NMI_US		1000

/*
 * From the local APIC to its own core.  A guest whose PMI handler faults, as in
 * walking a user stack, has unblocked NMIs and so pays this for each sample.
 */
#define MASK_TO_NMI_NS		100

static bool __read_mostly ignore_lint1;
module_param_named(vpmu_ignore_lint1, ignore_lint1, bool, 0644);
MODULE_PARM_DESC(vpmu_ignore_lint1, "Deliver PMIs directly even where LINT1's NMIs may be lost");

/* What it means if the armed LVTPC turns up masked. */
enum pmi_path {
	/* No entry has been direct since the arming, so the NMI comes to the host. */
	PMI_TO_HOST,
	/* The guest has had the NMI, or it is still on its way to the host. */
	PMI_UNKNOWN,
	/* The NMI is not on its way: the guest has had it, or is holding it back. */
	PMI_TO_GUEST,
};

struct nmi_state {
	/* The vCPU that LVTPC is unmasked for, until its PMI is accounted for. */
	struct kvm_vcpu *armed;
	u8 pmi_path;
	u32 host_lvtpc;
	/* Set by the handler at each NMI. */
	bool nmi_seen;
	/* An NMI does not say who sent it, so these two hold for every NMI meanwhile. */
	bool replaying;
	bool unblocking;
	/* Who left with LVTPC armed, and when. */
	struct kvm_vcpu *departed;
	u64 departed_at;
};

static DEFINE_PER_CPU(struct nmi_state, nmi_state);

/* The static calls behind apic_read() and apic_write() are not exported. */
static bool lvt_masked(u32 reg)
{
	return apic->read(reg) & APIC_LVT_MASKED;
}

/* The local APIC has delivered the PMI that LVTPC was armed for. */
static __always_inline bool lvtpc_has_fired(void)
{
	return this_cpu_read(nmi_state.armed) && lvt_masked(APIC_LVTPC);
}

static void set_lvtpc_mask(bool masked)
{
	apic->write(APIC_LVTPC, APIC_DM_NMI | (masked ? APIC_LVT_MASKED : 0));
}

static void restore_host_lvtpc(void)
{
	apic->write(APIC_LVTPC, this_cpu_read(nmi_state.host_lvtpc));
}

static void kick_vcpu(struct irq_work *work)
{
	kvm_vcpu_kick(&container_of(work, struct vcpu_vmx, vpmu.kick)->vcpu);
}

static void forward_pmi(struct kvm_vcpu *vcpu)
{
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);

	this_cpu_write(nmi_state.armed, NULL);
	WRITE_ONCE(vpmu->pmi_in_service, true);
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

static bool guest_left_within(u64 us)
{
	return this_cpu_read(nmi_state.departed) &&
	       local_clock() - this_cpu_read(nmi_state.departed_at) < us * NSEC_PER_USEC;
}

/* The other bits of GLOBAL_STATUS bring no PMI, and some stand for long. */
static bool overflow_is_pending(struct kvm_vcpu *vcpu)
{
	u64 status, interrupting = to_vpmu(vcpu)->interrupting;

	if (to_vpmu(vcpu)->loaded & VPMU_SELECTORS)
		interrupting = ~vcpu_to_pmu(vcpu)->global_ctrl_rsvd;

	rdmsrl(MSR_CORE_PERF_GLOBAL_STATUS, status);
	return status & interrupting;
}

static int vpmu_handle_nmi(unsigned int type, struct pt_regs *regs)
{
	struct kvm_vcpu *vcpu = this_cpu_read(nmi_state.armed);
	u32 facts = 0;
	u8 route;

	if (vcpu)
		facts |= VPMU_NMI_GUEST_ARMED_LVTPC;
	if (lvt_masked(APIC_LVTPC))
		facts |= VPMU_NMI_LVTPC_MASKED;
	if (this_cpu_read(nmi_state.replaying))
		facts |= VPMU_NMI_REPLAY_SENT;
	if (guest_left_within(MAX_SKID_US))
		facts |= VPMU_NMI_GUEST_JUST_LEFT;
	if (this_cpu_read(nmi_state.unblocking)) {
		facts |= VPMU_NMI_HELD_BACK_BY_GUEST;
		if (vcpu && overflow_is_pending(vcpu))
			facts |= VPMU_NMI_OVERFLOW_PENDING;
	}
	this_cpu_write(nmi_state.nmi_seen, true);

	route = vpmu_nmi_routes[facts];
	if (route & VPMU_ROUTE_INJECT_NMI) {
		atomic_inc(&vcpu->arch.nmi_queued);
		kvm_make_request(KVM_REQ_NMI, vcpu);
	}
	if (route & VPMU_ROUTE_INJECT_PMI)
		forward_pmi(vcpu);
	if (route & VPMU_ROUTE_RESTORE_LVTPC) {
		this_cpu_write(nmi_state.departed, NULL);
		restore_host_lvtpc();
	}
	return route & VPMU_ROUTE_CLAIM ? NMI_HANDLED : NMI_DONE;
}

/*
 * Accounts for a PMI that went straight into the guest.  LVTPC may read as masked
 * before its NMI is taken, so that one gets the time to reach the handler first.
 */
static void notice_direct_pmi(void)
{
	u8 path = this_cpu_read(nmi_state.pmi_path);
	struct kvm_vcpu *vcpu;

	if (!lvtpc_has_fired())
		return;

	if (unlikely(path != PMI_TO_GUEST)) {
		ndelay(MASK_TO_NMI_NS);
		if (path == PMI_TO_HOST)
			return;
	}

	vcpu = this_cpu_xchg(nmi_state.armed, NULL);
	if (vcpu) {
		to_vpmu(vcpu)->pmi_in_service = true;
		to_vpmu(vcpu)->stats.pmis_direct++;
	}
}

static void arm_lvtpc(struct kvm_vcpu *vcpu)
{
	this_cpu_write(nmi_state.pmi_path, PMI_TO_HOST);

	/* Before the unmasking, or a PMI could come that nobody claims. */
	this_cpu_write(nmi_state.armed, vcpu);
	set_lvtpc_mask(false);

	/* An NMI between the two passed for a PMI, and took the arming with it. */
	if (unlikely(!this_cpu_read(nmi_state.armed)))
		set_lvtpc_mask(true);
}

static void disarm_lvtpc(void)
{
	notice_direct_pmi();
	if (!this_cpu_read(nmi_state.armed))
		return;

	/* A PMI that beat the mask must arrive while it can be claimed. */
	set_lvtpc_mask(true);
	ndelay(MASK_TO_NMI_NS);
	this_cpu_write(nmi_state.armed, NULL);
}

/*
 * The guest's LVTPC does not show the mask of a direct PMI, so a write counts
 * even if it changes nothing.  The next entry passes it on to the hardware.
 */
void vpmu_lvtpc_written(struct kvm_vcpu *vcpu)
{
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);

	if (!vpmu->mode)
		return;

	guard(irqsave)();
	if (vpmu->loaded)
		notice_direct_pmi();
	WRITE_ONCE(vpmu->pmi_in_service, false);
}

bool vpmu_pmi_in_service(struct kvm_vcpu *vcpu)
{
	lockdep_assert_irqs_disabled();

	if (to_vpmu(vcpu)->loaded && lvtpc_has_fired())
		return true;
	return READ_ONCE(to_vpmu(vcpu)->pmi_in_service);
}

void vpmu_raise_emulated_pmi(struct kvm_vcpu *vcpu)
{
	if (vpmu_pmi_in_service(vcpu))
		return;

	to_vpmu(vcpu)->stats.pmis_emulated++;
	kvm_make_request(KVM_REQ_PMI, vcpu);
}

void vpmu_nmi_load(struct kvm_vcpu *vcpu)
{
	struct kvm_vcpu *departed = this_cpu_read(nmi_state.departed);

	/* Another guest's PMI must land before LVTPC is armed for this one. */
	while (departed != vcpu && guest_left_within(USUAL_SKID_US))
		cpu_relax();

	this_cpu_write(nmi_state.host_lvtpc, apic->read(APIC_LVTPC));
	set_lvtpc_mask(true);
	to_vpmu(vcpu)->lint1_fact = lvt_masked(APIC_LVT1) ? 0 : VPMU_ENTRY_LINT1_UNMASKED;

	/* If the PMI has come meanwhile, its handler may have undone the mask. */
	if (departed && !this_cpu_xchg(nmi_state.departed, NULL))
		set_lvtpc_mask(true);
}

/*
 * A counter that overflowed just before the exit may not have interrupted yet.
 * Masking would drop that PMI, and handing LVTPC back would give it to the host.
 */
static void await_skidding_pmi(struct kvm_vcpu *vcpu)
{
	int left = overflow_is_pending(vcpu) ? MAX_SKID_US : 0;

	while (left-- && this_cpu_read(nmi_state.armed))
		udelay(1);
}

/* LVTPC stays armed until it is handed back, for the NMI of a PMI that beat the mask. */
void vpmu_nmi_put(struct kvm_vcpu *vcpu)
{
	notice_direct_pmi();
	if (!this_cpu_read(nmi_state.armed))
		return;

	await_skidding_pmi(vcpu);
	set_lvtpc_mask(true);
}

/*
 * Comes after the guest's overflows are cleared, as unmasking LVTPC over one can
 * raise a PMI.
 *
 * A PMI may be on its way with no overflow to show for it, if the guest cleared
 * the bit in time.  That one is of no use to anybody, so it is not waited for,
 * but only kept from passing for an unknown NMI.
 */
void vpmu_hand_back_lvtpc(struct kvm_vcpu *vcpu)
{
	if (this_cpu_xchg(nmi_state.armed, NULL)) {
		this_cpu_write(nmi_state.departed_at, local_clock());
		this_cpu_write(nmi_state.departed, vcpu);
	}
	restore_host_lvtpc();
}

/* Has this CPU take an NMI, in the host, before this returns. */
void vpmu_send_replay(void)
{
	int waited = 0;

	lockdep_assert_irqs_disabled();

	/* Or a PMI that the guest is still handling would be raised again. */
	notice_direct_pmi();

	this_cpu_write(nmi_state.replaying, true);
	this_cpu_write(nmi_state.nmi_seen, false);
	apic->send_IPI_mask(cpumask_of(smp_processor_id()), NMI_VECTOR);

	/* It must arrive before the next entry, or the guest gets this one too. */
	while (!this_cpu_read(nmi_state.nmi_seen) && waited++ < MAX_SELF_NMI_US)
		udelay(1);

	/* The NMI that came may have been another, with ours just behind it. */
	udelay(USUAL_SKID_US);
	this_cpu_write(nmi_state.replaying, false);
}

static bool may_go_direct(struct kvm_vcpu *vcpu, u32 guest_lvtpc)
{
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);
	u32 facts = vpmu->lint1_fact;
	u8 veto;

	/* What the guest can change without an exit has no say, and GLOBAL_CTRL is such. */
	if ((vpmu->interrupting || vpmu->unfiltered) && this_cpu_read(nmi_state.armed))
		facts |= VPMU_ENTRY_PMI_ARMED;
	if ((guest_lvtpc & APIC_MODE_MASK) == APIC_DM_NMI)
		facts |= VPMU_ENTRY_LVTPC_IN_NMI_MODE;
	if (unlikely(vcpu->arch.nmi_pending || vcpu->arch.nmi_injected ||
		     exec_controls_get(to_vmx(vcpu)) & CPU_BASED_NMI_WINDOW_EXITING))
		facts |= VPMU_ENTRY_NMI_PENDING;
	if (unlikely(is_smm(vcpu)))
		facts |= VPMU_ENTRY_IN_SMM;
	if (READ_ONCE(ignore_lint1))
		facts |= VPMU_ENTRY_LINT1_WAIVED;

	veto = vpmu_entry_vetoes[facts];
	if (likely(veto == VPMU_GO_DIRECT))
		return true;

	vpmu->stats.vetoes[veto]++;
	return false;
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
	bool armed = this_cpu_read(nmi_state.armed);

	if (armed && !unmasked)
		disarm_lvtpc();
	else if (!armed && unmasked && !READ_ONCE(to_vpmu(vcpu)->pmi_in_service))
		arm_lvtpc(vcpu);

	return guest_lvtpc;
}

/* For counters that are about to run in the host. */
void vpmu_nmi_resume(struct kvm_vcpu *vcpu)
{
	mirror_lvtpc(vcpu);
}

/*
 * A trusted guest rearms the real LVTPC itself.  If an exit finds that masked,
 * entries are not direct until its next write, which then traps.
 */
static __always_inline void expose_lvtpc(struct kvm_vcpu *vcpu, bool expose)
{
	unsigned long *bitmap = to_vmx(vcpu)->vmcs01.msr_bitmap;

	if (expose && vpmu_hardware.x2apic && vcpu->arch.apic_base & X2APIC_ENABLE)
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

/* Runs before each entry with the guest's registers loaded. */
void vpmu_nmi_before_entry(struct kvm_vcpu *vcpu)
{
	struct vcpu_vmx *vmx = to_vmx(vcpu);
	struct vpmu_vcpu *vpmu = &vmx->vpmu;
	u32 guest_lvtpc = mirror_lvtpc(vcpu);

	if (vpmu->mode < KVM_VPMU_MODE_DIRECT || !may_go_direct(vcpu, guest_lvtpc)) {
		if (unlikely(vpmu->direct))
			vpmu_trap_nmis(vcpu);
		return;
	}

	/* Every time, as a change of APICv state or of the APIC's mode puts these back. */
	pin_controls_clearbit(vmx, NMI_CONTROLS);
	if (vpmu->mode == KVM_VPMU_MODE_TRUSTED)
		expose_lvtpc(vcpu, true);

	/* The guest can now come to block NMIs without KVM injecting one. */
	vmx->loaded_vmcs->nmi_known_unmasked = false;
	vpmu->direct = true;
	this_cpu_write(nmi_state.pmi_path, PMI_UNKNOWN);
	if (unlikely(!this_cpu_read(vpmu_replays.due)))
		vpmu_schedule_replay(vcpu);
}

/*
 * Carries out a write to LVTPC that only unmasks it, if the controls of the last
 * entry still fit afterwards.
 */
bool vpmu_nmi_rearm(struct kvm_vcpu *vcpu, u64 lvtpc)
{
	struct kvm_lapic *local_apic = vcpu->arch.apic;
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);
	u32 *guest_lvtpc = local_apic->regs + APIC_LVTPC;
	bool wants_direct = vpmu->mode >= KVM_VPMU_MODE_DIRECT;

	if (lvtpc != (*guest_lvtpc & ~APIC_LVT_MASKED) || !apic_x2apic_mode(local_apic) ||
	    !local_apic->sw_enabled || vpmu->direct != wants_direct)
		return false;

	/* That blocking lasts into the next entry, so no NMI can reach the host. */
	if (wants_direct && vpmu_guest_blocks_nmis())
		this_cpu_write(nmi_state.pmi_path, PMI_TO_GUEST);

	notice_direct_pmi();
	*guest_lvtpc = lvtpc;
	WRITE_ONCE(vpmu->pmi_in_service, false);
	mirror_lvtpc(vcpu);
	if (wants_direct)
		this_cpu_write(nmi_state.pmi_path, PMI_UNKNOWN);
	return true;
}

/*
 * Without virtual NMIs, a guest in its NMI handler blocks real ones, and that
 * outlives the exit.  The VMCS remembers it for the next entry.
 */
void vpmu_unblock_nmis(void)
{
	/* An NMI that is on its way now arrives long before anything relies on this. */
	if (lvtpc_has_fired())
		this_cpu_write(nmi_state.pmi_path, PMI_TO_GUEST);

	this_cpu_write(nmi_state.unblocking, true);
	iret_to_self();
	this_cpu_write(nmi_state.unblocking, false);
}

/*
 * User space is about to read the local APIC or the pending events.  A PMI that
 * is on its way or in service must show in those, or a snapshot would lose it.
 */
void vpmu_settle_pmi(struct kvm_vcpu *vcpu)
{
	vpmu_put(vcpu);

	if (kvm_check_request(KVM_REQ_PMI, vcpu))
		kvm_pmu_deliver_pmi(vcpu);
	if (to_vpmu(vcpu)->pmi_in_service)
		*(u32 *)(vcpu->arch.apic->regs + APIC_LVTPC) |= APIC_LVT_MASKED;
}

void vpmu_nmi_vcpu_init(struct kvm_vcpu *vcpu)
{
	to_vpmu(vcpu)->kick = IRQ_WORK_INIT_HARD(kick_vcpu);
}

int vpmu_nmi_start(void)
{
	/* First, as perf's handler unmasks LVTPC whatever the NMI was for. */
	return register_nmi_handler(NMI_LOCAL, vpmu_handle_nmi, NMI_FLAG_FIRST, NMI_HANDLER_NAME);
}

void vpmu_nmi_stop(void)
{
	unregister_nmi_handler(NMI_LOCAL, NMI_HANDLER_NAME);
}
