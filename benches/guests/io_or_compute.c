// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/*
 * io_or_compute [TURNS]
 *
 * Counts the instructions, in every ring, of TURNS (1,000) reads of a port that the VMM emulates,
 * and of a thousand times as many turns of an empty loop.
 */
#include <sys/io.h>

#include "workload.h"

/* The console's line status, which can be read with no effect. */
#define PORT 0x3fd

int main(int argc, char **argv)
{
	uint64_t turns = argument(argc, argv, 1, 1000), start, middle;
	int event = open_event(THIS_TASK, (struct perf_event_attr){
		.type = PERF_TYPE_HARDWARE,
		.config = PERF_COUNT_HW_INSTRUCTIONS,
	});

	if (ioperm(PORT, 1, 1))
		err(1, "ioperm");

	start = read_event(event);
	for (uint64_t left = turns; left; left--)
		inb(PORT);
	middle = read_event(event);
	for (uint64_t left = 1000 * turns; left; left--)
		asm volatile("");

	printf("io=%" PRIu64 " compute=%" PRIu64 "\n", middle - start, read_event(event) - middle);
	return 0;
}
