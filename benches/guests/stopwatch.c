// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/*
 * stopwatch COMMAND [ARGS]...
 *
 * Runs the command, and passes each line of its output on with the ticks since its start, as at=N,
 * and its process ID.
 */
#include <sched.h>
#include <sys/personality.h>
#include <sys/wait.h>

#include "workload.h"

int main(int argc, char **argv)
{
	struct sched_param priority = { 1 };
	int output[2], status;
	uint64_t start;
	char line[256];
	pid_t child;

	if (argc < 2 || pipe(output))
		errx(2, "usage: stopwatch COMMAND [ARGS]...");
	start = __rdtsc();
	child = fork();
	if (!child) {
		dup2(output[1], STDOUT_FILENO);
		/* Which pages of its code are resident would otherwise vary by 300 KiB between runs. */
		personality(ADDR_NO_RANDOMIZE);
		execvp(argv[1], argv + 1);
		err(127, "%s", argv[1]);
	}
	dup2(output[0], STDIN_FILENO);
	close(output[1]);
	/* So as to see a line at once. It takes root. */
	sched_setscheduler(0, SCHED_FIFO, &priority);

	while (fgets(line, sizeof(line), stdin)) {
		uint64_t ticks = __rdtsc() - start;

		printf("%.*s at=%" PRIu64 " pid=%d\n", (int)strcspn(line, "\r\n"), line, ticks, child);
		fflush(stdout);
	}
	return wait(&status) == child && WIFEXITED(status) ? WEXITSTATUS(status) : 1;
}
