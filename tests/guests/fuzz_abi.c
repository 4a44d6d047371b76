// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/*
 * fuzz_abi SEED
 *
 * Makes the shim's calls in a random order with random structs, among the KVM calls that they
 * depend on. It is for the host to survive; this only counts the answers.
 */
#include <errno.h>
#include <sys/ioctl.h>

#include "kvm_vpmu.h"
#include "workload.h"

#define VMS		60
#define CALLS_PER_VM	40

static int kvm;
/* Structs sit at its end, so that a size that is too large runs into an unmapped page. */
static uint32_t *page;
static unsigned int accepted, refused, invalid, ran, not_run;

/* Mostly small, or nothing would get past the first check. */
static uint32_t random_word(void)
{
	switch (random() % 16) {
	case 0:
		return random();
	case 1:
		return -(random() % 4);
	case 2 ... 4:
		return 1 + random() % 2;
	default:
		return 0;
	}
}

static uintptr_t random_struct(uint32_t true_size)
{
	uint32_t words = true_size / 4 + random() % 3, *start = page + PAGE_SIZE / 4 - words;

	for (uint32_t i = 0; i < words; i++)
		start[i] = random_word();
	start[0] = random() % 4 ? true_size : random() % 3 ? random() % 80 : (long)random_word();
	return random() % 16 ? (uintptr_t)start : (uintptr_t)random_word() << (random() % 40);
}

static void enable(int vm, uintptr_t policy)
{
	struct kvm_enable_cap request = { .cap = KVM_CAP_VPMU, .args = { policy } };

	if (!ioctl(vm, KVM_ENABLE_CAP, &request))
		accepted++;
	else if (errno == EPERM)
		refused++;
	else
		invalid++;
}

/* The vCPU's only code writes to a port for ever, so that each run ends just after an entry. */
static void give_firmware(int vm)
{
	static uint8_t firmware[PAGE_SIZE] __attribute__((aligned(PAGE_SIZE))) = {
		[PAGE_SIZE - 16] = 0xe6, 0x10, 0xeb, 0xfc,
	};
	struct kvm_userspace_memory_region region = {
		.guest_phys_addr = (1ull << 32) - PAGE_SIZE,
		.memory_size = PAGE_SIZE,
		.userspace_addr = (uintptr_t)firmware,
	};

	if (ioctl(vm, KVM_SET_USER_MEMORY_REGION, &region))
		err(1, "KVM_SET_USER_MEMORY_REGION");
}

static void run(int vcpu)
{
	struct {
		struct kvm_cpuid2 header;
		struct kvm_cpuid_entry2 leaves[4];
	} cpuid = {
		{ .nent = 4 },
		{
			{ .function = 1, .ecx = random() % 4 ? 1 << 15 : random() },
			{ .function = 0xa, .eax = random() % 2 ? 0x07300402 : random(), .edx = random() },
			{ .function = 0x80000001, .ecx = random() % 4 ? 1 << 23 : random() },
			{ .function = 0x80000022, .eax = random() % 2, .ebx = random() % 2 ? 6 : random() },
		},
	};
	uint32_t first_selector = __builtin_cpu_is("amd") ? 0xc0010000 : 0x186;
	struct {
		struct kvm_msrs header;
		struct kvm_msr_entry selector;
	} msrs = { { .nmsrs = 1 }, { .index = first_selector + random() % 4, .data = random() } };

	ioctl(vcpu, KVM_SET_CPUID2, &cpuid);
	ioctl(vcpu, KVM_SET_MSRS, &msrs);
	if (ioctl(vcpu, KVM_RUN, 0) && errno == EINVAL)
		not_run++;
	else
		ran++;
}

static void read_stats(int vcpu)
{
	int stats = ioctl(vcpu, KVM_VPMU_GET_STATS_FD, 0);

	if (stats >= 0 && pread(stats, page, random() % (2 * PAGE_SIZE), random() % 3000) < 0)
		invalid++;
	close(stats);
}

static void fuzz_one_vm(void)
{
	struct kvm_vpmu_policy good = {
		.size = sizeof(good),
		.switch_point = KVM_VPMU_SWITCH_ON_PUT,
		.pmi_delivery = random() % 3,
		.scope = random() % 2,
	};
	int vm = ioctl(kvm, KVM_CREATE_VM, 0), vcpu = -1;

	if (vm < 0)
		err(1, "KVM_CREATE_VM");
	give_firmware(vm);
	if (random() % 4)
		ioctl(vm, KVM_CREATE_IRQCHIP, 0);

	for (int call = 0; call < CALLS_PER_VM; call++) {
		switch (random() % 8) {
		case 0:
			ioctl(kvm, KVM_VPMU_QUERY, random_struct(sizeof(struct kvm_vpmu_info)));
			break;
		case 1:
			enable(vm, (uintptr_t)&good);
			break;
		case 2:
			vcpu = vcpu < 0 ? ioctl(vm, KVM_CREATE_VCPU, 0) : vcpu;
			break;
		case 3:
			if (vcpu >= 0)
				run(vcpu);
			break;
		case 4:
			read_stats(vcpu);
			break;
		default:
			enable(vm, random_struct(sizeof(good)));
		}
	}
	close(vcpu);
	close(vm);
}

int main(int argc, char **argv)
{
	srandom(argument(argc, argv, 1, 1));
	kvm = open("/dev/kvm", O_RDWR);
	page = mmap(NULL, 2 * PAGE_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (kvm < 0 || page == MAP_FAILED || mprotect(page + PAGE_SIZE / 4, PAGE_SIZE, PROT_NONE))
		err(1, "setting up");

	for (int vm = 0; vm < VMS; vm++)
		fuzz_one_vm();
	printf("accepted=%u refused=%u invalid=%u ran=%u not_run=%u\n", accepted, refused, invalid, ran,
	       not_run);
	return 0;
}
