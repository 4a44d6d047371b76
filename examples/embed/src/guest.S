/* SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause */
/*
 * A real-mode guest, loaded at 0 and entered at 0x100. It counts its PMIs in BL.
 * EBP names counter 0, EDI its selector, and ESI the event.
 */
	.macro write_msr number, value
	mov ecx, \number
	mov eax, \value
	xor edx, edx
	wrmsr
	.endm

	.macro arm
	mov ecx, ebp
	mov eax, -1000
	mov edx, 0xffff
	wrmsr
	cmp ebp, 0xc1
	jne 2f
	write_msr 0x390, 1		/* Intel's overflow bit */
2:	write_msr 0x834, 0x400		/* LVTPC, as an NMI */
	.endm

	.pushsection .rodata.guest_code, "a"
	.code16
	.globl guest_code
	.hidden guest_code
guest_code:
	.org guest_code + 2 * 4
	.word .Lnmi - guest_code, 0

	.org guest_code + 0x100
	write_msr 0x1b, 0xfee00d00	/* The x2APIC */
	write_msr 0x80f, 0x1ff
	arm
	write_msr edi, esi
	mov esi, 100000
1:	dec esi
	jnz 1b
	mov al, bl
	out 0x10, al

.Lnmi:
	inc bl
	arm
	iret

	.org guest_code + {CODE_SIZE}
	.code64
	.popsection
