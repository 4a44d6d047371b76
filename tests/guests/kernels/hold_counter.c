// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/*
 * A kernel that puts a number in its last counter, waits for a key, and then ends the VM with what
 * the counter holds. It needs --test-devices.
 */
#include <stdint.h>

#define MSR_FIRST_COUNTER	0xc1
#define CONSOLE_PORT		0x3f8
#define MODEM_CONTROL		(CONSOLE_PORT + 4)
#define LINE_STATUS		(CONSOLE_PORT + 5)
#define REQUEST_TO_SEND		2
#define DATA_READY		1
#define EXIT_PORT		0xf4

static void out(uint16_t port, uint8_t value)
{
	asm volatile("outb %0, %1" :: "a"(value), "d"(port));
}

void _start(void)
{
	uint32_t leaf = 0xa, counter, value = 21;
	uint8_t status = 0;

	asm volatile("cpuid" : "+a"(leaf) :: "ebx", "ecx", "edx");
	counter = MSR_FIRST_COUNTER + (leaf >> 8 & 0xff) - 1;
	asm volatile("wrmsr" :: "c"(counter), "a"(value), "d"(0));

	out(MODEM_CONTROL, REQUEST_TO_SEND);
	out(CONSOLE_PORT, '\n');
	while (!(status & DATA_READY))
		asm volatile("inb %1, %0" : "=a"(status) : "d"((uint16_t)LINE_STATUS));

	asm volatile("rdmsr" : "=a"(value) : "c"(counter) : "edx");
	out(EXIT_PORT, value);
}
