// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/*
 * Two processes fill some of their AVX-512 registers, yield to each other or take a signal, and count
 * the times that the registers have changed.
 */
#include <signal.h>
#include <sys/wait.h>

#include "workload.h"

struct vectors {
	uint64_t zmm[32][8], masks[8];
};

static void ignore(int signal)
{
	(void)signal;
}

/* The rest stay in their initial state, which XSAVE treats apart. */
static void fill_some_components(struct vectors *vectors)
{
	int components = rand();

	for (int index = 0; index < 32; index++)
		for (int word = 0; word < 8; word++) {
			int component = index >= 16 ? 3 : word >= 4 ? 2 : word / 2;

			vectors->zmm[index][word] = components >> component & 1 ? rand() : 0;
			vectors->masks[word] = components >> 4 & 1 ? rand() : 0;
		}
}

#define EACH_ZMM ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31;"
#define EACH_MASK ".irp n,0,1,2,3,4,5,6,7;"

static void __attribute__((noipa)) call_with(const struct vectors *before, struct vectors *after, long call, long pid)
{
	asm volatile(EACH_ZMM "vmovdqu64 \\n*64(%1), %%zmm\\n; .endr;"
		     EACH_MASK "kmovq 2048+\\n*8(%1), %%k\\n; .endr;"
		     "syscall;"
		     EACH_ZMM "vmovdqu64 %%zmm\\n, \\n*64(%2); .endr;"
		     EACH_MASK "kmovq %%k\\n, 2048+\\n*8(%2); .endr"
		     : "+a"(call) : "r"(before), "r"(after), "D"(pid), "S"(SIGUSR1) : "rcx", "r11", "memory");
}

int main(void)
{
	struct vectors before, after;
	int changed = 0;

	signal(SIGUSR1, ignore);
	srand(!fork());
	for (int turn = 0; turn < 128; turn++) {
		fill_some_components(&before);
		call_with(&before, &after, turn % 2 ? SYS_sched_yield : SYS_kill, getpid());
		changed += memcmp(&before, &after, sizeof(before)) != 0;
	}
	wait(NULL);
	printf("changed=%d\n", changed);
	return 0;
}
