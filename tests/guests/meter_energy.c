// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/*
 * Spins, has a child spin as long, and sleeps for 120 ms. Prints what powercap, perf's msr events on
 * CPU 0, the TSC and its own account in the lab made of that.
 */
#include <sys/wait.h>

#include "workload.h"

#define PACKAGE "/sys/class/powercap/intel-rapl:0/"
#define SPIN_TICKS 5000000
#define SLEEP_US 120000

enum msr_event { MSR_EVENT_APERF = 1, MSR_EVENT_MPERF };

static uint64_t read_number(const char *path)
{
	FILE *file = fopen(path, "r");
	uint64_t number;

	if (!file || fscanf(file, "%" SCNu64, &number) != 1)
		err(1, "%s", path);
	fclose(file);
	return number;
}

static int open_msr_event(enum msr_event event)
{
	return open_event(0, (struct perf_event_attr){
		.type = read_number("/sys/bus/event_source/devices/msr/type"),
		.config = event,
	});
}

static void spin(void)
{
	for (uint64_t start = __rdtsc(); __rdtsc() - start < SPIN_TICKS;)
		;
}

int main(void)
{
	int aperf = open_msr_event(MSR_EVENT_APERF), mperf = open_msr_event(MSR_EVENT_MPERF);
	uint64_t before = read_number(PACKAGE "energy_uj"), start = __rdtsc();
	uint64_t actual = read_event(aperf), reference = read_event(mperf);
	uint64_t after, elapsed, account;
	pid_t child;

	ask_lab(LAB_OPEN_ACCOUNT);
	spin();
	child = fork();
	if (child < 0)
		err(1, "fork");
	if (!child) {
		spin();
		_exit(0);
	}
	wait(NULL);
	usleep(SLEEP_US);
	account = ask_lab(LAB_READ_ACCOUNT);

	after = read_number(PACKAGE "energy_uj");
	elapsed = __rdtsc() - start;
	actual = read_event(aperf) - actual;
	reference = read_event(mperf) - reference;

	printf("before_uj=%" PRIu64 " after_uj=%" PRIu64 " range_uj=%" PRIu64 " elapsed=%" PRIu64
	       " aperf=%" PRIu64 " mperf=%" PRIu64 " spin=%d account_nj=%" PRIu64 "\n",
	       before, after, read_number(PACKAGE "max_energy_range_uj"), elapsed, actual,
	       reference, SPIN_TICKS, account);
	return 0;
}
