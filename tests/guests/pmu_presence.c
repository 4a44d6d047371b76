// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/* Looks for a PMU both ways: in CPUID, and by reading one of its MSRs regardless. */
#include <cpuid.h>

#include "workload.h"

#define MSR_GLOBAL_CTRL 0x38f

int main(void)
{
	int msrs = open("/dev/cpu/0/msr", O_RDONLY);
	unsigned int eax, ebx, ecx, edx;
	uint64_t value;

	if (msrs < 0)
		err(1, "/dev/cpu/0/msr");
	__cpuid(0xa, eax, ebx, ecx, edx);
	printf("leaf_0xa=%u global_ctrl_readable=%d\n", eax,
	       pread(msrs, &value, sizeof(value), MSR_GLOBAL_CTRL) > 0);
	return 0;
}
