/* SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause */
/* What the workloads share. Each prints its results as one line of name=value pairs. */
#ifndef WORKLOAD_H
#define WORKLOAD_H

#include <err.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/perf_event.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <x86intrin.h>

#define PAGE_SIZE 4096

enum exit_reason {
	EXIT_EXTERNAL_INTERRUPT = 1,
	EXIT_RDPMC = 15,
	EXIT_PREEMPTION_TIMER = 52,
	EXIT_ANY = 0xffff,
};

/* What the emulator can be asked, beside the exits of a reason. */
enum lab_request {
	LAB_MSR_ACCESSES = 0x10000,
	LAB_OPEN_PROFILE,
	LAB_CLOSE_PROFILE,
	/* Starts an account at zero for the caller's CR3, in its VM or in the host. */
	LAB_OPEN_ACCOUNT,
	/* The dynamic energy, in nanojoules, of all that has run under that CR3 since. */
	LAB_READ_ACCOUNT,
	/* Sets the RAPL counter to a joule before its wrap. */
	LAB_APPROACH_WRAP,
};

/*
 * Asks the lab's emulator, and not the hypervisor under test. On a real CPU the prefetch does
 * nothing, and the answer is always zero.
 */
static inline uint64_t ask_lab(uint32_t request)
{
	uint32_t low = 0, high = 0;

	asm volatile("prefetchnta (%3)"
		     : "+a"(low), "+d"(high)
		     : "c"(request), "r"(0x4c41424558495453));
	return (uint64_t)high << 32 | low;
}

/* The machine's VM exits so far. */
static inline uint64_t lab_exits(enum exit_reason reason)
{
	return ask_lab(reason);
}

/* Timers come when they come, whatever the workload does. */
static inline uint64_t lab_exits_but_timers(void)
{
	uint64_t all, timers;

	do {
		all = lab_exits(EXIT_ANY);
		timers = lab_exits(EXIT_EXTERNAL_INTERRUPT) + lab_exits(EXIT_PREEMPTION_TIMER);
	} while (all != lab_exits(EXIT_ANY));
	return all - timers;
}

struct cost {
	uint64_t exits, msr_accesses, ticks;
};

/* Begins the measured part of a workload, which is also all that `xtask lab --profile` counts. */
static inline struct cost begin_measuring(void)
{
	ask_lab(LAB_OPEN_PROFILE);
	return (struct cost){ lab_exits_but_timers(), ask_lab(LAB_MSR_ACCESSES), __rdtsc() };
}

static inline struct cost end_measuring(struct cost start)
{
	uint64_t ticks = __rdtsc() - start.ticks;

	ask_lab(LAB_CLOSE_PROFILE);
	return (struct cost){ lab_exits_but_timers() - start.exits,
			      ask_lab(LAB_MSR_ACCESSES) - start.msr_accesses, ticks };
}

static inline void print_cost(struct cost cost)
{
	printf("exits=%" PRIu64 " msr_accesses=%" PRIu64 " ticks=%" PRIu64 "\n", cost.exits,
	       cost.msr_accesses, cost.ticks);
}

static inline uint64_t argument(int argc, char **argv, int index, uint64_t otherwise)
{
	uint64_t value;
	char *end;

	if (index >= argc)
		return otherwise;
	value = strtoull(argv[index], &end, 0);
	if (*end || !value)
		errx(2, "%s is not a positive number", argv[index]);
	return value;
}

#define THIS_TASK (-1)

/* Opens an event on a CPU, or on THIS_TASK wherever it runs. */
static inline int open_event(int cpu, struct perf_event_attr attr)
{
	int event;

	attr.size = sizeof(attr);
	event = syscall(SYS_perf_event_open, &attr, cpu == THIS_TASK ? 0 : -1, cpu, -1, 0);
	if (event < 0)
		err(1, "perf_event_open");
	return event;
}

static inline uint64_t read_event(int event)
{
	uint64_t count;

	if (read(event, &count, sizeof(count)) != sizeof(count))
		err(1, "reading the event");
	return count;
}

static inline struct perf_event_mmap_page *map_event(int event, size_t data_pages)
{
	void *ring = mmap(NULL, (1 + data_pages) * PAGE_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED,
			  event, 0);

	if (ring == MAP_FAILED)
		err(1, "mapping the event");
	return ring;
}

#endif
