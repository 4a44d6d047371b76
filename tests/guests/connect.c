// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/* connect SOCKET: sends all of standard input, and then prints what comes until the other end closes. */
#include <sys/socket.h>
#include <sys/un.h>

#include "workload.h"

static void copy(int from, int to)
{
	char bytes[PAGE_SIZE];
	ssize_t len;

	while ((len = read(from, bytes, sizeof(bytes))) > 0)
		if (write(to, bytes, len) != len)
			err(1, "write");
}

int main(int argc, char **argv)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	int stream = socket(AF_UNIX, SOCK_STREAM, 0);

	if (argc != 2)
		errx(2, "usage: connect SOCKET");
	strncpy(address.sun_path, argv[1], sizeof(address.sun_path) - 1);
	if (connect(stream, (struct sockaddr *)&address, sizeof(address)))
		err(1, "%s", argv[1]);
	copy(STDIN_FILENO, stream);
	shutdown(stream, SHUT_WR);
	copy(stream, STDOUT_FILENO);
	return 0;
}
