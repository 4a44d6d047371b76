// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/* A kernel whose first act is to power off, through ACPI's sleep control register. */
void _start(void)
{
	asm volatile("outb %%al, %%dx; ud2" :: "a"(5 << 2 | 1 << 5), "d"(0x600));
}
