// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/*
 * io_or_compute [TURNS]
 *
 * Counts the cycles, in every ring, of TURNS (1,000) reads of a port that the VMM emulates,
 * of a thousand times as many turns of an empty loop, and of reading 4 MiB of /dev/vda, if there is one.
 */
#define _GNU_SOURCE
#include <sys/io.h>

#include "workload.h"

/* The console's line status, which can be read with no effect. */
#define PORT 0x3fd

#define DISK_BYTES (4 << 20)

static void count_disk(int event)
{
	int disk = open("/dev/vda", O_RDONLY | O_DIRECT);
	uint64_t start;
	void *buffer;

	if (disk < 0)
		return;
	buffer = mmap(NULL, DISK_BYTES, PROT_READ | PROT_WRITE,
		      MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
	start = read_event(event);
	if (read(disk, buffer, DISK_BYTES) != DISK_BYTES)
		err(1, "reading the disk");
	printf("disk=%" PRIu64 "\n", read_event(event) - start);
	close(disk);
}

int main(int argc, char **argv)
{
	uint64_t turns = argument(argc, argv, 1, 1000), start, middle;
	int event = open_event(THIS_TASK, (struct perf_event_attr){
		.type = PERF_TYPE_HARDWARE,
		.config = PERF_COUNT_HW_CPU_CYCLES,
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
	count_disk(event);
	return 0;
}
