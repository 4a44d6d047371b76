// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/*
 * run_reread_code FILE
 *
 * Fills the file with a function in each page. Then it has the device read one page at a time, calls
 * it and drops it, so that Linux soon puts another function where the last one was.
 */
#include "workload.h"

#define PAGES 100

int main(int argc, char **argv)
{
	int file = open(argv[argc - 1], O_RDWR | O_CREAT, 0600), stale = 0;

	for (int page = 0; page < PAGES; page++) {
		const unsigned char return_page[] = { 0xb8, page, 0, 0, 0, 0xc3 };

		if (pwrite(file, return_page, sizeof(return_page), page * PAGE_SIZE) < 0 || fsync(file))
			err(1, "writing the file");
	}
	for (int page = 0; page < PAGES; page++) {
		int (*function)(void);

		posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED);
		function = mmap(NULL, PAGE_SIZE, PROT_READ | PROT_EXEC, MAP_PRIVATE, file, page * PAGE_SIZE);
		if (function == MAP_FAILED || madvise(function, PAGE_SIZE, MADV_RANDOM))
			err(1, "mapping the file");
		stale += function() != page;
		munmap(function, PAGE_SIZE);
	}
	printf("stale=%d\n", stale);
	return 0;
}
