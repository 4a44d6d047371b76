// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/* A kernel whose first instruction faults, with no IDT to catch it. */
void _start(void)
{
	__builtin_trap();
}
