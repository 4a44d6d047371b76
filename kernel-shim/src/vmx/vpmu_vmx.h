/* SPDX-License-Identifier: GPL-2.0 */
/* PMU passthrough on VMX. */
#ifndef __KVM_X86_VMX_VPMU_H
#define __KVM_X86_VMX_VPMU_H

#include <asm/vmx.h>

#include "common/vpmu.h"

/* Perfmon v4 has these, and the kernel's headers lack them. */
#define VPMU_MSR_GLOBAL_STATUS_SET	0x391
#define VPMU_MSR_GLOBAL_INUSE		0x392

/* Perfmon v5 has one more than KVM shows. */
#define VPMU_MAX_FIXED_COUNTERS		4
#define VPMU_SLOTS_COUNTER		3

/* PERF_METRICS has this bit in the global registers. */
#define VPMU_METRICS_BIT		BIT_ULL(GLOBAL_STATUS_PERF_METRICS_OVF_BIT)

/* The hardware sets these flags of GLOBAL_STATUS whoever has the PMU. */
#define VPMU_STRAY_STATUS_FLAGS		(GLOBAL_STATUS_ASIF | GLOBAL_STATUS_UNC_OVF)

#define VPMU_NR_EXTRA_REGS		4

/* The filter, the top of the stack, and three registers for each entry. */
#define VPMU_MAX_LBR_ENTRIES		32
#define VPMU_MAX_LBR_MSRS		(2 + 3 * VPMU_MAX_LBR_ENTRIES)

struct vpmu_topdown {
	/* It is none of KVM's counters, but KVM's filter takes it for one. */
	struct kvm_pmc slots;
	u64 metrics;
	/* Each byte of the metrics times the slots, without the rounding. */
	u64 weights[8];
	/* A save has found slots that were counted since the guest's last write. */
	bool was_switched;
};

struct vpmu_pebs {
	u64 enable;
	u64 ds_area;
	u64 data_cfg;
	/* The event filters let records tell of accesses to memory. */
	bool may_see_memory;
};

struct vpmu_vmx {
	/* The VM-exit MSR-store list, whose one entry is GLOBAL_CTRL. */
	struct vmx_msr_entry exit_store;
	/* What the VMCS will load into GLOBAL_CTRL. */
	u64 entry_global_ctrl;

	/* The guest is trusted, and no filter needs to see its selectors. */
	bool unfiltered;
	/* The bits that the last load took out of the host's DEBUGCTL. */
	u16 withheld_debugctl;

	/* What the hardware gets: the guest's values, masked and filtered. */
	u64 eventsel[KVM_MAX_NR_INTEL_GP_COUNTERS];
	u64 fixed_ctrl;

	/* Sets of counters, laid out as in GLOBAL_CTRL. */
	unsigned long interrupting;
	unsigned long in_ring_0;
	unsigned long counting[VPMU_NR_EVENTS];

	/* The bits of GLOBAL_STATUS that are the guest's.  The hardware may set more. */
	u64 status_bits;

	u64 lbr[VPMU_MAX_LBR_MSRS];
	/* Architectural LBR's control.  Each exit that finds the stack loaded updates it. */
	u64 lbr_ctl;

	struct vpmu_topdown topdown;
	struct vpmu_pebs pebs;
	u64 extra_regs[VPMU_NR_EXTRA_REGS];

	/* CR3 at the last traced entry, and whether it and its twin are CR3 targets. */
	u64 last_root;
	bool roots_are_paired;
};

#define to_vpmu_vmx(vcpu)	(&to_vmx(vcpu)->vpmu_vmx)

/* Each of the files below calls only those above it. */

/* vpmu_lbr.c: the last branch records */
void vpmu_lbr_init(const struct x86_pmu_lbr *stack);
bool vpmu_has_lbr(struct kvm_vcpu *vcpu);
bool vpmu_has_any_lbr(struct kvm_vcpu *vcpu);
void vpmu_freeze_lbr(struct kvm_vcpu *vcpu);
void vpmu_lbr_load(struct kvm_vcpu *vcpu);
void vpmu_lbr_save(struct kvm_vcpu *vcpu);
void vpmu_lbr_set_intercepts(struct kvm_vcpu *vcpu, bool trap);
bool vpmu_access_lbr(struct kvm_vcpu *vcpu, struct msr_data *msr, bool read);
u64 vpmu_guest_debugctl(struct kvm_vcpu *vcpu, u64 debugctl);
bool vpmu_debugctl_written(struct kvm_vcpu *vcpu, u64 debugctl);

/* vpmu_arch_lbr.c: what architectural LBR has beside its stack */
bool vpmu_arch_lbr_init(void);
bool vpmu_is_arch_lbr_msr(u32 msr);
void vpmu_arch_lbr_set_controls(struct kvm_vcpu *vcpu, bool exposed);
void vpmu_arch_lbr_before_entry(struct kvm_vcpu *vcpu);
void vpmu_arch_lbr_after_exit(struct kvm_vcpu *vcpu);
bool vpmu_access_arch_lbr(struct kvm_vcpu *vcpu, struct msr_data *msr, bool read);
u64 vpmu_supported_debugctl(struct kvm_vcpu *vcpu);

/* vpmu_topdown.c: the slots, and their shares */
void vpmu_topdown_vcpu_create(struct kvm_vcpu *vcpu);
u8 vpmu_topdown_wanted(struct kvm_vcpu *vcpu);
void vpmu_topdown_load(struct kvm_vcpu *vcpu);
void vpmu_topdown_save(struct kvm_vcpu *vcpu);
bool vpmu_access_topdown(struct kvm_vcpu *vcpu, struct msr_data *msr, bool read);
bool vpmu_rdpmc_topdown(struct kvm_vcpu *vcpu, u32 counter, u64 *data);

/* vpmu_extra_regs.c: the registers that some events have beside their selectors */
bool vpmu_extra_regs_init(void);
u8 vpmu_extra_regs_wanted(struct kvm_vcpu *vcpu);
void vpmu_extra_regs_load(struct kvm_vcpu *vcpu);
void vpmu_extra_regs_save(struct kvm_vcpu *vcpu);
int vpmu_find_extra_reg(struct kvm_vcpu *vcpu, u32 msr);
bool vpmu_write_extra_reg(struct kvm_vcpu *vcpu, int index, u64 value);

/* vpmu_pebs.c: precise samples */
void vpmu_filter_pebs(struct kvm_vcpu *vcpu);
u8 vpmu_pebs_wanted(struct kvm_vcpu *vcpu);
void vpmu_pebs_load(struct kvm_vcpu *vcpu);
void vpmu_pebs_save(struct kvm_vcpu *vcpu);
void vpmu_pebs_before_entry(struct kvm_vcpu *vcpu);
u64 vpmu_read_pebs(struct kvm_vcpu *vcpu, u32 msr);
bool vpmu_write_pebs(struct kvm_vcpu *vcpu, u32 msr, u64 value);

/* vpmu_hybrid.c: the counters of each kind of core */
void vpmu_read_common_counters(struct x86_pmu_capability *pmu);
void vpmu_add_own_counters(struct kvm_vpmu_core *core);

/* vpmu_features.c: which of the above the host has, the guest has, and the hardware needs */
void vpmu_features_init(struct vpmu_vendor *vendor, u64 capabilities);
u64 vpmu_perf_capabilities(struct kvm_vcpu *vcpu);
void vpmu_refresh(struct kvm_vcpu *vcpu);
u8 vpmu_features_wanted(struct kvm_vcpu *vcpu);
void vpmu_reload_if_wanting(struct kvm_vcpu *vcpu);
void vpmu_features_load(struct kvm_vcpu *vcpu, u8 wanted);
void vpmu_features_save(struct kvm_vcpu *vcpu);

/* vpmu_msrs.c: the MSRs that KVM does not serve */
bool vpmu_owns_msr(struct kvm_vcpu *vcpu, u32 msr, bool host_initiated);
int vpmu_get_msr(struct kvm_vcpu *vcpu, struct msr_data *msr);
int vpmu_set_msr(struct kvm_vcpu *vcpu, struct msr_data *msr);

/* vpmu_counters.c: what the guest's selectors make of each counter */
void vpmu_classify_counters(struct kvm_vcpu *vcpu);
void vpmu_read_eventsels(struct kvm_vcpu *vcpu);
bool vpmu_overflow_is_pending(struct kvm_vcpu *vcpu);
void vpmu_count_emulated(struct kvm_vcpu *vcpu, enum vpmu_event event);

/* vpmu_registers.c: moving the guest's registers in and out of the hardware */
void vpmu_registers_init(void);
bool vpmu_host_is_tracing(u64 host_debugctl);
u8 vpmu_load_registers(struct kvm_vcpu *vcpu, bool host_has_events, u64 host_debugctl);
void vpmu_save_registers(struct kvm_vcpu *vcpu);
void vpmu_protect_tsx_counter(struct vpmu_vmx *intel);

/* vpmu_intercepts.c: what the VMCS lets the guest at */
bool vpmu_is_passthrough_msr(u32 msr);
bool vpmu_has_every_counter(struct kvm_pmu *pmu);
void vpmu_recalc_intercepts(struct kvm_vcpu *vcpu);
void vpmu_expose_what_is_loaded(struct kvm_vcpu *vcpu);

/* vpmu_emulate.c: the accesses that still trap */
void vpmu_vmx_prepare_access(struct kvm_vcpu *vcpu, u32 msr);
void vpmu_program_counters(struct kvm_vcpu *vcpu);
fastpath_t vpmu_fastpath_wrmsr(struct kvm_vcpu *vcpu);

/* vpmu_cr3.c: tracing address spaces */
bool vpmu_can_trace(struct kvm_vcpu *vcpu);
void vpmu_cr3_before_entry(struct kvm_vcpu *vcpu);
bool vpmu_write_cr3_in_place(struct kvm_vcpu *vcpu);

/* vpmu_vmcs.c: VM entry and exit */
void vpmu_trap_nmis(struct kvm_vcpu *vcpu);
bool vpmu_before_entry(struct kvm_vcpu *vcpu);
bool vpmu_after_exit(struct kvm_vcpu *vcpu);

/* vpmu_vmx.c: the table of operations, and the module's parameters */
void vmx_vpmu_init(bool virtual_nmis);
void vmx_vpmu_vcpu_create(struct kvm_vcpu *vcpu);

/* The hook patch adds this to vmx.c. */
void vmx_stop_switching_perf_msrs(struct kvm_vcpu *vcpu);

#endif /* __KVM_X86_VMX_VPMU_H */
