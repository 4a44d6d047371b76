// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/* A guest's init: says that it runs, times its disk, says that it is done, and waits for ever. */
#define _GNU_SOURCE
#include <sys/mount.h>
#include <termios.h>

#include "workload.h"

#define LARGE (1 << 20)

static void report(const char *name, uint64_t bytes, uint64_t ticks)
{
	printf("%s bytes=%" PRIu64 " ticks=%" PRIu64 "\n", name, bytes, ticks);
	tcdrain(STDOUT_FILENO);
}

static void transfer(const char *name, int disk, void *buffer, size_t size, int count, int writes)
{
	uint64_t start = __rdtsc();

	for (off_t offset = 0; offset < (off_t)size * count; offset += size)
		if ((writes ? pwrite(disk, buffer, size, offset) : pread(disk, buffer, size, offset)) < 0)
			err(1, "%s", name);
	report(name, size * count, __rdtsc() - start);
}

int main(void)
{
	void *buffer;
	int disk;

	puts("init");
	tcdrain(STDOUT_FILENO);

	buffer = mmap(NULL, LARGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
	mount("devtmpfs", "/dev", "devtmpfs", 0, NULL);
	disk = open("/dev/vda", O_RDWR | O_DIRECT);
	if (disk < 0)
		err(1, "/dev/vda");
	transfer("large_writes", disk, buffer, LARGE, 16, 1);
	transfer("large_reads", disk, buffer, LARGE, 16, 0);
	transfer("small_writes", disk, buffer, PAGE_SIZE, 256, 1);
	transfer("small_reads", disk, buffer, PAGE_SIZE, 256, 0);
	close(disk);
	puts("done");
	return pause();
}
