// SPDX-License-Identifier: GPL-2.0
/* PMU passthrough: LVTPC, and the PMI that it is armed for. */
#include <linux/delay.h>

#include "vpmu_lvtpc.h"

/*
 * The time that an NMI takes from the local APIC to its own core.  A guest whose
 * PMI handler faults, as in walking a user stack, has unblocked NMIs and so pays
 * this for each sample.
 */
#define MASK_TO_NMI_NS		100

DEFINE_PER_CPU(struct vpmu_cpu, vpmu_cpu);
EXPORT_PER_CPU_SYMBOL_GPL(vpmu_cpu);

static void set_lvtpc_mask(bool masked)
{
	write_lvtpc(APIC_DM_NMI | (masked ? APIC_LVT_MASKED : 0));
}

/*
 * Accounts for a PMI that went straight into the guest.  LVTPC may read as masked
 * before its NMI is taken, so that one gets the time to reach the handler first.
 */
void vpmu_notice_direct_pmi(void)
{
	u8 path = this_cpu_read(vpmu_cpu.pmi_path);
	struct kvm_vcpu *vcpu;

	if (!lvtpc_has_fired())
		return;

	if (unlikely(path != PMI_TO_GUEST)) {
		ndelay(MASK_TO_NMI_NS);
		if (path == PMI_TO_HOST)
			return;
	}

	vcpu = this_cpu_xchg(vpmu_cpu.armed, NULL);
	if (vcpu) {
		to_vpmu(vcpu)->pmi_in_service = true;
		to_vpmu(vcpu)->stats.pmis_direct++;
	}
}
EXPORT_SYMBOL_FOR_KVM_INTERNAL(vpmu_notice_direct_pmi);

void vpmu_arm_lvtpc(struct kvm_vcpu *vcpu)
{
	this_cpu_write(vpmu_cpu.pmi_path, PMI_TO_HOST);

	/* This comes before the unmasking, or a PMI could come that nobody claims. */
	this_cpu_write(vpmu_cpu.armed, vcpu);
	set_lvtpc_mask(false);

	/* An NMI between the two passed for a PMI, and took the arming with it. */
	if (unlikely(!this_cpu_read(vpmu_cpu.armed)))
		set_lvtpc_mask(true);
}
EXPORT_SYMBOL_FOR_KVM_INTERNAL(vpmu_arm_lvtpc);

void vpmu_disarm_lvtpc(void)
{
	vpmu_notice_direct_pmi();
	if (!this_cpu_read(vpmu_cpu.armed))
		return;

	/* A PMI that beat the mask must arrive while it can be claimed. */
	set_lvtpc_mask(true);
	ndelay(MASK_TO_NMI_NS);
	this_cpu_write(vpmu_cpu.armed, NULL);
}
EXPORT_SYMBOL_FOR_KVM_INTERNAL(vpmu_disarm_lvtpc);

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
		vpmu_notice_direct_pmi();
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
EXPORT_SYMBOL_FOR_KVM_INTERNAL(vpmu_raise_emulated_pmi);

/* Masks LVTPC, and returns what the host is to find there afterwards. */
static u32 take_lvtpc(void)
{
	u32 host_lvtpc = APIC_DM_NMI;

	/* This also keeps perf's handler from taking the guest's overflows for its own. */
	if (VPMU_HAS_GUEST_CONTEXT) {
		perf_load_guest_lvtpc(APIC_LVT_MASKED);
	} else {
		host_lvtpc = read_lvt(APIC_LVTPC);
		set_lvtpc_mask(true);
	}
	return host_lvtpc;
}

void vpmu_lvtpc_load(struct kvm_vcpu *vcpu)
{
	struct kvm_vcpu *departed = this_cpu_read(vpmu_cpu.departed);
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);

	/* Another guest's PMI must land before LVTPC is armed for this one. */
	while (departed != vcpu && guest_left_within(USUAL_SKID_US))
		cpu_relax();

	this_cpu_write(vpmu_cpu.host_lvtpc, take_lvtpc());
	if (vpmu->mode >= KVM_VPMU_MODE_DIRECT)
		vpmu->lint1_fact = lvt_masked(APIC_LVT1) ? 0 : VPMU_ENTRY_LINT1_UNMASKED;

	/* If the PMI has come meanwhile, its handler may have undone the mask. */
	if (departed && !this_cpu_xchg(vpmu_cpu.departed, NULL))
		set_lvtpc_mask(true);
}
EXPORT_SYMBOL_FOR_KVM_INTERNAL(vpmu_lvtpc_load);

/*
 * A counter that overflowed just before the exit may not have interrupted yet.
 * Masking would drop that PMI, and handing LVTPC back would give it to the host.
 */
void vpmu_await_skidding_pmi(struct kvm_vcpu *vcpu)
{
	int left = vpmu_call(overflow_is_pending)(vcpu) ? MAX_SKID_US : 0;

	while (left-- && this_cpu_read(vpmu_cpu.armed) && !READ_ONCE(to_vpmu(vcpu)->pmi_was_taken))
		udelay(1);
}
EXPORT_SYMBOL_FOR_KVM_INTERNAL(vpmu_await_skidding_pmi);

/* LVTPC stays armed until it is handed back, for the NMI of a PMI that beat the mask. */
void vpmu_lvtpc_put(struct kvm_vcpu *vcpu)
{
	vpmu_notice_direct_pmi();
	if (!this_cpu_read(vpmu_cpu.armed))
		return;

	vpmu_await_skidding_pmi(vcpu);
	set_lvtpc_mask(true);
}
EXPORT_SYMBOL_FOR_KVM_INTERNAL(vpmu_lvtpc_put);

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
	if (this_cpu_xchg(vpmu_cpu.armed, NULL)) {
		this_cpu_write(vpmu_cpu.departed_at, rdtsc());
		this_cpu_write(vpmu_cpu.departed, vcpu);
	}

	if (VPMU_HAS_GUEST_CONTEXT)
		perf_put_guest_lvtpc();
	else
		restore_host_lvtpc();
}
EXPORT_SYMBOL_FOR_KVM_INTERNAL(vpmu_hand_back_lvtpc);
