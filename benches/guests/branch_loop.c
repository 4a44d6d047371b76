// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/*
 * branch_loop [BRANCHES [PERIOD [cpu-wide | lbr | pebs | pebs-lbr]]]
 *
 * Runs a loop of BRANCHES user branches (100,000) and samples every PERIOD-th (100). The count is
 * one more than BRANCHES, as the SYSCALL that stops the event is a branch too. A CPU-wide
 * event is on CPU 0, and counts whatever else runs there. With lbr, each sample has the last
 * conditional branches. Those that are not the loop's own are counted as foreign, and depth is the
 * fewest that a sample has, or zero if none has a stack. With pebs, the samples are precise, and
 * Linux lets a buffer of them fill before it takes a PMI.
 */
#include <stdbool.h>
#include <sys/ioctl.h>

#include "workload.h"

/* Room for 32,768 samples, or 650 with branches, and within what an ordinary user may lock. */
#define DATA_PAGES 128

extern const char loop_start[], loop_end[];

/* In assembly, so that no branch of the compiler's or the C library's is counted. */
static void __attribute__((noipa)) run_counted_loop(int event, uint64_t branches)
{
	asm volatile("	mov %[ioctl], %%eax\n"
		     "	mov %[enable], %%esi\n"
		     "	syscall\n"
		     "loop_start:\n"
		     "	dec %[left]\n"
		     "	jnz loop_start\n"
		     "loop_end:\n"
		     "	mov %[ioctl], %%eax\n"
		     "	mov %[disable], %%esi\n"
		     "	syscall\n"
		     : [left] "+&r"(branches)
		     : "D"(event), "d"(0), [ioctl] "i"(SYS_ioctl), [enable] "i"(PERF_EVENT_IOC_ENABLE),
		       [disable] "i"(PERF_EVENT_IOC_DISABLE)
		     : "rax", "rcx", "rsi", "r11", "cc", "memory");
}

static int open_branch_sampler(uint64_t period, int cpu, bool lbr, bool pebs)
{
	return open_event(cpu, (struct perf_event_attr){
		.type = PERF_TYPE_HARDWARE,
		.config = PERF_COUNT_HW_BRANCH_INSTRUCTIONS,
		.sample_period = period,
		.sample_type = PERF_SAMPLE_IP | (lbr ? PERF_SAMPLE_BRANCH_STACK : 0),
		/* The return from a timer's interrupt would take an entry, which perf then drops. */
		.branch_sample_type = lbr ? PERF_SAMPLE_BRANCH_COND : 0,
		.context_switch = lbr,
		.precise_ip = pebs ? 2 : 0,
		.disabled = 1,
		.exclude_kernel = 1,
	});
}

int main(int argc, char **argv)
{
	uint64_t branches = argument(argc, argv, 1, 100000), period = argument(argc, argv, 2, 100);
	uint64_t samples = 0, at_loop = 0, throttles = 0, depth = UINT64_MAX, foreign = 0;
	const char *kind = argc > 3 ? argv[3] : "";
	bool lbr = strstr(kind, "lbr"), pebs = strstr(kind, "pebs"), switched = false;
	struct perf_event_mmap_page *ring;
	struct cost cost;
	int event;

	/* On stock KVM, the host's first perf event stalls the guest for a long time. */
	run_counted_loop(open_branch_sampler(period, THIS_TASK, lbr, pebs),
			 2 * period < branches ? 2 * period : 1);

	event = open_branch_sampler(period, strcmp(kind, "cpu-wide") ? THIS_TASK : 0, lbr, pebs);
	ring = map_event(event, DATA_PAGES);

	cost = begin_measuring();
	run_counted_loop(event, branches);
	cost = end_measuring(cost);

	for (uint64_t offset = 0; offset < ring->data_head;) {
		const struct {
			struct perf_event_header header;
			const char *ip;
			uint64_t nr_branches;
			struct perf_branch_entry branches[];
		} *record = (void *)((char *)ring + ring->data_offset + offset);

		if (record->header.type == PERF_RECORD_SAMPLE) {
			samples++;
			at_loop += record->ip >= loop_start && record->ip <= loop_end;
			for (uint64_t i = 0; lbr && i < record->nr_branches; i++)
				foreign += record->branches[i].to != (uintptr_t)loop_start;
			/* Linux empties the stack as it switches to a task, so the next may be short. */
			if (lbr && !switched && record->nr_branches < depth)
				depth = record->nr_branches;
			switched = false;
		}
		switched |= record->header.type == PERF_RECORD_SWITCH;
		throttles += record->header.type == PERF_RECORD_THROTTLE;
		offset += record->header.size;
	}

	printf("count=%" PRIu64 " samples=%" PRIu64 " at_loop=%" PRIu64 " throttles=%" PRIu64
	       " depth=%" PRIu64 " foreign=%" PRIu64 " ",
	       read_event(event), samples, at_loop, throttles, depth == UINT64_MAX ? 0 : depth,
	       foreign);
	print_cost(cost);
	return 0;
}
