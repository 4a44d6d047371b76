/* SPDX-License-Identifier: GPL-2.0 WITH Linux-syscall-note */
/*
 * PMU passthrough for KVM on Intel.
 *
 * The capability and ioctl numbers are private, so user space must find the
 * capability before it uses the rest.  Each struct begins with its size and
 * grows only at its end; in a field that is added later, zero keeps the old
 * behaviour.
 */
#ifndef _UAPI_KVM_VPMU_H
#define _UAPI_KVM_VPMU_H

#include <linux/kvm.h>
#include <linux/types.h>

/*
 * KVM_CHECK_EXTENSION returns the ABI's version.
 *
 * KVM_ENABLE_CAP on a VM takes the address of a struct kvm_vpmu_policy in
 * args[0].  It comes once, after the irqchip and before the first vCPU.  It
 * fails with EPERM if it refuses, and then stores the reason in the struct.
 */
#define KVM_CAP_VPMU			0x56504d55
#define KVM_VPMU_ABI_VERSION		1

/* On /dev/kvm, with the address of a struct kvm_vpmu_info. */
#define KVM_VPMU_QUERY			_IO(KVMIO, 0xf8)

/* On a vCPU.  Returns a file in the format of KVM_GET_STATS_FD. */
#define KVM_VPMU_GET_STATS_FD		_IO(KVMIO, 0xf9)

/* In order of the trust that they place in the guest, with room for more. */
#define KVM_VPMU_MODE_NONE		0
#define KVM_VPMU_MODE_DEFERRED		2
#define KVM_VPMU_MODE_DIRECT		3
#define KVM_VPMU_NR_MODES		8

#define KVM_VPMU_ACCEPTED		0
#define KVM_VPMU_REFUSED_UNKNOWN_MODE	1
#define KVM_VPMU_REFUSED_NO_PMU		2
#define KVM_VPMU_REFUSED_HYBRID		3
#define KVM_VPMU_REFUSED_VERSION	4
#define KVM_VPMU_REFUSED_NO_FULL_WIDTH	5
#define KVM_VPMU_REFUSED_VMX_SETUP	6
#define KVM_VPMU_REFUSED_FRED		7
#define KVM_VPMU_REFUSED_NOT_PERMITTED	8
#define KVM_VPMU_REFUSED_PMU_BUSY	9
#define KVM_VPMU_REFUSED_NO_IRQCHIP	10
#define KVM_VPMU_REFUSED_TOO_LATE	11

#define KVM_VPMU_OWNER_NONE		0
#define KVM_VPMU_OWNER_HOST		1
#define KVM_VPMU_OWNER_GUESTS		2

struct kvm_vpmu_info {
	/* In: the caller's size.  Out: how many bytes the kernel filled. */
	__u32 size;
	__u32 owner;
	__u32 nr_vms;
	/* The hardware's, of which a guest may be shown fewer. */
	__u32 perfmon_version;
	__u32 nr_gp_counters;
	__u32 nr_fixed_counters;
	/* By mode.  Who owns the PMU at the moment plays no part. */
	__u32 refusals[KVM_VPMU_NR_MODES];
};

#define KVM_VPMU_SWITCH_ON_PUT		0

#define KVM_VPMU_PMI_TRAPPED		0
#define KVM_VPMU_PMI_DIRECT		1

#define KVM_VPMU_SCOPE_GUEST		0

struct kvm_vpmu_policy {
	__u32 size;
	/* Out. */
	__u32 refusal;
	__u32 switch_point;
	__u32 pmi_delivery;
	__u32 scope;
	/* Must be zero. */
	__u32 flags;
};

#endif /* _UAPI_KVM_VPMU_H */
