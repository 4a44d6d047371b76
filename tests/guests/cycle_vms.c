// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/*
 * cycle_vms VMM_PID ROUNDS CONFIG
 *
 * Creates, boots, shuts down and deletes a VM through api.sock, again and again. The guest must print
 * a line, which comes on standard input. After each round this prints what the VMM and the shim hold.
 */
#include <dirent.h>
#include <glob.h>
#include <stdbool.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "kvm_vpmu.h"
#include "workload.h"

static void put(int api, const char *route, const char *body)
{
	char response[1024] = "";

	dprintf(api, "PUT /api/v1/%s HTTP/1.1\r\nContent-Length: %zu\r\n\r\n%s", route, strlen(body), body);
	if (read(api, response, sizeof(response) - 1) < 0 || strncmp(response, "HTTP/1.1 204", 12))
		errx(1, "%s: %s", route, response);
}

static struct kvm_vpmu_info query(int kvm)
{
	struct kvm_vpmu_info info = { .size = sizeof(info) };

	if (ioctl(kvm, KVM_VPMU_QUERY, &info))
		err(1, "KVM_VPMU_QUERY");
	return info;
}

static int count_entries(const char *path)
{
	DIR *folder = opendir(path);
	int count = -2;

	while (readdir(folder))
		count++;
	closedir(folder);
	return count;
}

static bool is_asleep(const char *stat_path)
{
	FILE *stat = fopen(stat_path, "r");
	char state;
	bool asleep = stat && fscanf(stat, "%*d (%*[^)]) %c", &state) == 1 && state == 'S';

	if (stat)
		fclose(stat);
	return asleep;
}

static bool are_all_asleep(void)
{
	glob_t threads;
	bool asleep = true;

	if (glob("task/*/stat", 0, NULL, &threads))
		errx(1, "the VMM has ended");
	for (size_t i = 0; i < threads.gl_pathc; i++)
		asleep &= is_asleep(threads.gl_pathv[i]);
	globfree(&threads);
	return asleep;
}

int main(int argc, char **argv)
{
	struct sockaddr_un address = { AF_UNIX, "api.sock" };
	int api = socket(AF_UNIX, SOCK_STREAM, 0), kvm = open("/dev/kvm", O_RDWR);
	char line[64];

	if (argc != 4 || connect(api, (struct sockaddr *)&address, sizeof(address)) || chdir("/proc") || chdir(argv[1]))
		errx(2, "usage: cycle_vms VMM_PID ROUNDS CONFIG");
	for (int round = 0; round < atoi(argv[2]); round++) {
		unsigned long mapped, resident, of_files;
		FILE *memory;

		put(api, "vm.create", argv[3]);
		put(api, "vm.boot", "");
		if (!fgets(line, sizeof(line), stdin))
			errx(1, "the guest printed nothing");
		printf("owner_in_run=%u ", query(kvm).owner);
		put(api, "vm.shutdown", "");
		printf("owner_after=%u ", query(kvm).owner);
		put(api, "vm.delete", "");

		/*
		 * After a request the VMM watches its descriptors afresh, and a thread that it has
		 * joined stays listed until the kernel has finished with it. Neither sleeps meanwhile.
		 */
		while (!are_all_asleep())
			usleep(100);
		memory = fopen("statm", "r");
		if (fscanf(memory, "%lu %lu %lu", &mapped, &resident, &of_files) != 3)
			errx(1, "statm");
		fclose(memory);
		printf("descriptors=%d threads=%d mapped=%lu anonymous=%lu\n", count_entries("fd"),
		       count_entries("task"), mapped, resident - of_files);
	}
	return 0;
}
