// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/*
 * A VMM that knows nothing of the shim. Its guest starts a counter and then sets AnyThread, which
 * only a trusted guest can.
 */
#include <linux/kvm.h>
#include <sys/ioctl.h>

#include "workload.h"

#define RESET_PAGE	0xfffff000
#define CODE_OFFSET	0xf00

asm(".pushsection .rodata\n"
    ".code16\n"
    "code:	mov $0x186, %ecx\n"
    "	mov $0x43003c, %eax\n"
    "	xor %edx, %edx\n"
    "	wrmsr\n"
    "	or $0x200000, %eax\n"
    "	wrmsr\n"
    "	out %al, $0x10\n"
    "	.org code + 0xf0\n"
    "	jmp code\n"
    "	.org code + 0x100\n"
    ".code64\n"
    ".popsection");
extern const char code[PAGE_SIZE - CODE_OFFSET];

static int check(int result)
{
	if (result < 0)
		err(1, "KVM");
	return result;
}

int main(void)
{
	static char page[PAGE_SIZE] __attribute__((aligned(PAGE_SIZE)));
	struct kvm_userspace_memory_region memory = { 0, 0, RESET_PAGE, PAGE_SIZE, (uintptr_t)page };
	struct {
		struct kvm_cpuid2 header;
		struct kvm_cpuid_entry2 perfmon;
	} cpuid = { { .nent = 1 }, { .function = 0xa, .eax = 0x07300402, .edx = 0x603 } };
	int vm = check(ioctl(check(open("/dev/kvm", O_RDWR)), KVM_CREATE_VM, 0)), vcpu;
	struct kvm_run *run;

	memcpy(page + CODE_OFFSET, code, sizeof(code));
	check(ioctl(vm, KVM_SET_USER_MEMORY_REGION, &memory));
	check(ioctl(vm, KVM_CREATE_IRQCHIP, 0));
	vcpu = check(ioctl(vm, KVM_CREATE_VCPU, 0));
	check(ioctl(vcpu, KVM_SET_CPUID2, &cpuid));
	run = mmap(NULL, PAGE_SIZE, PROT_READ, MAP_SHARED, vcpu, 0);

	/* A fault finds no handler, and ends the run in another way. */
	check(ioctl(vcpu, KVM_RUN, 0));
	printf("any_thread_accepted=%d\n", run->exit_reason == KVM_EXIT_IO);
	return 0;
}
