// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/*
 * call_tree [TURNS]
 *
 * Spends ten units of work, of TURNS loop turns each (100,000,000), in a known tree of calls, so
 * that a profile can be checked against the truth:
 *
 *	main
 *	  a     20%
 *	    aa    10%
 *	  b     10%
 *	    bb    20%
 *	      bbb   10%
 *	  c     30%
 */
#include "workload.h"

static uint64_t unit;

/* A macro, because the time must be spent in the function itself. */
#define WORK(units)							\
	for (uint64_t left = (units) * unit; left; left--)		\
		asm volatile("" ::: "memory")

/* Without a frame of its own, a leaf would hide its caller from the call graph. */
#define KEEP_FRAME() asm volatile("" :: "r"(__builtin_frame_address(0)))

#define FUNCTION(name, units, callee)					\
	static void __attribute__((noipa)) name(void)			\
	{								\
		KEEP_FRAME();						\
		WORK(units);						\
		callee;							\
	}

FUNCTION(aa, 1, )
FUNCTION(a, 2, aa())
FUNCTION(bbb, 1, )
FUNCTION(bb, 2, bbb())
FUNCTION(b, 1, bb())
FUNCTION(c, 3, )

int main(int argc, char **argv)
{
	uint64_t ticks;

	unit = argument(argc, argv, 1, 100000000);
	ticks = __rdtsc();
	a();
	b();
	c();
	printf("ticks=%" PRIu64 "\n", (uint64_t)__rdtsc() - ticks);
	return 0;
}
