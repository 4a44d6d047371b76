// SPDX-License-Identifier: GPL-2.0
/* PMU passthrough: the vendor's operations, as static calls. */
#include "x86.h"
#include "pmu.h"
#include "vpmu.h"

#define CORE_TYPE_LEAF	0x1a
#define CORE_TYPE_SHIFT	24

struct vpmu_vendor vpmu_vendor __read_mostly;
EXPORT_SYMBOL_FOR_KVM_INTERNAL(vpmu_vendor);

DEFINE_PER_CPU(struct kvm_vcpu *, vpmu_loaded_vcpu);

#define DEFINE_CALL(name)	DEFINE_STATIC_CALL_RET0(vpmu_op_##name, *vpmu_vendor.ops.name);
VPMU_FOR_EACH_OP(DEFINE_CALL)

#define UPDATE_CALL(name) \
	static_call_update(vpmu_op_##name, vpmu_vendor.ops.name ?: (void *)__static_call_return0);

void vpmu_set_vendor(const struct vpmu_vendor *vendor)
{
	vpmu_vendor = *vendor;
	VPMU_FOR_EACH_OP(UPDATE_CALL)
}

static bool pmu_was_enabled;

/* On a hybrid CPU, KVM is about to clear its parameter for good. */
void vpmu_note_enable_pmu(void)
{
	pmu_was_enabled |= enable_pmu;
}

bool vpmu_pmu_is_permitted(void)
{
	return cpu_feature_enabled(X86_FEATURE_HYBRID_CPU) ? pmu_was_enabled : enable_pmu;
}
EXPORT_SYMBOL_FOR_KVM_INTERNAL(vpmu_pmu_is_permitted);

static DEFINE_PER_CPU(u8, core_type);

/* Only for a hybrid CPU.  CPUID is slow, and a CPU may have been offline so far. */
u8 vpmu_this_core_type(void)
{
	if (!this_cpu_read(core_type))
		this_cpu_write(core_type, cpuid_eax(CORE_TYPE_LEAF) >> CORE_TYPE_SHIFT);
	return this_cpu_read(core_type);
}
EXPORT_SYMBOL_FOR_KVM_INTERNAL(vpmu_this_core_type);

/* Returns an entry without counters if there is no such core. */
const struct kvm_vpmu_core *vpmu_find_core(u32 type)
{
	static const struct kvm_vpmu_core none;
	u32 i;

	for (i = 0; i < KVM_VPMU_NR_CORE_TYPES; i++) {
		if (vpmu_vendor.cores[i].type == type)
			return &vpmu_vendor.cores[i];
	}
	return &none;
}
