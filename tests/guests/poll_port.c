// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/* poll_port TURNS: reads the console's line status, which the VMM emulates, and does little else. */
#include <sys/io.h>

#include "workload.h"

#define PORT 0x3fd

static void __attribute__((noipa)) poll_the_port(uint64_t turns)
{
	while (turns--)
		inb(PORT);
}

int main(int argc, char **argv)
{
	if (ioperm(PORT, 1, 1))
		err(1, "ioperm");
	poll_the_port(argument(argc, argv, 1, 1000));
	return 0;
}
