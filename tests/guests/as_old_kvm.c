// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/*
 * as_old_kvm COMMAND [ARGS]...
 *
 * Runs the command with a KVM that answers as Linux 5.14's does: it has neither
 * KVM_CAP_PMU_CAPABILITY nor KVM_CAP_XSAVE2, and refuses the calls that go with them.
 */
#include <errno.h>
#include <linux/kvm.h>

#include "filter.h"

/* The headers of an old host lack these. */
#define CAP_XSAVE2 208
#define CAP_PMU_CAPABILITY 212
#define GET_XSAVE2 _IOR(KVMIO, 0xcf, struct kvm_xsave)

int main(int argc, char **argv)
{
	struct sock_filter rules[] = {
		LOAD(nr),
		ALLOW_UNLESS(SYS_ioctl),
		LOAD(args[1]),
		RETURN_IF(KVM_ENABLE_CAP, SECCOMP_RET_ERRNO | EINVAL),
		RETURN_IF(GET_XSAVE2, SECCOMP_RET_ERRNO | EINVAL),
		ALLOW_UNLESS(KVM_CHECK_EXTENSION),
		LOAD(args[2]),
		/* With an errno of zero, the call returns zero. */
		RETURN_IF(CAP_XSAVE2, SECCOMP_RET_ERRNO),
		RETURN_IF(CAP_PMU_CAPABILITY, SECCOMP_RET_ERRNO),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};

	run_filtered((struct sock_fprog){ sizeof(rules) / sizeof(rules[0]), rules }, argc, argv);
}
