/* SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause */
/*
 * A real-mode guest for guest_instructions.rs, which includes it in its own binary.
 *
 * Each routine starts on a 64-byte boundary, runs its instruction ESI times, and ends with an OUT.
 */
	.macro routine
	.balign 64
1:
	.endm

	.macro repeat
	dec esi
	jnz 1b
	out 0x10, al
	.endm

	.pushsection .rodata.instruction_loops, "a"
	.code16
	.balign 64
	.globl instruction_loops
instruction_loops:

	routine		/* Start counter 0 on instructions, in every ring. */
	mov ecx, 0x186
	mov eax, 0x4300c0
	xor edx, edx
	wrmsr
	repeat

	routine
	xor eax, eax
	cpuid
	repeat

	routine
	xor ecx, ecx
	rdpmc
	repeat

	routine
	mov ecx, 0xc1
	rdmsr
	repeat

	.balign 64
	.code64
	.popsection
