// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/*
 * split_time TURNS...
 *
 * Starts a process for each argument, which spends four fifths of its turns in most() and the others
 * in rest(). Prints the energy of each by the lab's own account, and the ticks that they took together.
 */
#include <sys/prctl.h>
#include <sys/wait.h>

#include "workload.h"

static void __attribute__((noipa)) most(uint64_t turns)
{
	while (turns--)
		asm volatile("");
}

static void __attribute__((noipa)) rest(uint64_t turns)
{
	while (turns--)
		asm volatile("");
}

int main(int argc, char **argv)
{
	struct cost start = begin_measuring();

	for (int index = 1; index < argc; index++) {
		uint64_t turns = argument(argc, argv, index, 0);
		char name[24];

		if (fork())
			continue;
		snprintf(name, sizeof(name), "worker%d", index);
		prctl(PR_SET_NAME, name);
		ask_lab(LAB_OPEN_ACCOUNT);
		most(turns / 5 * 4);
		rest(turns / 5);
		printf("%s=%" PRIu64 "\n", name, ask_lab(LAB_READ_ACCOUNT));
		return 0;
	}
	while (wait(NULL) > 0)
		;
	print_cost(end_measuring(start));
	return 0;
}
