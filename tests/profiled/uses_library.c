// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/*
 * uses_library TURNS
 *
 * Spends its time in the PLT and in a library.
 */
#include <stdlib.h>

long in_library(long number);

int main(int argc, char **argv)
{
	for (long turn = 0, turns = atol(argv[argc - 1]); turn < turns;)
		turn = in_library(turn);
	return 0;
}
