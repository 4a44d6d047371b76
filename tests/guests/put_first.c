// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/*
 * put_first PID COMMAND [ARGS]...
 *
 * Runs the command, with real-time priority for it and for the main thread of a VMM. On one CPU the
 * guest then gets on only while both sleep.
 */
#define _GNU_SOURCE
#include <sched.h>

#include "workload.h"

int main(int argc, char **argv)
{
	struct sched_param priority = { 1 };

	/* The VMM may not have started its vCPUs yet, and they must not inherit it. */
	if (argc < 3 ||
	    sched_setscheduler(argument(argc, argv, 1, 0), SCHED_FIFO | SCHED_RESET_ON_FORK, &priority) ||
	    sched_setscheduler(0, SCHED_FIFO, &priority))
		err(2, "it needs a process, a command, and root");
	execvp(argv[2], argv + 2);
	err(127, "%s", argv[2]);
}
