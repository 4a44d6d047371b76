/* SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause */
/*
 * A real-mode guest, which any KVM host can run.
 *
 * Each routine starts on a 64-byte boundary, in the order of `Routine`. It does its work ESI times,
 * and ends with an OUT to the VMM.
 */
	.macro routine
	.balign 64
1:
	.endm

	.macro repeat
	dec esi
	jnz 1b
	out {VMM_PORT}, al
	.endm

	.macro write_msr number, value
	mov ecx, \number
	mov eax, \value
	xor edx, edx
	wrmsr
	.endm

	.pushsection .rodata.bench_routines, "a"
	.code16
	.balign 64
	.globl bench_routines
	.hidden bench_routines
bench_routines:

	routine
	repeat

	routine
	rdmsr
	repeat

	routine		/* EBX holds the bits to flip after each write. */
	wrmsr
	xor eax, ebx
	repeat

	routine
	rdpmc
	repeat

	routine
	xor eax, eax
	cpuid
	repeat

	routine		/* Hypercall 0 does not exist, so KVM only answers. */
	xor eax, eax
	vmcall		/* On AMD, KVM makes it a VMMCALL in the first turn. */
	repeat

	routine
	in al, dx
	repeat

	routine
	out dx, al
	repeat

	routine		/* Counter 0 overflows at the next branch, and the handler sets DI. */
	xor di, di
	write_msr {COUNTER}, -1
2:	test di, di
	jz 2b
	repeat

	routine		/* Likewise on AMD, whose counters do not extend the sign. */
	xor di, di
	mov ecx, {AMD_COUNTER}
	mov eax, -1
	mov edx, 0xffff
	wrmsr
2:	test di, di
	jz 2b
	repeat

	routine		/* The NMI handlers write what Linux's do: on Intel, */
	write_msr {STATUS_RESET}, 1
	write_msr {LVTPC}, {AS_NMI}
	inc di
	iret

	routine		/* on Zen 2, */
	write_msr {LVTPC}, {AS_NMI}
	inc di
	iret

	routine		/* and on Zen 4. */
	write_msr {AMD_STATUS_CLEAR}, 1
	inc di
	iret

	routine		/* The #GP handler, which steps over an RDMSR. */
	mov bp, sp
	add word ptr [bp], 2
	iret

	.balign 64
	.code64
	.popsection
