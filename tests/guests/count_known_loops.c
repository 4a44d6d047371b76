// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/*
 * count_known_loops
 *
 * Counts the user instructions and branches of loops that leave a translator's blocks in each way
 * that it can. For each loop it prints how far the counts are from the truth.
 */
#include <signal.h>
#include <sys/prctl.h>

#include "workload.h"

#define TURNS 1000
/* Linux maps this much of a file at one fault, so each of the loop's calls goes past it. */
#define FAULT_AROUND (16 * PAGE_SIZE)

static int instructions, branches;

static void begin(void)
{
	struct perf_event_attr attr = {
		.type = PERF_TYPE_HARDWARE,
		.config = PERF_COUNT_HW_INSTRUCTIONS,
		.disabled = 1,
		.exclude_kernel = 1,
	};

	instructions = open_event(THIS_TASK, attr);
	attr.config = PERF_COUNT_HW_BRANCH_INSTRUCTIONS;
	branches = open_event(THIS_TASK, attr);
}

/* Each turn adds DEC and JNZ to its body, and turning the events off takes three instructions. */
static void end(const char *name, uint64_t turns, uint64_t in_body, uint64_t branches_in_body)
{
	printf("%s %" PRId64 " %" PRId64 "\n", name,
	       read_event(instructions) - (turns * (in_body + 2) + 3),
	       read_event(branches) - (turns * (branches_in_body + 1) + 1));
	close(instructions);
	close(branches);
}

/* The body finds its argument in R12. */
#define LOOP(turns, argument, body) do {						\
	register uint64_t left asm("r13") = (turns);					\
	register uintptr_t given asm("r12") = (uintptr_t)(argument);			\
											\
	asm volatile("	sub $128, %%rsp\n"						\
		     "	mov %[prctl], %%eax; mov %[on], %%edi; syscall\n"		\
		     "1:" body "\n"							\
		     "	dec %%r13; jnz 1b\n"						\
		     "	mov %[prctl], %%eax; mov %[off], %%edi; syscall\n"		\
		     "	add $128, %%rsp\n"						\
		     : "+r"(left), "+r"(given)						\
		     : [prctl] "i"(SYS_prctl), [on] "i"(PR_TASK_PERF_EVENTS_ENABLE),	\
		       [off] "i"(PR_TASK_PERF_EVENTS_DISABLE)				\
		     : "rax", "rbx", "rcx", "rdx", "rsi", "rdi", "r11", "cc", "memory");	\
} while (0)

static char *map(size_t size, int protection, int flags, int file)
{
	char *start = mmap(NULL, size, protection, flags, file, 0);

	if (start == MAP_FAILED)
		err(1, "mmap");
	madvise(start, size, MADV_NOHUGEPAGE);
	return start;
}

static char *fresh_pages(size_t count)
{
	return map(count * PAGE_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
}

/* Code that is all RET, and that no page table maps yet. */
static char *unmapped_returns(size_t size)
{
	int file = syscall(SYS_memfd_create, "returns", 0);

	if (ftruncate(file, size))
		err(1, "ftruncate");
	memset(map(size, PROT_WRITE, MAP_SHARED, file), 0xc3, size);
	return map(size, PROT_READ | PROT_EXEC, MAP_SHARED, file);
}

/* In assembly, so that a signal costs three instructions, of which two are branches. */
asm("handler: ret\n"
    "restorer: mov $15, %eax; syscall");
extern char handler[], restorer[], calling[];

static void handle(int signal)
{
	const uintptr_t has_restorer = 0x04000000;
	uintptr_t action[] = { (uintptr_t)handler, has_restorer, (uintptr_t)restorer, 0 };

	if (syscall(SYS_rt_sigaction, signal, action, NULL, sizeof(uint64_t)))
		err(1, "sigaction");
}

int main(void)
{
	char *pages;

	begin();
	LOOP(100000000, 0, "");
	end("plain", 100000000, 0, 0);

	begin();
	LOOP(TURNS, 0, ".rept 700; nop; .endr");
	end("long_block", TURNS, 700, 0);

	begin();
	pages = fresh_pages(TURNS);
	LOOP(TURNS, pages, ".rept 30; xchg %%rax, %%rbx; .endr; movb $1, (%%r12); add $4096, %%r12; .rept 60; nop; .endr");
	end("page_faults", TURNS, 92, 0);

	begin();
	pages = fresh_pages(3 * TURNS);
	LOOP(TURNS, pages, "mov %%r12, %%rdi; mov $3 * 4096, %%ecx; rep stosb; mov %%rdi, %%r12");
	end("repeats", TURNS, 4, 0);

	/* Each target has the offset in its page that the call has in its own. */
	begin();
	pages = unmapped_returns(200 * FAULT_AROUND) + (uintptr_t)calling % PAGE_SIZE;
	LOOP(200, pages, "calling: call *%%r12; add $65536, %%r12");
	end("fetch_faults", 200, 3, 2);

	begin();
	LOOP(TURNS, SYS_getppid, "mov %%r12, %%rax; syscall");
	end("system_calls", TURNS, 2, 1);

	handle(SIGTRAP);
	begin();
	LOOP(TURNS, 0, "nop; int3");
	end("signals", TURNS, 5, 3);

	begin();
	LOOP(TURNS, 0, "mov $0xa, %%eax; cpuid; xor %%eax, %%eax; cpuid; nop");
	end("cpuid", TURNS, 5, 0);

	/* Mapping an event permits RDPMC. */
	begin();
	map_event(instructions, 0);
	LOOP(TURNS, 0, "mov $1 << 30, %%ecx; rdpmc; nop");
	end("rdpmc", TURNS, 3, 0);
	return 0;
}
