/* SPDX-License-Identifier: GPL-2.0 WITH Linux-syscall-note */
/*
 * PMU passthrough for KVM, and tracing of address spaces.
 *
 * The capability and ioctl numbers are private, so user space must find the
 * capability before it uses the rest.  Each struct has its size stated, and
 * grows only at its end; in a field that is added later, zero keeps the old
 * behaviour.
 */
#ifndef _UAPI_KVM_VPMU_H
#define _UAPI_KVM_VPMU_H

#include <linux/const.h>
#include <linux/kvm.h>
#include <linux/types.h>

/*
 * KVM_CHECK_EXTENSION returns the ABI's version.
 *
 * KVM_ENABLE_CAP on a VM takes the address of a struct kvm_vpmu_policy in
 * args[0].  The first call comes after the irqchip and before any vCPU; a later
 * one changes the mode, and each vCPU follows before it next enters the guest.
 * It fails with EPERM if it refuses, and then stores the reason in the struct.
 *
 * A vCPU gets the LBR stack if user space puts KVM's LBR format into its
 * IA32_PERF_CAPABILITIES, where passthrough leaves it out by default.
 */
#define KVM_CAP_VPMU			0x56504d55
#define KVM_VPMU_ABI_VERSION		1

/* On /dev/kvm, with the address of a struct kvm_vpmu_info. */
#define KVM_VPMU_QUERY			_IO(KVMIO, 0xf8)

/* On a vCPU.  Returns a file in the format of KVM_GET_STATS_FD.  Exits go by VMX's reasons. */
#define KVM_VPMU_GET_STATS_FD		_IO(KVMIO, 0xf9)

/*
 * A guest that gets an NMI which it cannot explain may have the host look for
 * its sender now.  Returns 0, or -EBUSY if the vCPU asked in the last
 * millisecond.  The host looks within its own bound in any case.
 */
#define KVM_HC_VPMU_REPLAY_NMI		0x56504d55

/* In order of the trust that they place in the guest, with room for more. */
#define KVM_VPMU_MODE_NONE		0
#define KVM_VPMU_MODE_MEDIATED		1
#define KVM_VPMU_MODE_DEFERRED		2
#define KVM_VPMU_MODE_DIRECT		3
#define KVM_VPMU_MODE_TRUSTED		4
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
#define KVM_VPMU_REFUSED_NOT_SHARED	11
#define KVM_VPMU_REFUSED_GUEST_FEATURES	12
#define KVM_VPMU_REFUSED_NO_RAWIO	13
#define KVM_VPMU_REFUSED_SCOPE		14
#define KVM_VPMU_REFUSED_FEATURE	15
#define KVM_VPMU_REFUSED_NOT_ZEN	16

/*
 * What a VM can have beside the counters.  With any of them, each vCPU's CPUID
 * must show perfmon v5 and all of KVM's counters, and may show the features.  The
 * shim adds them to what the guest reads in IA32_PERF_CAPABILITIES, and serves
 * their MSRs to the guest and to user space.  Under emulation they stand still.
 *
 * AMD has only the first, which is LbrExtV2 there and needs PerfMonV2 in CPUID.
 */
#define KVM_VPMU_FEATURE_ARCH_LBR	_BITUL(0)
/* Fixed counter 3 and PERF_METRICS. */
#define KVM_VPMU_FEATURE_TOPDOWN	_BITUL(1)
/* The offcore and frontend registers. */
#define KVM_VPMU_FEATURE_EXTRA_REGS	_BITUL(2)
/* With adaptive records and load latency.  Domain scope cannot have it. */
#define KVM_VPMU_FEATURE_PEBS		_BITUL(3)

#define KVM_VPMU_OWNER_NONE		0
#define KVM_VPMU_OWNER_HOST		1
#define KVM_VPMU_OWNER_GUESTS		2
/* Perf lends each CPU's PMU to whichever guest runs there. */
#define KVM_VPMU_OWNER_SHARED		3

/* As in CPUID leaf 0x1A. */
#define KVM_VPMU_CORE_EFFICIENT		0x20
#define KVM_VPMU_CORE_PERFORMANCE	0x40
#define KVM_VPMU_NR_CORE_TYPES		2

/* The PMU of one kind of core.  An entry without counters is unused. */
struct kvm_vpmu_core {
	/* KVM_VPMU_CORE_* on a hybrid CPU, and zero on any other. */
	__u32 type;
	__u32 nr_gp_counters;
	__u32 nr_fixed_counters;
	/* The KVM_VPMU_FEATURE_* that it can give. */
	__u32 features;
};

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
	struct kvm_vpmu_core cores[KVM_VPMU_NR_CORE_TYPES];
	/* That of the records, if PEBS is among the features. */
	__u32 pebs_format;
};

/* "Never" is stock KVM's emulation, whatever the host's default mode. */
#define KVM_VPMU_SWITCH_NEVER		0
#define KVM_VPMU_SWITCH_ON_PUT		1
#define KVM_VPMU_SWITCH_ON_EXIT		2

#define KVM_VPMU_PMI_TRAPPED		0
#define KVM_VPMU_PMI_DIRECT		1
/* Also lets the guest write LVTPC, and on Intel the selectors.  Needs CAP_SYS_RAWIO. */
#define KVM_VPMU_PMI_TRUSTED		2

#define KVM_VPMU_SCOPE_GUEST		0
/*
 * The host's work on a vCPU's thread counts too.  Needs CAP_SYS_RAWIO and
 * SWITCH_ON_PUT.  The scope cannot change once there is a vCPU.
 */
#define KVM_VPMU_SCOPE_DOMAIN		1

struct kvm_vpmu_policy {
	__u32 size;
	/* Out. */
	__u32 refusal;
	__u32 switch_point;
	__u32 pmi_delivery;
	__u32 scope;
	/* KVM_VPMU_FEATURE_*.  They cannot change once there is a vCPU. */
	__u32 flags;
	/*
	 * A hybrid CPU gives a VM the PMU of one kind of core, and no emulation.
	 * User space must keep the vCPUs there, as they count nothing elsewhere, and
	 * make up their CPUID leaves 0xA and 0x1A, as KVM offers no PMU.  The type
	 * cannot change once there is a vCPU.
	 */
	__u32 core_type;
};

/*
 * KVM_CHECK_EXTENSION returns the size of struct kvm_vpmu_cr3_run, if the CPU
 * has nested paging and, on Intel, unrestricted guests.
 */
#define KVM_CAP_VPMU_CR3		0x56504d56

/*
 * On a vCPU.  Returns a file, and traps the guest's writes to CR3 until that is
 * closed.  A read gives whole runs from a ring, oldest first, and returns 0 if
 * there is none.  It fails with EBUSY if the vCPU is being traced, and with
 * EOPNOTSUPP if it has nested virtualization or its state is encrypted.
 */
#define KVM_VPMU_TRACE_CR3		_IO(KVMIO, 0xfa)

#define KVM_VPMU_CR3_RING_ENTRIES	32768

/*
 * A vCPU's time in one address space on one CPU.  It ends when CR3 changes and
 * when the vCPU is put, so a signal to its thread brings the ring up to date.
 * Times and cycles are those of the host's TSC.  The two roots that page-table
 * isolation gives a process may share a run, which then has either's address.
 */
struct kvm_vpmu_cr3_run {
	/* CR3, without its PCID and its flags. */
	__u64 address_space;
	__u64 start;
	__u64 end;
	/* Those between start and end that were spent in the guest. */
	__u64 cycles;
	/* Of the runs just before this one that found the ring full. */
	__u64 dropped_cycles;
	__u32 dropped_runs;
	__u32 cpu;
};

#endif /* _UAPI_KVM_VPMU_H */
