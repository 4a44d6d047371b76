// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/*
 * calls TURNS
 *
 * Spins in four functions, whose names are also how C++ mangles four of its types.
 */
#include <stdlib.h>

#define FUNCTION __attribute__((noipa)) void

static inline __attribute__((always_inline)) void spin(long turns)
{
	for (volatile long turn = 0; turn < turns; turn++)
		;
}

FUNCTION a(long turns)
{
	spin(turns);
}

FUNCTION b(long turns)
{
	spin(turns);
	a(turns);
}

FUNCTION __c(long turns)
{
	spin(turns);
}

/* Of several names for one function, perf prefers a strong one with no underscores. */
void c(long turns) __attribute__((alias("__c")));
void weak_c(long turns) __attribute__((weak, alias("__c")));

static FUNCTION f(long turns)
{
	spin(turns);
}

int main(int argc, char **argv)
{
	long turns = atol(argv[argc - 1]);

	b(turns);
	c(turns);
	f(turns);
	return 0;
}
