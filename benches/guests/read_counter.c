// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/*
 * read_counter [READS]
 *
 * Reads the count of its own instructions with RDPMC, READS times (1,000) after a first reading.
 * Three instructions separate each reading from the next.
 */
#include "workload.h"

int main(int argc, char **argv)
{
	uint64_t reads = argument(argc, argv, 1, 1000), exits, rdpmc_exits;
	struct perf_event_mmap_page *page = map_event(open_event(THIS_TASK, (struct perf_event_attr){
		.type = PERF_TYPE_HARDWARE,
		.config = PERF_COUNT_HW_INSTRUCTIONS,
		.exclude_kernel = 1,
		.pinned = 1,
	}), 0);
	uint32_t first, last;

	if (!page->cap_user_rdpmc || !page->index)
		errx(1, "the kernel does not allow RDPMC");

	exits = lab_exits_but_timers();
	rdpmc_exits = lab_exits(EXIT_RDPMC);
	asm volatile("	rdpmc\n"
		     "	mov %%eax, %[first]\n"
		     "	nop\n"
		     "1:	rdpmc\n"
		     "	dec %[left]\n"
		     "	jnz 1b\n"
		     : [first] "=&r"(first), "=&a"(last), [left] "+&r"(reads)
		     : "c"(page->index - 1)
		     : "rdx", "cc");
	rdpmc_exits = lab_exits(EXIT_RDPMC) - rdpmc_exits;
	exits = lab_exits_but_timers() - exits;

	printf("instructions=%" PRIu32 " exits=%" PRIu64 " rdpmc_exits=%" PRIu64 "\n", last - first,
	       exits, rdpmc_exits);
	return 0;
}
