/* SPDX-License-Identifier: GPL-2.0 */
/*
 * What differs between kernels.  The shim's other files use only these names, and
 * never test the kernel's version.
 */
#ifndef __KVM_X86_VPMU_COMPAT_H
#define __KVM_X86_VPMU_COMPAT_H

#include <linux/hrtimer.h>
#include <linux/version.h>

#include <asm/msr.h>

#if LINUX_VERSION_MAJOR != 6 || LINUX_VERSION_PATCHLEVEL != 12
#error "The shim needs Linux 6.12"
#endif

/* Stable releases may gain these names along with a backported fix. */
#ifndef rdmsrq
#define rdmsrq(msr, value)		rdmsrl(msr, value)
#endif
#ifndef wrmsrq
#define wrmsrq(msr, value)		wrmsrl(msr, value)
#endif
#ifndef wrmsrq_safe
#define wrmsrq_safe(msr, value)		wrmsrl_safe(msr, value)
#endif

#define vpmu_rdmsr_untraced(msr)	__rdmsr(msr)
#define vpmu_rdpmc(counter)		native_read_pmc(counter)
#define vpmu_guest_has(vcpu, feature)	guest_cpuid_has(vcpu, feature)
#define vpmu_vmx_exit_reason(vcpu)	(to_vmx(vcpu)->exit_reason)

static inline void vpmu_hrtimer_setup(struct hrtimer *timer,
				      enum hrtimer_restart (*function)(struct hrtimer *))
{
	hrtimer_init(timer, CLOCK_MONOTONIC, HRTIMER_MODE_REL_PINNED_HARD);
	timer->function = function;
}

#endif /* __KVM_X86_VPMU_COMPAT_H */
