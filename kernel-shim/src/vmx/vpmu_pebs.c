// SPDX-License-Identifier: GPL-2.0
/*
 * PMU passthrough: PEBS, with adaptive records.
 *
 * DS_AREA is a linear address, so a record that was written in root mode would go
 * wherever the guest pleased in the host.  The guest's DS_AREA and PEBS_ENABLE are
 * therefore never in the hardware while the host runs: the VM entry itself loads
 * them, and the exit itself turns PEBS off and puts the host's DS_AREA back.  A
 * counter that is armed stays so through GLOBAL_STATUS.
 *
 * All three registers trap, and KVM's own PEBS, which goes through perf, sees
 * nothing of them.
 */
#include "x86.h"
#include "pmu.h"
#include "vmx.h"

#define DATA_CFG_BITS	(PEBS_DATACFG_MEMINFO | PEBS_DATACFG_GP | PEBS_DATACFG_XMMS)
#define DATA_CFG_LBR_BITS (PEBS_DATACFG_LBRS | 0xffULL << PEBS_DATACFG_LBR_SHIFT)

/* Perf keeps a copy of this, and writes the register only when that changes. */
static DEFINE_PER_CPU(u64, host_data_cfg);

/*
 * Any record can tell an access's latency and where its data came from, which
 * is as much as the events for load latency and the last-level cache tell.
 */
void vpmu_filter_pebs(struct kvm_vcpu *vcpu)
{
	static const u16 events[] = { 0x01cd, 0x4f2e, 0x412e };
	struct kvm_pmc pmc = { .type = KVM_PMC_GP, .vcpu = vcpu };
	bool allowed = true;
	u32 i;

	for (i = 0; i < ARRAY_SIZE(events); i++) {
		pmc.eventsel = events[i];
		allowed &= kvm_pmu_filter_allows(&pmc);
	}
	to_vpmu_vmx(vcpu)->pebs.may_see_memory = allowed;
}

u8 vpmu_pebs_wanted(struct kvm_vcpu *vcpu)
{
	struct vpmu_pebs *pebs = &to_vpmu_vmx(vcpu)->pebs;

	if (!pebs->enable)
		return 0;

	/* A record copies the stack as it finds it, even while nothing is recorded there. */
	return VPMU_PEBS | (pebs->data_cfg & PEBS_DATACFG_LBRS ? VPMU_LBR : 0);
}

void vpmu_pebs_load(struct kvm_vcpu *vcpu)
{
	u64 host = vpmu_rdmsr_untraced(MSR_PEBS_DATA_CFG);

	this_cpu_write(host_data_cfg, host);
	vpmu_replace_msr(MSR_PEBS_DATA_CFG, host, to_vpmu_vmx(vcpu)->pebs.data_cfg);
}

void vpmu_pebs_save(struct kvm_vcpu *vcpu)
{
	vpmu_replace_msr(MSR_PEBS_DATA_CFG, to_vpmu_vmx(vcpu)->pebs.data_cfg,
			 this_cpu_read(host_data_cfg));
}

/* The lists have room, as they hold nothing of perf's while a guest's registers are loaded. */
static void set_msr_in_list(struct vmx_msrs *list, u32 msr, u64 value)
{
	u32 i;

	for (i = 0; i < list->nr && list->val[i].index != msr; i++)
		;
	list->nr = max(list->nr, i + 1);
	list->val[i] = (struct vmx_msr_entry) { .index = msr, .value = value };
}

void vpmu_pebs_before_entry(struct kvm_vcpu *vcpu)
{
	struct msr_autoload *lists = &to_vmx(vcpu)->msr_autoload;
	struct vpmu_pebs *pebs = &to_vpmu_vmx(vcpu)->pebs;

	if (!pebs->enable || (pebs->data_cfg & PEBS_DATACFG_MEMINFO && !pebs->may_see_memory)) {
		vmx_stop_switching_perf_msrs(vcpu);
		return;
	}

	set_msr_in_list(&lists->guest, MSR_IA32_DS_AREA, pebs->ds_area);
	set_msr_in_list(&lists->guest, MSR_IA32_PEBS_ENABLE, pebs->enable);
	vmcs_write32(VM_ENTRY_MSR_LOAD_COUNT, lists->guest.nr);

	/* Perf sets its DS_AREA by a cross call, without asking for the PMU back. */
	set_msr_in_list(&lists->host, MSR_IA32_PEBS_ENABLE, 0);
	set_msr_in_list(&lists->host, MSR_IA32_DS_AREA, vpmu_rdmsr_untraced(MSR_IA32_DS_AREA));
	vmcs_write32(VM_EXIT_MSR_LOAD_COUNT, lists->host.nr);
}

u64 vpmu_read_pebs(struct kvm_vcpu *vcpu, u32 msr)
{
	struct vpmu_pebs *pebs = &to_vpmu_vmx(vcpu)->pebs;

	if (msr == MSR_IA32_PEBS_ENABLE)
		return pebs->enable;
	return msr == MSR_IA32_DS_AREA ? pebs->ds_area : pebs->data_cfg;
}

/* Runs with IRQs off.  Returns false if the write faults. */
bool vpmu_write_pebs(struct kvm_vcpu *vcpu, u32 msr, u64 value)
{
	struct vpmu_pebs *pebs = &to_vpmu_vmx(vcpu)->pebs;

	switch (msr) {
	case MSR_IA32_PEBS_ENABLE:
		if (value & (vcpu_to_pmu(vcpu)->global_ctrl_rsvd | VPMU_METRICS_BIT))
			return false;
		pebs->enable = value;
		return true;
	case MSR_IA32_DS_AREA:
		if (!__is_canonical_address(value, boot_cpu_data.x86_virt_bits))
			return false;
		pebs->ds_area = value;
		return true;
	default:
		if (value & ~(DATA_CFG_BITS | (vpmu_has_any_lbr(vcpu) ? DATA_CFG_LBR_BITS : 0)))
			return false;
		if (to_vpmu(vcpu)->loaded & VPMU_PEBS)
			vpmu_replace_msr(MSR_PEBS_DATA_CFG, pebs->data_cfg, value);
		pebs->data_cfg = value;
		return true;
	}
}
