// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/*
 * Two threads race for a counter, and print a digest of how they interleaved. Only an exact count
 * of branches lets rr stop each thread at the same place again.
 */
#include <pthread.h>

#include "workload.h"

#define TURNS 200000

static volatile uint64_t shared;

static void *race(void *digest)
{
	for (int turn = 0; turn < TURNS; turn++)
		*(uint64_t *)digest = *(uint64_t *)digest * 31 + shared++;
	return NULL;
}

int main(void)
{
	uint64_t digests[2] = { 0 };
	pthread_t other;

	if (pthread_create(&other, NULL, race, &digests[0]))
		errx(1, "cannot start a thread");
	race(&digests[1]);
	pthread_join(other, NULL);
	printf("digest=%" PRIu64 "\n", digests[0] ^ digests[1]);
	return 0;
}
