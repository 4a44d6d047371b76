// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/* A kernel that does nothing for ever, on the VMM's page tables, with a frame pointer that leads nowhere. */
void _start(void)
{
	asm volatile("mov $-8, %rbp; 1: jmp 1b");
}
