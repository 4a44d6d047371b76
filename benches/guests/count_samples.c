// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/*
 * count_samples FILE
 *
 * Adds up the samples, their periods and the losses in the perf.data of `perf record -F` on one
 * event of one task. `perf report` would take the lab longer than the recording did.
 */
#include <sys/stat.h>

#include "workload.h"

#define SAMPLE_TYPE (PERF_SAMPLE_IP | PERF_SAMPLE_TID | PERF_SAMPLE_TIME | PERF_SAMPLE_PERIOD)

struct file_header {
	uint64_t magic, size, attr_size, attrs_offset, attrs_size, data_offset, data_size;
};

int main(int argc, char **argv)
{
	uint64_t samples = 0, events = 0, lost = 0;
	int file = argc == 2 ? open(argv[1], O_RDONLY) : -1;
	const struct perf_event_attr *attr;
	const struct file_header *header;
	struct stat status;
	const char *bytes;

	if (file < 0 || fstat(file, &status))
		errx(2, "usage: count_samples FILE");
	bytes = mmap(NULL, status.st_size, PROT_READ, MAP_PRIVATE, file, 0);
	if (bytes == MAP_FAILED)
		err(1, "%s", argv[1]);
	header = (const void *)bytes;
	attr = (const void *)(bytes + header->attrs_offset);
	if ((attr->sample_type & ~(PERF_SAMPLE_CALLCHAIN | PERF_SAMPLE_REGS_USER)) != SAMPLE_TYPE)
		errx(1, "unexpected sample type %#llx", attr->sample_type);

	for (uint64_t offset = 0; offset < header->data_size;) {
		const struct {
			struct perf_event_header header;
			uint64_t words[4];
		} *record = (const void *)(bytes + header->data_offset + offset);

		if (record->header.type == PERF_RECORD_SAMPLE) {
			samples++;
			events += record->words[3];
		} else if (record->header.type == PERF_RECORD_LOST_SAMPLES) {
			/* Perf adds this at the end. LOST records miss what was lost last. */
			lost += record->words[0];
		}
		offset += record->header.size;
	}
	printf("samples=%" PRIu64 " lost=%" PRIu64 " events=%" PRIu64 "\n", samples, lost, events);
	return 0;
}
