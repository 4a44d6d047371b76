// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/*
 * time_gaps
 *
 * Reads the TSC for some seconds, and prints the parts in a million of that time for which something
 * else had the CPU. Unlike a program's time, that does not vary with the speed of a shared core.
 */
#include "workload.h"

#define TICKS 8000000000
/* A turn of the loop takes a tenth of this, even when it is translated. */
#define LEAST_GAP 2000

int main(void)
{
	uint64_t start = __rdtsc(), last = start, lost = 0;

	while (last - start < TICKS) {
		uint64_t now = __rdtsc();

		lost += now - last > LEAST_GAP ? now - last : 0;
		last = now;
	}
	printf("lost=%" PRIu64 "\n", lost * 1000000 / (last - start));
	return 0;
}
