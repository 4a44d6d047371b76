/* SPDX-License-Identifier: GPL-2.0 */
/*
 * PMU passthrough: the guest programs the real counters, and may take their
 * interrupts without a VM exit.
 *
 * struct kvm_pmu stays the home of the guest's registers.  While the guest has
 * a counter enabled they are loaded into the hardware at VM entry, and stay
 * there across exits until the vCPU is put.  The hardware then holds the truth
 * for the counters and GLOBAL_STATUS; the selectors, unless the guest is trusted
 * with them, and GLOBAL_CTRL, which every exit stores, are current in struct
 * kvm_pmu.
 */
#ifndef __KVM_X86_VMX_VPMU_H
#define __KVM_X86_VMX_VPMU_H

#include <linux/irq_work.h>
#include <linux/kvm_host.h>

#include <asm/vmx.h>

#include "../vpmu_hooks.h"
#include "../vpmu_trace.h"
#include "vpmu_rules.h"

/* Perfmon v4's, which the kernel's headers lack. */
#define VPMU_MSR_GLOBAL_STATUS_SET	0x391
#define VPMU_MSR_GLOBAL_INUSE		0x392

/* Perfmon v5 has one more than KVM shows. */
#define VPMU_MAX_FIXED_COUNTERS		4

#define VPMU_NR_EXIT_REASONS		96

/* The filter, the top of the stack, and three registers for each entry. */
#define VPMU_MAX_LBR_ENTRIES		32
#define VPMU_MAX_LBR_MSRS		(2 + 3 * VPMU_MAX_LBR_ENTRIES)

/* The parts of a guest's PMU for which the hardware can hold the truth. */
#define VPMU_COUNTERS			BIT(0)
#define VPMU_SELECTORS			BIT(1)
#define VPMU_LBR			BIT(2)

struct vpmu_stats {
	u64 exit_reasons[VPMU_NR_EXIT_REASONS];
	u64 vetoes[VPMU_NR_VETOES];
	u64 pmis_direct;
	u64 pmis_trapped;
	u64 pmis_reinjected;
	u64 pmis_emulated;
	u64 loads;
	u64 saves;
	u64 loads_refused;
	u64 nmi_replays;
	u64 replay_requests;
	u64 demotions_for_blocking;
	u64 demotions_for_flooding;
};

/* Written under kvm->lock. */
struct vpmu_vm {
	u8 mode;
	bool domain_scope;
	/* User space chose the mode, as opposed to the host's default. */
	bool asked;
	/* Unlike the rest, this is written under the lock in vpmu_owner.c. */
	bool holds_pmu;
};

/* How a vCPU in direct mode has treated NMIs, as of the last replay. */
struct vpmu_conduct {
	ktime_t judged_at;
	u64 pmis_direct;
	u32 strikes;
	bool blocks_nmis;
	ktime_t requested_replay_at;
};

struct vpmu_lbr {
	u64 registers[VPMU_MAX_LBR_MSRS];
	/* DEBUGCTL.LBR, as last written. */
	bool recording;
	/* The guest has used the stack since it was last saved, or still records. */
	bool wanted;
};

struct vpmu_domain {
	/* The thread that last ran the vCPU; only ever compared. */
	struct task_struct *thread;
	struct vpmu_follower *follower;
	/* The counters were started for the host's work, and resume with the thread. */
	bool counting;
};

struct vpmu_vcpu {
	/* The VM-exit MSR-store list, whose one entry is GLOBAL_CTRL. */
	struct vmx_msr_entry exit_store;
	/* What the VMCS will load into GLOBAL_CTRL. */
	u64 entry_global_ctrl;

	union {
		struct {
			/* The VM's, unless this vCPU is demoted or @unfit. */
			u8 mode;
			/* Its address spaces are, or it has yet to notice a change in that. */
			bool traced;
		};
		/* So that an entry and an exit test both at once. */
		u16 active;
	};
	bool mode_is_stale;
	/* The guest has been shown something that passthrough cannot provide. */
	bool unfit;
	bool domain_scope;
	/* The guest is trusted, and no filter needs to see its selectors. */
	bool unfiltered;
	/* The parts that are in this CPU's PMU. */
	u8 loaded;
	/* Those that the VMCS lets the guest at.  It follows @loaded at each entry. */
	u8 exposed;
	/* Slow-path exits in a row at which the guest had no use for the hardware. */
	u8 idle_exits;
	/* The VMCS lets NMIs into the guest. */
	bool direct;
	/* A PMI has masked LVTPC, and the guest has not written it since. */
	bool pmi_in_service;
	/* VPMU_ENTRY_LINT1_UNMASKED, if that held on the CPU of the last load. */
	u8 lint1_fact;
	/* The bits that the last load took out of the host's DEBUGCTL. */
	u16 withheld_debugctl;

	/* What the hardware gets: the guest's values, masked and filtered. */
	u64 selectors[KVM_MAX_NR_INTEL_GP_COUNTERS];
	u64 fixed_ctrl;

	/* Sets of counters, laid out as in GLOBAL_CTRL. */
	unsigned long enabled;
	unsigned long interrupting;
	unsigned long in_ring_0;
	unsigned long on_instructions;
	unsigned long on_branches;

	struct irq_work kick;
	struct vpmu_conduct conduct;
	struct vpmu_domain domain;
	struct vpmu_stats stats;
	struct vpmu_lbr lbr;
	struct vpmu_trace trace;
	/* CR3 at the last traced entry, and whether it and its twin are CR3 targets. */
	u64 last_root;
	bool roots_are_paired;
};

/* The PMU as it is, before KVM cuts it down to what it can emulate. */
struct vpmu_hardware {
	u32 version;
	u32 nr_gp;
	u32 nr_fixed;
	bool full_width;
	bool metrics;
	bool x2apic;
	/* The microcode for TSX spoils a counter unless transactions abort. */
	bool force_abort;
};

extern struct vpmu_hardware vpmu_hardware;

/* The vCPU whose registers are in this CPU's PMU. */
DECLARE_PER_CPU(struct kvm_vcpu *, vpmu_loaded_vcpu);

/* vpmu_abi.c: what user space may ask for */
void vpmu_init(bool virtual_nmis);
void vpmu_exit(void);
void vpmu_vm_destroy(struct kvm *kvm);
void vpmu_vcpu_precreate(struct kvm *kvm);
void vpmu_vcpu_create(struct kvm_vcpu *vcpu);
void vpmu_vcpu_free(struct kvm_vcpu *vcpu);
int vpmu_pre_run(struct kvm_vcpu *vcpu);

/* vpmu_owner.c: getting the PMU from host perf */
void vpmu_owner_init(void);
bool vpmu_shares_pmu(void);
bool vpmu_take_pmu(struct vpmu_vm *vm);
void vpmu_release_pmu(struct vpmu_vm *vm);
void vpmu_describe_owner(struct kvm_vpmu_info *info);
int vpmu_borrow_cpu(void (*reclaim)(void));
void vpmu_return_cpu(void);

/* vpmu_switch.c: moving the guest's registers in and out of the hardware */
void vpmu_load(struct kvm_vcpu *vcpu);
void vpmu_save(struct kvm_vcpu *vcpu);
void vpmu_protect_tsx_counter(struct vpmu_vcpu *vpmu);
void vpmu_put(struct kvm_vcpu *vcpu);
void vpmu_vcpu_put(struct kvm_vcpu *vcpu);
void vpmu_before_slow_path(struct kvm_vcpu *vcpu);

static inline bool vpmu_wants_hardware(const struct vpmu_vcpu *vpmu)
{
	return vpmu->enabled || vpmu->lbr.wanted;
}

/* vpmu_vmcs.c: VM entry and exit */
bool vpmu_is_passthrough_msr(u32 msr);
bool vpmu_has_every_counter(struct kvm_pmu *pmu);
void vpmu_msr_filter_changed(struct kvm_vcpu *vcpu);
bool vpmu_before_entry(struct kvm_vcpu *vcpu);
bool vpmu_after_exit(struct kvm_vcpu *vcpu);
bool vpmu_can_step_in_place(struct kvm_vcpu *vcpu);
void vpmu_resume_at(struct kvm_vcpu *vcpu, unsigned long rip);
void vpmu_follow_vm_mode(struct kvm_vcpu *vcpu);

/* vpmu_emulate.c: the accesses that still trap */
void vpmu_prepare_access(struct kvm_vcpu *vcpu, u32 msr);
bool vpmu_reprogram(struct kvm_vcpu *vcpu);
void vpmu_read_selectors(struct kvm_vcpu *vcpu);
bool vpmu_count_emulated(struct kvm_vcpu *vcpu, u64 eventsel);
fastpath_t vpmu_fastpath_wrmsr(struct kvm_vcpu *vcpu);

/* vpmu_nmi.c: LVTPC, and who gets each NMI */
int vpmu_nmi_start(void);
void vpmu_nmi_stop(void);
void vpmu_nmi_vcpu_init(struct kvm_vcpu *vcpu);
void vpmu_nmi_load(struct kvm_vcpu *vcpu);
void vpmu_nmi_put(struct kvm_vcpu *vcpu);
void vpmu_hand_back_lvtpc(struct kvm_vcpu *vcpu);
void vpmu_nmi_resume(struct kvm_vcpu *vcpu);
bool vpmu_pmi_in_service(struct kvm_vcpu *vcpu);
void vpmu_nmi_before_entry(struct kvm_vcpu *vcpu);
bool vpmu_nmi_rearm(struct kvm_vcpu *vcpu, u64 lvtpc);
void vpmu_unblock_nmis(void);
void vpmu_settle_pmi(struct kvm_vcpu *vcpu);
void vpmu_trap_nmis(struct kvm_vcpu *vcpu);
void vpmu_send_replay(void);
void vpmu_lvtpc_written(struct kvm_vcpu *vcpu);
void vpmu_raise_emulated_pmi(struct kvm_vcpu *vcpu);

static __always_inline bool vpmu_guest_blocks_nmis(void)
{
	return vmcs_read32(GUEST_INTERRUPTIBILITY_INFO) & GUEST_INTR_STATE_NMI;
}

/* vpmu_replay.c: the host's NMIs that a guest swallows */
struct vpmu_replay {
	struct hrtimer timer;
	bool due;
};

DECLARE_PER_CPU(struct vpmu_replay, vpmu_replays);

void vpmu_replay_init(void);
void vpmu_replay_drain(void);
void vpmu_schedule_replay(struct kvm_vcpu *vcpu);
int vpmu_request_replay(struct kvm_vcpu *vcpu);

/* vpmu_lbr.c: the last branch records */
void vpmu_lbr_init(void);
bool vpmu_has_lbr(struct kvm_vcpu *vcpu);
void vpmu_lbr_load(struct kvm_vcpu *vcpu);
void vpmu_lbr_save(struct kvm_vcpu *vcpu);
void vpmu_lbr_set_intercepts(struct kvm_vcpu *vcpu, bool trap);
bool vpmu_access_lbr(struct kvm_vcpu *vcpu, struct msr_data *msr, bool read);
u64 vpmu_guest_debugctl(struct kvm_vcpu *vcpu, u64 debugctl);
bool vpmu_debugctl_written(struct kvm_vcpu *vcpu, u64 debugctl);

/* vpmu_domain.c: counting the host's work for the guest */
int vpmu_follow_thread(struct kvm_vcpu *vcpu);
void vpmu_leave_thread(struct kvm_vcpu *vcpu);
void vpmu_vcpu_load(struct kvm_vcpu *vcpu);
void vpmu_domain_after_exit(struct kvm_vcpu *vcpu);
void vpmu_domain_exit(void);

/* vpmu_cr3.c: tracing address spaces */
struct vpmu_trace *vpmu_prepare_trace(struct kvm_vcpu *vcpu);
void vpmu_cr3_before_entry(struct kvm_vcpu *vcpu);
bool vpmu_write_cr3_in_place(struct kvm_vcpu *vcpu);

/* vpmu_filter.c */
bool vpmu_host_has_filter(void);
bool vpmu_host_allows(struct kvm_pmc *pmc);

/* vpmu_stats.c */
int vpmu_get_stats_fd(struct kvm_vcpu *vcpu);

/* vmx.c */
void vmx_stop_switching_perf_msrs(struct kvm_vcpu *vcpu);

/* From perf-lend.patch, if the kernel has it. */
int x86_pmu_lend(void (*reclaim)(void));
void x86_pmu_return(void);

#define to_vpmu(vcpu)	(&to_vmx(vcpu)->vpmu)
#define to_vpmu_vm(kvm)	(&to_kvm_vmx(kvm)->vpmu)

#endif /* __KVM_X86_VMX_VPMU_H */
