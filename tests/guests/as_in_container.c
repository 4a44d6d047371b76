// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/*
 * as_in_container COMMAND [ARGS]...
 *
 * Runs the command with neither KVM nor perf events, whatever the machine has and whoever the user is.
 */
#include <errno.h>
#include <linux/kvm.h>

#include "filter.h"

int main(int argc, char **argv)
{
	struct sock_filter rules[] = {
		LOAD(nr),
		RETURN_IF(SYS_perf_event_open, SECCOMP_RET_ERRNO | EPERM),
		ALLOW_UNLESS(SYS_ioctl),
		LOAD(args[1]),
		BPF_STMT(BPF_ALU | BPF_AND | BPF_K, _IOC_TYPEMASK << _IOC_TYPESHIFT),
		RETURN_IF(KVMIO << _IOC_TYPESHIFT, SECCOMP_RET_ERRNO | EPERM),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};

	run_filtered((struct sock_fprog){ sizeof(rules) / sizeof(rules[0]), rules }, argc, argv);
}
