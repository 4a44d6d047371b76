// SPDX-License-Identifier: GPL-2.0
/*
 * For a guest with direct PMI delivery: tells the host of NMIs that nothing here
 * can explain.  They may be the host's, which then need not wait for its timer.
 */
#include <linux/kvm_para.h>
#include <linux/module.h>

#include <asm/nmi.h>

#include "kvm_vpmu.h"

static int report_unknown_nmi(unsigned int type, struct pt_regs *regs)
{
	kvm_hypercall0(KVM_HC_VPMU_REPLAY_NMI);

	/* It may equally be meant for this guest, as a call for a crash dump is. */
	return NMI_DONE;
}

static int __init vpmu_guest_init(void)
{
	if (!kvm_para_available())
		return -ENODEV;
	return register_nmi_handler(NMI_UNKNOWN, report_unknown_nmi, NMI_FLAG_FIRST,
				    KBUILD_MODNAME);
}
module_init(vpmu_guest_init);

static void __exit vpmu_guest_exit(void)
{
	unregister_nmi_handler(NMI_UNKNOWN, KBUILD_MODNAME);
}
module_exit(vpmu_guest_exit);

MODULE_DESCRIPTION("Reports unknown NMIs to a KVM host with PMU passthrough");
MODULE_LICENSE("GPL");
