// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/* The compiler is told the wrong way of each branch, so the hot path takes them all. */
#include <stdio.h>

static volatile unsigned long rare_cases;

static unsigned long __attribute__((noinline)) step(unsigned long value)
{
	if (__builtin_expect(value % 1024 == 1, 1))
		rare_cases += 1;
	if (__builtin_expect(value % 1024 == 2, 1))
		rare_cases += 2;
	if (__builtin_expect(value % 1024 == 3, 1))
		rare_cases += 3;
	if (__builtin_expect(value % 1024 == 4, 1))
		rare_cases += 4;
	return value * 6364136223846793005UL + 1442695040888963407UL;
}

int main(void)
{
	unsigned long value = 0;

	for (int turn = 0; turn < 1000000; turn++)
		value = step(value);
	printf("rare_cases=%lu\n", rare_cases);
	return 0;
}
