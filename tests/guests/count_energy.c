// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/* count_energy FILE: keeps the microjoules of 10 W in the file, for a machine that has no RAPL. */
#include <sched.h>
#include <time.h>

#include "workload.h"

int main(int argc, char **argv)
{
	int file = argc == 2 ? open(argv[1], O_WRONLY | O_CREAT, 0600) : -1;
	struct sched_param priority = { 3 };
	struct timespec now;
	char digits[32];

	/* Ahead of the reader, which must never find it standing still. */
	if (file < 0 || sched_setscheduler(0, SCHED_FIFO, &priority))
		err(2, "it needs a file, and root");
	for (;;) {
		clock_gettime(CLOCK_MONOTONIC, &now);
		snprintf(digits, sizeof(digits), "%019ld\n", now.tv_sec * 10000000 + now.tv_nsec / 100);
		if (pwrite(file, digits, strlen(digits), 0) < 0)
			err(1, "%s", argv[1]);
		usleep(4000);
	}
}
