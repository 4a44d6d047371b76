// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/*
 * kill_in_mid_sample mode=MODE TIMES
 *
 * Starts a guest that samples without pause and kills its VMM, a little later each time.
 */
#define _GNU_SOURCE
#include <sched.h>
#include <signal.h>
#include <sys/wait.h>

#include "workload.h"

static void kill_after(const char *mode, useconds_t delay)
{
	int console[2], status;
	char letter = 0;
	pid_t vmm;

	if (pipe(console))
		err(1, "pipe");
	vmm = fork();
	if (!vmm) {
		dup2(console[1], STDOUT_FILENO);
		execlp("vmm-passthrough", "vmm-passthrough", "--kernel", "sample_forever", "--memory",
		       "size=64M", "--pmu", mode, NULL);
		err(127, "vmm-passthrough");
	}
	close(console[1]);

	while (letter != '\n') {
		if (read(console[0], &letter, 1) != 1)
			errx(1, "the guest never began to sample");
	}
	usleep(delay);
	kill(vmm, SIGKILL);
	if (waitpid(vmm, &status, 0) < 0 || !WIFSIGNALED(status))
		errx(1, "the VMM ended by itself");
	close(console[0]);
}

int main(int argc, char **argv)
{
	uint64_t times = argument(argc, argv, 2, 1), killed;

	/* So that the moment is ours to choose, and not the end of the guest's time slice. */
	if (argc < 2 || sched_setscheduler(0, SCHED_FIFO | SCHED_RESET_ON_FORK, &(struct sched_param){ 1 }))
		errx(2, "it needs a mode, and root");

	for (killed = 0; killed < times; killed++)
		kill_after(argv[1], 10 + killed);
	printf("killed=%" PRIu64 "\n", killed);
	return 0;
}
