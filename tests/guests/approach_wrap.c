// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/* Sets the lab's RAPL counter to a joule before its wrap. */
#include "workload.h"

int main(void)
{
	ask_lab(LAB_APPROACH_WRAP);
	return 0;
}
