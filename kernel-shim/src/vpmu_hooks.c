// SPDX-License-Identifier: GPL-2.0
#include "vpmu_hooks.h"

const struct kvm_vpmu_ops *kvm_vpmu_ops __read_mostly;

DEFINE_STATIC_CALL_RET0(kvm_vpmu_count_emulated, *kvm_vpmu_ops->count_emulated);

void kvm_vpmu_set_ops(const struct kvm_vpmu_ops *ops)
{
	kvm_vpmu_ops = ops;
	static_call_update(kvm_vpmu_count_emulated,
			   ops ? ops->count_emulated : (void *)__static_call_return0);
}
EXPORT_SYMBOL_GPL(kvm_vpmu_set_ops);
