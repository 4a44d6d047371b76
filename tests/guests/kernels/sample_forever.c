// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/* A kernel that samples its own branches at a high rate for ever, and says when it has begun. */
#include <cpuid.h>
#include <stdbool.h>
#include <stdint.h>

#define MSR_APIC_BASE		0x1b
#define MSR_SELECTOR		0x186
#define MSR_STATUS_RESET	0x390
#define MSR_COUNTER		0x4c1
#define MSR_APIC_SPURIOUS	0x80f
#define MSR_LVTPC		0x834
#define MSR_AMD_SELECTOR	0xc0010200
#define MSR_AMD_COUNTER		0xc0010201

#define X2APIC_OF_BOOT_CPU	0xfee00d00
#define APIC_ENABLED		0x1ff
#define AS_NMI			0x400
#define SAMPLE_KERNEL_BRANCHES	0x5200c4
#define THE_SAME_ON_AMD		0x5200c2
#define PERIOD			100
/* In domain scope the exits of a handler count there, and must not use the period up. */
#define PERIOD_ON_AMD		2000

#define NMI_VECTOR		2
#define CODE_SELECTOR		0x10
#define CONSOLE_PORT		0x3f8

static bool is_amd;
static volatile uint64_t samples;
static uint64_t idt[2 * (NMI_VECTOR + 1)];

static inline __attribute__((always_inline)) void wrmsr(uint32_t msr, uint64_t value)
{
	asm volatile("wrmsr" :: "c"(msr), "a"((uint32_t)value), "d"(value >> 32));
}

static inline __attribute__((always_inline)) void arm(void)
{
	if (is_amd) {
		wrmsr(MSR_AMD_COUNTER, (1ull << 48) - PERIOD_ON_AMD);
	} else {
		wrmsr(MSR_COUNTER, (1ull << 48) - PERIOD);
		wrmsr(MSR_STATUS_RESET, 1);
	}
	wrmsr(MSR_LVTPC, AS_NMI);
}

static void __attribute__((interrupt)) on_nmi(void *frame __attribute__((unused)))
{
	samples++;
	arm();
}

void _start(void)
{
	struct __attribute__((packed)) {
		uint16_t limit;
		void *base;
	} idt_register = { sizeof(idt) - 1, idt };
	uint64_t handler = (uint64_t)on_nmi;
	uint32_t vendor;

	__get_cpuid_max(0, &vendor);
	is_amd = vendor == signature_AMD_ebx;

	idt[2 * NMI_VECTOR] = (handler & 0xffff) | CODE_SELECTOR << 16 | 0x8e00ull << 32 |
			      handler >> 16 << 48;
	asm volatile("lidt %0" :: "m"(idt_register) : "memory");

	wrmsr(MSR_APIC_BASE, X2APIC_OF_BOOT_CPU);
	wrmsr(MSR_APIC_SPURIOUS, APIC_ENABLED);
	arm();
	if (is_amd)
		wrmsr(MSR_AMD_SELECTOR, THE_SAME_ON_AMD);
	else
		wrmsr(MSR_SELECTOR, SAMPLE_KERNEL_BRANCHES);

	while (samples < 10)
		;
	for (const char *letter = "sampling\n"; *letter; letter++)
		asm volatile("outb %0, %1" :: "a"(*letter), "d"((uint16_t)CONSOLE_PORT));
	for (;;)
		;
}
