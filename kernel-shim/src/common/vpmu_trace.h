/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Tracing of a guest's address spaces: the part that Intel and AMD share.
 *
 * A write to CR3 needs no hook of its own.  It is enough that it exits: each
 * entry looks at CR3, and begins a new run if that has changed.
 */
#ifndef __KVM_X86_VPMU_TRACE_H
#define __KVM_X86_VPMU_TRACE_H

#include <linux/kfifo.h>
#include <linux/kvm_host.h>

#include "kvm_vpmu.h"

/* All but @wanted and the reading end of @ring belongs to whoever has loaded the vCPU. */
struct vpmu_trace {
	/* The file is open. */
	bool wanted;
	/* CR3 writes exit.  It follows @wanted at each entry. */
	bool trapping;
	u64 entered;
	/* The current run, which has begun if it has any cycles. */
	struct kvm_vpmu_cr3_run run;

	struct kvm *kvm;
	/* Keeps readers from each other. */
	struct mutex reading;
	/* Allocated at the first use, and kept until the vCPU is freed. */
	void *buffer;
	DECLARE_KFIFO_PTR(ring, struct kvm_vpmu_cr3_run);
};

void vpmu_end_run(struct vpmu_trace *trace);

static __always_inline void vpmu_trace_enter(struct kvm_vcpu *vcpu, struct vpmu_trace *trace,
					     u64 cr3)
{
	struct kvm_vpmu_cr3_run *run = &trace->run;
	u64 address_space = cr3 & GENMASK_ULL(51, 12);

	if (run->cycles && run->address_space != address_space)
		vpmu_end_run(trace);

	trace->entered = rdtsc();
	if (!run->cycles) {
		run->address_space = address_space;
		run->start = trace->entered;
		run->cpu = vcpu->cpu;
	}
}

static __always_inline void vpmu_trace_exit(struct vpmu_trace *trace)
{
	trace->run.end = rdtsc();
	trace->run.cycles += trace->run.end - trace->entered;
}

static inline void vpmu_trace_put(struct vpmu_trace *trace)
{
	if (unlikely(trace->run.cycles))
		vpmu_end_run(trace);
}

static inline void vpmu_trace_free(struct vpmu_trace *trace)
{
	kvfree(trace->buffer);
}

#endif /* __KVM_X86_VPMU_TRACE_H */
