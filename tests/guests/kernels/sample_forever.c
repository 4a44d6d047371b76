// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
/* A kernel that samples every hundredth of its own branches for ever, and says when it has begun. */
#include <stdint.h>

#define MSR_APIC_BASE		0x1b
#define MSR_SELECTOR		0x186
#define MSR_STATUS_RESET	0x390
#define MSR_COUNTER		0x4c1
#define MSR_APIC_SPURIOUS	0x80f
#define MSR_LVTPC		0x834

#define X2APIC_OF_BOOT_CPU	0xfee00d00
#define APIC_ENABLED		0x1ff
#define AS_NMI			0x400
#define SAMPLE_KERNEL_BRANCHES	0x5200c4
#define PERIOD			100

#define NMI_VECTOR		2
#define CODE_SELECTOR		0x10
#define CONSOLE_PORT		0x3f8

static volatile uint64_t samples;
static uint64_t idt[2 * (NMI_VECTOR + 1)];

static inline __attribute__((always_inline)) void wrmsr(uint32_t msr, uint64_t value)
{
	asm volatile("wrmsr" :: "c"(msr), "a"((uint32_t)value), "d"(value >> 32));
}

static inline __attribute__((always_inline)) void arm(void)
{
	wrmsr(MSR_COUNTER, (1ull << 48) - PERIOD);
	wrmsr(MSR_STATUS_RESET, 1);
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

	idt[2 * NMI_VECTOR] = (handler & 0xffff) | CODE_SELECTOR << 16 | 0x8e00ull << 32 |
			      handler >> 16 << 48;
	asm volatile("lidt %0" :: "m"(idt_register) : "memory");

	wrmsr(MSR_APIC_BASE, X2APIC_OF_BOOT_CPU);
	wrmsr(MSR_APIC_SPURIOUS, APIC_ENABLED);
	arm();
	wrmsr(MSR_SELECTOR, SAMPLE_KERNEL_BRANCHES);

	while (samples < 10)
		;
	for (const char *letter = "sampling\n"; *letter; letter++)
		asm volatile("outb %0, %1" :: "a"(*letter), "d"((uint16_t)CONSOLE_PORT));
	for (;;)
		;
}
