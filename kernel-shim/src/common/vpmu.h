/* SPDX-License-Identifier: GPL-2.0 */
/*
 * PMU passthrough: the guest programs the real counters, and may take their
 * interrupts without a VM exit.
 *
 * struct kvm_pmu stays the home of the guest's registers.  While the guest has
 * a counter enabled they are loaded into the hardware at VM entry, and stay
 * there across exits until the vCPU is put.  The hardware then holds the truth
 * for the counters and GLOBAL_STATUS.  The selectors, unless the guest is trusted
 * with them, are current in struct kvm_pmu.  So is Intel's GLOBAL_CTRL, which
 * every exit stores.
 *
 * The common code is part of kvm.ko.  KVM and the vendors' code call it directly,
 * and it reaches a vendor only through struct vpmu_ops.  That is not part of
 * kvm_pmu_ops, whose list lives in the kernel's own headers: the shim changes
 * nothing outside KVM's modules.
 */
#ifndef __KVM_X86_VPMU_H
#define __KVM_X86_VPMU_H

#include <linux/irq_work.h>
#include <linux/kvm_host.h>
#include <linux/static_call.h>

#include "compat.h"
#include "kvm_vpmu.h"
#include "vpmu_rules.h"
#include "vpmu_trace.h"

#define VPMU_NR_EXIT_REASONS		96
#define VPMU_MAX_FILTER_EVENTS		64
#define VPMU_MSR_LVTPC			(APIC_BASE_MSR + (APIC_LVTPC >> 4))

/* The features of a guest's PMU that can be in the hardware.  A u8 holds a set of them. */
#define VPMU_COUNTERS			BIT(0)
#define VPMU_EVENTSELS			BIT(1)
#define VPMU_LBR			BIT(2)
#define VPMU_TOPDOWN			BIT(3)
/* The hardware has only what VPMU_TOPDOWN has counted since the load. */
#define VPMU_TOPDOWN_SUM		BIT(4)
#define VPMU_EXTRA_REGS			BIT(5)
#define VPMU_PEBS			BIT(6)

/* The events that KVM retires on a guest's behalf. */
enum vpmu_event {
	VPMU_INSTRUCTIONS_RETIRED,
	VPMU_BRANCH_INSTRUCTIONS_RETIRED,
	VPMU_NR_EVENTS,
};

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
	u8 features;
	u8 core_type;
	bool domain_scope;
	/* User space chose the mode, as opposed to the host's default. */
	bool asked;
	/* Unlike the rest, this is written under the lock in vpmu_owner.c. */
	bool holds_pmu;
};

/* How a vCPU in direct mode has treated NMIs, as of the last replay. */
struct vpmu_nmi_history {
	ktime_t checked_at;
	u64 pmis_direct;
	u32 strikes;
	bool blocks_nmis;
	ktime_t requested_replay_at;
};

struct vpmu_domain {
	/* The thread that last ran the vCPU.  The pointer is only ever compared. */
	struct task_struct *thread;
	struct vpmu_follower *follower;
	/* The counters were started for the host's work, and resume with the thread. */
	bool counting;
};

struct vpmu_vcpu {
	union {
		struct {
			/* The features that count or record now. */
			u8 running;
			/* The other features that the guest has used since the last save. */
			u8 touched;
			/* The features that are in this CPU's PMU. */
			u8 loaded;
			/* The features that the guest is let at.  Each entry makes them @loaded. */
			u8 exposed;
			/* CR3 is traced, or the vCPU has yet to notice that it no longer is. */
			bool traced;
		};
		/* While this is zero, entries and exits make no call into the shim. */
		u64 busy;
	};
	/* The VM's mode, unless this vCPU is demoted or @unfit. */
	u8 mode;
	/* The VM's KVM_VPMU_FEATURE_*. */
	u8 features;
	bool mode_is_stale;
	/* The guest has been shown something that passthrough cannot provide. */
	bool unfit;
	bool domain_scope;

	/* Slow-path exits in a row at which no feature was running. */
	u8 idle_exits;

	/* The guest can cause a PMI without another exit. */
	bool may_interrupt;
	/* The last entry let NMIs into the guest. */
	bool direct;
	/* A PMI has masked LVTPC, and the guest has not written it since. */
	bool pmi_in_service;
	/* On AMD: the host has taken a PMI for the guest since the last entry. */
	bool pmi_was_taken;
	/* On AMD: the guest's handler held an NMI back, which may have been a PMI. */
	bool pmi_is_deferred;
	/* VPMU_ENTRY_LINT1_UNMASKED, if that held on the CPU of the last load. */
	u8 lint1_fact;

	/* The hardware of the cores that the vCPU may count on. */
	struct kvm_vpmu_core core;

	struct irq_work kick;
	struct vpmu_nmi_history nmi_history;
	struct vpmu_domain domain;
	struct vpmu_stats stats;
	struct vpmu_trace trace;
};

/* Each vendor's vCPU and VM must begin as these do, since struct kvm_vcpu_arch cannot grow. */
struct vpmu_kvm_vcpu {
	struct kvm_vcpu vcpu;
	struct vpmu_vcpu vpmu;
};

struct vpmu_kvm {
	struct kvm kvm;
	struct vpmu_vm vpmu;
};

#define to_vpmu(pointer)	(&container_of(pointer, struct vpmu_kvm_vcpu, vcpu)->vpmu)
#define to_vpmu_vm(pointer)	(&container_of(pointer, struct vpmu_kvm, kvm)->vpmu)

#define VPMU_CHECK_LAYOUT(vcpu_type, kvm_type)						\
	static_assert(offsetof(vcpu_type, vpmu) == offsetof(struct vpmu_kvm_vcpu, vpmu) &&	\
		      offsetof(kvm_type, vpmu) == offsetof(struct vpmu_kvm, vpmu))

/* These are parameters of the vendor's module, so that reloading it resets them. */
struct vpmu_params {
	u32 max_mode;
	u32 default_mode;
	unsigned int replay_ms;
	bool ignore_lint1;
	unsigned int nr_allowed;
	unsigned int nr_denied;
	/* The bits of a selector that name its event. */
	u64 event_bits;
	u64 allowed[VPMU_MAX_FILTER_EVENTS];
	u64 denied[VPMU_MAX_FILTER_EVENTS];
};

struct vpmu_ops {
	/* Whether CR3 writes can be trapped.  It is NULL if they never can. */
	bool (*can_trace)(struct kvm_vcpu *vcpu);

	/* Without passthrough the rest are NULL.  One that is NULL does nothing, and gives zero. */
	u32 (*refusal_of_mode)(u32 mode);
	/* Names what the guest has been shown that passthrough cannot provide, or gives NULL. */
	const char *(*obstacle)(struct kvm_vcpu *vcpu);
	/* Whether the guest has something that emulation also gives, but keeps elsewhere. */
	bool (*is_tied_to_provider)(struct kvm_vcpu *vcpu);
	/* Undoes the controls of the old mode, and returns the mode that the vCPU can have. */
	u8 (*change_mode)(struct kvm_vcpu *vcpu, u8 mode);

	/* Whether the host uses LVTPC for something that perf does not stop for a guest. */
	bool (*host_is_tracing)(u64 host_debugctl);
	/* Returns the features that it has put into the hardware. */
	u8 (*load)(struct kvm_vcpu *vcpu, bool host_has_events, u64 host_debugctl);
	void (*save)(struct kvm_vcpu *vcpu);
	/* Lets the loaded counters count the host. */
	void (*start_counters)(struct kvm_vcpu *vcpu);
	/* May be called in an NMI. */
	bool (*overflow_is_pending)(struct kvm_vcpu *vcpu);

	/* A vendor whose PMIs leave LVTPC unmasked routes NMIs itself, by the guest's overflows. */
	u8 (*overflows)(struct kvm_vcpu *vcpu);
	int (*start_nmi_handlers)(void);
	void (*stop_nmi_handlers)(void);

	/* KVM is about to emulate an access to this MSR. */
	void (*prepare_access)(struct kvm_vcpu *vcpu, u32 msr);
	/* Serves RDPMC of a counter that KVM does not know, or returns false. */
	bool (*read_counter)(struct kvm_vcpu *vcpu, u32 counter, u64 *data);
	/* A selector or a filter has changed. */
	void (*program_counters)(struct kvm_vcpu *vcpu);
	void (*count_emulated)(struct kvm_vcpu *vcpu, enum vpmu_event event);
};

#define VPMU_FOR_EACH_OP(op)								\
	op(can_trace) op(refusal_of_mode) op(obstacle) op(is_tied_to_provider)		\
	op(change_mode) op(host_is_tracing) op(load) op(save) op(start_counters)	\
	op(overflow_is_pending) op(prepare_access) op(read_counter) op(program_counters)	\
	op(count_emulated) op(overflows) op(start_nmi_handlers) op(stop_nmi_handlers)

struct vpmu_vendor {
	struct module *owner;
	struct vpmu_ops ops;
	/* Their filter holds even without passthrough. */
	const struct vpmu_params *params;

	/* The PMU as it is, before KVM cuts it down.  On a hybrid CPU, what all cores have. */
	struct x86_pmu_capability pmu;
	u32 eventsel_base;
	u32 eventsel_stride;

	/* As in struct kvm_vpmu_info. */
	struct kvm_vpmu_core cores[KVM_VPMU_NR_CORE_TYPES];
	u32 pebs_format;
};

/* vpmu_ops.c: the vendor, which changes only while /dev/kvm does not exist */
extern struct vpmu_vendor vpmu_vendor;
void vpmu_set_vendor(const struct vpmu_vendor *vendor);
void vpmu_note_enable_pmu(void);
bool vpmu_pmu_is_permitted(void);
u8 vpmu_this_core_type(void);
const struct kvm_vpmu_core *vpmu_find_core(u32 type);

#define VPMU_DECLARE_CALL(name)	DECLARE_STATIC_CALL(vpmu_op_##name, *vpmu_vendor.ops.name);
VPMU_FOR_EACH_OP(VPMU_DECLARE_CALL)
#define vpmu_call(name)		static_call(vpmu_op_##name)

/* The vCPU whose registers are in this CPU's PMU. */
DECLARE_PER_CPU(struct kvm_vcpu *, vpmu_loaded_vcpu);

static inline bool vpmu_has_passthrough(void)
{
	return vpmu_vendor.ops.load;
}

/* A trust domain's vCPU has no VMCS that KVM can reach. */
static inline bool vpmu_serves(struct kvm *kvm)
{
	return vpmu_has_passthrough() && !kvm->arch.has_protected_state;
}

static inline bool vpmu_has_run(struct kvm_vcpu *vcpu)
{
	return vcpu->arch.last_vmentry_cpu != -1;
}

static inline void vpmu_prepare_access(struct kvm_vcpu *vcpu, u32 msr)
{
	if (to_vpmu(vcpu)->mode)
		vpmu_call(prepare_access)(vcpu, msr);
}

static inline bool vpmu_read_counter(struct kvm_vcpu *vcpu, u32 counter, u64 *data)
{
	return to_vpmu(vcpu)->features && vpmu_call(read_counter)(vcpu, counter, data);
}

/* Most registers are zero on both sides, and a WRMSR is dear. */
static __always_inline void vpmu_replace_msr(u32 msr, u64 old, u64 new)
{
	if (old != new)
		vpmu_wrmsr_untraced(msr, new);
}

/* Returns false if the event is KVM's to count. */
static __always_inline bool vpmu_retire(struct kvm_vcpu *vcpu, enum vpmu_event event)
{
	if (!to_vpmu(vcpu)->mode)
		return false;

	if (to_vpmu(vcpu)->busy)
		vpmu_call(count_emulated)(vcpu, event);
	return true;
}

static __always_inline void vpmu_count_exit(struct vpmu_vcpu *vpmu, u32 reason)
{
	if (vpmu->mode && reason < VPMU_NR_EXIT_REASONS)
		vpmu->stats.exit_reasons[reason]++;
}

/* Each of the files below calls only those above it. */

/* vpmu_lvtpc.c: LVTPC, and the PMI that it is armed for */
void vpmu_lvtpc_load(struct kvm_vcpu *vcpu);
void vpmu_await_skidding_pmi(struct kvm_vcpu *vcpu);
void vpmu_lvtpc_put(struct kvm_vcpu *vcpu);
void vpmu_hand_back_lvtpc(struct kvm_vcpu *vcpu);
void vpmu_lvtpc_written(struct kvm_vcpu *vcpu);
bool vpmu_pmi_in_service(struct kvm_vcpu *vcpu);
void vpmu_raise_emulated_pmi(struct kvm_vcpu *vcpu);

/* vpmu_nmi.c: who gets each NMI that reaches the host */
int vpmu_nmi_start(void);
void vpmu_nmi_stop(void);
void vpmu_nmi_vcpu_init(struct kvm_vcpu *vcpu);
void vpmu_unblock_nmis(void);
void vpmu_send_own_nmi(void);
void vpmu_send_replay(void);

/* vpmu_replay.c: the host's NMIs that a guest swallows */
void vpmu_replay_init(void);
void vpmu_replay_drain(void);
void vpmu_schedule_replay(struct kvm_vcpu *vcpu);
int vpmu_request_replay(struct kvm_vcpu *vcpu);

/* vpmu_loan.c: borrowing one CPU's PMU from host perf */
void vpmu_loan_init(void);
bool vpmu_shares_pmu(void);
int vpmu_borrow_cpu(void (*reclaim)(void), u64 host_debugctl);
void vpmu_return_cpu(void);

/* vpmu_switch.c: when the guest's registers move in and out of the hardware */
void vpmu_load(struct kvm_vcpu *vcpu);
void vpmu_save(struct kvm_vcpu *vcpu);
void vpmu_put(struct kvm_vcpu *vcpu);
void vpmu_vcpu_put(struct kvm_vcpu *vcpu);
void vpmu_before_slow_path(struct kvm_vcpu *vcpu);
void vpmu_settle_pmi(struct kvm_vcpu *vcpu);

/* vpmu_domain.c: counting the host's work for the guest */
int vpmu_follow_thread(struct kvm_vcpu *vcpu);
void vpmu_leave_thread(struct kvm_vcpu *vcpu);
void vpmu_vcpu_load(struct kvm_vcpu *vcpu);
void vpmu_domain_after_exit(struct kvm_vcpu *vcpu);
void vpmu_domain_resume(struct kvm_vcpu *vcpu);
void vpmu_domain_exit(void);

/* vpmu_reclaim.c: giving the PMU back to Linux 7's perf */
int vpmu_reclaim_start(void);
void vpmu_reclaim_stop(void);
void vpmu_reclaim_exit(void);

/* vpmu_owner.c: what the host keeps up while any VM has passthrough */
bool vpmu_take_pmu(struct vpmu_vm *vm);
void vpmu_release_pmu(struct vpmu_vm *vm);
void vpmu_describe_owner(struct kvm_vpmu_info *info);

/* vpmu_vcpu.c: a vCPU's life, and its changes of mode */
void vpmu_vcpu_create(struct kvm_vcpu *vcpu);
void vpmu_vcpu_free(struct kvm_vcpu *vcpu);
int vpmu_pre_run(struct kvm_vcpu *vcpu);
bool vpmu_reprogram(struct kvm_vcpu *vcpu);

/* vpmu_abi.c: what user space may ask for */
extern const struct kernel_param_ops vpmu_mode_param_ops;
void vpmu_init(const struct vpmu_vendor *vendor);
void vpmu_exit(void);
int vpmu_query(struct kvm_vpmu_info __user *argp);
int vpmu_enable(struct kvm *kvm, struct kvm_vpmu_policy __user *argp);
void vpmu_vcpu_precreate(struct kvm *kvm);
void vpmu_vm_destroy(struct kvm *kvm);

/* vpmu_filter.c, vpmu_stats.c and vpmu_trace.c */
bool vpmu_host_allows(struct kvm_pmc *pmc);
int vpmu_get_stats_fd(struct kvm_vcpu *vcpu);
int vpmu_open_trace(struct kvm_vcpu *vcpu);

/* The hook patch adds these to pmu.c. */
bool kvm_pmu_filter_allows(struct kvm_pmc *pmc);
bool kvm_pmu_cpl_matches(struct kvm_pmc *pmc);
void kvm_pmu_release_event(struct kvm_pmc *pmc);

/* The kernel has these if it has perf-lend.patch. */
int x86_pmu_lend(void (*reclaim)(void));
void x86_pmu_return(void);
bool x86_pmu_can_lend(void);

#endif /* __KVM_X86_VPMU_H */
