// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/*
 * jit TURNS
 *
 * Runs a loop in anonymous memory, and names it in /tmp/perf-PID.map only afterwards, as Java does.
 */
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

extern const char loop_start[], loop_end[];
asm(".section .rodata; loop_start: sub $1, %rdi; ja loop_start; ret; loop_end:; .text");

int main(int argc, char **argv)
{
	size_t size = loop_end - loop_start;
	void (*code)(long) = mmap(NULL, size, PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANON, -1, 0);
	char *path;
	FILE *map;

	if (code == MAP_FAILED)
		err(1, "mmap");
	memcpy(code, loop_start, size);
	code(4 * atol(argv[argc - 1]));

	if (asprintf(&path, "/tmp/perf-%d.map", getpid()) < 0 || !(map = fopen(path, "w")))
		err(1, "the map");
	fprintf(map, "%lx %zx JS:*hot loop.js:1\n", (unsigned long)code, size);
	return fclose(map);
}
