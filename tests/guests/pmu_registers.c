// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/*
 * pmu_registers [MSR VALUE]
 *
 * Prints what CPU 0's PMU holds, as root on the host can see it, or writes one register.
 */
#include "workload.h"

static int msrs;

/* Absent registers count as zero, so each figure is of whichever vendor's the CPU has. */
static uint64_t sum(uint32_t first, uint32_t count)
{
	uint64_t total = 0, value;

	while (count--)
		total += pread(msrs, &value, sizeof(value), first + count) > 0 ? value : 0;
	return total;
}

/* AMD's selectors and counters alternate. */
static uint64_t sum_of_six(uint32_t first)
{
	uint64_t total = 0;

	for (int i = 0; i < 6; i++)
		total += sum(first + 2 * i, 1);
	return total;
}

int main(int argc, char **argv)
{
	uint64_t value = argc > 2 ? strtoull(argv[2], NULL, 0) : 0;

	msrs = open("/dev/cpu/0/msr", O_RDWR);
	if (msrs < 0)
		err(1, "/dev/cpu/0/msr");
	if (argc > 2)
		return pwrite(msrs, &value, sizeof(value), argument(argc, argv, 1, 0)) < 0;

	printf("counters=%" PRIu64 " selectors=%" PRIu64 " status=%" PRIu64 " global_ctrl=%" PRIu64
	       " fixed_ctrl=%" PRIu64 " lvtpc=%" PRIu64 " debugctl=%" PRIu64
	       " force_abort=%" PRIu64 " smis=%" PRIu64 " pebs_enable=%" PRIu64
	       " ds_area=%" PRIu64 " data_cfg=%" PRIu64 " extra_regs=%" PRIu64 " metrics=%" PRIu64
	       " arch_lbr=%" PRIu64 "\n",
	       sum(0xc1, 8) + sum(0x309, 4) + sum_of_six(0xc0010201),
	       sum(0x186, 8) + sum_of_six(0xc0010200),
	       sum(0x38e, 1) + sum(0xc0000300, 1), sum(0x38f, 1) + sum(0xc0000301, 1),
	       sum(0x38d, 1), sum(0x834, 1), sum(0x1d9, 1), sum(0x10f, 1), sum(0x34, 1),
	       sum(0x3f1, 1), sum(0x600, 1), sum(0x3f2, 1), sum(0x1a6, 2) + sum(0x3f6, 2),
	       sum(0x329, 1), sum(0x14ce, 1) + sum(0x1500, 32) + sum(0x1600, 32) +
	       sum(0xc000010e, 2) + sum(0xc0010300, 32));
	return 0;
}
