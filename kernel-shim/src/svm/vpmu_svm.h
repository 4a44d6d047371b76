/* SPDX-License-Identifier: GPL-2.0 */
/*
 * PMU passthrough on SVM.
 *
 * Nothing is switched at an entry or an exit: each selector that reaches the hardware
 * has the GuestOnly bit.  So the global control too stays in the hardware while the
 * guest's registers are loaded, and the selectors always trap.
 */
#ifndef __KVM_X86_SVM_VPMU_H
#define __KVM_X86_SVM_VPMU_H

#include "common/vpmu.h"

#define VPMU_NR_COUNTERS	AMD64_NUM_COUNTERS_CORE
#define VPMU_SELECTOR(i)	(MSR_F15H_PERF_CTL + 2 * (i))
#define VPMU_COUNTER(i)		(MSR_F15H_PERF_CTR + 2 * (i))

/* A VMCB has room for this many sources and targets. */
#define VPMU_NR_LBR_MSRS	32

/* As in the VMCB's save area. */
struct vpmu_lbr_stack {
	u64 records[VPMU_NR_LBR_MSRS];
	u64 select;
};

struct vpmu_svm {
	/* What the hardware gets: the guest's values, masked and filtered. */
	u64 eventsel[VPMU_NR_COUNTERS];

	/* Sets of counters. */
	unsigned long interrupting;
	unsigned long counting[VPMU_NR_EVENTS];

	/* For Linux 6.12, which would search CPUID at a selector's write, with IRQs off. */
	bool has_perfctr_core;

	/* The hardware has the counts.  Unlike the loaded features, an NMI may trust this. */
	bool counts_are_live;
	/* An entry has been direct since IRQs were last on, so the guest may block real NMIs. */
	bool may_block_nmis;
	/* When it was last decided whether RDPMC traps, in jiffies. */
	unsigned long rdpmc_checked_at;

	/* While they are loaded, the VMCB has the truth. */
	struct vpmu_lbr_stack lbr;
	u64 lbr_control;
	/* The guest's FREEZE_LBRS_ON_PMI, which KVM calls reserved. */
	u64 lbr_freeze;
};

#define to_vpmu_svm(vcpu)	(&to_svm(vcpu)->vpmu_svm)

/* Each of the files below calls only those above it. */

/* vpmu_lbr.c: LbrExtV2 */
bool svm_vpmu_lbr_init(void);
bool svm_vpmu_is_lbr_msr(u32 msr);
void svm_vpmu_lbr_load(struct kvm_vcpu *vcpu, bool host_has_events);
void svm_vpmu_lbr_save(struct kvm_vcpu *vcpu);
void svm_vpmu_lbr_before_entry(struct kvm_vcpu *vcpu);
int svm_vpmu_access_lbr(struct kvm_vcpu *vcpu, struct msr_data *msr, bool read);
u64 svm_vpmu_debugctl_written(struct kvm_vcpu *vcpu, u64 debugctl);
void svm_vpmu_refresh(struct kvm_vcpu *vcpu);

/* vpmu_counters.c: what the guest's selectors make of each counter */
u8 svm_vpmu_overflows(struct kvm_vcpu *vcpu);
void svm_vpmu_read_counters(struct kvm_vcpu *vcpu);
void svm_vpmu_program_counters(struct kvm_vcpu *vcpu);
void svm_vpmu_count_emulated(struct kvm_vcpu *vcpu, enum vpmu_event event);

/* vpmu_nmi.c: who gets each NMI that reaches the host */
int svm_vpmu_start_nmi_handlers(void);
void svm_vpmu_stop_nmi_handlers(void);
void svm_vpmu_unblock_nmis(void);
bool svm_vpmu_probe_nmi_blocking(void);

/* vpmu_blocking.c: whether the guest is in its NMI handler */
void svm_vpmu_use_virtual_nmis(struct kvm_vcpu *vcpu, bool use);
void svm_vpmu_take_over_blocking(struct kvm_vcpu *vcpu);
void svm_vpmu_end_blocking(struct kvm_vcpu *vcpu);

/* vpmu_registers.c: moving the guest's registers in and out of the hardware */
u8 svm_vpmu_load_registers(struct kvm_vcpu *vcpu, bool host_has_events, u64 host_debugctl);
void svm_vpmu_save_registers(struct kvm_vcpu *vcpu);

/* vpmu_intercepts.c: what the VMCB lets the guest at */
void svm_vpmu_expose_lvtpc(struct kvm_vcpu *vcpu, bool expose);
void svm_vpmu_set_rdpmc_intercept(struct kvm_vcpu *vcpu);
void svm_vpmu_recalc_intercepts(struct kvm_vcpu *vcpu);
void svm_vpmu_expose_what_is_loaded(struct kvm_vcpu *vcpu);

/* vpmu_emulate.c: the accesses that still trap */
void svm_vpmu_prepare_access(struct kvm_vcpu *vcpu, u32 msr);
fastpath_t svm_vpmu_fastpath_wrmsr(struct kvm_vcpu *vcpu);

/* vpmu_cr3.c: tracing address spaces */
bool svm_vpmu_can_trace(struct kvm_vcpu *vcpu);
void svm_vpmu_trace_enter(struct kvm_vcpu *vcpu);
fastpath_t svm_vpmu_fastpath_cr3(struct kvm_vcpu *vcpu);

/* vpmu_vmcb.c: VMRUN and #VMEXIT */
void svm_vpmu_trap_nmis(struct kvm_vcpu *vcpu);
void svm_vpmu_before_entry(struct kvm_vcpu *vcpu);
bool svm_vpmu_after_exit(struct kvm_vcpu *vcpu);
void svm_vpmu_before_slow_path(struct kvm_vcpu *vcpu);

/* vpmu_svm.c: the table of operations, and the module's parameters */
void svm_vpmu_init(bool has_lbr_virtualization);

/* The hook patch adds this to svm.c. */
void svm_flush_guest_tlb(struct kvm_vcpu *vcpu);

#endif /* __KVM_X86_SVM_VPMU_H */
