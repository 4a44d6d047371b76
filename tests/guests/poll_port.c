// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/* poll_port TURNS: reads the console's line status, which the VMM emulates, and does little else. */
#include <sys/io.h>

#include "workload.h"

#define PORT 0x3fd

/*
 * In the emulator every exit takes exactly as long as the last. A sampler with a fixed period would
 * fall in step with them and miss whole parts of the path, so the pauses vary.
 */
static void __attribute__((noipa)) poll_the_port(uint64_t turns)
{
	uint32_t noise = 1;

	while (turns--) {
		inb(PORT);
		noise = noise * 1664525 + 1013904223;
		for (uint32_t pause = noise >> 24; pause; pause--)
			asm volatile("");
	}
}

int main(int argc, char **argv)
{
	if (ioperm(PORT, 1, 1))
		err(1, "ioperm");
	poll_the_port(argument(argc, argv, 1, 1000));
	return 0;
}
