/* SPDX-License-Identifier: GPL-2.0 */
/* The shim on SVM, which traces address spaces and has no passthrough. */
#ifndef __KVM_X86_SVM_VPMU_H
#define __KVM_X86_SVM_VPMU_H

#include "common/vpmu.h"

void svm_vpmu_init(void);
void svm_vpmu_trace_enter(struct kvm_vcpu *vcpu);
fastpath_t svm_vpmu_fastpath_cr3(struct kvm_vcpu *vcpu);

/* The hook patch adds this to svm.c. */
void svm_flush_guest_tlb(struct kvm_vcpu *vcpu);

#endif /* __KVM_X86_SVM_VPMU_H */
