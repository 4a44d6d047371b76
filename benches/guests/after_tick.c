// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/*
 * after_tick COMMAND [ARGS]...
 *
 * Runs the command just after a timer tick. The scheduler takes the CPU from a busy task only at
 * ticks, so how long others starve depends on where between two the task began.
 */
#include <time.h>

#include "workload.h"

int main(int argc, char **argv)
{
	struct timespec tick, start;

	if (argc < 2)
		errx(2, "usage: after_tick COMMAND [ARGS]...");

	/* Linux aligns its ticks to whole multiples of their period. */
	clock_getres(CLOCK_MONOTONIC_COARSE, &tick);
	clock_gettime(CLOCK_MONOTONIC, &start);
	start.tv_nsec += 2 * tick.tv_nsec - start.tv_nsec % tick.tv_nsec;
	start.tv_sec += start.tv_nsec / 1000000000;
	start.tv_nsec %= 1000000000;
	clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &start, NULL);

	execv(argv[1], argv + 1);
	err(127, "%s", argv[1]);
}
