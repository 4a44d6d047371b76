/* SPDX-License-Identifier: GPL-2.0 */
/*
 * What differs between kernels.  The shim's other files use only these names, and
 * never test the kernel's version.
 */
#ifndef __KVM_X86_VPMU_COMPAT_H
#define __KVM_X86_VPMU_COMPAT_H

#include <linux/hrtimer.h>
#include <linux/perf_event.h>
#include <linux/version.h>

#include <asm/msr.h>
#include <asm/svm.h>

#if LINUX_VERSION_MAJOR == 6 && LINUX_VERSION_PATCHLEVEL == 12

/* Stable releases may gain these names along with a backported fix. */
#ifndef rdmsrq
#define rdmsrq(msr, value)		rdmsrl(msr, value)
#endif
#ifndef wrmsrq
#define wrmsrq(msr, value)		wrmsrl(msr, value)
#endif
#ifndef rdmsrq_safe
#define rdmsrq_safe(msr, value)		rdmsrl_safe(msr, value)
#endif
#ifndef wrmsrq_safe
#define wrmsrq_safe(msr, value)		wrmsrl_safe(msr, value)
#endif
#ifndef PERF_CAP_FW_WRITES
#define PERF_CAP_FW_WRITES		PMU_CAP_FW_WRITES
#endif
#ifndef PERF_CAP_LBR_FMT
#define PERF_CAP_LBR_FMT		PMU_CAP_LBR_FMT
#endif
#ifndef EXPORT_SYMBOL_FOR_KVM_INTERNAL
#define EXPORT_SYMBOL_FOR_KVM_INTERNAL	EXPORT_SYMBOL_GPL
#endif

#define enable_mediated_pmu		false
#define handle_fastpath_wrmsr		handle_fastpath_set_msr_irqoff
#define kvm_emulate_msr_write		kvm_set_msr_with_filter
#define pmc_is_locally_enabled		pmc_speculative_in_use

#define perf_load_guest_context()	BUILD_BUG()
#define perf_put_guest_context()	BUILD_BUG()
#define perf_load_guest_lvtpc(...)	BUILD_BUG()
#define perf_put_guest_lvtpc()		BUILD_BUG()

#define vpmu_rdmsr_untraced(msr)	__rdmsr(msr)
#define vpmu_wrmsr_untraced(msr, value)	native_wrmsrl(msr, value)
#define vpmu_rdpmc(counter)		native_read_pmc(counter)
#define vpmu_guest_has(vcpu, feature)	guest_cpuid_has(vcpu, feature)
#define vpmu_grant(vcpu, feature)	((void)(vcpu), (void)(feature))
#define vpmu_vmx_exit_reason(vcpu)	(to_vmx(vcpu)->exit_reason)
#define vpmu_set_fixed_ctrl(pmu, value)	((pmu)->fixed_ctr_ctrl = (value))

/* A vCPU that has no PMU is spared KVM's search for counters too. */
#define vpmu_trigger_event(vcpu, event)						\
do {										\
	if (!vpmu_retire(vcpu, VPMU_##event) && vcpu_to_pmu(vcpu)->version)	\
		kvm_pmu_trigger_event(vcpu, kvm_pmu_eventsel.event);		\
} while (0)

static inline void vpmu_hrtimer_setup(struct hrtimer *timer,
				      enum hrtimer_restart (*function)(struct hrtimer *))
{
	hrtimer_init(timer, CLOCK_MONOTONIC, HRTIMER_MODE_REL_PINNED_HARD);
	timer->function = function;
}

#elif LINUX_VERSION_MAJOR == 7 && LINUX_VERSION_PATCHLEVEL <= 3

#include <asm/cpuid/api.h>

#define vpmu_rdmsr_untraced(msr)	native_rdmsrq(msr)
#define vpmu_wrmsr_untraced(msr, value)	native_wrmsrq(msr, value)
#define vpmu_rdpmc(counter)		native_read_pmc(counter)
#define vpmu_guest_has(vcpu, feature)	guest_cpu_cap_has(vcpu, feature)
/* What KVM does not offer, the guest's CPUID alone cannot give. */
#define vpmu_grant(vcpu, feature)	guest_cpu_cap_set(vcpu, feature)
#define vpmu_vmx_exit_reason(vcpu)	vmx_get_exit_reason(vcpu)

/* KVM finds what a write changes by comparing it with the second copy. */
#define vpmu_set_fixed_ctrl(pmu, value)	((pmu)->fixed_ctr_ctrl = (pmu)->fixed_ctr_ctrl_hw = (value))

#define vpmu_hrtimer_setup(timer, function) \
	hrtimer_setup(timer, function, CLOCK_MONOTONIC, HRTIMER_MODE_REL_PINNED_HARD)

#else
#error "The shim needs Linux 6.12, or 7.0 to 7.3"
#endif

#ifdef SVM_MISC2_ENABLE_V_LBR
#define VPMU_LBR_VIRTUALIZATION		SVM_MISC2_ENABLE_V_LBR
#define vpmu_vmcb_extensions(vmcb)	((vmcb)->control.misc_ctl2)
#else
#define VPMU_LBR_VIRTUALIZATION		LBR_CTL_ENABLE_MASK
#define vpmu_vmcb_extensions(vmcb)	((vmcb)->control.virt_ext)
#endif

#ifdef CONFIG_KVM_AMD_SEV
#define vpmu_is_sev_guest(vcpu)		(to_kvm_svm((vcpu)->kvm)->sev_info.active)
#else
#define vpmu_is_sev_guest(vcpu)		((void)(vcpu), false)
#endif

#if LINUX_VERSION_MAJOR < 7 || LINUX_VERSION_PATCHLEVEL < 2
#define VCPU_REG_CR3			VCPU_EXREG_CR3
#define vpmu_read_ecx(vcpu)		((u32)kvm_rcx_read(vcpu))
#define vpmu_forget_rip(vcpu)		((vcpu)->arch.regs_avail &= ~BIT(VCPU_REGS_RIP))
#else
#define vpmu_read_ecx(vcpu)		kvm_ecx_read(vcpu)
#define vpmu_forget_rip(vcpu)		kvm_clear_available_registers(vcpu, BIT(VCPU_REG_RIP))
#endif

/* Whether perf can step aside for a guest, and the shim can see its return coming. */
#if defined(CONFIG_PERF_GUEST_MEDIATED_PMU) && defined(CONFIG_TRACEPOINTS) && defined(CONFIG_SMP)
#define VPMU_HAS_GUEST_CONTEXT		true
#else
#define VPMU_HAS_GUEST_CONTEXT		false
#endif

#endif /* __KVM_X86_VPMU_COMPAT_H */
