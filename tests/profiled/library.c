// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/* This is stripped, so only its dynamic symbols are left. */
long in_library(long number)
{
	return number + 1;
}
