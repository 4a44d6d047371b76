// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/*
 * walk_memory [ROUNDS]
 *
 * Goes through three phases that keep a core busy in different ways: arithmetic, loads and stores
 * that miss the inner caches, and branches that cannot be predicted. Its table is at the same
 * address in every run, and only one instruction each loads from it and stores to it.
 */
#include "workload.h"

#define LINE 64
/* So many that none stays in the inner caches, whichever pages hold them. */
#define LINES 8192

char table[LINES * LINE] __attribute__((aligned(PAGE_SIZE)));

static void __attribute__((noipa)) multiply(uint64_t turns)
{
	uint64_t product = 3;

	while (turns--)
		asm volatile(".rept 8; imul %0, %0; .endr" : "+r"(product));
}

static void __attribute__((noipa)) load_lines(uint64_t turns)
{
	while (turns--)
		asm volatile("the_load: cmpb $0, %0" : : "m"(table[turns % LINES * LINE]));
}

static void __attribute__((noipa)) store_lines(uint64_t turns)
{
	while (turns--)
		asm volatile("the_store: movb $1, %0" : "=m"(table[turns % LINES * LINE]));
}

static void __attribute__((noipa)) toss_coins(uint64_t turns)
{
	uint64_t state = 1;

	while (turns--) {
		state = state * 6364136223846793005 + 1442695040888963407;
		asm volatile("test %0, %0; js 1f; nop; 1:" : : "r"(state));
	}
}

int main(int argc, char **argv)
{
	extern const char the_load[], the_store[];
	uint64_t turns = argument(argc, argv, 1, 3) * LINES;

	multiply(turns);
	store_lines(turns);
	load_lines(turns);
	toss_coins(turns);
	printf("table=%" PRIuPTR " table_end=%" PRIuPTR " the_load=%" PRIuPTR " the_store=%" PRIuPTR "\n",
	       (uintptr_t)table, (uintptr_t)table + sizeof(table), (uintptr_t)the_load,
	       (uintptr_t)the_store);
	return 0;
}
