// SPDX-License-Identifier: GPL-2.0
/* PMU passthrough: a vCPU's life, and its changes of mode. */
#define pr_fmt(fmt) KBUILD_MODNAME ": " fmt

#include "x86.h"
#include "pmu.h"
#include "vpmu.h"

void vpmu_vcpu_create(struct kvm_vcpu *vcpu)
{
	struct vpmu_vm *vm = to_vpmu_vm(vcpu->kvm);
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);

	vpmu->domain_scope = READ_ONCE(vm->domain_scope);
	vpmu->features = READ_ONCE(vm->features);
	vpmu->core = *vpmu_find_core(READ_ONCE(vm->core_type));
	vpmu_nmi_vcpu_init(vcpu);
}
EXPORT_SYMBOL_FOR_KVM_INTERNAL(vpmu_vcpu_create);

void vpmu_vcpu_free(struct kvm_vcpu *vcpu)
{
	vpmu_leave_thread(vcpu);
	irq_work_sync(&to_vpmu(vcpu)->kick);
	vpmu_trace_free(&to_vpmu(vcpu)->trace);
}
EXPORT_SYMBOL_FOR_KVM_INTERNAL(vpmu_vcpu_free);

/* Checks what user space has set up, none of which can change once the vCPU has run. */
static bool vcpu_may_run(struct kvm_vcpu *vcpu)
{
	struct vpmu_vm *vm = to_vpmu_vm(vcpu->kvm);
	const char *obstacle;

	if (vpmu_has_run(vcpu) || !vpmu_serves(vcpu->kvm))
		return true;

	obstacle = vpmu_call(obstacle)(vcpu);
	if (!obstacle && READ_ONCE(vm->mode) && !vpmu_take_pmu(vm))
		obstacle = "a host whose perf has the PMU";
	WRITE_ONCE(to_vpmu(vcpu)->unfit, !!obstacle);
	WRITE_ONCE(to_vpmu(vcpu)->mode_is_stale, true);
	kvm_make_request(KVM_REQ_PMU, vcpu);

	if (!obstacle || !READ_ONCE(vm->mode))
		return true;

	/* A VMM that never asked for passthrough must not fail for want of it. */
	pr_info_ratelimited("no PMU passthrough for a vCPU with %s\n", obstacle);
	return !READ_ONCE(vm->asked);
}

int vpmu_pre_run(struct kvm_vcpu *vcpu)
{
	return vcpu_may_run(vcpu) ? vpmu_follow_thread(vcpu) : -EINVAL;
}
EXPORT_SYMBOL_FOR_KVM_INTERNAL(vpmu_pre_run);

/*
 * After a write to a running counter, its perf event overflows late by as many
 * events as it had counted.  The counter may so have wrapped with its PMI still
 * to come.  If perf has just raised that, the two requests are one.
 */
static void take_counter_from_perf(struct kvm_pmc *pmc)
{
	bool interrupts = pmc->perf_event && pmc->intr;
	u64 start = pmc->counter;

	kvm_pmu_release_event(pmc);
	if (interrupts && pmc->counter < start) {
		pmc_to_pmu(pmc)->global_status |= BIT_ULL(pmc->idx);
		kvm_make_request(KVM_REQ_PMI, pmc->vcpu);
	}
}

/* The counts pass through struct kvm_pmu, so a change of mode loses none. */
static void follow_vm_mode(struct kvm_vcpu *vcpu)
{
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);
	struct kvm_pmu *pmu = vcpu_to_pmu(vcpu);
	u8 mode = READ_ONCE(to_vpmu_vm(vcpu->kvm)->mode);
	struct kvm_pmc *pmc;
	int i;

	vpmu_put(vcpu);
	mode = vpmu_call(change_mode)(vcpu, vpmu->unfit ? KVM_VPMU_MODE_NONE : mode);

	if (mode && !vpmu->mode) {
		kvm_for_each_pmc(pmu, pmc, i, pmu->all_valid_pmc_idx)
			take_counter_from_perf(pmc);
	} else if (!mode && vpmu->mode) {
		vpmu_settle_pmi(vcpu);
		vpmu->pmi_in_service = false;
		kvm_for_each_pmc(pmu, pmc, i, pmu->all_valid_pmc_idx)
			kvm_pmu_request_counter_reprogram(pmc);
	}

	vpmu->mode = mode;
	vpmu->nmi_history.strikes = 0;
}

/* Serves KVM_REQ_PMU: a selector, the event filter or the VM's mode has changed. */
bool vpmu_reprogram(struct kvm_vcpu *vcpu)
{
	struct vpmu_vcpu *vpmu = to_vpmu(vcpu);

	if (unlikely(READ_ONCE(vpmu->mode_is_stale)) && xchg(&vpmu->mode_is_stale, false))
		follow_vm_mode(vcpu);

	if (vpmu->mode)
		vpmu_call(program_counters)(vcpu);
	return vpmu->mode;
}
