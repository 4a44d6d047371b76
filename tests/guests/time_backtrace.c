// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/* Has every CPU print a backtrace, which takes an NMI, and says how long the last one took. */
#include <time.h>

#include "workload.h"

static uint64_t now_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

int main(void)
{
	int sysrq = open("/proc/sysrq-trigger", O_WRONLY);
	uint64_t sent = now_ms();

	if (write(sysrq, "l", 1) != 1)
		err(1, "/proc/sysrq-trigger");
	printf("waited_ms=%" PRIu64 "\n", now_ms() - sent);
	return 0;
}
